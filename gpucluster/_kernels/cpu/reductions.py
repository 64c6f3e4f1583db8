"""Reductions on SIMD vectors, and the exact rdist of a pair of rows.

Every `Reduction` is implemented except `SumOfTerms`, which runs on the portable backend.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from gpucluster._arrays import Array
from gpucluster._arrays.threads import map_parallel, split_range
from gpucluster._distance.reductions import (
    MaxAbsolute,
    MismatchCount,
    Reduction,
    ScaledNorm,
    SumOfAbsolutes,
    SumOfPowers,
    SumOfSquares,
)
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.jit import OPTIONS, as_index, compile_inline, compile_kernel, make_readonly


class FusedSumOfSquares(NamedTuple):
    """The sum of squares with fused multiply-adds. For filters only: it rounds differently."""

    p: float = 2.0


class DotProduct(NamedTuple):
    """The dot product, for filters that use the expanded form `|x|² - 2 x·y + |y|²`."""

    p: float = 2.0


@compile_inline
def _compute_power(base: Any, p: float) -> Any:
    if p > 16 or 2 * p != int(2 * p):
        return simd.power(base, p)
    # Integer and half-integer exponents avoid a scalar call to `pow` for each lane.
    result = simd.full_like(base, 1) if p == int(p) else simd.sqrt(base)
    for _ in range(int(p)):
        result = result * base
    return result


@compile_inline
def _merge_norms(left: Any, right: Any, p: float) -> Any:
    larger = simd.maximum(left, right)
    smaller = simd.minimum(left, right)
    ratio = simd.where(smaller < larger, smaller / larger, 1)
    return larger * simd.power(simd.power(ratio, p) + 1, 1 / p)


@compile_inline
def _reduce_norms(norms: Any, p: float) -> Any:
    max_norm = simd.reduce_max(norms)
    total = simd.reduce_add(simd.power(norms / max_norm, p))
    return max_norm * total ** (1 / p) if max_norm > 0 else 0.0


_ACCUMULATE_IMPLEMENTATIONS = {
    SumOfSquares: lambda total, x, y, reduction: total + (x - y) * (x - y),
    FusedSumOfSquares: lambda total, x, y, reduction: simd.multiply_add(x - y, x - y, total),
    DotProduct: lambda total, x, y, reduction: simd.multiply_add(x, y, total),
    SumOfAbsolutes: lambda total, x, y, reduction: total + simd.absolute(x - y),
    SumOfPowers: lambda total, x, y, reduction: (
        total + _compute_power(simd.absolute(x - y), reduction.p)
    ),
    ScaledNorm: lambda total, x, y, reduction: _merge_norms(
        total, simd.absolute(x - y), -reduction.p
    ),
    MaxAbsolute: lambda total, x, y, reduction: simd.maximum(total, simd.absolute(x - y)),
    MismatchCount: lambda total, x, y, reduction: simd.where(x == y, total, total + 1),
}


def accumulate_feature(total: Any, x: Any, y: Any, reduction: Any) -> Any:
    """Return the vector `total`, updated with one feature of `x` and `y`. Compiled code only."""
    raise NotImplementedError


overload(accumulate_feature, jit_options=OPTIONS | {"forceinline": True})(
    lambda total, x, y, reduction: _ACCUMULATE_IMPLEMENTATIONS[reduction.instance_class]
)


_REDUCE_IMPLEMENTATIONS = {
    ScaledNorm: lambda total, reduction: _reduce_norms(total, -reduction.p),
    MaxAbsolute: lambda total, reduction: simd.reduce_max(total),
}


def _reduce_lanes(total: Any, reduction: Any) -> Any:
    """Reduce the lanes of `total` to a scalar, by default their sum. Compiled code only."""
    raise NotImplementedError


overload(_reduce_lanes, jit_options=OPTIONS | {"forceinline": True})(
    lambda total, reduction: _REDUCE_IMPLEMENTATIONS.get(
        reduction.instance_class, lambda total, reduction: simd.reduce_add(total)
    )
)


@compile_inline
def compute_exact_rdist(X: Array, i: int, Y: Array, j: int, reduction: Reduction) -> Any:
    """Return the rdist of `X[i]` and `Y[j]`, in the order of operations that `interface` fixes."""
    n_features = X.shape[1]
    x_start = i * n_features
    y_start = j * n_features
    tail = n_features & ~7  # the first feature after the last full vector
    total = simd.broadcast_f64x8(0)
    for feature in range(0, tail, 8):
        x = simd.convert(simd.load(X, x_start + feature, total), np.float64)
        y = simd.convert(simd.load(Y, y_start + feature, total), np.float64)
        total = accumulate_feature(total, x, y, reduction)
    if tail < n_features:
        x = simd.convert(simd.load_masked(X, x_start + tail, total, n_features - tail), np.float64)
        y = simd.convert(simd.load_masked(Y, y_start + tail, total, n_features - tail), np.float64)
        total = accumulate_feature(total, x, y, reduction)
    return _reduce_lanes(total, reduction)


@compile_kernel
def _fill_paired_rdist(
    X: Array, x_rows: Array, start: int, Y: Array, y_rows: Array, reduction: Reduction, out: Array
) -> None:
    """If `x_rows` is empty, use consecutive rows of `X`, beginning at `start`."""
    for pair in range(len(out)):
        i = simd.load_scalar(x_rows, pair) if len(x_rows) else start + pair
        j = as_index(simd.load_scalar(y_rows, pair))
        simd.store_scalar(out, pair, compute_exact_rdist(X, i, Y, j, reduction))


def compute_paired_rdist(
    X: Array, x_rows: Array | None, Y: Array, y_rows: Array, reduction: Reduction
) -> Array:
    rdists = np.empty(len(y_rows))
    X, Y = map(make_readonly, (X, Y))
    x_indices = np.empty(0, np.int64) if x_rows is None else x_rows

    def fill_chunk(start: int, stop: int) -> None:
        _fill_paired_rdist(
            X=X,
            x_rows=make_readonly(np.ascontiguousarray(x_indices[start:stop], np.int64)),
            start=start,
            Y=Y,
            y_rows=make_readonly(np.ascontiguousarray(y_rows[start:stop], np.int64)),
            reduction=reduction,
            out=rdists[start:stop],
        )

    map_parallel(fill_chunk, split_range(len(rdists), 2**21 // (X.shape[1] + 24) + 1))
    return rdists
