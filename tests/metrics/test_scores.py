import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose

import gpucluster
from gpucluster import choose_k, pairwise_distances, silhouette_samples, silhouette_score
from tests.support.data import (
    METRICS,
    compute_distances,
    fit_metric_params,
    make_metric_samples,
    make_samples,
)


def make_labels(X):
    labels = compute_distances(X, X[:5]).argmin(axis=1) - 1
    labels[-1] = 9  # a singleton cluster
    return labels


@pytest.mark.parametrize(
    "name", ["silhouette_score", "calinski_harabasz_score", "davies_bouldin_score"]
)
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("blobs", "float64", 1e-7), ("offset", "float32", 1e-5)]
)
def test_scores_match_scikit_learn(backend, name, kind, dtype, tolerance):
    X = make_samples(kind, backend.select_size(2500, 60), 10, dtype)
    expected = getattr(sklearn.metrics, name)(X.astype(float) - X[0], make_labels(X))
    actual = getattr(gpucluster, name)(backend.put(X), backend.put(make_labels(X)))
    assert actual == pytest.approx(expected, tolerance)


@pytest.mark.parametrize("metric", METRICS)
def test_silhouette_samples_match_scikit_learn(fast_backend, metric):
    X = make_metric_samples(metric, 150)
    distances = compute_distances(X, X, metric, **fit_metric_params(metric, X))
    labels = make_labels(X).astype(str)
    expected = sklearn.metrics.silhouette_samples(distances, labels, metric="precomputed")
    for data, options in (
        (X, {"metric": metric, **METRICS[metric]}),
        (distances, {"metric": "precomputed"}),
    ):
        assert_allclose(
            fast_backend.call(silhouette_samples, data, labels, **options), expected, atol=1e-11
        )


def test_cosine_silhouette_supports_zero_rows():
    X = make_samples("blobs", 50, 3)
    X[[4, 8]] = 0
    expected = sklearn.metrics.silhouette_samples(
        pairwise_distances(X, metric="cosine"), make_labels(X), metric="precomputed"
    )
    assert_allclose(silhouette_samples(X, make_labels(X), metric="cosine"), expected, atol=1e-12)


def test_single_cluster_raises():
    with pytest.raises(ValueError, match="Number of labels is 1"):
        silhouette_score(np.eye(4), [0] * 4)


@pytest.mark.parametrize("sample_size", [20_000, 200])
def test_choose_k_finds_number_of_blobs(fast_backend, sample_size):
    X = make_samples("separated", 900, 8)
    result = choose_k(fast_backend.put(X), range(3, 9), sample_size=sample_size, random_state=0)
    assert result.best_k == result.model.n_clusters == 6
    assert result.ks[np.argmin(result.davies_bouldin)] == 6
    assert result.silhouette_sample_size == (200 if sample_size == 200 else None)
    assert result.inertia == sorted(result.inertia, reverse=True)
    expected = sklearn.metrics.silhouette_score(X, fast_backend.get(result.model.labels_))
    assert max(result.silhouette) == pytest.approx(expected, 1e-4)


def test_choose_k_supports_cluster_missing_from_subsample():
    X = make_samples("blobs", 5000, 2)
    X[1234] = 1e6
    assert choose_k(X, [2, 3], sample_size=50, random_state=0).best_k == 2


def test_choose_k_limits_k_to_below_n_samples():
    X = np.array([[0.0], [1], [10], [11], [20], [21], [30], [31]])
    result = choose_k(X, random_state=0)
    assert (result.ks, result.best_k) == ([2, 3, 4, 5, 6, 7], 4)
    with pytest.raises(ValueError, match="below n_samples=8"):
        choose_k(X, [8, 9])
