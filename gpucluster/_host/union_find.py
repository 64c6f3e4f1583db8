"""Union-find (disjoint sets)."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper


@register_helper
def find_root(parents: Array, member: int) -> int:
    """Return the root of the set that contains `member`, with path halving."""
    while parents[member] != member:
        parents[member] = parents[parents[member]]
        member = parents[member]
    return member


@register_helper
def unite_sets(parents: Array, left: int, right: int) -> bool:
    """Unite the sets of `left` and `right` under the lower root. Return whether they differed."""
    left = find_root(parents, left)
    right = find_root(parents, right)
    parents[max(left, right)] = min(left, right)
    return left != right


@register_helper
def label_sets(parents: Array) -> int:
    """Overwrite the `parents` of `unite_sets` with labels, in order of root. Return their count."""
    n_sets = 0
    for member in range(len(parents)):
        if parents[member] == member:
            parents[member] = n_sets
            n_sets += 1
        else:  # a parent precedes its children, so its entry already holds the label
            parents[member] = parents[parents[member]]
    return n_sets


@compile_when_large(lambda n_nodes, lefts, rights: n_nodes + 4 * len(lefts))
def find_components(n_nodes: int, lefts: Array, rights: Array) -> tuple[Array, Array]:
    """Find the connected components of the graph with edges `(lefts[i], rights[i])`.

    Returns each node's component, numbered in order of lowest node, and a mask of the edges that
    united two components.
    """
    parents = np.arange(n_nodes)
    is_tree_edge = np.empty(len(lefts), np.bool_)
    for edge in range(len(lefts)):
        check_signals(edge)
        is_tree_edge[edge] = unite_sets(parents, lefts[edge], rights[edge])
    label_sets(parents)
    return parents, is_tree_edge
