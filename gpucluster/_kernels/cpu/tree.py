"""Search a tree with a tile of 16 queries at a time.

A tree has so few features that the exact rdist is as cheap as a filter. The rdist is monotone in
each difference, so the rdist to the nearest point of a box is a lower bound with no error margin.
"""

from typing import Any, NamedTuple

from gpucluster._arrays import Array
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.reducers import (
    COUNT,
    TOP_K_SORTED,
    QueryMetadata,
    QueryTile,
    SearchTargets,
    Task,
    count_rows,
    init_query_tile,
    push_candidate,
    score_candidate,
    store_results,
)
from gpucluster._kernels.cpu.reductions import accumulate_feature
from gpucluster._kernels.cpu.sorting import Entries
from gpucluster._kernels.interface import LEAF_SIZE, NO_KEY, Metadata
from gpucluster._kernels.jit import compile_inline, compile_kernel

N_LANES = 16


class _Traversal(NamedTuple):
    """The inputs for testing a node against a query tile."""

    features: tuple[int, ...]
    panel: Array
    boxes: Array
    reduction: Reduction
    node_metadata: Metadata
    task: Task
    state: Array


@compile_kernel
def search_tree(
    features: tuple[int, ...],
    query_rows: Array,
    queries: QueryMetadata,
    targets: SearchTargets,
    boxes: Array,
    task: Task,
    query_tile: QueryTile,
    panel: Array,
    out: Entries,
) -> None:
    """Traverse the tree depth first, and descend first into the child nearer to most queries.

    Only the length of `features` is used: it makes n_features a compile-time constant. `panel`
    is scratch of shape (n_features + 4, N_LANES), for the queries and the scores of four rows.
    """
    n_leaves = len(boxes) // 2
    rows, reduction, _, nodes = targets
    traversal = _Traversal(features, panel, boxes, reduction, nodes, task, query_tile.state)
    for tile_start in range(0, len(query_rows), N_LANES):
        n_queries = min(N_LANES, len(query_rows) - tile_start)
        init_query_tile(queries, tile_start, n_queries, task, query_tile)
        output_indices = queries.output_indices[tile_start : tile_start + n_queries]
        if task.mode == TOP_K_SORTED:
            for i in output_indices:  # prefetch, as the results are scattered
                for offset in range(i * task.k, (i + 1) * task.k + 7, 8):
                    simd.prefetch(out.scores, offset)
                    simd.prefetch(out.keys, offset)
        for lane in range(N_LANES):
            for feature in range(len(features)):
                offset = (tile_start + min(lane, n_queries - 1)) * len(features) + feature
                simd.store_scalar(
                    panel, feature * N_LANES + lane, simd.load_scalar(query_rows, offset)
                )

        node = 1
        pending = 0  # bit i is set if the ancestor i levels up has an unvisited sibling
        node_size = n_leaves * LEAF_SIZE
        is_candidate = True
        while True:
            start = node * node_size - n_leaves * LEAF_SIZE
            if (
                is_candidate
                and task.mode == COUNT
                and not task.score_mode
                and node_size <= 8 * task.k
            ):
                stop = min(start + node_size, len(rows))
                is_candidate = not _count_contained_node(node, start, stop, traversal)
            if is_candidate and node < n_leaves:
                left_scores, left_lanes = _score_node(2 * node, traversal)
                right_scores, right_lanes = _score_node(2 * node + 1, traversal)
                if left_lanes | right_lanes:
                    # Each lane votes for its nearer child. A tie goes to the lower key.
                    votes = simd.popcount(simd.movemask(right_scores < left_scores) & right_lanes)
                    votes -= simd.popcount(simd.movemask(left_scores < right_scores) & left_lanes)
                    right_key = simd.load_scalar(nodes.keys, 2 * node + 1)
                    votes = 2 * votes + (right_key < simd.load_scalar(nodes.keys, 2 * node))
                    node = 2 * node + ((left_lanes == 0) | ((right_lanes != 0) & (votes > 0)))
                    pending = 2 * pending + ((left_lanes != 0) & (right_lanes != 0))
                    node_size //= 2
                    continue
            elif is_candidate:
                _search_leaf(features, panel, start, targets, task, query_tile)
            if pending == 0:
                break
            n_levels = simd.count_trailing_zeros(pending)
            node = (node >> n_levels) ^ 1
            pending = (pending >> n_levels) ^ 1
            node_size <<= n_levels
            is_candidate = _score_node(node, traversal)[1] != 0
        store_results(output_indices, task, query_tile, out)


