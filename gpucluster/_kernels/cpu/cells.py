"""Search cells with one query tile at a time: filter each row, then refine the candidates.

Sums of squares are filtered in the expanded form, with dot products relative to each cell's
center, where cancellation is smallest. Other reductions are filtered with direct differences.
"""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.threads import map_parallel, split_range
from gpucluster._distance.reductions import Reduction, SumOfSquares
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.reducers import (
    LIMIT,
    QueryMetadata,
    QueryTile,
    SearchTargets,
    Task,
    compute_lane_score,
    compute_max_rdists,
    init_query_tile,
    push_candidate,
    score_candidate,
    store_results,
)
from gpucluster._kernels.cpu.reductions import accumulate_feature, compute_exact_rdist
from gpucluster._kernels.cpu.sorting import Entries
from gpucluster._kernels.cpu.tiles import pack_panel, reduce_tile, transform_rows
from gpucluster._kernels.interface import EXACT_LANES, AffineTransform, Cells, Metadata
from gpucluster._kernels.jit import (
    allocate_aligned,
    as_index,
    compile_inline,
    compile_kernel,
    make_readonly,
)

# The number of rows to filter between two tests of whether their cell can be pruned.
_SEGMENT_LENGTH = 128
# A feature is dominant if its range over the centers exceeds this multiple of the median radius.
_DOMINANT_RANGE_RATIO = 64


class Filter(NamedTuple):
    """The inputs of the estimates. `rdist >= (estimate - underflow) * rdist_factor / scale**2`."""

    rows: Array
    centers: Array
    row_norms: Array  # squared; empty for direct differences
    center_norms: Array
    origin: Array
    scale: float
    norm_factor: float  # at most 1: reduces the squared norms by the expanded form's error bound
    rdist_factor: float
    underflow: float
    triangle_exponent: float


class FilteredCells(NamedTuple):
    """`Cells` for compiled code, with their filter."""

    starts: Array
    centers: Array
    radii: Array
    filter: Filter
    filter_reduction: Any


class CellScratch(NamedTuple):
    queries: Array  # a panel of the untransformed queries
    panel: Array  # the same queries, transformed to filter one cell
    lower_bounds: Array  # (n_cells, n_lanes) float64: on the rdist of each query and each cell
    is_visited: Array  # (n_cells,)
    lane_indices: Array  # arange(n_lanes)
    zeros: Array  # the origin of the identity transform


