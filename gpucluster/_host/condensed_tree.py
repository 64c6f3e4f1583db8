"""HDBSCAN's condensed tree (Campello, Moulavi and Sander, 2013), and cluster selection.

A level (the paper's lambda) is 1 / distance. Cluster 0 is the root, and a parent precedes its
children.
"""

from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper


class CondensedTree(NamedTuple):
    # One entry per cluster.
    parents: Array
    births: Array
    deaths: Array  # the last finite level at which the cluster loses samples
    sizes: Array
    stabilities: Array
    # One entry per sample: the last cluster that contains it, and the level at which it leaves.
    sample_clusters: Array
    levels: Array


@compile_when_large(lambda linkage, min_cluster_size: 30 * len(linkage))
def condense_tree(linkage: Array, min_cluster_size: int) -> tuple[Array, ...]:
    """Return the fields of a `CondensedTree`.

    Connected merges of equal height are treated as one multiway split, so the result does not
    depend on the order of ties.
    """
    n_samples = len(linkage) + 1
    # For each split: its children with at least min_cluster_size samples, and their total size.
    n_large_children = np.zeros(n_samples - 1, np.int64)
    n_large_samples = np.zeros(n_samples - 1, np.int64)
    is_split_root = np.ones(n_samples - 1, np.bool_)
    for merge in range(n_samples - 1):
        check_signals(merge)
        for side in range(2):
            child = int(linkage[merge, side]) - n_samples
            if child >= 0 and linkage[child, 2] == linkage[merge, 2]:
                is_split_root[child] = False
                n_large_children[merge] += n_large_children[child]
                n_large_samples[merge] += n_large_samples[child]
            elif child >= 0 and linkage[child, 3] >= min_cluster_size:
                n_large_children[merge] += 1
                n_large_samples[merge] += int(linkage[child, 3])

    max_clusters = 2 * (n_samples // min_cluster_size) + 1
    parents = np.zeros(max_clusters, np.int64)
    sizes = np.full(max_clusters, n_samples)
    births = np.zeros(max_clusters)
    deaths = np.zeros(max_clusters)
    stabilities = np.zeros(max_clusters)
    node_clusters = np.zeros(2 * n_samples - 1, np.int64)
    exit_levels = np.full(2 * n_samples - 1, -1.0)  # negative until the node leaves its cluster
    n_clusters = 1
    for merge in range(n_samples - 2, -1, -1):
        check_signals(merge)
        cluster = node_clusters[n_samples + merge]
        exit_level = exit_levels[n_samples + merge]
        level = 1 / linkage[merge, 2] if linkage[merge, 2] > 0 else np.inf
        if exit_level < 0 and is_split_root[merge]:
            n_remaining = n_large_samples[merge] if n_large_children[merge] == 1 else 0
            stabilities[cluster] += (linkage[merge, 3] - n_remaining) * (level - births[cluster])
            deaths[cluster] = level if level < np.inf else deaths[cluster]
        for side in range(2):
            node = int(linkage[merge, side])
            child = node - n_samples
            node_clusters[node] = cluster
            exit_levels[node] = exit_level
            if exit_level >= 0:
                continue
            if child >= 0 and not is_split_root[child]:
                n_large_children[child] = n_large_children[merge]
            elif child < 0 or linkage[child, 3] < min_cluster_size:
                exit_levels[node] = level
            elif n_large_children[merge] > 1:
                parents[n_clusters] = cluster
                births[n_clusters] = level
                sizes[n_clusters] = int(linkage[child, 3])
                node_clusters[node] = n_clusters
                n_clusters += 1
    return (
        parents[:n_clusters],
        births[:n_clusters],
        deaths[:n_clusters],
        sizes[:n_clusters],
        stabilities[:n_clusters],
        node_clusters[:n_samples],
        exit_levels[:n_samples],
    )


@compile_when_large(lambda parents, *_: 4 * len(parents))
def select_excess_of_mass(parents: Array, stabilities: Array, is_allowed: Array) -> Array:
    """Select each allowed cluster that is at least as stable as the best set of its descendants."""
    descendant_stabilities = np.zeros(len(parents))
    is_selected = np.zeros(len(parents), np.bool_)
    for cluster in range(len(parents) - 1, -1, -1):
        # The tolerance of 1e-12 prevents the summation order from breaking a tie.
        is_stable = stabilities[cluster] >= descendant_stabilities[cluster] * (1 - 1e-12)
        is_selected[cluster] = is_allowed[cluster] and is_stable
        descendant_stabilities[parents[cluster]] += (
            stabilities[cluster] if is_selected[cluster] else descendant_stabilities[cluster]
        )
    return is_selected


@register_helper
def _find_highest_ancestors(parents: Array, is_selected: Array) -> Array:
    ancestors = np.full(len(parents), -1)
    for cluster in range(len(parents)):
        ancestor = ancestors[parents[cluster]]
        ancestors[cluster] = cluster if ancestor < 0 and is_selected[cluster] else ancestor
    return ancestors


@compile_when_large(lambda parents, *_: 6 * len(parents))
def find_selected_ancestors(
    parents: Array, births: Array, is_selected: Array, epsilon: float, allow_root: bool
) -> Array:
    """Return each cluster's highest selected ancestor (itself included), or -1 if it has none.

    A selected cluster that split off at a distance below `epsilon` is replaced by its parent.
    """
    is_kept = _find_highest_ancestors(parents, is_selected) == np.arange(len(parents))
    for cluster in range(len(parents) - 1, 0, -1):
        if is_kept[cluster] and births[cluster] * epsilon > 1 and (allow_root or parents[cluster]):
            is_kept[parents[cluster]] = True
    return _find_highest_ancestors(parents, is_kept)
