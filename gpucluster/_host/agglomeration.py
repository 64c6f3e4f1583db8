"""Agglomerative clustering that repeatedly merges the closest pair of clusters.

Each cluster caches its nearest neighbor. After that neighbor merges, the cached distance is still
a lower bound, so it is recomputed only if it becomes the global minimum (Müllner, "Modern
hierarchical, agglomerative clustering algorithms", 2011).
"""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper
from gpucluster._host.dendrogram import allocate_merges

METHODS = ("single", "complete", "average", "weighted", "centroid", "median", "ward", "rms")
SINGLE, COMPLETE, AVERAGE, WEIGHTED, CENTROID, MEDIAN, WARD, RMS = range(8)

_UNKNOWN = -1


@register_helper
def _find_argmin(values: Array) -> int:
    """Argmin of non-negative floats. They order as their bits do, and integer minima vectorize."""
    bits = values.view(np.int64)
    best_index = 0
    min_bits = bits[0]
    for start in range(0, len(bits), 256):
        block = bits[start : start + 256]
        block_min = min_bits
        for i in range(len(block)):
            block_min = min(block_min, block[i])
        if block_min < min_bits:
            best_index = start
            min_bits = block_min
    while bits[best_index] != min_bits:
        best_index += 1
    return best_index


@register_helper
def get_row_offset(n_rows: int, i: int) -> int:
    """Return `offset` such that entry (i, j > i) of a condensed matrix is at `offset + j`."""
    return i * (2 * n_rows - i - 3) // 2 - 1


@register_helper
def get_condensed_index(n_rows: int, i: int, j: int) -> int:
    """Return the index of entry (i, j) in a condensed matrix, for `i` and `j` in either order."""
    return get_row_offset(n_rows, min(i, j)) + max(i, j)


@register_helper
def _get_condensed_row(distances: Array, n_rows: int, i: int) -> Array:
    """Return a view of the entries (i, j > i) of the condensed `distances`."""
    return distances[get_row_offset(n_rows, i) + i + 1 : get_row_offset(n_rows, i) + n_rows]


@register_helper
def _apply_lance_williams(
    method: int,
    beta: float,
    d_kp: float,
    d_kq: float,
    d_pq: float,
    n_p: float,
    n_q: float,
    n_k: float,
) -> float:
    """Return the distance from cluster k to the union of p and q, from distances and sizes."""
    if method == SINGLE:
        return min(d_kp, d_kq)
    if method == COMPLETE:
        return max(d_kp, d_kq)
    if method == WARD:
        distance = ((n_p + n_k) * d_kp + (n_q + n_k) * d_kq - n_k * d_pq) / (n_p + n_q + n_k)
    elif method in (WEIGHTED, MEDIAN):
        distance = (d_kp + d_kq) / 2 + (beta * d_pq if method == MEDIAN else 0.0)
    else:
        distance = (n_p * d_kp + n_q * d_kq) / (n_p + n_q)
        distance -= n_p * n_q * d_pq / (n_p + n_q) ** 2 if method == CENTROID else 0.0
    # For a monotone method, rounding error must not make the result less than d_pq.
    return max(distance, 0.0 if method in (CENTROID, MEDIAN) else d_pq)


@register_helper
def _combine_distances(method: int, d_kp: float, d_kq: float, n_p: float, n_q: float) -> float:
    """Apply the Lance-Williams formula of a `method` that depends on neither d_pq nor n_k."""
    return _apply_lance_williams(method, 0.0, d_kp, d_kq, 0.0, n_p, n_q, 0.0)


