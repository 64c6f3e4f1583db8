"""Steps: functions of array operations and primitives that a backend can fuse into kernels."""

import functools
from collections.abc import Callable
from typing import Any, cast

from gpucluster._arrays.devices import Device, get_device
from gpucluster._arrays.sparse import is_sparse

# `_kernels.selection` appends its `get_backend`, which this layer cannot import.
backend_getters: list[Callable[[Device], Any]] = []


def define_step[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a step, which the current backend overrides if it has a function of that name.

    The override takes the step's positional arguments, of which the first is an array or has a
    `device`. It returns None to decline, and is not called on a sparse matrix.
    """

    @functools.wraps(function)
    def run_step(data: Any, *arguments: Any) -> Any:
        if is_sparse(data):
            return function(data, *arguments)
        device = getattr(data, "device", None)
        for get_backend in backend_getters:
            backend = get_backend(device if isinstance(device, Device) else get_device(data))
            fused = getattr(backend, function.__name__, None)
            if fused is not None and (result := fused(data, *arguments)) is not None:
                return result
        return function(data, *arguments)

    return cast(Function, run_step)
