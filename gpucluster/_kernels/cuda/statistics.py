"""Reductions of a whole array, each in one launch and one synchronization."""

from collections import Counter

import numpy as np
import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.ops import is_contiguous
from gpucluster._arrays.ranges import Range
from gpucluster._arrays.sums import DIGIT_BITS, MIN_EXPONENT, N_DIGITS
from gpucluster._kernels.cuda.launcher import jit, launch

_BLOCK_SIZE = tl.constexpr(2048)
_MAX_PROGRAMS = 2048
_DIGIT_BITS = tl.constexpr(DIGIT_BITS)
_N_DIGITS = tl.constexpr(N_DIGITS)
_MIN_EXPONENT = tl.constexpr(MIN_EXPONENT)
# The exponent of the first entry of a table of digit sums, and a size that holds every float64.
_FIRST_EXPONENT = tl.constexpr(MIN_EXPONENT - N_DIGITS)
_N_EXPONENTS = 1024 // DIGIT_BITS + 1 - _FIRST_EXPONENT.value


def measure_range(values: Array, needs_min_abs: bool) -> Range | None:
    if values.dtype not in (np.float32, np.float64) or not is_contiguous(values) or not values.size:
        return None
    device = get_device(values)
    n_programs = min(triton.cdiv(values.size, 4 * _BLOCK_SIZE.value), _MAX_PROGRAMS)
    extremes = device.empty((n_programs, 2), values.dtype)
    launch(_measure_range, n_programs, values_ptr=values, n_values=values.size, out_ptr=extremes)
    maxima, minima = to_host(extremes).T
    return Range(float(maxima.max()), float(minima.min()))


def compute_partial_sum(values: Array) -> Counter[int]:
    sums = get_device(values).put(np.zeros(_N_EXPONENTS, np.int64))
    n_values = values.shape[0]
    n_programs = triton.cdiv(n_values, _BLOCK_SIZE.value)
    launch(_sum_digits, n_programs, values_ptr=values, n_values=n_values, sums_ptr=sums)
    totals = to_host(sums).tolist()
    return Counter(
        {exponent: total for exponent, total in enumerate(totals, _FIRST_EXPONENT.value) if total}
    )


@jit
def _measure_range(values_ptr: tl.tensor, n_values: tl.tensor, out_ptr: tl.tensor) -> None:
    """Store the largest magnitude and the smallest nonzero one.

    Magnitudes order as their bits do, with NaN above infinity. Subtracting 1 moves 0 to the top.
    """
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    BITS: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int64
    MASK: tl.constexpr = 2**31 - 1 if tl.float32 == DTYPE else 2**63 - 1
    maxima = tl.zeros((_BLOCK_SIZE,), BITS)
    minima = tl.full((_BLOCK_SIZE,), float("inf"), DTYPE).to(BITS, bitcast=True) - 1
    n_blocks = tl.cdiv(n_values, _BLOCK_SIZE)
    for block in range(tl.program_id(0), n_blocks, tl.num_programs(0)):
        block_ptrs = values_ptr + tl.cast(block, tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
        if block < n_blocks - 1:  # without a mask, loads are wide
            values = tl.load(block_ptrs)
        else:
            values = tl.load(
                block_ptrs, tl.arange(0, _BLOCK_SIZE) < n_values - block * _BLOCK_SIZE, 0
            )
        bits = values.to(BITS, bitcast=True) & MASK
        maxima = tl.maximum(maxima, bits)
        minima = tl.minimum(minima, (bits - 1) & MASK)
    tl.store(out_ptr + 2 * tl.program_id(0), tl.max(maxima).to(DTYPE, bitcast=True))
    tl.store(out_ptr + 2 * tl.program_id(0) + 1, (tl.min(minima) + 1).to(DTYPE, bitcast=True))


@jit
def _sum_digits(values_ptr: tl.tensor, n_values: tl.tensor, sums_ptr: tl.tensor) -> None:
    """Add a block's digits to the table, as the portable step does, in integer arithmetic."""
    indices = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    bits = tl.load(values_ptr + indices, indices < n_values, 0).to(tl.int64, bitcast=True)
    biased_exponents = ((bits >> 52) & 2047).to(tl.int32)
    significands = (bits & (2**52 - 1)) | tl.where(biased_exponents > 0, 2**52, 0)
    # The offset of 35 digits keeps the dividend positive, so that the division rounds down.
    exponent = (tl.max(biased_exponents) - 1023 + 35 * _DIGIT_BITS) // _DIGIT_BITS - 35
    exponent = tl.maximum(exponent, _MIN_EXPONENT)
    for digit in tl.static_range(_N_DIGITS):
        # A value is its significand times 2**(biased exponent - 1075).
        shifts = (exponent - digit) * _DIGIT_BITS + 1075 - tl.maximum(biased_exponents, 1)
        right = significands >> tl.minimum(tl.maximum(shifts, 0), 63).to(tl.int64)
        digits = (right << tl.minimum(tl.maximum(-shifts, 0), 63).to(tl.int64)) & (
            2**_DIGIT_BITS - 1
        )
        tl.atomic_add(
            sums_ptr + (exponent - digit - _FIRST_EXPONENT), tl.sum(digits), sem="relaxed"
        )
