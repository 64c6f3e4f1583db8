"""Chunked transfers copy every layout, in stream order, and samples stay on a GPU if they fit."""

import sys
import types

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gpucluster as gc
from gpucluster._arrays import transfers
from gpucluster._arrays.batches import Dataset
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.sparse import as_dense
from gpucluster._arrays.uploads import upload_batches
from gpucluster._distance.minkowski import EUCLIDEAN
from tests.support.spies import record_calls

VALUES = np.arange(1, 1201.0).reshape(100, 12)
LAYOUTS = {
    "C": VALUES,
    "Fortran": np.asfortranarray(VALUES),
    "strided": VALUES[::-1, ::2],
    "big-endian": VALUES.astype(">f4"),
    "wide rows": VALUES.reshape(2, 600),
    "3-D": VALUES.reshape(3, 4, 100),
    "bool": VALUES % 3 == 0,
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 256)
    with gc.config(threads=3):
        yield


@pytest.fixture
def kernels(monkeypatch):
    """Mock CuPy so that work runs only when it is awaited. Return the queue of kernels."""
    queued = []
    results = []

    class MockStream:
        def __init__(self, non_blocking=False):
            self.tasks = []

        def record(self):
            return len(queued)

        def wait_event(self, n_queued):
            self.tasks.append(lambda: run_kernels(n_queued))

        def synchronize(self):
            while self.tasks:
                self.tasks.pop(0)()

    class MockDevice:
        def __init__(self, index):
            self.id = index

        def __enter__(self):
            return self

        def __exit__(self, *_):
            return False

    class MockArray(np.ndarray):
        device = MockDevice(0)

        def set(self, source, stream):
            stream.tasks.append(lambda: np.copyto(self, source))

        def get(self, stream, out, blocking):
            stream.tasks.append(lambda: np.copyto(out, self))

    def run_kernels(n_queued):
        results.extend(kernel() for kernel in queued[len(results) : n_queued])
        return results

    cupy = types.SimpleNamespace(
        cuda=types.SimpleNamespace(Stream=MockStream, get_current_stream=MockStream),
        empty=lambda *arguments: np.zeros(*arguments).view(MockArray),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", types.SimpleNamespace(empty_pinned=np.empty))
    with gc.config(threads=1):  # `run_kernels` is not thread-safe
        yield types.SimpleNamespace(launch=queued.append, finish=lambda: run_kernels(len(queued)))


def test_uploads_never_overwrite_a_buffer_in_use(kernels):
    batches = np.array_split(VALUES, 7)
    for array in upload_batches(batches, types.SimpleNamespace(is_cuda=True)):
        kernels.launch(array.sum)
    assert kernels.finish() == [batch.sum() for batch in batches]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_download_follows_queued_kernels(kernels, layout):
    array = transfers.upload_array(LAYOUTS[layout])
    assert_array_equal(array, LAYOUTS[layout])
    kernels.launch(lambda: np.copyto(array, LAYOUTS[layout][::-1]))
    assert_array_equal(transfers.download_array(array), LAYOUTS[layout][::-1])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_array_is_transferred_in_chunks(gpu, monkeypatch, layout):
    calls = record_calls(monkeypatch, transfers, "_transfer_chunks", lambda *_: None)
    array = gpu.put(LAYOUTS[layout])
    assert array.device.id == gpu.handle.id and array.flags.c_contiguous
    assert_array_equal(array.get(), LAYOUTS[layout])
    assert_array_equal(to_host(array), LAYOUTS[layout])
    assert len(calls) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "free_ratio", "budget_ratio", "is_resident"),
    [
        ("float32", 2.2, None, True),
        ("float32", 1.6, None, False),  # no room for the float16 copy
        ("uint8", 2.2, None, False),  # no room for the float64 copy
        ("float32", 100, 1.8, True),
        ("float32", 100, 1.6, False),
    ],
)
def test_samples_stay_on_gpu_if_they_fit(
    gpu, monkeypatch, dtype, free_ratio, budget_ratio, is_resident
):
    """The ratios are to the samples' size in float32."""
    X = np.broadcast_to(np.ones(64, dtype), (10**6, 64))
    monkeypatch.setattr("gpucluster._arrays.memory._CUDA_RESERVED_BYTES", 0)
    monkeypatch.setattr(
        "gpucluster._arrays.memory.get_free_bytes", lambda _: 4 * X.size * free_ratio
    )
    monkeypatch.setattr(Dataset, "_summarize", lambda *_: None)
    with gpu.activate(), gc.config(memory=4 * X.size * budget_ratio if budget_ratio else "auto"):
        assert (len(Dataset(X, None, gpu, EUCLIDEAN).map(len, prefetch=False)) == 1) == is_resident


@pytest.mark.gpu
@pytest.mark.parametrize("matrix_format", ["csr", "csc", "coo"])
def test_sparse_matrix_on_another_gpu_is_read(gpu, matrix_format):
    with gpu.activate():
        Y = gpu.put(scipy.sparse.csr_matrix(VALUES[:5])).asformat(matrix_format)
    assert_array_equal(to_host(as_dense(Y)), VALUES[:5])
    assert_allclose(
        gc.pairwise_distances(VALUES[:3], Y), gc.pairwise_distances(VALUES[:3], VALUES[:5])
    )
