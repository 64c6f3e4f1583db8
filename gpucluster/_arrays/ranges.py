"""The range of an array's magnitudes, in one pass."""

import math
from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import fetch_scalars
from gpucluster._arrays.steps import define_step


class Range(NamedTuple):
    max_abs: float  # NaN or infinity if any value is
    min_abs: float  # of the nonzero values; infinity if there are none


@define_step
def measure_range(values: Array, needs_min_abs: bool) -> Range:
    """Without `needs_min_abs`, the matrix may have any real dtype, and `min_abs` is undefined."""
    device = get_device(values)
    xp = device.xp

    def measure_block(start: int, stop: int) -> Range:
        block = values[start:stop, :]
        if block.dtype == xp.bool:
            return Range(1.0, 1.0)
        low, high = fetch_scalars(xp.min(block), xp.max(block))
        max_abs = max(-low, high) if low <= high else math.inf
        return Range(max_abs, _find_min_abs(block) if needs_min_abs else math.inf)

    bytes_per_row = (16 if needs_min_abs else 4) * values.shape[1]
    ranges = map_blocks(measure_block, values.shape[0], bytes_per_row, device)
    maxima, minima = zip(Range(0.0, math.inf), *ranges, strict=True)
    return Range(max(maxima), min(minima))


def _find_min_abs(values: Array) -> float:
    xp = get_namespace(values)
    magnitudes = xp.abs(values)
    if min_abs := float(xp.min(magnitudes)):
        return min_abs
    if xp is np:  # zero wraps to the largest unsigned integer, so no mask is needed
        bits = magnitudes.view(f"u{magnitudes.itemsize}")
        bits -= 1
        return float((bits.min(keepdims=True) + 1).view(magnitudes.dtype).item()) or math.inf
    return float(xp.min(xp.where(magnitudes > 0, magnitudes, xp.inf)))
