"""Every method returns the same results on a GPU as on the CPU."""

import numpy as np
import pytest

from gpucluster._arrays.devices import get_cuda_device
from gpucluster._arrays.ops import scatter
from gpucluster.cli import _self_test as self_test
from gpucluster.cli._main import main
from gpucluster.cli._self_test import JOBS, compute_outputs, find_mismatch, make_check_data

pytestmark = pytest.mark.gpu


def assert_matches_cpu(job_name, data, input_device, device):
    expected = compute_outputs(job_name, data, "cpu", "portable")
    if input_device is not None:
        data = data._replace(X=input_device.put(data.X), y=input_device.put(data.y))
    assert find_mismatch(compute_outputs(job_name, data, device, "tuned"), expected) is None


@pytest.mark.parametrize("job_name", JOBS)
@pytest.mark.parametrize("n_features", [3, 19])
def test_input_on_gpu(gpu, job_name, n_features):
    assert_matches_cpu(job_name, make_check_data(n_features, "float32"), gpu, "auto")


@pytest.mark.parametrize("job_name", JOBS)
def test_input_on_host(gpu, job_name):
    assert_matches_cpu(job_name, make_check_data(19, "float64"), None, gpu.name)


@pytest.mark.parametrize("job_name", JOBS)
def test_input_on_another_gpu(gpu, job_name):
    if gpu == get_cuda_device(0):
        pytest.skip("needs two GPUs")
    assert_matches_cpu(job_name, make_check_data(3, "float32"), gpu, "cuda:0")


def test_check_fails_if_scatters_round_to_float32(monkeypatch, capsys):
    """CuPy's `minimum.at` rounds float64 values to float32."""
    import cupy

    def scatter_with_cupy(reduction, target, indices, values):
        if target.dtype == np.float64 and isinstance(target, cupy.ndarray):
            getattr(cupy, reduction).at(target, indices, values)
        else:
            scatter(reduction, target, indices, values)

    monkeypatch.setattr(self_test, "JOBS", {"HDBSCAN": JOBS["HDBSCAN"]})
    assert main(["check", "--quick"]) == 0
    # Without its fused kernel, this step scatters the scores.
    monkeypatch.delattr("gpucluster._kernels.cuda.store_edges")
    monkeypatch.setattr("gpucluster._search.outgoing_edges.scatter", scatter_with_cupy)
    assert main(["check", "--quick"]) == 1
    assert "HDBSCAN              DIFFERS" in capsys.readouterr().out
