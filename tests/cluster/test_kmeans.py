import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import gpucluster
from gpucluster import KMeans, NearestCentroid
from tests.support.data import DATASET_KINDS, assert_nearest, compute_distances, make_samples


def fit_kmeans(backend, X, k, sample_weight=None, **options):
    """Return the fitted model, and its labels and centers as NumPy arrays."""
    model = KMeans(k, **{"random_state": 0} | options)
    model.fit(backend.put(X), sample_weight=backend.put(sample_weight))
    return model, backend.get(model.labels_), backend.get(model.cluster_centers_)


@pytest.mark.parametrize("init", [[[2, 2], [-1, -2]], [0, 0, 1, 1]])
def test_matches_worked_example(backend, init):
    X = np.array([[5, 3], [-1, 1], [1, -2], [-3, -2]])
    model, labels, centers = fit_kmeans(backend, X, 2, init=init)
    assert labels.tolist() == [0, 1, 1, 1]
    assert centers.tolist() == [[5, 3], [-1, -1]]
    assert_allclose(backend.call(model.transform, X).T ** 2, [[0, 40, 41, 89], [52, 4, 5, 5]])
    assert model.inertia_ == -model.score(backend.put(X)) == 14


@pytest.mark.parametrize("n_features", [2, 20])
@pytest.mark.parametrize("tol", [0, 1e-2])
def test_matches_scikit_learn_with_same_init(backend, n_features, tol):
    X = make_samples("blobs", backend.select_size(6000, 250), n_features)
    k = backend.select_size(70, 7)
    model, labels, centers = fit_kmeans(backend, X, k, init=X[:k], tol=tol)
    expected = sklearn.cluster.KMeans(k, init=X[:k], n_init=1, tol=tol).fit(X)
    assert_array_equal(labels, expected.labels_)
    assert_allclose(centers, expected.cluster_centers_, atol=1e-12)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n_features", [1, 3, 17])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_assignments_are_exact_with_bound_pruning(backend, kind, n_features, dtype, monkeypatch):
    monkeypatch.setattr("gpucluster._search.assignment._BOUNDS_MIN_OPERATIONS", 0)
    n_samples, k = backend.select_size((4000, 200), (140, 8))
    X = make_samples(kind, n_samples, n_features, dtype)
    init = np.unique(X, axis=0)[np.random.default_rng(0).permutation(k)]
    model, labels, centers = fit_kmeans(
        backend, X, k, init=init, max_iter=backend.select_size(12, 3), tol=0
    )
    squares = compute_distances(X, centers, "sqeuclidean")
    assert_nearest(labels, squares)
    assert model.inertia_ == pytest.approx(squares.min(axis=1).sum(), rel=1e-12)


@pytest.mark.parametrize("n_features", [2, 12])
def test_ties_select_lowest_center_index(backend, n_features):
    X = make_samples("lattice", 200, n_features, "float32")
    model, _, _ = fit_kmeans(backend, X, 1)
    model.cluster_centers_ = X[:70]
    assert_nearest(backend.call(model.predict, X), compute_distances(X, X[:70], "sqeuclidean"))


