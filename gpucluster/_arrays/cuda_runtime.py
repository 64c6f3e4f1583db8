"""Queries of the CUDA runtime: whether a GPU is usable, and its free memory."""

import contextlib
import functools
import os
import re
import sys
from typing import Any

MIN_CUPY_VERSION = (14, 2)
_CUDA_SUCCESS = 0
_CUDA_ERROR_NOT_READY = 600

# For each GPU that has run a kernel, the ID of the process that ran it.
_owner_process_ids: dict[int, int] = {}


def get_cuda_error(index: int | None = None) -> str | None:
    """Return why GPU `index` (by default, the current one) is unusable, or None if it is usable.

    Raises `ValueError` if there are GPUs, but none has that `index`.
    """
    if error := _get_import_error():
        return error
    if any(process_id != os.getpid() for process_id in _owner_process_ids.values()):
        return "this process was forked after CUDA was initialized; use the 'spawn' start method"
    import cupy

    runtime = cupy.cuda.runtime
    try:
        gpu_count = runtime.getDeviceCount()
        if index is None or index < gpu_count:
            with cupy.cuda.Device(index) as device:
                if device.id not in _owner_process_ids:
                    # A driver can be present and still fail to compile or run anything.
                    cupy.arange(2).sum().get()
                    _owner_process_ids[device.id] = os.getpid()
                # After an illegal access, every call in the process returns that error.
                status = runtime.streamQuery(cupy.cuda.get_current_stream().ptr)
            if status not in (_CUDA_SUCCESS, _CUDA_ERROR_NOT_READY):
                raise runtime.CUDARuntimeError(status)
            return None
    except Exception as exception:
        return _describe_exception(exception)
    raise ValueError(f"device 'cuda:{index}' does not exist: this machine has {gpu_count} GPU(s)")


@functools.cache
def _get_import_error() -> str | None:
    try:
        import cupy
    except ModuleNotFoundError:
        return "CuPy is not installed"
    except Exception as exception:
        return _describe_exception(exception)
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2])) < MIN_CUPY_VERSION:
        required = ".".join(map(str, MIN_CUPY_VERSION))
        return f"CuPy {cupy.__version__} is installed, but {required} or later is required"
    return None


def _describe_exception(exception: Exception) -> str:
    return f"CuPy failed with {' '.join(repr(exception).split())}"


def get_free_bytes(index: int) -> int:
    """Return how many bytes CuPy's current allocator could allocate on GPU `index`."""
    import cupy

    with cupy.cuda.Device(index):
        free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
        if _release_torch_cache(index, free_bytes):
            free_bytes = cupy.cuda.runtime.memGetInfo()[0]
        allocator = cupy.cuda.get_allocator()
        pool: Any = getattr(allocator, "__self__", None)
        if isinstance(pool, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool):
            limit = pool.get_limit() or total_bytes
            return int(max(min(free_bytes + pool.free_bytes(), limit - pool.used_bytes()), 0))
        # RMM's and PyTorch's allocators cannot be queried. A request above `free_bytes` can only
        # be served from their pools, so it reserves no new memory.
        n_bytes = total_bytes // 2
        while n_bytes > max(free_bytes, 2**20):
            with contextlib.suppress(MemoryError, RuntimeError):
                allocator(n_bytes)
                return int(n_bytes)
            n_bytes //= 2
        return int(free_bytes)


def _release_torch_cache(index: int, free_bytes: int) -> bool:
    """Release PyTorch's cached blocks if they exceed `free_bytes`. Return whether they did."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    if cuda.memory_reserved(index) - cuda.memory_allocated(index) <= free_bytes:
        return False
    cuda.empty_cache()
    return True
