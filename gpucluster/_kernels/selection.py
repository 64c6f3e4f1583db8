"""Selecting the device and the backend of a job. The result depends on no earlier job's size."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

from gpucluster._arrays import Array
from gpucluster._arrays.cuda_runtime import get_cuda_error, get_free_bytes
from gpucluster._arrays.devices import HOST, Device, get_cuda_device, get_device
from gpucluster._arrays.settings import settings
from gpucluster._arrays.steps import backend_getters
from gpucluster._arrays.threads import get_thread_count
from gpucluster._distance.reductions import SUM_OF_SQUARES, Reduction, SumOfTerms
from gpucluster._kernels import portable
from gpucluster._kernels.compiled_jobs import is_job_compiled
from gpucluster._kernels.fallback import BackendWithFallback
from gpucluster._kernels.interface import Backend
from gpucluster._kernels.portable import sparse

_CPU_BACKEND = "gpucluster._kernels.cpu"
# Portable operations that take about as long as loading Numba and its cached kernels.
_NUMBA_MIN_OPERATIONS = 6e8
# Assumed rates, used only to decide whether a transfer to a GPU saves time.
_CPU_OPERATIONS_PER_SECOND = 5e10
_TRANSFER_BYTES_PER_SECOND = 1e10
_GPU_CALL_SECONDS = 0.02
_GPU_START_SECONDS = 1.0
# For a job's 40 kernels, of which CuPy compiles its own in sequence.
_GPU_COMPILE_SECONDS = 15.0
# With less free, loading kernels and CUDA libraries can fail before any array is allocated.
_MIN_FREE_BYTES = 2**28


class Cost(NamedTuple):
    """A job's estimated size, in operations on the compiled CPU backend and on the portable one."""

    operations: float = 0.0
    portable_operations: float = 0.0
    # The device that already holds the job's index, which "auto" then keeps to.
    resident_device: Device | None = None
    is_host_only: bool = False

    def scale(self, factor: float) -> "Cost":
        return self._replace(
            operations=self.operations * factor,
            portable_operations=self.portable_operations * factor,
        )


def select_device(
    request: str | Device,
    samples: Array,
    cost: Cost,
    describe_job: Callable[[], Hashable] | None = None,
) -> Device:
    """Resolve a `device` parameter for a job on `samples`.

    "auto" counts the time to compile, unless a job equal to `describe_job()` has run on the GPU.
    """
    if isinstance(request, Device):
        return request
    input_device = get_device(samples)
    if request == "cpu":
        return HOST
    if request == "cuda":
        return input_device if input_device.is_cuda else get_cuda_device()
    if request != "auto":
        return get_cuda_device(int(request.removeprefix("cuda:")))
    if cost.resident_device is not None:
        return cost.resident_device
    if input_device is not HOST or not _is_gpu_faster(samples, cost):
        return input_device
    repays_compiling = _is_gpu_faster(samples, cost, _GPU_COMPILE_SECONDS)
    job = None if repays_compiling or describe_job is None else describe_job()
    # The first test of the caches precedes the import of CuPy, which is slow.
    if (job is not None and not is_job_compiled(job)) or get_cuda_error():
        return HOST
    gpu = get_cuda_device()
    if job is not None and not is_job_compiled(job, gpu):
        return HOST
    return gpu if get_free_bytes(gpu.handle.id) >= _MIN_FREE_BYTES else HOST


def _is_gpu_faster(samples: Array, cost: Cost, compile_seconds: float = 0.0) -> bool:
    overhead = _GPU_CALL_SECONDS if "cupy" in sys.modules else _GPU_START_SECONDS
    overhead += compile_seconds
    overhead += samples.size * samples.dtype.itemsize / _TRANSFER_BYTES_PER_SECOND
    serial_seconds = cost.operations / _CPU_OPERATIONS_PER_SECOND
    # The first comparison spares a small job the query of the thread count.
    return bool(serial_seconds > overhead and serial_seconds / get_thread_count() > overhead)


def select_host_backend(cost: Cost) -> dict[str, Any]:
    """Return the settings under which `get_backend` gives the backend for a job of that `cost`."""
    is_large = cost.portable_operations >= _NUMBA_MIN_OPERATIONS
    return {"uses_numba": is_large or settings.uses_numba or _CPU_BACKEND in sys.modules}


def get_backend(
    device: Device, reduction: Reduction = SUM_OF_SQUARES, *, is_sparse: bool = False
) -> Backend:
    """Return the current call's backend for arrays on `device`."""
    if is_sparse:
        return cast(Backend, sparse)
    kernels = settings.kernels
    is_small = kernels == "auto" and device is HOST and not settings.uses_numba
    if is_small or kernels == "portable" or isinstance(reduction, SumOfTerms):
        return cast(Backend, portable)
    return get_tuned_backend(device) or cast(Backend, portable)


@functools.cache
def get_tuned_backend(device: Device) -> Backend | None:
    if device is HOST:
        return cast(Backend, importlib.import_module(_CPU_BACKEND))
    return _get_cuda_backend() if device.is_cuda else None


@functools.cache
def _get_cuda_backend() -> Backend | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return cast(Backend, BackendWithFallback("gpucluster._kernels.cuda"))


backend_getters.append(get_backend)
