"""Nearest neighbor and radius queries."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer, Real
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.inputs import convert_like
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import (
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    MinkowskiPower,
    define_estimator,
)
from gpucluster._estimator.state import ValueField
from gpucluster.neighbors._base import NeighborsEstimator


@define_estimator
class NearestNeighbors(NeighborsEstimator):
    """Exact search for the nearest samples, or for all samples within a radius.

    Attributes
    ----------
    n_samples_fit_, effective_metric_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.neighbors import NearestNeighbors
    >>> model = NearestNeighbors(2).fit([[0], [1], [5]])
    >>> distances, indices = model.kneighbors([[4]])
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 3.0]], [[2, 1]])
    """

    n_neighbors: Annotated[int, Integer(1), "The default for kneighbors."] = 5
    _: KW_ONLY
    radius: Annotated[float, Real(), "The default for radius_neighbors."] = 1.0
    metric: MetricOrPrecomputed = "minkowski"
    p: MinkowskiPower = 2
    metric_params: MetricParams = None
    algorithm: Ignored = "auto"
    leaf_size: Ignored = 30
    n_jobs: Ignored = None
    device: DeviceName = "auto"

    _fields = NeighborsEstimator._fields | {"_radius": ValueField(Real(), key="radius")}

    def _fit(self, call: Call) -> None:
        self._fit_samples(call)
        self._radius = self.radius

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Return the distances and indices of the training samples within `radius` of each query.

        Each is a NumPy array of objects, which holds an array for each query.
        """

        def split_by_query(distances: Array, indices: Array, indptr: Array) -> Any:
            ranges = list(itertools.pairwise(to_host(indptr).tolist()))

            def split(values: Array) -> Array:
                values = convert_like(values, self._get_output_template(X))
                return np.fromiter(
                    (values[start:stop] for start, stop in ranges), object, len(ranges)
                )

            return (split(distances), split(indices)) if return_distance else split(indices)

        return self._query_radius(X, radius, sort_results, split_by_query)

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Return `radius_neighbors` as a sparse matrix of ones, or of distances."""
        return self._query_radius(
            X, radius, sort_results, functools.partial(self._make_graph, X, mode)
        )

    def _query_radius(
        self, X: Any, radius: Any, is_sorted: bool, convert: Callable[..., Any]
    ) -> Any:
        """Return `convert(distances, indices, indptr)`."""
        radius = self._get_fitted_parameter("radius", radius)

        def compute(call: Call) -> Any:
            batches = call.open_batches(self._metric)

            def iterate_queries() -> Iterator[Any]:
                return iter([None]) if X is None else (batch.rows for batch in batches.iterate())

            return convert(
                *self._get_search(call.device).list_within(iterate_queries, radius, is_sorted)
            )

        if X is None:
            return self._run_self_query(compute)
        return self._run_query(compute, X, functools.partial(self._read_input, is_lazy=True))
