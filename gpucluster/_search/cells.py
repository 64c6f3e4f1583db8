"""Sorting rows into cells bounded by balls, for many features."""

import math
from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, get_namespace, to_host
from gpucluster._arrays.inputs import check_max_abs
from gpucluster._arrays.memory import take_rows
from gpucluster._arrays.ops import take
from gpucluster._arrays.sorting import argsort_labels
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.reductions import MaxAbsolute, Reduction, SumOfSquares
from gpucluster._kernels.interface import (
    EXACT_LANES,
    FLOAT64_ROUNDOFF,
    MIN_FILTER_DISTANCE,
    AffineTransform,
    Backend,
    Cells,
    bound_rdist_error,
    bound_sum_error,
    get_triangle_exponent,
)
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.assignment import Assignment
from gpucluster._search.blocks import compute_segment_minima
from gpucluster._search.ordering import sort_by_kd_tree

_KMEANS_SAMPLES_PER_CELL = 12
_MIN_ROWS_PER_CELL = 128
# The host sorts centers with up to this many values in less time than a GPU's launches take.
_MAX_HOST_SORT_VALUES = 2**18


class RowRange(NamedTuple):
    """The range of rows, which also serves for any rows in their convex hull."""

    max_abs: float
    affine: AffineTransform


def measure_rows(rows: Array) -> RowRange:
    max_abs = check_max_abs(rows)
    return RowRange(max_abs, fit_affine_transform(rows, max_abs))


def count_cells(n_samples: int) -> int:
    """Return a number of cells at which scanning all centers costs about as much as one cell."""
    return max(min(int(1.2 * math.sqrt(n_samples)), n_samples // _MIN_ROWS_PER_CELL), 1)


def count_fine_cells(n_samples: int, n_features: int) -> int:
    """Finer cells resolve small clusters, which helps with few features and repeated searches."""
    is_beneficial = n_features <= 12 and n_samples > 2**15
    return min(int(5 * math.sqrt(n_samples)), n_samples // 64) if is_beneficial else 1


def build_cells(
    rows: Array, reduction: Reduction, n_cells: int, backend: Backend, row_range: RowRange
) -> tuple[Cells, Array]:
    """Return at most `n_cells` cells, and the original index of each of their rows."""
    device = get_device(rows)
    xp = device.xp
    n_samples, n_features = rows.shape
    max_abs, affine = row_range
    if n_cells == 1:
        cell = Cells(
            rows,
            starts=device.put(np.array([0, n_samples])),
            centers=xp.astype(affine.origin[None, :], rows.dtype, copy=False),
            radii=device.put(np.array([np.inf])),
            affine=affine,
            cache={},
        )
        return cell, device.arange(n_samples)
    centers = _fit_cell_centers(rows, n_cells, affine, max_abs, backend)
    labels = Assignment(affine, backend).update(rows, centers)
    order = argsort_labels(labels, n_cells)
    rows = take_rows(rows, order)
    labels = xp.astype(take(labels, order), xp.int64)
    rdists = backend.compute_paired_rdist(rows, None, centers, labels, reduction)
    boundaries = to_host(xp.searchsorted(labels, device.arange(n_cells + 1)))
    centers = take(centers, device.put(np.flatnonzero(np.diff(boundaries))))
    starts = device.put(np.unique(boundaries))
    max_rdists = -compute_segment_minima(-rdists, starts)
    round_up = 1 + 4 * bound_rdist_error(n_features, reduction, FLOAT64_ROUNDOFF)
    radii = max_rdists ** get_triangle_exponent(reduction) * round_up
    needs_check = isinstance(reduction, SumOfSquares | MaxAbsolute)
    can_filter = not needs_check or _resolves_cells(affine, centers, radii)
    return Cells(rows, starts, centers, radii, affine if can_filter else None, {}), order


def _resolves_cells(affine: AffineTransform, centers: Array, radii: Array) -> bool:
    """Return whether float32 products separate nearby cells. A dominant feature can prevent it."""
    radii = to_host(radii)
    radius = float(np.median(radii[radii > 0])) if radii.any() else math.inf
    if radius * affine.scale < 2**10 * MIN_FILTER_DISTANCE:
        return False
    centers = HOST.put(centers, np.float64) - to_host(affine.origin)
    errors = 4 * bound_sum_error(centers.shape[1]) * np.einsum("ij,ij->i", centers, centers)
    if np.mean(errors > radius**2) < 0.25:
        return True
    if centers.shape[1] <= EXACT_LANES:  # the index falls back to a tree
        return False
    # Compare the number of cells that a query scans with and without the rounding errors.
    sample = slice(None, None, -(-len(centers) // 32))
    rdists = np.array([np.sum((centers - center) ** 2, axis=1) for center in centers[sample]])
    n_scanned = np.sum(rdists <= 4 * radius**2 + errors[sample, None])
    return bool(n_scanned < 2 * np.sum(rdists <= 4 * radius**2))


def _fit_cell_centers(
    rows: Array, n_cells: int, affine: AffineTransform, max_abs: float, backend: Backend
) -> Array:
    """Run two Lloyd iterations on a sample. Poor centers affect only speed, never results."""
    xp = get_namespace(rows)
    sample_size = min(rows.shape[0], _KMEANS_SAMPLES_PER_CELL * n_cells)
    indices = np.random.default_rng(0).choice(rows.shape[0], sample_size, replace=False)
    sample = take(rows, get_device(rows).put(indices))
    centers = sample[:n_cells, :]
    fixed_point = FixedPoint.for_range(sample_size, max_abs, 1.0, max_abs or 1.0)
    for _ in range(2):
        labels = Assignment(affine, backend).update(sample, centers)
        sums, counts = fixed_point.decode(
            backend.sum_by_label(sample, None, labels, None, fixed_point, n_cells)
        )
        means = xp.astype(sums / xp.maximum(counts, 1.0)[:, None], rows.dtype)
        centers = xp.where(counts[:, None] > 0, means, centers)
    centers = to_host(centers) if centers.size <= _MAX_HOST_SORT_VALUES else centers
    return get_device(rows).put(sort_by_kd_tree(centers, 1)[0])
