"""The minimum spanning tree, by Borůvka rounds that find the nearest row with another label."""

import math

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.ops import assign, find_nonzero, scatter, take
from gpucluster._arrays.sorting import argsort_lexically, invert_permutation
from gpucluster._arrays.steps import define_step
from gpucluster._host.dendrogram import Merges
from gpucluster._host.union_find import find_components
from gpucluster._kernels.interface import OutgoingEdges
from gpucluster._search.index import Index, list_positions
from gpucluster._search.outgoing_edges import find_min_scores


def build_spanning_forest(
    index: Index, core_rdists: Array | None = None, limit: float = math.inf
) -> Merges:
    """Return the forest's edges between positions, with their scores, on the index's device.

    An edge's score is the maximum of its rdist and its rows' `core_rdists`. Edges with a score
    above `limit` are omitted. Without `core_rdists`, tied edges rank by `_compute_edge_keys`, so
    the forest does not depend on the index's order, which differs between devices.
    """
    penalties = index.apply_min_rdist(core_rdists)
    # Canonical searches break ties by original index, so they must visit every tied edge.
    is_canonical = core_rdists is None
    edges = _allocate_edges(index, penalties, is_canonical)
    targets = (
        index.make_targets()
        if is_canonical
        else index.make_targets(penalties=penalties, by_position=True)
    )
    n_components = index.n_samples
    labels = get_device(index.order).arange(n_components)
    rounds = [(labels[:0], labels[:0], edges.scores[:0])]
    while n_components > 1:
        targets = index.relabel_targets(targets, labels)
        min_scores = find_min_scores(index, targets, edges, n_components, limit)
        labels, new_edges = contract_min_edges(labels, edges, min_scores)
        if (n_merges := new_edges[0].shape[0]) == 0:
            break
        rounds.append(new_edges)
        n_components -= n_merges
    return Merges(*map(get_namespace(labels).concat, zip(*rounds, strict=True)))


def _allocate_edges(index: Index, penalties: Array | None, is_canonical: bool) -> OutgoingEdges:
    device = get_device(index.order)
    xp = device.xp
    n_samples = index.n_samples
    k = index.max_cheap_k
    return OutgoingEdges(
        scores=(
            device.zeros(n_samples, xp.float64)
            if penalties is None
            else xp.asarray(penalties, copy=True)
        ),
        neighbors=device.full(n_samples, -1, xp.int64),
        cached_scores=device.empty((n_samples, k), xp.float64) if k > 1 else None,
        cached_neighbors=device.empty((n_samples, k), xp.int64) if k > 1 else None,
        order=index.order if is_canonical else None,
        positions=invert_permutation(index.order) if is_canonical else None,
    )


@define_step
def contract_min_edges(
    labels: Array, edges: OutgoingEdges, min_scores: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Merge the components along their minimum edges. Return the labels and the forest's edges."""
    device = get_device(labels)
    xp = device.xp
    n_samples = labels.shape[0]
    n_components = min_scores.shape[0]
    # Of each component's outgoing edges with the minimum score, select that of lowest key.
    keys = candidates = find_nonzero(
        (edges.neighbors >= 0) & (edges.scores == take(min_scores, labels))
    )
    components = take(labels, candidates)
    if edges.order is not None:
        neighbor_indices = take(edges.order, take(edges.neighbors, candidates))
        keys = _compute_edge_keys(take(edges.order, candidates), neighbor_indices, n_samples)
    min_keys = device.full(n_components, n_samples * n_samples, xp.int64)
    scatter("minimum", min_keys, components, keys)
    selected = find_nonzero(keys == take(min_keys, components))
    sources = device.full(n_components, -1, xp.int64)
    assign(sources, take(components, selected), take(candidates, selected))
    sources = take(sources, find_nonzero(sources >= 0))
    neighbors = take(edges.neighbors, sources)
    # Tied edges can form a cycle, from which any one may be dropped.
    merged_labels, is_forest_edge = find_components(
        n_components, to_host(take(labels, sources)), to_host(take(labels, neighbors))
    )
    sources = take(sources, find_nonzero(device.put(is_forest_edge)))
    forest_edges = sources, take(edges.neighbors, sources), take(edges.scores, sources)
    return take(device.put(merged_labels), labels), forest_edges


def _compute_edge_keys(lefts: Array, rights: Array, n_samples: int) -> Array:
    """Rank edges by their lower original index, then by their higher."""
    xp = get_namespace(lefts)
    return xp.minimum(lefts, rights) * n_samples + xp.maximum(lefts, rights)


def build_spanning_tree(index: Index, core_rdists: Array | None = None) -> Merges:
    """Return the tree's edges between original indices, by ascending distance, on the host.

    Disconnected components of a sparse matrix are joined at an infinite distance.
    """
    lefts, rights, scores = build_spanning_forest(index, core_rdists)
    xp = get_namespace(scores)
    lefts = take(index.order, lefts)
    rights = take(index.order, rights)
    order = xp.argsort(scores, stable=core_rdists is not None)
    scores = take(scores, order)
    if core_rdists is None and scores.shape[0] > 1:
        is_tied = xp.zeros_like(scores, dtype=xp.bool)
        is_tied[1:] = equals_previous = scores[1:] == scores[:-1]
        is_tied[:-1] |= equals_previous
        tied = list_positions(is_tied, None)
        edges = take(order, tied)
        keys = _compute_edge_keys(take(lefts, edges), take(rights, edges), index.n_samples)
        assign(order, tied, take(edges, argsort_lexically(take(scores, tied), keys)))
    tree = Merges(to_host(take(lefts, order)), to_host(take(rights, order)), to_host(scores))
    if len(tree.lefts) < index.n_samples - 1:
        labels, _ = find_components(index.n_samples, tree.lefts, tree.rights)
        _, roots = np.unique(labels, return_index=True)
        bridges = Merges(roots[:-1], roots[1:], np.full(len(roots) - 1, np.inf))
        tree = Merges.concatenate([tree, bridges])
    return tree._replace(heights=index.metric.convert_to_distance(tree.heights))
