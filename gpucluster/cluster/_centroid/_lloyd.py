"""Lloyd's algorithm: assign each sample to its nearest center, then move centers to the means."""

import functools
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.devices import Device, get_namespace, to_host
from gpucluster._arrays.downloads import fetch_arrays
from gpucluster._arrays.ops import assign, find_nonzero, take
from gpucluster._arrays.sampling import find_top_priorities
from gpucluster._arrays.sparse import as_dense
from gpucluster._arrays.sums import FixedPoint, compute_partial_sum, merge_partial_sums, sum_rows
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._distance.spherical import has_zero_norm
from gpucluster._estimator.progress import iterate_steps
from gpucluster._kernels.interface import AffineTransform, Backend, WeightedRows
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.assignment import Assignment
from gpucluster._search.centroids import sum_batch, sum_by_host_labels
from gpucluster._search.means import is_known_unmoved, move_centers, move_to_means, update_sums

# The overhead of one portable iteration's calls, in operations.
_ITERATION_OVERHEAD = 1e5


@dataclass(frozen=True)
class AssignmentContext:
    """What a batch needs in order to assign its samples to centers."""

    backend: Backend
    affine: AffineTransform
    # Samples and centers are unit vectors, and a sample's cost is its cosine distance.
    is_spherical: bool
    # Some typical samples on the host, which spare `Assignment` a copy of the centers.
    preview: Array | None = field(default=None, kw_only=True)
    # Identifies the context that a batch's cache belongs to, across processes too.
    token: uuid.UUID = field(default_factory=uuid.uuid4, kw_only=True)


@dataclass(frozen=True)
class LloydContext(AssignmentContext):
    """Also what it needs in order to sum them."""

    fixed_point: FixedPoint

    @classmethod
    def from_dataset(cls, data: Dataset, is_spherical: bool = False, max_abs: float = 0) -> Self:
        """`max_abs` is the largest magnitude in any centers that do not come from `data`."""
        max_abs = max(data.max_abs, max_abs, float(is_spherical))
        affine = fit_affine_transform(data.preview, max_abs, data.device)
        backend = get_backend(data.device, is_sparse=data.is_sparse)
        return cls(backend, affine, is_spherical, data.make_fixed_point(), preview=data.preview)

    def move_to(self, device: Device) -> Self:
        affine = self.affine._replace(origin=device.put(self.affine.origin))
        return replace(self, backend=get_backend(device), affine=affine)

    def for_sample(self, sample: Dataset) -> Self:
        """A subsample has larger weights, so its sums need their own fixed-point format."""
        return replace(self, fixed_point=sample.make_fixed_point())


def estimate_lloyd_cost(samples: Array, n_clusters: int, n_passes: float) -> Cost:
    n_samples, n_features = samples.shape
    per_sample = 40 + 4 * n_features + n_clusters * (4 + n_features / 16)
    cost = Cost(samples.size * (n_clusters + 16), _ITERATION_OVERHEAD + n_samples * per_sample)
    return cost.scale(n_passes)


class LloydState(NamedTuple):
    centers: Array
    n_iter: int = 0
    n_empty_clusters: int = 0
    has_converged: bool = False


def run_lloyd(
    data: Dataset,
    context: LloydContext,
    centers: Array,
    max_iter: int,
    tolerance: float,
    iterate: Callable[..., LloydState] = iterate_steps,
) -> LloydState:
    """Iterate until the centers' squared shifts sum to at most `tolerance`."""
    step = functools.partial(_run_iteration, data, context, tolerance)
    return iterate(step, LloydState(centers), max_iter)


