"""Breathing k-means (Fritzke, 2020), which escapes local minima.

A breath is one cycle: add `depth` centers to the clusters of largest error, then remove the `depth`
centers of lowest utility. The best centers are kept, and `depth` shrinks after a failed cycle.
"""

from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.devices import HOST, get_device, to_host
from gpucluster._arrays.downloads import fetch_arrays
from gpucluster._arrays.ops import take
from gpucluster._arrays.sampling import draw_keyed_uniforms, quantize_weights
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.sums import compute_repeatable_sum
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._distance.spherical import normalize_rows
from gpucluster._kernels.interface import AffineTransform
from gpucluster._search.block_index import BlockIndex
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    assign_labels,
    compute_costs,
    run_fixed_steps,
)

# Numbers of Lloyd steps.
_INITIAL_STEPS = 5
_STEPS_AFTER_ADDING = 3
_STEPS_AFTER_REMOVING = 4
# A cycle fails if it reduces the inertia by less than this fraction.
_MIN_RELATIVE_GAIN = 2e-3
_BREATHS_AT_500_CLUSTERS = 2


class _Solution(NamedTuple):
    """Centers, and on the host a copy of them with each sample's label and weighted cost."""

    centers: Array
    host_centers: Array
    labels: Array
    costs: Array
    inertia: float


def get_max_breaths(n_clusters: int, max_iter: int) -> int:
    """Return the maximum number of cycles, which together take at most `max_iter` Lloyd steps.

    The limit falls with `n_clusters`: with many, one cycle moves many centers and costs a third of
    a fit without breathing.
    """
    step_limit = max(max_iter - _INITIAL_STEPS, 0) // (_STEPS_AFTER_ADDING + _STEPS_AFTER_REMOVING)
    cost_limit = int(_BREATHS_AT_500_CLUSTERS * (500 / n_clusters) ** 4)
    return min(step_limit, max(cost_limit, _BREATHS_AT_500_CLUSTERS))


def run_breathing(
    rows: Array,
    weights: Array,
    context: LloydContext,
    centers: Array,
    generator: np.random.Generator,
    max_breaths: int,
) -> Array:
    """Improve `centers` on the weighted `rows`, a subsample that fits in one batch."""
    data = Dataset.from_array(rows, weights)
    context = context.for_sample(data)
    weights = to_host(weights)

    def evaluate_centers(centers: Array) -> _Solution:
        ((host_centers, labels, costs),) = data.map(_fetch_assignment, context, centers)
        costs = costs * weights
        return _Solution(centers, host_centers, labels, costs, compute_repeatable_sum(costs))

    best = current = evaluate_centers(run_fixed_steps(data, context, centers, _INITIAL_STEPS))
    n_clusters = centers.shape[0]
    depth = min(max(n_clusters // 8, 2), rows.shape[0] - n_clusters)
    for _ in range(max_breaths):
        if depth == 0 or best.inertia == 0:
            break
        centers = _add_centers(rows, current, depth, generator, context.is_spherical)
        centers = run_fixed_steps(data, context, centers, _STEPS_AFTER_ADDING)
        centers = _remove_centers(rows, weights, centers, depth, context.affine)
        current = evaluate_centers(run_fixed_steps(data, context, centers, _STEPS_AFTER_REMOVING))
        if current.inertia > best.inertia * (1 - _MIN_RELATIVE_GAIN):
            depth = 2 * depth // 3
        if current.inertia < best.inertia:
            best = current
    return best.centers


def _fetch_assignment(batch: Batch, context: LloydContext, centers: Array) -> list[Array]:
    costs = compute_costs(batch, context, centers)
    return fetch_arrays(centers, assign_labels(batch, context, centers), costs)


def _sum_quantized(labels: Array, values: Array, n_clusters: int) -> Array:
    """Return sums of `values` by label, as integers, so that equal sums tie."""
    sums = np.zeros(n_clusters, np.int64)
    np.add.at(sums, labels, quantize_weights(values, values.max() or 1.0))
    return sums


def _add_centers(
    rows: Array, solution: _Solution, depth: int, generator: np.random.Generator, is_spherical: bool
) -> Array:
    """Split the `depth` clusters of largest error, each toward one of its samples drawn by cost."""
    device = get_device(rows)
    _, centers, labels, costs, _ = solution
    worst = np.argsort(-_sum_quantized(labels, costs, len(centers)), kind="stable")[:depth]
    priorities = costs / draw_keyed_uniforms(int(generator.integers(2**62)), 0, len(costs), HOST)
    max_priorities = np.zeros(len(centers))
    np.maximum.at(max_priorities, labels, priorities)
    drawn = np.flatnonzero(priorities == max_priorities[labels])
    drawn_indices = np.zeros(len(centers), np.int64)
    np.maximum.at(drawn_indices, labels[drawn], drawn)
    added = 0.75 * centers[worst] + 0.25 * to_host(take(rows, device.put(drawn_indices[worst])))
    return device.put(np.concatenate([centers, normalize_rows(added) if is_spherical else added]))


def _remove_centers(
    rows: Array, weights: Array, centers: Array, depth: int, affine: AffineTransform
) -> Array:
    """Remove the `depth` centers of lowest utility, freezing the nearest neighbor of each."""
    device = get_device(rows)
    n_samples = rows.shape[0]
    n_clusters = centers.shape[0]
    results = find_two_nearest(device.xp.concat([rows, centers]), centers, affine)
    centers, first, second, first_rdists, second_rdists = fetch_arrays(centers, *results)
    # A center's utility is the increase in inertia that its removal would cause.
    increases = (second_rdists - first_rdists)[:n_samples] * weights
    utilities = _sum_quantized(first[:n_samples], increases, n_clusters)
    neighbors = np.column_stack([first[n_samples:], second[n_samples:]])
    is_kept = np.ones(n_clusters, bool)
    is_frozen = np.zeros(n_clusters, bool)
    for center in np.argsort(utilities, kind="stable"):
        if depth and not is_frozen[center]:
            is_kept[center] = False
            is_frozen[neighbors[center]] = True
            depth -= 1
    return device.put(centers[is_kept])


@define_step
def find_two_nearest(rows: Array, centers: Array, affine: AffineTransform) -> list[Array]:
    """Return each row's nearest center, its second nearest, and their two rdists."""
    index = BlockIndex(centers, EUCLIDEAN, n_queries=0)
    rdists, nearest = index.find_nearest(index.make_queries(rows), 2)
    return [nearest[:, 0], nearest[:, 1], rdists[:, 0], rdists[:, 1]]
