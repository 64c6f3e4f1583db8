"""Conversion of an image to the color planes in which superpixel distances are computed."""

import math
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import map_blocks

# Linear sRGB to CIE XYZ, with each row divided by the D65 white point's value.
_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
) / np.array([[0.95047], [1.0], [1.08883]])


def make_color_planes(pixels: Array, min_value: float, max_value: float, to_lab: bool) -> Array:
    """Return float32 (n_channels, n_pixels) values scaled to [0, 1], then to CIELAB if `to_lab`."""
    device = get_device(pixels)
    xp = device.xp
    n_pixels, n_channels = pixels.shape
    planes = device.empty((n_channels, n_pixels), xp.float32)

    def fill_block(start: int, stop: int) -> None:
        block = pixels[start:stop, :]
        offset = min_value
        if block.dtype != xp.uint8:  # subtract in float64, because float32 could lose the range
            block = xp.astype(block, xp.float64) - min_value
            offset = 0.0
        channels = [xp.astype(block[:, i], xp.float32) for i in range(n_channels)]
        channels = [(values - offset) * (1 / (max_value - min_value or 1)) for values in channels]
        for i, values in enumerate(_convert_to_lab(xp, channels) if to_lab else channels):
            planes[i, start:stop] = values

    map_blocks(fill_block, n_pixels, 12 * n_channels, device)
    return planes


def _compute_power(xp: Any, values: Array, exponent: float) -> Array:
    return xp.exp(xp.log(xp.maximum(values, 1e-6)) * exponent)


def _convert_to_lab(xp: Any, rgb: list[Array]) -> list[Array]:
    linear = [
        xp.where(value > 0.04045, _compute_power(xp, (value + 0.055) / 1.055, 2.4), value / 12.92)
        for value in rgb
    ]
    xyz = (
        sum(float(weight) * value for weight, value in zip(row, linear, strict=True))
        for row in _RGB_TO_XYZ
    )
    x, y, z = (
        xp.where(value > 0.008856, _compute_power(xp, value, 1 / 3), 7.787 * value + 16 / 116)
        for value in xyz
    )
    return [116 * y - 16, 500 * (x - y), 200 * (y - z)]


def apply_gaussian_blur(planes: Array, sigmas: Array) -> Array:
    """Convolve axis i + 1 with a Gaussian of width `sigmas[i]`, reflecting at the boundaries."""
    device = get_device(planes)
    for axis, sigma in enumerate(sigmas.tolist(), 1):
        if (radius := int(4 * sigma + 0.5)) == 0:
            continue
        length = planes.shape[axis]
        indices = np.pad(np.arange(length), radius, "symmetric")
        weights = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-radius, radius + 1)]
        planes = sum(
            device.xp.take(planes, device.put(indices[shift : shift + length]), axis=axis)
            * (weight / sum(weights))
            for shift, weight in enumerate(weights)
        )
    return planes
