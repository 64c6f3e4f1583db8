"""The one path through a public call, for estimators and functions alike."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batches, Dataset, compute_batch_size
from gpucluster._arrays.dask_dataset import DaskDataset
from gpucluster._arrays.devices import HOST, Device
from gpucluster._arrays.inputs import convert_like, get_input_device, is_dask_array, read_weights
from gpucluster._arrays.settings import override_settings, settings
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.base import Metric
from gpucluster._estimator.parameters import GENERATOR_TYPES, collect_parameters, get_parameters
from gpucluster._kernels.compiled_jobs import record_compiled_job
from gpucluster._kernels.selection import Cost, select_device, select_host_backend

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
# The arguments of the innermost public function that is running, by name.
_function_arguments: ContextVar[Mapping[str, Any]] = ContextVar("function_arguments")


class _RetryOnCpu(MemoryError):
    """`device="auto"` moved host data to a GPU, which then ran out of memory."""


@dataclass
class Call:
    input: Any  # as the user passed it
    samples: Array  # the input as an array, still on its own device
    device: Device
    requested_device: str | Device
    cost: Cost

    @functools.cached_property
    def device_samples(self) -> Array:
        return self.device.put(self.samples)

    def convert_output(self, result: Any) -> Any:
        return convert_like(result, self.input)

    def open_batches(self, metric: Metric, output_bytes: float = 0) -> Batches:
        """Return queries in batches. `output_bytes` is the memory that each one's result takes."""
        samples = self.samples
        bytes_per_sample = 24 * samples.size / samples.shape[0] + output_bytes
        batch_size = compute_batch_size(samples, bytes_per_sample, self.device, is_query=True)
        return Batches(samples, None, self.device, metric, batch_size)

    def open_dataset(
        self, metric: Metric, sample_weight: Any = None, is_query: bool = False
    ) -> Dataset:
        """Return the samples for several passes. A Dask array's stay on their workers."""
        n_samples = self.samples.shape[0]
        if not is_dask_array(self.samples):
            weights = read_weights(sample_weight, n_samples)
            return Dataset(self.samples, weights, self.device, metric, is_query)
        select = functools.partial(
            _select_chunk_device, self.requested_device, self.cost, n_samples
        )
        return DaskDataset(self.samples, sample_weight, select, metric)


def _select_chunk_device(request: str | Device, cost: Cost, n_samples: int, chunk: Array) -> Device:
    return select_device(request, chunk, cost.scale(chunk.shape[0] / n_samples))


def _describe_job(samples: Array, estimate_cost: Callable[[Array], Cost]) -> Hashable:
    """Return what selects a job's kernels, apart from its size.

    `estimate_cost` identifies the method: it is bound to the estimator, or local to the function.
    """
    name = getattr(estimate_cost, "__qualname__", "")
    arguments = _function_arguments.get({})
    if (estimator := getattr(estimate_cost, "__self__", None)) is not None:
        name = f"{type(estimator).__name__} {name}"
        arguments = {key: getattr(estimator, key) for key in get_parameters(estimator)}
    choices = sorted(item for item in arguments.items() if isinstance(item[1], str))
    options = tuple(item for item in choices if item[0] != "device")
    layout = (str(samples.dtype), samples.shape[-1] if not is_sparse(samples) else "sparse")
    return name, options, layout, settings.kernels == "portable"


@contextmanager
def open_call(
    X: Any,
    read: Callable[[Any], Array],
    request: str | Device,
    estimate_cost: Callable[[Array], Cost],
) -> Iterator[Call]:
    """Read `X`, select the device and the backend once, and make that device current."""
    with (input_device := get_input_device(X)).activate():
        samples = read(X)
        cost = estimate_cost(samples)
        is_auto = request == "auto"
        is_on_host = is_dask_array(samples) or (is_auto and not settings.allows_gpu)
        describe_job = functools.partial(_describe_job, samples, estimate_cost)
        device = HOST if is_on_host else select_device(request, samples, cost, describe_job)
        device = HOST if cost.is_host_only else device
        try:
            with device.activate(), override_settings(select_host_backend(cost)):
                yield Call(X, samples, device, request, cost)
        except MemoryError as error:
            if is_auto and device.is_cuda and input_device is HOST:
                raise _RetryOnCpu from error
            raise
        if device.is_cuda:
            record_compiled_job(describe_job(), device)


def run_with_cpu_fallback[Result](
    attempt: Callable[[], Result], parameters: Iterable[Any] = ()
) -> Result:
    """Return `attempt()`, repeated on the CPU if a GPU that "auto" selected runs out of memory.

    Random generators among `parameters` are rewound for the second attempt.
    """
    checkpoints = [(v, copy.deepcopy(v)) for v in parameters if isinstance(v, GENERATOR_TYPES)]
    try:
        return attempt()
    except _RetryOnCpu:
        pass  # retry outside the handler, whose traceback keeps the GPU's arrays alive
    for generator, checkpoint in cast(Any, checkpoints):
        if isinstance(generator, np.random.RandomState):
            generator.set_state(checkpoint.get_state(legacy=False))
        else:
            generator.bit_generator.state = checkpoint.bit_generator.state
    with override_settings({"allows_gpu": False}):
        return attempt()


def define_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a public function: validate its declared parameters, and fall back to the CPU."""
    collect_parameters(function, function)
    parameters = get_parameters(function)
    defaults = {p.name: p.default for p in inspect.signature(function).parameters.values()}
    names = list(defaults)

    def validate(name: str, value: Any) -> Any:
        return parameters[name].validate(value) if name in parameters else value

    @functools.wraps(function)
    def run_function(*arguments: Any, **options: Any) -> Any:
        arguments = (*map(validate, names, arguments), *arguments[len(names) :])
        options = {name: validate(name, value) for name, value in options.items()}
        token = _function_arguments.set(
            defaults | dict(zip(names, arguments, strict=False)) | options
        )
        try:
            return run_with_cpu_fallback(lambda: function(*arguments, **options), options.values())
        finally:
            _function_arguments.reset(token)

    return cast(Function, run_function)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
