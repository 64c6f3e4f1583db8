"""The steps that turn labels into centers: running sums by label, and their means."""

from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.sparse import is_sparse
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.spherical import has_zero_norm, normalize_rows
from gpucluster._kernels.interface import WeightedRows
from gpucluster._kernels.selection import get_backend


@define_step
def update_sums(labels: Array, data: WeightedRows, n_labels: int, cache: dict[str, Any]) -> Array:
    """Return fixed-point sums by label. As integers, those in `cache` can be updated exactly."""
    previous_labels, sums = cache.get("sums", (None, None))
    if sums is not None and sums.shape[0] != n_labels:
        previous_labels = None
    backend = get_backend(get_device(labels), is_sparse=is_sparse(data.rows))
    delta = backend.sum_by_label(
        data.rows, data.weights, labels, previous_labels, data.fixed_point, n_labels
    )
    if previous_labels is None:
        previous_labels = get_namespace(labels).empty_like(labels)
        sums = delta
    else:
        sums += delta
    previous_labels[...] = labels
    cache["sums"] = previous_labels, sums
    return sums


@define_step
def move_centers(
    totals: Array, fixed_point: FixedPoint, centers: Array, is_spherical: bool
) -> tuple[Array, Array, Array]:
    """Return each cluster's mean, its squared distance from `centers`, and the cluster's weight."""
    sums, weights = fixed_point.decode(totals)
    return *move_to_means(sums, weights, centers, is_spherical), weights


def move_to_means(
    sums: Array, weights: Array, centers: Array, is_spherical: bool
) -> tuple[Array, Array]:
    """Return the means and their squared shifts. A center whose mean is undefined stays.

    Means are rounded to the dtype of the reported centers, so that labels are exact for those.
    """
    xp = get_namespace(sums)
    if is_spherical:
        means = normalize_rows(sums)
        is_defined = ~has_zero_norm(means)
    else:
        is_defined = weights > 0
        means = sums / xp.where(is_defined, weights, 1.0)[:, None]
    means = xp.where(is_defined[:, None], xp.astype(means, centers.dtype, copy=False), centers)
    differences = xp.astype(means, xp.float64, copy=False) - centers
    return means, xp.sum(differences * differences, axis=1)


def is_known_unmoved(squared_shifts: Array) -> bool:
    """Return whether all shifts are zero, or False if reading them would stall a device."""
    return isinstance(squared_shifts, np.ndarray) and not squared_shifts.any()
