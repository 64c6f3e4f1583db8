"""What the kernels that search for nearest centers share: their input lists and their results.

Distances are float32, in the units of an `AffineTransform`.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.lists import reserve_slots
from gpucluster._kernels.interface import (
    FLOAT32_ROUNDOFF,
    MAX_FILTER_DISTANCE,
    MIN_FILTER_DISTANCE,
    Bounds,
)

# These cover a few roundings, and an approximate square root or division.
ROUND_UP = tl.constexpr(1 + 8 * FLOAT32_ROUNDOFF)
ROUND_DOWN = tl.constexpr(1 - 8 * FLOAT32_ROUNDOFF)
MIN_DISTANCE = tl.constexpr(MIN_FILTER_DISTANCE)
MAX_DISTANCE = tl.constexpr(MAX_FILTER_DISTANCE)


class RowList(NamedTuple):
    """Indices of samples, in any order."""

    indices: Array
    length: Array  # (1,)


class Problem(NamedTuple):
    """The samples and centers, as given."""

    rows: Array
    n_samples: int
    centers: Array
    n_clusters: int
    # A center that each sample must skip, or None.
    excluded: Array | None


@jit
def append_rows(rows: tl.tensor, mask: tl.tensor, row_list: RowList) -> None:
    tl.store(row_list.indices + reserve_slots(mask, row_list.length), rows, mask)


@jit
def count_rows(row_list: RowList, n_samples: tl.tensor) -> tl.tensor:
    """A `row_list` of None holds every sample."""
    return n_samples if row_list is None else tl.load(row_list.length).to(tl.int64)


@jit
def load_rows(
    row_list: RowList, n_rows: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Return a tile's rows with the list's last repeated, and the mask of the others."""
    offsets = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.minimum(offsets, n_rows - 1)
    if row_list is not None:
        rows = tl.load(row_list.indices + rows).to(tl.int64)
    return rows, offsets < n_rows


@jit
def store_bounds(
    rows: tl.tensor, mask: tl.tensor, results: Bounds, bound_ptrs: Bounds
) -> tl.tensor:
    """Store `results`, widened for rounding and underflow. Return where the bounds overlap."""
    upper = tl.minimum(results.upper * ROUND_UP + MIN_DISTANCE, MAX_DISTANCE)
    lower = tl.minimum(results.lower, MAX_DISTANCE) * ROUND_DOWN - MIN_DISTANCE
    tl.store(bound_ptrs.labels + rows, results.labels, mask)
    tl.store(bound_ptrs.upper + rows, upper, mask)
    tl.store(bound_ptrs.lower + rows, lower, mask)
    return mask & (lower <= upper)


@jit
def bound_exact_distance(rdist: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return an upper bound on the distance of an exact rdist."""
    return (tl.sqrt(rdist) * scale).to(tl.float32) * ROUND_UP + MIN_DISTANCE


@jit
def store_exact_results(
    rows: tl.tensor, mask: tl.tensor, labels: tl.tensor, upper: tl.tensor, bound_ptrs: Bounds
) -> None:
    """Another center is about as near, so a lower bound would not outlast the next shift."""
    tl.store(bound_ptrs.labels + rows, labels, mask)
    tl.store(bound_ptrs.upper + rows, upper, mask)
    tl.store(bound_ptrs.lower + rows, 0, mask)


@jit
def list_candidates(
    distances_ptr: tl.tensor, n_clusters: tl.tensor, radius: tl.tensor, out_ptr: tl.tensor
) -> tl.tensor:
    """Store the centers within `radius`. Return their number and the others' minimum distance.

    By Elkan's lemma 1, a sample within radius / 2 of the center whose distances these are is nearer
    to that center than to the others.
    """
    n_candidates = tl.zeros((), tl.int32)
    other_distances = tl.full((256,), MAX_DISTANCE, tl.float32)
    tl.debug_barrier()  # no thread may still be reading the previous tile's list
    for start in range(0, n_clusters.to(tl.int32), 256):
        centers = start + tl.arange(0, 256)
        distances = tl.load(distances_ptr + centers, centers < n_clusters, MAX_DISTANCE)
        is_candidate = distances <= radius
        flags = is_candidate.to(tl.int32)
        n_new = tl.sum(flags)
        if n_new > 0:
            tl.store(out_ptr + n_candidates + tl.cumsum(flags) - 1, centers, is_candidate)
        n_candidates += n_new
        other_distances = tl.where(
            is_candidate, other_distances, tl.minimum(other_distances, distances)
        )
    tl.debug_barrier()
    return n_candidates, tl.min(other_distances)
