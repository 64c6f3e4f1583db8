"""The nearest prototype classifier."""

import warnings
from dataclasses import KW_ONLY
from typing import Annotated, Any

from sklearn.exceptions import ConvergenceWarning

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.constraints import Integer
from gpucluster._arrays.ops import assign, take
from gpucluster._arrays.sorting import encode_labels
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_assignment_cost
from gpucluster._estimator.labels import decode_labels
from gpucluster._estimator.parameters import (
    DeviceName,
    MetricName,
    MetricParams,
    RandomState,
    define_estimator,
    make_generator,
)
from gpucluster._estimator.state import ArrayField
from gpucluster._kernels.selection import Cost
from gpucluster._search.centroids import compute_group_centroids, iterate_group_members
from gpucluster.cluster._centroid._kmeans import KMeans
from gpucluster.cluster._centroid._lloyd import estimate_lloyd_cost
from gpucluster.neighbors._classifier import Classifier


@define_estimator
class PrototypeClassifier(Classifier):
    """Split each class by k-means, and classify by the nearest subclass centroid.

    Centroids are those of `NearestCentroid`.

    Attributes
    ----------
    classes_
    prototypes_ : array of shape (n_total_prototypes, n_features)
    prototype_classes_ : NumPy array
        The class of each prototype.

    Examples
    --------
    >>> from gpucluster.neighbors import PrototypeClassifier
    >>> X = [[0], [1], [20], [21], [9], [12]]
    >>> model = PrototypeClassifier(2, random_state=0).fit(X, ["a", "a", "a", "a", "b", "b"])
    >>> model.predict([[2], [10], [19]]).tolist()
    ['a', 'b', 'a']
    """

    n_prototypes: Annotated[
        int, Integer(1), "The prototypes of each class; fewer if it has fewer distinct samples."
    ] = 3
    _: KW_ONLY
    metric: MetricName = "euclidean"
    metric_params: MetricParams = None
    random_state: RandomState = None
    device: DeviceName = "auto"

    _fields = Classifier._fields | {
        "prototypes_": ArrayField("n_prototypes n_features", is_output=True),
        "prototype_classes_": ArrayField("n_prototypes", kinds=None),
    }

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_lloyd_cost(samples, self.n_prototypes, 20)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        return estimate_assignment_cost(samples, len(self.prototype_classes_), self._metric.name)

    def _fit(self, call: Call, y: Any = None) -> None:
        generator = make_generator(self.random_state)
        codes = self._encode_classes(call, y)
        rows = self._fit_metric(call)
        subclasses = codes * self.n_prototypes
        with warnings.catch_warnings(
            action="ignore", category=ConvergenceWarning
        ):  # few distinct samples
            for members in iterate_group_members(rows, codes, len(self.classes_)):
                n_clusters = min(self.n_prototypes, members.shape[0])
                kmeans = KMeans(
                    n_clusters, breathing=False, random_state=generator, device=call.device
                )
                labels = kmeans.fit_predict(take(rows, members))
                assign(subclasses, members, take(subclasses, members) + labels)
        used, groups = encode_labels(subclasses)
        self.prototypes_ = compute_group_centroids(
            call.device_samples, groups, len(used), self._metric
        )
        self.prototype_classes_ = self.classes_[used // self.n_prototypes]

    def predict(self, X: Any) -> Any:
        """Return the class of each query's nearest prototype."""
        return self._map_queries(self._predict_batch, X)

    def _predict_batch(self, batch: Batch) -> Array:
        return decode_labels(
            self.prototype_classes_, self._find_nearest_center(batch, "prototypes_")
        )
