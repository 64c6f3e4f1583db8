"""Bounds on peak memory and operation counts for worst-case inputs."""

import numpy as np
import pytest
import scipy.cluster.hierarchy
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist

import gpucluster as gc
from bench.datasets import make_text
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._host import diana
from gpucluster._kernels.cpu.cells import get_cell_boxes
from gpucluster._kernels.interface import Tree
from gpucluster._kernels.portable import search as portable_search
from gpucluster._search.block_index import BlockIndex
from gpucluster.cluster._centroid import _breathing as breathing
from gpucluster.neighbors import _kneighbors_classifier as kneighbors
from tests.support.data import compute_distances, make_samples
from tests.support.memory import trace_memory
from tests.support.spies import record_calls


def measure_peak_bytes(function):
    # With one backend and one thread, the warm-up call makes all imports and cached allocations.
    with gc.config(kernels="tuned", threads=1):
        function()
        with trace_memory() as get_peak_bytes:
            function()
            return get_peak_bytes()


def test_diagonal_mixture_memory_is_linear_in_n_features():
    def measure_fit(n_features):
        X = make_samples("blobs", 40, n_features, n_centers=2)
        return measure_peak_bytes(lambda: gc.GaussianMixture(2, covariance_type="diag").fit(X))

    assert measure_fit(4000) < 5 * measure_fit(1000)


@pytest.mark.parametrize("library", ["pandas", "polars", "scipy.sparse"])
def test_dataframe_and_sparse_queries_are_batched(library):
    module = pytest.importorskip(library)
    convert = getattr(module, "DataFrame", None) or module.csr_array
    X = make_samples("blobs", 20_000, 4)
    queries = convert(X)
    y = np.arange(100) % 50
    model = gc.KNeighborsClassifier(40).fit(queries[:100], y)
    with gc.config(memory="2MB"):
        assert measure_peak_bytes(lambda: model.predict(queries)) < 5e6
        assert_array_equal(
            model.predict(queries), gc.KNeighborsClassifier(40).fit(X[:100], y).predict(X)
        )


def test_kneighbors_graph_is_batched():
    X = make_samples("blobs", 60_000, 32, "float16")
    model = gc.NearestNeighbors(1, metric="cosine").fit(X[:100])
    with gc.config(memory="2MB"):
        assert measure_peak_bytes(lambda: model.kneighbors_graph(X)) < 5e6


def test_duplicate_sparse_rows_are_not_densified(monkeypatch):
    X = make_text(10, 5000)[np.arange(4000) % 10]
    element_counts = record_calls(
        monkeypatch, scipy.sparse.csr_matrix, "toarray", lambda dense, *_: dense.size
    )
    assert gc.KMeans(10, init=X[:10].toarray()).fit(X).inertia_ < 1e-20
    assert sum(element_counts) < 0.05 * 4000 * 5000


@pytest.mark.parametrize("estimator_class", [gc.KMeans, gc.MiniBatchKMeans])
def test_empty_columns_use_memory_only_in_cluster_centers(monkeypatch, estimator_class):
    text = make_text(200, 300)
    columns = np.sort(np.random.default_rng(0).choice(2**16, 300, replace=False))
    X = scipy.sparse.csr_array((text.data, columns[text.indices], text.indptr), (200, 2**16))
    model = estimator_class(4, random_state=0, max_iter=9)
    assert measure_peak_bytes(lambda: model.fit(X)) < 2 * 4 * 2**16 * 8
    monkeypatch.setattr(
        "gpucluster.cluster._centroid._base.FeatureSubset.from_nonzero_columns", lambda *_: None
    )
    expected = estimator_class(4, random_state=0, max_iter=9).fit(X)
    assert_array_equal(model.labels_, expected.labels_)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_vote_cost_is_independent_of_n_classes(monkeypatch, fast_backend, weights):
    X = make_samples("blobs", 900, 2)
    y = np.random.default_rng(0).integers(300, size=900)
    X = np.vstack([X, X[:400] + 0.01])
    y = np.append(y, y[:400])
    model = gc.KNeighborsClassifier(weights=weights).fit(fast_backend.put(X), y)
    queries = fast_backend.put(X[:200] + 0.02)
    expected = model.classes_[fast_backend.get(model.predict_proba(queries)).argmax(axis=1)]
    element_counts = record_calls(
        monkeypatch, kneighbors, "_count_votes", lambda votes, *_: votes.size
    )
    assert_array_equal(fast_backend.get(model.predict(queries)), expected)
    assert sum(element_counts) == 200 * 5


def test_long_class_label_does_not_pad_other_labels():
    X = make_samples("blobs", 20_000, 2)

    def measure_fit(first_label):
        y = [first_label] + ["a", "b"] * 9999 + ["a"]
        assert gc.NearestCentroid().fit(X, y).predict(X[:1]).tolist() == [first_label]
        return measure_peak_bytes(lambda: gc.NearestCentroid().fit(X, y).predict(X))

    assert measure_fit("c" * 1000) < 2 * measure_fit("c")


@pytest.mark.parametrize(
    "model", [gc.KMeans(3), gc.GaussianMixture(), gc.NearestCentroid()], ids=str
)
def test_fortran_ordered_queries_are_copied_in_batches(model):
    X = np.asfortranarray(make_samples("blobs", 250_000, 48))
    model.fit(X[:300], np.arange(300) % 3)
    assert measure_peak_bytes(lambda: model.predict(X)) < X.nbytes / 2
    assert_array_equal(model.predict(X), model.predict(np.ascontiguousarray(X)))


