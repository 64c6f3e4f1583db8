"""Metrics on the directions of samples, as Euclidean distances of unit vectors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_namespace
from gpucluster._arrays.inputs import as_floats
from gpucluster._arrays.memory import map_rows
from gpucluster._arrays.ops import assign, compute_segment_ids, count_true, find_nonzero, take
from gpucluster._arrays.sparse import is_sparse, replace_values
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.sums import sum_rows, sum_stored_values
from gpucluster._distance.base import TransformedMetric
from gpucluster._distance.minkowski import MIN_SQUARABLE

# A sample of zero norm is defined as orthogonal to every other sample.
ZERO_NORM_RDIST = 2.0


@dataclass(frozen=True)
class SphericalMetric(TransformedMetric):
    """A sample without a direction is transformed to zeros."""

    factor: float = 0.5
    subtracts_mean: bool = False
    # If set, the distance is the arc length on a sphere of this radius.
    radius: float | None = None
    allows_zero_norm = True

    @property
    def is_nonlinear(self) -> bool:
        return self.radius is not None

    @property
    def zero_norm_distance(self) -> float:
        return float(self.convert_to_distance(np.array([ZERO_NORM_RDIST]))[0])

    def apply_nonlinearity(self, values: Array) -> Array:
        if self.radius is None:
            return values
        xp = get_namespace(values)
        return xp.asin(xp.minimum(values, 1.0)) * (2 * self.radius)

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        if is_sparse(samples):
            return normalize_rows(as_floats(samples, "float64"))
        is_plain = self.allows_zero_norm and not self.subtracts_mean
        return normalize_samples(samples) if is_plain else super().transform(samples)

    def bound_max_abs(self, max_abs: float) -> float | None:
        return 1.0

    def compute_norms(self, samples: Array) -> Array:
        if not self.allows_zero_norm:
            return super().compute_norms(samples)
        _, norms, scales = _scale_tiny_rows(self._center(as_floats(samples, "float64")))
        return norms / scales

    def _center(self, rows: Array) -> Array:
        if not self.subtracts_mean:
            return rows
        # Subtracting the first value first makes a constant row exactly zero.
        rows = rows - rows[:, :1]
        return rows - (sum_rows(rows) / rows.shape[1])[:, None]

    def _transform_block(self, block: Array) -> Array:
        return normalize_rows(self._center(block))


def _compute_row_norms(rows: Array) -> Array:
    if is_sparse(rows):
        return get_namespace(rows).sqrt(sum_stored_values(rows, rows.data * rows.data))
    return get_namespace(rows).sqrt(sum_rows(rows * rows))


def _scale_tiny_rows(rows: Array) -> tuple[Array, Array, Array]:
    """Scale up rows whose squares could underflow. Return the rows, their norms and the scales."""
    xp = get_namespace(rows)
    norms = _compute_row_norms(rows)
    if rows.dtype != xp.float64 or not count_true(is_tiny := norms < MIN_SQUARABLE):
        return rows, norms, 1.0
    scales = xp.where(is_tiny, 2.0**700, xp.ones_like(norms))
    rows = _apply_by_row(operator.mul, rows, scales)
    return rows, _compute_row_norms(rows), scales


def _apply_by_row(operation: Callable[[Array, Array], Array], rows: Array, values: Array) -> Array:
    if not is_sparse(rows):
        return operation(rows, values[:, None])
    row_indices = compute_segment_ids(rows.indptr, rows.nnz)
    return replace_values(rows, operation(rows.data, take(values, row_indices)))


def normalize_rows(rows: Array) -> Array:
    rows, norms, _ = _scale_tiny_rows(rows)
    return _apply_by_row(operator.truediv, rows, get_namespace(rows).where(norms > 0, norms, 1.0))


@define_step
def normalize_samples(samples: Array) -> Array:
    """Return `normalize_rows` of dense samples of any dtype, in float64."""
    xp = get_namespace(samples)

    def normalize_block(block: Array) -> Array:
        return normalize_rows(xp.astype(block, xp.float64, copy=False))

    return map_rows(normalize_block, samples, samples.shape[1], xp.float64)


@define_step
def has_zero_norm(rows: Array) -> Array:
    """Return a mask of the normalized `rows` that are all zeros."""
    if is_sparse(rows):
        return _compute_row_norms(rows) == 0
    # Only rows whose first feature is zero need a full scan.
    xp = get_namespace(rows)
    mask = rows[:, 0] == 0
    if (candidates := find_nonzero(mask)).shape[0] > rows.shape[0] // 8:
        return xp.all(rows == 0, axis=1)
    assign(mask, candidates, xp.all(take(rows, candidates) == 0, axis=1))
    return mask


METRICS = [
    SphericalMetric("cosine", supports_sparse=True),
    SphericalMetric("correlation", subtracts_mean=True),
    SphericalMetric("angular", root=True, radius=1.0),
]
