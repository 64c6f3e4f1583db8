"""The distance matrix: estimate each entry, and recompute those that may be inaccurate."""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.threads import get_thread_count, map_parallel, split_range
from gpucluster._distance.reductions import Reduction, ScaledNorm, SumOfPowers, SumOfSquares
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.reductions import DotProduct, FusedSumOfSquares, compute_exact_rdist
from gpucluster._kernels.cpu.tiles import (
    compute_squared_norms,
    count_tile_lanes,
    get_panels,
    pack_panel,
    reduce_tile,
    transform_rows,
)
from gpucluster._kernels.interface import (
    EXACT_LANES,
    MATRIX_TOLERANCE,
    MIN_FILTER_DISTANCE,
    AffineTransform,
    bound_sum_error,
)
from gpucluster._kernels.jit import compile_inline, compile_kernel, get_workspace, make_readonly

# Features are summed in segments, so the rounding error stays near that of one segment.
_SEGMENT_LENGTH = 128
_PANEL_CACHE_BYTES = 2**18


class _MatrixPlan(NamedTuple):
    """An estimate is recomputed if it is at most `cancellation * (|x|² + |y|²) + underflow`."""

    affine: AffineTransform
    is_expanded: bool
    is_exact: bool
    cancellation: float
    underflow: float
    root: bool
    factor: float
    estimate_factor: float  # `factor`, combined with the inverse of `affine.scale`


class _MatrixScratch(NamedTuple):
    X: Array  # transformed
    x_norms: Array  # squared
    panels: Array  # of transformed rows of Y
    panel_norms: Array  # squared


