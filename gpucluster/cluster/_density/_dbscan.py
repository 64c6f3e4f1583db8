"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996)."""

import sys
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Self

from sklearn.base import ClusterMixin

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.constraints import Integer, Real
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.inputs import as_array, is_dask_array, read_weights
from gpucluster._arrays.ops import assign, take
from gpucluster._arrays.sparse import as_sparse, is_sparse
from gpucluster._distance.base import PRECOMPUTED
from gpucluster._distance.registry import get_metric
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.parameters import (
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    MinkowskiPower,
    define_estimator,
)
from gpucluster._estimator.state import ArrayField, ValueField, make_index_field, make_labels_field
from gpucluster._kernels.selection import Cost
from gpucluster._search.density import (
    find_components_within,
    find_core_samples,
    find_nearest_member,
)
from gpucluster._search.index import Index, list_positions
from gpucluster._search.neighbors import build_index
from gpucluster._search.precomputed import take_matrix_columns
from gpucluster.cluster._density._dbscan_dask import Job, check_partitionable, run_dask_dbscan
from gpucluster.cluster._density._labels import relabel_by_first_index


def run_dbscan(
    index: Index, max_rdist: float, min_samples: int, weights: Array | None
) -> tuple[Array, Array]:
    """Find core samples, connect them, and assign border samples. Return labels and cores."""
    weights = None if weights is None else take(weights, index.order)
    is_core = find_core_samples(index, max_rdist, min_samples, weights)

    components, n_clusters = find_components_within(index, is_core, max_rdist)
    labels, _ = relabel_by_first_index(index.restore_order(components), n_clusters)

    non_core = list_positions(~is_core, None)
    core_indices = list_positions(labels >= 0, index.n_samples - non_core.shape[0])
    nearest_cores = find_nearest_member(index, non_core, is_core, max_rdist)
    assign(labels, take(index.order, non_core), _take_labels(labels, nearest_cores))
    return labels, core_indices


def _take_labels(labels: Array, indices: Array) -> Array:
    """Return `labels[indices]`, with -1 where an index is -1."""
    xp = get_namespace(indices)
    return xp.where(indices >= 0, take(labels, xp.maximum(indices, 0)), -1)


@define_estimator
class DBSCAN(ClusterMixin, MetricEstimator):  # type: ignore[misc]
    """Density-based clustering, exact and in linear memory for any `eps`.

    A sample is a core sample if at least `min_samples` samples, itself included, are within `eps`
    of it. Core samples within `eps` of each other are in one cluster. Any other sample joins the
    cluster of its nearest core sample within `eps`, or is noise, labeled -1.

    Attributes
    ----------
    labels_, core_sample_indices_, components_
        As in scikit-learn. Clusters are numbered by their first core sample.

    Examples
    --------
    >>> from gpucluster.cluster import DBSCAN
    >>> model = DBSCAN(eps=1, min_samples=2).fit([[0], [1], [5], [6], [20]])
    >>> model.labels_.tolist()
    [0, 0, 1, 1, -1]
    >>> model.predict([[6.5], [9]]).tolist()
    [1, -1]
    """

    eps: Annotated[
        float, Real(exclude_min=True), "The radius of a neighborhood; in meters for 'geo'."
    ] = 0.5
    _: KW_ONLY
    min_samples: Annotated[
        int, Integer(1), "The number, or total weight, of samples in a core sample's neighborhood."
    ] = 5
    metric: MetricOrPrecomputed = "euclidean"
    metric_params: MetricParams = None
    p: MinkowskiPower = None
    algorithm: Ignored = "auto"
    leaf_size: Ignored = 30
    n_jobs: Ignored = None
    device: DeviceName = "auto"

    _supports_sparse = _supports_dask = True
    _fields = MetricEstimator._fields | {
        "labels_": make_labels_field(None, min=-1),
        "core_sample_indices_": make_index_field(
            "n_cores", "n_samples", is_output=True, is_optional=True
        ),
        "components_": ArrayField(
            "n_cores n_features", kinds="biuf", allows_sparse=True, is_output=True, is_optional=True
        ),
        "_max_rdist": ValueField(Real(), key="max_rdist"),
    }

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the samples `X`, each of which counts `sample_weight` times toward density."""
        return self._run_fit(X, sample_weight=sample_weight)

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_search_cost(samples, samples.shape[0], self.metric, n_rounds=3)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        n_cores = as_array(self.core_sample_indices_, "core_sample_indices_").shape[0]
        return estimate_search_cost(samples, n_cores, self._metric.name)

    def _fit(self, call: Call, sample_weight: Any = None) -> None:
        if is_dask_array(call.samples):
            self._fit_dask_array(call, sample_weight)
            return
        weights = read_weights(sample_weight, call.samples.shape[0])
        weights = None if weights is None else call.device.put(weights)
        index = self._build_index(call)
        self._set_max_rdist()
        self.labels_, self.core_sample_indices_ = run_dbscan(
            index, self._max_rdist, self.min_samples, weights
        )
        self.components_ = take(
            call.samples, get_device(call.samples).put(self.core_sample_indices_)
        )

    def _set_max_rdist(self) -> None:
        # Finite, as an infinite score marks the samples that a search excludes.
        self._max_rdist = min(self._metric.convert_to_rdist(self.eps), sys.float_info.max)

    def _fit_dask_array(self, call: Call, sample_weight: Any) -> None:
        import dask.array.routines

        samples = call.samples
        check_partitionable(get_metric(self.metric), self.metric_params, samples.shape[1])
        head = next(chunk for chunk in samples.blocks if chunk.shape[0])[:63].compute()
        self._fit_metric(replace(call, samples=head))
        self._set_max_rdist()
        job = Job(self._metric, self._max_rdist, self.min_samples, self.device)
        self.labels_, is_core = run_dask_dbscan(samples, sample_weight, job)
        self.core_sample_indices_ = dask.array.routines.nonzero(is_core)[0]
        self.components_ = samples[is_core]
        self.device_ = self.device

    def predict(self, X: Any) -> Any:
        """Return the cluster of each sample's nearest core sample within `eps`, or -1."""
        return self._map_queries(self._predict_batch, X)

    def _predict_batch(self, batch: Batch) -> Array:
        device = batch.device
        rows = batch.rows
        core_indices = device.put(as_array(self.core_sample_indices_, "core_sample_indices_"))
        if core_indices.shape[0] == 0:
            return device.full(len(batch), -1, device.xp.int64)
        if self._metric is PRECOMPUTED:
            rows = cores = take_matrix_columns(rows, core_indices)
        else:
            cores = (
                self.components_
                if is_sparse(self.components_)
                else self._read_centers("components_")
            )
            self._metric.check_samples(cores := device.put(cores), "components_")
            cores = self._metric.transform(cores)
            cores = as_sparse(device.put(cores, device.xp.float64)) if is_sparse(rows) else cores
        index = build_index(cores, self._metric, len(batch))
        nearest = index.find_nearest(index.make_queries(rows, self._max_rdist), 1)[1][:, 0]
        core_labels = take(device.put(as_array(self.labels_, "labels_")), core_indices)
        return _take_labels(core_labels, nearest)
