"""Bisecting k-means: repeatedly split the cluster of largest sum of squares by 2-means."""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Dataset
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.memory import take_rows
from gpucluster._arrays.ops import find_nonzero, take
from gpucluster._arrays.sampling import draw_weighted
from gpucluster._arrays.sums import compute_repeatable_sum
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._host.dendrogram import Merges
from gpucluster._search.centroids import sum_by_host_labels
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    assign_labels,
    compute_cluster_sums,
    run_lloyd,
)


class _Leaf(NamedTuple):
    indices: Array
    rows: Array
    mean: Array  # float64, (1, n_features)


def run_bisecting(
    rows: Array, max_clusters: int, min_height: float, generator: np.random.Generator
) -> Merges:
    """Return the splits as merges. A split's height is the root of the cluster's sum of squares."""
    device = get_device(rows)
    data = Dataset.from_array(rows, None)
    context = LloydContext.from_dataset(data)
    # Entries of minus the sum of squares, a tie-breaking ID, the leaf and its samples' costs.
    heap: list[tuple[float, int, _Leaf, Array]] = []
    leaf_ids = itertools.count()

    def push_leaf(leaf: _Leaf) -> Array:
        """Return the index of a sample that represents the leaf."""
        zeros = device.zeros(leaf.rows.shape[0], device.xp.int64)
        costs = context.backend.compute_paired_rdist(
            leaf.rows, None, leaf.mean, zeros, SUM_OF_SQUARES
        )
        heapq.heappush(heap, (-compute_repeatable_sum(costs), next(leaf_ids), leaf, costs))
        return to_host(leaf.indices[:1])

    sums, sizes = sum_by_host_labels(data, context.fixed_point, None, 1)
    push_leaf(_Leaf(device.arange(rows.shape[0]), rows, sums / sizes[:, None]))
    splits = []
    max_height = math.inf
    while len(heap) < max_clusters and 0 < (height := math.sqrt(-heap[0][0])) >= min_height:
        _, leaf_id, leaf, costs = heapq.heappop(heap)
        if len(halves := _split_leaf(leaf, costs, context, height**2, generator)) < 2:
            heapq.heappush(heap, (0.0, leaf_id, leaf, costs))  # its samples differ only by rounding
            continue
        max_height = min(max_height, height)
        splits.append(Merges(push_leaf(halves[0]), push_leaf(halves[1]), np.array([max_height])))
    within_leaves = [_merge_at_zero(to_host(leaf.indices)) for _, _, leaf, _ in heap]
    return Merges.concatenate(within_leaves + splits[::-1])


def _split_leaf(
    leaf: _Leaf, costs: Array, context: LloydContext, inertia: float, generator: np.random.Generator
) -> list[_Leaf]:
    """Run 2-means from a sample drawn in proportion to `costs`, and its reflection in the mean."""
    data = Dataset.from_array(leaf.rows, None)
    xp = data.device.xp
    sample = xp.astype(take(leaf.rows, draw_weighted(costs, 1, generator)), xp.float64)
    reflection = xp.minimum(xp.maximum(2 * leaf.mean - sample, -data.max_abs), data.max_abs)
    centers = xp.astype(xp.concat([sample, reflection]), leaf.rows.dtype)
    centers = run_lloyd(data, context, centers, 300, 1e-4 * inertia / leaf.rows.size).centers
    sums, sizes = compute_cluster_sums(data, context, centers)
    labels = data.map_samples(assign_labels, context, centers)
    halves = []
    for label in range(2):
        if (members := find_nonzero(labels == label)).shape[0]:
            mean = sums[label : label + 1, :] / sizes[label]
            halves.append(_Leaf(take(leaf.indices, members), take_rows(leaf.rows, members), mean))
    return halves


def _merge_at_zero(indices: Array) -> Merges:
    """Merge samples at height 0, in a balanced tree that SciPy's recursive functions can walk."""
    strides = [1 << level for level in range(len(indices).bit_length())]
    rights = np.concatenate([np.arange(stride, len(indices), 2 * stride) for stride in strides])
    return Merges(indices[rights & (rights - 1)], indices[rights], np.zeros(len(rights)))
