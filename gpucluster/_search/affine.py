"""The affine transform after which float32 arithmetic is accurate enough to filter with."""

import math
from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, Device, get_device, get_namespace
from gpucluster._arrays.ops import assign, find_nonzero
from gpucluster._arrays.sums import get_next_power_of_two
from gpucluster._kernels.interface import AffineTransform

# Squares of values this large can still be summed in float32, and the range below them is wide.
_TRANSFORMED_MAX_ABS = 2.0**40
_MIN_MEDIAN_MAGNITUDE = 2.0**-36


def fit_affine_transform(
    rows: Array, max_abs: float, device: Device | None = None
) -> AffineTransform:
    """Center on the median of a sample of `rows`, and scale for magnitudes up to `max_abs`.

    The transform affects only how many pairs a filter leaves ambiguous, never a result.
    """
    sample = np.sort(_fetch_sample(rows), axis=0)
    origin = np.ascontiguousarray(sample[len(sample) // 2])
    scale = _TRANSFORMED_MAX_ABS / get_next_power_of_two(max(max_abs, 2.0**-400))
    return AffineTransform((device or get_device(rows)).put(origin), scale)


class Clamp(NamedTuple):
    """Clips huge values to `max_abs`, so that the other rows' distances fit float32's range.

    A row that is not an outlier is nearer to any non-outlier center than to a clipped center.
    """

    max_abs: float
    affine: AffineTransform

    def clip_rows(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        return xp.minimum(xp.maximum(rows, -self.max_abs), self.max_abs)

    def mask_outliers(self, rows: Array) -> Array:
        device = get_device(rows)
        n_samples, n_features = rows.shape
        entries = find_nonzero(device.xp.abs(rows) > self.max_abs / (4 * math.sqrt(n_features)))
        is_outlier = device.zeros(n_samples, device.xp.bool)
        assign(is_outlier, entries // n_features, True)
        return is_outlier


def find_clamp(rows: Array, affine: AffineTransform) -> Clamp | None:
    """Return None unless `affine` makes most `rows` so small that their distances underflow."""
    sample = _fetch_sample(rows)
    median_magnitude = float(np.median(np.abs(sample).max(axis=1)))
    if not 0 < median_magnitude * affine.scale < _MIN_MEDIAN_MAGNITUDE:
        return None
    max_abs = get_next_power_of_two(median_magnitude) * 2.0**30
    clipped = np.clip(sample, -max_abs, max_abs)
    return Clamp(max_abs, fit_affine_transform(clipped, max_abs, get_device(affine.origin)))


def _fetch_sample(rows: Array) -> Array:
    return HOST.put(rows[:: -(-rows.shape[0] // 63), :], np.float64)
