"""`device="auto"` keeps a medium job on the CPU until its kernels are in the on-disk caches."""

import shutil
import types

import numpy as np
import pytest

import gpucluster as gc
from gpucluster._arrays.devices import HOST
from gpucluster._kernels import compiled_jobs, selection
from tests.support.data import make_samples

X = make_samples("blobs", 40, 3, "float32")


@pytest.fixture(autouse=True)
def caches(monkeypatch, tmp_path):
    """Use empty caches for the markers, and one thread."""
    for name in ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(compiled_jobs, "_completed_jobs", set())
    with gc.config(threads=1):
        yield tmp_path


@pytest.fixture
def mock_gpu(monkeypatch):
    gpu = types.SimpleNamespace(name="cuda:0", handle=types.SimpleNamespace(id=0))
    gpu.handle.compute_capability = "90"
    monkeypatch.setattr(selection, "get_cuda_error", lambda: None)
    monkeypatch.setattr(selection, "get_cuda_device", lambda: gpu)
    monkeypatch.setattr(selection, "get_free_bytes", lambda index: 2**30)
    return gpu


def select_auto_device(cpu_seconds, job="job"):
    cost = selection.Cost(cpu_seconds * selection._CPU_OPERATIONS_PER_SECOND)
    return selection.select_device("auto", X, cost, lambda: job)


def test_only_a_large_job_repays_compiling(mock_gpu):
    assert select_auto_device(100) is mock_gpu
    assert select_auto_device(5) is HOST


def test_medium_job_does_not_initialize_cuda(monkeypatch):
    monkeypatch.setattr(selection, "get_cuda_error", lambda: pytest.fail("CUDA was initialized"))
    assert select_auto_device(5) is HOST


@pytest.mark.parametrize("change", ["TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "GPU", "sources"])
def test_compiled_job_uses_gpu_until_caches_are_stale(mock_gpu, caches, monkeypatch, change):
    compiled_jobs.record_compiled_job("job", mock_gpu)
    compiled_jobs._completed_jobs.clear()  # as in a new process
    assert select_auto_device(5) is mock_gpu
    assert select_auto_device(0.001) is HOST
    assert select_auto_device(5, "other job") is HOST
    if change == "GPU":
        mock_gpu.handle.compute_capability = "89"
    elif change == "sources":
        monkeypatch.setattr(compiled_jobs, "_hash_compiler_inputs", lambda: "other")
    else:
        shutil.rmtree(caches / change)
    assert select_auto_device(5) is HOST


def test_process_remembers_job_if_caches_are_unwritable(mock_gpu, caches):
    (caches / "TRITON_CACHE_DIR").touch()
    compiled_jobs.record_compiled_job("job", mock_gpu)
    assert select_auto_device(5) is mock_gpu


def test_job_depends_on_method_options_and_layout_but_not_size(monkeypatch):
    def describe_call(function, *arguments):
        function(*arguments)
        return jobs[-1]

    def record_job(request, samples, cost, describe_job):
        jobs.append(describe_job())
        return HOST

    jobs = []
    monkeypatch.setattr("gpucluster._estimator.call.select_device", record_job)
    model = gc.KMeans(2)
    calls = [
        (model.fit, X[:, :2]),
        (model.fit, X.astype(np.float64)),
        (model.fit, X),
        (model.predict, X),
        (gc.KMeans(2, metric="cosine").fit, X),
        (gc.MiniBatchKMeans(2).fit, X),
        (gc.pairwise_distances, X),
        (gc.pairwise_distances, X, None, "manhattan"),
    ]
    descriptions = [describe_call(*call) for call in calls]
    assert len(set(descriptions)) == len(calls)
    assert describe_call(gc.KMeans(3, device="cpu").fit, X[:20]) == descriptions[2]
    assert describe_call(gc.pairwise_distances, X, X[:5], "euclidean") == descriptions[6]


@pytest.mark.gpu
def test_auto_uses_gpu_after_job_has_run_on_it(monkeypatch):
    monkeypatch.setattr(selection, "_is_gpu_faster", lambda *arguments: len(arguments) == 2)
    model = gc.GaussianMixture(init_params="random")
    assert model.fit(X).device_ == "cpu"
    gc.GaussianMixture(init_params="random", device="cuda").fit(X)
    compiled_jobs._completed_jobs.clear()
    assert model.fit(X).device_ == "cuda:0"
