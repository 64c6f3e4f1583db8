"""Initial centers of greedy k-means++ quality (Arthur and Vassilvitskii), in one pass.

k-means++ reads every sample once per center. Here it runs on subsamples: first a uniform one, then
one weighted toward the samples that are far from the first centers, so that small, distant clusters
are still represented. Every selection depends only on exact rdists and integer sums.
"""

import math

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.downloads import fetch_arrays
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import find_nonzero, take
from gpucluster._arrays.sampling import draw_weighted, quantize_weights, sample_rows
from gpucluster._arrays.sparse import as_dense, is_sparse
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.sums import compute_repeatable_sum
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._distance.spherical import has_zero_norm
from gpucluster._kernels.interface import MATRIX_TOLERANCE, MIN_FILTER_DISTANCE, AffineTransform
from gpucluster._kernels.selection import get_backend
from gpucluster.cluster._centroid._breathing import get_max_breaths, run_breathing
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    assign_labels,
    compute_costs,
    compute_next_centers,
)

# A candidate improves a sample only if it reduces its rdist below this ratio. In text data, many
# samples are orthogonal to every center, and would otherwise tie.
_MAX_RDIST_RATIO = 0.999
# With more clusters, seeding on breathing's entire subsample would cost more than breathing.
_FULL_SEEDING_MAX_CLUSTERS = 256


def init_random_centers(data: Dataset, n_clusters: int, generator: np.random.Generator) -> Array:
    rows, _ = sample_rows(data, n_clusters, generator)
    return _take_centers(rows, np.arange(rows.shape[0]), n_clusters)


