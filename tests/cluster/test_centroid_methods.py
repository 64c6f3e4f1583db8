"""Leader, max-min and ISODATA against reference implementations; mini-batch k-means; breathing."""

import itertools

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import gpucluster
from gpucluster import (
    ISODATA,
    KMeans,
    LeaderClustering,
    MaxMinClustering,
    MiniBatchKMeans,
    pairwise_distances,
)
from tests.support.data import (
    METRICS,
    assert_nearest,
    compute_distances,
    fit_metric_params,
    make_metric_samples,
    make_samples,
)


def run_reference_leader(X, threshold, distance_function):
    members = []
    labels = []
    centers = np.empty((0, X.shape[1]))
    for row in X.astype(float):
        distances = distance_function(row[None], centers)[0] if members else [np.inf]
        labels.append(np.argmin(distances) if np.min(distances) <= threshold else len(members))
        if labels[-1] == len(members):
            members.append([])
            centers = np.vstack([centers, row])
        members[labels[-1]].append(row)
        centers[labels[-1]] = np.mean(members[labels[-1]], axis=0)
    return labels, centers


@pytest.mark.parametrize(
    ("kind", "n_features", "threshold"),
    [("blobs", 2, 0.15), ("blobs", 2, 2), ("blobs", 20, 5.2), ("lattice", 2, 1), ("offset", 3, 1)],
)
def test_leader_matches_reference(backend, kind, n_features, threshold):
    X = make_samples(kind, backend.select_size(2500, 280), n_features, "float32")
    model = LeaderClustering(threshold).fit(backend.put(X))
    labels, centers = run_reference_leader(X, threshold, compute_distances)
    assert_array_equal(backend.get(model.labels_), labels)
    assert_allclose(backend.get(model.cluster_centers_), centers, 1e-12, 1e-14)
    assert_nearest(backend.call(model.predict, X[:30]), compute_distances(X[:30], centers))


@pytest.mark.parametrize(
    "metric", sorted(set(METRICS) - {"hamming", "hamming_count", "geo", "haversine"})
)
def test_leader_matches_reference_for_each_metric(metric):
    X = make_metric_samples(metric, 700)
    X[[3, 400]] *= metric != "cosine"
    parameters = fit_metric_params(metric, X)
    threshold = np.quantile(pairwise_distances(X, None, metric, **parameters), 0.02)
    model = LeaderClustering(threshold, metric=metric, metric_params=parameters)
    expected, _ = run_reference_leader(
        X, threshold, lambda row, centers: pairwise_distances(row, centers, metric, **parameters)
    )
    assert_array_equal(model.fit_predict(X), expected)


def test_leader_averages_coordinates_across_antimeridian():
    X = [[0, 179.9], [0, -179.9], [0, 0], [0.3, 180]]
    model = LeaderClustering(50_000, metric="geo").fit(X)
    assert model.labels_.tolist() == [0, 0, 1, 0]
    assert_allclose(np.abs(model.cluster_centers_[0]), [0.1, 180], atol=1e-5)
    with pytest.raises(ValueError, match="any but 'hamming'"):
        LeaderClustering(metric="hamming").fit(np.eye(3))


def check_maxmin(backend, model, X, distances, theta, first_index):
    """Fit `model`, and compare it with farthest-first traversal of `distances`."""
    model.fit(backend.put(X))
    threshold = theta * distances[first_index].max()
    center_indices = [first_index, distances[first_index].argmax()]
    while (min_distances := distances[center_indices].min(axis=0)).max() > threshold:
        center_indices.append(min_distances.argmax())
    assert_array_equal(backend.get(model.center_indices_), center_indices)
    assert_array_equal(backend.get(model.labels_), distances[center_indices].argmin(axis=0))


@pytest.mark.parametrize("metric", METRICS)
def test_maxmin_matches_reference(backend, metric):
    X = make_metric_samples(metric, backend.select_size(400, 50))
    distances = compute_distances(X, X, metric, **fit_metric_params(metric, X))
    model = MaxMinClustering(0.3, 7, metric=metric, metric_params=METRICS[metric])
    check_maxmin(backend, model, X, distances, 0.3, 7)
    assert_array_equal(backend.call(model.predict, X), backend.get(model.labels_))


@pytest.mark.parametrize("theta", [0.05, 0.4, 1])
@pytest.mark.parametrize("pool_size", [3, 40])
def test_maxmin_matches_reference_with_ties_and_small_candidate_pool(
    fast_backend, monkeypatch, pool_size, theta
):
    monkeypatch.setattr("gpucluster.cluster._centroid._maxmin._N_CANDIDATES", pool_size)
    X = np.random.default_rng(0).integers(12, size=(500, 2)).astype(float)
    check_maxmin(fast_backend, MaxMinClustering(theta), X, compute_distances(X, X), theta, 0)


def test_maxmin_finds_one_cluster_for_identical_rows():
    assert MaxMinClustering().fit(np.ones((5, 2))).n_clusters_ == 1


