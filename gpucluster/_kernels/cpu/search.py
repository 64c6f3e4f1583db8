"""The search primitives: prepare the kernels' arguments, and split the queries among threads."""

from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.threads import get_thread_count, map_parallel, split_range
from gpucluster._distance.reductions import Reduction, SumOfSquares
from gpucluster._kernels.cpu import reducers, tree
from gpucluster._kernels.cpu.cells import (
    CellScratch,
    Filter,
    FilteredCells,
    get_cell_boxes,
    get_filter_tables,
    search_cells,
)
from gpucluster._kernels.cpu.reducers import QueryMetadata, QueryTile, SearchTargets, Task
from gpucluster._kernels.cpu.reductions import DotProduct, FusedSumOfSquares
from gpucluster._kernels.cpu.sorting import SORT_SCRATCH_LENGTH, Entries
from gpucluster._kernels.cpu.tiles import count_tile_lanes, get_panels
from gpucluster._kernels.interface import (
    FLOAT64_ROUNDOFF,
    MIN_FILTER_DISTANCE,
    Cells,
    Metadata,
    Queries,
    Targets,
    Tree,
    bound_rdist_error,
    bound_sum_error,
    get_triangle_exponent,
)
from gpucluster._kernels.jit import get_workspace, make_readonly

_EMPTY_INT64 = make_readonly(np.empty(0, np.int64))
_EMPTY_FLOAT64 = make_readonly(np.empty(0))


