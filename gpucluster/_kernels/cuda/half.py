"""A float16 copy of rows, and proven bounds on distances from its products on tensor cores.

A row x becomes the float32 point p = clip((x - origin) * affine.scale * factor), which rounds to
the float16 vector h. Its residual r is at least |p - h|, and its magnitude g is at least |p|, |h|
and r / RESIDUAL_RATIO. For two rows, by the Cauchy-Schwarz inequality,

    |p·p' - h·h'|  <=  r |p'| + |h| r'  <=  (r + RESIDUAL_RATIO * g) * g'.

Products of float16 values are exact in float32. A tensor core aligns 4 or more of them and the
accumulator to the largest, and truncates each of these terms and their sum by less than 2**-23 of
that largest value. So summing n products onto an initial value b errs by less than
1.5 * n * 2**-23 * (|h| |h'| + |b|). `bound_dot_error` is that factor.

Computing p rounds it by 2**-24 * |p|, which changes a squared distance by at most
2**-22 * (|p|² + |p'|²). `bound_norm_error` covers that, the rounding of |p|², and a few further
float32 operations on values of that size.

Clipping is a projection onto a box, so it never increases a distance: lower bounds hold for every
row. Upper bounds hold only for rows whose squared norm is below MIN_CLIPPED_SQUARED_NORM.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.interface import FLOAT32_ROUNDOFF, AffineTransform

# With more, the first-order error bounds would not hold.
MAX_HALF_FEATURES = 2**16
# Slightly above the ratio r / |p| of typical rows, so that g is seldom above |p|.
RESIDUAL_RATIO = tl.constexpr(7 / 16 * 2.0**-11)
MIN_CLIPPED_SQUARED_NORM = tl.constexpr(2.0**29)
_MAX_VALUE = tl.constexpr(2.0**15)
_ROUNDOFF = tl.constexpr(FLOAT32_ROUNDOFF)
# Exceeds the norm of any vector whose squares underflow.
_MIN_RESIDUAL = tl.constexpr(2.0**-50)
_TILE_VALUES = 2048


class HalfTransform(NamedTuple):
    """An `AffineTransform`, followed by a scaling that brings a typical row's norm to 8."""

    origin: Array
    scale: float
    factor: Array  # (1,) float32: a power of two


class HalfRows(NamedTuple):
    rows: Array  # (n_rows, count_padded_features(n_features)) float16, padded with zeros
    # Each (n_rows,) float32.
    squared_norms: Array
    residuals: Array
    magnitudes: Array