def run_reference_isodata(
    X, centers, n_clusters, min_size, max_std, min_distance, max_merges, max_iter
):
    for iteration in range(1, max_iter + 1):
        labels = compute_distances(X, centers).argmin(axis=1)
        centers = np.asarray(centers)[np.bincount(labels, minlength=len(centers)) >= min_size]
        labels = compute_distances(X, centers).argmin(axis=1)
        groups = [X[labels == label] for label in range(len(centers))]
        centers = [group.mean(axis=0) for group in groups]
        if iteration == max_iter:
            break
        if iteration % 2:
            stds = [group.std(axis=0) for group in groups]
            for label, std in sorted(enumerate(stds), key=lambda item: -item[1].max()):
                if (
                    std.max() > max_std
                    and len(groups[label]) >= 2 * min_size
                    and len(centers) < 2 * n_clusters
                ):
                    step = std * (std == std.max())
                    centers.append(centers[label] + step)
                    centers[label] = centers[label] - step
            continue
        center_distances = compute_distances(centers, centers)
        merged = set()
        removed = set()
        for a, b in sorted(
            itertools.combinations(range(len(centers)), 2), key=center_distances.__getitem__
        ):
            if (
                center_distances[a, b] < min_distance
                and not {a, b} & merged
                and len(removed) < max_merges
            ):
                centers[a] = np.vstack([groups[a], groups[b]]).mean(axis=0)
                merged |= {a, b}
                removed.add(b)
        centers = [center for label, center in enumerate(centers) if label not in removed]
    return np.array(centers)


@pytest.mark.parametrize("n_initial", [1, 4, 25])
@pytest.mark.parametrize("max_std", [0.9, 1.5])
def test_isodata_matches_reference(backend, n_initial, max_std):
    X = make_samples("blobs", 240, 3)
    options = {
        "min_size": 6,
        "max_std": max_std,
        "min_distance": 2.5,
        "max_merges": 2,
        "max_iter": backend.select_size(15, 4),
    }
    model = ISODATA(5, init=X[:n_initial], **options).fit(backend.put(X))
    expected = run_reference_isodata(X, X[:n_initial], 5, **options)
    assert_allclose(backend.get(model.cluster_centers_), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("n_clusters", "n_initial"), [(7, 1), (7, 3), (7, 14), (7, 40), (9, 2), (9, 20)]
)
@pytest.mark.parametrize("n_features", [2, 16])
def test_isodata_finds_number_of_blobs(n_clusters, n_initial, n_features):
    for seed in range(3):
        generator = np.random.default_rng(seed)
        means = generator.permutation(np.argwhere(np.ones((4, 4))))[:7] @ np.eye(2, n_features) * 20
        expected = generator.integers(7, size=2000)
        X = means[expected] + generator.normal(size=(2000, n_features))
        model = ISODATA(n_clusters, n_initial=n_initial, random_state=seed).fit(X)
        assert model.n_clusters_ == 7 and adjusted_rand_score(expected, model.labels_) == 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_minibatch_inertia_is_close_to_kmeans(backend, metric):
    X = make_samples("separated", backend.select_size(5000, 120), 4, "float32")
    model = MiniBatchKMeans(6, metric=metric, batch_size=100, max_iter=3, random_state=0)
    expected = KMeans(6, metric=metric, random_state=0, device="cpu").fit(X)
    assert model.fit(backend.put(X)).inertia_ < 1.1 * expected.inertia_
    assert_array_equal(backend.get(model.labels_), backend.call(model.predict, X))


def test_partial_fit_matches_scikit_learn(backend):
    X = make_samples("blobs", 200, 3)
    weights = np.arange(200) % 3 + 0.5
    actual, expected = (
        estimator_class(4, init=X[:4], n_init=1, reassignment_ratio=0)
        for estimator_class in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    for batch in np.split(np.arange(200), [90, 91, 150]):
        actual.partial_fit(backend.put(X[batch]), sample_weight=backend.put(weights[batch]))
        expected.partial_fit(X[batch], sample_weight=weights[batch])
    assert_allclose(backend.get(actual.cluster_centers_), expected.cluster_centers_, 1e-12)
    assert (actual.n_steps_, actual.inertia_) == (4, pytest.approx(expected.inertia_))


def test_minibatch_reassigns_empty_clusters_independently_of_memory_budget():
    X = np.asfortranarray(make_samples("blobs", 20_000, 3))
    model = MiniBatchKMeans(6, init=np.vstack([X[:3], X[:3] + 1e3]), random_state=0)
    labels = model.fit_predict(X)
    assert len(set(labels)) == 6
    with gpucluster.config(memory="1MB", threads=3):
        assert_array_equal(model.fit_predict(X), labels)


def test_breathing_finds_all_clusters_on_grid():
    means = np.argwhere(np.ones((8, 8))) * 5.0
    X = np.repeat(means, 150, axis=0) + np.random.default_rng(0).normal(size=(64 * 150, 2))
    optimum = KMeans(64, init=means).fit(X).inertia_
    with_breathing, without_breathing = (
        [KMeans(64, breathing=enabled, random_state=seed).fit(X).inertia_ for seed in range(4)]
        for enabled in (True, False)
    )
    assert max(with_breathing) < 1.001 * optimum < 1.03 * optimum < np.mean(without_breathing)


def test_minibatches_are_sampled_by_weight():
    X = make_samples("blobs", 20_000, 2)
    weights = np.ones(20_000)
    weights[:10] = 1e6
    for n_clusters in (8, 16):
        expected = KMeans(n_clusters, random_state=0).fit(X, sample_weight=weights).inertia_
        model = MiniBatchKMeans(n_clusters, random_state=0).fit(X, sample_weight=weights)
        assert model.inertia_ < 2 * expected


def test_minibatch_centers_ignore_samples_of_negligible_weight():
    X = np.array([[2.0], [2], [6], [6], [200], [200]])
    weights = [1e8] * 4 + [1e-8] * 2
    for seed in range(60):
        model = MiniBatchKMeans(2, random_state=seed).fit(X, sample_weight=weights)
        assert_allclose(np.sort(model.cluster_centers_[:, 0]), [2, 6], err_msg=f"seed {seed}")
