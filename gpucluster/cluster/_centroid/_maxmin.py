"""Max-min distance clustering: the sample farthest from all centers becomes the next center."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer, Real
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.ops import assign, take
from gpucluster._arrays.sorting import find_largest
from gpucluster._distance.base import Metric
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import DeviceName, MetricName, MetricParams, define_estimator
from gpucluster._estimator.state import (
    ArrayField,
    SizeField,
    ValueField,
    make_index_field,
    make_labels_field,
)
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.index import compute_min_rdist
from gpucluster._search.neighbors import find_nearest_center
from gpucluster.cluster._centroid._threshold_base import ThresholdEstimator

# Between passes over all samples, centers are selected among this many of the farthest.
_N_CANDIDATES = 1024


@define_estimator
class MaxMinClustering(ThresholdEstimator):
    """Select centers that are far from each other, until every sample is near one.

    Sample `first` is the first center, and the sample farthest from it is the second. While the
    sample farthest from its nearest center is more than `theta` times their distance away, it
    becomes a center. Every sample then joins its nearest center.

    Attributes
    ----------
    labels_, cluster_centers_, n_clusters_
    center_indices_ : array
        The samples that are centers, in the order of selection.
    threshold_ : float
        `theta` times the distance between the first two centers.

    Examples
    --------
    >>> from gpucluster.cluster import MaxMinClustering
    >>> model = MaxMinClustering(theta=0.3).fit([[0], [1], [5], [10]])
    >>> model.center_indices_.tolist(), model.labels_.tolist()
    ([0, 3, 2], [0, 0, 2, 1])
    """

    theta: Annotated[
        float,
        Real(0, 1, exclude_min=True),
        "The threshold, as a fraction of the distance between the first two centers.",
    ] = 0.5
    first: Annotated[int, Integer(0), "The index of the sample that is the first center."] = 0
    _: KW_ONLY
    metric: MetricName = "euclidean"
    metric_params: MetricParams = None
    device: DeviceName = "auto"

    _fields = ThresholdEstimator._fields | {
        "n_clusters_": SizeField("n_clusters"),
        "cluster_centers_": ArrayField("n_clusters n_features", kinds="biuf", is_output=True),
        "labels_": make_labels_field("n_clusters"),
        "center_indices_": make_index_field("n_clusters", "n_samples", is_output=True),
        "threshold_": ValueField(Real()),
    }

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return Cost(200 * samples.size, 200 * samples.size)

    def _fit(self, call: Call) -> None:
        if self.first >= (n_samples := call.samples.shape[0]):
            raise ValueError(f"first must be below n_samples={n_samples}; got {self.first}.")
        rows = self._fit_metric(call)
        indices, self.labels_, self.threshold_ = _select_centers(
            rows, self._metric, self.theta, self.first
        )
        self.center_indices_ = get_device(call.samples).put(np.array(indices))
        self.cluster_centers_ = take(call.samples, self.center_indices_)
        self.n_clusters_ = len(indices)


def _select_centers(
    rows: Array, metric: Metric, theta: float, first: int
) -> tuple[list[int], Array, float]:
    """Return the indices of the centers, each sample's label, and the threshold."""
    device = get_device(rows)
    xp = device.xp
    backend = get_backend(device, metric.reduction)
    min_rdist = compute_min_rdist(rows, metric)
    all_indices = device.arange(rows.shape[0])

    def compute_rdist(left: Array, right: Array) -> Array:
        rdist = backend.compute_paired_rdist(rows, left, rows, right, metric.reduction)
        if min_rdist is None:
            return rdist
        lower_bounds = xp.maximum(take(min_rdist, left), take(min_rdist, right))
        return xp.where(left == right, 0.0, xp.maximum(rdist, lower_bounds))

    selected = [first]
    labels = device.zeros(rows.shape[0], xp.int64)
    nearest_rdist = compute_rdist(all_indices, labels + first)
    max_rdist = xp.max(nearest_rdist, keepdims=True)
    threshold = theta * float(metric.convert_to_distance(max_rdist)[0])
    threshold_rdist = metric.convert_to_rdist(threshold)
    # The second center is selected even if theta is 1.
    new_indices = [int(xp.argmax(nearest_rdist))] if float(max_rdist[0]) > 0 else []
    while new_indices:
        centers = device.put(np.array(new_indices))
        nearest = find_nearest_center(rows, take(rows, centers), metric)
        assign(nearest, centers, device.arange(len(new_indices)))  # matters for zero-norm samples
        new_rdist = compute_rdist(all_indices, take(centers, nearest))
        labels = xp.where(new_rdist < nearest_rdist, nearest + len(selected), labels)
        nearest_rdist = xp.minimum(nearest_rdist, new_rdist)
        selected += new_indices
        new_indices = _select_among_farthest(nearest_rdist, threshold_rdist, compute_rdist)
    return selected, labels, threshold


def _select_among_farthest(
    nearest_rdist: Array, threshold_rdist: float, compute_rdist: Callable[..., Array]
) -> list[int]:
    """Select the farthest candidate, for as long as no other sample can be as far."""
    xp = get_namespace(nearest_rdist)
    ranked = find_largest(nearest_rdist, _N_CANDIDATES + 1)
    others_bound = float(nearest_rdist[ranked[-1]]) if ranked.shape[0] > _N_CANDIDATES else 0.0
    candidates = xp.sort(ranked[: min(_N_CANDIDATES, ranked.shape[0])])
    rdist = take(nearest_rdist, candidates)
    selected: list[int] = []
    while float(rdist[farthest := xp.argmax(rdist)]) > max(
        threshold_rdist, others_bound if selected else 0
    ):
        selected.append(int(candidates[farthest]))
        rdist = xp.minimum(rdist, compute_rdist(candidates, xp.full_like(candidates, selected[-1])))
    return selected
