"""A metric that no tuned kernel knows works in every method that takes a metric."""

import numpy as np
import pytest
import scipy.cluster.hierarchy
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, squareform
from sklearn.base import clone

import gpucluster as gc
from tests.support.data import make_samples, select_radius


@pytest.mark.parametrize("n_features", [2, 11])
def test_canberra_matches_scipy(backend, n_features, tmp_path):
    samples = make_samples("blobs", backend.select_size(300, 40), n_features)
    samples[::3, 0] = 0
    expected = cdist(samples, samples, "canberra")
    radius = select_radius(expected, 0.05)
    classes = np.arange(len(samples)) % 3
    X = backend.put(samples)

    assert_allclose(backend.get(gc.pairwise_distances(X, metric="canberra")), expected, 1e-12)
    search = gc.NearestNeighbors(4, radius=radius, metric="canberra").fit(X)
    assert_allclose(backend.get(search.kneighbors(X)[0]), np.sort(expected)[:, :4], 1e-12)
    gc.save(search, tmp_path / "model")
    graph = gc.load(tmp_path / "model").radius_neighbors_graph(samples)
    assert_array_equal(graph.toarray(), expected <= radius)

    for method in ("single", "average"):
        tree = scipy.cluster.hierarchy.linkage(squareform(expected), method)
        assert_allclose(backend.get(gc.linkage(X, method, "canberra"))[:, 2], tree[:, 2], 1e-12)
    for model in (gc.DBSCAN(radius), gc.HDBSCAN(), gc.DivisiveClustering(3)):
        labels = clone(model).set_params(metric="precomputed").fit_predict(expected)
        assert_array_equal(backend.get(model.set_params(metric="canberra").fit_predict(X)), labels)
    silhouette = sklearn.metrics.silhouette_score(expected, classes, metric="precomputed")
    assert gc.silhouette_score(X, classes, metric="canberra") == pytest.approx(silhouette)

    centroid = gc.NearestCentroid("canberra").fit(X, classes)
    nearest = cdist(samples, backend.get(centroid.centroids_), "canberra").argmin(axis=1)
    assert_array_equal(backend.get(centroid.predict(X)), nearest)
    maxmin = gc.MaxMinClustering(metric="canberra").fit(X)
    nearest = expected[:, backend.get(maxmin.center_indices_)].argmin(axis=1)
    assert_array_equal(backend.get(maxmin.labels_), nearest)

    members = []
    leader = gc.LeaderClustering(3 * radius, metric="canberra").fit(X)
    for sample, label in zip(samples, backend.get(leader.labels_), strict=True):
        distances = [cdist([sample], [np.mean(m, axis=0)], "canberra").item() for m in members]
        assert label == np.argmin([*distances, 3 * radius])
        members += [[]] * int(label == len(members))
        members[label].append(sample)
