"""The nearest center of each row, updated incrementally as the centers move.

For each chunk of rows:

1. Update the bounds, and list the rows whose assignment has become ambiguous.
2. Sort those rows by label, so that the rows of a tile share a few candidate centers.
3. Filter each tile in float32.
4. Refine near ties with the exact rdist.
"""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.threads import get_thread_count, map_parallel, split_range
from gpucluster._distance.reductions import SumOfSquares
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.reductions import DotProduct, FusedSumOfSquares, compute_exact_rdist
from gpucluster._kernels.cpu.tiles import (
    count_tile_lanes,
    get_panels,
    pack_panel,
    reduce_row,
    reduce_tile,
    transform_rows,
)
from gpucluster._kernels.interface import (
    FLOAT32_ROUNDOFF,
    MAX_FILTER_DISTANCE,
    MIN_FILTER_DISTANCE,
    AffineTransform,
    Bounds,
    CenterShifts,
    bound_sum_error,
)
from gpucluster._kernels.jit import compile_inline, compile_kernel, get_workspace, make_readonly

_ROUND_UP = np.float32(1 + 4 * FLOAT32_ROUNDOFF)
_ROUND_DOWN = np.float32(1 - 4 * FLOAT32_ROUNDOFF)
# Up to this many operations per row, scanning every center is faster than sorting rows by label.
_GROUPING_MIN_OPERATIONS = 1200
# The rows of `_AssignmentScratch.lane_values`.
_UPPER_BOUND, _LOWER_BOUND, _SCORE_LIMIT, _PRUNED_BOUND = range(4)


class _CenterTables(NamedTuple):
    """The transformed tables end with a padding center: all zeros, with an infinite score."""

    original: Array
    transformed: Array
    scaled: Array  # -2 * transformed
    max_squared_norm: float  # of `transformed`
    initial_scores: Array  # (2, n_clusters + 1): for direct differences and the expanded form
    center_distances: Array  # empty if every center is a candidate
    relative_error: float


class _AssignmentScratch(NamedTuple):
    panel: Array
    scores: Array  # (n_candidates, n_lanes)
    candidates: Array
    margins: Array  # by how much each center is too distant to be a candidate
    best_indices: Array
    lane_values: Array  # (4, n_lanes): vectors that are stored to be read lane by lane


