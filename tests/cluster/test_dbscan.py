import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_array_equal
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import radius_neighbors_graph

import gpucluster
from gpucluster import DBSCAN, pairwise_distances
from tests.support.data import (
    DATASET_KINDS,
    METRICS,
    compute_distances,
    fit_metric_params,
    make_metric_samples,
    make_samples,
    select_radius,
)

pytestmark = [
    pytest.mark.usefixtures("small_cells"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def run_reference_dbscan(distances, eps, min_samples, weights):
    """Return the labels and core sample indices. A border sample joins its nearest core sample."""
    is_neighbor = distances <= eps
    core_indices = np.flatnonzero((is_neighbor * weights).sum(axis=1) >= min_samples)
    if len(core_indices) == 0:
        return np.full(len(distances), -1), core_indices
    components = connected_components(is_neighbor[np.ix_(core_indices, core_indices)])[1]
    labels = components[distances[:, core_indices].argmin(axis=1)]
    return np.where(is_neighbor[:, core_indices].any(axis=1), labels, -1), core_indices


def check_dbscan(backend, X, distances, eps, min_samples, weights=None, **options):
    model = DBSCAN(eps, min_samples=min_samples, **options)
    model.fit(backend.put(X), sample_weight=backend.put(weights))
    labels, core_indices = run_reference_dbscan(
        distances, eps, min_samples, 1 if weights is None else weights
    )
    assert_array_equal(backend.get(model.core_sample_indices_), core_indices)
    assert_array_equal(backend.get(model.labels_), labels)
    return model


def assert_same_core_and_noise_labels(actual, expected):
    core_indices = expected.core_sample_indices_
    assert_array_equal(actual.core_sample_indices_, core_indices)
    assert_array_equal(actual.labels_[core_indices], expected.labels_[core_indices])
    assert_array_equal(actual.labels_ < 0, expected.labels_ < 0)


@pytest.mark.parametrize("n_features", [2, 10])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_matches_reference(backend, kind, n_features):
    backend.skip_if_interpreted(kind not in ("blobs", "lattice"))
    X = make_samples(kind, backend.select_size(1200, 70), n_features, "float32")
    distances = compute_distances(X, X)
    for n_neighbors in (3, 12, len(X) / 4)[: backend.select_size(3, 1)]:
        eps = select_radius(distances, n_neighbors / len(X))
        check_dbscan(backend, X, distances, eps, backend.select_size(9, 3))


@pytest.mark.parametrize("metric", METRICS)
def test_fit_and_predict_match_reference_for_each_metric(fast_backend, metric):
    X = make_metric_samples(metric, 400, 4)
    Y = make_metric_samples(metric, 60, 4, seed=1)
    parameters = fit_metric_params(metric, X)
    distances = compute_distances(X, X, metric, **parameters)
    eps = select_radius(distances, 0.012)
    model = check_dbscan(
        fast_backend, X, distances, eps, 5, metric=metric, metric_params=METRICS[metric]
    )
    core_indices = fast_backend.get(model.core_sample_indices_)
    core_labels = fast_backend.get(model.labels_)[core_indices]
    distances = compute_distances(Y, X[core_indices], metric, **parameters)
    expected = np.where(distances.min(axis=1) <= eps, core_labels[distances.argmin(axis=1)], -1)
    assert_array_equal(fast_backend.call(model.predict, Y), expected)


@pytest.mark.parametrize(("kind", "eps"), [("uniform", 0.012), ("lattice", 1), ("duplicates", 0.2)])
def test_matches_scikit_learn(kind, eps):
    X = make_samples(kind, 10_000, 2)
    assert_same_core_and_noise_labels(
        DBSCAN(eps, min_samples=6).fit(X), sklearn.cluster.DBSCAN(eps, min_samples=6).fit(X)
    )


def test_matches_scikit_learn_on_geonames():
    from bench.datasets import make_samples

    coordinates = make_samples(10**6, 2, "places", "float64")
    expected = sklearn.cluster.DBSCAN(8000 / 6_371_008.8, min_samples=10, metric="haversine")
    assert len(coordinates) > 200_000
    assert_same_core_and_noise_labels(
        DBSCAN(8000, min_samples=10, metric="geo").fit(coordinates),
        expected.fit(np.radians(coordinates)),
    )


@pytest.mark.parametrize("n_features", [2, 10])
def test_sample_weight_matches_reference(backend, n_features):
    X = make_samples("blobs", backend.select_size(600, 60), n_features)
    weights = np.arange(len(X)) % 7 / 2
    distances = compute_distances(X, X)
    check_dbscan(backend, X, distances, select_radius(distances, 0.05), len(X) // 15, weights)


@pytest.mark.parametrize("metric", ["euclidean", "hamming_count"])
@pytest.mark.parametrize("min_samples", [5, 16, 40])
def test_dense_blocks_match_reference(backend, metric, min_samples):
    X = make_samples("blobs", backend.select_size(1500, 130), 2, n_centers=3).round(
        0 if "ham" in metric else 5
    )
    distances = compute_distances(X, X, metric)
    eps = 1 if "ham" in metric else select_radius(distances, backend.select_size(0.04, 0.3))
    check_dbscan(backend, X, distances, eps, min_samples, metric=metric)


def test_fractional_weights_reach_min_samples_despite_rounding():
    model = DBSCAN(min_samples=1).fit(np.zeros((10, 1)), sample_weight=0.1)
    assert model.labels_.tolist() == [0] * 10


@pytest.mark.parametrize(("eps", "min_samples"), [(0.01, 1), (0.01, 3), (1.0, 70), (np.inf, 3)])
def test_cosine_with_zero_rows_matches_reference(fast_backend, eps, min_samples):
    X = make_samples("blobs", 100, 3)
    X[::9] = 0
    check_dbscan(
        fast_backend, X, pairwise_distances(X, metric="cosine"), eps, min_samples, metric="cosine"
    )


def test_precomputed_matrix_matches_reference(backend):
    X = make_samples("duplicates", 300, 2)
    distances = compute_distances(X, X)
    model = check_dbscan(backend, distances, distances, 0.8, 14, metric="precomputed")
    assert_array_equal(backend.call(model.predict, distances[:50]), backend.get(model.labels_)[:50])


@pytest.mark.parametrize("include_self", [True, False])
def test_precomputed_sparse_graph_matches_fit_on_samples(include_self):
    X = make_samples("duplicates", 300, 2)
    graph = radius_neighbors_graph(X, 1.0, mode="distance", include_self=include_self)
    model = DBSCAN(0.8, min_samples=14, metric="precomputed").fit(graph)
    assert_array_equal(model.labels_, DBSCAN(0.8, min_samples=14).fit(X).labels_)
    assert scipy.sparse.issparse(model.components_)


def test_dense_blobs_use_linear_memory(tuned_backend):
    generator = np.random.default_rng(0)
    expected = np.repeat(np.arange(12), 15_000)
    means = generator.uniform(0, 20_000, (12, 2))
    X = means[expected] + 15 * generator.normal(size=(len(expected), 2))
    with gpucluster.config(memory="30MB"):
        assert_array_equal(tuned_backend.call(DBSCAN(40, min_samples=10).fit_predict, X), expected)


@pytest.mark.parametrize(
    ("X", "eps"),
    [
        (np.arange(400_000.0)[:, None], 2),
        (np.ones((400_000, 2)), 1),
        (np.ones((200_000, 9)), 1),
        (make_samples("blobs", 200_000, 3), 1e3),
    ],
    ids=["line", "identical", "identical, 9 features", "eps above diameter"],
)
def test_large_connected_input_forms_one_cluster(tuned_backend, X, eps):
    X = X[: tuned_backend.reduce_if_simulated(len(X))]
    assert not tuned_backend.call(DBSCAN(eps, min_samples=3).fit_predict, X).any()


def test_eps_is_inclusive(backend):
    X = np.argwhere(np.ones((7, 7)))
    model = DBSCAN(1, min_samples=5).fit(backend.put(X))
    assert len(backend.get(model.core_sample_indices_)) == 25
    assert np.flatnonzero(backend.get(model.labels_) < 0).tolist() == [0, 6, 42, 48]


def test_triangular_matrix_is_accepted_only_if_sparse():
    chain = scipy.sparse.csr_array(([1.0, 1.0], ([0, 1], [1, 2])), shape=(3, 3))
    model = DBSCAN(1, min_samples=2, metric="precomputed")
    assert model.fit_predict(chain).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match=r"must be symmetric, but X\[0, 1\]"):
        model.fit(np.triu(np.full((3, 3), 5.0), 1))


@pytest.mark.parametrize(("dtype", "error"), [("float64", -2e-16), ("float32", -1.2e-7)])
def test_negative_rounding_errors_are_clipped_to_zero(backend, dtype, error):
    matrix = np.array([[error, error, 1], [error, 0, 1], [1, 1, 0]], dtype)
    model = DBSCAN(1e-30, min_samples=2, metric="precomputed")
    assert backend.call(model.fit_predict, matrix).tolist() == [0, 0, -1]
    assert model.fit_predict(scipy.sparse.csr_array(matrix)).tolist() == [0, 0, -1]
    assert matrix[0, 0] < 0
