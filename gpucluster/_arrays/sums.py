"""Sums that do not depend on thread count, batching or library: integer, or in a fixed order."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import clip_min
from gpucluster._arrays.sparse import replace_values
from gpucluster._arrays.steps import define_step

DIGIT_BITS = 30
N_DIGITS = 3
# Scaling by a lower power of 2**DIGIT_BITS would overflow.
MIN_EXPONENT = -33


def get_next_power_of_two(value: float) -> float:
    """Return a power of two above `value`; at least 2**-900, so its reciprocal can be scaled up."""
    return 2.0 ** max(math.frexp(value)[1], -900)


class FixedPoint(NamedTuple):
    """An encoding of weighted rows as int64 words that can be summed without overflow.

    Each row gets a last column equal to `weight_scale`, which accumulates its weight. The first
    word of a value is `rint(value * scale)`; each later word is `rint(remainder * radix)`.
    """

    scale: float
    radix: float
    n_words: int
    weight_scale: float

    @classmethod
    def for_range(
        cls, n_samples: int, max_abs: float, max_weight: float, min_abs: float, precision: int = 44
    ) -> Self:
        """Use enough words that a term `min_abs` keeps `precision` bits beside one of `max_abs`."""
        word_bits = min(62 - n_samples.bit_length(), 50)
        weight_scale = get_next_power_of_two(max_abs)
        max_term = get_next_power_of_two(weight_scale * max_weight)
        min_term = min(max(min_abs, max_term * 2.0**-960, 5e-324), max_term)
        required_bits = math.log2(max_term) - math.log2(min_term) + precision
        n_words = min(max(math.ceil(required_bits / word_bits), 2), 32)
        return cls(2.0**word_bits / max_term, 2.0**word_bits, n_words, weight_scale)

    def encode(self, values: Array) -> list[Array]:
        """Return the int64 words of float64 `values`."""
        xp = get_namespace(values)
        remainder = values * self.scale
        words = [xp.round(remainder)]
        while len(words) < self.n_words:
            remainder = (remainder - words[-1]) * self.radix
            words.append(xp.round(remainder))
        return [xp.astype(word, xp.int64) for word in words]

    def decode(self, totals: Array) -> tuple[Array, Array]:
        """Convert (n_labels, n_words, n_features + 1) `totals` to float64 sums and weights."""
        xp = get_namespace(totals)
        sums = xp.astype(totals[:, -1, :], xp.float64)
        for word in reversed(range(self.n_words - 1)):
            sums *= 1 / self.radix
            sums += xp.astype(totals[:, word, :], xp.float64)
        sums *= 1 / self.scale
        return sums[:, :-1], sums[:, -1] * (1 / self.weight_scale)


@define_step
def compute_partial_sum(values: Array) -> Counter[int]:
    """Sum non-negative float64 `values` digit by digit, as input for `merge_partial_sums`.

    The result maps each exponent, in base 2**DIGIT_BITS, to the sum of its digits. Digit
    boundaries are fixed, so a value has the same digits in any batch.
    """
    device = get_device(values)
    xp = device.xp

    def sum_digits(start: int, stop: int) -> Counter[int]:
        block = values[start:stop]
        if (max_value := float(xp.max(block))) == 0:
            return Counter()
        exponent = max((math.frexp(max_value)[1] - 1) // DIGIT_BITS, MIN_EXPONENT)
        remainder = block * 2.0 ** (-exponent * DIGIT_BITS)
        sums = []
        for _ in range(N_DIGITS):
            digits = xp.floor(remainder)
            sums.append(xp.sum(digits))  # exact, because a block has at most 2**23 values
            remainder -= digits
            remainder *= 2.0**DIGIT_BITS
        totals = map(int, to_host(xp.stack(sums)))
        return Counter({exponent - i: total for i, total in enumerate(totals)})

    return sum(map_blocks(sum_digits, values.shape[0], 64, device), Counter())


def merge_partial_sums(partial_sums: Iterable[Counter[int]]) -> float:
    totals = sum(partial_sums, Counter[int]())
    max_exponent = max(totals, default=0)
    exponents = range(max_exponent, max_exponent - N_DIGITS, -1)
    return math.fsum(math.ldexp(totals[exponent], exponent * DIGIT_BITS) for exponent in exponents)


def compute_repeatable_sum(values: Array) -> float:
    return merge_partial_sums([compute_partial_sum(values)])


def sum_rows(values: Array) -> Array:
    """Sum the last axis pairwise, in the same order for any library, device and batch size."""
    while (n_columns := values.shape[-1]) > 1:
        half = n_columns // 2
        pair_sums = values[..., :half] + values[..., half : 2 * half]
        if n_columns % 2:
            pair_sums[..., 0] += values[..., n_columns - 1]
        values = pair_sums
    return values[..., 0]


def sum_stored_values(rows: Array, values: Array) -> Array:
    """Return the row sums of the sparse `rows`, with `values` in place of its stored entries."""
    return replace_values(rows, values) @ get_device(values).full(rows.shape[1], 1.0, values.dtype)


def multiply_repeatably(rows: Array, matrix: Array) -> Array:
    """Return float64 `rows @ matrix`, such that equal rows have equal results in any batch.

    Both operands are split into slices with so few bits that their products are exact in any order
    (Ozaki's scheme). Entries far below the maximum of their row or column lose precision.
    """
    slice_bits = (52 - rows.shape[1].bit_length()) // 2
    left = _split_significands(rows, 1, slice_bits)
    right = _split_significands(matrix, 0, slice_bits)
    pairs = ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0))
    return sum(left[i] @ right[j] for i, j in pairs)


def _split_significands(values: Array, axis: int, slice_bits: int) -> list[Array]:
    xp = get_namespace(values)
    max_abs = clip_min(xp.max(xp.abs(values), axis=axis, keepdims=True), 1e-200)
    # Adding and subtracting a large multiple of `max_abs` rounds it to a power of two.
    unit = (max_abs * 2.0**53 + max_abs * 1.5) - max_abs * 2.0**53
    slices = []
    for _ in range(3):
        unit = unit * 2.0**-slice_bits
        slices.append(xp.round(values / unit) * unit)
        values = values - slices[-1]
    return slices
