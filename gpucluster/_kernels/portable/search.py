"""Searches: for each tile of queries, visit the blocks that could contain a result."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import as_contiguous, clip_min, take
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import Reduction, SumOfSquares
from gpucluster._kernels.interface import (
    FLOAT64_ROUNDOFF,
    LEAF_SIZE,
    Metadata,
    Queries,
    Targets,
    Tree,
    bound_rdist_error,
    bound_sum_error,
    get_triangle_exponent,
)
from gpucluster._kernels.portable.matrix import center_rows, transpose_to_float64
from gpucluster._kernels.portable.reducers import (
    CountReducer,
    ListReducer,
    NearestReducer,
    Reducer,
    Tile,
    compute_scores,
    take_metadata,
)
from gpucluster._kernels.portable.reductions import compute_exact_rdist, compute_paired_rdist


def find_k_nearest(queries: Queries, targets: Targets, k: int) -> tuple[Array, Array]:
    """Return the scores and keys of each query's first `k` targets, by score and then by key.

    If fewer than `k` are within a query's limit, its result is padded with infinity and -1.
    """
    return NearestReducer.run_search(queries, functools.partial(_visit_blocks, targets), k)


def count_within(
    queries: Queries, targets: Targets, cumulative_weights: Array | None, max_count: int
) -> Array:
    """Count the targets within each query's limit, up to `max_count`.

    With `cumulative_weights`, a prefix sum of int64 weights, each target counts as its weight.
    """
    return CountReducer.run_search(
        queries, functools.partial(_visit_blocks, targets), cumulative_weights, max_count
    )


def list_within(
    queries: Queries, targets: Targets, offsets: Array, is_sorted: bool
) -> tuple[Array, Array]:
    """Return the flat scores and keys of the targets within each query's limit.

    A query's results start at `offsets[output_index]`. This backend always sorts them.
    """
    return ListReducer.run_search(queries, functools.partial(_visit_blocks, targets), offsets)


def _visit_blocks(targets: Targets, reducer: Reducer[Any]) -> None:
    X = reducer.queries.rows
    for positions in _iterate_candidate_positions(targets, reducer):
        Y = take(targets.blocks.rows, positions)

        def refine_entries(x_indices: Array, y_indices: Array, Y: Array = Y) -> Array:
            return compute_paired_rdist(X, x_indices, Y, y_indices, targets.reduction)

        metadata = take_metadata(targets.row_metadata, positions)
        lower, upper = _bound_rdists(X, Y, targets.reduction)
        tile = Tile(lower, upper, None if lower is upper else refine_entries, positions, metadata)
        reducer.push_candidates(tile, targets.score_mode)


def _iterate_candidate_positions(targets: Targets, reducer: Reducer[Any]) -> Iterator[Array]:
    """Yield batches of target positions, nearest blocks first, until every block left is pruned."""
    device = reducer.device
    queries = reducer.queries
    starts, metadata, lower = _bound_block_rdists(queries.rows, targets)
    lower = compute_scores(lower, queries, metadata, targets.score_mode)
    is_unvisited = np.ones(len(starts) - 1, bool)
    priorities = to_host(device.xp.min(lower, axis=0))
    batch_size = max(compute_block_size(32 * reducer.n_queries, device), 256)
    if not isinstance(targets.reduction, SumOfSquares):
        batch_size = max(batch_size // (queries.rows.shape[1] // 4 + 1), 64)
    while True:
        is_candidate = to_host(device.xp.any(reducer.mask_candidates(lower, metadata), axis=0))
        if len(blocks := np.flatnonzero(is_unvisited & is_candidate)) == 0:
            return
        blocks = blocks[np.argsort(priorities[blocks], kind="stable")]
        blocks = blocks[: 1 + np.searchsorted(np.cumsum(np.diff(starts)[blocks]), batch_size)]
        is_unvisited[blocks] = False
        positions = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in blocks])
        for start, stop in split_range(len(positions), 2 * batch_size):
            yield device.put(positions[start:stop])


def _bound_block_rdists(X: Array, targets: Targets) -> tuple[Array, Metadata, Array]:
    """Return the blocks' host starts, their metadata, and (n_queries, n_blocks) lower bounds."""
    device = get_device(X)
    xp = device.xp
    blocks = targets.blocks
    if isinstance(blocks, Tree):
        # There is no descent: one level serves as the blocks, and the best has about √n nodes.
        n_samples = blocks.rows.shape[0]
        n_leaves = blocks.boxes.shape[0] // 2
        first_node = min(1 << (math.isqrt(n_samples) // 2).bit_length(), n_leaves)
        starts = np.append(np.arange(0, n_samples, n_leaves // first_node * LEAF_SIZE), n_samples)
        nodes = device.arange(first_node, first_node + len(starts) - 1)
        minima, maxima = (as_contiguous(take(blocks.boxes, nodes)[:, i, :].T) for i in (0, 1))
        x = xp.astype(X, xp.float64, copy=False).T[:, :, None]
        nearest_points = xp.minimum(xp.maximum(x, minima[:, None, :]), maxima[:, None, :])
        lower = compute_exact_rdist(x, nearest_points, targets.reduction)
        return starts, take_metadata(targets.block_metadata, nodes), lower
    if blocks.radii.shape[0] == 1:  # brute force, which does not assume the triangle inequality
        lower = device.zeros((X.shape[0], 1), xp.float64)
    else:
        exponent = get_triangle_exponent(targets.reduction)
        round_down = 1 - 4 * bound_rdist_error(X.shape[1], targets.reduction, FLOAT64_ROUNDOFF)
        distances = _bound_rdists(X, blocks.centers, targets.reduction)[0] ** exponent * round_down
        lower = clip_min(distances - blocks.radii, 0.0) ** (1 / exponent)
    return to_host(blocks.starts), targets.block_metadata, lower


def _bound_rdists(X: Array, Y: Array, reduction: Reduction) -> tuple[Array, Array]:
    """Return lower and upper bounds on each pair's exact rdist: the same array, if it is exact."""
    xp = get_namespace(X)
    if not isinstance(reduction, SumOfSquares) or X.shape[1] <= 3:
        rdists = compute_exact_rdist(
            transpose_to_float64(X)[:, :, None], transpose_to_float64(Y)[:, None, :], reduction
        )
        return rdists, rdists
    origin = xp.astype(X[X.shape[0] // 2, :], xp.float64)
    x = center_rows(X, origin)
    y = center_rows(Y, origin)
    products = (-2.0 * x.centered) @ y.centered.T
    error = 3 * bound_sum_error(X.shape[1], FLOAT64_ROUNDOFF)
    norm_sums = x.squared_norms[:, None] + y.squared_norms
    return clip_min(products + norm_sums * (1 - error), 0.0), products + norm_sums * (1 + error)
