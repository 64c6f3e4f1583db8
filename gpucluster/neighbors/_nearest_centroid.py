"""The nearest centroid classifier."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.constraints import Choice, Real
from gpucluster._arrays.covariance import compute_covariance, is_invertible
from gpucluster._arrays.devices import HOST, get_device
from gpucluster._arrays.inputs import as_array
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import compute_segment_ids, count_group_sizes, take
from gpucluster._arrays.sparse import is_sparse, replace_values
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_assignment_cost
from gpucluster._estimator.labels import decode_labels
from gpucluster._estimator.parameters import (
    ARRAY,
    DeviceName,
    MetricName,
    MetricParams,
    define_estimator,
)
from gpucluster._estimator.state import ArrayField
from gpucluster._kernels.selection import Cost
from gpucluster._search.centroids import compute_group_centroids, compute_group_means
from gpucluster.metrics.pairwise import pairwise_distances
from gpucluster.neighbors._classifier import Classifier


def _is_euclidean(model: "NearestCentroid") -> bool:
    return (model._metric.name if model.__sklearn_is_fitted__() else model.metric) == "euclidean"


@define_estimator
class NearestCentroid(Classifier):
    """Classify by the nearest class centroid.

    A centroid is the class's mean: its median for "manhattan", its mode for the Hamming metrics,
    and its mean on the sphere for "geo" and "haversine".

    Attributes
    ----------
    centroids_, classes_, class_prior_, deviations_, within_class_std_dev_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.neighbors import NearestCentroid
    >>> model = NearestCentroid().fit([[0], [2], [8], [10]], ["a", "a", "b", "b"])
    >>> model.centroids_.tolist(), model.predict([[4], [6]]).tolist()
    ([[1.0], [9.0]], ['a', 'b'])
    """

    metric: MetricName = "euclidean"
    _: KW_ONLY
    shrink_threshold: Annotated[
        float | None,
        Real(exclude_min=True),
        "Shrink each centroid toward the overall mean by this many standard errors, which removes "
        "features that do not separate the classes (Tibshirani and others, 2002).",
    ] = None
    priors: Annotated[
        Any,
        Choice("uniform", "empirical"),
        ARRAY,
        "The class probabilities. Unless they are equal, decision_function decides.",
    ] = "uniform"
    metric_params: Annotated[
        MetricParams,
        "The metric's p, V or VI. V and VI are estimated from the pooled within-class covariance "
        "if not given, or from all samples if that is singular.",
    ] = None
    device: DeviceName = "auto"

    _supports_sparse = True
    _fields = Classifier._fields | {
        "centroids_": ArrayField("n_classes n_features", is_output=True),
        "deviations_": ArrayField("n_classes n_features", allows_infinity=True, is_output=True),
        "within_class_std_dev_": ArrayField("n_features", min=0, is_output=True),
        "class_prior_": ArrayField("n_classes", min=0),
    }

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return Cost(samples.size, 12 * samples.size)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        return estimate_assignment_cost(samples, len(self.classes_), self._metric.name)

    def _fit(self, call: Call, y: Any = None) -> None:
        codes = self._encode_classes(call, y)
        if (n_classes := len(self.classes_)) < 2:
            raise ValueError("The number of classes has to be greater than one; got 1 class")
        sizes = count_group_sizes(codes, n_classes)
        self.class_prior_ = self._compute_priors(sizes)
        samples = call.device_samples
        self._fit_metric(call, self._pool_covariance(samples, codes, n_classes))
        centroids = compute_group_centroids(samples, codes, n_classes, self._metric)
        mean, squares = _compute_moments(samples, codes, centroids, sizes)
        self.within_class_std_dev_ = np.sqrt(squares / max(samples.shape[0] - n_classes, 1))
        self._shrink_centroids(HOST.put(centroids), mean, sizes)

    def _pool_covariance(self, samples: Array, codes: Array, n_classes: int) -> dict[str, Array]:
        """Return the metric's V from the within-class covariance, unless that is singular."""
        if (
            self.metric not in ("mahalanobis", "seuclidean")
            or self.metric_params
            or is_sparse(samples)
        ):
            return {}
        n_samples, n_features = samples.shape
        is_full = self.metric == "mahalanobis"
        if n_samples - n_classes < (n_features if is_full else 1):
            return {}
        residuals = samples - take(compute_group_means(samples, codes, n_classes), codes)
        pooled = compute_covariance((residuals,), np.zeros(n_features), is_full)
        if not (is_invertible(pooled) if is_full else pooled.all()):
            return {}
        return {"V": pooled * (n_samples - 1) / (n_samples - n_classes)}

    def _compute_priors(self, sizes: Array) -> Array:
        if isinstance(self.priors, str):
            priors = sizes if self.priors == "empirical" else np.ones(len(sizes))
        else:
            priors = HOST.put(as_array(self.priors, "priors"), np.float64)
        if priors.shape != sizes.shape or not ((priors >= 0).all() and 0 < priors.sum() < np.inf):
            raise ValueError(
                f"priors must be {len(sizes)} non-negative numbers, one for each class."
            )
        if np.ptp(priors) and self.metric != "euclidean":
            raise ValueError(f"Unequal priors require metric='euclidean'; got {self.metric!r}.")
        return priors / priors.sum()

    def _shrink_centroids(self, centroids: Array, mean: Array, sizes: Array) -> None:
        std = self.within_class_std_dev_
        errors = np.sqrt(1 / sizes - 1 / sizes.sum())[:, None] * (std + np.median(std))
        deviations = np.divide(centroids - mean, errors, np.zeros_like(errors), where=errors > 0)
        if self.shrink_threshold is not None:
            deviations = np.sign(deviations) * np.maximum(
                np.abs(deviations) - self.shrink_threshold, 0
            )
            centroids = np.where(errors > 0, mean + errors * deviations, centroids)
        self.centroids_ = centroids
        self.deviations_ = deviations

    def predict(self, X: Any) -> Any:
        """Return the class of each query's nearest centroid."""
        return self._map_class_queries(self._predict_batch, X)

    def _predict_batch(self, batch: Batch) -> Array:
        if np.ptp(self.class_prior_) == 0:
            return decode_labels(self.classes_, self._find_nearest_center(batch, "centroids_"))
        return decode_labels(
            self.classes_, batch.device.xp.argmax(self._compute_scores(batch), axis=1)
        )

    @available_if(_is_euclidean)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        """Return twice the log prior, minus the squared distance in within-class deviations."""
        return self._map_class_queries(self._compute_decisions, X)

    def _compute_decisions(self, batch: Batch) -> Array:
        scores = self._compute_scores(batch)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @available_if(_is_euclidean)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`."""
        return self._map_class_queries(self._compute_softmax, X, True)

    @available_if(_is_euclidean)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        """Return the softmax of the classes' discriminant scores."""
        return self._map_class_queries(self._compute_softmax, X, False)

    def _compute_softmax(self, batch: Batch, is_log: bool) -> Array:
        xp = batch.device.xp
        scores = self._compute_scores(batch)
        scores = scores - xp.max(scores, axis=1, keepdims=True)
        scores = scores - xp.log(xp.sum(xp.exp(scores), axis=1, keepdims=True))
        return scores if is_log else xp.exp(scores)

    def _compute_scores(self, batch: Batch) -> Array:
        device = batch.device
        std = HOST.put(as_array(self.within_class_std_dev_, "within_class_std_dev_"))
        scales = device.put(1 / np.where(std > 0, std, 1))
        rows = device.put(batch.rows if self._metric.scale == 1 else batch.raw, device.xp.float64)
        if is_sparse(rows):
            rows = replace_values(rows, rows.data * take(scales, rows.indices))
        else:
            rows = rows * scales
        centroids = device.put(self._read_centers("centroids_")) * scales
        squares = pairwise_distances(rows, centroids, "sqeuclidean", device=device)
        with np.errstate(divide="ignore"):
            return device.put(2 * np.log(self.class_prior_)) - squares


def _compute_moments(
    samples: Array, codes: Array, centroids: Array, sizes: Array
) -> tuple[Array, Array]:
    """Return each feature's mean, and its sum of squares about the samples' class centroids."""
    device = get_device(samples)
    xp = device.xp
    n_samples, n_features = samples.shape
    if is_sparse(samples):
        entries = (
            take(codes, compute_segment_ids(samples.indptr, samples.nnz)) * n_features
            + samples.indices
        )
        centroid_values = take(xp.reshape(centroids, (-1,)), entries)
        means = HOST.put(centroids)
        # Sum as if every value were zero, then correct for the stored ones.
        corrections = replace_values(
            samples, (samples.data - centroid_values) ** 2 - centroid_values**2
        )
        correction_sums = HOST.put(corrections.T @ device.full(n_samples, 1.0, xp.float64))
        return sizes @ means / n_samples, np.maximum(sizes @ means**2 + correction_sums, 0)

    def sum_block(start: int, stop: int) -> Array:
        block = xp.astype(samples[start:stop, :], xp.float64)
        ones = device.full(stop - start, 1.0, xp.float64)
        return xp.stack([ones @ block, ones @ (block - take(centroids, codes[start:stop])) ** 2])

    sums, squares = HOST.put(sum(map_blocks(sum_block, n_samples, 32 * n_features, device)))
    return sums / n_samples, squares