def test_assignments_are_exact_in_high_dimensions(fast_backend):
    X = make_samples("blobs", fast_backend.reduce_if_simulated(300, 6), 4096, "float32")
    _, labels, centers = fit_kmeans(fast_backend, X, 9)
    assert_nearest(labels, compute_distances(X, centers))


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e20, 1e36])
def test_assignments_are_exact_at_extreme_float32_magnitudes(backend, scale):
    X = (make_samples("separated", 100, 10) * (scale / 1e4)).astype(np.float32)
    _, labels, centers = fit_kmeans(backend, X, 6)
    assert_array_equal(labels, compute_distances(X, centers).argmin(axis=1))
    assert len(set(labels)) == 6


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_model_is_independent_of_backend(backend, metric):
    X = make_samples("blobs", 150, 10, "float32")
    _, labels, centers = fit_kmeans(backend, X, 5, metric=metric)
    with gpucluster.config(kernels="portable"):
        expected = KMeans(5, metric=metric, random_state=0, device="cpu").fit(X)
    assert_array_equal(labels, expected.labels_)
    assert_array_equal(centers, expected.cluster_centers_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_model_is_independent_of_threads_and_memory_budget(fast_backend, metric, init):
    X = np.asfortranarray(
        make_samples("blobs", fast_backend.reduce_if_simulated(20_000, 10), 6, "float32")
    )
    options = {"metric": metric, "init": init, "n_init": 2, "max_iter": 8}
    weights = np.random.default_rng(0).random(len(X))
    with gpucluster.config(threads=1):
        model, labels, centers = fit_kmeans(fast_backend, X, 12, weights, **options)
    for settings in ({"threads": 3}, {"memory": 100 * len(X)}):
        with gpucluster.config(**settings):
            actual = fit_kmeans(fast_backend, X, 12, weights, **options)
        assert_array_equal(actual[1], labels)
        assert_array_equal(actual[2], centers)
        assert actual[0].inertia_ == model.inertia_


def test_inertia_of_tight_float32_clusters_is_accurate(backend):
    X = np.array([[-1.0001], [-0.9999], [0.9999], [1.0001]], np.float32)
    assert fit_kmeans(backend, X, 2)[0].inertia_ == pytest.approx(4.0013e-8, rel=1e-4)


def test_labels_are_invariant_to_large_offset(backend):
    X = make_samples("uniform", 200, 2) * 2 + 4_189_098
    assert_array_equal(fit_kmeans(backend, X, 5)[1], fit_kmeans(backend, X - 4_189_098, 5)[1])


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_centers_of_narrow_dtypes_do_not_overflow(fast_backend, dtype):
    X = np.repeat(np.array([[250, 251, 255], [3, 0, 200]], dtype), 40_000, axis=0)
    assert sorted(fit_kmeans(fast_backend, X, 2)[2].tolist()) == [[3, 0, 200], [250, 251, 255]]


def test_mean_of_twenty_million_float32_rows_is_exact(tuned_backend):
    X = np.full((tuned_backend.reduce_if_simulated(20_000_000), 1), 200, np.float32)
    assert fit_kmeans(tuned_backend, X, 1, init=[[0.0]], tol=0)[2].tolist() == [[200]]


def test_pair_count_may_exceed_int32_range(tuned_backend):
    values = np.arange(2200, dtype=np.float32)[:, None]
    X = np.tile(values, (tuned_backend.reduce_if_simulated(1000, 200), 1))
    model, _, _ = fit_kmeans(tuned_backend, values, 2200, init=values)
    assert_array_equal(tuned_backend.call(model.predict, X), X[:, 0])


def test_outlier_does_not_reduce_precision_of_other_centers(backend):
    X = make_samples("blobs", 100, 3, "float32")
    X[50] = 9.97e36
    _, labels, centers = fit_kmeans(backend, X, 4, tol=0)
    means = [X[labels == label].mean(axis=0, dtype=float) for label in range(4)]
    assert_allclose(centers, means, rtol=1e-7)


@pytest.mark.parametrize("values", [[1, 2, 3, 4], [0.1, 0.7, 1.1, 1e3 / 3]])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fewer_distinct_rows_than_clusters_warns(backend, values, init):
    with pytest.warns(ConvergenceWarning, match="only 4 distinct samples"):
        model, labels, _ = fit_kmeans(
            backend, np.repeat(values, 3)[:, None], 6, init=init, n_init=1
        )
    assert model.inertia_ < 1e-25 and model.n_iter_ < 10 and len(set(labels)) == 4


def test_n_clusters_is_at_most_n_samples(backend):
    X = make_samples("blobs", 5, 2)
    assert sorted(fit_kmeans(backend, X, 5)[1]) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="n_samples=2 should be >= n_clusters=8"):
        fit_kmeans(backend, X[:2], 8)


def test_empty_cluster_relocation_matches_scikit_learn(backend):
    X = make_samples("blobs", 100, 2)
    init = np.vstack([X[:3], [[1e6, 1e6]]])
    expected = sklearn.cluster.KMeans(4, init=init, n_init=1, tol=0).fit(X)
    assert_array_equal(fit_kmeans(backend, X, 4, init=init, tol=0)[1], expected.labels_)


def test_integer_weights_match_repeated_rows(backend):
    X = make_samples("blobs", 90, 3)
    weights = np.arange(90) % 4
    X[0] = 1e9  # weights[0] is 0
    weighted = fit_kmeans(backend, X, 5, weights, init=X[1:6])
    repeated = fit_kmeans(backend, np.repeat(X, weights, axis=0), 5, init=X[1:6])
    assert_allclose(weighted[2], repeated[2], rtol=1e-13)
    assert weighted[0].inertia_ == pytest.approx(repeated[0].inertia_)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("n_samples", [300, 20_000])
def test_init_excludes_zero_weight_rows(init, n_samples):
    X = make_samples("uniform", n_samples, 2)
    X[10:] += 100
    model = KMeans(4, init=init, max_iter=1, random_state=0)
    model.fit(X, sample_weight=np.arange(n_samples) < 10)
    assert model.cluster_centers_.max() < 1


