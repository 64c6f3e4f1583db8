"""Partial quicksort of distinct (score, key) entries, with branchless comparisons."""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.jit import compile_inline, compile_kernel

_MAX_RANK_SORT_LENGTH = 16
# The float64 scratch array holds the scores and keys of `_sort_by_rank`, then a stack of pending
# (start, stop) ranges. The longer partition is always pushed, so 64 ranges suffice.
_STACK_START = 2 * _MAX_RANK_SORT_LENGTH
SORT_SCRATCH_LENGTH = _STACK_START + 2 * 64


class Entries(NamedTuple):
    """Parallel arrays, indexed by flat offset."""

    scores: Array  # float64
    keys: Array  # int64


@compile_kernel
def sort_partially(
    entries: Entries, start: int, stop: int, sorted_start: int, sorted_stop: int, scratch: Array
) -> None:
    """Permute the entries in `start:stop` so that `sorted_start:sorted_stop` is as if sorted.

    Smaller entries precede that range and larger entries follow it, in any order.
    """
    top = _STACK_START
    while True:
        if start < sorted_stop and sorted_start < stop:
            if stop - start > _MAX_RANK_SORT_LENGTH:
                pivot = _partition_entries(entries, start, stop)
                is_left_longer = pivot - start > stop - pivot
                scratch[top] = start if is_left_longer else pivot + 1
                scratch[top + 1] = pivot if is_left_longer else stop
                start, stop = (pivot + 1, stop) if is_left_longer else (start, pivot)
                top += 2
                continue
            _sort_by_rank(entries, start, stop - start, scratch)
        if top == _STACK_START:
            return
        top -= 2
        start = int(scratch[top])
        stop = int(scratch[top + 1])


@compile_inline
def _load_entry(entries: Entries, index: int) -> Any:
    return simd.load_scalar(entries.scores, index), simd.load_scalar(entries.keys, index)


@compile_inline
def store_entry(entries: Entries, index: int, entry: tuple[float, int]) -> None:
    simd.store_scalar(entries.scores, index, entry[0])
    simd.store_scalar(entries.keys, index, entry[1])


@compile_inline
def _is_less(left: tuple[float, int], right: tuple[float, int]) -> Any:
    return (left[0] < right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))


@compile_inline
def _swap_entries(entries: Entries, i: int, j: int) -> None:
    entry = _load_entry(entries, i)
    store_entry(entries, i, _load_entry(entries, j))
    store_entry(entries, j, entry)


@compile_inline
def _partition_entries(entries: Entries, start: int, stop: int) -> int:
    """Partition around the median of three entries, and return the final index of that pivot."""
    # The indices are hashed, so that no pattern in the input yields poor pivots repeatedly.
    third = (stop - start) // 3
    a = start + (((start + 31 * stop) * 40503 & 1023) * third >> 10)
    b = a + third
    c = a + 2 * third
    a_lt_b = _is_less(_load_entry(entries, a), _load_entry(entries, b))
    b_lt_c = _is_less(_load_entry(entries, b), _load_entry(entries, c))
    a_lt_c = _is_less(_load_entry(entries, a), _load_entry(entries, c))
    _swap_entries(entries, b if a_lt_b == b_lt_c else c if a_lt_b == a_lt_c else a, stop - 1)
    pivot = _load_entry(entries, stop - 1)
    boundary = start
    for i in range(start, stop - 1):
        is_less = _is_less(_load_entry(entries, i), pivot)
        _swap_entries(entries, i, boundary)
        boundary += is_less
    _swap_entries(entries, boundary, stop - 1)
    return boundary


@compile_inline
def _sort_by_rank(entries: Entries, start: int, n_entries: int, scratch: Array) -> None:
    """Sort entries that fit in one vector: the rank of each is the number of smaller entries."""
    scores = simd.load_masked(entries.scores, start, simd.broadcast_f64x16(0), n_entries)
    keys = simd.convert(simd.load_masked(entries.keys, start, scores, n_entries), np.float64)
    simd.store(scratch, 0, scores)
    simd.store(scratch, _MAX_RANK_SORT_LENGTH, keys)
    for i in range(n_entries):
        score = simd.load_scalar(scratch, i)
        key = simd.load_scalar(scratch, _MAX_RANK_SORT_LENGTH + i)
        is_less = (scores < score) | ((scores == score) & (keys < key))
        rank = simd.popcount(simd.movemask(is_less) & simd.make_bitmask(n_entries))
        store_entry(entries, start + rank, (score, int(key)))