def init_kmeans_plus_plus(
    data: Dataset,
    context: LloydContext,
    n_clusters: int,
    generator: np.random.Generator,
    breathing_steps: int = 0,
) -> Array:
    """Return k-means++ centers, improved by at most `breathing_steps` Lloyd steps of breathing."""
    n_seeding = max(16 * n_clusters, min(256 * n_clusters, 8192), 2048)
    max_breaths = get_max_breaths(n_clusters, breathing_steps)
    # Centers are dense, so on sparse data a step costs as much on a subsample as on all samples.
    uses_breathing = max_breaths > 0 and n_clusters > 2 and not data.is_sparse
    # Breathing estimates each cluster's error, which takes more samples than seeding does.
    n_draws = max(64 * n_clusters, n_seeding) if uses_breathing else n_seeding
    if data.n_samples <= max(n_draws, 2 * n_seeding):
        rows, weights = data.take(np.arange(data.n_samples))
    else:
        rows, weights = sample_rows(data, n_seeding // 4, generator)
        centers, min_rdists = _run_greedy_seeding(
            rows, weights, context, n_clusters, generator, is_coarse=True
        )
        # A sample's importance is its cost, plus the mean cost, plus a term that has the same total
        # in every cluster, however small.
        weights = to_host(weights)
        inertia = max(compute_repeatable_sum(min_rdists * weights), 1e-200)
        cluster_weights = to_host(compute_next_centers(data, context, centers)[2])
        divisors = np.where(cluster_weights > 0, cluster_weights, 1.0)
        offsets = inertia / compute_repeatable_sum(weights) + inertia / n_clusters / divisors
        offsets = data.device.put(offsets)
        rows, weights = sample_rows(
            data, n_draws, generator, _compute_importance, context, centers, offsets
        )
    subsample = rows, weights
    if uses_breathing and n_clusters > _FULL_SEEDING_MAX_CLUSTERS and rows.shape[0] > n_seeding:
        subsample = sample_rows(
            Dataset.from_array(*subsample), n_seeding, generator, _invert_weights
        )
    centers, _ = _run_greedy_seeding(
        *subsample, context, n_clusters, generator, is_coarse=uses_breathing
    )
    if not uses_breathing:
        return centers
    return run_breathing(rows, weights, context, centers, generator, max_breaths)


def _invert_weights(batch: Batch) -> Array:
    """Cancel the weights, so that resampling keeps the samples that were drawn for their cost."""
    assert batch.weights is not None
    return 1 / batch.device.xp.where(batch.weights > 0, batch.weights, 1.0)


def _compute_importance(
    batch: Batch, context: LloydContext, centers: Array, offsets: Array
) -> Array:
    costs = compute_costs(batch, context, centers)
    return costs + take(offsets, assign_labels(batch, context, centers))


def _take_centers(rows: Array, indices: Array, n_clusters: int) -> Array:
    """Repeat `indices` until there are `n_clusters`. The duplicates' clusters stay empty."""
    return as_dense(take(rows, get_device(rows).put(np.resize(indices, n_clusters))))


def _run_greedy_seeding(
    rows: Array,
    weights: Array,
    context: LloydContext,
    n_clusters: int,
    generator: np.random.Generator,
    is_coarse: bool,
) -> tuple[Array, Array]:
    """Return `n_clusters` of `rows` as centers, and each row's squared distance to the nearest.

    Each round draws `n_trials` candidates per new center, by squared distance, and keeps those that
    reduce the inertia most. Early and late rounds add one center, as standard k-means++ does.
    `is_coarse` takes far fewer rounds, for centers that are improved afterward. Only the distances
    are computed on the device; the returned ones are on the host.
    """
    weights = to_host(weights)
    if context.is_spherical:
        is_excluded = to_host(has_zero_norm(rows)) | (weights == 0)
        weights = weights if is_excluded.all() else np.where(is_excluded, 0.0, weights)
    n_trials = 2 + int(math.log(n_clusters))
    first_index = draw_weighted(weights, 1, generator)
    assert first_index is not None
    center_indices = first_index.tolist()
    nearest = get_device(rows).put(np.full(rows.shape[0], center_indices[0], np.int32))
    min_rdists = context.backend.compute_paired_rdist(rows, None, rows, nearest, SUM_OF_SQUARES)
    min_rdists = np.array(to_host(min_rdists))
    while len(center_indices) < n_clusters:
        max_new = min(len(center_indices), n_clusters - len(center_indices))
        n_new = min(max(max_new if is_coarse else max_new // 4, 1), max(n_clusters // 32, 64))
        candidates = draw_weighted(weights * min_rdists, n_new * n_trials, generator)
        if candidates is None:
            break
        trials, samples, rdists = _find_improvements(rows, candidates, min_rdists, context)
        pair_gains = (min_rdists[samples] - rdists) * weights[samples]
        gains = np.zeros(len(candidates), np.int64)
        np.add.at(gains, trials, quantize_weights(pair_gains, pair_gains.max()))
        # Two candidates that improve only each other tie, and rounding error must not order them.
        order = np.argsort(-np.round(gains / gains.max() * 2**14), kind="stable")[: 2 * n_new - 1]
        best_trials = _select_independent(order, candidates, trials, samples)[:n_new]
        center_indices += candidates[best_trials].tolist()
        is_selected = np.isin(trials, best_trials, kind="table")
        np.minimum.at(min_rdists, samples[is_selected], rdists[is_selected])
    return _take_centers(rows, np.array(center_indices), n_clusters), min_rdists


def _find_improvements(
    rows: Array, candidates: Array, min_rdists: Array, context: LloydContext
) -> tuple[Array, Array, Array]:
    """Return (index in `candidates`, sample, exact rdist) for each pair that beats `min_rdists`."""
    limits = min_rdists * _MAX_RDIST_RATIO
    radii = np.sqrt(limits) * (context.affine.scale * (1 + 2 * MATRIX_TOLERANCE[4]))
    radii = (radii + MIN_FILTER_DISTANCE).astype(np.float32)
    trials, samples, rdists = find_near_pairs(rows, candidates, radii, context.affine)
    improved = np.flatnonzero(rdists < limits[samples])
    return trials[improved], samples[improved], rdists[improved]


@define_step
def find_near_pairs(
    rows: Array, candidates: Array, radii: Array, affine: AffineTransform
) -> list[Array]:
    """Return the three columns of `_find_improvements`, for some pairs in any order.

    They include every pair whose transformed distance is well within its sample's float32 radius.
    `candidates`, `radii` and the result are on the host.
    """
    device = get_device(rows)
    xp = device.xp
    backend = get_backend(device, is_sparse=is_sparse(rows))
    n_samples = rows.shape[0]
    candidates = device.put(candidates)
    radii = device.put(radii)
    block_size = max(compute_block_size(n_samples, device), 16)
    block_pairs = []
    for start, stop in split_range(candidates.shape[0], block_size):
        distances = device.empty((stop - start, n_samples), xp.float32)
        block = take(rows, candidates[start:stop])
        backend.fill_distance_matrix(
            block, rows, SUM_OF_SQUARES, affine, True, affine.scale, distances
        )
        block_pairs.append(find_nonzero(distances <= radii) + start * n_samples)
    pairs = xp.concat(block_pairs)
    trials = pairs // n_samples
    samples = pairs % n_samples
    rdists = backend.compute_paired_rdist(
        rows, samples, rows, take(candidates, trials), SUM_OF_SQUARES
    )
    return fetch_arrays(trials, samples, rdists)


def _select_independent(order: Array, candidates: Array, trials: Array, samples: Array) -> Array:
    """Select trials in `order`, skipping those whose gain overlaps that of a selected one.

    Two gains overlap if one candidate improves the other, by the pairs of `trials` and `samples`.
    """
    if len(order) == 1:
        return order
    # Each maps to an index into `order`, or to a spare last index.
    trial_ranks = np.full(len(candidates), len(order))
    trial_ranks[order] = np.arange(len(order))
    sample_ranks = np.full(max(samples.max(), candidates.max()) + 1, len(order))
    sample_ranks[candidates[order]] = np.arange(len(order))
    improves = np.zeros((len(order) + 1, len(order) + 1), bool)
    improves[trial_ranks[trials], sample_ranks[samples]] = True
    overlaps = improves[:-1, sample_ranks[candidates[order]]]
    overlaps |= overlaps.T
    is_blocked = np.zeros(len(order), bool)
    selected = []
    for rank in range(len(order)):
        if not is_blocked[rank]:
            selected.append(rank)
            is_blocked |= overlaps[rank]
    return order[selected]