def count_padded_features(n_features: int) -> int:
    """Return 16, 32 or a multiple of 64, so that few variants of a kernel serve all shapes."""
    return 16 if n_features <= 16 else 32 if n_features <= 32 else -(-n_features // 64) * 64


def needs_float64(affine: AffineTransform, *arrays: Array) -> bool:
    """Return how to transform all of `arrays`. Rounding the origin for only one would move it."""
    return not affine.fits_float32 or any(array.itemsize == 8 for array in arrays)


def fit_half_transform(rows: Array, affine: AffineTransform) -> HalfTransform:
    """Take the factor from a sample of `rows`, on the device. It affects only speed."""
    device = get_device(rows)
    transform = HalfTransform(*affine, device.empty(1, device.xp.float32))
    launch(
        _fit_factor,
        1,
        rows_ptr=rows,
        n_rows=rows.shape[0],
        n_features=rows.shape[1],
        transform=transform,
    )
    return transform


def allocate_half_rows(rows: Array) -> HalfRows:
    device = get_device(rows)
    n_rows, n_features = rows.shape
    values = device.empty((n_rows, count_padded_features(n_features)), device.xp.float16)
    return HalfRows(values, *(device.empty(n_rows, device.xp.float32) for _ in range(3)))


def get_conversion_tile(n_features: int) -> dict[str, int]:
    """Return BLOCK_M and BLOCK_K for `convert_rows`."""
    block_k = min(count_padded_features(n_features), 64)
    return {"BLOCK_M": _TILE_VALUES // block_k, "BLOCK_K": block_k}


def convert_to_half(rows: Array, transform: HalfTransform, use_float64: bool) -> HalfRows:
    half = allocate_half_rows(rows)
    tile = get_conversion_tile(rows.shape[1])
    launch(
        _convert_to_half,
        triton.cdiv(rows.shape[0], tile["BLOCK_M"]),
        num_warps=4,
        num_stages=1,
        rows_ptr=rows,
        n_rows=rows.shape[0],
        n_features=rows.shape[1],
        transform=transform,
        half_ptrs=half,
        USE_FLOAT64=use_float64,
        **tile,
    )
    return half


@jit
def bound_dot_error(n_padded: tl.tensor) -> tl.tensor:
    """The margin above 3 * 2**-24 covers second-order terms."""
    return (n_padded + 8).to(tl.float32) * (3.2 * _ROUNDOFF)


@jit
def bound_norm_error(n_padded: tl.tensor) -> tl.tensor:
    """A squared norm sums n_padded / 64 terms in each of at most 64 lanes, and then the lanes."""
    return (n_padded // 64 + 96).to(tl.float32) * _ROUNDOFF


@jit
def load_transformed(
    row_ptrs: tl.tensor,  # (M,)
    features: tl.tensor,  # (K,)
    n_features: tl.tensor,
    origin_ptr: tl.tensor,
    scale: tl.tensor,
    USE_FLOAT64: tl.constexpr,
) -> tl.tensor:
    """Return the (M, K) float32 values of `(row - origin) * scale`, and 0 past `n_features`."""
    DTYPE: tl.constexpr = tl.float64 if USE_FLOAT64 else tl.float32
    mask = features < n_features
    values = tl.load(row_ptrs[:, None] + features[None, :], mask[None, :], 0).to(DTYPE)
    origin = tl.load(origin_ptr + features, mask, 0).to(DTYPE)
    return ((values - origin[None, :]) * scale.to(DTYPE)).to(tl.float32)


@jit
def load_points(
    row_ptrs: tl.tensor,
    features: tl.tensor,
    n_features: tl.tensor,
    transform: HalfTransform,
    USE_FLOAT64: tl.constexpr,
) -> tl.tensor:
    """Return the (M, K) values of the points p."""
    values = tl.load(transform.factor) * load_transformed(
        row_ptrs, features, n_features, transform.origin, transform.scale, USE_FLOAT64
    )
    return tl.minimum(tl.maximum(values, -_MAX_VALUE), _MAX_VALUE)


@jit
def convert_rows(
    rows_ptr: tl.tensor,  # (n_rows, n_features)
    indices: tl.tensor,  # (BLOCK_M,) int64, each less than n_rows
    n_features: tl.tensor,
    transform: HalfTransform,
    half_ptrs: HalfRows,
    USE_FLOAT64: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Store the float16 copies of the rows at `indices`. Return their squared norms."""
    n_features = n_features.to(tl.int32)
    n_padded = tl.cdiv(n_features, BLOCK_K) * BLOCK_K
    row_ptrs = rows_ptr + indices * n_features
    squares = tl.zeros((indices.shape[0], BLOCK_K), tl.float32)
    squared_errors = tl.zeros_like(squares)
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        values = load_points(row_ptrs, features, n_features, transform, USE_FLOAT64)
        rounded = values.to(tl.float16)
        tl.store(half_ptrs.rows + indices[:, None] * n_padded + features[None, :], rounded)
        errors = values - rounded.to(tl.float32)
        squares = tl.fma(values, values, squares)
        squared_errors = tl.fma(errors, errors, squared_errors)
    round_up = 1 + bound_norm_error(n_padded)
    squared_norms = tl.sum(squares, 1)
    residuals = tl.sqrt(tl.sum(squared_errors, 1)) * round_up + _MIN_RESIDUAL
    magnitudes = tl.maximum(tl.sqrt(squared_norms) + residuals, residuals * (1 / RESIDUAL_RATIO))
    tl.store(half_ptrs.squared_norms + indices, squared_norms)
    tl.store(half_ptrs.residuals + indices, residuals)
    tl.store(half_ptrs.magnitudes + indices, magnitudes * round_up)
    return squared_norms


@jit
def _convert_to_half(
    rows_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    transform: HalfTransform,
    half_ptrs: HalfRows,
    USE_FLOAT64: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    indices = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    indices = tl.minimum(indices, n_rows - 1)
    convert_rows(rows_ptr, indices, n_features, transform, half_ptrs, USE_FLOAT64, BLOCK_K)


@jit
def _fit_factor(
    rows_ptr: tl.tensor, n_rows: tl.tensor, n_features: tl.tensor, transform: HalfTransform
) -> None:
    """Scale the median of the nonzero norms of 64 evenly spaced rows to between 8 and 16."""
    row_ptrs = rows_ptr + tl.arange(0, 64).to(tl.int64) * n_rows // 64 * n_features
    squared_norms = tl.zeros((64,), tl.float32)
    for start in range(0, n_features, 32):
        features = start + tl.arange(0, 32)
        values = load_transformed(
            row_ptrs, features, n_features, transform.origin, transform.scale, True
        )
        squared_norms += tl.sum(values * values, 1)
    is_nonzero = squared_norms > 0
    n_larger = tl.sum((squared_norms[None, :] > squared_norms[:, None]).to(tl.int32), 1)
    is_upper_half = is_nonzero & (2 * n_larger <= tl.sum(is_nonzero.to(tl.int32)))
    # If every sampled row is the origin, assume the largest norm that the scale allows for.
    norm = tl.sqrt(tl.min(tl.where(is_upper_half, squared_norms, 2.0**80)))
    exponent = tl.maximum(norm, 2.0**-50).to(tl.int32, bitcast=True) >> 23
    tl.store(transform.factor, ((127 + 3 + 127 - exponent) << 23).to(tl.float32, bitcast=True))
