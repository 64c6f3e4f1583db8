"""Mini-batch k-means (Sculley, 2010): each center is the running mean of its samples."""

import copy
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Dataset
from gpucluster._arrays.constraints import Choice, Integer, Predicate, Real
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.inputs import check_max_abs, is_dask_array
from gpucluster._arrays.ops import assign, take
from gpucluster._arrays.sampling import draw_weighted, sample_rows
from gpucluster._arrays.sparse import as_dense, slice_rows
from gpucluster._distance.spherical import has_zero_norm, normalize_rows
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import (
    PYTHON_ONLY,
    DeviceName,
    RandomState,
    Verbose,
    define_estimator,
    make_generator,
)
from gpucluster._estimator.state import ArrayField, ValueField
from gpucluster._kernels.selection import Cost
from gpucluster._search.assignment import assign_to_centers
from gpucluster.cluster._centroid._feature_subset import FeatureSubset
from gpucluster.cluster._centroid._kmeans_base import (
    CenterMetric,
    ClusterCount,
    Init,
    KMeansBase,
    Tolerance,
)
from gpucluster.cluster._centroid._lloyd import LloydContext, compute_inertia, estimate_lloyd_cost

# Samples are fetched for several steps at once, as each fetch visits every batch of the data.
_MAX_FETCHED_VALUES = 2**19


class _State(NamedTuple):
    centers: Array
    smoothed_cost: float = math.nan
    min_cost: float = math.inf
    n_no_improvement: int = 0
    has_converged: bool = False


