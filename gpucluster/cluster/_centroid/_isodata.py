"""ISODATA (Ball and Hall, 1965): Lloyd iterations that also drop, split and merge clusters."""

import functools
import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.constraints import Choice, Integer, Real
from gpucluster._arrays.devices import HOST, to_host
from gpucluster._arrays.inputs import check_max_abs, read_samples
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import take
from gpucluster._arrays.sums import FixedPoint
from gpucluster._arrays.threads import split_range
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import (
    ARRAY,
    PYTHON_ONLY,
    DeviceName,
    RandomState,
    Verbose,
    define_estimator,
    make_generator,
)
from gpucluster._estimator.state import SizeField, ValueField
from gpucluster._kernels.selection import Cost
from gpucluster.cluster._centroid._base import CenterEstimator
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    assign_labels,
    compute_cluster_sums,
    estimate_lloyd_cost,
    run_lloyd,
)
from gpucluster.cluster._centroid._seeding import init_kmeans_plus_plus
from gpucluster.metrics.pairwise import pairwise_distances


class _State(NamedTuple):
    centers: Array  # on the host
    n_iter: int = 0
    n_unchanged: int = 0

    @property
    def has_converged(self) -> bool:
        """Neither a split iteration nor a merge iteration changed the centers."""
        return self.n_unchanged >= 2


class _Clusters(NamedTuple):
    centers: Array  # on the device: those that the samples were assigned to
    means: Array
    sizes: Array


