import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal

import gpucluster
from gpucluster import NearestNeighbors, pairwise_distances
from tests.support.data import (
    DATASET_KINDS,
    METRICS,
    compute_distances,
    fit_metric_params,
    get_atol,
    make_metric_samples,
    make_samples,
    select_radius,
)

pytestmark = pytest.mark.usefixtures("small_cells")


def assert_k_nearest(actual, expected, atol=0):
    distances, indices = actual
    k = indices.shape[1]
    assert_allclose(distances, np.sort(expected, axis=1)[:, :k], 1e-12, atol)
    assert_allclose(distances, np.take_along_axis(expected, indices, axis=1), 1e-12, atol)
    assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all()
    if (expected**2 - np.round(expected**2) < 1e-12).all():  # on a lattice, ties are exact
        assert_array_equal(indices, np.argsort(expected, axis=1, kind="stable")[:, :k])


def find_k_nearest(backend, model, queries, k):
    return [backend.get(array) for array in model.kneighbors(backend.put(queries), k)]


def check_radius_neighbors(backend, model, queries, expected, radius, atol=0):
    actual = model.radius_neighbors(backend.put(queries), radius, sort_results=True)
    for distances, indices, row in zip(*actual, expected, strict=True):
        distances = backend.get(distances)
        indices = backend.get(indices)
        assert sorted(indices) == np.flatnonzero(row <= radius).tolist()
        assert_allclose(distances, row[indices], 1e-12, atol)
        assert (np.diff(distances) >= 0).all()


