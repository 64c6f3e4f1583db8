"""Each tuned kernel matches the portable one, and falls back to it if it cannot be built."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpucluster import KMeans
from gpucluster._arrays.devices import HOST, get_cuda_device
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels import cpu, selection
from gpucluster._kernels.fallback import BackendWithFallback
from tests.kernels.cuda.cases import CUDA_PRIMITIVES, RUNNERS, assert_matches_portable, list_cases
from tests.support.data import make_samples
from tests.support.processes import run_python

CASES = [(primitive, case) for primitive in RUNNERS for case in list_cases(primitive)]
CUDA_CASES = [(primitive, case) for primitive, case in CASES if primitive in CUDA_PRIMITIVES]


@pytest.mark.parametrize(("primitive", "case"), CUDA_CASES, ids=str)
def test_interpreted_matches_portable(interpreter, primitive, case):
    from gpucluster._kernels import cuda

    assert_matches_portable(cuda, primitive, case, HOST)
    assert interpreter


@pytest.mark.parametrize(("primitive", "case"), CASES, ids=str)
def test_cpu_matches_portable(primitive, case):
    assert_matches_portable(cpu, primitive, case, HOST)


def test_generic_cpu_matches_portable():
    """A CPU with narrower SIMD registers uses smaller tiles."""
    code = """
        from gpucluster._arrays.devices import HOST
        from gpucluster._kernels import cpu
        from tests.kernels.cuda.cases import RUNNERS, assert_matches_portable, list_cases
        for primitive in RUNNERS:
            for case in list_cases(primitive, is_quick=True):
                assert_matches_portable(cpu, primitive, case, HOST)
        print(cpu.simd.TILE_BYTES)
    """
    assert run_python(code, NUMBA_CPU_NAME="generic") == "64"


@pytest.mark.gpu
@pytest.mark.parametrize(("primitive", "case"), CUDA_CASES, ids=str)
def test_gpu_matches_portable(primitive, case):
    from gpucluster._kernels import cuda

    assert_matches_portable(cuda, primitive, case, get_cuda_device())


@pytest.mark.gpu
def test_build_error_falls_back_to_portable(monkeypatch):
    from gpucluster._kernels.cuda import launcher

    def compile_or_fail(variant, *arguments):
        if variant.kernel.fn.__module__.endswith(".sums"):
            raise OSError("ptxas crashed")
        return compile_variant(variant, *arguments)

    X = make_samples("blobs", 60, 3)
    expected = KMeans(3, init=X[:3], device="cpu").fit(X).labels_
    backend = BackendWithFallback("gpucluster._kernels.cuda")
    compile_variant = launcher.compile_variant
    monkeypatch.setattr(selection, "get_tuned_backend", {get_cuda_device(): backend}.get)
    monkeypatch.setattr(launcher, "compile_variant", compile_or_fail)
    monkeypatch.setattr(launcher, "_functions", {})
    with pytest.warns(RuntimeWarning, match="is unavailable.*ptxas crash") as records:
        model = KMeans(3, init=X[:3], device="cuda").fit(X)
    assert len(records) == 2 and model.kernels_ == "cuda and portable"
    assert_array_equal(model.labels_, expected)


def test_import_error_falls_back_to_portable():
    backend = BackendWithFallback("gpucluster._kernels.missing")
    X = np.eye(2)
    with pytest.warns(RuntimeWarning, match="'compute_paired_rdist' is unavailable: No module"):
        rdists = backend.compute_paired_rdist(X, None, X, np.array([1, 1]), SUM_OF_SQUARES)
    assert rdists.tolist() == [2, 0]
    assert backend.NAME == "cuda and portable"