def test_cosine_fit_converges_to_normalized_means(backend):
    X = make_samples("blobs", 120, 10) * np.logspace(-3, 3, 120)[:, None]
    model, labels, centers = fit_kmeans(backend, X, 4, metric="cosine", tol=0)
    distances = compute_distances(X, centers, "cosine")
    assert_nearest(labels, distances)
    assert model.inertia_ == pytest.approx(distances.min(axis=1).sum())
    assert_allclose(backend.call(model.transform, X), distances, 1e-11)
    normalized = X / np.linalg.norm(X, axis=1, keepdims=True)
    sums = np.array([normalized[labels == label].sum(axis=0) for label in range(4)])
    assert_allclose(centers, sums / np.linalg.norm(sums, axis=1, keepdims=True))


def test_cosine_predict_supports_negative_similarities(backend):
    X = np.array([[1, 0.1], [1, 0.5], [1, 0.9]], np.float32)
    model, _, _ = fit_kmeans(backend, X, 3, init=X, metric="cosine")
    assert backend.call(model.predict, [[-1.0, -0.1]]).tolist() == [2]


def test_cosine_zero_rows_add_one_to_inertia_and_are_not_centers(backend):
    X = np.array([[0.0, 0], [0, 0], [0, 0], [2, 0], [0, 3]])
    model, _, centers = fit_kmeans(backend, X, 2, metric="cosine")
    assert sorted(centers.tolist()) == [[0, 1], [1, 0]] and model.inertia_ == 3


def test_init_finds_small_separated_clusters(fast_backend):
    generator = np.random.default_rng(0)
    expected = np.repeat(np.arange(40), [fast_backend.reduce_if_simulated(3000, 5)] * 30 + [3] * 10)
    X = generator.normal(size=(40, 8))[expected] * 1000 + generator.normal(size=(len(expected), 8))
    for seed in range(fast_backend.reduce_if_simulated(3, 3)):
        _, labels, _ = fit_kmeans(fast_backend, X, 40, random_state=seed)
        assert adjusted_rand_score(expected, labels) == 1


def test_default_inertia_is_close_to_scikit_learn():
    X = make_samples("blobs", 12_000, 6, n_centers=60)
    actual, expected = (
        np.mean([estimator_class(60, random_state=seed).fit(X).inertia_ for seed in range(6)])
        for estimator_class in (KMeans, sklearn.cluster.KMeans)
    )
    assert actual < 1.02 * expected


@pytest.mark.parametrize("estimator_class", [KMeans, gpucluster.MiniBatchKMeans])
def test_init_is_independent_of_unit_weights_and_dtype(estimator_class):
    X = make_samples("uniform", 100, 10, "float32")
    model = estimator_class(20, random_state=0)
    labels = model.fit_predict(X)
    assert_array_equal(model.fit_predict(X, sample_weight=np.ones(100)), labels)
    assert_array_equal(model.fit_predict(X.astype(float)), labels)


def test_callable_init_matches_array_init():
    X = make_samples("blobs", 50, 2)
    model = KMeans(3, init=lambda rows, k, random_state: rows[:k], n_init=1).fit(X)
    assert_array_equal(model.labels_, KMeans(3, init=X[:3]).fit(X).labels_)


def test_verbose_enables_progress_bar(capsys):
    X = make_samples("blobs", 50, 2)
    KMeans(3).fit(X)
    assert capsys.readouterr().err == ""
    KMeans(3, verbose=1).fit(X)
    assert "KMeans: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "n_clusters must be an integer >= 1; got 0"),
        ({"n_clusters": 2.5}, "n_clusters must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"n_init": "many"}, "n_init must be"),
        ({"tol": -1}, "tol must be"),
        ({"metric": "manhattan"}, "'euclidean', 'cosine'; got 'manhattan'"),
        ({"init": "best"}, "init must be one of"),
        ({"init": np.ones((3, 2))}, r"centers of shape \(2, 2\)"),
        ({"init": [[0, 0], [np.inf, 0]]}, "init contains infinity, first in row 1"),
        ({"init": [0] * 9}, "no sample .* label 1"),
        ({"init": [2] * 9}, "from 0 to 1"),
        ({"random_state": "seed"}, "random_state must be"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**{"n_clusters": 2} | options).fit(make_samples("blobs", 9, 2))


@pytest.mark.parametrize("n_features", [2, 12])
def test_float32_samples_are_assigned_exactly_to_float64_centers(backend, n_features):
    offset = np.resize([612_345.0, 5_432_100.0], n_features)
    centers = offset + make_samples("uniform", 9, n_features) * 4
    X = (offset + make_samples("uniform", 200, n_features, seed=1) * 4).astype("float32")
    model = KMeans(9, init=centers).fit(backend.put(centers))
    expected = compute_distances(X, centers).argmin(axis=1)
    assert_array_equal(backend.call(model.predict, X), expected)
    classifier = NearestCentroid().fit(backend.put(centers), np.arange(9))
    assert_array_equal(backend.call(classifier.predict, X), expected)