def _run_iteration(
    data: Dataset, context: LloydContext, tolerance: float, state: LloydState
) -> LloydState:
    centers = state.centers
    totals = data.sum_batches(assign_and_sum, context, centers)
    new_centers, shifts, weights = move_centers(
        totals, context.fixed_point, centers, context.is_spherical
    )
    shifts, weights = fetch_arrays(shifts, weights)
    n_empty = int(np.count_nonzero(weights == 0))
    if n_empty and (draws := _find_farthest_samples(data, context, centers, n_empty)).labels.size:
        totals = totals + _relocate_empty_clusters(draws, weights, context.fixed_point, data.device)
        new_centers, _, _ = move_centers(totals, context.fixed_point, centers, context.is_spherical)
        return LloydState(new_centers, state.n_iter + 1, n_empty - draws.labels.size)
    shift = float(shifts.sum())
    has_converged = shift <= tolerance
    # Unmoved centers keep their identity, by which the cached labels are recognized.
    return LloydState(new_centers if shift else centers, state.n_iter + 1, n_empty, has_converged)


def run_fixed_steps(data: Dataset, context: LloydContext, centers: Array, n_steps: int) -> Array:
    """Run `n_steps` iterations with no synchronization. An empty cluster keeps its center."""
    for _ in range(n_steps):
        new_centers, shifts, _ = compute_next_centers(data, context, centers)
        if is_known_unmoved(shifts):
            break
        centers = new_centers
    return centers


def compute_next_centers(
    data: Dataset, context: LloydContext, centers: Array
) -> tuple[Array, Array, Array]:
    """Return `move_centers` for the samples nearest to each center."""
    totals = data.sum_batches(assign_and_sum, context, centers)
    return move_centers(totals, context.fixed_point, centers, context.is_spherical)


def compute_cluster_sums(
    data: Dataset, context: LloydContext, centers: Array
) -> tuple[Array, Array]:
    """Return the weighted sum and the weight of the samples nearest to each center."""
    return context.fixed_point.decode(data.sum_batches(assign_and_sum, context, centers))


def compute_inertia(data: Dataset, context: LloydContext, centers: Array) -> float:
    return merge_partial_sums(data.map(_sum_costs, context, centers))


def assign_labels(batch: Batch, context: AssignmentContext, centers: Array) -> Array:
    """Return each sample's nearest center. The next call on this batch overwrites the result."""
    cache = batch.cache
    if cache.get("token") != context.token:
        cache.clear()
        cache["assignment"] = Assignment(context.affine, context.backend, context.preview)
        if context.is_spherical:
            cache["zero_norm_indices"] = find_nonzero(has_zero_norm(batch.rows))
        cache["token"] = context.token
    labels = cache["assignment"].update(batch.rows, centers)
    if context.is_spherical and cache["zero_norm_indices"].shape[0]:
        assign(labels, cache["zero_norm_indices"], 0)  # all centers tie
    return labels


def compute_costs(batch: Batch, context: LloydContext, centers: Array) -> Array:
    """Return each sample's squared distance, or cosine distance, to its nearest center."""
    labels = assign_labels(batch, context, centers)
    costs = context.backend.compute_paired_rdist(batch.rows, None, centers, labels, SUM_OF_SQUARES)
    if context.is_spherical:
        costs /= 2
        assign(costs, batch.cache["zero_norm_indices"], 1.0)
    return costs


def _sum_costs(batch: Batch, context: LloydContext, centers: Array) -> Counter[int]:
    return compute_partial_sum(batch.apply_weights(compute_costs(batch, context, centers)))


def assign_and_sum(batch: Batch, context: LloydContext, centers: Array) -> Array:
    """Return fixed-point sums by nearest center."""
    labels = assign_labels(batch, context, centers)
    data = WeightedRows(batch.rows, batch.weights, context.fixed_point)
    return update_sums(labels, data, centers.shape[0], batch.cache)


class _Samples(NamedTuple):
    """On the host."""

    costs: Array
    labels: Array
    rows: Array
    weights: Array


