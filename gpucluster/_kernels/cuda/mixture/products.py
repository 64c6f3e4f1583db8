"""Matrix products in float64 or, if USE_DIGITS, in fixed point on int8 tensor cores.

An operand of magnitude at most MAX_INTEGER < 2**47 is rounded to signed bytes, its *digits*, which
fill the low bytes of an int64 *word*. A right operand has six digits, and a left one a seventh for
its fraction. Of the 42 products of digits, the 27 largest are summed exactly in int32, by level
(Ozaki's scheme). A result is in units of PRODUCT_UNIT = 2**48, in which a term's errors are

    the omitted products      (5 * 2**24 + 4 * 2**16 + ...) * 2**14   < 0.005
    rounding the left         2**-6 * 2**47                           < 0.008
    rounding the right        0.5 * |left|                            < 0.25 * |left| / MAX_INTEGER
    14 float64 roundings      14 * 2**-53 * 2**47 * |left|            < 0.11 * |left| / MAX_INTEGER

Truncating the sum to whole units adds less than 1.
"""

import numpy as np
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.launcher import jit

# Scratch arrays have the shape (n_tiles, n_rows, TILE_SAMPLES).
TILE_SAMPLES = tl.constexpr(256)
# The maximum magnitude of a monomial's factor. Six signed bytes hold up to 0.996 * 2**47.
MAX_FACTOR = 11_800_000.0
MAX_INTEGER = MAX_FACTOR**2
_MAX_INTEGER = tl.constexpr(MAX_INTEGER)
PRODUCT_UNIT = 2.0**48
# A term adds at most 6 * 2**14 to an int32.
MAX_TERMS = 2**14
_RIGHT_BIAS = tl.constexpr(0x808080808080)
_LEFT_BIAS = tl.constexpr(0x80808080808080)
_ROUNDING_BIAS = tl.constexpr(2.0**52 + 0x808080808080)


def bound_product_error(n_terms: int, left_sums: Array) -> Array:
    """`left_sums` are the sums of the left operands' magnitudes, divided by MAX_INTEGER."""
    return 0.013 * n_terms + 0.36 * left_sums + 1


def encode_coefficients(values: Array) -> Array:
    """Return the words of left operands on the host."""
    return (np.rint(values * 256).astype(np.int64) + _LEFT_BIAS.value) ^ _LEFT_BIAS.value


@jit
def encode_responsibilities(
    ratios: tl.tensor, scales: tl.tensor, USE_DIGITS: tl.constexpr
) -> tl.tensor:
    """Return `ratios * scales` or, if USE_DIGITS, the left words of MAX_INTEGER times that."""
    if USE_DIGITS:
        # A sum with 2**47 keeps five fraction bits, and saves a conversion.
        scales *= tl.full((), _MAX_INTEGER, tl.float64)
        bits = tl.fma(ratios, scales, tl.full((), 2.0**47, tl.float64)).to(tl.int64, bitcast=True)
        encoded = (((bits & (2**52 - 1)) << 3) + _LEFT_BIAS) ^ _LEFT_BIAS
    else:
        encoded = ratios * scales
    return encoded


@jit
def make_monomials(left: tl.tensor, right: tl.tensor, USE_DIGITS: tl.constexpr) -> tl.tensor:
    """Return the elementwise float64 products or, if USE_DIGITS, their right words."""
    if USE_DIGITS:
        # A sum above 2**52 has no fraction bits, so its significand holds the biased digits.
        biased = tl.fma(left, right, tl.full((), _ROUNDING_BIAS, tl.float64))
        products = biased.to(tl.int64, bitcast=True) ^ _RIGHT_BIAS
    else:
        products = left * right
    return products


@jit
def make_accumulators(M: tl.constexpr, N: tl.constexpr, USE_DIGITS: tl.constexpr) -> tl.tuple:
    if USE_DIGITS:
        zeros = tl.zeros((M, N), tl.int32)
        accumulators = (zeros, zeros, zeros, zeros, zeros, zeros, zeros)
    else:
        accumulators = (tl.zeros((M, N), tl.float64),)  # type: ignore[assignment]
    return accumulators


@jit
def _split_digits(words: tl.tensor) -> tl.tuple:
    """Return seven digits, least significant first."""
    high = (words >> 32).to(tl.int32)
    low = words.to(tl.int32)
    return (
        low.to(tl.int8),
        (low >> 8).to(tl.int8),
        (low >> 16).to(tl.int8),
        (low >> 24).to(tl.int8),
        high.to(tl.int8),
        (high >> 8).to(tl.int8),
        (high >> 16).to(tl.int8),
    )


@jit
def accumulate_product(
    left: tl.tensor, right: tl.tensor, accumulators: tl.tuple, USE_DIGITS: tl.constexpr
) -> tl.tuple:
    """Add `left @ right` to `accumulators`."""
    if USE_DIGITS:
        left_digits = _split_digits(left)
        right_digits = _split_digits(right)
        updated: tl.tuple = ()
        for level in tl.static_range(7):  # 0 is the most significant
            total = accumulators[level]
            for i in tl.static_range(6):
                if i <= level:
                    digits = left_digits[6 - level + i]
                    total = tl.dot(digits, right_digits[5 - i], total, out_dtype=tl.int32)
            updated += (total,)
    else:
        updated = (tl.dot(left, right, accumulators[0], "ieee", out_dtype=tl.float64),)
    return updated


@jit
def merge_accumulators(accumulators: tl.tuple, USE_DIGITS: tl.constexpr) -> tl.tensor:
    """Return the product in float64 or, if USE_DIGITS, as int64 multiples of PRODUCT_UNIT."""
    total = accumulators[0]
    if USE_DIGITS:
        total = total.to(tl.int64)
        for level in tl.static_range(1, 5):
            total = (total << 8) + accumulators[level]
        total += (accumulators[5] + (accumulators[6] >> 8)) >> 8
    return total
