"""SLIC superpixels (Achanta and others, 2012): local k-means on color and position.

All iterations but the last only move the centers, so they use a lattice of the pixels.
"""

import functools
import math
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer, Real
from gpucluster._arrays.devices import HOST, get_device, get_namespace, to_host
from gpucluster._arrays.inputs import as_array, check_max_abs, read_samples
from gpucluster._arrays.ops import as_contiguous, find_nonzero, take
from gpucluster._arrays.threads import limit_blas_threads
from gpucluster._estimator.call import define_function, open_call
from gpucluster._estimator.parameters import PYTHON_ONLY, DeviceName
from gpucluster._host.segments import connect_segments
from gpucluster._kernels.selection import Cost
from gpucluster.segmentation._color import apply_gaussian_blur, make_color_planes
from gpucluster.segmentation._pixel_tiles import Tiles

_LATTICE_PIXELS_PER_SEGMENT = 200


@define_function
def slic(
    image: Annotated[
        Any,
        "A 2-D or 3-D image, with channels on channel_axis. A 2-D array is grayscale; for a "
        "grayscale volume, pass channel_axis=None. Values are rescaled to [0, 1].",
    ],
    n_segments: Annotated[float, Real(1, 2**62), "The approximate number of segments."] = 100,
    compactness: Annotated[
        float,
        Real(1e-6, 1e30),
        "The color difference that counts as much as a segment's width. About 10 suits CIELAB, and "
        "about 0.1 other images.",
    ] = 10.0,
    max_num_iter: Annotated[int, Integer(1), "The number of k-means iterations."] = 10,
    sigma: Annotated[
        Any, "The width of a Gaussian blur applied first: a number, or one for each axis."
    ] = 0,
    spacing: Annotated[Any, "The size of a pixel along each axis."] = None,
    convert2lab: Annotated[
        bool | None, "Convert RGB to CIELAB. None does so if there are three channels."
    ] = None,
    enforce_connectivity: Annotated[bool, "Make each label connected."] = True,
    min_size_factor: Annotated[
        float,
        Real(),
        PYTHON_ONLY,
        "With enforce_connectivity, a component below this fraction of the mean segment size joins "
        "the neighbor nearest in color.",
    ] = 0.5,
    max_size_factor: Annotated[float, Choice(3), PYTHON_ONLY, "Only the default is supported."] = 3,
    slic_zero: Annotated[
        bool, Choice(False), PYTHON_ONLY, "Only the default is supported."
    ] = False,
    start_label: Annotated[
        int, Choice(0, 1), PYTHON_ONLY, "The first label. Pixels outside mask get one less."
    ] = 1,
    mask: Annotated[Any, PYTHON_ONLY, "A boolean array of the pixels to segment."] = None,
    *,
    channel_axis: Annotated[int | None, PYTHON_ONLY, "The axis of the channels."] = -1,
    device: DeviceName = "auto",
) -> Any:
    """Return a superpixel label for each pixel, in the same kind of array as `image`.

    Examples
    --------
    >>> from gpucluster.segmentation import slic
    >>> slic([[0, 0, 9, 9], [0, 0, 9, 9]], n_segments=2, compactness=0.1).tolist()
    [[1, 1, 2, 2], [1, 1, 2, 2]]
    """

    def estimate_cost(array: Array) -> Cost:
        return Cost(2000 * math.prod(array.shape[:-1]), 2000 * math.prod(array.shape[:-1]))

    read = functools.partial(_read_image, channel_axis=channel_axis)
    with open_call(image, read, device, estimate_cost) as call, limit_blas_threads():
        shape = tuple(call.samples.shape[:-1])
        volume = (1, *shape)[-3:]
        spacings = _read_per_axis("spacing", 1 if spacing is None else spacing, shape, 1.0)
        sigmas = _read_per_axis("sigma", sigma, shape, 0.0) / (
            spacings if np.ndim(sigma) == 0 else 1
        )
        host_mask = None if mask is None else _read_mask(mask, shape).reshape(volume)
        mask = None if host_mask is None else call.device.put(host_mask)
        planes = _make_planes(call.device_samples, mask, convert2lab)
        planes = apply_gaussian_blur(call.device.xp.reshape(planes, (-1, *volume)), sigmas)
        n_pixels = math.prod(volume) if host_mask is None else int(host_mask.sum())
        seeds, step = _init_seeds(
            volume, spacings, min(round(n_segments), n_pixels), n_pixels, host_mask
        )
        labels = _run_local_kmeans(
            planes * (1 / compactness), mask, seeds, spacings / step, max_num_iter
        )
        if enforce_connectivity:
            colors = as_contiguous(to_host(planes)).reshape(planes.shape[0], -1)
            min_size = min_size_factor * n_pixels / len(seeds)
            labels = connect_segments(as_contiguous(to_host(labels)), colors, min_size)
        xp = get_namespace(labels)
        labels = xp.astype(labels, xp.int64, copy=False)
        labels += int(start_label)
        return call.convert_output(xp.reshape(labels, shape))


