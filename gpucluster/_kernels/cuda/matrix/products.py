"""Euclidean distances as |x|² + |y|² - 2 x·y. Entries that suffer cancellation are recomputed.

For a float32 matrix, each transformed row is scaled to a norm of about 2**13 and split into two
float16 parts, which take three products on tensor cores. With u the unit roundoff, B = BLOCK_K,
n blocks of features and t = |x|² + |y|² >= 2 |x| |y|, a squared distance errs by at most u t times

    4          subtracting the origin
    13         rounding both low parts, and omitting their product
    3.2 B      a block's products, which a tensor core truncates (see `half`)
    n          adding the blocks
    B + n      the squared norms
    8          the remaining operations

A float64 matrix takes one float64 product, which has fewer errors.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import fits_in_budget
from gpucluster._kernels.cuda.half import load_transformed, needs_float64
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.lists import find_lowest_bit
from gpucluster._kernels.cuda.matrix.scaling import Scaling, convert_rdists, locate_tile
from gpucluster._kernels.cuda.reductions import INF, reduce_any
from gpucluster._kernels.cuda.tile_sizes import get_tile_size
from gpucluster._kernels.cuda.tiles import compute_fp16_scale
from gpucluster._kernels.interface import (
    FLOAT32_ROUNDOFF,
    FLOAT64_ROUNDOFF,
    MATRIX_TOLERANCE,
    AffineTransform,
    bound_sum_error,
)

# Converting the operands in each tile, for this many terms, takes about as long as two launches.
_CONVERSION_MIN_TERMS = 2**30
_CONVERSION_ROWS = 64
# Above this squared distance, underflows in float32 and in the float16 parts are negligible.
_MIN_RDIST = tl.constexpr(2.0**-70)
_PAIR_FEATURES = tl.constexpr(16)


class Operand(NamedTuple):
    rows: Array  # (n_rows, n_features)
    n_rows: int
    # If converted beforehand: (n_rows, 2, n_padded_features) float16, and (n_rows,) float32.
    parts: Array | None = None
    squared_norms: Array | None = None


@jit
def _load_block(
    row_ptrs: tl.tensor,
    features: tl.tensor,
    n_features: tl.tensor,
    affine: AffineTransform,
    USE_FLOAT64: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return transformed features as DTYPE. USE_FLOAT64 applies to the transform."""
    if tl.float32 == DTYPE:
        values = load_transformed(
            row_ptrs, features, n_features, affine.origin, affine.scale, USE_FLOAT64
        )
    else:
        mask = features < n_features
        values = tl.load(row_ptrs[:, None] + features[None, :], mask[None, :], 0).to(DTYPE)
        values = (values - tl.load(affine.origin + features, mask, 0)[None, :]) * affine.scale
    return values


