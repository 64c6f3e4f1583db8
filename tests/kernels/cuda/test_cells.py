"""The float16 filter finds what float64 brute force finds, and refines few candidates."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy

import gpucluster
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.ops import compute_prefix_sum
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._kernels.cluster_state import ClusterState
from gpucluster._kernels.interface import AffineTransform, Metadata, ScoreMode
from gpucluster._search.block_index import BlockIndex
from gpucluster.cluster._hierarchical._reciprocal import merge_reciprocal_pairs

pytest.importorskip("triton")
SEARCH_MODULE = "gpucluster._kernels.cuda.cells.search"


def make_rows(kind, n_rows, n_features, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    if kind == "blobs":
        centers = 4 * np.random.default_rng(9).normal(size=(6, n_features))
        X += centers[rng.integers(6, size=n_rows)]
    elif kind == "ties":
        X = rng.integers(2, size=X.shape).astype(float)
    elif kind == "duplicates":
        X = X[rng.integers(7, size=n_rows)]
    elif kind == "outliers":
        X[:: n_rows // 3] *= 1e9
    elif kind == "offset":
        X += 1e9
    elif kind in ("tiny", "huge"):
        X *= 1e-100 if kind == "tiny" else 1e100
    return X if kind in ("offset", "tiny", "huge", "float64") else X.astype(np.float32)


def compute_reference_rdists(X, Y):
    """Sum in the order of `interface`, so that ties are the same."""
    squares = (X[:, None].astype(float) - Y[None].astype(float)) ** 2
    return sum(sum(squares[..., j] for j in range(lane, X.shape[1], 8)) for lane in range(8))


def assert_nearest(actual, scores, k):
    """`scores` is NaN where a target is excluded."""
    keys = np.argsort(scores, axis=1, kind="stable")[:, :k]
    expected = np.take_along_axis(scores, keys, axis=1)
    assert_array_equal(to_host(actual[1]), np.where(np.isnan(expected), -1, keys))
    assert_array_equal(to_host(actual[0]), np.where(np.isnan(expected), np.inf, expected))


def check_searches(device, X, queries, k, n_queries=0):
    """Compare all three searches. A radius that equals an rdist tests the boundary."""
    index = BlockIndex(device.put(X), EUCLIDEAN, n_queries)
    rdists = compute_reference_rdists(queries, X)
    assert_nearest(index.find_nearest(index.make_queries(device.put(queries)), k), rdists, k)
    limit = float(np.sort(rdists[-1])[k - 1])
    within = index.make_queries(device.put(queries), limit)
    counts = index.count_within(within)
    assert_array_equal(to_host(counts), np.sum(rdists <= limit, axis=1))
    _, keys = index.list_within(within, compute_prefix_sum(counts), True)
    order = np.argsort(rdists, axis=1, kind="stable")
    assert_array_equal(to_host(keys), order[np.sort(rdists, axis=1) <= limit])


def check_penalties(device, X, score_mode, k, limit=np.inf, n_queries=np.inf, stride=1):
    index = BlockIndex(device.put(X), EUCLIDEAN, n_queries)
    rows = to_host(index.rows)
    rdists = compute_reference_rdists(rows[::stride], rows)
    rng = np.random.default_rng(1)
    labels = np.arange(len(X)) * 5 // len(X)
    a = rng.choice(np.quantile(rdists, [0.01, 0.05, 0.1]), len(X))
    if score_mode == ScoreMode.QUOTIENT:
        a = -0.5 / rng.integers(1, 50, len(X))
        scores = rdists / -(a[::stride, None] + a)
    elif score_mode == ScoreMode.SUM:
        scores = rdists + (a[::stride, None] + a)
    else:
        a[1::7] = np.inf
        scores = np.maximum(rdists, np.maximum(a[::stride, None], a))
    scores[(labels[::stride, None] == labels) | (scores > limit)] = np.nan
    targets = index.make_targets(device.put(labels), device.put(a), score_mode, by_position=True)
    queries = index.make_self_queries(device.arange(0, len(X), stride), limit, targets)
    assert_nearest(index.find_nearest(queries, k, targets), scores, k)


def launch_kernels(device):
    """Launch each kernel of `cuda.cells` once for each code path."""
    from gpucluster._kernels import cuda

    def search(n_features, score_mode):
        index = BlockIndex(device.put(make_rows("noise", 260, n_features)), EUCLIDEAN)
        penalties = device.put(np.full(260, -0.5 if score_mode == ScoreMode.QUOTIENT else 99.0))
        metadata = (device.arange(260), penalties) if score_mode else (None, None)
        targets = index.make_targets(*metadata, score_mode, by_position=True)
        limit = 99.0 if score_mode == ScoreMode.MAXIMUM else np.inf
        index.find_nearest(index.make_self_queries(device.arange(1), limit, targets), 1, targets)
        return index

    first_length = mock.patch(f"{SEARCH_MODULE}._FIRST_LIST_LENGTH", 1)
    with gpucluster.config(kernels="tuned"), first_length:
        for score_mode in ScoreMode:
            search(24, score_mode)
        index = search(130, ScoreMode.NONE)
        queries = index.make_self_queries(device.arange(1), 1.0)
        index.find_nearest(queries, 3)
        index.count_within(queries, device.arange(261), 2)
        index.list_within(queries, compute_prefix_sum(index.count_within(queries)), False)
    starts = device.put(np.array([0, 2, 5]))
    cuda.compute_segment_labels(device.arange(5), starts)
    cuda.compute_segment_minima(device.put(np.ones(5)), starts)
    cuda.convert_rdists(device.put(np.ones(5)), EUCLIDEAN)
    cuda.merge_reciprocal_pairs(*make_clusters(device, 9), True)


def make_clusters(device, n_clusters):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(n_clusters, 35))
    sizes = rng.integers(1, 9, n_clusters).astype(float)
    scores = compute_reference_rdists(means, means) / (0.5 / sizes[:, None] + 0.5 / sizes)
    np.fill_diagonal(scores, np.inf)
    fields = rng.permutation(n_clusters), sizes, -0.5 / sizes, scores.argmin(1), scores.min(1)
    return device.put(means), ClusterState(*map(device.put, fields))


@pytest.fixture
def launches(monkeypatch):
    """Return a function that lists the arguments of a kernel's launches."""
    from gpucluster._kernels.cuda.cells import search

    monkeypatch.setattr(search, "launch", launch := mock.Mock(wraps=search.launch))
    return lambda name: [c.kwargs for c in launch.call_args_list if c.args[0].fn.__name__ == name]