def find_k_nearest(queries: Queries, targets: Targets, k: int) -> tuple[Array, Array]:
    blocks = targets.blocks
    n_queries = len(queries.rows)
    mode = reducers.TOP_K_SORTED if k <= reducers.MAX_SORTED_K else reducers.TOP_K_BUFFERED

    def search_blocks(blocks: Tree | Cells) -> tuple[Array, Array]:
        out = Entries(np.empty((n_queries, k)), np.empty((n_queries, k), np.int64))
        _run_search(queries, targets._replace(blocks=blocks), mode, k, None, out)
        return out.scores, out.keys

    n_rows = len(blocks.rows)
    n_tiles = -(-n_queries // count_tile_lanes(blocks.rows.dtype))
    n_chunks = min(get_thread_count() // n_tiles, blocks.rows.size // 2**18, n_rows // (16 * k))
    if isinstance(blocks, Tree) or len(blocks.radii) > 1 or n_chunks < 2:
        return search_blocks(blocks)
    # There are too few queries to occupy the threads, so split the rows among them instead.
    # Keys ascend from chunk to chunk, so a stable sort by score breaks ties by key.
    _prepare_cells(blocks, targets.reduction, queries.rows)  # caches any filter tables once
    results = map_parallel(
        lambda start, stop: search_blocks(blocks._replace(starts=np.array([start, stop]))),
        split_range(n_rows, -(-n_rows // n_chunks)),
    )
    scores, keys = map(np.hstack, zip(*results, strict=True))
    top_k = np.lexsort((keys < 0, scores))[:, :k]
    return np.take_along_axis(scores, top_k, 1), np.take_along_axis(keys, top_k, 1)


def count_within(
    queries: Queries, targets: Targets, cumulative_weights: Array | None, max_count: int
) -> Array:
    out = Entries(scores=np.empty((0, 1)), keys=np.empty((len(queries.rows), 1), np.int64))
    _run_search(queries, targets, reducers.COUNT, max_count, cumulative_weights, out)
    return out.keys[:, 0]


def list_within(
    queries: Queries, targets: Targets, offsets: Array, is_sorted: bool
) -> tuple[Array, Array]:
    out = Entries(np.empty((offsets[-1], 1)), np.empty((offsets[-1], 1), np.int64))
    mode = reducers.SORTED_LIST if is_sorted else reducers.LIST
    _run_search(queries, targets, mode, 0, offsets, out)
    return out.scores[:, 0], out.keys[:, 0]


def _prepare_optional(array: Array | None, default: Array) -> Array:
    """Replace None with an empty `default`, so that both cases use one compiled kernel."""
    return default if array is None else make_readonly(array)


def _prepare_metadata(metadata: Metadata) -> Metadata:
    return Metadata(
        keys=make_readonly(metadata.keys),
        labels=_prepare_optional(metadata.labels, _EMPTY_INT64),
        penalties=_prepare_optional(metadata.penalties, _EMPTY_FLOAT64),
    )


def _run_search(
    queries: Queries, targets: Targets, mode: int, k: int, prefix_sums: Array | None, out: Entries
) -> None:
    blocks = targets.blocks
    query_rows = make_readonly(queries.rows)
    n_queries, n_features = query_rows.shape
    task = Task(
        mode=mode,
        k=k,
        score_mode=int(targets.score_mode),
        has_labels=queries.labels is not None,
        prefix_sums=_prepare_optional(prefix_sums, _EMPTY_INT64),
    )
    search_targets = SearchTargets(
        rows=make_readonly(blocks.rows),
        reduction=targets.reduction,
        row_metadata=_prepare_metadata(targets.row_metadata),
        block_metadata=_prepare_metadata(targets.block_metadata),
    )
    query_metadata = QueryMetadata(
        limits=make_readonly(queries.limits),
        labels=_prepare_optional(queries.labels, _EMPTY_INT64),
        penalties=_prepare_optional(queries.penalties, _EMPTY_FLOAT64),
        assigned_cells=_prepare_optional(queries.assigned_cells, _EMPTY_INT64),
        output_indices=make_readonly(queries.output_indices),
    )
    if isinstance(blocks, Tree):
        n_lanes = tree.N_LANES
        chunk_size = 2**13
    else:
        assert queries.assigned_cells is not None
        cells, dtype = _prepare_cells(blocks, targets.reduction, query_rows)
        boxes = get_cell_boxes(blocks, targets.reduction)
        n_lanes = count_tile_lanes(dtype)
        chunk_size = max(2**32 // blocks.rows.size, 1)

    def search_chunk(start: int, stop: int) -> None:
        chunk_metadata = QueryMetadata(*[array[start:stop] for array in query_metadata])
        query_tile = _get_query_tile(task, n_lanes, out)
        if isinstance(blocks, Tree):
            tree.search_tree(
                features=(0,) * n_features,
                query_rows=query_rows[start:stop],
                queries=chunk_metadata,
                targets=search_targets,
                boxes=blocks.boxes,
                task=task,
                query_tile=query_tile,
                panel=get_workspace("panels", (n_features + 4, n_lanes), np.float64),
                out=out,
            )
        else:
            search_cells(
                query_rows=query_rows[start:stop],
                queries=chunk_metadata,
                targets=search_targets,
                cells=cells,
                boxes=boxes,
                task=task,
                query_tile=query_tile,
                scratch=_get_cell_scratch(blocks, cells.filter, query_rows, dtype),
                out=out,
            )

    if n_queries > n_lanes:
        balanced_size = max(n_queries // (8 * get_thread_count()), 2**22 // blocks.rows.size, 1)
        chunk_size = min(chunk_size, balanced_size)
    map_parallel(search_chunk, split_range(n_queries, -(-chunk_size // n_lanes) * n_lanes))


def _prepare_cells(
    cells: Cells, reduction: Reduction, query_rows: Array
) -> tuple[FilteredCells, Any]:
    """Select a filter and bound its errors. Return the cells with it, and the dtype it uses."""
    n_features = query_rows.shape[1]
    centers = make_readonly(cells.centers)
    rdist_factor = 1 - 4 * bound_rdist_error(n_features, reduction, FLOAT64_ROUNDOFF)
    is_squared = isinstance(reduction, SumOfSquares)
    # A single query tile does not amortize a transformed copy of the rows.
    is_amortized = len(query_rows) > 64 or "cpu_tables" in cells.cache
    if is_squared and is_amortized and cells.affine is not None and cells.affine.fits_float32:
        rows, transformed_centers, row_norms, center_norms = get_filter_tables(cells)
        expanded = Filter(
            rows=rows,
            centers=transformed_centers,
            row_norms=row_norms,
            center_norms=center_norms,
            origin=make_readonly(cells.affine.origin),
            scale=cells.affine.scale,
            norm_factor=1 - 2 * bound_sum_error(n_features),
            rdist_factor=rdist_factor,
            underflow=n_features * MIN_FILTER_DISTANCE**2,
            triangle_exponent=get_triangle_exponent(reduction),
        )
        return FilteredCells(cells.starts, centers, cells.radii, expanded, DotProduct()), np.float32
    dtype = np.result_type(query_rows, cells.rows)
    error = bound_rdist_error(n_features, reduction, float(np.finfo(dtype).eps) / 2)
    direct = Filter(
        rows=make_readonly(cells.rows),
        centers=centers,
        row_norms=np.empty(0),
        center_norms=np.empty(0),
        origin=_EMPTY_FLOAT64,
        scale=1.0,
        norm_factor=1.0,
        rdist_factor=max(rdist_factor - 2 * error, 1e-9),
        underflow=float(np.finfo(dtype).tiny) * (error > 0),
        triangle_exponent=get_triangle_exponent(reduction),
    )
    filter_reduction = FusedSumOfSquares() if is_squared else reduction
    return FilteredCells(cells.starts, centers, cells.radii, direct, filter_reduction), dtype


def _get_query_tile(task: Task, n_lanes: int, out: Entries) -> QueryTile:
    entries = out
    if task.mode <= reducers.TOP_K_BUFFERED:
        is_sorted = task.mode == reducers.TOP_K_SORTED
        capacity = -(-task.k // 8) * 8 if is_sorted else task.k + task.k // 2
        entries = Entries(
            scores=get_workspace("top_k_scores", (n_lanes, capacity), np.float64),
            keys=get_workspace("top_k_keys", (n_lanes, capacity), np.int64),
        )
    return QueryTile(
        state=get_workspace("state", (5, n_lanes), np.float64),
        entries=entries,
        sort_scratch=get_workspace("sort_scratch", (SORT_SCRATCH_LENGTH,), np.float64),
    )


def _get_cell_scratch(
    cells: Cells, cell_filter: Filter, query_rows: Array, dtype: Any
) -> CellScratch:
    panel = queries = get_panels(1, query_rows.shape[1], dtype)[0]
    n_padded_features, n_lanes = panel.shape
    if len(cell_filter.row_norms):
        queries = get_workspace("queries", panel.shape, np.result_type(query_rows, cells.rows))
    return CellScratch(
        queries=queries,
        panel=panel,
        lower_bounds=get_workspace("lower_bounds", (len(cells.radii), n_lanes), np.float64),
        is_visited=np.empty(len(cells.radii), bool),
        lane_indices=np.arange(n_lanes),
        zeros=make_readonly(np.zeros(n_padded_features)),
    )