@pytest.mark.parametrize("n_features", [4, 12])
@pytest.mark.parametrize("metric", METRICS)
def test_queries_match_reference_for_each_metric(backend, metric, n_features):
    n_samples = backend.select_size(900, 70)
    dtype = "float32" if n_features == 12 else "float64"
    X = make_metric_samples(metric, n_samples, n_features, dtype)
    Y = make_metric_samples(metric, n_samples // 3, n_features, dtype, seed=1)
    model = NearestNeighbors(metric=metric, **METRICS[metric]).fit(backend.put(X))
    expected = compute_distances(Y, X, metric, **fit_metric_params(metric, X))
    assert_k_nearest(find_k_nearest(backend, model, Y, 4), expected, get_atol(metric))
    check_radius_neighbors(
        backend, model, Y, expected, select_radius(expected, 0.04), get_atol(metric)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n_features", [1, 3, 17])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_ill_conditioned_data_matches_reference(backend, kind, n_features, dtype):
    backend.skip_if_interpreted(n_features == 1 or dtype == "float64")
    rows = make_samples(kind, backend.select_size(2000, 100), n_features, dtype)
    X = rows[: len(rows) * 4 // 5]
    Y = rows[::-3]
    for metric in ("euclidean", "manhattan")[: backend.select_size(2, 1)]:
        model = NearestNeighbors(metric=metric).fit(backend.put(X))
        expected = compute_distances(Y, X, metric)
        assert_k_nearest(find_k_nearest(backend, model, Y, 7), expected)
        check_radius_neighbors(backend, model, Y, expected, select_radius(expected, 0.02))


@pytest.mark.parametrize("n_features", [2, 20])
@pytest.mark.parametrize("n_queries", [1, 33])
def test_n_neighbors_is_at_most_n_samples(backend, n_features, n_queries):
    X = make_samples("lattice", backend.select_size(300, 37), n_features, "float32")
    model = NearestNeighbors().fit(backend.put(X))
    Y = X[:n_queries]
    for k in {1, 9, len(X) // 2, len(X)}:
        assert_k_nearest(find_k_nearest(backend, model, Y, k), compute_distances(Y, X))
    with pytest.raises(ValueError, match=f"n_neighbors = {len(X) + 1}"):
        find_k_nearest(backend, model, Y, len(X) + 1)


def test_high_dimensional_data_matches_reference(fast_backend):
    X = make_samples("blobs", 200, 4096, "float32")
    model = NearestNeighbors().fit(fast_backend.put(X))
    assert_k_nearest(find_k_nearest(fast_backend, model, X[:70], 3), compute_distances(X[:70], X))


@pytest.mark.parametrize("metric", METRICS)
def test_self_distances_are_exactly_zero(fast_backend, metric):
    X = make_metric_samples(metric, 200, 9, "float32")
    model = NearestNeighbors(metric=metric).fit(fast_backend.put(X))
    assert not find_k_nearest(fast_backend, model, X, 1)[0].any()


@pytest.mark.parametrize("n_features", [2, 10])
def test_self_queries_exclude_query_sample(backend, n_features):
    X = make_samples("duplicates", 64, n_features)
    model = NearestNeighbors().fit(backend.put(X))
    expected = compute_distances(X, X)
    np.fill_diagonal(expected, np.inf)
    distances, indices = find_k_nearest(backend, model, None, 3)
    assert_array_equal(indices, np.argsort(expected, axis=1, kind="stable")[:, :3])
    assert_allclose(distances, np.sort(expected, axis=1)[:, :3])
    check_radius_neighbors(backend, model, None, expected, 0.0)


@pytest.mark.parametrize("n_features", [2, 10])
@pytest.mark.parametrize(
    ("metric", "radius"), [("euclidean", 2**0.5), ("manhattan", 2), ("hamming", 0.3)]
)
def test_radius_is_inclusive(backend, n_features, metric, radius):
    X = make_samples("lattice", 50, n_features, "float32")
    model = NearestNeighbors(metric=metric).fit(backend.put(X))
    check_radius_neighbors(backend, model, X, compute_distances(X, X, metric), radius)


def test_radius_is_inclusive_for_integer_minkowski_distances():
    model = NearestNeighbors(p=3).fit(np.arange(200)[:, None])
    counts = [len(model.radius_neighbors([[0]], radius)[1][0]) for radius in range(200)]
    assert counts == list(range(1, 201))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_queries_outside_training_range_match_reference(backend, scale, metric):
    X = (make_samples("blobs", 60, 10) / scale).astype(np.float32)
    Y = make_samples("blobs", 20, 10, seed=1) * scale
    model = NearestNeighbors(metric=metric).fit(backend.put(X))
    assert_k_nearest(find_k_nearest(backend, model, Y, 2), compute_distances(Y, X, metric))


@pytest.mark.parametrize("n_features", [3, 20])
def test_cosine_supports_zero_rows_and_negative_similarities(backend, n_features):
    X = np.abs(make_samples("blobs", 40, n_features))
    X[[5, 9]] = 0
    Y = np.vstack([np.zeros(n_features), -X[0], X[1:5]])
    model = NearestNeighbors(metric="cosine").fit(backend.put(X))
    for queries in (Y, Y[:2]):
        distances, indices = find_k_nearest(backend, model, queries, 3)
        assert indices[0].tolist() == [0, 1, 2] and indices[1, :2].tolist() == [5, 9]
        assert distances[0].tolist() == [1, 1, 1] and distances[1, 2] > 1
    check_radius_neighbors(backend, model, Y, pairwise_distances(Y, X, "cosine"), 1.0, 1e-14)


def test_angular_distance_is_accurate_near_pi():
    X = np.array([[1, 0], [-1, 1e-9]])
    distances, _ = NearestNeighbors(metric="angular").fit(X).kneighbors(X[:1], 2)
    assert distances[0, 1] == pytest.approx(np.pi - 1e-9, abs=1e-14)


@pytest.mark.parametrize("metric", sorted(set(METRICS) - {"sqeuclidean", "cosine", "correlation"}))
def test_distances_satisfy_metric_axioms(metric):
    X = np.unique(make_metric_samples(metric, 40), axis=0)
    model = NearestNeighbors(metric=metric, **METRICS[metric]).fit(X)
    distances = model.kneighbors_graph(X, len(X), "distance").toarray()
    assert_array_equal(distances == 0, np.eye(len(X), dtype=bool))
    assert_allclose(distances, distances.T, 1e-13)
    assert (distances <= (distances[:, :, None] + distances).min(axis=1) * (1 + 1e-13)).all()


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_graphs_match_scikit_learn(mode):
    X = make_samples("blobs", 120, 3)
    model, reference = (
        estimator_class(radius=1.5).fit(X)
        for estimator_class in (NearestNeighbors, sklearn.neighbors.NearestNeighbors)
    )
    for method, queries in itertools.product(
        ("kneighbors_graph", "radius_neighbors_graph"), (None, X[:9] + 0.1)
    ):
        actual, expected = (
            getattr(estimator, method)(queries, mode=mode) for estimator in (model, reference)
        )
        assert actual.format == "csr"
        assert_allclose(actual.toarray(), expected.toarray())


def test_precomputed_matrix_matches_reference(backend):
    X = make_samples("blobs", 300, 3)
    train_matrix = compute_distances(X, X)
    query_matrix = compute_distances(make_samples("blobs", 20, 3, seed=1), X)
    model = NearestNeighbors(metric="precomputed").fit(backend.put(train_matrix))
    assert_k_nearest(find_k_nearest(backend, model, query_matrix, 4), query_matrix)
    check_radius_neighbors(backend, model, query_matrix, query_matrix, 1.0)
    assert_k_nearest(
        find_k_nearest(backend, model, None, 4), train_matrix + np.diag(np.full(300, 1e9))
    )


def test_precomputed_sparse_graph_matches_fit_on_samples():
    X = make_samples("duplicates", 200, 3)
    reference = NearestNeighbors().fit(X)
    graph = reference.kneighbors_graph(None, 12, "distance")
    model = NearestNeighbors(metric="precomputed").fit(graph)
    assert_array_equal(model.kneighbors(), reference.kneighbors())
    graph = reference.kneighbors_graph(X[:9] + 0.1, 6, "distance")
    assert_array_equal(model.kneighbors(graph), reference.kneighbors(X[:9] + 0.1))
    with pytest.raises(ValueError, match="fewer than 7 neighbors"):
        model.kneighbors(graph, 7)
    with pytest.raises(ValueError, match="Negative values"):
        model.fit(-scipy.sparse.eye_array(3))


@pytest.mark.parametrize("n_features", [2, 12])
def test_result_larger_than_memory_budget_raises(fast_backend, n_features):
    X = make_samples("uniform", 3000, n_features)
    model = NearestNeighbors().fit(fast_backend.put(X))
    with gpucluster.config(memory="10MB"):
        with pytest.raises(MemoryError, match="about 9,000,000 neighbors needs 144 MB"):
            model.radius_neighbors(fast_backend.put(X), 10)
        with pytest.raises(MemoryError, match=r"Listing 900,000 neighbors needs 14\.4 MB"):
            model.radius_neighbors(fast_backend.put(X[:300]), 10)
        with pytest.raises(MemoryError, match="needs 48 MB"):
            model.kneighbors(n_neighbors=1000)


@pytest.mark.parametrize("n_features", [2, 20])
def test_duplicate_rows_do_not_take_quadratic_time(tuned_backend, n_features):
    X = np.ones((tuned_backend.reduce_if_simulated(300_000, 100), n_features), np.float32)
    model = NearestNeighbors().fit(tuned_backend.put(X))
    _, indices = find_k_nearest(tuned_backend, model, None, 2)
    assert indices[[0, 1, -1]].tolist() == [[1, 2], [0, 2], [0, 1]]


@pytest.mark.parametrize("n_features", [2, 20])
def test_model_copies_training_data_and_is_picklable(n_features):
    X = make_samples("blobs", 100, n_features)
    queries = X[:10].copy()
    model = NearestNeighbors().fit(X)
    X[:] = 0
    for estimator in (model, pickle.loads(pickle.dumps(model))):
        indices = estimator.kneighbors(queries, 1, return_distance=False)
        assert indices[:, 0].tolist() == list(range(10))


def test_hamming_count_accepts_strings():
    model = NearestNeighbors(metric="hamming_count").fit(["1111", "0000", "1011"])
    assert [array.tolist() for array in model.kneighbors(["1001"], 3)] == [[[1, 2, 2]], [[2, 0, 1]]]


@pytest.mark.parametrize("n_features", [2, 9])
@pytest.mark.parametrize("kind", ["lattice", "uniform"])
@pytest.mark.parametrize("k", [64, 65, 130, 1500])
def test_large_k_matches_reference_for_any_row_order(fast_backend, k, kind, n_features):
    X = make_samples(kind, fast_backend.reduce_if_simulated(1500, 6), n_features)
    k = min(k, len(X))
    for rows in (X, X[np.argsort(X[:, 0])], X[np.argsort(-np.abs(X - X[0]).sum(axis=1))]):
        model = NearestNeighbors().fit(fast_backend.put(rows))
        assert_k_nearest(
            find_k_nearest(fast_backend, model, X[:20], k), compute_distances(X[:20], rows)
        )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("n_queries", [6, 70])
def test_small_query_batch_is_independent_of_thread_count(n_queries, metric):
    X = np.random.default_rng(0).integers(2, size=(40_000, 24)).astype(np.float32)
    X[::7] = X[0]
    X[::11] = 0
    results = []
    for n_threads in (1, 16):
        with gpucluster.config(kernels="tuned", threads=n_threads):
            results.append(NearestNeighbors(20, metric=metric).fit(X).kneighbors(X[:n_queries]))
    assert_array_equal(results[0], results[1])
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(compute_distances(X[:n_queries], X, metric), nan=1)  # zero rows
    assert_allclose(results[1][0], np.sort(expected, axis=1)[:, :20], 1e-12, 1e-14)


def test_mahalanobis_with_explicit_covariance_matches_scikit_learn():
    X = make_samples("blobs", 60, 3)
    options = {"metric": "mahalanobis", "metric_params": {"V": np.cov(X[:30].T)}}
    expected = sklearn.neighbors.NearestNeighbors(algorithm="ball_tree", **options).fit(X)
    assert_allclose(NearestNeighbors(**options).fit(X).kneighbors(), expected.kneighbors(), 1e-10)
