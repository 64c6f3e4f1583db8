"""Search cells with a tile of queries: their assigned cells first, then the other candidates.

With USE_DOT, sums of squares are filtered on tensor cores, with each cell's center as the origin.
Other reductions are computed exactly.
"""

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reducers import (
    SearchConfig,
    SearchTask,
    find_candidates,
    load_queries,
    make_state,
    push_candidates,
    store_results,
)
from gpucluster._kernels.cuda.reductions import compute_power, compute_rdist, reduce_any
from gpucluster._kernels.cuda.tiles import (
    FilterConfig,
    cast_scale,
    compute_fp16_scale,
    compute_squared_norms,
    estimate_squared_distances,
)
from gpucluster._kernels.interface import AffineTransform, Cells, Metadata, Queries


@jit
def _compute_min_rdist(
    x_ptrs: tl.tensor,  # (BLOCK_M,)
    x_squared_norms: tl.tensor,  # (BLOCK_M,)
    y_ptrs: tl.tensor,  # (BLOCK_N,)
    affine: tl.tuple,
    P: tl.constexpr,
    USE_DOT: tl.constexpr,
    FILTER: FilterConfig,
) -> tl.tensor:
    """Return (BLOCK_N, BLOCK_M) lower bounds on the rdist. They are exact unless USE_DOT."""
    if USE_DOT:
        y_squared_norms = compute_squared_norms(y_ptrs, affine, FILTER)
        max_norm = tl.sqrt(tl.maximum(tl.max(x_squared_norms), tl.max(y_squared_norms)))
        fp16_scale = compute_fp16_scale(max_norm)
        estimates, errors = estimate_squared_distances(
            y_ptrs, y_squared_norms, x_ptrs, affine, fp16_scale, FILTER
        )
        inverse_scale = 1 / (affine.scale.to(tl.float64) * fp16_scale.to(tl.float64))
        rdists = tl.maximum(estimates - errors, 0).to(tl.float64) * (inverse_scale * inverse_scale)
    else:
        rdists = compute_rdist(x_ptrs[None, :], y_ptrs[:, None], FILTER.N_FEATURES, P)
    return rdists


@jit
def _apply_exponent(values: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    if EXPONENT == 0.5:
        values = tl.sqrt(values)
    elif EXPONENT == 2:
        values = values * values
    elif EXPONENT != 1:
        values = compute_power(values, EXPONENT)
    return values


@jit
def search_cells(
    query_ptrs: Queries,
    n_queries: tl.tensor,
    row_metadata_ptrs: Metadata,
    block_metadata_ptrs: Metadata,
    task: SearchTask,
    cell_ptrs: Cells,  # rows (n_targets, N_FEATURES), centers (n_cells, N_FEATURES), starts, radii
    n_cells: tl.tensor,
    scale: tl.tensor,
    SEARCH: SearchConfig,
    FILTER: FilterConfig,
    USE_DOT: tl.constexpr,
    TRIANGLE_EXPONENT: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries
    BLOCK_N: tl.constexpr,  # cells or rows
) -> None:
    queries, limit, total = load_queries(query_ptrs, n_queries, task, SEARCH, BLOCK_M)
    state = make_state(limit, total, task, SEARCH.K)
    x_ptrs = queries.row_ptrs
    assigned_cells = tl.load(query_ptrs.assigned_cells + queries.indices)
    offsets = tl.arange(0, BLOCK_N)
    scale = cast_scale(scale, query_ptrs.rows, cell_ptrs.rows)
    # Distances to centers use the first query's assigned center as the origin.
    origin_cell = tl.load(query_ptrs.assigned_cells + tl.program_id(0).to(tl.int64) * BLOCK_M)
    affine = AffineTransform(cell_ptrs.centers + origin_cell * SEARCH.N_FEATURES, scale)
    squared_norms = compute_squared_norms(x_ptrs, affine, FILTER) if USE_DOT else 0.0
    n_tiles = tl.cdiv(n_cells, BLOCK_N)
    # Two passes over the cells: the assigned ones, then the others.
    for step in range(2 * n_tiles):
        first_cell = step % n_tiles * BLOCK_N
        cells = tl.minimum(first_cell + offsets, n_cells - 1)
        is_assigned = tl.max((cells[:, None] == assigned_cells[None, :]).to(tl.int32), 1) > 0
        is_pending = (is_assigned == (step < n_tiles)) & (first_cell + offsets < n_cells)
        if reduce_any(is_pending):
            # The triangle inequality bounds the rdist to every row of a cell: (BLOCK_N, BLOCK_M).
            center_ptrs = cell_ptrs.centers + cells * SEARCH.N_FEATURES
            center_rdists = _compute_min_rdist(
                x_ptrs, squared_norms, center_ptrs, affine, SEARCH.P, USE_DOT, FILTER
            )
            distances = _apply_exponent(center_rdists, TRIANGLE_EXPONENT) * 0.9999
            distances -= tl.load(cell_ptrs.radii + cells)[:, None]
            min_rdists = _apply_exponent(tl.maximum(distances, 0), 1 / TRIANGLE_EXPONENT)
            is_candidate = find_candidates(
                min_rdists, cells, block_metadata_ptrs, queries, state, SEARCH
            )[1]
            is_pending &= tl.max(is_candidate.to(tl.int32), 1) > 0
            while reduce_any(is_pending):
                cell = tl.min(tl.where(is_pending, cells, n_cells))
                is_pending &= cells != cell
                min_rdist = tl.max(tl.where((cells == cell)[:, None], min_rdists, 0), 0)[None, :]
                cell_affine = AffineTransform(cell_ptrs.centers + cell * SEARCH.N_FEATURES, scale)
                cell_norms = compute_squared_norms(x_ptrs, cell_affine, FILTER) if USE_DOT else 0.0
                start = tl.load(cell_ptrs.starts + cell)
                stop = tl.load(cell_ptrs.starts + cell + 1)
                while start < stop:
                    # Keys ascend within a cell, so the minimum of those remaining is at `start`.
                    remaining_ptrs = Metadata(
                        keys=row_metadata_ptrs.keys + start,
                        labels=block_metadata_ptrs.labels + cell,
                        penalties=block_metadata_ptrs.penalties + cell,
                    )
                    has_candidates = find_candidates(
                        min_rdist, tl.zeros((1,), tl.int64), remaining_ptrs, queries, state, SEARCH
                    )[1]
                    if reduce_any(has_candidates):
                        rows = tl.minimum(start + offsets, stop - 1)
                        y_ptrs = cell_ptrs.rows + rows * SEARCH.N_FEATURES
                        rdists = _compute_min_rdist(
                            x_ptrs, cell_norms, y_ptrs, cell_affine, SEARCH.P, USE_DOT, FILTER
                        )
                        state = push_candidates(
                            rdists=rdists,
                            start=start,
                            stop=stop,
                            rows_ptr=cell_ptrs.rows,
                            metadata_ptrs=row_metadata_ptrs,
                            queries=queries,
                            state=state,
                            task=task,
                            SEARCH=SEARCH,
                            IS_EXACT=not USE_DOT,
                        )
                        start += BLOCK_N
                    else:
                        start = stop
    output_indices = tl.load(query_ptrs.output_indices + queries.indices)
    store_results(output_indices, queries.mask, state, task, SEARCH.MODE)