@compile_when_large(lambda distances, *_: 6 * len(distances))
def merge_by_matrix(distances: Array, sizes: Array, method: int, beta: float) -> tuple[Array, ...]:
    """Return the fields of `Merges`, overwriting the condensed `distances`.

    For `method >= CENTROID`, distances and heights are squared. The neighbor of cluster i is
    searched only among j > i, whose distances are contiguous in memory.
    """
    n_clusters = len(sizes)
    lefts, rights, heights = allocate_merges(n_clusters - 1)
    neighbors = np.full(n_clusters, _UNKNOWN)
    min_distances = np.zeros(n_clusters)
    min_distances[-1] = np.inf
    active = np.arange(n_clusters)
    n_scans = 0
    d_kp = np.empty(n_clusters)
    d_kq = np.empty(n_clusters)
    for merge in range(n_clusters - 1):
        check_signals(merge, 8 * n_clusters)
        p = _find_argmin(min_distances)
        while neighbors[p] == _UNKNOWN:
            check_signals(n_scans := n_scans + 1, n_clusters)
            row = _get_condensed_row(distances, n_clusters, p)
            offset = _find_argmin(row)
            neighbors[p] = p + 1 + offset
            min_distances[p] = row[offset]
            p = _find_argmin(min_distances)
        lefts[merge] = p
        rights[merge] = q = neighbors[p]
        heights[merge] = d_pq = min_distances[p]

        # The union is stored at q > p, so the last cluster stays active and ends every row.
        n_active = n_clusters - merge - 1
        for i in range(np.searchsorted(active[: n_active + 1], p), n_active):
            active[i] = active[i + 1]
        for start in range(0, n_active, 512):
            block = active[start : min(start + 512, n_active)]
            # Column reads miss the cache. In a loop of loads only, many misses overlap.
            for i in range(len(block)):
                d_kp[i] = distances[get_condensed_index(n_clusters, block[i], p)]
                d_kq[i] = distances[get_condensed_index(n_clusters, block[i], q)]
            for i in range(len(block)):
                k = block[i]
                if k == q:
                    continue
                distance = _apply_lance_williams(
                    method, beta, d_kp[i], d_kq[i], d_pq, sizes[p], sizes[q], sizes[k]
                )
                distances[get_condensed_index(n_clusters, k, q)] = distance
                if k < p:
                    distances[get_row_offset(n_clusters, k) + p] = np.inf
                if k < q and distance <= min_distances[k]:
                    neighbors[k] = q
                    min_distances[k] = distance
                elif neighbors[k] == p or neighbors[k] == q:
                    neighbors[k] = _UNKNOWN
        sizes[q] += sizes[p]
        min_distances[p] = np.inf
        neighbors[q] = _UNKNOWN
        min_distances[q] = 0.0 if q < n_clusters - 1 else np.inf
    return lefts, rights, heights


@compile_when_large(lambda distances, *_: 6 * len(distances))
def merge_pairs(
    distances: Array, sizes: Array, partners: Array, method: int
) -> tuple[Array, Array]:
    """Merge each cluster i with `partners[i]`, which may be i, in one pass over `distances`.

    The smaller condensed matrix overwrites the start of `distances`. Returns each new cluster's
    nearest neighbor and the distance to it. `method` must not depend on a pair's inner distance.
    """
    n_clusters = len(sizes)
    kept = np.flatnonzero(partners >= np.arange(n_clusters))
    pair_lefts = np.flatnonzero(partners > np.arange(n_clusters))
    neighbors = np.zeros(len(kept), np.int64)
    min_distances = np.full(len(kept), np.inf)
    merged = np.empty(n_clusters)
    n_written = 0
    for cluster in range(len(kept) - 1):
        check_signals(cluster, 4 * n_clusters)
        p = kept[cluster]
        q = partners[p]
        # Combine rows p and q into `merged`, then combine the columns of each later pair (r, s).
        source = _get_condensed_row(distances, n_clusters, p)
        row = merged[p + 1 :]
        for i in range(len(source)):
            row[i] = source[i]
        if q > p:
            for k in range(p + 1, q):
                d_kq = distances[get_row_offset(n_clusters, k) + q]
                merged[k] = _combine_distances(method, merged[k], d_kq, sizes[p], sizes[q])
            source = _get_condensed_row(distances, n_clusters, q)
            row = merged[q + 1 :]
            for i in range(len(source)):
                row[i] = _combine_distances(method, row[i], source[i], sizes[p], sizes[q])
        for r in pair_lefts[np.searchsorted(pair_lefts, p + 1) :]:
            s = partners[r]
            merged[r] = _combine_distances(method, merged[r], merged[s], sizes[r], sizes[s])

        later_clusters = kept[cluster + 1 :]
        later_distances = min_distances[cluster + 1 :]
        later_neighbors = neighbors[cluster + 1 :]
        row = distances[n_written : n_written + len(later_clusters)]
        n_written += len(later_clusters)
        for i in range(len(later_clusters)):
            row[i] = merged[np.uint64(later_clusters[i])]
        for i in range(len(later_clusters)):
            is_nearer = row[i] < later_distances[i]
            later_neighbors[i] = cluster if is_nearer else later_neighbors[i]
            later_distances[i] = row[i] if is_nearer else later_distances[i]
        nearest = _find_argmin(row)
        if row[nearest] < min_distances[cluster]:
            neighbors[cluster] = cluster + 1 + nearest
            min_distances[cluster] = row[nearest]
    return neighbors, min_distances


