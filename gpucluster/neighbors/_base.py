"""The base of estimators that search their training samples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.constraints import Choice, Integer
from gpucluster._arrays.devices import Device, get_device, get_namespace
from gpucluster._arrays.inputs import as_array, as_floats, get_float_name, make_sparse_like
from gpucluster._arrays.memory import map_rows
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.base import PRECOMPUTED
from gpucluster._estimator.call import Call, warn_caller
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.parameters import get_parameters
from gpucluster._estimator.state import TEXT, ArrayField, Field, SizeField, ValueField
from gpucluster._kernels.selection import Cost
from gpucluster._search.neighbors import NeighborSearch, is_quick_to_scan


class TransformedSamplesField(ArrayField):
    """Training samples in the form that the kernels take."""

    def __init__(self) -> None:
        super().__init__("n_samples n_transformed_features", allows_sparse=True, key="samples")

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        value = super().restore(name, value, sizes)
        return as_floats(value, get_float_name(value))


class NeighborsEstimator(MetricEstimator):
    _supports_sparse = True
    _fields = MetricEstimator._fields | {
        "n_samples_fit_": SizeField("n_samples"),
        "effective_metric_": ValueField(TEXT),
        "_samples": TransformedSamplesField(),
        "_n_neighbors": ValueField(Integer(1), key="n_neighbors"),
        "_search": Field(),
        # An empty array of the training input's kind, for results about the training samples.
        "_output_template": Field(is_output=True),
    }
    n_neighbors: int

    def _check_state(self) -> None:
        self._metric.check_layout(self._samples)
        if self._metric is PRECOMPUTED and self.n_samples_fit_ != self.n_features_in_:
            raise ValueError("The precomputed distance matrix is not square.")

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return _estimate_index_cost(samples, self.metric)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        cost = estimate_search_cost(samples, self.n_samples_fit_, self._metric.name)
        index_cost = _estimate_index_cost(self._samples, self._metric.name)
        return Cost(
            max(cost.operations, index_cost.operations),
            cost.portable_operations + index_cost.portable_operations,
            resident_device=get_device(self._samples) if hasattr(self, "_search") else None,
            is_host_only=cost.is_host_only or index_cost.is_host_only,
        )

    def _fit_samples(self, call: Call) -> None:
        rows = self._fit_metric(call)
        # The model must not change if the user later changes X.
        if is_sparse(rows):
            rows = rows.copy()
        elif rows is call.samples:
            rows = map_rows(lambda block: block, rows, rows.shape[1], rows.dtype)
        self._samples = rows
        self._search = NeighborSearch(rows, self._metric)
        self._output_template = np.empty(0)
        self._n_neighbors = self.n_neighbors
        self.n_samples_fit_ = rows.shape[0]
        self.effective_metric_ = self._metric.name

    def _get_search(self, device: Device) -> NeighborSearch:
        """Return the search on `device`, to which the training samples move if necessary."""
        search = getattr(self, "_search", None)
        if search is None or get_device(search.rows) != device:
            self._samples = device.put(self._samples)
            search = self._search = NeighborSearch(self._samples, self._metric)
        return search

    def _get_fitted_parameter(self, name: str, value: Any = None) -> Any:
        """Return the validated argument `value` or, if it is None, the parameter as fitted."""
        self._check_fitted()
        if value is not None:
            return get_parameters(self)[name].validate(value)
        if getattr(self, name) != (value := getattr(self, f"_{name}")):
            warn_caller(
                f"{name} has changed since fit, so the fitted {name}={value!r} is used. "
                "Call fit again."
            )
        return value

    def _run_self_query[Result](self, compute: Callable[[Call], Result]) -> Result:
        """Return `compute(call)` for a call whose queries are the training samples."""
        return self._run_query(compute, self._get_output_template(None), lambda _: self._samples)

    def _get_output_template(self, X: Any) -> Any:
        return getattr(self, "_output_template", np.empty(0)) if X is None else X

    def _map_neighbors(
        self, method: Callable[..., Any], X: Any, k: int, *arguments: Any, output_bytes: float = 32
    ) -> Any:
        """Return `method(distances, indices, *arguments)` for the `k` nearest neighbors of `X`."""
        if k > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k} and n_samples_fit = {self.n_samples_fit_}"
            )
        if X is not None:
            return self._map_queries(
                self._query_batch,
                X,
                method.__name__,
                k,
                arguments,
                output_bytes=40 * k + output_bytes,
            )

        def compute(call: Call) -> Any:
            return call.convert_output(
                method(*self._get_search(call.device).find_nearest(None, k), *arguments)
            )

        return self._run_self_query(compute)

    def _query_batch(
        self, batch: Batch, method_name: str, k: int, arguments: tuple[Any, ...]
    ) -> Any:
        neighbors = self._get_search(batch.device).find_nearest(batch.rows, k)
        return getattr(self, method_name)(*neighbors, *arguments)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Return the distances to each query's nearest training samples, and their indices.

        Both are (n_queries, n_neighbors), nearest first, with ties by index. If `X` is None, the
        queries are the training samples, and none is its own neighbor.
        """
        k = self._get_fitted_parameter("n_neighbors", n_neighbors)
        return self._map_neighbors(self._select_outputs, X, k, return_distance)

    def _select_outputs(self, distances: Array, indices: Array, return_distance: bool) -> Any:
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return `kneighbors` as a sparse matrix of ones or, for mode="distance", of distances."""
        distances, indices = (
            as_array(array, "result") for array in self.kneighbors(X, n_neighbors)
        )
        with (device := get_device(indices)).activate():
            indptr = device.arange(indices.shape[0] + 1) * indices.shape[1]
            flat = (device.xp.reshape(array, (-1,)) for array in (distances, indices))
            return self._make_graph(X, mode, *flat, indptr)

    def _make_graph(self, X: Any, mode: str, *csr_arrays: Array) -> Any:
        values, indices, indptr = csr_arrays
        if Choice("connectivity", "distance").check("mode", mode) == "connectivity":
            values = get_namespace(values).ones_like(values)
        return make_sparse_like(
            self._get_output_template(X), values, indices, indptr, self.n_samples_fit_
        )

    def __getstate__(self) -> dict[str, Any]:
        """The index is omitted, and is rebuilt by the next query."""
        return {name: value for name, value in super().__getstate__().items() if name != "_search"}


def _estimate_index_cost(samples: Array, metric: str) -> Cost:
    """Assume queries that number a tenth of the training samples."""
    cost = estimate_search_cost(samples, samples.shape[0], metric).scale(0.1)
    needs_kernels = metric != PRECOMPUTED.name and not is_sparse(samples)
    # A large index is expected to serve many queries, so even one query counts as a large job.
    is_large = needs_kernels and not is_quick_to_scan(samples)
    return cost._replace(portable_operations=math.inf if is_large else 0)
