"""The base of the classifiers."""

from collections.abc import Callable
from typing import Any, Self

from sklearn.base import ClassifierMixin

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.inputs import as_array, get_dtype_kind, read_weights
from gpucluster._arrays.ops import count_true
from gpucluster._arrays.sorting import encode_labels
from gpucluster._arrays.sums import compute_repeatable_sum
from gpucluster._estimator.call import Call
from gpucluster._estimator.labels import read_labels
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.state import ArrayField


class Classifier(ClassifierMixin, MetricEstimator):  # type: ignore[misc]
    _fields = MetricEstimator._fields | {"classes_": ArrayField("n_classes", kinds=None)}
    classes_: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the samples `X` and their classes `y`."""
        return self._run_fit(X, y=y)

    def _encode_classes(self, call: Call, y: Any) -> Array:
        """Set `classes_`, and return each sample's index in it, on the device."""
        self.classes_, codes = encode_labels(read_labels(y, call.samples.shape[0]))
        return call.device.put(codes)

    def _map_class_queries(self, method: Callable[..., Any], X: Any, *arguments: Any) -> Any:
        """`_map_queries`, for a `method` that holds values for each sample and class."""
        self._check_fitted()
        return self._map_queries(method, X, *arguments, output_bytes=16 * len(self.classes_) + 32)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the fraction of the samples `X` whose predicted class is that in `y`."""
        predicted = as_array(self.predict(X), "predictions")
        n_samples = int(predicted.shape[0])
        expected = read_labels(y, n_samples, multi_output=predicted.ndim == 2)
        if (get_dtype_kind(expected) in "biuf") != (get_dtype_kind(predicted) in "biuf"):
            raise ValueError("y and the fitted classes mix strings and numbers.")
        weights = read_weights(sample_weight, n_samples)
        with (device := get_device(predicted)).activate():
            xp = device.xp
            is_correct = xp.all(
                xp.reshape(predicted == device.put(expected), (n_samples, -1)), axis=1
            )
            if weights is None:
                return count_true(is_correct) / n_samples
            weights = device.put(weights)
            return compute_repeatable_sum(
                xp.where(is_correct, weights, 0.0)
            ) / compute_repeatable_sum(weights)