@pytest.mark.parametrize(
    "function",
    [gc.HDBSCAN().fit, gc.linkage, lambda X: gc.NearestNeighbors().fit(X).kneighbors(X + 0.5)],
    ids=["HDBSCAN", "single linkage", "neighbors"],
)
def test_duplicates_avoid_all_pairs_comparison(monkeypatch, function):
    X = make_samples("blobs", 4, 7)[np.arange(4000) % 4]
    pair_counts = record_calls(
        monkeypatch, portable_search, "_bound_rdists", lambda _, X, Y, reduction: len(X) * len(Y)
    )
    with gc.config(kernels="portable"):
        function(X)
    assert sum(pair_counts) < 4000**2 / 2


@pytest.mark.parametrize("k", [1, 3, 40])
def test_duplicate_neighbors_are_ordered_by_index(backend, small_cells, k):
    X = make_samples("blobs", 30, 8)[np.minimum(np.arange(200) * 7 % 200, 29)]
    indices = gc.NearestNeighbors(k).fit(backend.put(X)).kneighbors(backend.put(X[:20] + 0.1))[1]
    expected = np.argsort(compute_distances(X[:20] + 0.1, X), axis=1, kind="stable")[:, :k]
    assert_array_equal(backend.get(indices), expected)


@pytest.mark.parametrize("n_features", [8, 9])
@pytest.mark.parametrize("kind", ["blobs", "dates", "outlier"])
def test_float32_filter_is_used_only_if_it_resolves_cells(kind, n_features):
    X = make_samples("blobs", 8000, n_features, n_centers=8)
    if kind == "dates":
        X[:, 0] = 1.7e9 + 1e7 * (np.arange(8000) % 4)
    elif kind == "outlier":
        X[17, 3] = 1e30
    blocks = BlockIndex(X, EUCLIDEAN).blocks
    assert (getattr(blocks, "affine", None) is not None) == (kind == "blobs")
    assert isinstance(blocks, Tree) == (kind != "blobs" and n_features == 8)
    distances = gc.NearestNeighbors(3).fit(X).kneighbors(X[:50])[0]
    assert_allclose(distances, np.sort(compute_distances(X[:50], X))[:, :3], 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cells_have_bounding_boxes_with_dominant_feature(dtype):
    X = make_samples("blobs", 2000, 20, dtype, n_centers=8)
    assert get_cell_boxes(BlockIndex(X, EUCLIDEAN).blocks, EUCLIDEAN.reduction) is None
    X[:, 0] = 1e7 * (np.arange(2000) % 4)
    queries = X[:50] + np.eye(1, 20, dtype=dtype) * 4e6
    with gc.config(kernels="tuned"):
        cells = BlockIndex(X, EUCLIDEAN).blocks
        assert len(get_cell_boxes(cells, EUCLIDEAN.reduction)) == len(cells.radii)
        merges = gc.linkage(X)
        indices = gc.NearestNeighbors(3).fit(X).kneighbors(np.tile(queries, (20, 1)))[1]
    assert_allclose(merges[:, 2], scipy.cluster.hierarchy.linkage(X)[:, 2], 1e-14)
    # The dominant feature adds a constant to all candidates, so the other features rank them.
    is_candidate = X[:, 0] == X[:50, :1]
    distances = np.where(is_candidate, compute_distances(X[:50], X), np.inf)
    actual = np.take_along_axis(distances, indices[:50], axis=1)
    assert_allclose(actual**2, np.sort(distances)[:, :3] ** 2, atol=0.05)


class CountingArray(np.ndarray):
    read_count = 0

    def __getitem__(self, index):
        CountingArray.read_count += 1
        return super().__getitem__(index)


def test_diana_does_not_rescan_all_pairs_per_outlier(monkeypatch):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(200, 20)) * generator.lognormal(0, 2, (200, 1))
    distances = pdist(X)
    actual = diana.run_diana.__wrapped__(distances.view(CountingArray), len(X))
    assert CountingArray.read_count < 25 * len(distances)
    monkeypatch.setattr(diana, "_MIN_SIZE_RATIO", len(X))
    assert_array_equal(actual, diana.run_diana.__wrapped__(distances, len(X)))


@pytest.mark.parametrize("method", ["ward", "rms"])
@pytest.mark.parametrize("n_features", [1, 9])
def test_linkage_avoids_quadratic_scan_for_increasing_spacing(monkeypatch, method, n_features):
    X = (np.arange(2500.0)[:, None] ** 2 + make_samples("uniform", 2500, n_features) / 10)[::-1]
    expected = gc.linkage(pdist(X), method)
    monkeypatch.delattr("gpucluster.cluster._hierarchical._reciprocal.merge_by_means")
    assert_allclose(gc.linkage(X, method), expected, 1e-9)


@pytest.mark.parametrize(("n_clusters", "max_iter", "max_total"), [(500, 300, 19), (60, 12, 12)])
def test_breathing_iteration_count_is_bounded(monkeypatch, n_clusters, max_iter, max_total):
    iteration_counts = record_calls(
        monkeypatch, breathing, "run_fixed_steps", lambda *arguments: arguments[-1]
    )
    gc.KMeans(n_clusters, max_iter=max_iter, random_state=0).fit(make_samples("uniform", 9000, 2))
    assert 0 < sum(iteration_counts) <= max_total


def test_fine_cells_separate_small_clusters():
    X = make_samples("separated", 40_000, 8, "float32", n_centers=400) / 1000
    X += make_samples("uniform", *X.shape, "float32")
    radii = BlockIndex(X, EUCLIDEAN, use_fine_cells=True).blocks.radii
    assert np.median(radii) < 2  # a cell that spans two clusters has a radius of about 10
