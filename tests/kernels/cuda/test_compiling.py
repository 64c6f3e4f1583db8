"""Every kernel compiles for each supported compute capability, with the installed Triton."""

import functools
import json
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest

import gpucluster
from gpucluster._arrays.devices import HOST
from gpucluster._distance.reductions import SumOfAbsolutes
from tests.kernels.cuda import test_cells, test_graph, test_kmeans, test_matrix, test_mixture
from tests.kernels.cuda.cases import CUDA_PRIMITIVES, RUNNERS, Case, list_cases
from tests.support.data import make_samples
from tests.support.processes import run_python

# These must use wide loads and, from sm_80, tensor cores.
PRODUCT_KERNELS = {"filter_by_products", "refine_by_products", "filter_by_anchor"}


def launch_every_kernel(device, is_quick=False):
    """Run each code path of each kernel."""
    from gpucluster._kernels import cuda

    for primitive in CUDA_PRIMITIVES:
        for case in list_cases(primitive, is_quick):
            RUNNERS[primitive](cuda, case, device)
    RUNNERS["find_k_nearest"](cuda, Case("float32", 72, SumOfAbsolutes(), k=5), device)
    for module in (test_cells, test_graph, test_kmeans, test_matrix, test_mixture):
        module.launch_kernels(device)
    tree, order = cuda.build_tree(device.put(make_samples("blobs", 300, 3, "float32")))
    cuda.compute_node_minima(order)
    cuda.sort_queries(tree.rows, tree)


def list_kernel_names():
    from gpucluster._kernels import cuda

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    return set(re.findall(r"(?<!def )\blaunch\(\s*(\w+),", sources))


def get_constants(variant):
    """Return the constants of `variant` by parameter name, or by field name in a named tuple."""
    return {
        variant.signature[i]._fields[field[0]] if field else variant.kernel.arg_names[i]: value
        for (i, *field), value in variant.constants
    }


@functools.cache
def record_variants(capability, is_quick):
    """Return the variants that the interpreter runs with the tile sizes for `capability`."""
    from gpucluster._kernels import cuda
    from gpucluster._kernels.cuda import launcher
    from tests.support import interpreter

    interpreter.launched.clear()
    with (
        mock.patch.multiple(launcher, run=interpreter.run, get_capability=lambda: capability),
        mock.patch("gpucluster._kernels.selection.get_tuned_backend", lambda device: cuda),
        gpucluster.config(kernels="tuned"),
    ):
        launch_every_kernel(HOST, is_quick)
    variants = [variant._replace(aligned_paths=()) for variant in interpreter.launched]
    return [
        {
            "module": variant.kernel.fn.__module__,
            "name": variant.kernel.fn.__name__,
            "constants": get_constants(variant),
            "variant": variant._replace(kernel=None),
        }
        for variant in dict.fromkeys(variants)
    ]


def compile_variants(directory, capability, is_quick=False):
    """Compile the variants for `capability`; if `is_quick`, only the first of each kernel."""
    records = record_variants(capability, is_quick or capability != 90)
    if is_quick:
        records = list({record["name"]: record for record in records[::-1]}.values())
    (directory / "variants").write_bytes(pickle.dumps(records))
    code = "from tests.kernels.cuda.compile_variants import main; main()"
    return json.loads(run_python(code, directory / "variants", capability, TRITON_INTERPRET=None))


def check_reports(reports, capability):
    spills = {}
    for report in reports:
        constants = report["constants"]
        if report["name"] in PRODUCT_KERNELS:
            assert report["has_vector_loads"], report
            assert report["has_tensor_cores"] == (capability > 75), report
        # GPUs with fast float64 never select the fixed-point mixture.
        is_selected = capability not in (80, 90) or not constants.get("USE_DIGITS")
        if is_selected and report["spilled_bytes"] > (0 if capability > 75 else 64):
            spills[report["name"], str(constants)] = report["spilled_bytes"]
        if report["name"] == "_fill_paired_rdist" and constants["P"] == 2:
            assert not report["has_float64_fma"], report
    assert not spills, "\n".join(map(str, spills.items()))
    assert {report["name"] for report in reports} >= PRODUCT_KERNELS


def test_each_kernel_compiles(interpreter, tmp_path):
    check_reports(compile_variants(tmp_path, 90, is_quick=True), 90)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
def test_variants_compile_without_spills(interpreter, tmp_path, capability):
    check_reports(compile_variants(tmp_path, capability), capability)


def test_cases_launch_every_kernel(interpreter):
    assert {record["name"] for record in record_variants(90, True)} == list_kernel_names()


@pytest.mark.gpu
def test_every_kernel_launches_on_gpu(gpu, monkeypatch):
    from gpucluster._kernels.cuda import launcher

    monkeypatch.setattr(launcher, "run", run := mock.Mock(wraps=launcher.run))
    with gpu.activate():
        launch_every_kernel(gpu, is_quick=True)
    assert {
        launch.variant.kernel.fn.__name__ for call in run.call_args_list for launch in call.args[0]
    } == list_kernel_names()


def test_cuda_12_driver_gets_cuda_12_cubin():
    """For sm_90, ptxas 12 writes version 7 of the ELF ABI, and ptxas 13 writes version 8."""
    pytest.importorskip("triton")
    code = """
        import numpy as np
        from gpucluster._distance.reductions import SUM_OF_SQUARES
        from gpucluster._kernels.cuda import compute_paired_rdist, launcher
        launcher.select_assembler(12090)
        launcher.run = lambda launches: print(
            launcher.compile_variant(launches[0].variant, 90).asm["cubin"][8]
        )
        X = np.zeros((1, 1))
        compute_paired_rdist(X, None, X, np.zeros(1, int), SUM_OF_SQUARES)
    """
    assert run_python(code, TRITON_INTERPRET=None) == "7"