def _relocate_empty_clusters(
    samples: _Samples, cluster_weights: Array, fixed_point: FixedPoint, device: Device
) -> Array:
    """Return the change in the sums from moving one of `samples` into each empty cluster."""
    n_clusters = len(cluster_weights)
    targets = np.flatnonzero(cluster_weights == 0)[: len(samples.labels)].astype(np.int32)
    sources = samples.labels.copy()
    remaining_weights = cluster_weights.copy()
    for i, (label, weight) in enumerate(zip(samples.labels, samples.weights, strict=True)):
        if remaining_weights[label] > 1.001 * weight:
            remaining_weights[label] -= weight
        else:  # its cluster would become empty in turn, so subtract it from a spare one
            sources[i] = n_clusters
    rows, weights, targets, sources = map(
        device.put, (samples.rows, samples.weights, targets, sources)
    )
    deltas = get_backend(device).sum_by_label(
        rows, weights, targets, sources, fixed_point, n_clusters + 1
    )
    return deltas[:-1, ...]


def _find_farthest_samples(
    data: Dataset, context: LloydContext, centers: Array, k: int
) -> _Samples:
    results = data.map(_find_farthest_in_batch, context, centers, k)
    samples = _Samples(*map(np.concatenate, zip(*results, strict=True)))
    order = np.argsort(-samples.costs, kind="stable")[:k]
    return _Samples(*(column[order] for column in samples))


def _find_farthest_in_batch(
    batch: Batch, context: LloydContext, centers: Array, k: int
) -> list[Array]:
    """Return the `_Samples` columns of at most `k` samples of highest cost."""
    device = batch.device
    costs = compute_costs(batch, context, centers)
    labels = assign_labels(batch, context, centers)
    if batch.weights is not None:
        costs = device.xp.where(batch.weights > 0, costs, 0.0)
    if context.is_spherical:
        assign(costs, batch.cache["zero_norm_indices"], 0.0)
    while True:
        top_costs, _, indices = find_top_priorities(costs, None, k)
        order = np.argsort(-top_costs, kind="stable")[: min(k, np.count_nonzero(top_costs))]
        indices = device.put(indices[order])
        top_labels = take(labels, indices)
        weights = (
            device.put(np.ones(len(order)))
            if batch.weights is None
            else take(batch.weights, indices)
        )
        top_labels, rows, weights, top_centers = fetch_arrays(
            top_labels, as_dense(take(batch.rows, indices)), weights, take(centers, top_labels)
        )
        # The mean of equal samples can be off by rounding. Relocating those would never end.
        if (top_costs[order] > _bound_rounding_cost(top_centers)).all():
            return [top_costs[order], top_labels, rows, weights]
        costs = device.xp.where(costs > take(_bound_rounding_cost(centers), labels), costs, 0.0)


def _bound_rounding_cost(centers: Array) -> Array:
    xp = get_namespace(centers)
    centers = xp.astype(centers, xp.float64)
    return sum_rows(centers * centers) * 2.0**-100


def compute_label_means(
    data: Dataset, context: LloydContext, labels: Array, n_clusters: int
) -> Array:
    """Return the mean of the samples with each of the host `labels`."""
    sums, weights = sum_by_host_labels(data, context.fixed_point, labels, n_clusters)
    if (unused := find_nonzero(weights == 0)).shape[0]:
        raise ValueError(f"init gives no sample of positive weight the label {int(unused[0])}.")
    first_sample, _ = data.take(np.zeros(1, int))
    return move_to_means(sums, weights, as_dense(first_sample), context.is_spherical)[0]


def compute_mean_variance(data: Dataset, context: LloydContext) -> float:
    """Return the mean of the features' variances, which makes a tolerance dimensionless."""
    totals = data.sum_batches(sum_batch, context.fixed_point, None, 1)
    zeros = data.device.zeros((1, data.n_features), data.dtype)
    mean, _, weights = move_centers(totals, context.fixed_point, zeros, False)
    sum_of_squares = merge_partial_sums(data.map(_sum_squared_deviations, context, mean))
    return sum_of_squares / float(to_host(weights)[0]) / data.n_features


def _sum_squared_deviations(batch: Batch, context: LloydContext, mean: Array) -> Counter[int]:
    zeros = batch.device.zeros(len(batch), batch.device.xp.int32)
    squares = context.backend.compute_paired_rdist(batch.rows, None, mean, zeros, SUM_OF_SQUARES)
    return compute_partial_sum(batch.apply_weights(squares))
