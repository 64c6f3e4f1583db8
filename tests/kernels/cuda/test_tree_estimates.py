"""The float32 estimates of the tree's searches bound the exact rdist, and decide nothing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from gpucluster import NearestNeighbors
from tests.support.data import make_samples

METRICS = {2: "sqeuclidean", 1: "cityblock", np.inf: "chebyshev"}


@pytest.mark.parametrize(
    ("p", "dtype", "query_dtype", "offset", "scale"),
    [
        (2, "float32", "float32", 0, 1),  # every subtraction, square and sum rounds
        (2, "float32", "float32", 0, 1e-21),  # squares underflow
        (2, "float32", "float32", 0, 1e19),  # sums overflow
        (2, "float32", "float64", 1e3, 1),
        (2, "float64", "float64", 1, 1e-13),  # differences are in the low words' last bits
        (2, "float64", "float64", 1, 1e-8),  # the absolute and the relative errors are alike
        (1, "float64", "float64", 1, 1e-13),
        (np.inf, "float64", "float64", 0, 1e-42),  # the words are subnormal
        (1, "float64", "float64", 0, 1e39),  # the words overflow
    ],
)
def test_estimates_bound_the_rdist(cuda_backend, p, dtype, query_dtype, offset, scale):
    from gpucluster._kernels.cuda import build_nodes, launcher
    from gpucluster._kernels.cuda.tree.estimates import EstimateConfig
    from tests.kernels.cuda.estimate_kernel import bound_first_leaf

    generator = np.random.default_rng(0)
    origin = offset * generator.uniform(1, 2, 8)
    rows = (origin + scale * generator.normal(size=(16, 8))).astype(dtype)
    queries = (origin + scale * generator.normal(size=(128, 8))).astype(query_dtype)
    bounds = cuda_backend.put(np.empty((2, 128, 16), "float32"))
    launcher.launch(
        bound_first_leaf,
        1,
        queries_ptr=cuda_backend.put(queries),
        words_ptr=build_nodes(cuda_backend.put(rows)).row_words,
        bounds_ptr=bounds,
        N_FEATURES=8,
        ESTIMATE=EstimateConfig(p, rows.itemsize // 4, query_dtype == "float64"),
        BLOCK=128,
    )
    lower, upper = cuda_backend.get(bounds)
    exact = cdist(queries, rows, METRICS[p])
    assert (lower <= exact).all() and (exact <= upper).all()
    assert scale != 1 or (upper - lower < 1e-5 * exact).all()


def assert_matches_brute_force(backend, X, queries, k):
    distances = cdist(queries, X, "sqeuclidean")
    actual = NearestNeighbors(k).fit(backend.put(X)).kneighbors(backend.put(queries))[1]
    assert_array_equal(backend.get(actual), np.argsort(distances, axis=1, kind="stable")[:, :k])


def test_float64_distances_that_tie_in_float32(cuda_backend):
    """The first query is the center of a sphere whose radii differ by 1e-9."""
    generator = np.random.default_rng(0)
    directions = generator.normal(size=(40, 2))
    radii = 1 + 1e-9 * generator.permutation(40)[:, None]
    X = 1e4 + radii * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    assert_matches_brute_force(cuda_backend, X, np.vstack([[1e4, 1e4], X[:5]]), 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "n_features", "dtype", "scale", "k"),
    [
        ("blobs", 3, "float32", 1, 15),
        ("lattice", 3, "float32", 1, 16),
        ("duplicates", 3, "float32", 1, 16),
        ("duplicates", 2, "float64", 1, 40),
        ("lattice", 2, "float64", 1, 130),
        ("offset", 3, "float64", 1, 7),
        ("outlier", 3, "float64", 1, 7),
        ("blobs", 3, "float64", 1e-60, 7),
        ("blobs", 3, "float64", 1e60, 7),
        ("scales", 6, "float32", 1, 1),
    ],
)
@pytest.mark.parametrize("cuda_backend", ["gpu"], indirect=True)
def test_nearest_matches_brute_force(cuda_backend, kind, n_features, dtype, scale, k):
    X = (scale * make_samples(kind, 700, n_features, dtype)).astype(dtype)
    assert_matches_brute_force(cuda_backend, X, np.vstack([X[:60], X[60:90] * 1e6]), k)


def test_tied_nodes_are_pruned(interpreter, monkeypatch):
    """The 256 leaves are copies of one row, so only their keys can prune them."""
    from gpucluster._kernels.cuda.tree import exact

    visits = []
    take_leaf = exact.take_leaf
    monkeypatch.setattr(exact, "take_leaf", lambda *args: visits.append(1) or take_leaf(*args))
    model = NearestNeighbors(1).fit(np.full((4096, 1), 0.1, "float32"))
    assert not model.kneighbors(np.ones((5, 1), "float32"))[1].any()
    assert 0 < len(visits) < 20
