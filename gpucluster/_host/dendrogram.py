"""SciPy's linkage matrix: row i is (left node, right node, height, size) of node n_samples + i."""

from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper
from gpucluster._host.union_find import find_root

_PREFETCHED_MERGES = 256


class Merges(NamedTuple):
    """A sequence of merges. Each cluster is identified by the index of any one of its samples."""

    lefts: Array
    rights: Array
    heights: Array

    @classmethod
    def concatenate(cls, chunks: list["Merges"]) -> "Merges":
        return cls(*map(np.concatenate, zip(allocate_merges(0), *chunks, strict=True)))

    def sort_by_height(self) -> "Merges":
        order = np.argsort(self.heights, kind="stable")
        return Merges(*(field[order] for field in self))


@register_helper
def allocate_merges(n_merges: int) -> tuple[Array, Array, Array]:
    """Return uninitialized arrays for the fields of `Merges`."""
    return np.empty(n_merges, np.int64), np.empty(n_merges, np.int64), np.empty(n_merges)


@compile_when_large(lambda lefts, *_: 8 * len(lefts))
def build_linkage_matrix(lefts: Array, rights: Array, heights: Array) -> Array:
    """Return the linkage matrix that results from applying `Merges` in order."""
    n_samples = len(lefts) + 1
    linkage = np.empty((n_samples - 1, 4))
    # Each sample's parent, and a root's size and node, which then share a cache line.
    sets = np.zeros((n_samples, 4), np.int64)
    parents = sets[:, 0]
    sizes = sets[:, 1]
    nodes = sets[:, 2]
    for sample in range(n_samples):
        parents[sample] = sample
        sizes[sample] = 1
        nodes[sample] = sample
    for merge in range(n_samples - 1):
        check_signals(merge)
        if merge % _PREFETCHED_MERGES == 0:
            # These reads are independent, so their cache misses overlap. The sum keeps them.
            for ahead in range(merge, min(merge + _PREFETCHED_MERGES, n_samples - 1)):
                sets[0, 3] += parents[parents[lefts[ahead]]] ^ parents[parents[rights[ahead]]]
        smaller = find_root(parents, lefts[merge])
        larger = find_root(parents, rights[merge])
        if sizes[smaller] > sizes[larger]:
            smaller, larger = larger, smaller
        parents[smaller] = larger
        sizes[larger] += sizes[smaller]
        linkage[merge, 0] = min(nodes[smaller], nodes[larger])
        linkage[merge, 1] = max(nodes[smaller], nodes[larger])
        linkage[merge, 2] = heights[merge]
        linkage[merge, 3] = sizes[larger]
        nodes[larger] = n_samples + merge
    return linkage


@compile_when_large(lambda linkage, is_applied: 5 * len(linkage))
def cut_linkage(linkage: Array, is_applied: Array) -> Array:
    """Return the labels after the merges in `is_applied`, numbered in order of first sample."""
    n_samples = len(linkage) + 1
    roots = np.arange(2 * n_samples - 1)
    for merge in range(n_samples - 2, -1, -1):
        check_signals(merge)
        if is_applied[merge]:
            roots[int(linkage[merge, 0])] = roots[int(linkage[merge, 1])] = roots[n_samples + merge]
    labels = np.empty(n_samples, np.int64)
    root_labels = np.full(2 * n_samples - 1, -1)
    n_clusters = 0
    for sample in range(n_samples):
        if root_labels[roots[sample]] < 0:
            root_labels[roots[sample]] = n_clusters
            n_clusters += 1
        labels[sample] = root_labels[roots[sample]]
    return labels
