"""The package's one Numba wrapper, and scratch arrays for compiled kernels.

By default a compiled function allocates nothing: its caller passes the scratch arrays. Numba can
then omit reference counting, whose atomic updates contend between threads that share an array.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, cast

import numba.extending
import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.ops import as_contiguous
from gpucluster._kernels.disk_cache import enable_disk_cache

OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# For the callees of `compile_kernel(..., allocates=True)`, which inherit its reference counting.
HELPER_OPTIONS = {"forceinline": True, "error_model": "numpy"}

_MAX_CACHED_WORKSPACE_BYTES = 2**23
_workspaces = threading.local()

# Numba recompiles a callee for each integer literal passed to it, and for each integer dtype.
as_index = cast(Callable[[Any], int], np.int64)


def compile_kernel[Function: Callable[..., Any]](
    function: Function, *, allocates: bool = False
) -> Function:
    """Compile `function` on its first call, release the GIL, and cache the machine code on disk.

    `allocates=True` enables Numba's runtime, which is required to create arrays and lists.
    """
    options = OPTIONS | {"_nrt": allocates}
    return cast(Function, enable_disk_cache(numba.njit(function, nogil=True, **options)))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into its callers, which must be compiled functions."""
    options = OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(function, **options))


@functools.cache
def register_inline(function: Callable[..., Any]) -> None:
    """Let compiled functions inline `function`, which remains callable as plain Python."""
    numba.extending.register_jitable(**HELPER_OPTIONS)(function)


def make_readonly(array: Array) -> Array:
    """Return a kernel's input as a C-contiguous, read-only array.

    Numba would otherwise compile one specialization for read-only input and one for writable.
    """
    view = as_contiguous(array).view()
    view.flags.writeable = False
    return view


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Allocate an uninitialized array that is aligned to a 64-byte cache line."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + 64, np.uint8)
    start = -buffer.__array_interface__["data"][0] % 64
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)


def get_workspace(name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return this thread's scratch array called `name`. Reusing it avoids page faults."""
    cache = vars(_workspaces)
    buffer, last_request, view = cache.get(name, (None, None, None))
    if last_request != (shape, dtype):
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if buffer is None or len(buffer) < n_bytes:
            buffer = allocate_aligned((n_bytes,), np.uint8)
        view = buffer[:n_bytes].view(dtype).reshape(shape)
        if n_bytes <= _MAX_CACHED_WORKSPACE_BYTES:
            cache[name] = buffer, (shape, dtype), view
    return view
