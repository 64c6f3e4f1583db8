"""The tree that the CUDA kernels build along a Hilbert curve, and its float32 filter."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from gpucluster import NearestNeighbors
from gpucluster._kernels.interface import LEAF_SIZE, NO_KEY, Curve, Tree
from tests.support.data import make_samples


@pytest.mark.parametrize(("n_features", "grid_size"), [(1, 64), (2, 16), (3, 8), (6, 2)])
def test_curve_visits_adjacent_cells(cuda_backend, n_features, grid_size):
    from gpucluster._kernels.cuda import sort_queries

    cells = np.array(list(itertools.product(range(grid_size), repeat=n_features))) + 0.5
    curve = Curve(cuda_backend.put(np.zeros(n_features)), 1 / grid_size, cuda_backend.put([0]))
    path = cuda_backend.get(sort_queries(cuda_backend.put(cells), Tree(None, None, curve))[0])
    assert_array_equal(np.abs(np.diff(path, axis=0)).sum(axis=1), 1)


@pytest.mark.parametrize("n_samples", [1, 17, 2048, 4500])
def test_nodes_bound_their_samples(cuda_backend, n_samples):
    from gpucluster._kernels.cuda import build_tree, compute_node_minima

    X = make_samples("blobs", n_samples, 2, "float32")
    tree, order = build_tree(cuda_backend.put(X))
    minima = compute_node_minima(order)
    rows, boxes, order, minima = map(cuda_backend.get, (tree.rows, tree.boxes, order, minima))
    assert_array_equal(np.sort(order), np.arange(n_samples))
    assert_array_equal(rows, X[order])
    for node in range(1, len(boxes)):
        level_size = 1 << (node.bit_length() - 1)
        node_size = LEAF_SIZE * len(boxes) // 2 // level_size
        span = slice((node - level_size) * node_size, (node - level_size + 1) * node_size)
        assert minima[node] == order[span].min(initial=NO_KEY)
        if len(order[span]):
            assert_array_equal(boxes[node], [rows[span].min(axis=0), rows[span].max(axis=0)])


@pytest.mark.parametrize(
    ("kind", "has_curve"), [("outlier", True), ("duplicates", True), ("two scales", False)]
)
def test_build_tree_returns_none_only_for_key_collisions(cuda_backend, kind, has_curve):
    from gpucluster._kernels.cuda import build_tree

    X = make_samples(kind, 1000, 3)
    if kind == "duplicates":
        X[:600] = X[0]
    elif kind == "two scales":
        X[::2] += 1e12
    assert (build_tree(cuda_backend.put(X)) is not None) == has_curve


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1.0, 1e19, 1e30])
def test_distances_that_tie_in_float32(cuda_backend, scale):
    """Samples lie on a sphere around one query, or very near it; the other query is distant."""
    directions = np.random.default_rng(0).normal(size=(90, 3))
    X = (scale * directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype("float32")
    X[:4] = 1e-22 * np.random.default_rng(1).normal(size=(4, 3))
    queries = np.array([[0, 0, 0], [1e7 * scale, 0, 0]], "float32")
    distances = cdist(queries, X)
    radius = np.sort(distances[0])[40:42].mean()
    model = NearestNeighbors(6, radius=radius).fit(cuda_backend.put(X))
    # Up to four queries would be searched by brute force, without the tree.
    queries = cuda_backend.put(np.tile(queries, (3, 1)))
    distances = np.tile(distances, (3, 1))
    indices = cuda_backend.get(model.kneighbors(queries)[1])
    assert_array_equal(indices, np.argsort(distances, axis=1, kind="stable")[:, :6])
    neighbors = cuda_backend.get(model.radius_neighbors(queries)[1][0])
    assert_array_equal(np.sort(neighbors), np.flatnonzero(distances[0] <= radius))