def get_filter_tables(cells: Cells) -> tuple[Array, ...]:
    """Return the float32 rows and centers of a `Filter`, then the squared norms of both.

    Rows are relative to the center of their cell, and centers to `cells.affine.origin`.
    """
    assert cells.affine is not None
    if "cpu_tables" not in cells.cache:
        origin, scale = cells.affine
        rows = allocate_aligned(cells.rows.shape, np.float32)
        centers = allocate_aligned(cells.centers.shape, np.float32)
        row_norms = np.empty(len(rows))
        center_norms = np.empty(len(centers))
        transform_rows(
            X=make_readonly(cells.centers),
            origin=make_readonly(origin),
            scale=scale,
            out=centers,
            squared_norms=center_norms,
        )
        origins = make_readonly(cells.centers.astype(np.float64))
        X = make_readonly(cells.rows)

        def transform_chunk(start: int, stop: int) -> None:
            cell = np.searchsorted(cells.starts, start, "right") - 1
            while start < stop:
                segment = slice(start, min(cells.starts[cell + 1], stop))
                transform_rows(X[segment], origins[cell], scale, rows[segment], row_norms[segment])
                start = segment.stop
                cell += 1

        map_parallel(transform_chunk, split_range(len(rows), 2**20 // rows.shape[1] + 1))
        cells.cache["cpu_tables"] = *map(make_readonly, (rows, centers)), row_norms, center_norms
    return tuple(cells.cache["cpu_tables"])


def get_cell_boxes(cells: Cells, reduction: Reduction) -> Array | None:
    """Return the cells' bounding boxes, (n_cells, 2, n_features), if some feature is dominant.

    For a query that is distant along such a feature, the bounding balls of all cells give nearly
    equal bounds, so only boxes can prune.
    """
    if "cpu_boxes" not in cells.cache:
        boxes = None
        if isinstance(reduction, SumOfSquares) and len(cells.radii) > 1:
            ranges = np.subtract(cells.centers.max(axis=0), cells.centers.min(axis=0), dtype=float)
            if ranges.max() > _DOMINANT_RANGE_RATIO * np.median(cells.radii):
                corners = [
                    ufunc.reduceat(cells.rows, cells.starts[:-1])
                    for ufunc in (np.minimum, np.maximum)
                ]
                boxes = make_readonly(np.stack(corners, axis=1, dtype=np.float64))
        cells.cache["cpu_boxes"] = boxes
    return cells.cache["cpu_boxes"]


@compile_kernel
def search_cells(
    query_rows: Array,
    queries: QueryMetadata,
    targets: SearchTargets,
    cells: FilteredCells,
    boxes: Array | None,
    task: Task,
    query_tile: QueryTile,
    scratch: CellScratch,
    out: Entries,
) -> None:
    """Search the cells assigned to each tile's queries first, then all the others.

    `boxes` is a separate argument because Numba resolves `is None` at compile time only for those.
    """
    starts, centers, radii, cell_filter, filter_reduction = cells
    cell_metadata = targets.block_metadata
    n_lanes = scratch.panel.shape[1]
    state = query_tile.state
    zeros = simd.convert(simd.broadcast_tile(scratch.panel, 0), np.float64)
    for tile_start in range(0, len(query_rows), n_lanes):
        n_queries = min(n_lanes, len(query_rows) - tile_start)
        tile_rows = query_rows[tile_start : tile_start + n_queries]
        init_query_tile(queries, tile_start, n_queries, task, query_tile)
        pack_panel(
            X=tile_rows,
            rows=scratch.lane_indices,
            start=as_index(0),
            stop=n_queries,
            affine=AffineTransform(scratch.zeros, 1.0),
            panel=scratch.queries,
        )
        _compute_ball_bounds(radii, filter_reduction, cell_filter, scratch)
        for i in range(n_queries + len(radii)):
            cell = queries.assigned_cells[tile_start + i] if i < n_queries else i - n_queries
            if scratch.is_visited[cell]:
                continue
            scratch.is_visited[cell] = True
            cell_bounds = simd.load(scratch.lower_bounds, cell * n_lanes, zeros)
            if not score_candidate(cell_bounds, cell_metadata, cell, task, state)[1]:
                continue
            omitted = zeros  # the terms of each rdist that the estimates omit
            if boxes is not None:
                box_bounds, constant_terms = _compute_box_bound(boxes, cell, scratch.queries, zeros)
                cell_bounds = simd.maximum(cell_bounds, box_bounds)
                if len(cell_filter.row_norms):
                    omitted = constant_terms * cell_filter.rdist_factor
                if not score_candidate(cell_bounds, cell_metadata, cell, task, state)[1]:
                    continue
            query_terms = _center_queries(centers, boxes, cell, cell_filter, scratch)
            for start in range(starts[cell], starts[cell + 1], _SEGMENT_LENGTH):
                # Keys ascend within a cell, so a segment's minimum key is its first.
                segment = Metadata(
                    keys=targets.row_metadata.keys[start:],
                    labels=cell_metadata.labels[cell:],
                    penalties=cell_metadata.penalties[cell:],
                )
                active_lanes = score_candidate(cell_bounds, segment, as_index(0), task, state)[1]
                if not active_lanes:
                    break
                min_penalty = cell_metadata.penalties[cell] if task.score_mode else 0.0
                max_rdists = compute_max_rdists(min_penalty, task, state, zeros)
                if boxes is not None:
                    max_rdists = max_rdists - omitted
                max_rdists = max_rdists * (cell_filter.scale**2 / cell_filter.rdist_factor)
                threshold = simd.convert(max_rdists * (1 + 1e-6), scratch.panel.dtype) - query_terms
                stop = min(start + _SEGMENT_LENGTH, starts[cell + 1])
                for row in range(start, stop, 4):
                    estimates = _estimate_rdists(
                        Y=cell_filter.rows,
                        norms=cell_filter.row_norms,
                        row=row,
                        stop=stop,
                        reduction=filter_reduction,
                        norm_factor=cell_filter.norm_factor,
                        panel=scratch.panel,
                    )
                    min_estimates = simd.minimum(
                        simd.minimum(estimates[0], estimates[1]),
                        simd.minimum(estimates[2], estimates[3]),
                    )
                    if simd.movemask(min_estimates <= threshold) & active_lanes:
                        for j in range(min(4, stop - row)):
                            if simd.movemask(estimates[j] <= threshold) & active_lanes:
                                bounds = _convert_to_bounds(estimates[j] + query_terms, cell_filter)
                                if boxes is not None:
                                    bounds = bounds + omitted
                                _refine_row(bounds, tile_rows, row + j, targets, task, query_tile)
        store_results(
            queries.output_indices[tile_start : tile_start + n_queries], task, query_tile, out
        )


@compile_inline
def _center_queries(
    origins: Array, boxes: Array | None, cell: int, cell_filter: Filter, scratch: CellScratch
) -> Any:
    """Prepare `scratch.panel` for rows relative to `origins[cell]`.

    Return the term of each query that must be added to its estimates. Features that are constant
    in `boxes[cell]` are omitted, because their terms could exhaust the precision of float32.
    """
    norms = simd.broadcast_tile(scratch.panel, 0)
    if len(cell_filter.row_norms):
        n_features = cell_filter.rows.shape[1]
        for feature in range(n_features):
            x = simd.load(scratch.queries, feature * simd.count_lanes(norms), norms)
            if boxes is not None and boxes[cell, 0, feature] == boxes[cell, 1, feature]:
                x = simd.full_like(x, boxes[cell, 0, feature])
            centered = x - simd.load_scalar(origins, cell * n_features + feature)
            scaled = simd.convert(centered * (-2 * cell_filter.scale), scratch.panel.dtype)
            simd.store(scratch.panel, feature * simd.count_lanes(norms), scaled)
            norms = simd.multiply_add(scaled, scaled, norms)
    return norms * (cell_filter.norm_factor / 4) - cell_filter.underflow


@compile_inline
def _estimate_rdists(
    Y: Array, norms: Array, row: int, stop: int, reduction: Any, norm_factor: float, panel: Array
) -> Any:
    """Return four vectors of estimates, without the query terms, for `Y[row : row + 4]`."""
    rows = (row, min(row + 1, stop - 1), min(row + 2, stop - 1), min(row + 3, stop - 1))
    total0 = total1 = total2 = total3 = simd.broadcast_tile(panel, 0)
    if len(norms):
        total0 = simd.full_like(total0, simd.load_scalar(norms, rows[0]) * norm_factor)
        total1 = simd.full_like(total0, simd.load_scalar(norms, rows[1]) * norm_factor)
        total2 = simd.full_like(total0, simd.load_scalar(norms, rows[2]) * norm_factor)
        total3 = simd.full_like(total0, simd.load_scalar(norms, rows[3]) * norm_factor)
    return reduce_tile(
        panel, Y, rows, range(Y.shape[1]), (total0, total1, total2, total3), reduction
    )


@compile_inline
def _convert_to_bounds(estimates: Any, cell_filter: Filter) -> Any:
    """Convert `estimates` to float64 lower bounds on the exact rdists."""
    bounds = simd.convert(estimates, np.float64)
    # An estimate that overflowed float32 proves only that it is at least 1e38.
    bounds = simd.where(bounds < np.inf, simd.maximum(bounds, 0), 1e38)
    return bounds * (cell_filter.rdist_factor / cell_filter.scale**2)


@compile_kernel
def _compute_ball_bounds(
    radii: Array, filter_reduction: Any, cell_filter: Filter, scratch: CellScratch
) -> None:
    """Fill `scratch.lower_bounds` by the triangle inequality, and clear `scratch.is_visited`."""
    query_terms = _center_queries(cell_filter.origin, None, as_index(0), cell_filter, scratch)
    exponent = cell_filter.triangle_exponent
    for start in range(0, len(radii), 4):
        estimates = _estimate_rdists(
            Y=cell_filter.centers,
            norms=cell_filter.center_norms,
            row=start,
            stop=len(radii),
            reduction=filter_reduction,
            norm_factor=cell_filter.norm_factor,
            panel=scratch.panel,
        )
        for cell in range(start, min(start + 4, len(radii))):
            rdists = _convert_to_bounds(estimates[cell - start] + query_terms, cell_filter)
            if exponent == 0.5:
                distances = simd.maximum(simd.sqrt(rdists) - radii[cell], 0)
                bounds = distances * distances
            elif exponent == 1:
                bounds = simd.maximum(rdists - radii[cell], 0)
            else:
                distances = simd.maximum(simd.power(rdists, exponent) - radii[cell], 0)
                bounds = simd.power(distances, 1 / exponent)
            simd.store(scratch.lower_bounds, cell * simd.count_lanes(bounds), bounds)
            scratch.is_visited[cell] = False


@compile_inline
def _compute_box_bound(boxes: Array, cell: int, panel: Array, zeros: Any) -> Any:
    """Return the squared distances to `boxes[cell]`, over all features and over its constant ones.

    The first sum has the order of `compute_exact_rdist`, so it is a bound with no error margin.
    """
    total = constant_total = zeros
    for lane in range(EXACT_LANES):
        lane_total = zeros
        for feature in range(lane, boxes.shape[2], EXACT_LANES):
            x = simd.convert(simd.load(panel, feature * simd.count_lanes(zeros), zeros), np.float64)
            low = boxes[cell, 0, feature]
            high = boxes[cell, 1, feature]
            clipped = simd.minimum(simd.maximum(x, low), high)
            lane_total = accumulate_feature(lane_total, x, clipped, SumOfSquares(2.0))
            if low == high:
                constant_total = accumulate_feature(constant_total, x, low, SumOfSquares(2.0))
        total = total + lane_total
    return total, constant_total


@compile_inline
def _refine_row(
    lower_bounds: Any,
    query_rows: Array,
    row: int,
    targets: SearchTargets,
    task: Task,
    query_tile: QueryTile,
) -> None:
    """Compute the exact score of `row` for each lane that accepts its lower bound, and push it."""
    rows, reduction, metadata, _ = targets
    lanes = score_candidate(lower_bounds, metadata, row, task, query_tile.state)[1]
    while lanes:
        lane = simd.count_trailing_zeros(lanes)
        lanes &= lanes - 1
        score = compute_exact_rdist(query_rows, lane, rows, row, reduction)
        if task.score_mode:
            score = compute_lane_score(score, lane, metadata.penalties[row], task, query_tile.state)
        if score <= query_tile.state[LIMIT, lane]:
            push_candidate(lane, score, metadata.keys[row], row, task, query_tile)
