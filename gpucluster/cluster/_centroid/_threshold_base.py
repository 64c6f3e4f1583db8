"""The base of estimators that add centers until a distance threshold is met, in any metric."""

from typing import Any

from sklearn.base import ClusterMixin

from gpucluster._arrays import Array
from gpucluster._estimator.costs import estimate_assignment_cost
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._kernels.selection import Cost


class ThresholdEstimator(ClusterMixin, MetricEstimator):  # type: ignore[misc]
    def _estimate_query_cost(self, samples: Array) -> Cost:
        return estimate_assignment_cost(samples, self.n_clusters_, self._metric.name)

    def predict(self, X: Any) -> Any:
        """Return the index of each sample's nearest center, at any distance."""
        return self._map_queries(self._find_nearest_center, X, "cluster_centers_")