@jit
def _get_squared_norms(
    operand: Operand,
    indices: tl.tensor,
    n_features: tl.tensor,
    affine: AffineTransform,
    USE_FLOAT64: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    if operand.parts is not None:
        squared_norms = tl.load(operand.squared_norms + indices)
    else:
        row_ptrs = operand.rows + indices * n_features
        squares = tl.zeros((indices.shape[0], BLOCK_K), DTYPE)
        for start in range(0, n_features, BLOCK_K):
            features = start + tl.arange(0, BLOCK_K)
            values = _load_block(row_ptrs, features, n_features, affine, USE_FLOAT64, DTYPE)
            squares = tl.fma(values, values, squares)
        squared_norms = tl.sum(squares, 1)
    return squared_norms


@jit
def _point_to_parts(
    parts_ptr: tl.tensor, indices: tl.tensor, features: tl.tensor, n_features: tl.tensor
) -> tl.tuple:
    n_padded = tl.cdiv(n_features, features.shape[0]) * features.shape[0]
    high_ptrs = parts_ptr + indices[:, None] * (2 * n_padded) + features[None, :]
    return high_ptrs, high_ptrs + n_padded


@jit
def _get_parts(
    operand: Operand,
    indices: tl.tensor,
    row_scales: tl.tensor,
    features: tl.tensor,
    n_features: tl.tensor,
    affine: AffineTransform,
    USE_FLOAT64: tl.constexpr,
) -> tl.tuple:
    """Return the high and the low float16 parts of a block of features."""
    if operand.parts is not None:
        high_ptrs, low_ptrs = _point_to_parts(operand.parts, indices, features, n_features)
        high = tl.load(high_ptrs)
        low = tl.load(low_ptrs)
    else:
        row_ptrs = operand.rows + indices * n_features
        values = _load_block(row_ptrs, features, n_features, affine, USE_FLOAT64, tl.float32)
        values *= row_scales[:, None]
        high = values.to(tl.float16)
        low = (values - high.to(tl.float32)).to(tl.float16)
    return high, low


@jit
def _convert_operand(
    operand: Operand,  # not converted
    parts_ptr: tl.tensor,
    squared_norms_ptr: tl.tensor,
    n_features: tl.tensor,
    affine: AffineTransform,
    USE_FLOAT64: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    n_features = n_features.to(tl.int32)
    indices = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    indices = tl.minimum(indices, operand.n_rows - 1)
    squared_norms = _get_squared_norms(
        operand, indices, n_features, affine, USE_FLOAT64, tl.float32, BLOCK_K
    )
    tl.store(squared_norms_ptr + indices, squared_norms)
    row_scales = compute_fp16_scale(tl.sqrt(squared_norms))
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        parts = _get_parts(operand, indices, row_scales, features, n_features, affine, USE_FLOAT64)
        ptrs = _point_to_parts(parts_ptr, indices, features, n_features)
        tl.store(ptrs[0], parts[0])
        tl.store(ptrs[1], parts[1])


@jit
def _invert_power_of_two(values: tl.tensor) -> tl.tensor:
    """A float32 division would be approximate."""
    return ((254 << 23) - values.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@jit
def _fill_by_products(
    x: Operand,
    y: Operand,
    out_ptr: tl.tensor,  # (x.n_rows, y.n_rows)
    n_features: tl.tensor,
    affine: AffineTransform,
    out_scale: tl.tensor,
    min_ratio: tl.tensor,  # of an accurate squared distance to the sum of the squared norms
    APPLY_SQRT: tl.constexpr,
    USE_FLOAT64: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    n_features = n_features.to(tl.int32)
    first_row, first_column = locate_tile(x.n_rows, y.n_rows, BLOCK_M, BLOCK_N)
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    i = tl.minimum(rows, x.n_rows - 1)
    j = tl.minimum(columns, y.n_rows - 1)
    x_norms = _get_squared_norms(x, i, n_features, affine, USE_FLOAT64, DTYPE, BLOCK_K)
    y_norms = _get_squared_norms(y, j, n_features, affine, USE_FLOAT64, DTYPE, BLOCK_K)
    if tl.float32 == DTYPE:
        x_scales = compute_fp16_scale(tl.sqrt(x_norms))
        y_scales = compute_fp16_scale(tl.sqrt(y_norms))
    cross_terms = tl.zeros((BLOCK_M, BLOCK_N), DTYPE)
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        if tl.float32 == DTYPE:
            x_high, x_low = _get_parts(x, i, x_scales, features, n_features, affine, USE_FLOAT64)
            y_high, y_low = _get_parts(y, j, y_scales, features, n_features, affine, USE_FLOAT64)
            correction = tl.dot(x_low, tl.trans(y_high), tl.dot(x_high, tl.trans(y_low)))
            products = tl.dot(x_high, tl.trans(y_high), correction)
        else:
            left = _load_block(x.rows + i * n_features, features, n_features, affine, True, DTYPE)
            right = _load_block(y.rows + j * n_features, features, n_features, affine, True, DTYPE)
            products = tl.dot(left, tl.trans(right), input_precision="ieee", out_dtype=DTYPE)
        # Triton would merge a plain addition into the dot, which truncates.
        cross_terms = tl.fma(products, tl.full((), -2, DTYPE), cross_terms)
    norm_terms = x_norms[:, None] + y_norms[None, :]
    if tl.float32 == DTYPE:
        cross_terms *= _invert_power_of_two(x_scales)[:, None]
        rdists = tl.fma(cross_terms, _invert_power_of_two(y_scales)[None, :], norm_terms)
    else:
        rdists = cross_terms + norm_terms
    row_ptrs = out_ptr + rows * y.n_rows + first_column
    is_column = (columns < y.n_rows)[None, :]
    tl.store(
        row_ptrs[:, None] + tl.arange(0, BLOCK_N)[None, :],
        convert_rdists(rdists, out_scale, APPLY_SQRT),
        (rows < x.n_rows)[:, None] & is_column,
    )
    # An overflow gives NaN, which also compares false.
    is_accurate = tl.fma(norm_terms, -min_ratio.to(DTYPE), rdists) > _MIN_RDIST
    if tl.min(is_accurate.to(tl.int32)) == 0:
        bits = tl.where(is_column, 1, 0).to(tl.int64) << tl.arange(0, BLOCK_N)[None, :]
        masks = tl.sum(tl.where(is_accurate, 0, bits), 1)
        tl.debug_barrier()  # other threads stored the entries that this one overwrites
        _recompute_entries(
            tl.where(rows < x.n_rows, masks, 0),
            x.rows + i * n_features,
            y.rows + first_column * n_features,
            row_ptrs,
            n_features,
            Scaling(affine.scale, out_scale),
            APPLY_SQRT,
            tl.float64 if USE_FLOAT64 else DTYPE,
        )


@jit
def _recompute_entries(
    masks: tl.tensor,  # (M,) int64: a bit for each column to recompute
    x_ptrs: tl.tensor,  # (M,)
    y_ptr: tl.tensor,
    row_ptrs: tl.tensor,  # (M,)
    n_features: tl.tensor,
    scaling: Scaling,
    APPLY_SQRT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Recompute one entry of each row at a time, from differences."""
    while reduce_any(masks != 0):
        is_pending = masks != 0
        columns = find_lowest_bit(masks)
        masks &= masks - 1
        y_ptrs = y_ptr + columns * n_features
        rdists, are_equal = _sum_squares(x_ptrs, y_ptrs, is_pending, n_features, scaling, DTYPE)
        values = convert_rdists(rdists, scaling.out_scale, APPLY_SQRT)
        if tl.float32 == DTYPE:
            is_extreme = ((rdists < _MIN_RDIST) & ~are_equal) | (rdists == INF)
            if reduce_any(is_extreme):
                exact = _sum_squares(x_ptrs, y_ptrs, is_extreme, n_features, scaling, tl.float64)[0]
                exact = convert_rdists(exact, scaling.out_scale, APPLY_SQRT)
                values = tl.where(is_extreme, exact.to(DTYPE), values)
        tl.store(row_ptrs + columns, values, is_pending)


@jit
def _sum_squares(
    x_ptrs: tl.tensor,
    y_ptrs: tl.tensor,
    is_pending: tl.tensor,
    n_features: tl.tensor,
    scaling: Scaling,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Return the pairs' scaled squared distances, and whether their rows are equal."""
    squares = tl.zeros((x_ptrs.shape[0], _PAIR_FEATURES), DTYPE)
    are_different = tl.zeros(squares.shape, tl.int1)
    for start in range(0, n_features, _PAIR_FEATURES):
        features = (start + tl.arange(0, _PAIR_FEATURES))[None, :]
        mask = is_pending[:, None] & (features < n_features)
        x = tl.load(x_ptrs[:, None] + features, mask, 0).to(DTYPE)
        y = tl.load(y_ptrs[:, None] + features, mask, 0).to(DTYPE)
        are_different |= x != y
        differences = x - y
        if tl.float32 == DTYPE:
            differences *= tl.cast(scaling.scale, DTYPE)
        squares = tl.fma(differences, differences, squares)
    rdists = tl.sum(squares, 1)
    if tl.float64 == DTYPE:
        rdists *= scaling.scale * scaling.scale
    return rdists, tl.max(are_different.to(tl.int32), 1) == 0


def fill_by_products(
    X: Array, Y: Array, affine: AffineTransform, scaling: Scaling, root: bool, out: Array
) -> None:
    n_features = X.shape[1]
    is_converted = (
        out.itemsize == 4
        and out.size * n_features >= _CONVERSION_MIN_TERMS
        and min(out.shape) > get_tile_size("matrix").block_m
        and fits_in_budget(4 * sum(out.shape) * (n_features + 64), get_device(X))
    )
    tile_name = "matrix, converted" if is_converted else "matrix"
    tile = get_tile_size(tile_name if out.itemsize == 4 else "matrix, float64")
    block_k = 16 if n_features <= 16 else tile.block_k
    error = bound_sum_error(
        math.ceil(17 + 4.2 * block_k) + 2 * triton.cdiv(n_features, block_k),
        FLOAT32_ROUNDOFF if out.itemsize == 4 else FLOAT64_ROUNDOFF,
    )
    use_float64 = needs_float64(affine, X, Y)
    x = Operand(X, X.shape[0])
    y = Operand(Y, Y.shape[0])
    with launch_together():
        if is_converted:
            x = _split_operand(x, affine, use_float64, block_k)
            y = x if Y is X else _split_operand(y, affine, use_float64, block_k)
        launch(
            _fill_by_products,
            triton.cdiv(x.n_rows, tile.block_m) * triton.cdiv(y.n_rows, tile.block_n),
            tile.num_warps,
            tile.num_stages,
            x=x,
            y=y,
            out_ptr=out,
            n_features=n_features,
            affine=affine,
            out_scale=scaling.out_scale,
            # A square root halves the relative error. The margin covers the conversion's rounding.
            min_ratio=1.02 * error / (MATRIX_TOLERANCE[out.itemsize] * (2 if root else 1)),
            APPLY_SQRT=root,
            USE_FLOAT64=use_float64,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=block_k,
        )


def _split_operand(
    operand: Operand, affine: AffineTransform, use_float64: bool, block_k: int
) -> Operand:
    device = get_device(operand.rows)
    n_rows, n_features = operand.rows.shape
    parts = device.empty((n_rows, 2, triton.cdiv(n_features, block_k) * block_k), device.xp.float16)
    squared_norms = device.empty(n_rows, device.xp.float32)
    launch(
        _convert_operand,
        triton.cdiv(n_rows, _CONVERSION_ROWS),
        operand=operand,
        parts_ptr=parts,
        squared_norms_ptr=squared_norms,
        n_features=n_features,
        affine=affine,
        USE_FLOAT64=use_float64,
        BLOCK_M=_CONVERSION_ROWS,
        BLOCK_K=block_k,
    )
    return operand._replace(parts=parts, squared_norms=squared_norms)
