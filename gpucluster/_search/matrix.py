"""All distances between two sets of transformed rows."""

import math
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import assign, count_true, find_nonzero
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import SUM_OF_SQUARES, SumOfPowers
from gpucluster._distance.spherical import SphericalMetric, has_zero_norm
from gpucluster._kernels.interface import AffineTransform, Backend

# Above this half-chord the angle is ill-conditioned, so it is computed from the antipode.
ANTIPODAL_HALF_CHORD = 0.95


def compute_distance_matrix(
    X: Array, Y: Array, metric: Metric, backend: Backend, dtype: Any, affine: AffineTransform | None
) -> Array:
    """Return the (n_samples_X, n_samples_Y) distances. If `X is Y`, the diagonal is 0.

    If `affine` is None, they are computed from exact rdists, and so are equal on every backend.
    """
    device = get_device(X)
    xp = device.xp
    if X.dtype != Y.dtype:
        X = device.put(X, xp.float64)
        Y = device.put(Y, xp.float64)
    n_samples_Y, n_features = Y.shape
    out = device.empty((X.shape[0], n_samples_Y), dtype)
    fill_matrix = backend.fill_distance_matrix
    if not isinstance(metric.reduction, SumOfPowers):
        fill_matrix(X, Y, metric.reduction, affine, metric.root, metric.factor, out)

    def convert_block(start: int, stop: int) -> None:
        x = X[start:stop, :]
        block = out[start:stop, :]
        if isinstance(metric.reduction, SumOfPowers):  # sums of powers overflow float32
            block = device.empty(block.shape, xp.float64)
            fill_matrix(x, Y, metric.reduction, affine, metric.root, metric.factor, block)
        distances = metric.apply_nonlinearity(block)
        if (
            isinstance(metric, SphericalMetric)
            and (antipodal := find_nonzero(block > ANTIPODAL_HALF_CHORD)).shape[0]
        ):
            flat = xp.reshape(distances, (-1,))
            refined = compute_antipodal_distances(
                x, antipodal // n_samples_Y, Y, antipodal % n_samples_Y, metric, backend
            )
            assign(flat, antipodal, xp.astype(refined, dtype))
            distances = xp.reshape(flat, block.shape)
        out[start:stop, :] = xp.astype(distances, dtype, copy=False)

    if metric.is_nonlinear:
        map_blocks(convert_block, X.shape[0], 8 * (n_samples_Y + n_features), device)
    if isinstance(metric, SphericalMetric) and metric.allows_zero_norm:
        _set_zero_norm_distances(X, Y, metric.zero_norm_distance, out)
    return out


def compute_antipodal_distances(
    X: Array,
    x_indices: Array,
    Y: Array,
    y_indices: Array,
    metric: SphericalMetric,
    backend: Backend,
) -> Array:
    """Return the great-circle distances of pairs of unit rows that are nearly antipodal."""
    assert metric.radius is not None
    rdists = backend.compute_paired_rdist(-X, x_indices, Y, y_indices, SUM_OF_SQUARES)
    return math.pi * metric.radius - metric.convert_to_distance(rdists)


def _set_zero_norm_distances(X: Array, Y: Array, distance: float, out: Array) -> None:
    device = get_device(X)
    is_zero_X = has_zero_norm(X)
    is_zero_Y = is_zero_X if X is Y else has_zero_norm(Y)
    if not (count_true(is_zero_X) or (X is not Y and count_true(is_zero_Y))):
        return

    def fill_block(start: int, stop: int) -> None:
        mask = is_zero_X[start:stop, None] | is_zero_Y
        if X is Y:
            mask &= device.arange(start, stop)[:, None] != device.arange(Y.shape[0])
        out[start:stop, :] = device.xp.where(mask, distance, out[start:stop, :])

    map_blocks(fill_block, X.shape[0], 12 * Y.shape[0], device)
