"""GPU selection, CPU fallback, and free-memory accounting across allocators."""

import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpucluster as gc
from bench.datasets import make_text
from gpucluster._arrays import cuda_runtime
from gpucluster._arrays.cuda_runtime import get_cuda_error, get_free_bytes
from tests.support.data import make_samples
from tests.support.processes import run_python
from tests.support.spies import record_calls

pytestmark = pytest.mark.gpu
X = make_samples("blobs", 3000, 4)


@pytest.fixture(autouse=True)
def prefer_gpu(monkeypatch):
    monkeypatch.setattr("gpucluster._kernels.selection._is_gpu_faster", lambda *_: True)


@pytest.fixture
def pool():
    import cupy

    with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
        yield pool


def assert_gpu_is_unavailable(message):
    assert gc.KMeans(2, init=X[:2]).fit(X).device_ == "cpu"
    with pytest.raises(RuntimeError, match=message):
        gc.KMeans(2, device="cuda").fit(X)


def test_auto_selects_available_gpu():
    assert gc.KMeans(2, init=X[:2]).fit(X).device_ == "cuda:0"


def test_auto_selects_cpu_if_gpu_memory_is_low(pool):
    pool.set_limit(2**20)
    assert gc.KMeans(2, init=X[:2]).fit(X).device_ == "cpu"


@pytest.mark.parametrize("limit", [50_000, 400_000])
@pytest.mark.parametrize("model", [gc.DBSCAN(1.0), gc.HDBSCAN(20)], ids=str)
def test_auto_retries_fit_on_cpu_after_memory_error(monkeypatch, pool, model, limit):
    monkeypatch.setattr("gpucluster._kernels.selection._MIN_FREE_BYTES", 0)
    pool.set_limit(limit)
    actual = clone(model).fit(X)
    assert actual.device_ == "cpu"
    assert_array_equal(actual.labels_, clone(model).set_params(device="cpu").fit(X).labels_)
    with pytest.raises(MemoryError):
        clone(model).set_params(device="cuda").fit(X)


def test_auto_retries_query_on_cpu_after_memory_error(pool):
    model = gc.NearestNeighbors().fit(X)
    assert model.device_ == "cuda:0"
    pool.set_limit(pool.used_bytes() + 1)
    expected = gc.NearestNeighbors(device="cpu").fit(X).kneighbors(X)
    assert_array_equal(model.kneighbors(X), expected)


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState])
def test_retry_restores_model_and_random_state(monkeypatch, make_generator):
    def mock_store(self, data, *arguments):
        if data.device.is_cuda:
            raise MemoryError
        original_store(self, data, *arguments)

    original_store = gc.MiniBatchKMeans._store_labels
    monkeypatch.setattr(gc.MiniBatchKMeans, "_store_labels", mock_store)
    actual, expected = (
        gc.MiniBatchKMeans(4, random_state=make_generator(0), device=device)
        .partial_fit(X[:300])
        .partial_fit(X[300:600])
        for device in ("auto", "cpu")
    )
    assert actual.n_steps_ == 2
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)


def test_gpu_is_unavailable_after_illegal_memory_access(monkeypatch):
    assert get_cuda_error() is None
    monkeypatch.setattr("cupy.cuda.runtime.streamQuery", lambda stream: 700)
    assert_gpu_is_unavailable("cudaErrorIllegalAddress")


def test_gpu_is_unavailable_with_unsupported_cupy_version(monkeypatch):
    monkeypatch.setattr("cupy.__version__", "13.6.0")
    monkeypatch.setattr(
        cuda_runtime, "_get_import_error", cuda_runtime._get_import_error.__wrapped__
    )
    assert_gpu_is_unavailable(r"CuPy 13\.6\.0 is installed, but 14\.2 or later")


def test_gpu_is_unavailable_in_forked_process():
    code = """
        import os, gpucluster._kernels.selection
        from tests.arrays import test_devices
        gpucluster._kernels.selection._is_gpu_faster = lambda *_: True
        test_devices.test_auto_selects_available_gpu()
        if os.fork() == 0:
            test_devices.assert_gpu_is_unavailable("forked")
            print("the child used the CPU", flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "the child used the CPU"


def test_invalid_device_index_raises():
    with pytest.raises(ValueError, match="'cuda:99' does not exist"):
        gc.KMeans(2, device="cuda:99").fit(X)


@pytest.fixture
def driver_memory(monkeypatch):
    """Mock memGetInfo. Return the mutable list [free_bytes, total_bytes] that it reports."""
    monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", lambda: tuple(byte_counts))
    byte_counts = [2**10, 2**30]
    return byte_counts


def test_free_bytes_include_current_memory_pool(driver_memory, pool):
    pool.malloc(2**22)
    assert get_free_bytes(0) == 2**22 + 2**10
    pool.set_limit(2**20)
    assert get_free_bytes(0) == 2**20


def test_free_bytes_include_third_party_memory_pool(driver_memory):
    import cupy

    def allocate(n_bytes):
        if n_bytes > 3 * 2**26:
            raise MemoryError

    with cupy.cuda.using_allocator(allocate):
        assert get_free_bytes(0) == 2**27


def test_pytorch_cache_is_released(monkeypatch, driver_memory, pool):
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        memory_reserved=lambda index: 2**29,
        memory_allocated=lambda index: 2**28,
        empty_cache=lambda: driver_memory.__setitem__(0, 2**28),
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    assert get_free_bytes(0) == 2**28


def test_sparse_product_is_split_at_max_product_terms(monkeypatch):
    import cupyx.cusparse

    def count_terms(product, left, right):
        return int(np.diff(right.indptr.get())[left.indices.get()].sum())

    rows = make_text(60, 40, n_topics=2, n_words=10)
    term_counts = record_calls(monkeypatch, cupyx.cusparse, "spgemm", count_terms)
    monkeypatch.setattr("gpucluster._kernels.portable.sparse._MAX_PRODUCT_TERMS", 2000)
    actual = gc.pairwise_distances(rows, device="cuda")
    assert len(term_counts) > 1 and max(term_counts) <= 2000
    assert_allclose(actual, gc.pairwise_distances(rows.toarray(), device="cpu"), 1e-11)