KINDS = ["noise", "ties", "duplicates", "outliers", "offset", "tiny", "huge"]


@pytest.mark.parametrize("kind", KINDS)
def test_hard_inputs(cuda_backend, kind):
    X = make_rows(kind, 70, 10)
    check_searches(cuda_backend.device, X, X[[0, 50]], k=3)


@pytest.mark.gpu
@pytest.mark.parametrize("n_queries", [0, np.inf], ids=["one cell", "cells"])
@pytest.mark.parametrize(
    ("kind", "n_features", "k"),
    [(kind, 20, 7) for kind in KINDS]
    + [("blobs", 7, 1), ("blobs", 100, 2), ("blobs", 200, 40), ("float64", 20, 900)],
)
def test_shapes_on_gpu(gpu, kind, n_features, k, n_queries):
    X = make_rows(kind, 900, n_features)
    queries = np.concatenate([X[:9], make_rows(kind, 3 if k > 100 else 130, n_features, seed=1)])
    with gpu.activate():
        check_searches(gpu, X, queries, k, n_queries)


def test_distant_and_float64_queries(cuda_backend):
    X = make_rows("noise", 40, 10)
    queries = make_rows("float64", 3, 10, seed=1) * np.array([[1e6], [1e40], [1]])
    check_searches(cuda_backend.device, X, queries, k=2)


@pytest.mark.parametrize("score_mode", [ScoreMode.MAXIMUM, ScoreMode.SUM, ScoreMode.QUOTIENT])
def test_labels_and_penalties(cuda_backend, small_cells, score_mode):
    stride = cuda_backend.select_size(1, 50)
    check_penalties(cuda_backend.device, make_rows("blobs", 200, 12), score_mode, 2, stride=stride)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "limit"), [(1, 30.0), (8, 30.0), (1, np.inf), (150, np.inf)])
@pytest.mark.parametrize("kind", ["blobs", "ties"])
def test_tied_scores_on_gpu(gpu, kind, k, limit):
    with gpu.activate():
        check_penalties(gpu, make_rows(kind, 1500, 12), ScoreMode.MAXIMUM, k, limit, stride=21)


def test_overflowing_queries_are_searched_again(cuda_backend, launches, monkeypatch):
    monkeypatch.setattr(f"{SEARCH_MODULE}._estimate_capacity", lambda *_: 1)
    X = make_rows("noise", 150, 10)
    check_searches(cuda_backend.device, X, np.stack([X[0] + 100, X[1]]), k=6)
    n_queries = [call["queries"].n_rows for call in launches("refine_candidates")]
    assert n_queries[-2:] == [2, 1]


@pytest.mark.parametrize("search", ["count", "weighted count", "first key"])
def test_searches_end_early(cuda_backend, small_cells, launches, monkeypatch, search):
    """Queries in the dense part finish within one tile, and the others are searched again."""
    monkeypatch.setattr(f"{SEARCH_MODULE}._FIRST_LIST_LENGTH", 1)
    put = cuda_backend.put
    X = make_rows("noise", 260, 10)
    X[::2] /= 2
    index = BlockIndex(put(X), EUCLIDEAN)
    rows = to_host(index.rows)
    subset = np.arange(0, len(X), cuda_backend.select_size(1, 43))
    is_within = compute_reference_rdists(rows[subset], rows) <= 6.0
    if search == "first key":
        targets = index.make_targets(penalties=put(np.full(len(X), 6.0)), by_position=True)
        actual = index.find_nearest(index.make_self_queries(put(subset), 6.0, targets), 1, targets)
        assert_nearest(actual, np.where(is_within, 6.0, np.nan), 1)
    else:
        weights = np.arange(len(X)) % 3 + 1 if search == "weighted count" else np.ones(len(X), int)
        sums = compute_prefix_sum(put(weights)) if search == "weighted count" else None
        counts = index.count_within(index.make_self_queries(put(subset), 6.0), sums, 4)
        assert_array_equal(to_host(counts), np.minimum(is_within @ weights, 4))
    first, second = (call["queries"].n_rows for call in launches("refine_candidates"))
    assert 0 < second < first


