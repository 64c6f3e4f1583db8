"""The distance matrix from the differences of features, for any reduction.

Threads lie along a row of the tile. Each loads a feature of its own columns and of all rows, so
that a load serves several entries.
"""

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import fits_in_budget
from gpucluster._arrays.ops import as_contiguous
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.matrix.scaling import Scaling, convert_rdists, locate_tile
from gpucluster._kernels.cuda.reductions import add_term, compute_term, reduce_any
from gpucluster._kernels.interface import EXACT_LANES

# If all nonzero scaled values are in this range, so are sums of squares in that of float32.
_MIN_SCALED_VALUE = tl.constexpr(2.0**-36)
_MAX_SCALED_VALUE = tl.constexpr(2.0**55)
# A float32 sum of at most this many terms is within `MATRIX_TOLERANCE`.
_MAX_LANE_FEATURES = 2**10
# Terms that take about as long as a launch that transposes Y.
_TRANSPOSE_MIN_TERMS = 2**26
_EXACT_LANES = tl.constexpr(EXACT_LANES)


@jit
def _is_extreme(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    magnitudes = tl.abs(values * scale)
    return ((values != 0) & (magnitudes < _MIN_SCALED_VALUE)) | (magnitudes > _MAX_SCALED_VALUE)


@jit
def _reduce_features(
    x_ptrs: tl.tensor,  # (M, 1)
    y_ptrs: tl.tensor,  # (1, N)
    y_stride: tl.tensor,
    n_features: tl.tensor,
    n_lanes: tl.tensor,
    scale: tl.tensor,  # None to compute in float64
    P: tl.constexpr,
) -> tl.tuple:
    """Return the rdists, and whether a square may have left the range of float32.

    In float64, and with `EXACT_LANES` lanes, they are the exact rdists.
    """
    DTYPE: tl.constexpr = tl.float64 if scale is None else tl.float32
    rdists = tl.zeros((x_ptrs.shape[0], y_ptrs.shape[1]), DTYPE)
    is_extreme_x = tl.zeros(x_ptrs.shape, tl.int1)
    is_extreme_y = tl.zeros(y_ptrs.shape, tl.int1)
    for lane in range(tl.minimum(n_lanes, n_features)):
        partial = tl.zeros_like(rdists)
        for feature in range(lane, n_features, n_lanes):
            x = tl.load(x_ptrs + feature).to(DTYPE)
            y = tl.load(y_ptrs + feature * y_stride).to(DTYPE)
            if scale is not None and P == 2:
                is_extreme_x |= _is_extreme(x, scale)
                is_extreme_y |= _is_extreme(y, scale)
                differences = x * scale - y * scale
                partial = tl.fma(differences, differences, partial)
            else:
                partial = add_term(partial, compute_term(x - y, P), P)
        rdists = add_term(rdists, partial, P)
    return rdists, reduce_any(is_extreme_x) | reduce_any(is_extreme_y)


@jit
def _fill_by_differences(
    x_ptr: tl.tensor,  # (n_rows, n_features)
    y_ptr: tl.tensor,  # (n_columns, n_features), or its transpose
    out_ptr: tl.tensor,  # (n_rows, n_columns)
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    n_features: tl.tensor,
    n_lanes: tl.tensor,
    scaling: Scaling,  # None for the exact rdist
    factor: tl.tensor,
    APPLY_SQRT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    P: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_row, first_column = locate_tile(n_rows, n_columns, BLOCK_M, BLOCK_N)
    n_features = n_features.to(tl.int32)
    columns = (first_column + tl.arange(0, BLOCK_N))[None, :]
    y_ptrs = y_ptr + tl.minimum(columns, n_columns - 1) * (1 if IS_TRANSPOSED else n_features)
    y_stride = n_columns if IS_TRANSPOSED else 1
    needs_float64 = True
    if scaling is not None:
        rows = (first_row + tl.arange(0, BLOCK_M))[:, None]
        x_ptrs = x_ptr + tl.minimum(rows, n_rows - 1) * n_features
        rdists, needs_float64 = _reduce_features(
            x_ptrs,
            y_ptrs,
            y_stride,
            n_features,
            n_lanes.to(tl.int32),
            tl.cast(scaling.scale, tl.float32),
            P,
        )
        mask = (rows < tl.where(needs_float64, 0, n_rows)) & (columns < n_columns)
        values = convert_rdists(rdists, scaling.out_scale, APPLY_SQRT)
        tl.store(out_ptr + rows * n_columns + columns, values, mask)
    if scaling is None or P == 2:
        # Half of the rows at a time, so that the float64 accumulators fit in registers.
        for half in range(2 * tl.cast(needs_float64, tl.int32)):
            half_rows = (first_row + half * (BLOCK_M // 2) + tl.arange(0, BLOCK_M // 2))[:, None]
            half_ptrs = x_ptr + tl.minimum(half_rows, n_rows - 1) * n_features
            exact = _reduce_features(half_ptrs, y_ptrs, y_stride, n_features, _EXACT_LANES, None, P)
            tl.store(
                out_ptr + half_rows * n_columns + columns,
                convert_rdists(exact[0], factor, APPLY_SQRT),
                (half_rows < n_rows) & (columns < n_columns),
            )


def fill_by_differences(
    X: Array,
    Y: Array,
    reduction: Reduction,
    scaling: Scaling | None,
    root: bool,
    factor: float,
    out: Array,
) -> None:
    n_rows, n_columns = out.shape
    n_features = X.shape[1]
    block_m, block_n = (8, 512) if n_columns > 256 else (64, 32)
    is_transposed = (
        n_features > 4
        and out.size * n_features >= _TRANSPOSE_MIN_TERMS
        and n_rows > block_m
        and fits_in_budget(Y.nbytes, get_device(Y))
    )
    launch(
        _fill_by_differences,
        triton.cdiv(n_rows, block_m) * triton.cdiv(n_columns, block_n),
        x_ptr=X,
        y_ptr=as_contiguous(Y.T) if is_transposed else Y,
        out_ptr=out,
        n_rows=n_rows,
        n_columns=n_columns,
        n_features=n_features,
        n_lanes=triton.cdiv(n_features, _MAX_LANE_FEATURES),
        scaling=scaling,
        factor=float(factor),
        APPLY_SQRT=root,
        IS_TRANSPOSED=is_transposed,
        P=reduction.p,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
