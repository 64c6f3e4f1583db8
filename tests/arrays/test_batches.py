"""Memory maps larger than the memory budget give the same results as in-memory arrays."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpucluster as gc
from tests.conftest import IS_SIMULATED
from tests.support.data import make_samples
from tests.support.memory import trace_memory


@pytest.fixture(scope="module")
def full_memmap(tmp_path_factory):
    """Return a float16 memory map, so that each batch requires a conversion."""
    path = tmp_path_factory.mktemp("mapped") / "rows.npy"
    np.save(path, make_samples("blobs", 200_000, 48, "float16"))
    return np.load(path, mmap_mode="r")


@pytest.fixture
def memmap(full_memmap, device):
    """Return the memory map, truncated on the simulated GPU to a few batches."""
    return full_memmap[:4000] if IS_SIMULATED and device == "cuda" else full_memmap


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with gc.config(kernels="tuned", threads=2):
        yield request.param


@contextlib.contextmanager
def assert_not_copied(memmap):
    with gc.config(memory="3MB"), trace_memory() as get_peak_bytes:
        yield
        # The simulator allocates device memory on the host.
        assert get_peak_bytes() < memmap.nbytes or IS_SIMULATED


@pytest.mark.parametrize(
    "model",
    [
        gc.KMeans(7, max_iter=4),
        gc.MiniBatchKMeans(7, batch_size=200),
        gc.GaussianMixture(6, covariance_type="diag"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_batched_fit_matches_in_memory_fit(memmap, device, model):
    model = clone(model).set_params(random_state=0, device=device)
    expected = clone(model).fit(np.array(memmap))
    with assert_not_copied(memmap):
        labels = model.fit_predict(memmap)
    assert_array_equal(labels, expected.predict(memmap))
    if hasattr(model, "means_"):
        assert_allclose(model.means_, expected.means_, atol=1e-10)
    else:
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(
    "model",
    [
        gc.KNeighborsClassifier(),
        gc.NearestCentroid(),
        gc.MeanDistanceClassifier(),
        gc.PrototypeClassifier(),
        gc.LeaderClustering(12),
        gc.MaxMinClustering(),
        gc.DBSCAN(9),
        gc.ISODATA(6),
    ],
    ids=lambda model: type(model).__name__,
)
def test_batched_predict_matches_unbatched(memmap, device, model):
    model = clone(model).set_params(device=device).fit(memmap[:200], np.arange(200) % 3)
    expected = model.predict(memmap)
    with assert_not_copied(memmap):
        labels = model.predict(memmap)
    assert_array_equal(labels, expected)


def test_batched_neighbor_queries_match_unbatched(memmap, device):
    model = gc.NearestNeighbors(2, radius=7, device=device).fit(memmap[:200])
    expected = model.kneighbors(memmap)
    expected_graph = model.radius_neighbors_graph(memmap)
    with assert_not_copied(memmap):
        actual = model.kneighbors(memmap)
    assert_array_equal(actual, expected)
    assert expected_graph.nnz > len(memmap) / 200
    with assert_not_copied(memmap):
        assert (model.radius_neighbors_graph(memmap) != expected_graph).nnz == 0


def test_nan_error_reports_global_row_index():
    X = make_samples("blobs", 5000, 2)
    model = gc.NearestCentroid().fit(X[:9], np.arange(9) % 2)
    X[4321, 1] = np.nan
    with gc.config(memory="50kB"), pytest.raises(ValueError, match="row 4321"):
        model.predict(X)
