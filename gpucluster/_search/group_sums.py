"""The sum of each row's distances to each group of rows, without storing the distance matrix."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device
from gpucluster._arrays.inputs import check_max_abs
from gpucluster._arrays.memory import compute_block_size, map_ranges
from gpucluster._arrays.sparse import is_sparse, slice_rows
from gpucluster._arrays.threads import split_range
from gpucluster._distance.base import Metric
from gpucluster._kernels.selection import get_backend
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.matrix import compute_distance_matrix


def sum_distances_by_group(
    X: Array,
    Y: Array,
    group_sizes: Array,
    metric: Metric,
    dtype_name: str,
    weights: Array | None = None,
) -> Array:
    """Return float64 sums of shape (n_samples_X, n_groups).

    `Y` must be sorted by group. `group_sizes` is a host array.
    """
    device = get_device(X)
    backend = get_backend(device, metric.reduction, is_sparse=is_sparse(X))
    max_abs = max(check_max_abs(X), check_max_abs(Y))
    # float32 must be able to represent the distances and their squares.
    dtype = getattr(device.xp, dtype_name if 1e-10 < max_abs < 1e15 else "float64")
    affine = None if is_sparse(Y) else fit_affine_transform(Y, max_abs)
    group_starts = np.concatenate([[0], np.cumsum(group_sizes)])
    sums = device.zeros((X.shape[0], len(group_sizes)), device.xp.float64)
    # Independent of the memory budget, because it determines how the sums round.
    tile_columns = 2**13 if device.is_cuda else 2**10

    def sum_block(start: int, stop: int) -> None:
        x = slice_rows(X, start, stop)
        for y_start, y_stop in split_range(Y.shape[0], tile_columns):
            y = slice_rows(Y, y_start, y_stop)
            tile = compute_distance_matrix(x, y, metric, backend, dtype, affine)
            if weights is not None:
                tile *= weights[y_start:y_stop]
            first_group = int(np.searchsorted(group_starts, y_start, "right")) - 1
            groups = slice(first_group, int(np.searchsorted(group_starts, y_stop)))
            segment_starts = np.maximum(group_starts[groups] - y_start, 0)
            sums[start:stop, groups] += sum_column_segments(tile, segment_starts)

    tile_rows = max(compute_block_size(4 * tile_columns, device), 64)
    map_ranges(sum_block, split_range(X.shape[0], tile_rows), device)
    return sums


def sum_column_segments(tile: Array, segment_starts: Array) -> Array:
    """Sum each row over the segments of columns that begin at `segment_starts`, a host array."""
    if (device := get_device(tile)) is HOST:
        return np.add.reduceat(tile, segment_starts, axis=1)
    xp = device.xp
    segment_ids = device.put(np.searchsorted(segment_starts, np.arange(tile.shape[1]), "right") - 1)
    one_hot = xp.astype(segment_ids[:, None] == device.arange(len(segment_starts)), xp.float64)
    return xp.astype(tile, xp.float64) @ one_hot
