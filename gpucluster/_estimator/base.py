"""The base of every estimator: how a fit and a query run."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils.validation import check_is_fitted, validate_data

from gpucluster._arrays import Array
from gpucluster._arrays.batches import MIN_BATCH_SIZE
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.inputs import (
    LazyDataFrame,
    as_array,
    is_dask_array,
    move_off_gpu,
    read_samples,
)
from gpucluster._arrays.settings import bind_settings
from gpucluster._distance.base import Metric
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._estimator.call import Call, open_call, run_with_cpu_fallback
from gpucluster._estimator.parameters import get_parameters
from gpucluster._estimator.progress import FitTasks
from gpucluster._estimator.state import TEXT, ArrayField, Field, SizeField, ValueField
from gpucluster._kernels.selection import Cost
from gpucluster._search.precomputed import read_distances


class Estimator(CallbackSupportMixin, BaseEstimator):  # type: ignore[misc]
    """A subclass declares its parameters and `_fields`, and implements `_fit` and its costs.

    `_fit` runs on a draft: a copy with validated parameters and no earlier state. Its fields then
    replace the estimator's in one assignment, so a failed fit changes nothing. Queries read those
    fields, and of the parameters only `device`.
    """

    _fields: ClassVar[dict[str, Field]] = {
        "n_features_in_": SizeField("n_features"),
        "feature_names_in_": ArrayField("n_features", kinds=None, is_optional=True),
        "device_": ValueField(TEXT),
    }
    _supports_sparse = _supports_dask = False
    _metric: Metric = EUCLIDEAN
    _tasks: FitTasks
    device: Any

    @abstractmethod
    def _fit(self, call: Call, *arguments: Any, **options: Any) -> None:
        """Set the attributes in `_fields`."""

    @abstractmethod
    def _estimate_fit_cost(self, samples: Array) -> Cost:
        """Return the cost from which the device and the backend are selected."""

    def _estimate_query_cost(self, samples: Array) -> Cost:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        """Raise `ValueError` if parameters that are each valid conflict."""

    def _check_state(self) -> None:
        """Raise `ValueError` if loaded fields that are each valid conflict."""

    def _count_runs(self) -> int:
        """Return how many times `_fit` calls `_tasks.iterate`."""
        return 0

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the samples `X`. `y` is ignored."""
        return self._run_fit(X)

    def _run_fit(self, X: Any, is_incremental: bool = False, **data: Any) -> Self:
        """Call `_fit(call, **data)`. If `is_incremental`, the draft has the current state."""
        attempt = functools.partial(self._attempt_fit, X, is_incremental, data)
        run_with_cpu_fallback(attempt, [getattr(self, "random_state", None)])
        return self

    @with_callbacks  # type: ignore[untyped-decorator]
    def _attempt_fit(self, X: Any, is_incremental: bool, data: dict[str, Any]) -> None:
        draft = object.__new__(type(self))
        draft.__dict__.update(vars(self) if is_incremental else self._get_unfitted_attributes())
        for name, parameter in get_parameters(self).items():
            setattr(draft, name, parameter.validate(getattr(self, name)))
        draft._check_parameters()
        read = functools.partial(draft._read_input, is_fit=not is_incremental)
        with open_call(X, read, draft.device, draft._estimate_fit_cost) as call:
            draft.device_ = call.device.name
            callback_data = {"X": X, "y": data.get("y")}
            tasks = draft._tasks = FitTasks(
                self, callback_data, draft._count_runs(), draft._get_state
            )
            draft._fit(call, **data)
            state = {
                name: call.convert_output(value) if self._fields[name].is_output else value
                for name, value in draft._get_state().items()
            }
        del draft._tasks  # a reference cycle would keep the draft's arrays alive
        self.__dict__ = self._get_unfitted_attributes() | state
        tasks.end()

    def _get_unfitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._fields}

    def _get_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self._fields}

    def _run_query[Result](
        self, compute: Callable[[Call], Result], X: Any, read: Callable[[Any], Array] | None = None
    ) -> Result:
        """Return `compute(call)` for a call on the queries `X`."""
        self._check_fitted()
        device = get_parameters(self)["device"].validate(self.device)

        def attempt() -> Result:
            with open_call(X, read or self._read_input, device, self._estimate_query_cost) as call:
                return compute(call)

        return run_with_cpu_fallback(attempt)

    def _map_queries(
        self, method: Callable[..., Any], X: Any, *arguments: Any, output_bytes: float = 32
    ) -> Any:
        """Return `method(batch, *arguments)` for all batches of `X`, in its kind of array.

        `method` is a method of this estimator, and needs about `output_bytes` for each sample.
        """
        if is_dask_array(X):
            return self._map_dask_queries(method.__name__, X, arguments, output_bytes)

        def compute(call: Call) -> Any:
            batches = call.open_batches(self._metric, output_bytes)
            return call.convert_output(batches.map_samples(method, *arguments))

        return self._run_query(compute, X, functools.partial(self._read_input, is_lazy=True))

    def _map_dask_queries(self, name: str, X: Any, arguments: Any, output_bytes: float) -> Any:
        """Return a lazy Dask array, each of whose chunks is a call of its own."""
        import dask

        def query(chunk: Array, model: Self) -> Any:
            if chunk.shape[0] == 0:
                return meta[:0]
            return model._map_queries(
                getattr(model, name), chunk, *arguments, output_bytes=output_bytes
            )

        samples = read_samples(X, dask=True)
        model = copy.copy(self)
        if hasattr(model, "cluster_centers_"):
            model.__dict__.pop("labels_", None)  # large, and not needed
        meta = query(next(chunk for chunk in samples.blocks if chunk.shape[0])[:1].compute(), model)
        if not hasattr(meta, "shape"):
            raise TypeError(
                "A method that returns several arrays does not support a Dask array as X."
            )
        # As a task of its own, the model is sent to each worker once.
        delayed_model = dask.delayed(model, pure=False, traverse=False)
        shape = (
            {"drop_axis": 1} if meta.ndim == 1 else {"chunks": (samples.chunks[0], meta.shape[1:])}
        )
        return samples.map_blocks(bind_settings(query), delayed_model, meta=meta[:0], **shape)

    def _read_input(self, X: Any, is_fit: bool = False, is_lazy: bool = False) -> Array:
        """Return `X` as samples. A fit records its features, and a query must match them.

        With `is_lazy`, a dataframe is converted a batch at a time.
        """
        metric = getattr(self, "metric", None) if is_fit else self._metric.name
        is_dataframe = hasattr(X, "columns") and hasattr(X, "shape") and not hasattr(X, "dask")
        read = functools.partial(
            read_samples, metric=metric, sparse=self._supports_sparse, dask=self._supports_dask
        )
        if metric == "precomputed":
            samples = read_distances(X, require_square=is_fit)
        elif is_dataframe and is_lazy and X.shape[0] > MIN_BATCH_SIZE:
            samples = LazyDataFrame(X, read)
        else:
            samples = read(X)
        has_names = is_dataframe and X.shape == samples.shape
        if has_names or hasattr(self, "feature_names_in_"):
            shaped = X if has_names else np.empty((0, samples.shape[1]))
            validate_data(self, shaped, reset=is_fit, skip_check_array=True)
        elif is_fit:
            self.n_features_in_: int = samples.shape[1]
        elif samples.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {samples.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return samples

    def _read_centers(self, name: str) -> Array:
        """Return a fitted attribute of shape (n, n_features), which users may have replaced."""
        centers = as_array(getattr(self, name), name)
        if centers.ndim != 2 or centers.shape[1] != self.n_features_in_ or not centers.shape[0]:
            raise ValueError(
                f"{name} must have shape (n, {self.n_features_in_}); got {centers.shape}."
            )
        return centers

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # much faster than check_is_fitted
            check_is_fitted(self)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "device_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        is_precomputed = getattr(self, "metric", None) == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.positive_only = is_precomputed
        tags.input_tags.sparse = self._supports_sparse or is_precomputed
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Pickle GPU arrays as NumPy's, so that the model loads on any machine."""
        return {name: move_off_gpu(value) for name, value in super().__getstate__().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "device_" in state and str(state["device"]).startswith("cuda") and get_cuda_error():
            self.device = "auto"
