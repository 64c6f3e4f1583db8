"""The search primitives, which select the kernels for a tree or for cells."""

from typing import Any

import triton

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.ops import compute_segment_ids, take
from gpucluster._arrays.sorting import argsort_lexically
from gpucluster._distance.reductions import ScaledNorm, SumOfSquares
from gpucluster._kernels.cuda.cells.half_cells import get_half_cells
from gpucluster._kernels.cuda.cells.scan import search_cells
from gpucluster._kernels.cuda.cells.search import search_half_cells
from gpucluster._kernels.cuda.launcher import launch
from gpucluster._kernels.cuda.reducers import (
    COUNT,
    LIST,
    NEAREST,
    WEIGHTED_COUNT,
    SearchConfig,
    SearchTask,
)
from gpucluster._kernels.cuda.tile_sizes import get_tile_size
from gpucluster._kernels.cuda.tiles import DOT_MIN_FEATURES, make_filter_config
from gpucluster._kernels.cuda.tree.search import launch_tree_search
from gpucluster._kernels.interface import (
    Cells,
    Metadata,
    Queries,
    Targets,
    Tree,
    get_triangle_exponent,
)
from gpucluster._kernels.query_range import drop_overflowing_filter

# The nearest neighbors are held in registers, so a larger k takes several launches.
_MAX_K_PER_LAUNCH = 32


def find_k_nearest(queries: Queries, targets: Targets, k: int) -> tuple[Array, Array]:
    scores, keys = _allocate_results(queries, (queries.rows.shape[0], k))
    task = SearchTask(queries.output_indices, scores, keys, k, first_rank=0)
    _run_search(queries, targets, NEAREST, task)
    return scores, keys


def count_within(
    queries: Queries, targets: Targets, cumulative_weights: Array | None, max_count: int
) -> Array:
    counts = get_device(queries.rows).xp.empty_like(queries.output_indices)
    mode = COUNT if cumulative_weights is None else WEIGHTED_COUNT
    prefix_sums = queries.output_indices if cumulative_weights is None else cumulative_weights
    task = SearchTask(prefix_sums, queries.limits, counts, max_count, first_rank=0)
    _run_search(queries, targets, mode, task)
    return counts


def list_within(
    queries: Queries, targets: Targets, offsets: Array, is_sorted: bool
) -> tuple[Array, Array]:
    n_results = int(offsets[-1])
    scores, keys = _allocate_results(queries, (n_results,))
    if n_results:
        task = SearchTask(offsets, scores, keys, max_count=1, first_rank=0)
        _run_search(queries, targets, LIST, task)
    if not (is_sorted and n_results):
        return scores, keys
    order = argsort_lexically(compute_segment_ids(offsets, n_results), scores, keys)
    return take(scores, order), take(keys, order)


def _allocate_results(queries: Queries, shape: tuple[int, ...]) -> tuple[Array, Array]:
    device = get_device(queries.rows)
    return device.empty(shape, device.xp.float64), device.empty(shape, device.xp.int64)


def _fill_placeholders(arrays: Queries | Metadata, queries: Queries) -> Queries | Metadata:
    """Replace labels or penalties that are None with an array of the same dtype."""
    return arrays._replace(
        labels=queries.output_indices if arrays.labels is None else arrays.labels,
        penalties=queries.limits if arrays.penalties is None else arrays.penalties,
    )


def _run_search(queries: Queries, targets: Targets, mode: Any, task: SearchTask) -> None:
    """An array of `task` that `mode` does not use is a placeholder."""
    cells = targets.blocks
    if isinstance(cells, Cells) and isinstance(targets.reduction, SumOfSquares):
        if (half := get_half_cells(cells, queries.rows)) is not None:
            search_half_cells(queries, targets, half, mode, task)
            return
        targets = targets._replace(blocks=drop_overflowing_filter(cells, queries.rows))
    k = min(task.max_count, _MAX_K_PER_LAUNCH) if mode == NEAREST else 1
    n_queries, n_features = queries.rows.shape
    config = SearchConfig(
        N_FEATURES=n_features,
        P=targets.reduction.p,
        MODE=mode.value,
        K=triton.next_power_of_2(k),
        SCORE_MODE=int(targets.score_mode),
        HAS_LABELS=queries.labels is not None,
    )
    common_arguments: dict[str, Any] = {
        "query_ptrs": _fill_placeholders(queries, queries),
        "n_queries": n_queries,
        "row_metadata_ptrs": _fill_placeholders(targets.row_metadata, queries),
        "block_metadata_ptrs": _fill_placeholders(targets.block_metadata, queries),
        "task": task,
        "SEARCH": config,
    }
    if isinstance(targets.blocks, Tree):
        launch_tree_search(queries, targets, common_arguments)
        return
    for first_rank in range(0, task.max_count if mode == NEAREST else 1, _MAX_K_PER_LAUNCH):
        common_arguments["task"] = task._replace(first_rank=first_rank)
        _launch_scan(queries, targets, targets.blocks, common_arguments)


def _launch_scan(
    queries: Queries, targets: Targets, blocks: Cells, common_arguments: dict[str, Any]
) -> None:
    """Launch one program per tile of queries, which holds their results in registers."""
    n_queries, n_features = queries.rows.shape
    can_filter = isinstance(targets.reduction, SumOfSquares) and n_features >= DOT_MIN_FEATURES
    affine = blocks.affine if can_filter else None
    use_dot = affine is not None and affine.fits_float32
    tile = get_tile_size("cells", queries.rows.itemsize)
    if not use_dot:
        # `ScaledNorm` uses the most registers per pair.
        block_n = 4 if isinstance(targets.reduction, ScaledNorm) else 16
        tile = tile._replace(block_n=block_n, num_warps=4)
    launch(
        search_cells,
        triton.cdiv(n_queries, tile.block_m),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **common_arguments,
        cell_ptrs=blocks._replace(affine=None, cache=None),  # type: ignore[arg-type]
        n_cells=blocks.radii.shape[0],
        scale=1.0 if affine is None else affine.scale,
        FILTER=make_filter_config(n_features, tile.block_k),
        USE_DOT=use_dot,
        TRIANGLE_EXPONENT=get_triangle_exponent(targets.reduction),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
    )
