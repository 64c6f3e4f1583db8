"""The OPTICS ordering, and cluster extraction by the xi method (Ankerst et al., 1999)."""

import heapq

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper


@compile_when_large(
    lambda core_distances, ranks, inverse, sources, *_: 10 * len(ranks) + 6 * len(sources)
)
def compute_ordering(
    core_distances: Array,
    ranks: Array,
    samples_by_rank: Array,
    sources: Array,
    targets: Array,
    distances: Array,
) -> tuple[Array, Array, Array]:
    """Repeatedly visit the unvisited sample of minimum reachability, along the directed edges.

    `ranks` is a permutation: the sample of lowest rank wins a tie, and starts each new component.
    `samples_by_rank` is its inverse.
    Returns the ordering, and each sample's reachability and predecessor.
    """
    n_samples = len(core_distances)
    # Counting sort of the edges by source.
    offsets = np.zeros(n_samples + 2, np.int64)
    for source in sources:
        offsets[source + 2] += 1
    offsets = np.cumsum(offsets)
    edges = np.empty(len(sources), np.int64)
    for edge, source in enumerate(sources):
        check_signals(edge)
        edges[offsets[source + 1]] = edge
        offsets[source + 1] += 1

    ordering = np.empty(n_samples, np.int64)
    reachability = np.full(n_samples, np.inf)
    predecessors = np.full(n_samples, -1)
    is_visited = np.zeros(n_samples, np.bool_)
    n_visited = 0
    for rank in range(n_samples):
        if is_visited[samples_by_rank[rank]]:
            continue
        heap = [(np.inf, rank)]
        while heap:
            sample = samples_by_rank[heapq.heappop(heap)[1]]
            if is_visited[sample]:
                continue
            is_visited[sample] = True
            ordering[n_visited] = sample
            n_visited += 1
            check_signals(n_visited, 256)
            for edge in edges[offsets[sample] : offsets[sample + 1]]:
                target = targets[edge]
                distance = max(core_distances[sample], distances[edge])
                if distance < reachability[target] and not is_visited[target]:
                    reachability[target] = distance
                    predecessors[target] = sample
                    heapq.heappush(heap, (distance, ranks[target]))
    return ordering, reachability, predecessors


@register_helper
def _find_area_end(is_steep: Array, is_reversed: Array, start: int, max_non_steep: int) -> int:
    """Extend a steep area until the slope reverses or over `max_non_steep` points are not steep."""
    end = start
    for i in range(start + 1, len(is_steep)):
        if is_reversed[i] or (not is_steep[i] and i - end > max_non_steep):
            break
        if is_steep[i]:
            end = i
    return end


@register_helper
def _trim_cluster(
    plot: Array, down_area: tuple[int, int], up_area: tuple[int, int], ratio: float
) -> tuple[int, int]:
    """Trim the end of a cluster with the higher reachability to about that of the other end."""
    first = down_area[0]
    last = up_area[1]
    start_reachability = plot[first]
    end_reachability = plot[last + 1]
    if start_reachability * ratio >= end_reachability:
        while first < down_area[1] and plot[first + 1] > end_reachability:
            first += 1
    elif end_reachability * ratio >= start_reachability:
        while last > up_area[0] and plot[last - 1] > start_reachability:
            last -= 1
    return first, last


@compile_when_large(lambda plot, *_: 12 * len(plot))
def extract_xi_clusters(
    plot: Array,
    predecessors: Array,
    xi: float,
    max_non_steep: int,
    min_cluster_size: int,
    predecessor_correction: bool,
) -> tuple[Array, Array]:
    """Return each cluster's (first, last) index, nested clusters first, and the leaves' labels.

    `plot` holds the ordered reachabilities followed by infinity, and `predecessors` holds indices
    into it. `predecessor_correction` removes from the end of a cluster the samples whose
    predecessor is outside it (Schubert and Gertz).
    """
    n_samples = len(plot) - 1
    ratio = 1 - xi
    slopes = plot[:-1] / plot[1:]
    is_steep_down = slopes >= 1 / ratio
    is_steep_up = slopes <= ratio
    is_downward = slopes > 1
    is_upward = slopes < 1
    # The open steep down areas: (first, last) index, and the maximum of `plot` since each ended.
    # They are nested, so those that a higher point closes are at the top of the stack.
    down_areas = [(0, 0)][:0]  # empty lists whose types Numba can infer
    area_maxima = np.empty(n_samples)
    clusters = [(0, 0)][:0]
    index = 0
    maximum = 0.0
    while index < n_samples:
        maximum = max(maximum, plot[index])
        if not (is_steep_down[index] or is_steep_up[index]):
            index += 1
            continue
        while down_areas and (maximum == np.inf or maximum > plot[down_areas[-1][0]] * ratio):
            down_areas.pop()
        for area in range(len(down_areas)):
            area_maxima[area] = max(area_maxima[area], maximum)
        if is_steep_down[index]:
            end = _find_area_end(is_steep_down, is_upward, index, max_non_steep)
            area_maxima[len(down_areas)] = 0.0
            down_areas.append((index, end))
        else:
            end = _find_area_end(is_steep_up, is_downward, index, max_non_steep)
            for area in range(len(down_areas) - 1, -1, -1):
                if plot[end + 1] * ratio < area_maxima[area]:
                    continue
                first, last = _trim_cluster(plot, down_areas[area], (index, end), ratio)
                while (
                    predecessor_correction
                    and first < last
                    and plot[first] <= plot[last]
                    and predecessors[last] < first
                ):
                    last -= 1
                if last >= index and last - first + 1 >= min_cluster_size:
                    clusters.append((first, last))
        index = end + 1
        maximum = 0.0

    hierarchy = np.empty((len(clusters), 2), np.int64)
    labels = np.full(n_samples, -1)
    n_labels = 0
    for cluster, (first, last) in enumerate(clusters):
        hierarchy[cluster, 0] = first
        hierarchy[cluster, 1] = last
        index = last
        while index >= first and labels[index] < 0:
            index -= 1
        if index < first:
            labels[first : last + 1] = n_labels
            n_labels += 1
    return hierarchy, labels
