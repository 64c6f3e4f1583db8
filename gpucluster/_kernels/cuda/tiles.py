"""Bounds on a tile of squared distances, from float16 dot products on tensor cores.

x, y  = rows relative to a nearby origin, scaled to fill the range of float16
d²    = |x|² + |y|² - 2 x·y  ±  (PRODUCT_ERROR · |x||y| + NORM_ERROR · (|x|² + |y|²))

`affine` is an `AffineTransform` whose origin is a pointer and whose scale is a scalar tensor.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.interface import FLOAT32_ROUNDOFF, bound_sum_error

# Tensor cores multiply at least 16 features at a time; with far fewer, differences are faster.
DOT_MIN_FEATURES = 9


class FilterConfig(NamedTuple):
    """The compile-time constants of `estimate_squared_distances`."""

    N_FEATURES: int
    BLOCK_K: int  # features per dot product
    SPLIT: bool  # represent each value as the sum of two float16 numbers, which takes three dots
    PRODUCT_ERROR: float
    NORM_ERROR: float
    NORM_PADDING: float  # added to |x| and |y| to cover the absolute error of float16 subnormals


def make_filter_config(n_features: int, max_block_k: int, split: bool = False) -> FilterConfig:
    block_k = min(max(triton.next_power_of_2(n_features), 16), max_block_k)
    # Each block of features is summed separately. Tensor cores truncate, which doubles the error.
    sum_error = bound_sum_error(2 * block_k + n_features // block_k)
    rounding_error = 16 * FLOAT32_ROUNDOFF if split else 1.001 * 2.0**-10
    product_error = 2 * (sum_error + rounding_error)
    return FilterConfig(
        N_FEATURES=n_features,
        BLOCK_K=block_k,
        SPLIT=split,
        PRODUCT_ERROR=product_error,
        NORM_ERROR=bound_sum_error(block_k + n_features // block_k),
        NORM_PADDING=2.0**-23 * math.sqrt(n_features) / product_error,
    )


@jit
def cast_scale(scale: tl.tensor, x_ptr: tl.tensor, y_ptr: tl.tensor) -> tl.tensor:
    """Return `scale` in the wider dtype of the two arrays, in which both must be translated.

    Rounding the origin for only one of them would move it relative to the other.
    """
    if x_ptr.dtype.element_ty == tl.float32 and y_ptr.dtype.element_ty == tl.float32:
        scale = scale.to(tl.float32)
    return scale


@jit
def _load_transformed(
    row_ptrs: tl.tensor, start: tl.tensor, affine: tl.tuple, FILTER: FilterConfig
) -> tl.tensor:
    """Return the transformed features from `start` on, as float32 of shape (rows, BLOCK_K)."""
    features = start + tl.arange(0, FILTER.BLOCK_K)
    mask = features < FILTER.N_FEATURES
    values = tl.load(row_ptrs[:, None] + features[None, :], mask[None, :], 0).to(affine.scale.dtype)
    origin = tl.load(affine.origin + features, mask, 0).to(values.dtype)
    return ((values - origin[None, :]) * affine.scale).to(tl.float32)


@jit
def compute_squared_norms(row_ptrs: tl.tensor, affine: tl.tuple, FILTER: FilterConfig) -> tl.tensor:
    """Return the float32 squared norm of each transformed row."""
    squared_norms = tl.zeros(row_ptrs.shape, tl.float32)
    for start in range(0, FILTER.N_FEATURES, FILTER.BLOCK_K):
        values = _load_transformed(row_ptrs, start, affine, FILTER)
        squared_norms += tl.sum(values * values, 1)
    return squared_norms


@jit
def compute_fp16_scale(max_abs: tl.tensor) -> tl.tensor:
    """Return the power of two that scales `max_abs` to between 2**13 and 2**14."""
    exponent = tl.maximum(max_abs, 2.0**-30).to(tl.int32, bitcast=True) >> 23
    return ((127 + 13 + 127 - exponent) << 23).to(tl.float32, bitcast=True)


@jit
def estimate_squared_distances(
    x_ptrs: tl.tensor,  # (M,)
    x_squared_norms: tl.tensor,  # (M,)
    y_ptrs: tl.tensor,  # (N,)
    affine: tl.tuple,
    fp16_scale: tl.tensor,
    FILTER: FilterConfig,
) -> tl.tensor:
    """Return (M, N) estimates of `(distance * affine.scale * fp16_scale)**2`, and error bounds."""
    cross_terms = tl.zeros((x_ptrs.shape[0], y_ptrs.shape[0]), tl.float32)
    y_squared_norms = tl.zeros(y_ptrs.shape, tl.float32)
    for start in range(0, FILTER.N_FEATURES, FILTER.BLOCK_K):
        x = _load_transformed(x_ptrs, start, affine, FILTER) * fp16_scale  # (M, BLOCK_K)
        y = _load_transformed(y_ptrs, start, affine, FILTER) * fp16_scale  # (N, BLOCK_K)
        y_squared_norms += tl.sum(y * y, 1)
        x_high = x.to(tl.float16)
        y_high = y.to(tl.float16)
        if FILTER.SPLIT:
            x_low = (x - x_high.to(tl.float32)).to(tl.float16)
            y_low = (y - y_high.to(tl.float32)).to(tl.float16)
            correction = tl.dot(x_low, tl.trans(y_high), tl.dot(x_high, tl.trans(y_low)))
            products = tl.dot(x_high, tl.trans(y_high), correction)
        else:
            products = tl.dot(x_high, tl.trans(y_high))
        # Triton would merge a plain addition into the dot, which truncates.
        cross_terms = tl.fma(products, -2.0, cross_terms)
    x_squared_norms = x_squared_norms * fp16_scale * fp16_scale
    norm_terms = x_squared_norms[:, None] + y_squared_norms[None, :]
    x_factors = ((tl.sqrt(x_squared_norms) + FILTER.NORM_PADDING) * FILTER.PRODUCT_ERROR)[:, None]
    y_factors = (tl.sqrt(y_squared_norms) + FILTER.NORM_PADDING)[None, :]
    errors = tl.fma(x_factors, y_factors, norm_terms * FILTER.NORM_ERROR)
    return norm_terms + cross_terms, errors