@define_estimator
class ISODATA(CenterEstimator):
    """K-means that adapts its number of clusters.

    Each iteration assigns the samples, drops clusters below `min_size` and assigns again, and
    moves the centers to the means. Odd iterations then split clusters and even ones merge them,
    until neither changes the centers.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_, n_clusters_
    max_std_, min_distance_ : float
        The thresholds used. Defaults come from k-means with `n_clusters`: 1.3 times its largest
        standard deviation, and about half the distance between its neighboring centers.

    Examples
    --------
    >>> from gpucluster.cluster import ISODATA
    >>> X = [[0], [1], [10], [11], [20], [21]]
    >>> ISODATA(2, max_std=2, min_distance=3, random_state=0).fit(X).n_clusters_
    3
    """

    n_clusters: Annotated[
        int, Integer(1), "The desired number of clusters. Splitting stops at twice this."
    ] = 8
    _: KW_ONLY
    n_initial: Annotated[
        int | None, Integer(1), "The initial number of clusters. None is n_clusters."
    ] = None
    min_size: Annotated[
        int | None,
        Integer(1),
        "Smaller clusters are dropped. None is 2% of n_samples / n_clusters.",
    ] = None
    max_std: Annotated[
        float | None,
        Real(),
        "A cluster of at least 2 * min_size samples is split if a feature's standard deviation "
        "exceeds this, into centers one deviation either way along that feature.",
    ] = None
    min_distance: Annotated[
        float | None, Real(), "Nearer centers are merged, nearest first, into their weighted mean."
    ] = None
    max_merges: Annotated[
        int | None, Integer(0), "The maximum pairs merged in an iteration. None is no limit."
    ] = None
    max_iter: Annotated[int, Integer(1), "The maximum number of iterations."] = 100
    init: Annotated[
        Any, ARRAY, Choice(None), PYTHON_ONLY, "Initial centers, instead of k-means++."
    ] = None
    verbose: Verbose = 0
    random_state: RandomState = None
    device: DeviceName = "auto"

    metric = "euclidean"
    _fields = CenterEstimator._fields | {
        "n_clusters_": SizeField("n_clusters"),
        "max_std_": ValueField(Real()),
        "min_distance_": ValueField(Real()),
    }

    def _count_runs(self) -> int:
        return 1

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_lloyd_cost(samples, self.n_clusters, 30)

    def _fit(self, call: Call) -> None:
        generator = make_generator(self.random_state)
        n_initial = self.n_initial or self.n_clusters
        data = self._open_dataset(call, max(self.n_clusters, n_initial))
        centers = (
            None if self.init is None else HOST.put(read_samples(self.init, "init"), np.float64)
        )
        if centers is not None and centers.shape[1] != data.n_features:
            raise ValueError(f"init has {centers.shape[1]} features, but X has {data.n_features}.")
        max_abs = 0 if centers is None else check_max_abs(centers, "init")
        context = self._make_context(data, max(max_abs, 3 * data.max_abs))
        self._set_thresholds(data, context, generator)
        if centers is None:
            centers = to_host(init_kmeans_plus_plus(data, context, n_initial, generator, 300))
        step = functools.partial(self._run_iteration, data, context)
        state = self._tasks.iterate(
            step, _State(centers), self.max_iter, lambda state: {"cluster_centers_": state.centers}
        )
        centers = self._store_centers(data, context, _upload_centers(data, state.centers))
        self._store_labels(data, context, centers)
        self.n_iter_ = state.n_iter
        self.n_clusters_ = len(state.centers)

    def _set_thresholds(
        self, data: Dataset, context: LloydContext, generator: np.random.Generator
    ) -> None:
        max_std = distance = math.nan
        if self.max_std is None or self.min_distance is None:
            centers = init_kmeans_plus_plus(data, context, self.n_clusters, generator, 300)
            centers = to_host(run_lloyd(data, context, centers, 10, 0).centers)
            clusters = _assign_and_drop(data, context, centers, 1)
            max_std = float(_compute_stds(data, context, clusters).max())
            nearest = np.array([6 * max_std])
            if len(clusters.means) > 1:
                nearest = _compute_center_distances(clusters.means).min(axis=1)
            # The halves of one Gaussian cluster are 1.6 standard deviations apart.
            distance = float(max(nearest.min() / 2, min(nearest.mean() / 2, 2.5 * max_std)))
        self.max_std_ = 1.3 * max_std if self.max_std is None else self.max_std
        self.min_distance_ = distance if self.min_distance is None else self.min_distance

    def _run_iteration(self, data: Dataset, context: LloydContext, state: _State) -> _State:
        n_iter = state.n_iter + 1
        min_size = self.min_size or max(data.n_samples // (50 * self.n_clusters), 1)
        clusters = _assign_and_drop(data, context, state.centers, min_size)
        if n_iter == self.max_iter:
            centers = clusters.means
        elif n_iter % 2:
            centers = self._split_clusters(
                clusters, _compute_stds(data, context, clusters), min_size
            )
        else:
            centers = self._merge_clusters(clusters)
        return _State(
            centers, n_iter, state.n_unchanged + 1 if np.array_equal(state.centers, centers) else 0
        )

    def _split_clusters(self, clusters: _Clusters, stds: Array, min_size: int) -> Array:
        """Split those of largest deviation first. The second half of each is appended."""
        max_stds = np.where(clusters.sizes >= 2 * min_size, stds.max(axis=1), 0)
        indices = np.argsort(-max_stds, kind="stable")[: max(2 * self.n_clusters - len(stds), 0)]
        indices = indices[max_stds[indices] > self.max_std_]
        offsets = np.zeros_like(clusters.means)
        offsets[indices, stds[indices].argmax(axis=1)] = max_stds[indices]
        return np.vstack([clusters.means - offsets, (clusters.means + offsets)[indices]])

    def _merge_clusters(self, clusters: _Clusters) -> Array:
        centers = clusters.means.copy()
        distances = _compute_center_distances(centers)
        pairs = np.argwhere(np.triu(distances < self.min_distance_))
        max_merges = len(centers) if self.max_merges is None else self.max_merges
        is_kept = np.ones(len(centers), bool)
        has_merged = np.zeros(len(centers), bool)
        for pair in pairs[np.argsort(distances[*pairs.T], kind="stable")]:
            if not has_merged[pair].any() and has_merged.sum() < 2 * max_merges:
                centers[pair[0]] = np.average(centers[pair], axis=0, weights=clusters.sizes[pair])
                has_merged[pair] = True
                is_kept[pair[1]] = False
        return centers[is_kept]


def _upload_centers(data: Dataset, centers: Array) -> Array:
    return data.device.put(np.array(centers, order="C"), data.dtype)


def _assign_and_drop(
    data: Dataset, context: LloydContext, centers: Array, min_size: int
) -> _Clusters:
    while True:
        device_centers = _upload_centers(data, centers)
        sums, sizes = map(to_host, compute_cluster_sums(data, context, device_centers))
        if (is_kept := sizes >= min(min_size, sizes.max())).all():
            return _Clusters(device_centers, sums / sizes[:, None], sizes)
        centers = centers[is_kept]


def _compute_stds(data: Dataset, context: LloydContext, clusters: _Clusters) -> Array:
    """Return each cluster's standard deviation in each feature."""
    min_square = min(1e-9 * data.max_abs, data.min_abs) ** 2
    fixed_point = FixedPoint.for_range(data.n_samples, 4 * data.max_abs**2, 1.0, min_square)
    means = data.device.put(clusters.means)

    def sum_squared_residuals(batch: Batch) -> Array:
        labels = assign_labels(batch, context, clusters.centers)
        sums = 0
        for start, stop in split_range(
            len(batch), compute_block_size(8 * data.n_features, data.device)
        ):
            residuals = batch.rows[start:stop, :] - take(means, labels[start:stop])
            sums += context.backend.sum_by_label(
                residuals * residuals, None, labels[start:stop], None, fixed_point, means.shape[0]
            )
        return sums

    squares, _ = fixed_point.decode(data.sum_batches(sum_squared_residuals))
    return np.sqrt(to_host(squares) / clusters.sizes[:, None])


def _compute_center_distances(centers: Array) -> Array:
    distances = pairwise_distances(centers, device="cpu")
    np.fill_diagonal(distances, np.inf)
    return distances
