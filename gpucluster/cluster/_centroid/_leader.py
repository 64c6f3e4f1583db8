"""Leader clustering: one pass, in which a sample far from every center starts a new cluster."""

import math
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Real
from gpucluster._arrays.devices import HOST, get_device, to_host
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import MismatchCount
from gpucluster._distance.registry import get_metric
from gpucluster._distance.spherical import SphericalMetric
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import DeviceName, MetricName, MetricParams, define_estimator
from gpucluster._estimator.state import ArrayField, SizeField, make_labels_field
from gpucluster._host.leader import Leaders, assign_to_leaders
from gpucluster._kernels.interface import get_triangle_exponent
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.block_index import BlockIndex
from gpucluster._search.centroids import compute_group_means
from gpucluster._search.index import compute_min_rdist
from gpucluster.cluster._centroid._threshold_base import ThresholdEstimator


@define_estimator
class LeaderClustering(ThresholdEstimator):
    """The leader algorithm, on the samples in their given order.

    A sample farther than `threshold` from every center starts a cluster. Otherwise it joins the
    nearest, whose center moves to the mean of its members. As centers move, a sample can end
    farther than `threshold` from its own. The Hamming metrics are not supported.

    Attributes
    ----------
    labels_, cluster_centers_, n_clusters_

    Examples
    --------
    >>> from gpucluster.cluster import LeaderClustering
    >>> model = LeaderClustering(threshold=3).fit([[0], [2], [10], [1]])
    >>> model.labels_.tolist(), model.cluster_centers_.tolist()
    ([0, 0, 1, 0], [[1.0], [10.0]])
    """

    threshold: Annotated[
        float, Real(0, 1e100), "The largest distance at which a sample joins a center."
    ] = 1.0
    _: KW_ONLY
    metric: MetricName = "euclidean"
    metric_params: MetricParams = None
    device: DeviceName = "auto"

    _fields = ThresholdEstimator._fields | {
        "n_clusters_": SizeField("n_clusters"),
        "cluster_centers_": ArrayField("n_clusters n_features", is_output=True),
        "labels_": make_labels_field("n_clusters"),
    }

    def _check_parameters(self) -> None:
        if isinstance(get_metric(self.metric).reduction, MismatchCount):
            raise ValueError(
                "Centers are means, so metric can be any but 'hamming' and 'hamming_count'; "
                f"got {self.metric!r}."
            )

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        # The sequential part takes about 30 µs for each value if it is not compiled.
        return Cost(200 * samples.size, 80_000 * samples.size)

    def _fit(self, call: Call) -> None:
        rows = self._fit_metric(call)
        max_rdist = self._metric.convert_to_rdist(self.threshold)
        if self._metric.supports_pruning:
            weights = HOST.put(self._metric.compute_norms(call.device_samples))
            self.labels_ = _assign_with_index(rows, weights, self._metric, max_rdist)
        else:
            self.labels_ = _assign_by_brute_force(
                HOST.put(rows, np.float64), self._metric, max_rdist
            )
        self.n_clusters_ = int(self.labels_.max()) + 1
        self.cluster_centers_ = compute_group_means(
            call.device_samples, self.labels_, self.n_clusters_, self._metric
        )


def _assign_by_brute_force(rows: Array, metric: Metric, max_rdist: float) -> Array:
    compute_rdist = get_backend(HOST, metric.reduction).compute_paired_rdist
    labels = np.empty(len(rows), np.int64)
    sums = np.zeros_like(rows)
    sizes = np.zeros((len(rows), 1))
    k = 0
    for index, row in enumerate(rows):
        rdist = compute_rdist(sums[:k] / sizes[:k], None, rows, np.full(k, index), metric.reduction)
        label = labels[index] = np.argmin(rdist) if k and rdist.min() <= max_rdist else k
        sums[label] += row
        sizes[label] += 1
        k = max(k, int(label) + 1)
    return labels


def _assign_with_index(rows: Array, weights: Array, metric: Metric, max_rdist: float) -> Array:
    """For each block of samples, the device lists candidate centers and the host then decides."""
    device = get_device(rows)
    n_samples, n_features = rows.shape
    exponent = get_triangle_exponent(metric.reduction)
    # With many features, near centers are almost equidistant: list more, and allow less shift.
    max_shift = max_rdist**exponent / (n_features + 2)
    n_candidates = min(max(n_features, 8), 32)
    search_rdist = (max_rdist**exponent + 1.01 * max_shift) ** (1 / exponent)
    rule = (max_rdist, metric.reduction.p, exponent, max_shift, isinstance(metric, SphericalMetric))
    leaders = Leaders(
        np.zeros((0, n_features)), np.zeros(0), np.zeros((0, n_features)), np.zeros(0)
    )
    labels = np.empty(n_samples, np.int64)
    start = n_clusters = 0
    block_size = 256
    while start < n_samples:
        stop = min(start + block_size, n_samples)
        if (n_missing := n_clusters + block_size - len(leaders.sums)) > 0:
            n_added = max(n_missing, n_clusters)
            leaders = Leaders(
                *(np.concatenate([a, np.zeros((n_added, *a.shape[1:]))]) for a in leaders)
            )
        block = rows[start:stop, :]
        distances = np.zeros((stop - start, 1))
        candidates = np.zeros((stop - start, 1), np.int64)
        if n_clusters:
            index = BlockIndex(device.put(leaders.centers[:n_clusters]), metric, stop - start)
            queries = index.make_queries(block, search_rdist)
            rdist, candidates = map(to_host, index.find_nearest(queries, n_candidates))
            distances = rdist**exponent
        min_rdist = compute_min_rdist(block, metric)
        n_clusters, n_shifted = assign_to_leaders(
            np.array(to_host(block), np.float64),
            weights[start:stop],
            np.zeros(stop - start) if min_rdist is None else to_host(min_rdist),
            distances,
            candidates,
            leaders,
            n_clusters,
            rule,
            labels[start:stop],
        )
        # Longer blocks index the centers less often, but scan more of those that have shifted.
        shift_rate = max(n_shifted, 1) / (stop - start)
        best_size = math.sqrt(300 * (n_clusters + 3000) / shift_rate)
        block_size = max(int(min(best_size, 2 * block_size, 2**22 / n_features)), 256)
        start = stop
    return labels