@compile_inline
def _load_interval(boxes: Array, node: int, feature: int, n_features: int) -> Any:
    """Return the minimum and maximum of `feature` in `node`."""
    offset = 2 * node * n_features + feature
    return simd.load_scalar(boxes, offset), simd.load_scalar(boxes, offset + n_features)


@compile_inline
def _score_node(node: int, traversal: _Traversal) -> Any:
    """Return lower bounds on the scores in `node`, and a bitmask of the lanes that accept it."""
    features, panel, boxes, reduction, metadata, task, state = traversal
    rdists = simd.broadcast_f64x16(0)
    for feature in range(len(features)):
        x = simd.load(panel, feature * N_LANES, rdists)
        low, high = _load_interval(boxes, node, feature, len(features))
        rdists = accumulate_feature(rdists, x, simd.minimum(simd.maximum(x, low), high), reduction)
    scores, lanes = score_candidate(rdists, metadata, node, task, state)
    return scores, lanes if simd.load_scalar(metadata.keys, node) < NO_KEY else 0


@compile_inline
def _count_contained_node(node: int, start: int, stop: int, traversal: _Traversal) -> bool:
    """Count all rows of `node` at once, if it is within the limit of each lane that accepts it.

    Return whether the rows were counted.
    """
    features, panel, boxes, reduction, metadata, task, state = traversal
    max_rdists = simd.broadcast_f64x16(0)
    for feature in range(len(features)):
        x = simd.load(panel, feature * N_LANES, max_rdists)
        low, high = _load_interval(boxes, node, feature, len(features))
        max_rdists = accumulate_feature(max_rdists, simd.maximum(x - low, high - x), 0, reduction)
    lanes = score_candidate(max_rdists, metadata, node, task, state)[1]
    if lanes == 0 or lanes != _score_node(node, traversal)[1]:
        return False
    while lanes:
        count_rows(simd.count_trailing_zeros(lanes), start, stop, task, state)
        lanes &= lanes - 1
    return True


@compile_inline
def _search_leaf(
    features: tuple[int, ...],
    panel: Array,
    start: int,
    targets: SearchTargets,
    task: Task,
    query_tile: QueryTile,
) -> None:
    rows, reduction, metadata, _ = targets
    # Four rows share one bitmask, because each loop over a bitmask ends in a mispredicted branch.
    for first_row in range(start, min(start + LEAF_SIZE, len(rows)), 4):
        candidates = 0
        for i in range(4):
            row = min(first_row + i, len(rows) - 1)
            rdists = simd.broadcast_f64x16(0)
            for feature in range(len(features)):
                x = simd.load(panel, feature * N_LANES, rdists)
                y = simd.load_scalar(rows, row * len(features) + feature)
                rdists = accumulate_feature(rdists, x, y, reduction)
            scores, lanes = score_candidate(rdists, metadata, row, task, query_tile.state)
            simd.store(panel, (len(features) + i) * N_LANES, scores)
            candidates |= lanes << (i * N_LANES)
        candidates &= simd.make_bitmask((len(rows) - first_row) * N_LANES)
        while candidates:
            bit = simd.count_trailing_zeros(candidates)
            candidates &= candidates - 1
            row = first_row + (bit >> 4)
            push_candidate(
                lane=bit & 15,
                score=simd.load_scalar(panel, len(features) * N_LANES + bit),
                key=simd.load_scalar(metadata.keys, row),
                row=row,
                task=task,
                query_tile=query_tile,
            )
