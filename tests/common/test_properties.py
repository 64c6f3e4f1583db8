"""Random combinations of method, metric and ill-conditioned input against float64 brute force.

`PROPERTY_CASES=5000 pytest tests/common/test_properties.py` runs more cases.
"""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

import gpucluster as gc
from gpucluster._arrays.devices import to_host
from tests.support.data import (
    DATASET_KINDS,
    compute_distances,
    compute_minkowski,
    get_atol,
    make_samples,
)

N_CASES = int(os.environ.get("PROPERTY_CASES", "48"))
# The tree search is compiled separately for each n_features <= 6.
FEATURE_COUNTS = (3, 12) if N_CASES < 100 else (1, 2, 3, 7, 12, 70)
METRICS = [("euclidean", {})] * 4 + [(name, {}) for name in ("manhattan", "chebyshev", "cosine")]
METRICS += [("sqeuclidean", {}), ("hamming", {}), ("minkowski", {"p": 3}), ("minkowski", {"p": 20})]
LAYOUTS = {
    "C": lambda X: X,
    "Fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "sparse": scipy.sparse.csr_array,
}


@dataclass
class Case:
    backend: object
    generator: np.random.Generator
    X: np.ndarray  # as float64, before scaling
    dtype: str
    scale: float  # a power of two, so that scaling is exact
    layout: str
    metric: str
    parameters: dict
    weights: np.ndarray | None

    def get_input(self, rows=None, allow_sparse=True):
        rows = ((self.X if rows is None else rows) * self.scale).astype(self.dtype)
        is_sparse = allow_sparse and self.metric in ("euclidean", "sqeuclidean", "cosine")
        layout = "C" if self.layout == "sparse" and not is_sparse else self.layout
        return self.backend.device.put(LAYOUTS[layout](rows))

    def get_options(self):
        return {"metric": self.metric, "metric_params": self.parameters or None}

    def compute_distances(self, queries=None):
        """Return the distances of the scaled samples."""
        queries = self.X if queries is None else queries
        if self.metric == "minkowski":
            return self.scale * compute_minkowski(queries, self.X, self.parameters["p"])
        with np.errstate(invalid="ignore"):
            distances = compute_distances(queries, self.X, self.metric)
        power = {"cosine": 0, "hamming": 0, "sqeuclidean": 2}.get(self.metric, 1)
        return np.nan_to_num(distances, nan=1.0) * self.scale**power

    def assert_close(self, actual, expected, tolerance=1e-12):
        assert_allclose(to_host(actual), expected, tolerance, get_atol(self.metric))

    def draw_radius(self, distances):
        """Return a radius that differs from every distance by more than the rounding error."""
        values = np.unique(np.append(distances, [0, 2 * distances.max() + self.scale]))
        gap_indices = np.flatnonzero(
            np.diff(values) > 1e-9 * values[1:] + 1e3 * get_atol(self.metric)
        )
        if not len(gap_indices):
            return 1.0
        index = gap_indices[int(len(gap_indices) * self.generator.random() ** 4)]
        return (values[index] + values[index + 1]) / 2


def draw_case(backend, seed):
    generator = np.random.default_rng(seed)

    def choose(options):
        return options[generator.integers(len(options))]

    kind = choose((*DATASET_KINDS, "constant", "outlier value", "dominant feature", "half zeros"))
    dtype = choose(("float32", "float64"))
    n_features = choose(FEATURE_COUNTS)
    X = make_samples(kind, backend.select_size(choose((20, 130, 300)), 30), n_features, dtype, seed)
    if kind == "constant":
        X[:] = choose((0, 0.1, 1e9))
    elif kind == "outlier value":
        X[generator.integers(len(X)), -1] = 1e30
    elif kind == "dominant feature":
        X[:, 0] = 1.7e9 + 86_400 * generator.integers(4, size=len(X))
    elif kind == "half zeros":
        X *= generator.random(X.shape) < 0.5
    metric, parameters = choose(METRICS)
    exponent = choose((0, 0, -60, 20) if dtype == "float32" else (0, 0, -380, -700, 300))
    scale = 2.0 ** (max(exponent, -380) if metric == "sqeuclidean" else exponent)
    weights = choose((None, None, 1, 2.0**-200, 2.0**200))
    weights = weights and weights * generator.integers(1, 4, len(X)).astype(float)
    layout = choose(list(LAYOUTS))
    return Case(
        backend, generator, X.astype(float), dtype, scale, layout, metric, parameters, weights
    )


def check_distance_matrix(case):
    queries = case.X[::3]
    inputs = case.get_input(queries), case.get_input()
    actual = to_host(gc.pairwise_distances(*inputs, case.metric, **case.parameters))
    expected = case.compute_distances(queries)
    limits = np.finfo(case.dtype)
    is_representable = (expected < limits.max) & ((expected > limits.tiny) | (expected == 0))
    tolerance = 1e-4 if case.dtype == "float32" else 1e-12
    case.assert_close(actual[is_representable], expected[is_representable], tolerance)


