"""The k-nearest neighbors classifier."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer, Predicate
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.inputs import as_array, convert_like
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import assign, count_labels, take
from gpucluster._arrays.sorting import encode_labels
from gpucluster._arrays.sums import sum_rows
from gpucluster._estimator.call import Call
from gpucluster._estimator.labels import decode_labels, read_labels
from gpucluster._estimator.parameters import (
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    MinkowskiPower,
    define_estimator,
)
from gpucluster._estimator.state import BOOLEAN, ArrayField, Field, ValueField, make_index_field
from gpucluster.neighbors._base import NeighborsEstimator
from gpucluster.neighbors._classifier import Classifier

_WEIGHTS = Predicate(
    lambda value: callable(value) or Choice("uniform", "distance", None).accepts(value),
    "'uniform', 'distance' or a function",
)


class _ClassesField(Field):
    """An array of classes, or a list with one for each output."""

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        arrays = value if isinstance(value, list) else [value]
        sizes["n_outputs"] = len(arrays)
        for classes in arrays:
            ArrayField("n_classes", kinds=None).restore(name, classes, {})
        return value


@define_estimator
class KNeighborsClassifier(NeighborsEstimator, Classifier):
    """Classify by the vote of the nearest training samples.

    A tie goes to the first class in `classes_`. `y` may have a column for each of several outputs.

    Attributes
    ----------
    classes_, outputs_2d_, n_samples_fit_, effective_metric_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.neighbors import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0.5], [8]]).tolist()
    ['a', 'b']
    """

    n_neighbors: Annotated[int, Integer(1), "The number of neighbors that vote."] = 5
    _: KW_ONLY
    weights: Annotated[
        Any,
        _WEIGHTS,
        "With 'distance', a vote has the weight 1 / distance, and samples equal to the query take "
        "all the weight. A function maps an array of distances to one of weights.",
    ] = "uniform"
    metric: MetricOrPrecomputed = "minkowski"
    p: MinkowskiPower = 2
    metric_params: MetricParams = None
    algorithm: Ignored = "auto"
    leaf_size: Ignored = 30
    n_jobs: Ignored = None
    device: DeviceName = "auto"

    _fields = NeighborsEstimator._fields | {
        "classes_": _ClassesField(),
        "outputs_2d_": ValueField(BOOLEAN),
        "_codes": make_index_field("n_outputs n_samples", None, key="class_indices"),
        "_weights": ValueField(_WEIGHTS, key="weights"),
    }

    def _check_state(self) -> None:
        super()._check_state()
        is_listed = isinstance(self.classes_, list)
        if self.outputs_2d_ != is_listed or any(self._codes.max(axis=1) >= self._count_classes()):
            raise ValueError("class_indices, classes_ and outputs_2d_ do not agree.")

    def _count_classes(self) -> list[int]:
        return list(map(len, self.classes_ if self.outputs_2d_ else [self.classes_]))

    def _fit(self, call: Call, y: Any = None) -> None:
        labels = read_labels(y, call.samples.shape[0], multi_output=True)
        self.outputs_2d_ = labels.ndim == 2
        classes, codes = zip(
            *map(encode_labels, labels.T if self.outputs_2d_ else [labels]), strict=True
        )
        self._fit_samples(call)
        self.classes_ = list(classes) if self.outputs_2d_ else classes[0]
        self._codes = call.device.xp.stack(list(map(call.device.put, codes)))
        self._weights = self.weights

    def predict(self, X: Any) -> Any:
        """Return the class with the most votes for each query."""
        return self._map_votes(self._predict_from_neighbors, X)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's fraction of the votes for each query."""
        return self._map_votes(self._compute_probabilities, X)

    def _map_votes(self, method: Callable[..., Any], X: Any) -> Any:
        k = self._get_fitted_parameter("n_neighbors")
        # Only a function of the distances needs to know the queries' kind of array.
        is_function = callable(self._get_fitted_parameter("weights"))
        template = convert_like(np.empty(0), self._get_output_template(X)) if is_function else None
        return self._map_neighbors(
            method, X, k, template, output_bytes=16 * len(self.classes_) + 32
        )

    def _predict_from_neighbors(self, distances: Array, indices: Array, template: Any) -> Array:
        top_codes = self._reduce_votes(
            _find_top_classes,
            self._compute_weights(distances, template),
            indices,
            8 * indices.shape[1],
        )
        if not self.outputs_2d_:
            return decode_labels(self.classes_, top_codes[0])
        return np.column_stack(
            [
                classes[to_host(codes)]
                for classes, codes in zip(self.classes_, top_codes, strict=True)
            ]
        )

    def _compute_probabilities(self, distances: Array, indices: Array, template: Any) -> Any:
        fractions = self._reduce_votes(
            _compute_fractions, self._compute_weights(distances, template), indices, math.inf
        )
        return fractions if self.outputs_2d_ else fractions[0]

    def _reduce_votes(
        self,
        reduce: Callable[..., Array],
        weights: Array | None,
        indices: Array,
        max_columns: float,
    ) -> list[Array]:
        """Return `reduce(codes, weights, n_classes)` for each output, computed in blocks.

        `reduce` holds at most `max_columns` classes' votes for each query.
        """
        device = get_device(indices)
        xp = device.xp
        n_queries, k = indices.shape
        all_codes = self._codes = device.put(self._codes)

        def reduce_block(output: int, n_classes: int, start: int, stop: int) -> Array:
            codes = take(all_codes[output, :], xp.reshape(indices[start:stop, :], (-1,)))
            block_weights = None if weights is None else weights[start:stop, :]
            return reduce(xp.reshape(codes, (stop - start, k)), block_weights, n_classes)

        results = []
        for output, n_classes in enumerate(self._count_classes()):
            task = functools.partial(reduce_block, output, n_classes)
            results.append(
                xp.concat(
                    map_blocks(task, n_queries, 24 * (k + min(n_classes, max_columns)), device)
                )
            )
        return results

    def _compute_weights(self, distances: Array, template: Any) -> Array | None:
        device = get_device(distances)
        xp = device.xp
        if callable(self._weights):
            weights = as_array(self._weights(convert_like(distances, template)), "weights")
            weights = device.put(weights, xp.float64)
            if weights.shape != distances.shape or not xp.all(
                xp.isfinite(weights) & (xp.max(weights, axis=1, keepdims=True) > 0)
            ):
                raise ValueError(
                    "weights must return a finite weight for each distance, not all zero."
                )
            return weights
        if self._weights != "distance":
            return None
        is_equal = distances == 0
        # Scaled, as the inverse of a subnormal distance would overflow.
        inverses = 2.0**-64 / xp.where(is_equal, 1.0, distances)
        return xp.where(is_equal[:, :1], xp.astype(is_equal, xp.float64), inverses)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags


