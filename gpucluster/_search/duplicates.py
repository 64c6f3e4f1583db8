"""Dropping duplicate rows from cells: only the first k copies can be among the k nearest.

A tree does not need this. Its bounds are exact, so it prunes tied rows by their keys.
"""

from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.ops import assign, compute_prefix_sum, count_true, find_nonzero, take
from gpucluster._distance.reductions import SUM_OF_SQUARES, MismatchCount
from gpucluster._kernels.interface import Backend, Cells, Targets
from gpucluster._kernels.portable.reducers import take_metadata

# Identical rows are in the same cell, so many of them make it this many times its expected size.
_MIN_CELL_SIZE_RATIO = 4
_SAMPLE_SIZE = 256


class Duplicates(NamedTuple):
    order: Array  # positions, with those of identical rows adjacent and ascending
    is_duplicate: Array  # in that order: whether the row equals the previous row


def find_duplicates(cells: Cells, n_cells_requested: int, backend: Backend) -> Duplicates | None:
    """Return None unless there are enough duplicate rows to slow a search."""
    if n_cells_requested < _MIN_CELL_SIZE_RATIO:
        return None
    rows = cells.rows
    device = get_device(rows)
    xp = device.xp
    n_samples, n_features = rows.shape
    starts = to_host(cells.starts)
    start, stop = starts[np.argmax(np.diff(starts)) :][:2].tolist()  # of the largest cell
    if (stop - start) * n_cells_requested < _MIN_CELL_SIZE_RATIO * n_samples:
        return None
    sample = to_host(rows[start : stop : -(-(stop - start) // _SAMPLE_SIZE), :])
    if len({row.tobytes() for row in sample}) == len(sample):  # it is large for another reason
        return None
    # The distance from a random point serves as a hash. A collision only retains some duplicates.
    point = rows[:1, :] * device.put(np.random.default_rng(0).normal(size=(1, n_features)))
    point = xp.astype(point + (rows[-1:, :] - rows[:1, :]) / np.pi, xp.float64)
    hashes = backend.compute_paired_rdist(
        rows, None, point, device.zeros(n_samples, xp.int64), SUM_OF_SQUARES
    )
    order = xp.argsort(hashes, stable=True)
    n_mismatches = backend.compute_paired_rdist(rows, order[1:], rows, order[:-1], MismatchCount())
    is_duplicate = device.zeros(n_samples, xp.bool)
    is_duplicate[1:] = n_mismatches == 0
    return Duplicates(order, is_duplicate) if 16 * count_true(is_duplicate) > n_samples else None


def drop_duplicates(targets: Targets, duplicates: Duplicates, k: int) -> Targets:
    """Keep the first `k` of each segment of rows with equal values, labels and penalties."""
    cells = targets.blocks
    assert isinstance(cells, Cells)
    order = duplicates.order
    device = get_device(order)
    xp = device.xp
    is_duplicate = xp.asarray(duplicates.is_duplicate, copy=True)
    for values in (targets.row_metadata.labels, targets.row_metadata.penalties):
        if values is not None:
            values = take(values, order)
            is_duplicate[1:] &= values[1:] == values[:-1]
    segment_starts = find_nonzero(~is_duplicate)
    segment_ids = compute_prefix_sum(xp.astype(~is_duplicate, xp.int8))[1:] - 1
    is_kept = device.empty(order.shape[0], xp.bool)
    assign(is_kept, order, device.arange(order.shape[0]) - take(segment_starts, segment_ids) < k)
    kept = find_nonzero(is_kept)
    starts = xp.searchsorted(kept, cells.starts)
    return targets._replace(
        blocks=cells._replace(rows=take(cells.rows, kept), starts=starts, cache={}),
        row_metadata=take_metadata(targets.row_metadata, kept),
    )