def update_assignments(
    X: Array, centers: Array, affine: AffineTransform, bounds: Bounds, shifts: CenterShifts | None
) -> None:
    n_samples, n_features = X.shape
    n_clusters = len(centers)
    n_lanes = count_tile_lanes(np.float32)
    X = make_readonly(X)
    affine = AffineTransform(make_readonly(affine.origin), affine.scale)
    center_distances = None
    shift_table = np.zeros((n_clusters, 8), np.float32)
    if shifts is not None:
        shift_table.T[:5] = shifts[:5]
        if n_clusters * (n_features + 5) > _GROUPING_MIN_OPERATIONS:
            center_distances = shifts.center_distances
    tables = _make_center_tables(centers, affine, center_distances)

    def update_chunk(start: int, stop: int) -> None:
        if shifts is None:
            rows = np.arange(start, stop)
        else:
            rows = get_workspace("ambiguous_rows", (stop - start + 1,), np.int64)
            rows = rows[: _update_bounds(bounds, shift_table, start, stop, out=rows)]
        if center_distances is not None:
            sorted_rows = get_workspace("sorted_rows", (stop - start,), np.int64)[: len(rows)]
            _sort_by_label(rows, bounds.labels, np.zeros(n_clusters + 1, np.int64), out=sorted_rows)
            rows = sorted_rows
        scratch = _AssignmentScratch(
            panel=get_panels(1, n_features, np.float32)[0],
            scores=get_workspace("scores", (n_clusters + 4, n_lanes), np.float32),
            candidates=get_workspace("candidates", (n_clusters + 4,), np.int64),
            margins=get_workspace("margins", (n_clusters + n_lanes,), np.float32),
            best_indices=get_workspace("best_indices", (n_lanes,), np.int32),
            lane_values=get_workspace("lane_values", (4, n_lanes), np.float32),
        )
        _assign_rows(X=X, rows=rows, affine=affine, centers=tables, scratch=scratch, bounds=bounds)

    # A chunk should fill tiles for each label, yet leave several chunks for each thread.
    chunk_size = (
        max(2**27 // (n_clusters * n_features + 1000), 1024)
        if center_distances is None
        else max(2**16, 256 * n_clusters)
    )
    n_chunks = -(-n_samples // chunk_size)
    if n_samples * (n_clusters + 16) * (n_features + 4) > 2**24:
        n_chunks = -(-n_chunks // get_thread_count()) * get_thread_count()
    map_parallel(update_chunk, split_range(n_samples, -(-n_samples // n_chunks)))


def _make_center_tables(
    centers: Array, affine: AffineTransform, distances: Array | None
) -> _CenterTables:
    n_clusters, n_features = centers.shape
    relative_error = bound_sum_error(n_features)
    transformed = np.zeros((n_clusters + 1, n_features), np.float32)
    squared_norms = np.zeros(n_clusters + 1)
    transform_rows(make_readonly(centers), *affine, out=transformed, squared_norms=squared_norms)
    initial_scores = np.zeros((2, n_clusters + 1), np.float32)
    initial_scores[1] = squared_norms * (1 - 2 * relative_error)
    initial_scores[:, n_clusters] = np.inf
    return _CenterTables(
        original=make_readonly(centers),
        transformed=transformed,
        scaled=transformed * np.float32(-2),
        max_squared_norm=squared_norms.max(),
        initial_scores=initial_scores,
        center_distances=np.empty((0, 0), np.float32) if distances is None else distances,
        relative_error=relative_error,
    )


@compile_kernel
def _update_bounds(bounds: Bounds, shift_table: Array, start: int, stop: int, out: Array) -> int:
    """Update the bounds of rows `start:stop`. List the ambiguous rows, and return their number.

    Each row of `shift_table` holds one center's `CenterShifts`. `out` needs one extra element.
    """
    labels, upper_bounds, lower_bounds = bounds
    like = simd.broadcast_f64x8(0)
    n_ambiguous = 0
    for i in range(start, stop, 8):
        shifts = simd.transpose(
            (
                simd.load(shift_table, 8 * simd.load_scalar(labels, i), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 1, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 2, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 3, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 4, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 5, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 6, stop - 1)), like),
                simd.load(shift_table, 8 * simd.load_scalar(labels, min(i + 7, stop - 1)), like),
            )
        )
        shift, max_other_shift, max_neighbor_shift, non_neighbor_bound, min_distance = shifts[:5]
        upper = (simd.load_masked(upper_bounds, i, like, stop - i) + shift) * _ROUND_UP
        lower = simd.load_masked(lower_bounds, i, like, stop - i)
        neighbor_bound = simd.minimum(lower - max_neighbor_shift, non_neighbor_bound - upper)
        global_bound = simd.maximum(lower - max_other_shift, min_distance - upper)
        lower = simd.maximum(simd.maximum(neighbor_bound, global_bound) * _ROUND_DOWN, 0)
        simd.store_masked(upper_bounds, i, upper, stop - i)
        simd.store_masked(lower_bounds, i, lower, stop - i)
        ambiguous_lanes = simd.movemask(upper >= lower) & simd.make_bitmask(stop - i)
        for lane in range(8):  # branchless, as a branch would be mispredicted
            simd.store_scalar(out, n_ambiguous, i + lane)
            n_ambiguous += (ambiguous_lanes >> lane) & 1
    return n_ambiguous


@compile_kernel
def _sort_by_label(rows: Array, labels: Array, offsets: Array, out: Array) -> None:
    """Counting sort. `offsets` is scratch of n_clusters + 1 zeros."""
    for row in rows:
        next_label = simd.load_scalar(labels, row) + 1
        simd.store_scalar(offsets, next_label, simd.load_scalar(offsets, next_label) + 1)
    for label in range(1, len(offsets)):
        offsets[label] += offsets[label - 1]
    for row in rows:
        label = simd.load_scalar(labels, row)
        simd.store_scalar(out, simd.load_scalar(offsets, label), row)
        simd.store_scalar(offsets, label, simd.load_scalar(offsets, label) + 1)


@compile_kernel
def _assign_rows(
    X: Array,
    rows: Array,
    affine: AffineTransform,
    centers: _CenterTables,
    scratch: _AssignmentScratch,
    bounds: Bounds,
) -> None:
    """Find the nearest center of each of `rows`, and reset its `bounds`."""
    labels, upper_bounds, lower_bounds = bounds
    lane_values = scratch.lane_values
    n_lanes = scratch.panel.shape[1]
    n_clusters = len(centers.original)
    error = centers.relative_error
    zeros = simd.broadcast_tile(scratch.panel, 0)
    for i in range(n_clusters + 4):
        scratch.candidates[i] = min(i, n_clusters)
    for start in range(0, len(rows), n_lanes):
        stop = min(start + n_lanes, len(rows))
        pack_panel(X, rows, start, stop, affine, scratch.panel)
        norms = reduce_row(scratch.panel, centers.transformed, n_clusters, FusedSumOfSquares(2.0))
        # The maximum change in a distance from rounding the transformed row and center.
        error_bound = simd.sqrt(norms) * (3 * FLOAT32_ROUNDOFF)
        error_bound = error_bound + MIN_FILTER_DISTANCE * np.sqrt(X.shape[1])
        n_candidates = n_clusters
        pruned_bound = zeros + MAX_FILTER_DISTANCE
        if centers.center_distances.size:
            n_candidates, pruned_bound = _list_candidates(
                rows[start:stop], labels, error_bound, centers, scratch
            )

        # The expanded form halves the arithmetic, but is subject to cancellation. If there are
        # few candidates then they are near the rows, where cancellation is worst.
        next_rows = rows[stop : stop + n_lanes]
        if 4 * n_candidates > n_clusters:
            best, second_best = _find_top2(
                table=centers.scaled,
                initial_scores=centers.initial_scores[1],
                reduction=DotProduct(2.0),
                n_candidates=n_candidates,
                scratch=scratch,
                X=X,
                next_rows=next_rows,
            )
            row_terms = norms * (1 - 2 * error)
            norm_error = 4 * error
            distance_error = 4 * FLOAT32_ROUNDOFF
        else:
            best, second_best = _find_top2(
                table=centers.transformed,
                initial_scores=centers.initial_scores[0],
                reduction=FusedSumOfSquares(2.0),
                n_candidates=n_candidates,
                scratch=scratch,
                X=X,
                next_rows=next_rows,
            )
            row_terms = zeros
            norm_error = 0.0
            distance_error = error

        rdists = simd.maximum(best + row_terms, 0)
        center_norms = simd.minimum(
            (norms + rdists) * (2 + 40 * error), centers.max_squared_norm * _ROUND_UP
        )
        rdists = rdists + (norms + center_norms) * norm_error
        upper = simd.sqrt(rdists) * (1 + distance_error) + error_bound
        lower = (
            simd.sqrt(simd.maximum(second_best + row_terms, 0)) * (1 - distance_error) - error_bound
        )
        limit = (upper + error_bound) * (1 + 2 * distance_error)
        simd.store(lane_values, _UPPER_BOUND * n_lanes, upper)
        simd.store(lane_values, _LOWER_BOUND * n_lanes, simd.minimum(lower, pruned_bound))
        simd.store(
            lane_values, _SCORE_LIMIT * n_lanes, limit * limit * _ROUND_UP - row_terms * _ROUND_DOWN
        )
        # A lower bound on the distance to the centers whose scores exceed the limit.
        simd.store(lane_values, _PRUNED_BOUND * n_lanes, simd.minimum(upper, pruned_bound))
        for lane in range(stop - start):
            row = simd.load_scalar(rows, start + lane)
            simd.store_scalar(labels, row, simd.load_scalar(scratch.best_indices, lane))
            simd.store_scalar(upper_bounds, row, simd.load_scalar(lane_values, lane))
            simd.store_scalar(lower_bounds, row, simd.load_scalar(lane_values, n_lanes + lane))

        ambiguous_lanes = simd.movemask(lower <= upper) & simd.make_bitmask(stop - start)
        while ambiguous_lanes:
            lane = simd.count_trailing_zeros(ambiguous_lanes)
            ambiguous_lanes &= ambiguous_lanes - 1
            row = rows[start + lane]
            labels[row], rdist, second_rdist = _refine_row(
                X, row, lane, n_candidates, centers, scratch
            )
            # Exact bounds let later iterations skip the row, even if float32 cannot resolve it.
            upper_bounds[row] = np.sqrt(rdist) * affine.scale * _ROUND_UP + MIN_FILTER_DISTANCE
            lower_bounds[row] = min(
                np.sqrt(second_rdist) * affine.scale * _ROUND_DOWN - MIN_FILTER_DISTANCE,
                lane_values[_PRUNED_BOUND, lane],
            )


@compile_inline
def _list_candidates(
    rows: Array,
    labels: Array,
    error_bound: Any,
    centers: _CenterTables,
    scratch: _AssignmentScratch,
) -> Any:
    """List the centers that can be nearest to some row of the tile, by Elkan's lemma 1.

    Return their number, and a lower bound on the distance of each row to all other centers.
    """
    n_clusters = len(centers.original)
    n_lanes = simd.count_lanes(error_bound)
    panel, _, candidates, stored_margins, _, lane_values = scratch
    start = 0
    while start < len(rows):  # over the segments of rows that have the same label
        label = labels[rows[start]]
        stop = start + 1
        while stop < len(rows) and labels[rows[stop]] == label:
            stop += 1
        rdists = reduce_row(panel, centers.transformed, label, FusedSumOfSquares(2.0))
        upper = simd.sqrt(rdists) * (1 + centers.relative_error) + error_bound
        simd.store(lane_values, 0, upper)
        radius = np.float32(0)
        for lane in range(start, stop):
            radius = max(radius, simd.load_scalar(lane_values, lane))
        for lane in range(start, stop):
            lane_values[_PRUNED_BOUND, lane] = 2 * radius - simd.load_scalar(lane_values, lane)
        for center in range(0, n_clusters, n_lanes):
            distances = simd.load_masked(
                centers.center_distances, label * n_clusters + center, upper, n_clusters - center
            )
            margins = distances - 2 * radius
            if start:
                margins = simd.minimum(margins, simd.load(stored_margins, center, margins))
            simd.store(stored_margins, center, margins)
        start = stop
    n_candidates = 0
    min_margins = simd.full_like(error_bound, MAX_FILTER_DISTANCE)
    for center in range(0, n_clusters, n_lanes):
        margins = simd.load(stored_margins, center, error_bound)
        min_margins = simd.minimum(
            min_margins, simd.where(margins > 0, margins, MAX_FILTER_DISTANCE)
        )
        lanes = simd.movemask(margins <= 0) & simd.make_bitmask(n_clusters - center)
        while lanes:
            simd.store_scalar(candidates, n_candidates, center + simd.count_trailing_zeros(lanes))
            lanes &= lanes - 1
            n_candidates += 1
    for i in range(n_candidates, n_candidates + 3):  # pad to a multiple of four
        candidates[i] = n_clusters
    pruned_bound = simd.load(lane_values, _PRUNED_BOUND * n_lanes, error_bound)
    return n_candidates, (pruned_bound + simd.reduce_min(min_margins)) * _ROUND_DOWN


@compile_inline
def _load_four_indices(indices: Array, start: int) -> Any:
    return (
        simd.load_scalar(indices, start),
        simd.load_scalar(indices, start + 1),
        simd.load_scalar(indices, start + 2),
        simd.load_scalar(indices, start + 3),
    )


@compile_inline
def _find_top2(
    table: Array,
    initial_scores: Array,
    reduction: Any,
    n_candidates: int,
    scratch: _AssignmentScratch,
    X: Array,
    next_rows: Array,
) -> Any:
    """Return each lane's two lowest scores, and set `scratch.scores` and `scratch.best_indices`.

    Also prefetch `X[next_rows]`, so that this tile's arithmetic hides the next tile's latency.
    """
    n_features = table.shape[1]
    best = second_best = simd.broadcast_tile(table, np.inf)
    best_indices = simd.convert(simd.broadcast_tile(table, 0), np.int32)
    n_prefetched = 0
    prefetch_step = 4 * len(next_rows) // n_candidates + 1
    for start in range(0, n_candidates, 4):
        for i in range(n_prefetched, min(n_prefetched + prefetch_step, len(next_rows))):
            feature = 0
            while feature < n_features:
                simd.prefetch(X, simd.load_scalar(next_rows, i) * n_features + feature)
                feature += 64 // X.itemsize
        n_prefetched += prefetch_step
        indices = _load_four_indices(scratch.candidates, start)
        scores = reduce_tile(
            panel=scratch.panel,
            Y=table,
            rows=indices,
            features=range(n_features),
            totals=(
                simd.broadcast_tile(table, simd.load_scalar(initial_scores, indices[0])),
                simd.broadcast_tile(table, simd.load_scalar(initial_scores, indices[1])),
                simd.broadcast_tile(table, simd.load_scalar(initial_scores, indices[2])),
                simd.broadcast_tile(table, simd.load_scalar(initial_scores, indices[3])),
            ),
            reduction=reduction,
        )
        for i in range(4):
            simd.store(scratch.scores, (start + i) * scratch.panel.shape[1], scores[i])
            best_indices = simd.where(scores[i] < best, indices[i], best_indices)
            second_best = simd.minimum(second_best, simd.maximum(best, scores[i]))
            best = simd.minimum(best, scores[i])
    simd.store(scratch.best_indices, 0, best_indices)
    return best, second_best


@compile_inline
def _refine_row(
    X: Array,
    row: int,
    lane: int,
    n_candidates: int,
    centers: _CenterTables,
    scratch: _AssignmentScratch,
) -> Any:
    """Return the index of the row's nearest candidate, and the two lowest exact rdists."""
    limit = scratch.lane_values[_SCORE_LIMIT, lane]
    best = second_best = np.inf
    best_index = 0
    for i in range(n_candidates):
        if simd.load_scalar(scratch.scores, i * scratch.scores.shape[1] + lane) <= limit:
            rdist = compute_exact_rdist(
                X, row, centers.original, scratch.candidates[i], SumOfSquares(2.0)
            )
            second_best = min(second_best, max(best, rdist))
            if rdist < best:
                best = rdist
                best_index = scratch.candidates[i]
    return best_index, best, second_best
