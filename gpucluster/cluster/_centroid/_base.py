"""The base of estimators that predict, transform and score by their centers."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.constraints import Choice, Integer, Real
from gpucluster._arrays.devices import Device
from gpucluster._arrays.inputs import check_max_abs, get_float_name
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.minkowski import MIN_SQUARABLE
from gpucluster._distance.registry import get_metric
from gpucluster._estimator.base import Estimator
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import require_matrix_memory
from gpucluster._estimator.state import TEXT, ArrayField, MetricField, ValueField, make_labels_field
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.matrix import compute_distance_matrix
from gpucluster.cluster._centroid._feature_subset import FeatureSubset
from gpucluster.cluster._centroid._lloyd import (
    AssignmentContext,
    LloydContext,
    assign_labels,
    compute_inertia,
    estimate_lloyd_cost,
)


class CenterEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):  # type: ignore[misc]
    _fields = Estimator._fields | {
        "_metric": MetricField(key="metric"),
        "cluster_centers_": ArrayField("n_clusters n_features", kinds="iuf", is_output=True),
        "labels_": make_labels_field("n_clusters"),
        "inertia_": ValueField(Real(), is_optional=True),
        "n_iter_": ValueField(Integer(0), is_optional=True),
        "kernels_": ValueField(TEXT),
    }
    metric: str
    cluster_centers_: Any

    def _check_state(self) -> None:
        Choice("euclidean", "cosine").check("metric", self._metric.name)

    def _open_dataset(self, call: Call, n_clusters: int, sample_weight: Any = None) -> Dataset:
        if (n_samples := call.samples.shape[0]) < n_clusters:
            raise ValueError(f"n_samples={n_samples} should be >= n_clusters={n_clusters}.")
        self._metric = get_metric(self.metric)
        data = call.open_dataset(self._metric, sample_weight)
        self.device_ = data.device_name
        return data

    def _check_squarable(self, max_abs: float) -> None:
        if 0 < max_abs < MIN_SQUARABLE:
            raise ValueError(
                f"X is too small to square: its largest magnitude is {max_abs:g}, and "
                f"{type(self).__name__} requires at least {MIN_SQUARABLE:g}. Rescale X."
            )

    def _make_context(self, data: Dataset, centers_max_abs: float) -> LloydContext:
        self._check_squarable(max(data.max_abs, centers_max_abs))
        return LloydContext.from_dataset(data, self._metric.allows_zero_norm, centers_max_abs)

    def _store_centers(
        self,
        data: Dataset,
        context: LloydContext,
        centers: Array,
        subset: FeatureSubset | None = None,
    ) -> Array:
        """Store `centers` in the input's precision. Return them as `predict` will use them."""
        centers = data.device.put(centers, getattr(data.device.xp, data.float_name))
        self.cluster_centers_ = centers if subset is None else subset.expand(centers)
        self.kernels_ = context.backend.NAME
        return data.device.put(self._metric.transform(centers), data.dtype)

    def _store_labels(self, data: Dataset, context: LloydContext, centers: Array) -> None:
        self.labels_ = data.map_samples(assign_labels, context, centers)
        self.inertia_ = compute_inertia(data, context, centers)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        return estimate_lloyd_cost(samples, self._n_features_out, 1)

    def _get_query_centers(self, device: Device, dtype: Any) -> Array:
        centers = self._metric.transform(device.put(self._read_centers("cluster_centers_")))
        return device.put(centers, dtype) if dtype == device.xp.float64 else centers

    def _prepare_query(self, batch: Batch) -> tuple[AssignmentContext, Array]:
        centers = self._get_query_centers(batch.device, batch.rows.dtype)
        max_abs = max(self._metric.bound_max_abs(batch.raw_max_abs) or 0, check_max_abs(centers))
        self._check_squarable(max_abs)
        backend = get_backend(batch.device, is_sparse=is_sparse(batch.rows))
        affine = fit_affine_transform(centers, max_abs)
        return AssignmentContext(backend, affine, self._metric.allows_zero_norm), centers

    def predict(self, X: Any) -> Any:
        """Return the index of each sample's nearest center."""
        return self._map_queries(self._predict_batch, X)

    def _predict_batch(self, batch: Batch) -> Array:
        return assign_labels(batch, *self._prepare_query(batch))

    def transform(self, X: Any) -> Any:
        """Return the distance from each sample to each center."""
        return self._map_queries(self._transform_batch, X)

    def _transform_batch(self, batch: Batch) -> Array:
        context, centers = self._prepare_query(batch)
        dtype_name = get_float_name(batch.raw)
        require_matrix_memory((batch.n_total_samples, centers.shape[0]), dtype_name, batch.device)
        dtype = getattr(batch.device.xp, dtype_name)
        return compute_distance_matrix(
            batch.rows, centers, self._metric, context.backend, dtype, context.affine
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the inertia of `X` about the fitted centers."""

        def compute(call: Call) -> float:
            data = call.open_dataset(self._metric, sample_weight, is_query=True)
            centers = self._get_query_centers(data.device, data.dtype)
            return -compute_inertia(data, self._make_context(data, check_max_abs(centers)), centers)

        return self._run_query(compute, X)

    @property
    def _n_features_out(self) -> int:
        return int(self.cluster_centers_.shape[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