@define_estimator
class MiniBatchKMeans(KMeansBase):
    """K-means on small random batches of the samples, or on batches as they arrive.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_, n_steps_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.cluster import MiniBatchKMeans
    >>> model = MiniBatchKMeans(2, init=[[0], [10]])
    >>> for batch in ([[0], [10]], [[2], [14]]):
    ...     model = model.partial_fit(batch)
    >>> model.cluster_centers_.tolist()
    [[1.0], [12.0]]
    """

    n_clusters: ClusterCount = 8
    _: KW_ONLY
    init: Init = "k-means++"
    max_iter: Annotated[int, Integer(1), "The maximum number of passes over the samples."] = 100
    batch_size: Annotated[int, Integer(1), "The number of samples in a step."] = 1024
    metric: CenterMetric = "euclidean"
    verbose: Verbose = 0
    compute_labels: Annotated[
        bool, PYTHON_ONLY, "Finally label all samples, and compute their inertia."
    ] = True
    random_state: RandomState = None
    tol: Tolerance = 0.0
    max_no_improvement: Annotated[
        int | None, Integer(0), "Stop after this many steps without a lower smoothed inertia."
    ] = 10
    init_size: Annotated[
        int | None,
        Integer(1),
        "The size of the subsample for initialization. None is 3 * batch_size.",
    ] = None
    n_init: Annotated[
        int | str,
        Integer(1),
        Choice("auto"),
        "The number of initializations to compare on that subsample. 'auto' is 3 if init is "
        "'random' or a function, and otherwise 1.",
    ] = "auto"
    reassignment_ratio: Annotated[
        float, Real(), "Centers with less than this fraction of the largest weight are relocated."
    ] = 0.01
    device: DeviceName = "auto"

    _n_random_inits = 3
    _fields = KMeansBase._fields | {
        "n_steps_": ValueField(Integer(0)),
        "_center_weights": ArrayField("n_clusters", min=0, key="center_weights"),
        "_n_unchecked": ValueField(Integer(0), key="n_samples_since_reassignment"),
        "_generator": ValueField(
            Predicate(lambda value: isinstance(value, np.random.Generator), "a generator"),
            key="generator",
        ),
    }

    def _count_runs(self) -> int:
        return 1

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_lloyd_cost(samples, self.n_clusters, 5)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step on all the samples `X`."""
        if is_dask_array(X):
            raise TypeError(
                "partial_fit does not support a Dask array as X. Call fit(X), or pass X.compute()."
            )
        is_incremental = self.__sklearn_is_fitted__()
        return self._run_fit(X, is_incremental, sample_weight=sample_weight, is_partial=True)

    def _fit(self, call: Call, sample_weight: Any = None, is_partial: bool = False) -> None:
        if hasattr(self, "n_steps_"):
            data, context, centers = self._resume(call, sample_weight)
            subset = None
        else:
            self._generator = make_generator(self.random_state)
            self._center_weights = np.zeros(self.n_clusters)
            self._n_unchecked = self.n_steps_ = 0
            data, context, inits, subset = self._prepare_fit(
                call, sample_weight, self._generator, not is_partial
            )
            centers = self._select_init(data, context, inits)
        if is_partial:
            centers, _ = self._update_centers(
                *data.take(np.arange(data.n_samples)), context, centers
            )
        else:
            centers = self._run_steps(data, context, centers, subset)
        centers = self._store_centers(data, context, self._metric.transform(centers), subset)
        if self.compute_labels:
            self._store_labels(data, context, centers)

    def _resume(self, call: Call, sample_weight: Any) -> tuple[Dataset, LloydContext, Array]:
        centers = self._read_centers("cluster_centers_")
        n_fitted = len(self._center_weights)
        if not self.n_clusters == centers.shape[0] == n_fitted or self.metric != self._metric.name:
            raise ValueError(
                f"partial_fit cannot continue a fit of n_clusters={n_fitted} and metric="
                f"{self._metric.name!r} with n_clusters={self.n_clusters}, metric={self.metric!r} "
                f"and {centers.shape[0]} centers. Call fit to start again."
            )
        self._generator = copy.deepcopy(self._generator)  # a failed step must not advance it
        data = self._open_dataset(call, 1, sample_weight)
        return data, self._make_context(data, check_max_abs(centers)), data.device.put(centers)

    def _select_init(
        self, data: Dataset, context: LloydContext, inits: list[Array | None]
    ) -> Array:
        if inits[0] is not None and len(inits) == 1:
            return self._init_centers(data, context, inits[0], self._generator)
        init_size = max(self.init_size or 3 * self.batch_size, 3 * self.n_clusters)
        sample = Dataset.from_array(*sample_rows(data, init_size, self._generator))
        context = context.for_sample(sample)
        candidates = [self._init_centers(sample, context, init, self._generator) for init in inits]
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda centers: compute_inertia(sample, context, centers))

    def _run_steps(
        self, data: Dataset, context: LloydContext, centers: Array, subset: FeatureSubset | None
    ) -> Array:
        batch_size = min(self.batch_size, data.n_samples)
        tolerance = self._compute_tolerance(data, context)
        smoothing = min(2 * batch_size / (data.n_samples + 1), 1)
        max_no_improvement = (
            math.inf if self.max_no_improvement is None else max(self.max_no_improvement, 1)
        )
        batches = _draw_batches(data, batch_size, self._generator)

        def step(state: _State) -> _State:
            centers, cost = self._update_centers(*next(batches), context, state.centers)
            # The first step's cost is that of the initial centers, so smoothing starts after it.
            if self.n_steps_ > 2:
                cost = state.smoothed_cost + smoothing * (cost - state.smoothed_cost)
            has_improved = cost < state.min_cost or self.n_steps_ <= 2
            n_no_improvement = 0 if has_improved else state.n_no_improvement + 1
            is_stable = (
                tolerance > 0
                and float(data.device.xp.sum((centers - state.centers) ** 2)) <= tolerance
            )
            min_cost = cost if has_improved else state.min_cost
            has_converged = is_stable or n_no_improvement >= max_no_improvement
            return _State(centers, cost, min_cost, n_no_improvement, has_converged)

        max_steps = max(self.max_iter * data.n_samples // batch_size, 1)
        state = self._iterate_centers(subset, step, _State(centers), max_steps)
        self.n_iter_ = math.ceil(self.n_steps_ * batch_size / data.n_samples)
        self.inertia_ = state.smoothed_cost * data.n_samples
        return state.centers

    def _update_centers(
        self, rows: Array, weights: Array, context: LloydContext, centers: Array
    ) -> tuple[Array, float]:
        """Return the new float64 centers, and the batch's mean cost under the old ones."""
        device = get_device(rows)
        xp = device.xp
        centers = xp.astype(centers, xp.float64, copy=False)
        if context.is_spherical:
            centers = normalize_rows(centers)
            weights = xp.where(has_zero_norm(rows), 0.0, weights)
        rounded = xp.astype(centers, rows.dtype, copy=False)
        labels, squares = assign_to_centers(rows, rounded, context.affine, context.backend)
        sums, new_weights = context.fixed_point.decode(
            context.backend.sum_by_label(
                rows, weights, labels, None, context.fixed_point, self.n_clusters
            )
        )
        self._center_weights = self._center_weights + to_host(new_weights)
        divisors = device.put(np.where(self._center_weights > 0, self._center_weights, 1.0))
        centers = centers + (sums - new_weights[:, None] * centers) / divisors[:, None]
        costs = squares * weights
        self.n_steps_ += 1
        self._n_unchecked += rows.shape[0]
        is_check_due = self._n_unchecked >= 10 * self.n_clusters or not self._center_weights.all()
        if self.reassignment_ratio and is_check_due:
            self._n_unchecked = 0
            self._relocate_light_centers(rows, costs, centers)
        return centers, float(xp.sum(costs)) / rows.shape[0] / (2 if context.is_spherical else 1)

    def _relocate_light_centers(self, rows: Array, costs: Array, centers: Array) -> None:
        """Move centers of low weight to samples of the batch, drawn in proportion to `costs`."""
        device = get_device(rows)
        weights = self._center_weights
        indices = np.flatnonzero(weights < self.reassignment_ratio * weights.max())
        indices = indices[np.argsort(weights[indices], kind="stable")][: rows.shape[0] // 2]
        if (
            len(indices)
            and (drawn := draw_weighted(costs, len(indices), self._generator)) is not None
        ):
            assign(
                centers, device.put(indices), device.put(as_dense(take(rows, drawn)), centers.dtype)
            )
            weights[indices] = np.delete(weights, indices).min(initial=weights.max())


def _draw_batches(
    data: Dataset, batch_size: int, generator: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Draw samples in proportion to their weights, so that each has the mean weight."""
    mean_weight = 1.0
    if data.is_weighted:
        host_weights = data.map(lambda batch: to_host(batch.source_weights), prefetch=False)
        cumulative_weights = np.cumsum(np.concatenate(host_weights))
        mean_weight = min(cumulative_weights[-1] / data.n_samples, data.max_weight)
    weights = data.device.full(batch_size, mean_weight, data.device.xp.float64)
    max_steps = max(_MAX_FETCHED_VALUES // (batch_size * min(data.n_features, 256)), 1)
    n_steps = 2
    while True:
        n_steps = min(2 * n_steps, max_steps)
        if data.is_weighted:
            draws = (1 - generator.random(n_steps * batch_size)) * cumulative_weights[-1]
            indices = np.searchsorted(cumulative_weights, draws)
        else:
            indices = generator.integers(data.n_samples, size=n_steps * batch_size)
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        rows = take(data.take(unique_indices)[0], data.device.put(inverse))
        for start in range(0, n_steps * batch_size, batch_size):
            yield slice_rows(rows, start, start + batch_size), weights