def check_kneighbors(case):
    k = int(case.generator.integers(1, 12))
    distances = case.compute_distances()
    model = gc.NearestNeighbors(k, **case.get_options()).fit(case.get_input())
    actual, indices = map(to_host, model.kneighbors(case.get_input()))
    case.assert_close(actual, np.sort(distances)[:, :k])
    case.assert_close(actual, np.take_along_axis(distances, indices, axis=1))
    assert (np.diff(np.sort(indices)) > 0).all()


def check_radius_neighbors(case):
    radius = case.draw_radius(distances := case.compute_distances())
    model = gc.NearestNeighbors(radius=radius, **case.get_options()).fit(case.get_input())
    graph = to_host(model.radius_neighbors_graph(case.get_input()))
    assert_array_equal(graph.toarray(), distances <= radius)


def check_dbscan(case):
    eps = case.draw_radius(distances := case.compute_distances())
    np.fill_diagonal(distances, 0)
    weights = None if case.weights is None else case.weights / case.weights.min()
    is_neighbor = distances <= eps
    is_core = is_neighbor @ (np.ones(len(is_neighbor)) if weights is None else weights) >= 4 - 1e-9
    model = gc.DBSCAN(eps, min_samples=4, **case.get_options())
    labels = to_host(model.fit(case.get_input(), sample_weight=weights).labels_)
    assert_array_equal(labels[is_core], connected_components(is_neighbor[is_core][:, is_core])[1])
    assert_array_equal(labels >= 0, is_neighbor[:, is_core].any(axis=1))


def check_spanning_tree(case):
    distances = case.compute_distances()
    min_samples = int(case.generator.integers(1, 6))
    core_distances = np.sort(distances)[:, min_samples - 1] * (min_samples > 1)
    reachability = np.maximum(distances, np.maximum(core_distances, core_distances[:, None]))
    expected = linkage(squareform(reachability, checks=False), "single")[:, 2]
    if min_samples == 1:
        model = gc.AgglomerativeClustering(linkage="single", **case.get_options())
    else:
        model = gc.HDBSCAN(min_samples=min_samples, **case.get_options())
    case.assert_close(
        model.fit(case.get_input(allow_sparse=min_samples > 1)).linkage_[:, 2], expected
    )


def check_ward(case):
    """The squared heights of any Ward tree sum to twice the total sum of squares."""
    case.metric = "euclidean"
    heights = to_host(gc.linkage(case.get_input(allow_sparse=False), "ward"))[:, 2] / case.scale
    residuals = case.X - np.median(case.X, axis=0)
    assert np.sum(heights**2) == pytest.approx(2 * len(case.X) * residuals.var(axis=0).sum(), 1e-9)
    assert (np.diff(heights) >= 0).all()


def check_kmeans(case):
    """At a fixed point, labels are nearest and centers are their clusters' weighted means."""
    case.metric = "euclidean"
    case.scale = max(case.scale, 2.0**-380)
    model = gc.KMeans(int(case.generator.integers(1, 9)), tol=0, random_state=0)
    labels = to_host(model.fit(case.get_input(), sample_weight=case.weights).labels_)
    centers = to_host(model.cluster_centers_).astype(float) / case.scale
    distances = compute_distances(case.X, centers)
    assert_allclose(distances[np.arange(len(labels)), labels], distances.min(axis=1), 1e-12)
    weights = np.ones(len(labels)) if case.weights is None else case.weights
    for label in np.unique(labels):
        members = case.X[labels == label]
        mean = np.average(members, axis=0, weights=weights[labels == label])
        tolerance = 2e-7 if case.dtype == "float32" else 1e-12
        assert (np.abs(centers[label] - mean) <= tolerance * np.abs(members).max(axis=0)).all()


def check_nearest_centroid(case):
    case.metric = "euclidean"
    y = np.arange(len(case.X)) % 3
    model = gc.NearestCentroid().fit(case.get_input(), y)
    centroids = to_host(model.centroids_) / case.scale
    for label, centroid in enumerate(centroids):
        members = case.X[y == label]
        max_error = 1e-12 * np.abs(members).max(axis=0)
        assert (np.abs(centroid - members.mean(axis=0)) <= max_error).all()
    distances = compute_distances(case.X, centroids)
    labels = to_host(model.predict(case.get_input()))
    assert_allclose(distances[np.arange(len(y)), labels], distances.min(axis=1), 1e-12)


CHECKS = [value for name, value in globals().items() if name.startswith("check_")]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(N_CASES))
def test_random_case_matches_brute_force(fast_backend, small_cells, seed):
    CHECKS[seed % len(CHECKS)](draw_case(fast_backend, seed))
