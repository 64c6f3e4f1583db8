"""Ward and rms linkage by a nearest-neighbor chain (Murtagh, 1983), in a bounding-box tree.

For data with few reciprocal pairs at a time, such as points with increasing spacing. Clusters are
stored in the order of the tree's leaves. A union overwrites one of the two merged clusters, and
the other is marked inactive by an infinite penalty.
"""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper
from gpucluster._host.agglomeration import WARD, merge_clusters
from gpucluster._host.dendrogram import allocate_merges
from gpucluster._kernels.interface import LEAF_SIZE

_N_SAMPLED_QUERIES = 32
# The cost of scanning one cluster in a leaf, relative to scanning one in `merge_by_means`.
_LEAF_SCAN_COST = 8


@register_helper
def _compute_score(rdist: float, penalty_p: float, penalty_q: float, method: int) -> float:
    return rdist / -(penalty_p + penalty_q) if method == WARD else rdist + (penalty_p + penalty_q)


@register_helper
def _update_node(
    node: int, means: Array, penalties: Array, boxes: Array, min_penalties: Array
) -> None:
    """Recompute the bounding box and the minimum penalty of the active clusters under `node`."""
    n_leaves = len(boxes) // 2
    if node < n_leaves:
        left = 2 * node
        right = left + 1
        min_penalties[node] = min(min_penalties[left], min_penalties[right])
        for feature in range(means.shape[1]):
            boxes[node, 0, feature] = min(boxes[left, 0, feature], boxes[right, 0, feature])
            boxes[node, 1, feature] = max(boxes[left, 1, feature], boxes[right, 1, feature])
        return
    min_penalties[node] = np.inf
    for feature in range(means.shape[1]):
        boxes[node, 0, feature] = np.inf
        boxes[node, 1, feature] = -np.inf
    start = (node - n_leaves) * LEAF_SIZE
    for i in range(start, min(start + LEAF_SIZE, len(means))):
        if penalties[i] < np.inf:
            min_penalties[node] = min(min_penalties[node], penalties[i])
            for feature in range(means.shape[1]):
                boxes[node, 0, feature] = min(boxes[node, 0, feature], means[i, feature])
                boxes[node, 1, feature] = max(boxes[node, 1, feature], means[i, feature])


@register_helper
def _find_nearest(
    query: int,
    preferred: int,
    means: Array,
    penalties: Array,
    boxes: Array,
    min_penalties: Array,
    method: int,
) -> tuple[int, float, int]:
    """Return the nearest cluster (`preferred` in a tie), its score, and the leaf scan count."""
    n_leaves = len(boxes) // 2
    best_index = -1
    best_score = np.inf
    n_scanned = 0
    # Search the leaf that contains `query`, then the sibling subtree of each of its ancestors.
    ancestor = node = root = n_leaves + query // LEAF_SIZE
    while True:
        rdist = 0.0
        for feature in range(means.shape[1]):
            x = means[query, feature]
            rdist += max(boxes[node, 0, feature] - x, x - boxes[node, 1, feature], 0.0) ** 2
        is_candidate = (
            min_penalties[node] < np.inf
            and _compute_score(rdist, penalties[query], min_penalties[node], method) <= best_score
        )
        if is_candidate and node < n_leaves:
            node = 2 * node
            continue
        start = (node - n_leaves) * LEAF_SIZE
        for i in range(start, min(start + LEAF_SIZE, len(means)) if is_candidate else start):
            if i != query and penalties[i] < np.inf:
                rdist = 0.0
                for feature in range(means.shape[1]):
                    rdist += (means[i, feature] - means[query, feature]) ** 2
                score = _compute_score(rdist, penalties[query], penalties[i], method)
                if score < best_score or (score == best_score and i == preferred):
                    best_index = i
                    best_score = score
        n_scanned += is_candidate
        while node != root and node % 2 == 1:
            node //= 2
        if node != root:
            node += 1
        elif ancestor == 1:
            return best_index, best_score, n_scanned
        else:
            node = root = ancestor ^ 1
            ancestor //= 2


@compile_when_large(lambda means, *_: 600 * means.size)
def merge_by_chain(
    means: Array, sizes: Array, penalties: Array, n_leaves: int, method: int
) -> tuple[Array, ...]:
    """Return the fields of `Merges`, as `merge_by_means` does; empty if the tree cannot prune."""
    n_clusters = len(sizes)
    lefts, rights, heights = allocate_merges(n_clusters - 1)
    boxes = np.empty((2 * n_leaves, 2, means.shape[1]))
    min_penalties = np.empty(2 * n_leaves)
    for node in range(2 * n_leaves - 1, 0, -1):
        _update_node(node, means, penalties, boxes, min_penalties)
    n_scanned = 0
    for i in range(_N_SAMPLED_QUERIES):
        query = i * n_clusters // _N_SAMPLED_QUERIES
        n_scanned += _find_nearest(query, -1, means, penalties, boxes, min_penalties, method)[2]
    if n_scanned * LEAF_SIZE * _LEAF_SCAN_COST > _N_SAMPLED_QUERIES * n_clusters:
        return lefts[:0], rights[:0], heights[:0]

    chain = [0]
    merge = p = 0
    while merge < n_clusters - 1:
        # Rounding error can push a cluster onto the chain twice, so an entry may be inactive.
        while chain and penalties[chain[-1]] == np.inf:
            chain.pop()
        if not chain:
            chain.append(p)
        previous = chain[-2] if len(chain) > 1 else -1
        nearest, score, _ = _find_nearest(
            chain[-1], previous, means, penalties, boxes, min_penalties, method
        )
        if nearest != previous:
            chain.append(nearest)
            continue
        p = chain.pop()
        q = chain.pop()
        p, q = (p, q) if sizes[p] >= sizes[q] else (q, p)
        lefts[merge] = p
        rights[merge] = q
        heights[merge] = score
        merge += 1
        check_signals(merge, 1024 * means.shape[1])

        merge_clusters(p, q, means, sizes, penalties, method)
        penalties[q] = np.inf
        node_p = n_leaves + p // LEAF_SIZE
        node_q = n_leaves + q // LEAF_SIZE
        while node_p:
            _update_node(node_p, means, penalties, boxes, min_penalties)
            if node_q != node_p:
                _update_node(node_q, means, penalties, boxes, min_penalties)
            node_p //= 2
            node_q //= 2
    return lefts, rights, heights
