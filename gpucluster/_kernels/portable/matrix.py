"""The distance matrix."""

import functools
from typing import NamedTuple

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import compute_block_size, map_blocks
from gpucluster._arrays.ops import as_contiguous, assign, find_nonzero
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import SUM_OF_SQUARES, Reduction, SumOfSquares
from gpucluster._kernels.interface import (
    FLOAT64_ROUNDOFF,
    MATRIX_TOLERANCE,
    AffineTransform,
    bound_sum_error,
)
from gpucluster._kernels.portable.reductions import compute_exact_rdist, compute_paired_rdist


class CenteredRows(NamedTuple):
    original: Array
    centered: Array  # float64: original - origin
    squared_norms: Array  # of `centered`


def center_rows(rows: Array, origin: Array) -> CenteredRows:
    centered = rows - origin
    ones = get_device(rows).full(rows.shape[1], 1.0, centered.dtype)
    return CenteredRows(rows, centered, (centered * centered) @ ones)


def transpose_to_float64(rows: Array) -> Array:
    """Return a C-ordered (n_features, n_samples) array, as `compute_exact_rdist` prefers."""
    xp = get_namespace(rows)
    return as_contiguous(xp.astype(rows, xp.float64).T)


def fill_distance_matrix(
    X: Array,
    Y: Array,
    reduction: Reduction,
    affine: AffineTransform | None,
    root: bool,
    factor: float,
    out: Array,
) -> None:
    """Set `out[i, j]` to `factor` times the rdist of `X[i]` and `Y[j]`, or its square root.

    Entries are within `MATRIX_TOLERANCE` of those from the exact rdist, and identical rows give 0.
    If `affine` is None, they are computed from the exact rdist.
    """
    device = get_device(X)
    xp = device.xp
    tolerance = MATRIX_TOLERANCE[xp.finfo(out.dtype).bits // 8]
    n_features = X.shape[1]
    affine = affine if isinstance(reduction, SumOfSquares) else None
    entry_bytes = 24 * n_features if affine is None else 24

    def fill_tile(y: Array, columns: slice, start: int, stop: int) -> None:
        x = X[start:stop, :]
        if affine is None:
            rdists = compute_exact_rdist(x.T[:, :, None], y[:, None, :], reduction)
        else:
            rdists = _compute_squared_distances(center_rows(x, affine.origin), y, tolerance)
        values = xp.sqrt(rdists) if root else rdists
        out[start:stop, columns] = xp.astype(values * factor, out.dtype, copy=False)

    max_columns = max(compute_block_size(16 * entry_bytes, device), 16)
    for start, stop in split_range(Y.shape[0], max_columns):
        y = Y[start:stop, :]
        y = transpose_to_float64(y) if affine is None else center_rows(y, affine.origin)
        row_bytes = entry_bytes * (stop - start) + 16 * n_features
        map_blocks(
            functools.partial(fill_tile, y, slice(start, stop)), X.shape[0], row_bytes, device
        )


def _compute_squared_distances(x: CenteredRows, y: CenteredRows, tolerance: float) -> Array:
    """Expand as |x|² + |y|² - 2 x·y, then recompute the entries that suffer cancellation."""
    xp = get_namespace(x.centered)
    n_samples_Y, n_features = y.centered.shape
    norm_sums = x.squared_norms[:, None] + y.squared_norms
    rdists = xp.reshape(norm_sums + (-2.0 * x.centered) @ y.centered.T, (-1,))
    norm_sums *= 2 * bound_sum_error(n_features, FLOAT64_ROUNDOFF) / tolerance
    inexact = find_nonzero(rdists <= xp.reshape(norm_sums, (-1,)))
    if inexact.shape[0]:
        exact_rdists = compute_paired_rdist(
            x.original, inexact // n_samples_Y, y.original, inexact % n_samples_Y, SUM_OF_SQUARES
        )
        assign(rdists, inexact, exact_rdists)
    return xp.reshape(rdists, norm_sums.shape)