def fill_distance_matrix(
    X: Array,
    Y: Array,
    reduction: Reduction,
    affine: AffineTransform | None,
    root: bool,
    factor: float,
    out: Array,
) -> None:
    n_features = X.shape[1]
    if len(Y) * 3 < min(len(X), count_tile_lanes(out.dtype)) and n_features > 8:
        # Y has too few rows to fill the lanes, so compute the transpose.
        for start, stop in split_range(len(X), 2**16):
            transposed = np.empty((len(Y), stop - start), out.dtype)
            fill_distance_matrix(Y, X[start:stop], reduction, affine, root, factor, transposed)
            out[start:stop] = transposed.T
        return
    plan, filter_reduction, dtype = _make_plan(X, Y, reduction, affine, root, factor, out.dtype)
    X, Y = map(make_readonly, (X, Y))
    n_lanes = count_tile_lanes(dtype)
    n_panels = min(max(_PANEL_CACHE_BYTES // (n_features * simd.TILE_BYTES), 1), 64)

    def fill_block(start: int, stop: int, column_start: int, column_stop: int) -> None:
        scratch = _MatrixScratch(
            X=get_workspace("transformed_X", (stop - start, n_features), dtype),
            x_norms=np.empty(stop - start),
            panels=get_panels(n_panels, n_features, dtype),
            panel_norms=get_workspace("panel_norms", (n_panels, n_lanes), dtype),
        )
        transform_rows(X[start:stop], *plan.affine, out=scratch.X, squared_norms=scratch.x_norms)
        _fill_columns(
            X=X[start:stop],
            Y=Y,
            columns=np.arange(column_start, column_stop),
            reduction=reduction,
            filter_reduction=filter_reduction,
            plan=plan,
            scratch=scratch,
            out=out[start:stop],
        )

    n_rows = max(min(_PANEL_CACHE_BYTES // n_features, 4096), 512)
    n_rows = min(n_rows, max(-(-len(X) // (4 * get_thread_count())), 256, n_features // 3))
    # Each block transforms its rows of X again, so it needs enough columns to amortize that.
    n_columns = max(2**26 // (min(n_rows, len(X)) + 16) // (n_features + 8), min(4 * len(X), 2048))
    column_ranges = split_range(len(Y), max(n_columns // n_lanes, n_panels) * n_lanes)
    row_ranges = split_range(len(X), n_rows)
    map_parallel(fill_block, [rows + columns for columns in column_ranges for rows in row_ranges])


def _make_plan(
    X: Array,
    Y: Array,
    reduction: Reduction,
    affine: AffineTransform | None,
    root: bool,
    factor: float,
    dtype: Any,
) -> tuple[_MatrixPlan, Any, Any]:
    """Return the plan, and the reduction and dtype that compute the estimates."""
    n_features = X.shape[1]
    if affine is None or not isinstance(reduction, SumOfSquares):
        plan = _MatrixPlan(
            affine=AffineTransform(make_readonly(np.zeros(n_features)), 1.0),
            is_expanded=False,
            is_exact=affine is None,
            cancellation=0.0,
            underflow=-1.0,
            root=root,
            factor=factor,
            estimate_factor=factor,
        )
        # Powers can overflow float32.
        needs_float64 = affine is None or isinstance(reduction, SumOfPowers | ScaledNorm)
        return plan, reduction, np.float64 if needs_float64 else np.result_type(X, Y, dtype)
    tolerance = MATRIX_TOLERANCE[dtype.itemsize] * (2 if root else 1)
    roundoff = float(np.finfo(dtype).eps) / 2
    is_expanded = n_features > 6
    if is_expanded:
        n_terms = min(n_features, _SEGMENT_LENGTH) + n_features // _SEGMENT_LENGTH
        cancellation = bound_sum_error(n_terms, roundoff) / tolerance
    else:  # only the rounding of the transformed rows is subject to cancellation
        cancellation = 32 * (roundoff / tolerance) ** 2
    estimate_factor = factor / affine.scale / (1.0 if root else affine.scale)
    # If `dtype` cannot represent `estimate_factor`, every entry is recomputed.
    is_representable = float(np.finfo(dtype).tiny) < estimate_factor < float(np.finfo(dtype).max)
    plan = _MatrixPlan(
        affine=AffineTransform(make_readonly(affine.origin), affine.scale),
        is_expanded=is_expanded,
        is_exact=False,
        cancellation=cancellation,
        underflow=MIN_FILTER_DISTANCE**2 * n_features if is_representable else np.inf,
        root=root,
        factor=factor,
        estimate_factor=estimate_factor,
    )
    return plan, DotProduct() if is_expanded else FusedSumOfSquares(), dtype


@compile_kernel
def _fill_columns(
    X: Array,
    Y: Array,
    columns: Array,
    reduction: Reduction,
    filter_reduction: Any,
    plan: _MatrixPlan,
    scratch: _MatrixScratch,
    out: Array,
) -> None:
    """Fill the consecutive `columns` of `out`. `scratch.X` and `scratch.x_norms` are inputs."""
    transformed, x_norms, panels, panel_norms = scratch
    n_lanes = panels.shape[2]
    last_row = len(X) - 1
    zeros = simd.broadcast_tile(panels, 0)
    for group_start in range(0, len(columns), len(panels) * n_lanes):
        n_panels = min(len(panels), (len(columns) - group_start + n_lanes - 1) // n_lanes)
        for j in range(n_panels):
            start = group_start + j * n_lanes
            stop = min(start + n_lanes, len(columns))
            pack_panel(Y, columns, start, stop, plan.affine, panels[j])
            simd.store(panel_norms, j * n_lanes, compute_squared_norms(panels[j], X.shape[1]))
        for i in range(0, len(X), 4):
            rows = (i, min(i + 1, last_row), min(i + 2, last_row), min(i + 3, last_row))
            for j in range(n_panels):
                totals = _reduce_in_segments(
                    panels[j], transformed, rows, zeros, filter_reduction, plan.is_exact
                )
                start = group_start + j * n_lanes
                target = (out, columns[start], min(n_lanes, len(columns) - start))
                y_norms = simd.load(panel_norms, j * n_lanes, zeros)
                mask0 = _store_row(totals[0], y_norms + x_norms[rows[0]], rows[0], target, plan)
                mask1 = _store_row(totals[1], y_norms + x_norms[rows[1]], rows[1], target, plan)
                mask2 = _store_row(totals[2], y_norms + x_norms[rows[2]], rows[2], target, plan)
                mask3 = _store_row(totals[3], y_norms + x_norms[rows[3]], rows[3], target, plan)
                if mask0 | mask1 | mask2 | mask3:
                    _refine_tile(X, Y, rows, (mask0, mask1, mask2, mask3), reduction, target, plan)


@compile_inline
def _add_tiles(left: Any, right: Any) -> Any:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@compile_inline
def _reduce_in_segments(
    panel: Array, X: Array, rows: tuple[int, ...], zeros: Any, reduction: Any, is_exact: bool
) -> Any:
    """Reduce a tile. If `is_exact`, sum in the order of `compute_exact_rdist`."""
    n_features = X.shape[1]
    initial = (zeros, zeros, zeros, zeros)
    is_sum = 0 <= reduction.p < np.inf
    if is_exact and n_features > EXACT_LANES and is_sum:
        totals = initial
        for lane in range(EXACT_LANES):
            features = range(lane, n_features, EXACT_LANES)
            totals = _add_tiles(totals, reduce_tile(panel, X, rows, features, initial, reduction))
        return totals
    step = _SEGMENT_LENGTH if is_sum else n_features
    totals = reduce_tile(panel, X, rows, range(min(step, n_features)), initial, reduction)
    for start in range(step, n_features, step):
        features = range(start, min(start + step, n_features))
        totals = _add_tiles(totals, reduce_tile(panel, X, rows, features, initial, reduction))
    return totals


@compile_inline
def _store_row(
    total: Any, norms: Any, row: int, target: tuple[Array, int, int], plan: _MatrixPlan
) -> Any:
    """Store one row of a tile, and return a bitmask of the lanes to recompute."""
    out, column, n_columns = target
    if plan.is_expanded:
        total = simd.multiply_add(total, -2, norms)
    values = (simd.sqrt(total) if plan.root else total) * plan.estimate_factor
    simd.store_masked(out, row * out.shape[1] + column, simd.convert(values, out.dtype), n_columns)
    return simd.movemask(total <= simd.multiply_add(norms, plan.cancellation, plan.underflow))


@compile_inline
def _refine_tile(
    X: Array,
    Y: Array,
    rows: tuple[int, ...],
    masks: tuple[int, ...],
    reduction: Reduction,
    target: tuple[Array, int, int],
    plan: _MatrixPlan,
) -> None:
    """Recompute the entries in `masks` from their exact rdists."""
    out, column, n_columns = target
    for i in range(4):
        lanes = masks[i] & simd.make_bitmask(n_columns)
        while lanes:
            j = column + simd.count_trailing_zeros(lanes)
            lanes &= lanes - 1
            rdist = compute_exact_rdist(X, rows[i], Y, j, reduction)
            out[rows[i], j] = (np.sqrt(rdist) if plan.root else rdist) * plan.factor
