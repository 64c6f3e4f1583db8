"""Magnitudes at which sums, squares, powers or weights could overflow or underflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpucluster as gc
from tests.support.data import compute_distances, compute_minkowski, make_samples


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_means_are_exact_with_outlier(backend, dtype):
    """Every second sample is zero, so a strided subsample contains no small nonzero value."""
    X = np.array([0, 1e30] + [0, 1] * 31, dtype)[:, None]
    model = gc.KMeans(2, init=X[:2]).fit(backend.put(X))
    assert backend.get(model.cluster_centers_)[0, 0] == pytest.approx(31 / 63, rel=1e-7)
    model = gc.NearestCentroid().fit(backend.put(X), X[:, 0] > 1)
    assert backend.get(model.centroids_)[0, 0] == pytest.approx(31 / 63, rel=1e-15)


def test_isodata_standard_deviations_are_accurate_with_outlier(backend):
    X = np.array([0, 1e30] + [0, 1] * 31)[:, None]
    options = {"init": X[:2], "min_size": 1, "max_std": 0.1, "min_distance": 0.1}
    model = gc.ISODATA(4, **options).fit(backend.put(X))
    assert sorted(backend.get(model.cluster_centers_)[:, 0]) == [0, 1, 1e30]


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_samples_have_zero_distances(fast_backend, value):
    X = fast_backend.put(np.full((256, 7), value))
    assert not fast_backend.get(gc.DBSCAN().fit_predict(X)).any()
    assert not gc.HDBSCAN().fit(X).linkage_[:, 2].any()
    assert not fast_backend.get(gc.OPTICS().fit(X).core_distances_).any()
    assert not fast_backend.get(gc.linkage(X, "ward"))[:, 2].any()
    distances, indices = map(fast_backend.get, gc.NearestNeighbors(2).fit(X).kneighbors())
    assert not distances.any() and indices[-1].tolist() == [0, 1]


def test_large_minkowski_p_does_not_overflow(backend):
    X = backend.put([[5000.0], [2000.0]])
    distances, indices = gc.NearestNeighbors(1, p=100).fit(X).kneighbors(backend.put([[0.0]]))
    assert (backend.get(distances).item(), backend.get(indices).item()) == (2000, 1)


@pytest.mark.parametrize("n_features", [3, 11])
@pytest.mark.parametrize(("p", "scale"), [(100, 1e4), (3, 1e130), (2.5, 1e-150), (2, 1e-200)])
def test_minkowski_is_accurate_if_powers_exceed_float64_range(
    fast_backend, small_cells, n_features, p, scale
):
    X, Y = (make_samples("blobs", 60, n_features, seed=seed) * scale for seed in (0, 1))
    X[:9] = Y[:9] * (1 + 1e-9)
    expected = compute_minkowski(Y, X, p)
    X, Y = map(fast_backend.put, (X, Y))
    assert_allclose(
        fast_backend.get(gc.pairwise_distances(Y, X, "minkowski", p=p)), expected, 1e-12
    )
    distances, indices = map(fast_backend.get, gc.NearestNeighbors(p=p).fit(X).kneighbors(Y))
    assert_array_equal(indices, expected.argsort(axis=1)[:, :5])
    assert_allclose(distances, np.sort(expected)[:, :5], 1e-12)


MINKOWSKI_OPTIONS = {"metric": "minkowski", "metric_params": {"p": 100}}
# Each factory takes the scale of the input.
MODEL_FACTORIES = {
    "DBSCAN": lambda scale: gc.DBSCAN(1.5 * scale),
    "DBSCAN, Minkowski": lambda scale: gc.DBSCAN(scale, **MINKOWSKI_OPTIONS),
    "HDBSCAN": lambda scale: gc.HDBSCAN(),
    "HDBSCAN, cosine": lambda scale: gc.HDBSCAN(metric="cosine"),
    "OPTICS": lambda scale: gc.OPTICS(),
    "Ward": lambda scale: gc.AgglomerativeClustering(None, distance_threshold=9 * scale),
    "rms": lambda scale: gc.AgglomerativeClustering(6, linkage="rms", metric="manhattan"),
    "DIANA": lambda scale: gc.DivisiveClustering(6, **MINKOWSKI_OPTIONS),
    "bisecting": lambda scale: gc.DivisiveClustering(
        None, distance_threshold=9 * scale, method="bisecting", random_state=0
    ),
    "leader": lambda scale: gc.LeaderClustering(3 * scale),
    "leader, Minkowski": lambda scale: gc.LeaderClustering(3 * scale, **MINKOWSKI_OPTIONS),
    "leader, cosine": lambda scale: gc.LeaderClustering(0.05, metric="cosine"),
    "max-min": lambda scale: gc.MaxMinClustering(0.3),
    "k-means, cosine": lambda scale: gc.KMeans(4, metric="cosine", random_state=0),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_labels_are_scale_invariant(name, tmp_path):
    X = make_samples("blobs", 150, 3)
    scale = 2.0**-700
    expected = MODEL_FACTORIES[name](1.0).fit(X)
    model = MODEL_FACTORIES[name](scale).fit(X * scale)
    assert expected.labels_.max() > 0
    assert_array_equal(model.labels_, expected.labels_)
    if hasattr(model, "predict"):
        gc.save(model, tmp_path / "model.npz")
        assert_array_equal(gc.load(tmp_path / "model.npz").predict(X * scale), expected.predict(X))


@pytest.mark.parametrize(
    "score", [gc.silhouette_score, gc.calinski_harabasz_score, gc.davies_bouldin_score]
)
def test_scores_are_scale_invariant(score):
    X = make_samples("blobs", 80, 3)
    assert score(X * 1e-200, X[:, 0] > 0) == pytest.approx(score(X, X[:, 0] > 0), rel=1e-11)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "angular"])
def test_normalization_does_not_underflow(backend, metric):
    X = np.array([[1.0, 0, 0], [1, 1, 0], [0, 1, 3]])
    actual = gc.pairwise_distances(backend.put(X * [[1e-200], [1e-200], [1]]), metric=metric)
    assert_allclose(backend.get(actual), compute_distances(X, X, metric), atol=1e-14)


def test_weights_of_subnormal_distances_do_not_overflow(backend):
    X = np.array([[1e-310], [3e-310], [3e-310]])
    model = gc.KNeighborsClassifier(3, weights="distance", p=1).fit(backend.put(X), [0, 1, 1])
    assert_allclose(backend.call(model.predict_proba, [[0.0]]), [[0.6, 0.4]], 1e-12)


def test_unsupported_magnitudes_raise():
    X = make_samples("blobs", 20, 2)
    with pytest.raises(ValueError, match=r"too small to square.*at least 1e-120"):
        gc.KMeans(2).fit(X * 1e-200)
    with pytest.raises(ValueError, match=r"'minkowski' takes at most 1e\+100"):
        gc.NearestNeighbors(p=3).fit(X).kneighbors(X * 1e110)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kmeans_bounds_are_exact_with_outliers(backend, monkeypatch, dtype):
    """Some outliers are close to each other, and two of them are initial centers."""
    X = make_samples("blobs", 90, 3, dtype)
    X[[1, 2, 50, 51, 52, 53], 1] = 1e30, 3e30, 1.1e30, 2.9e30, -1e30, 1e12
    expected = gc.KMeans(8, init=X[:8], tol=0).fit(X)
    monkeypatch.setattr("gpucluster._search.assignment._BOUNDS_MIN_OPERATIONS", 0)
    model = gc.KMeans(8, init=X[:8], tol=0).fit(backend.put(X))
    assert_array_equal(backend.get(model.labels_), expected.labels_)
    assert_array_equal(backend.get(model.cluster_centers_), expected.cluster_centers_)


@pytest.mark.parametrize("n_features", [3, 12])
def test_kmeans_bounds_are_exact_with_dominant_feature(monkeypatch, backend, n_features):
    X = make_samples("blobs", backend.select_size(1500, 100), n_features)
    X[:, 0] = 1.7e9 + 1e7 * (np.arange(len(X)) % 4)
    expected = X[:24]
    for _ in range(8):
        labels = compute_distances(X, expected).argmin(axis=1)
        expected = np.array([X[labels == label].mean(axis=0) for label in range(24)])
    monkeypatch.setattr("gpucluster._search.assignment._BOUNDS_MIN_OPERATIONS", 0)
    model = gc.KMeans(24, init=X[:24], max_iter=8, tol=0).fit(backend.put(X))
    assert_allclose(backend.get(model.cluster_centers_), expected, 1e-12, 1e-12)
