"""Linkage by rounds of reciprocal nearest neighbors.

Most methods are reducible: the union of two clusters is never nearer to a third than both were.
So all reciprocal pairs can merge in one round, and a cached neighbor stays valid until it merges.
When a round has too few pairs, the remaining clusters merge sequentially.
"""

import math

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, get_namespace, to_host
from gpucluster._arrays.ops import (
    assign,
    compute_prefix_sum,
    count_labels,
    count_true,
    find_nonzero,
    take,
)
from gpucluster._arrays.sampling import make_permutation
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.sums import sum_rows
from gpucluster._distance.minkowski import EUCLIDEAN, get_scale_for_squares
from gpucluster._host.agglomeration import (
    CENTROID,
    MEDIAN,
    RMS,
    WARD,
    merge_by_matrix,
    merge_by_means,
    merge_pairs,
)
from gpucluster._host.dendrogram import Merges, allocate_merges, build_linkage_matrix
from gpucluster._host.neighbor_chain import merge_by_chain
from gpucluster._kernels.cluster_state import ClusterState
from gpucluster._kernels.interface import LEAF_SIZE, ScoreMode, count_leaves
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.block_index import BlockIndex
from gpucluster._search.cells import RowRange
from gpucluster._search.ordering import sort_by_kd_tree

# One round takes about as long as this many sequential merges.
_MIN_MERGES_PER_ROUND = 100
# The nearest-neighbor chain is tried if over _MIN_CHAIN_CLUSTERS clusters remain, and would take
# over _MAX_ROUNDS rounds at the current rate.
_MIN_CHAIN_CLUSTERS = 2000
_MAX_ROUNDS = 32
# The cost of merging all clusters sequentially, in passes over the distance matrix. It is lower if
# the matrix has at most _MAX_CACHED_ROWS rows, and so fits in the CPU cache.
_SEQUENTIAL_COST = 50
_SEQUENTIAL_COST_CACHED = 15
_MAX_CACHED_ROWS = 2500
# The host shuffles this many rows in about the time of a GPU's launches.
_MAX_HOST_SHUFFLE_ROWS = 2**15


def merge_means(rows: Array, method: int) -> Merges:
    """Return the merges of Euclidean `rows`, using only each cluster's mean, size and variance."""
    clusters = _Clusters(rows, method)
    rounds = [clusters.merge_duplicates()]
    can_use_chain = True
    while clusters.n_clusters > 1:
        clusters.find_neighbors()
        if method not in (WARD, RMS):
            break
        rounds.append(clusters.merge_reciprocal())
        n_merges = len(rounds[-1].heights)
        if can_use_chain and clusters.n_clusters > max(_MIN_CHAIN_CLUSTERS, _MAX_ROUNDS * n_merges):
            rounds.append(clusters.merge_by_chain())
            if len(rounds[-1].heights):
                return _order_merges(rounds, method)
            can_use_chain = False
        if n_merges < _MIN_MERGES_PER_ROUND:
            break
    return _order_merges([*rounds, clusters.merge_sequentially()], method)


def merge_distances(distances: Array, sample_ids: Array, method: int, beta: float) -> Merges:
    """Return the merges of the samples `sample_ids`, overwriting their condensed `distances`.

    A round reads the matrix in memory order, whereas sequential merges read its columns. Locality
    is best if nearby samples are consecutive.
    """
    scale = 1.0
    if method >= CENTROID:
        if (scale := get_scale_for_squares(distances.max())) != 1:
            distances *= scale
        np.square(distances, out=distances)
    sizes = np.ones(len(sample_ids))
    partners = indices = np.arange(len(sample_ids))
    rounds = []
    while method not in (CENTROID, MEDIAN, WARD):
        neighbors, heights = merge_pairs(distances, sizes, partners, method)
        is_kept = partners >= indices
        sample_ids = sample_ids[is_kept]
        sizes = (sizes + (partners != indices) * sizes[partners])[is_kept]
        n_clusters = len(sample_ids)
        distances = distances[: math.comb(n_clusters, 2)]
        indices = np.arange(n_clusters)
        partners = np.where(neighbors[neighbors] == indices, neighbors, indices)
        lefts = np.flatnonzero(partners > indices)
        max_rounds = _SEQUENTIAL_COST if n_clusters > _MAX_CACHED_ROWS else _SEQUENTIAL_COST_CACHED
        if max_rounds * len(lefts) < n_clusters:
            break
        rounds.append(Merges(sample_ids[lefts], sample_ids[partners[lefts]], heights[lefts]))
    lefts, rights, heights = merge_by_matrix(distances, sizes, method, beta)
    merges = _order_merges(
        [*rounds, Merges(sample_ids[lefts], sample_ids[rights], heights)], method
    )
    return merges._replace(heights=merges.heights / scale)


