"""The base of estimators that take any metric."""

from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._distance.base import PRECOMPUTED
from gpucluster._distance.registry import fit_metric
from gpucluster._estimator.base import Estimator
from gpucluster._estimator.call import Call
from gpucluster._estimator.state import MetricField
from gpucluster._search.index import Index
from gpucluster._search.neighbors import build_index, find_nearest_center
from gpucluster._search.precomputed import make_symmetric


class MetricEstimator(Estimator):
    """An estimator with the parameters `metric` and `metric_params`, and perhaps `p`."""

    _fields = Estimator._fields | {"_metric": MetricField(key="metric")}
    metric: str
    metric_params: dict[str, Any] | None

    def _fit_metric(self, call: Call, defaults: dict[str, Any] | None = None) -> Array:
        """Fit the metric to the samples, and return them transformed, on the device."""
        parameters = dict(self.metric_params or defaults or {})
        if self.metric == "minkowski" and getattr(self, "p", None) is not None:
            parameters.setdefault("p", self.p)
        self._metric = fit_metric(self.metric, parameters, call.device_samples)
        return self._metric.transform(call.device_samples)

    def _build_index(self, call: Call, use_fine_cells: bool = False) -> Index:
        """Fit the metric, and index the samples for searches among themselves."""
        rows = self._fit_metric(call)
        rows = make_symmetric(rows) if self._metric is PRECOMPUTED else rows
        return build_index(rows, self._metric, use_fine_cells=use_fine_cells)

    def _find_nearest_center(self, batch: Batch, name: str) -> Array:
        """Return the index of each sample's nearest row of the fitted attribute `name`."""
        centers = batch.device.put(self._read_centers(name))
        self._metric.check_samples(centers, name)
        return find_nearest_center(batch.rows, self._metric.transform(centers), self._metric)
