"""Divisive analysis (Kaufman and Rousseeuw, Finding Groups in Data, chapter 6)."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper
from gpucluster._host.agglomeration import get_condensed_index, get_row_offset
from gpucluster._host.dendrogram import allocate_merges

# If a split removes less than 1 / _MIN_SIZE_RATIO of a cluster, the remainder's distance totals
# are updated by subtraction instead of recomputed.
_MIN_SIZE_RATIO = 64
# A pending cluster has stale totals, has updated totals, or consists of identical samples.
_STALE, _UPDATED, _IDENTICAL = range(3)


@register_helper
def _compute_totals(
    distances: Array, n_samples: int, members: Array, totals: Array, maxima: Array
) -> None:
    """Set `totals[i]` to the sum of d(i, j) over all j, and `maxima[i]` to its max over j > i."""
    totals[:] = 0
    for i in range(len(members)):
        check_signals(i + 1, len(members))
        offset = get_row_offset(n_samples, members[i])
        total = max_distance = 0.0
        for j in range(i + 1, len(members)):
            distance = distances[offset + members[j]]
            total += distance
            totals[j] += distance
            max_distance = max(max_distance, distance)
        totals[i] += total
        maxima[i] = max_distance


@register_helper
def _sum_distances(distances: Array, n_samples: int, sample: int, others: Array) -> float:
    total = 0.0
    for other in others:
        total += distances[get_condensed_index(n_samples, sample, other)]
    return total


@register_helper
def _find_diameter(distances: Array, n_samples: int, members: Array, maxima: Array) -> float:
    """Recompute the largest of `maxima` until it is exact: they may include removed samples."""
    while True:
        i = np.argmax(maxima)
        offset = get_row_offset(n_samples, members[i])
        max_distance = 0.0
        for other in members[i + 1 :]:
            max_distance = max(max_distance, distances[offset + other])
        if max_distance == maxima[i]:
            return max_distance
        maxima[i] = max_distance


@register_helper
def _find_splinter_group(distances: Array, n_samples: int, members: Array, totals: Array) -> Array:
    """Return a mask of the `members` in the splinter group.

    The group starts with the member of largest total distance. It grows while some member has a
    smaller mean distance to the group than to the remainder.
    """
    n_members = len(members)
    is_splinter = np.zeros(n_members, np.bool_)
    splinter_totals = np.zeros(n_members)
    best_index = int(np.argmax(totals))
    for n_moved in range(1, n_members):
        check_signals(n_moved, 8 * n_members)
        is_splinter[best_index] = True
        if n_moved == n_members - 1:
            break
        sample = members[best_index]
        best_gain = 0.0
        for i in range(n_members):
            if not is_splinter[i]:
                splinter_totals[i] += distances[get_condensed_index(n_samples, sample, members[i])]
                remainder_mean = (totals[i] - splinter_totals[i]) / (n_members - n_moved - 1)
                gain = remainder_mean - splinter_totals[i] / n_moved
                if gain > best_gain:
                    best_index = i
                    best_gain = gain
        if best_gain == 0:
            break
    return is_splinter


@compile_when_large(lambda distances, n_samples: 12 * len(distances))
def run_diana(distances: Array, n_samples: int) -> tuple[Array, ...]:
    """Return the fields of the `Merges` that reverse the splits, each child before its parent."""
    lefts, rights, heights = allocate_merges(n_samples - 1)
    merge = n_samples - 1
    # Each cluster is a range of `order`. The other three arrays are indexed as `order` is.
    order = np.arange(n_samples)
    totals = np.empty(n_samples)
    maxima = np.empty(n_samples)
    initial_totals = np.empty(n_samples)  # `totals` when last recomputed
    stack = [(0, n_samples, _STALE)]
    while stack:
        start, stop, state = stack.pop()
        if stop - start < 2:
            continue
        members = order[start:stop]
        if state == _STALE:
            _compute_totals(distances, n_samples, members, totals[start:stop], maxima[start:stop])
            for i in range(start, stop):
                initial_totals[i] = totals[i]
        diameter = 0.0
        if state != _IDENTICAL:
            diameter = _find_diameter(distances, n_samples, members, maxima[start:stop])
        # Identical samples are split in half, which keeps their subtree balanced.
        middle = (start + stop) // 2
        left_state = right_state = _IDENTICAL
        if diameter > 0:
            is_splinter = _find_splinter_group(distances, n_samples, members, totals[start:stop])
            splinter = members[is_splinter]
            middle = stop
            for i in range(stop - 1, start - 1, -1):
                if not is_splinter[i - start]:
                    middle -= 1
                    order[middle] = order[i]
                    totals[middle] = totals[i]
                    maxima[middle] = maxima[i]
                    initial_totals[middle] = initial_totals[i]
            for i in range(len(splinter)):
                order[start + i] = splinter[i]
            left_state = right_state = _STALE
            if len(splinter) * _MIN_SIZE_RATIO < stop - start:
                right_state = _UPDATED
                for i in range(middle, stop):
                    totals[i] -= _sum_distances(distances, n_samples, order[i], splinter)
                    if 256 * totals[i] < initial_totals[i]:  # cancellation has lost over 8 bits
                        right_state = _STALE
        merge -= 1
        check_signals(merge, (stop - start) ** 2)
        lefts[merge] = order[start]
        rights[merge] = order[middle]
        heights[merge] = diameter
        stack.append((start, middle, left_state))
        stack.append((middle, stop, right_state))
    return lefts, rights, heights
