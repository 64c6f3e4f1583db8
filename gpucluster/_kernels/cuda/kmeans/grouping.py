"""A counting sort of entries into tiles of one label each.

    add_entries    in any kernel: append entries to a list, and count them by label
    sort_entries   give each label whole tiles, and copy each entry to its slot
    reset_counts   in the kernel that reads the tiles: make the counts ready for the next sort

Atomics on one address are serialized, so a label of many entries has several counters.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.lists import get_index_dtype, reserve_slots

TILE_SIZE = tl.constexpr(64)
_MIN_COUNTERS = 2048
_MIN_ENTRIES_PER_COUNTER = 2048
_BLOCK_SIZE = tl.constexpr(512)
_MAX_PROGRAMS = 2**14


class Grouping(NamedTuple):
    n_labels: int
    n_counters: int  # a multiple of n_labels
    counts: Array  # (n_counters + 1,): zeros between sorts; the last is the list's length
    # The unsorted list: each entry, its counter, and its rank among that counter's entries.
    entries: Array
    counters: Array
    ranks: Array
    first_tiles: Array  # (n_counters + 1,): the last is the number of tiles
    tile_entries: Array  # (n_tiles * TILE_SIZE,)
    tile_labels: Array
    tile_sizes: Array


def count_counters(n_entries: int, n_labels: int) -> int:
    n_replicas = min(_MIN_COUNTERS, n_entries // _MIN_ENTRIES_PER_COUNTER) // n_labels
    return n_labels * max(n_replicas, 1)


def make_grouping(device: Device, n_entries: int, n_labels: int, counts: Array) -> Grouping:
    """`counts` holds `count_counters(n_entries, n_labels) + 1` zeros, of int64."""
    n_counters = counts.shape[0] - 1
    max_tiles = n_entries // TILE_SIZE.value + min(n_counters, n_entries)
    dtype = get_index_dtype(device, max_tiles * TILE_SIZE.value)
    lengths = (*[n_entries] * 3, n_counters + 1, max_tiles * TILE_SIZE.value, max_tiles, max_tiles)
    return Grouping(n_labels, n_counters, counts, *(device.empty(n, dtype) for n in lengths))


def count_tile_programs(grouping: Grouping) -> int:
    """Return the grid size of a kernel whose programs loop over the tiles."""
    return min(int(grouping.tile_labels.shape[0]), _MAX_PROGRAMS)


def sort_entries(grouping: Grouping) -> None:
    # Every program repeats the prefix sum, which saves a launch but limits their number.
    max_programs = max(2**20 // grouping.n_counters, 256)
    n_programs = triton.cdiv(grouping.entries.shape[0], 2048)
    launch(_sort_entries, min(n_programs, max_programs), grouping=grouping)


@jit
def add_entries(entries: tl.tensor, labels: tl.tensor, mask: tl.tensor, grouping: Grouping) -> None:
    first_counter = (tl.program_id(0) * grouping.n_labels % grouping.n_counters).to(tl.int32)
    counters = first_counter + labels
    slots = reserve_slots(mask, grouping.counts + grouping.n_counters)
    ranks = tl.atomic_add(grouping.counts + counters, 1, mask, sem="relaxed")
    tl.store(grouping.entries + slots, entries, mask)
    tl.store(grouping.counters + slots, counters, mask)
    tl.store(grouping.ranks + slots, ranks, mask)


@jit
def _sort_entries(grouping: Grouping) -> None:
    DTYPE: tl.constexpr = grouping.entries.dtype.element_ty
    n_entries = tl.load(grouping.counts + grouping.n_counters).to(DTYPE)
    first_slot = tl.program_id(0).to(DTYPE) * _BLOCK_SIZE
    if (first_slot < n_entries) | (first_slot == 0):
        # All programs store the same values, so each can read them after its own barrier.
        n_tiles = tl.zeros((), DTYPE)
        for start in range(0, tl.cast(grouping.n_counters, tl.int32), _BLOCK_SIZE):
            indices = start + tl.arange(0, _BLOCK_SIZE)
            is_counter = indices < grouping.n_counters
            sizes = tl.cdiv(tl.load(grouping.counts + indices, is_counter, 0).to(DTYPE), TILE_SIZE)
            tl.store(grouping.first_tiles + indices, n_tiles + tl.cumsum(sizes) - sizes, is_counter)
            n_tiles += tl.sum(sizes)
        tl.store(grouping.first_tiles + grouping.n_counters, n_tiles)
        tl.debug_barrier()
        for block_start in range(first_slot, n_entries, tl.num_programs(0) * _BLOCK_SIZE):
            slots = block_start + tl.arange(0, _BLOCK_SIZE)
            mask = slots < n_entries
            counters = tl.load(grouping.counters + slots, mask, 0)
            ranks = tl.load(grouping.ranks + slots, mask, 0)
            targets = tl.load(grouping.first_tiles + counters) * TILE_SIZE + ranks
            tl.store(grouping.tile_entries + targets, tl.load(grouping.entries + slots, mask), mask)
            is_first = mask & (ranks % TILE_SIZE == 0)
            n_remaining = tl.load(grouping.counts + counters, is_first, 0).to(DTYPE) - ranks
            tiles = targets // TILE_SIZE
            tl.store(
                grouping.tile_labels + tiles, counters % tl.cast(grouping.n_labels, DTYPE), is_first
            )
            tl.store(grouping.tile_sizes + tiles, tl.minimum(n_remaining, TILE_SIZE), is_first)


@jit
def reset_counts(grouping: Grouping) -> tl.tensor:
    """Zero the counts, and return the number of tiles. Every program must call this."""
    for start in range(tl.program_id(0) * 128, grouping.n_counters + 1, tl.num_programs(0) * 128):
        indices = start + tl.arange(0, 128)
        tl.store(grouping.counts + indices, 0, indices <= grouping.n_counters)
    return tl.load(grouping.first_tiles + grouping.n_counters).to(tl.int32)


@jit
def load_tile(tile: tl.tensor, grouping: Grouping) -> tl.tensor:
    """Return a tile's label, its entries with the last repeated, and the mask of the others."""
    n_entries = tl.load(grouping.tile_sizes + tile)
    offsets = tl.arange(0, TILE_SIZE)
    entries_ptr = grouping.tile_entries + tl.cast(tile, tl.int64) * TILE_SIZE
    entries = tl.load(entries_ptr + tl.minimum(offsets, n_entries - 1)).to(tl.int64)
    return tl.load(grouping.tile_labels + tile).to(tl.int64), entries, offsets < n_entries
