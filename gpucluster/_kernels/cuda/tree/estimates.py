"""Float32 estimates of the rdist from a query to a tree's rows and boxes, with their error bound.

An exact rdist is within `estimate * _RELATIVE_ERROR + point.absolute_error` of its estimate. With
u = 2**-24, at most 8 features, and m the query's maximum absolute value:

- A float32 value is one word. A difference d then has the error u * |d|.
- A float64 value is the sum of a high and a low float32 word, to within u**2 of its magnitude.
  A difference takes three roundings, so its error is at most 2.01 * u * |d| + e, where
  e = 2**-45 * m + 2**-148. A sum or maximum of absolute differences adds at most 8 * e.
- (|d| + e)**2 <= d**2 * (1 + 4 * u) + e**2 * (1 + 2**22), so squares add under 2**-64 * m**2.
- Squaring doubles the relative error, and the sum takes 8 roundings: under 17 * u in total.
- Underflow adds under 2**-120. An estimate that overflows proves an rdist above `_MAX_FLOAT32`.

Scores are non-negative, so their float64 bits compare as integers, which consumer GPUs do
many times faster. The high 32 bits are a score's *prefix*.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._kernels import interface
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reductions import INF

LEAF_SIZE = tl.constexpr(interface.LEAF_SIZE)
_RELATIVE_ERROR = tl.constexpr(32 * interface.FLOAT32_ROUNDOFF)
_MIN_ABSOLUTE_ERROR = tl.constexpr(2.0**-120)
_MAX_FLOAT32 = tl.constexpr(3e38)
_MAX_SPLIT_QUERY = tl.constexpr(2.0**60)


class Point(NamedTuple):
    """Each thread's query. `high` and `low` are tuples with a tensor for each feature."""

    high: tl.tensor
    low: tl.tensor  # zeros for a float32 query
    max_abs: tl.tensor
    absolute_error: tl.tensor


class EstimateConfig(NamedTuple):
    P: float  # 1, 2 or infinity; 0 if the reduction has no estimate
    N_WORDS: int  # per value of the tree
    HAS_LOW_WORDS: bool  # whether the tree or the queries are float64


@jit
def split_words(values: tl.tensor) -> tl.tensor:
    """Return the high and low float32 words of float64 `values`."""
    high = values.to(tl.float32)
    low = (values - high.to(tl.float64)).to(tl.float32)
    return high, tl.where(tl.abs(high) < INF, low, 0)


@jit
def load_point(row_ptrs: tl.tensor, N_FEATURES: tl.constexpr, ESTIMATE: EstimateConfig) -> Point:
    max_abs = tl.zeros(row_ptrs.shape, tl.float32)
    high = ()
    low = ()
    for j in tl.static_range(N_FEATURES):
        value = tl.load(row_ptrs + j)
        words = split_words(value) if value.dtype == tl.float64 else (value, tl.zeros_like(value))
        # Clamping prevents inf - inf. The error of such a query is infinite.
        is_clamped = (tl.abs(words[0]) > _MAX_SPLIT_QUERY) & ESTIMATE.HAS_LOW_WORDS
        high += (tl.where(is_clamped, 0, words[0]),)
        low += (tl.where(is_clamped, 0, words[1]),)
        max_abs = tl.maximum(max_abs, tl.where(is_clamped, INF, tl.abs(words[0])))
    error = tl.full(row_ptrs.shape, INF if ESTIMATE.P == 0 else _MIN_ABSOLUTE_ERROR, tl.float32)
    if ESTIMATE.HAS_LOW_WORDS:
        error += max_abs * max_abs * 2.0**-63 if ESTIMATE.P == 2 else max_abs * 2.0**-41
    return Point(high, low, max_abs, error)


@jit
def round_down(estimate: tl.tensor, point: Point) -> tl.tensor:
    """Return a lower bound, which can be negative, on the rdist that has this `estimate`."""
    return tl.fma(tl.minimum(estimate, _MAX_FLOAT32), 1 - _RELATIVE_ERROR, -point.absolute_error)


@jit
def round_up(estimate: tl.tensor, point: Point) -> tl.tensor:
    """Return an upper bound on the rdist that has this `estimate`."""
    return tl.fma(estimate, 1 + _RELATIVE_ERROR, point.absolute_error)


