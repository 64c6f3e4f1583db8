"""The mean distance classifier."""

from dataclasses import KW_ONLY
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.inputs import get_float_name
from gpucluster._arrays.ops import assign, count_group_sizes, find_nonzero, take
from gpucluster._arrays.sorting import argsort_labels
from gpucluster._arrays.sparse import is_sparse
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_matrix_cost
from gpucluster._estimator.labels import decode_labels
from gpucluster._estimator.parameters import DeviceName, MetricName, MetricParams, define_estimator
from gpucluster._estimator.state import make_index_field
from gpucluster._kernels.interface import MATRIX_TOLERANCE
from gpucluster._kernels.selection import Cost
from gpucluster._search.group_sums import sum_distances_by_group
from gpucluster.neighbors._base import TransformedSamplesField
from gpucluster.neighbors._classifier import Classifier


@define_estimator
class MeanDistanceClassifier(Classifier):
    """Classify by the smallest mean distance to a class's training samples.

    Attributes
    ----------
    classes_

    Examples
    --------
    >>> from gpucluster.neighbors import MeanDistanceClassifier
    >>> model = MeanDistanceClassifier().fit([[0], [10], [7]], ["a", "a", "b"])
    >>> model.mean_distances([[4]]).tolist()
    [[5.0, 3.0]]
    >>> model.predict([[4]]).tolist()
    ['b']
    """

    metric: MetricName = "euclidean"
    _: KW_ONLY
    metric_params: MetricParams = None
    device: DeviceName = "auto"

    _fields = Classifier._fields | {
        "_samples": TransformedSamplesField(),
        "_class_sizes": make_index_field("n_classes", None, min=1, key="class_sizes"),
    }

    def _check_state(self) -> None:
        if is_sparse(self._samples) or sum(self._class_sizes.tolist()) != self._samples.shape[0]:
            raise ValueError("class_sizes must sum to the number of dense samples.")

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return Cost()

    def _estimate_query_cost(self, samples: Array) -> Cost:
        return estimate_matrix_cost(samples.shape[0], self._samples.shape, self._metric.name)

    def _fit(self, call: Call, y: Any = None) -> None:
        codes = self._encode_classes(call, y)
        self._samples = take(self._fit_metric(call), argsort_labels(codes, len(self.classes_)))
        self._class_sizes = count_group_sizes(codes, len(self.classes_))

    def mean_distances(self, X: Any) -> Any:
        """Return each query's mean distance to each class, as (n_queries, n_classes)."""
        return self._map_class_queries(self._compute_batch_means, X)

    def _compute_batch_means(self, batch: Batch) -> Array:
        return self._compute_means(batch.rows, get_float_name(batch.raw))

    def predict(self, X: Any) -> Any:
        """Return the class of smallest mean distance; the first in `classes_` if they tie."""
        return self._map_class_queries(self._predict_batch, X)

    def _predict_batch(self, batch: Batch) -> Array:
        xp = batch.device.xp

        def mask_candidates(rows: Array, dtype_name: str, error: float) -> Array:
            means = self._compute_means(rows, dtype_name)
            return xp.astype(means <= xp.min(means, axis=1, keepdims=True) * (1 + error), xp.int32)

        # Filter in float32, and refine the ambiguous queries in float64.
        candidates = mask_candidates(batch.rows, "float32", 4 * MATRIX_TOLERANCE[4])
        if (ambiguous := find_nonzero(xp.sum(candidates, axis=1) > 1)).shape[0]:
            assign(
                candidates,
                ambiguous,
                mask_candidates(take(batch.rows, ambiguous), "float64", 1e-13),
            )
        return decode_labels(self.classes_, xp.argmax(candidates, axis=1))

    def _compute_means(self, rows: Array, dtype_name: str) -> Array:
        device = get_device(rows)
        sums = sum_distances_by_group(
            rows, device.put(self._samples), self._class_sizes, self._metric, dtype_name
        )
        return sums / device.put(self._class_sizes, device.xp.float64)