@register_helper
def _fill_scores(query: int, columns: Array, penalties: Array, method: int, scores: Array) -> None:
    """Set `scores[j]` to the squared linkage distance from cluster `query` to cluster j."""
    scores[:] = 0
    n_unrolled = len(columns) // 4 * 4
    # Unrolled by 4, because a pass over `scores` costs as much as reading one feature.
    for feature in range(0, n_unrolled, 4):
        y0 = columns[feature]
        y1 = columns[feature + 1]
        y2 = columns[feature + 2]
        y3 = columns[feature + 3]
        x0 = y0[query]
        x1 = y1[query]
        x2 = y2[query]
        x3 = y3[query]
        for j in range(len(scores)):
            score = scores[j] + (y0[j] - x0) ** 2 + (y1[j] - x1) ** 2
            scores[j] = score + (y2[j] - x2) ** 2 + (y3[j] - x3) ** 2
    for feature in range(n_unrolled, len(columns)):
        column = columns[feature]
        value = column[query]
        for j in range(len(scores)):
            scores[j] += (column[j] - value) ** 2
    penalty = penalties[query]
    if method == WARD:
        for j in range(len(scores)):
            scores[j] /= -(penalty + penalties[j])
    elif method == RMS:
        for j in range(len(scores)):
            scores[j] += penalty + penalties[j]
    scores[query] = np.inf


@register_helper
def merge_clusters(
    p: int, q: int, means: Array, sizes: Array, penalties: Array, method: int
) -> None:
    """Overwrite the mean, size and penalty of cluster `p` with those of its union with `q`."""
    weight = 0.5 if method == MEDIAN else sizes[q] / (sizes[p] + sizes[q])
    rdist = 0.0
    for feature in range(means.shape[1]):
        difference = means[q, feature] - means[p, feature]
        means[p, feature] += weight * difference
        rdist += difference * difference
    sizes[p] += sizes[q]
    if method == WARD:
        penalties[p] = -0.5 / sizes[p]
    else:
        within = (1 - weight) * penalties[p] + weight * penalties[q]
        penalties[p] = within + weight * (1 - weight) * rdist


@compile_when_large(lambda columns, *_: 2 * (len(columns) + 3) * columns.shape[1] ** 2)
def merge_by_means(
    columns: Array, sizes: Array, penalties: Array, neighbors: Array, min_scores: Array, method: int
) -> tuple[Array, ...]:
    """Return the fields of `Merges`, with squared heights. Every array argument is overwritten.

    `columns` holds the means, as (n_features, n_clusters). `penalties` is -1 / (2 * size) for
    Ward, and the mean squared distance to the mean for rms. If `neighbors[i]` is negative, the
    neighbor is unknown and `min_scores[i]` is a lower bound.
    """
    n_clusters = len(sizes)
    lefts, rights, heights = allocate_merges(n_clusters - 1)
    cluster_ids = np.arange(n_clusters)
    scores = np.empty(n_clusters)
    n_scans = 0
    for merge in range(n_clusters - 1):
        last = n_clusters - merge - 1
        p = _find_argmin(min_scores[: last + 1])
        check_signals(merge, columns.size)
        while neighbors[p] < 0:
            check_signals(n_scans := n_scans + 1, columns.size)
            _fill_scores(p, columns, penalties, method, scores[: last + 1])
            neighbors[p] = _find_argmin(scores[: last + 1])
            min_scores[p] = scores[neighbors[p]]
            p = _find_argmin(min_scores[: last + 1])
        heights[merge] = min_scores[p]
        q = max(p, neighbors[p])
        p = min(p, neighbors[p])
        lefts[merge] = cluster_ids[p]
        rights[merge] = cluster_ids[q]

        merge_clusters(p, q, columns.T, sizes, penalties, method)
        # The last cluster moves to q, so that scans stay contiguous.
        for feature in range(len(columns)):
            columns[feature, q] = columns[feature, last]
        sizes[q] = sizes[last]
        penalties[q] = penalties[last]
        cluster_ids[q] = cluster_ids[last]
        neighbors[q] = neighbors[last]
        min_scores[q] = min_scores[last]

        _fill_scores(p, columns, penalties, method, scores[:last])
        for j in range(last):
            cached = neighbors[j]
            is_nearer = scores[j] <= min_scores[j]
            remapped = (
                _UNKNOWN if (cached == p) | (cached == q) else q if cached == last else cached
            )
            neighbors[j] = p if is_nearer else remapped
            min_scores[j] = scores[j] if is_nearer else min_scores[j]
        neighbors[p] = _find_argmin(scores[:last])
        min_scores[p] = scores[neighbors[p]]
    return lefts, rights, heights
