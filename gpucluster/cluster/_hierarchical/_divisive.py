"""Divisive clustering: start from one cluster, and repeatedly split the most dispersed."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Real
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import (
    DeviceName,
    MetricOrPrecomputed,
    MetricParams,
    RandomState,
    define_estimator,
    make_generator,
)
from gpucluster._estimator.state import BOOLEAN, ValueField
from gpucluster._host.dendrogram import Merges
from gpucluster._host.diana import run_diana
from gpucluster._kernels.selection import Cost
from gpucluster.cluster._centroid._lloyd import estimate_lloyd_cost
from gpucluster.cluster._hierarchical._base import HierarchyEstimator, LeafClusterCount
from gpucluster.cluster._hierarchical._bisecting import run_bisecting


@define_estimator
class DivisiveClustering(HierarchyEstimator):
    """Top-down hierarchical clustering.

    Attributes
    ----------
    labels_, n_clusters_, n_leaves_, children_, distances_, linkage_
        As in `AgglomerativeClustering`. Clusters that "bisecting" did not split have height 0.
    divisive_coefficient_ : float
        For "diana": 1 minus the mean height at which a sample is isolated, over the root's height.

    Examples
    --------
    >>> from gpucluster.cluster import DivisiveClustering
    >>> model = DivisiveClustering(2).fit([[0], [1], [9], [10]])
    >>> model.labels_.tolist(), model.divisive_coefficient_
    ([0, 0, 1, 1], 0.9)
    """

    n_clusters: LeafClusterCount = 2
    _: KW_ONLY
    method: Annotated[
        str,
        Choice("diana", "bisecting"),
        "'diana' splits off a splinter group, at the height of the cluster's diameter, and stores "
        "all n(n-1)/2 distances. 'bisecting' splits by 2-means, at the root of the cluster's sum "
        "of squares, and stops at the requested clusters; it takes linear memory, and the metrics "
        "'euclidean', 'seuclidean', 'mahalanobis' and 'cosine'.",
    ] = "diana"
    metric: MetricOrPrecomputed = "euclidean"
    distance_threshold: Annotated[
        float | None, Real(), "Clusters of this height or more are split in labels_."
    ] = None
    metric_params: MetricParams = None
    random_state: RandomState = None
    device: DeviceName = "auto"

    _fields = HierarchyEstimator._fields | {
        "divisive_coefficient_": ValueField(Real(-1, 1), is_optional=True),
        "_is_partial_tree": ValueField(BOOLEAN, key="is_partial_tree"),
    }

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.method == "bisecting":
            Choice("euclidean", "seuclidean", "mahalanobis", "cosine").check(
                "For bisecting, metric", self.metric
            )

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        if self.method == "diana":
            return self._estimate_matrix_cost(samples)
        return estimate_lloyd_cost(samples, 2, 60)

    def _fit(self, call: Call) -> None:
        super()._fit(call)
        self._is_partial_tree = self.method == "bisecting"
        if self.method == "diana":
            leaf_heights = self.distances_[np.nonzero(self.children_ < self.n_leaves_)[0]]
            root_height = self.distances_[-1]
            self.divisive_coefficient_ = (
                float(1 - leaf_heights.mean() / root_height) if root_height else 0.0
            )

    def _build_tree(self, call: Call, n_samples: int) -> Merges:
        if self.method == "diana":
            distances, _ = self._compute_condensed(
                call, n_samples, "DIANA", "Use method='bisecting'"
            )
            return Merges(*run_diana(distances, n_samples)).sort_by_height()
        rows = self._fit_metric(call)
        min_height = (self.distance_threshold or 0.0) * self._metric.scale
        merges = run_bisecting(
            rows, self.n_clusters or n_samples, min_height, make_generator(self.random_state)
        )
        return merges._replace(heights=merges.heights / self._metric.scale)

    def cut(self, n_clusters: int | None = None, height: float | None = None) -> Any:
        labels = super().cut(n_clusters, height)
        if self._is_partial_tree and (n_clusters or 0) > self.n_clusters_:
            raise ValueError(
                f"Bisecting stopped at {self.n_clusters_} clusters. "
                f"Fit again for n_clusters={n_clusters}."
            )
        return labels