def _read_image(image: Any, channel_axis: int | None) -> Array:
    """Return the image with its channels last."""
    array = as_array(image, "image")
    xp = get_namespace(array)
    has_channels = channel_axis is not None and array.ndim > 2
    if array.ndim - has_channels not in (2, 3):
        raise ValueError(
            f"image must have 2 or 3 axes besides its channels; got shape {array.shape}."
        )
    array = xp.moveaxis(array, channel_axis, -1) if has_channels else array[..., None]
    pixels = read_samples(
        xp.reshape(array, (math.prod(array.shape[:-1]), array.shape[-1])), "image"
    )
    return xp.reshape(pixels, array.shape)


def _read_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    mask = HOST.put(as_array(mask, "mask"), bool)
    if mask.shape != shape or not mask.any():
        raise ValueError(
            f"mask must have shape {shape} and at least one true pixel; got shape {mask.shape}."
        )
    return mask


def _read_per_axis(name: str, value: Any, shape: tuple[int, ...], depth_value: float) -> Array:
    """Return three values. A 2-D image gets `depth_value`, which is 0 only if 0 is valid."""
    if np.shape(value) not in ((), (len(shape),)):
        raise ValueError(f"{name} must be a number, or {len(shape)} of them; got {value!r}.")
    constraint = Real(0, 1e30, exclude_min=depth_value > 0)
    values = [constraint.check(name, item) for item in np.broadcast_to(value, len(shape)).tolist()]
    return np.array([depth_value, *values][-3:])


def _make_planes(image: Array, mask: Array | None, convert2lab: bool | None) -> Array:
    xp = get_namespace(image)
    n_channels = image.shape[-1]
    if convert2lab and n_channels != 3:
        raise ValueError(f"convert2lab requires 3 channels; got {n_channels}.")
    pixels = xp.reshape(image, (-1, n_channels))
    if mask is not None:  # values outside the mask, even NaN, must have no effect
        pixels = xp.where(xp.reshape(mask, (-1, 1)), pixels, take(pixels, find_nonzero(mask)[:1]))
    check_max_abs(pixels, "image (as pixels by channels)")
    to_lab = n_channels == 3 if convert2lab is None else convert2lab
    return make_color_planes(pixels, float(xp.min(pixels)), float(xp.max(pixels)), to_lab)


def _init_seeds(
    volume: tuple[int, ...], spacings: Array, n_seeds: int, n_pixels: int, mask: Array | None
) -> tuple[Array, float]:
    """Return evenly spaced pixel positions, and the distance between them."""
    lengths = volume * spacings
    # An axis shorter than that distance has one seed, and does not count toward it.
    axes = [axis for axis in np.argsort(lengths) if volume[axis] > 1] or [2]
    while True:
        step = float(
            (lengths[axes].prod() * n_pixels / math.prod(volume) / n_seeds) ** (1 / len(axes))
        )
        if len(axes) == 1 or lengths[axes[0]] >= step:
            break
        axes.pop(0)
    if mask is not None:
        from gpucluster.cluster import KMeans  # only a mask needs scikit-learn

        indices = np.random.default_rng(0).choice(
            np.flatnonzero(mask), min(n_pixels, 40 * n_seeds), replace=False
        )
        positions = np.column_stack(np.unravel_index(indices, volume)) * spacings
        kmeans = KMeans(n_seeds, max_iter=10, breathing=False, random_state=0, device="cpu")
        return kmeans.fit(positions).cluster_centers_ / spacings, step
    counts = np.clip(np.round(lengths / step), 1, volume)
    longest = axes[-1]
    counts[longest] = np.clip(round(n_seeds * counts[longest] / counts.prod()), 1, volume[longest])
    coordinates = [
        (np.arange(n) + 0.5) * length / n - 0.5 for n, length in zip(counts, volume, strict=True)
    ]
    return np.stack(np.meshgrid(*coordinates, indexing="ij"), axis=-1).reshape(-1, 3), step


def _run_local_kmeans(
    planes: Array, mask: Array | None, seeds: Array, scales: Array, n_iter: int
) -> Array:
    """Label a volume. One pixel along an axis counts as that entry of `scales` in color."""
    device = get_device(planes)
    xp = device.xp
    volume = planes.shape[1:]
    indices = np.ravel_multi_index(np.round(seeds).astype(int).T, volume, mode="clip")
    colors = xp.take(xp.reshape(planes, (planes.shape[0], -1)), device.put(indices), axis=1).T
    centers = xp.concat([device.put(seeds * scales), xp.astype(colors, xp.float64)], axis=1)
    segment_shape = np.minimum(1 / scales, volume)
    pixels_per_axis = _LATTICE_PIXELS_PER_SEGMENT ** (1 / max(int(np.sum(segment_shape > 1.5)), 1))
    if n_iter > 1:
        lattice = Tiles(
            planes, mask, scales, np.maximum(segment_shape // pixels_per_axis, 1).astype(int)
        )
        for iteration in range(n_iter - 1):
            if iteration % 4 == 0:  # centers move little between iterations
                candidates = lattice.find_candidates(centers)
            centers = lattice.update_centers(centers, candidates)
    return Tiles(planes, mask, scales, np.ones(3, int)).assign_labels(centers)