def _order_merges(rounds: list[Merges], method: int) -> Merges:
    """Concatenate `rounds`, convert squared heights, and sort by height if `method` is monotone."""
    lefts, rights, heights = Merges.concatenate(rounds)
    heights = np.sqrt(heights) if method >= CENTROID else heights
    if method in (CENTROID, MEDIAN):
        return Merges(lefts, rights, heights)
    from scipy.cluster.hierarchy import maxdists

    # Use each subtree's maximum height, so that rounding error cannot sort a parent before a child.
    heights = maxdists(build_linkage_matrix(lefts, rights, heights))
    return Merges(lefts, rights, heights).sort_by_height()


@define_step
def merge_reciprocal_pairs(
    means: Array, clusters: ClusterState, is_ward: bool
) -> tuple[Array, ClusterState, tuple[Array, ...]]:
    """Merge each pair p < q of reciprocal nearest neighbors into p, and remove q.

    Returns the new means and state, and the fields of `Merges` on the host.
    """
    neighbors = clusters.neighbors
    indices = get_device(means).arange(means.shape[0])
    is_paired = take(neighbors, neighbors) == indices
    p = find_nonzero(is_paired & (indices < neighbors))
    q = take(neighbors, p)
    merges = _make_merges(clusters, p, q)
    sizes = take(clusters.sizes, p) + take(clusters.sizes, q)
    weights = take(clusters.sizes, q) / sizes
    differences = take(means, q) - take(means, p)
    if is_ward:
        assign(clusters.penalties, p, -0.5 / sizes)
    else:
        within = (1 - weights) * take(clusters.penalties, p) + weights * take(clusters.penalties, q)
        between = weights * (1 - weights) * sum_rows(differences * differences)
        assign(clusters.penalties, p, within + between)
    assign(means, p, take(means, p) + weights[:, None] * differences)
    assign(clusters.sizes, p, sizes)
    return *_keep_clusters(means, clusters, ~is_paired | (indices < neighbors), is_paired), merges


def _make_merges(clusters: ClusterState, p: Array, q: Array) -> Merges:
    sample_ids = clusters.sample_ids
    fields = take(sample_ids, p), take(sample_ids, q), take(clusters.min_scores, p)
    return Merges(*map(to_host, fields))


def _keep_clusters(
    means: Array, clusters: ClusterState, is_kept: Array, is_merged: Array
) -> tuple[Array, ClusterState]:
    """Remove the other clusters, and forget each neighbor that has merged."""
    xp = get_namespace(means)
    indices = find_nonzero(is_kept)
    clusters = ClusterState(*(take(field, indices) for field in clusters))
    known = xp.maximum(clusters.neighbors, 0)
    is_unknown = (clusters.neighbors < 0) | take(is_merged, known)
    remapped = take(compute_prefix_sum(xp.astype(is_kept, xp.int8)), known)
    return take(means, indices), clusters._replace(neighbors=xp.where(is_unknown, -1, remapped))