def test_filter_leaves_few_candidates(cuda_backend, launches):
    X = cuda_backend.put(make_rows("noise", 2000, 60))
    index = BlockIndex(X, EUCLIDEAN, n_queries=0)
    index.find_nearest(index.make_queries(X[:4] + 0.5), 5)
    (call,) = launches("refine_candidates")
    n_entries = to_host(call["queries"].n_entries)[:4]
    is_kept = to_host(call["scratch"].lower) < to_host(call["queries"].limits)[:4, None]
    assert n_entries.max() < 30
    assert max(row[:n].sum() for row, n in zip(is_kept, n_entries, strict=True)) <= 7


def test_cells_prune_other_clusters(cuda_backend, launches):
    X = make_rows("blobs", 2000, 30)
    index = BlockIndex(cuda_backend.put(X), EUCLIDEAN)
    actual = index.find_nearest(index.make_queries(cuda_backend.put(X[:1])), 3)
    assert_nearest(actual, compute_reference_rdists(X[:1], X), 3)
    lists = launches("list_candidates")[0]["lists"]
    assert to_host(lists.lengths)[0] < lists.n_tiles / 2


@pytest.mark.gpu
def test_tight_clusters_use_local_origins(gpu, launches):
    X = make_rows("noise", 900, 20) + 300 * make_rows("duplicates", 900, 20, seed=1)
    with gpu.activate():
        check_searches(gpu, X, X[:40], 4, np.inf)
    assert not launches("list_candidates")


@pytest.mark.parametrize("n_features", [16, 128, 1536])
def test_terms_bound_aligned_rounding_errors(cuda_backend, n_features):
    """Every feature rounds the same way, so that the Cauchy-Schwarz inequality is an equality."""
    from gpucluster._kernels.cuda import half
    from gpucluster._kernels.cuda.cells.terms import compute_terms

    errors = np.array([0, 0.5, 1, 2.28]) * half.RESIDUAL_RATIO.value
    values = np.concatenate([1 + errors, 1 + 2.0**-10 - errors, [3e-8, 2.9e-8, 0, 1e5]])
    X = np.outer(np.concatenate([values, -values]), np.ones(n_features)).astype(np.float32)
    affine = AffineTransform(cuda_backend.put(np.zeros(n_features)), 1.0)
    transform = half.HalfTransform(*affine, cuda_backend.put(np.ones(1, np.float32)))
    copy = half.convert_to_half(cuda_backend.put(X), transform, False)
    terms = compute_terms(copy, transform, Metadata(None, None, None), None, ScoreMode.NONE)
    rows, lower, upper = (to_host(a)[: len(X)].astype(float) for a in (copy.rows, *terms[3:5]))
    products = rows @ rows.T
    truncation = 3 * n_features * 2.0**-24 * abs(products)
    expected = compute_reference_rdists(X, X) / 2
    lower_gaps = expected - (lower[:, None] + lower - products + truncation)
    upper_gaps = upper[:, None] + upper - products - truncation - expected
    assert lower_gaps.min() > 0 and upper_gaps.min() > 0
    # The pairs (x, x) and (x, -x) of the third row nearly reach the bounds.
    assert max(lower_gaps[2, 2], upper_gaps[6, 6]) < 0.06 * (upper[2] - lower[2])


def test_fused_merges_match_array_operations(cuda_backend):
    from gpucluster._kernels import cuda

    actual = cuda.merge_reciprocal_pairs(*make_clusters(cuda_backend.device, 70), True)
    expected = merge_reciprocal_pairs.__wrapped__(*make_clusters(cuda_backend.device, 70), True)
    assert len(expected[2][0]) > 3
    fields = ([means, *state, *merges] for means, state, merges in (actual, expected))
    for actual_field, expected_field in zip(*fields, strict=True):
        assert_array_equal(to_host(actual_field), to_host(expected_field))


@pytest.mark.parametrize("n_duplicates", [0, 2, 500])
@pytest.mark.parametrize("n_features", [3, 12])
def test_ward_with_duplicates(fast_backend, n_features, n_duplicates):
    """Two duplicates escape the sample, so that only the first search for neighbors finds them."""
    X = make_rows("blobs", 700, n_features)
    X[len(X) - n_duplicates :] = X[np.arange(n_duplicates) % 50]
    actual = fast_backend.call(gpucluster.linkage, X, "ward")
    assert_allclose(actual[:, 2], hierarchy.linkage(X, "ward")[:, 2], rtol=1e-12, atol=1e-12)
    with gpucluster.config(kernels="portable"):
        assert_array_equal(actual, gpucluster.linkage(X, "ward", device="cpu"))