def _compute_fractions(codes: Array, weights: Array | None, n_classes: int) -> Array:
    votes = _count_votes(codes, weights, n_classes)
    return votes / sum_rows(votes)[:, None]


def _find_top_classes(codes: Array, weights: Array | None, n_classes: int) -> Array:
    device = get_device(codes)
    xp = device.xp
    n_queries, k = codes.shape
    if n_classes <= 8 * k:
        return xp.argmax(_count_votes(codes, weights, n_classes), axis=1)
    # Renumber each query's classes by their first index among its sorted codes.
    offsets = device.arange(n_queries)[:, None]
    keys = xp.reshape(codes + offsets * n_classes, (-1,))
    sorted_keys = xp.sort(keys, stable=False)
    ranks = xp.reshape(xp.searchsorted(sorted_keys, keys), codes.shape) - offsets * k
    best_indices = xp.argmax(_count_votes(ranks, weights, k), axis=1) + offsets[:, 0] * k
    return take(sorted_keys, best_indices) % n_classes


def _count_votes(codes: Array, weights: Array | None, n_classes: int) -> Array:
    device = get_device(codes)
    xp = device.xp
    n_queries, k = codes.shape
    bins = codes + device.arange(0, n_queries * n_classes, n_classes)[:, None]
    if weights is None:
        votes = xp.astype(count_labels(xp.reshape(bins, (-1,)), n_queries * n_classes), xp.float64)
    else:
        votes = device.zeros(n_queries * n_classes, xp.float64)
        for rank in range(k):  # in order, so that the sums round alike on every device
            assign(votes, bins[:, rank], take(votes, bins[:, rank]) + weights[:, rank])
    return xp.reshape(votes, (n_queries, n_classes))