class _Clusters:
    """The active clusters, each identified by one of its samples. Scores are squared heights."""

    def __init__(self, rows: Array, method: int) -> None:
        self.device = device = get_device(rows)
        xp = device.xp
        self.method = method
        n_clusters = rows.shape[0]
        # Ties go to the lowest index. After a shuffle, evenly spaced samples still form many pairs.
        shuffle_device = HOST if n_clusters <= _MAX_HOST_SHUFFLE_ROWS else device
        sample_ids = device.put(make_permutation(n_clusters, shuffle_device))
        self.means = xp.astype(take(rows, sample_ids), xp.float64, copy=False)
        origin = to_host(fit_affine_transform(rows, 1.0).origin)
        # A random sample this large has duplicates if the average row has one.
        sample = to_host(self.means[: min(4 * math.isqrt(n_clusters), n_clusters), :])
        self._has_many_duplicates = len({row.tobytes() for row in sample}) < len(sample)
        # Means far from zero lose precision. Center the features for which subtraction is exact.
        if (abs(sample - origin).max(axis=0) < abs(origin) / 2).any():
            deviations = to_host(xp.max(xp.abs(self.means - device.put(origin)), axis=0))
            self.means -= device.put(np.where(deviations < abs(origin) / 2, origin, 0.0))
        self.state = ClusterState(
            sample_ids=sample_ids,
            sizes=device.full(n_clusters, 1.0, xp.float64),
            penalties=device.full(n_clusters, -0.5 if method == WARD else 0.0, xp.float64),
            neighbors=device.full(n_clusters, -1, xp.int64),
            min_scores=device.zeros(n_clusters, xp.float64),
        )
        self._row_range: RowRange | None = None

    @property
    def n_clusters(self) -> int:
        return int(self.means.shape[0])

    def _build_index(self, n_queries: int) -> BlockIndex:
        index = BlockIndex(self.means, EUCLIDEAN, n_queries, row_range=self._row_range)
        self._row_range = index.row_range
        return index

    def merge_duplicates(self) -> Merges:
        # Without many duplicates, the search for neighbors is fast, and shows if there are any.
        if not self._has_many_duplicates:
            self.find_neighbors()
            if float(self.device.xp.min(self.state.min_scores)) > 0:
                return Merges(*allocate_merges(0))
        xp = self.device.xp
        index = self._build_index(self.n_clusters)
        roots = index.find_nearest(index.make_self_queries(limits=0.0), 1)[1]
        roots = index.restore_order(roots[:, 0])
        # If squared differences underflow, a zero distance is not transitive.
        while count_true((ancestors := take(roots, roots)) != roots):
            roots = ancestors
        is_root = roots == self.device.arange(self.n_clusters)
        duplicates = find_nonzero(~is_root)
        merges = _make_merges(self.state, take(roots, duplicates), duplicates)
        sizes = xp.astype(count_labels(roots, self.n_clusters), xp.float64)
        penalties = self.state.penalties / xp.maximum(sizes, 1.0)
        state = self.state._replace(sizes=sizes, penalties=penalties)
        self.means, self.state = _keep_clusters(self.means, state, is_root, sizes != 1)
        return merges

    def find_neighbors(self) -> None:
        """Update `neighbors` and `min_scores` for the clusters whose neighbor is unknown (-1)."""
        state = self.state
        is_unknown = state.neighbors < 0
        unknown = find_nonzero(is_unknown)
        if unknown.shape[0] == 0:
            return
        index = self._build_index(unknown.shape[0])
        penalties = state.penalties
        if index.is_sorted:
            penalties = take(penalties, index.order)
            unknown = find_nonzero(take(is_unknown, index.order))
        score_mode = ScoreMode.QUOTIENT if self.method == WARD else ScoreMode.SUM
        targets = index.make_targets(index.order, penalties, score_mode)
        for batch in index.split_queries(unknown):
            queries = index.make_self_queries(batch, targets=targets)
            scores, neighbors = index.find_nearest(queries, 1, targets)
            # Each label is the cluster's index.
            assign(state.min_scores, queries.labels, scores[:, 0])
            assign(state.neighbors, queries.labels, neighbors[:, 0])

    def merge_reciprocal(self) -> Merges:
        is_ward = self.method == WARD
        self.means, self.state, merges = merge_reciprocal_pairs(self.means, self.state, is_ward)
        return Merges(*merges)

    def merge_sequentially(self) -> Merges:
        """Return all remaining merges, computed on the host."""
        columns = np.array(to_host(self.means).T, order="C")
        state = ClusterState(*(np.array(to_host(field)) for field in self.state))
        lefts, rights, scores = merge_by_means(columns, *state[1:], self.method)
        return Merges(state.sample_ids[lefts], state.sample_ids[rights], scores)

    def merge_by_chain(self) -> Merges:
        """Return all remaining merges, or none if a tree cannot prune the chain's searches."""
        means, order = sort_by_kd_tree(to_host(self.means), LEAF_SIZE)
        sample_ids, sizes, penalties = (to_host(field)[order] for field in self.state[:3])
        n_leaves = count_leaves(self.n_clusters, LEAF_SIZE)
        lefts, rights, scores = merge_by_chain(
            np.array(means), sizes, penalties, n_leaves, self.method
        )
        return Merges(sample_ids[lefts], sample_ids[rights], scores)