@jit
def convert_to_prefix(value: tl.tensor) -> tl.tensor:
    """Return the prefix of a float32 `value`, rounded down, or 0 if it is not a normal positive."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits >= 1 << 23, (bits >> 3) + ((1023 - 127) << 20), 0)


@jit
def get_prefix(bits: tl.tensor) -> tl.tensor:
    return (bits >> 32).to(tl.int32)


@jit
def convert_to_bits(score: tl.tensor) -> tl.tensor:
    return score.to(tl.int64, bitcast=True)


@jit
def load_leaf_values(ptrs: tl.tensor, counts: tl.tensor = None) -> tl.tensor:
    """Return the LEAF_SIZE values from each of `ptrs` on, with shape (LEAF_SIZE, threads).

    Values past `counts` are 0. One wider load would spread a leaf over several threads.
    """
    WIDTH: tl.constexpr = 128 // ptrs.dtype.element_ty.primitive_bitwidth
    parts = ()
    for start in tl.static_range(0, LEAF_SIZE, WIDTH):
        offsets = (start + tl.arange(0, WIDTH))[None, :]
        if counts is None:
            parts += (tl.load(ptrs[:, None] + offsets),)
        else:
            parts += (tl.load(ptrs[:, None] + offsets, offsets < counts[:, None], 0),)
    for _ in tl.static_range(2 if WIDTH == 4 else 3):
        joined = ()
        for i in tl.static_range(0, len(parts), 2):
            pair = tl.permute(tl.join(parts[i], parts[i + 1]), (0, 2, 1))
            joined += (tl.reshape(pair, (pair.shape[0], 2 * pair.shape[2])),)
        parts = joined
    return tl.trans(parts[0])


@jit
def _load_consecutive(ptrs: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return a tuple of the COUNT values from each of `ptrs` on, where COUNT is even."""
    WIDTH: tl.constexpr = 4 - COUNT % 4
    values = ()
    for start in tl.static_range(0, COUNT, WIDTH):
        vectors = tl.load(ptrs[:, None] + (start + tl.arange(0, WIDTH))[None, :])
        if WIDTH == 4:
            even, odd = tl.split(tl.reshape(vectors, (ptrs.shape[0], 2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            values += (first, second, third, fourth)
        else:
            first, second = tl.split(vectors)
            values += (first, second)
    return values


@jit
def _subtract_feature(
    words: tl.tensor, INDEX: tl.constexpr, point: Point, J: tl.constexpr, ESTIMATE: EstimateConfig
) -> tl.tensor:
    """Return value INDEX of `words` minus feature J of `point`."""
    difference = words[ESTIMATE.N_WORDS * INDEX] - point.high[J]
    if ESTIMATE.N_WORDS == 2:
        difference += words[2 * INDEX + 1] - point.low[J]
    elif ESTIMATE.HAS_LOW_WORDS:
        difference -= point.low[J]
    return difference


@jit
def _reduce_differences(differences: tl.tensor, P: tl.constexpr) -> tl.tensor:
    estimate = differences[0] * differences[0] if P == 2 else tl.abs(differences[0])
    for j in tl.static_range(1, len(differences)):
        if P == 2:
            estimate = tl.fma(differences[j], differences[j], estimate)
        elif P == 1:
            estimate += tl.abs(differences[j])
        else:
            estimate = tl.maximum(estimate, tl.abs(differences[j]))
    return estimate


@jit
def estimate_leaf(
    words_ptr: tl.tensor, leaf: tl.tensor, point: Point, ESTIMATE: EstimateConfig
) -> tl.tensor:
    """Return the estimates for the rows of `leaf` and its padding, as (LEAF_SIZE, threads)."""
    N_VECTORS: tl.constexpr = len(point.high) * ESTIMATE.N_WORDS
    leaf_ptrs = words_ptr + leaf.to(tl.int64) * (N_VECTORS * LEAF_SIZE)
    words = ()
    for i in tl.static_range(N_VECTORS):
        words += (load_leaf_values(leaf_ptrs + i * LEAF_SIZE),)
    differences = ()
    for j in tl.static_range(len(point.high)):
        differences += (_subtract_feature(words, j, point, j, ESTIMATE),)
    return _reduce_differences(differences, ESTIMATE.P)


@jit
def estimate_boxes(
    words_ptr: tl.tensor,
    group: tl.tensor,
    N_BOXES: tl.constexpr,
    point: Point,
    ESTIMATE: EstimateConfig,
) -> tl.tensor:
    """Estimate the rdist to the N_BOXES boxes from node `group * N_BOXES` on.

    Returns two tuples: for each box's nearest point, and for its farthest corner.
    """
    N_FEATURES: tl.constexpr = len(point.high)
    COUNT: tl.constexpr = N_BOXES * 2 * N_FEATURES * ESTIMATE.N_WORDS
    words = _load_consecutive(words_ptr + group.to(tl.int64) * COUNT, COUNT)
    nearest = ()
    farthest = ()
    for i in tl.static_range(N_BOXES):
        gaps = ()
        spans = ()
        for j in tl.static_range(N_FEATURES):
            below = _subtract_feature(words, 2 * i * N_FEATURES + j, point, j, ESTIMATE)
            above = _subtract_feature(words, (2 * i + 1) * N_FEATURES + j, point, j, ESTIMATE)
            gaps += (tl.maximum(below, tl.minimum(above, 0)),)
            spans += (tl.maximum(-below, above),)
        nearest += (_reduce_differences(gaps, ESTIMATE.P),)
        farthest += (_reduce_differences(spans, ESTIMATE.P),)
    return nearest, farthest
