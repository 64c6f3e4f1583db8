"""The leader algorithm. It is sequential: each sample sees the centers updated by earlier ones."""

from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper


class Leaders(NamedTuple):
    """Per-cluster arrays, with capacity for every cluster that the next batch could create."""

    sums: Array
    weights: Array
    centers: Array
    min_rdists: Array  # a lower bound on any rdist to the center: 2.0 if its norm is zero, else 0


@register_helper
def _accumulate_rdist(rdist: float, difference: float, p: float) -> float:
    if p == 2:
        return rdist + difference * difference
    magnitude = abs(difference)
    if p < 0:  # the norm of order -p
        larger = max(rdist, magnitude)
        return larger * (1 + (min(rdist, magnitude) / larger) ** -p) ** (-1 / p) if larger else 0.0
    if p == 1:
        return rdist + magnitude
    return max(rdist, magnitude) if p == np.inf else rdist + magnitude**p


@register_helper
def _select_nearer(best: tuple[float, int], rdist: float, center: int) -> tuple[float, int]:
    """Return the smaller (rdist, center) pair, so that a tie goes to the lower index."""
    return (rdist, center) if (rdist, center) < best else best


@register_helper
def _compute_rdist(x: Array, y: Array, p: float) -> float:
    rdist = 0.0
    for feature in range(len(x)):
        rdist = _accumulate_rdist(rdist, x[feature] - y[feature], p)
    return rdist


@register_helper
def _fill_column_rdists(row: Array, columns: Array, p: float, rdists: Array) -> None:
    """Set `rdists[j]` to the rdist between `row` and `columns[:, j]`."""
    rdists[:] = 0
    for feature in range(len(row)):
        column = columns[feature]
        value = np.float64(row[feature])
        if p == 2:  # a separate loop, so that it vectorizes
            for j in range(len(rdists)):
                rdists[j] += (value - column[j]) * (value - column[j])
        else:
            for j in range(len(rdists)):
                rdists[j] = _accumulate_rdist(rdists[j], value - column[j], p)


@compile_when_large(lambda rows, *_: 40 * rows.size)
def assign_to_leaders(
    rows: Array,
    weights: Array,
    min_rdists: Array,
    candidate_distances: Array,
    candidates: Array,
    leaders: Leaders,
    n_clusters: int,
    parameters: tuple[float, float, float, float, bool],
    labels: Array,
) -> tuple[int, int]:
    """Label `rows` in order, updating the first `n_clusters` of `leaders` and appending new ones.

    Returns the new number of clusters, and the number of dirty centers.

    `candidates[i]` lists the centers that were nearest to row i before this call, at
    `candidate_distances[i]`. That suffices to find its nearest among the centers that have since
    shifted by at most `shift_tolerance`. The *dirty* centers, which are new or have shifted
    farther, are scanned exhaustively. `rdist ** exponent` satisfies the triangle inequality.
    """
    max_rdist, p, exponent, shift_tolerance, is_spherical = parameters
    sums, cluster_weights, centers, center_min_rdists = leaders
    n_initial = n_clusters
    initial_centers = centers[:n_clusters].copy()
    max_shift = 0.0
    # Column j of `dirty_columns` copies center `dirty_centers[j]`; `dirty_indices` is the inverse.
    dirty_indices = np.full(n_clusters + len(rows), -1)
    dirty_centers = np.empty(len(rows), np.int64)
    dirty_columns = np.empty((rows.shape[1], len(rows)))
    dirty_rdists = np.empty(len(rows))
    n_dirty = 0
    for i in range(len(rows)):
        check_signals(i + 1, (n_clusters + 32) * rows.shape[1])
        row = rows[i]
        min_rdist = min_rdists[i]
        best = (max_rdist, len(centers))
        _fill_column_rdists(row, dirty_columns, p, dirty_rdists[:n_dirty])
        n_within = 0
        for j in range(n_dirty):
            n_within += dirty_rdists[j] <= max_rdist
        for j in range(n_dirty if n_within else 0):
            if dirty_rdists[j] <= best[0]:
                rdist = max(dirty_rdists[j], min_rdist, center_min_rdists[dirty_centers[j]])
                best = _select_nearer(best, rdist, dirty_centers[j])

        # Visit the candidates in order. If none is beyond `radius`, scan every initial center.
        for rank in range(candidates.shape[1] + 1):
            is_full_scan = rank == candidates.shape[1]
            radius = best[0] ** exponent * (1 + 1e-9)
            if (
                rank == n_initial
                or candidate_distances[i, rank - is_full_scan] - max_shift > radius
            ):
                break
            start = 0 if is_full_scan else candidates[i, rank]
            for center in range(start, n_initial if is_full_scan else start + 1):
                if dirty_indices[center] < 0:
                    rdist = _compute_rdist(row, centers[center], p)
                    rdist = max(rdist, min_rdist, center_min_rdists[center])
                    best = _select_nearer(best, rdist, center)

        label = labels[i] = min(best[1], n_clusters)
        n_clusters += label == n_clusters
        cluster_weights[label] += weights[i]
        max_abs = 0.0
        for feature in range(len(row)):
            sums[label, feature] += weights[i] * row[feature]
            max_abs = max(max_abs, abs(sums[label, feature]))
        divisor = cluster_weights[label]
        if is_spherical:
            scale = 2.0**700 if max_abs < 1e-120 else 1.0  # prevents the squares from underflowing
            squared_norm = 0.0
            for feature in range(len(row)):
                squared_norm += (scale * sums[label, feature]) ** 2
            divisor = np.sqrt(squared_norm) / scale
        center_min_rdists[label] = 0.0 if divisor > 0 else 2.0
        for feature in range(len(row)):
            centers[label, feature] = sums[label, feature] / divisor if divisor > 0 else 0.0

        if dirty_indices[label] < 0 and label < n_initial:
            center_shift = _compute_rdist(centers[label], initial_centers[label], p) ** exponent
            if center_shift <= shift_tolerance:
                max_shift = max(max_shift, center_shift)
                continue
        if dirty_indices[label] < 0:
            dirty_indices[label] = n_dirty
            dirty_centers[n_dirty] = label
            n_dirty += 1
        for feature in range(len(row)):
            dirty_columns[feature, dirty_indices[label]] = centers[label, feature]
    return n_clusters, n_dirty
