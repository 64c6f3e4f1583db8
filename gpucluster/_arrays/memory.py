"""The memory budget, and blockwise loops whose temporaries stay within it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.cuda_runtime import get_free_bytes
from gpucluster._arrays.devices import HOST, Device, get_device
from gpucluster._arrays.host_memory import get_free_host_bytes
from gpucluster._arrays.ops import is_contiguous, take
from gpucluster._arrays.settings import settings
from gpucluster._arrays.threads import map_parallel, split_range

# A block's temporaries should fit in a CPU's cache, or be large enough to saturate a GPU.
_HOST_BLOCK_BYTES = 2**21
_CUDA_BLOCK_BYTES = 2**29
# What samples that stay on a GPU leave free, for blocks and for each cluster's arrays.
_CUDA_RESERVED_BYTES = 4 * _CUDA_BLOCK_BYTES
_CUDA_RESERVED_FRACTION = 1 / 8

# Freeing this array raises glibc's mmap threshold. Otherwise every block's temporaries are returned
# to the OS, and the page faults can take longer than the work. No page of this array is touched.
np.empty(8 * _HOST_BLOCK_BYTES, np.uint8)


def get_free_memory(device: Device) -> int:
    return get_free_bytes(device.handle.id) if device.is_cuda else get_free_host_bytes()


def get_memory_budget(device: Device) -> int:
    return settings.memory or get_free_memory(device) // 2


def fits_in_budget(n_bytes: float, device: Device) -> bool:
    # Querying the free memory takes longer than an entire small job.
    return (settings.memory is None and n_bytes < 2**24) or n_bytes <= get_memory_budget(device)


def fits_on_gpu(n_bytes: float, device: Device) -> bool:
    """Return whether samples may stay on a GPU. They may exceed the default budget."""
    if fits_in_budget(n_bytes, device):
        return True
    if settings.memory is not None:
        return False
    free_bytes = get_free_memory(device)
    return n_bytes + max(_CUDA_RESERVED_BYTES, free_bytes * _CUDA_RESERVED_FRACTION) <= free_bytes


def require_memory(n_bytes: float, device: Device, description: str, advice: str) -> None:
    """Raise `MemoryError`, with `description` as its subject, if `n_bytes` exceeds the budget."""
    if not fits_in_budget(n_bytes, device):
        raise MemoryError(
            f"{description} needs {format_bytes(n_bytes)}, but the memory budget on {device.name} "
            f"is {format_bytes(get_memory_budget(device))}. "
            f"{advice}, or raise gpucluster.config(memory=...)."
        )


def format_bytes(n_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


def compute_block_size(bytes_per_row: float, device: Device) -> int:
    """Return the number of rows per block, if each needs `bytes_per_row` of temporary memory."""
    block_bytes = _CUDA_BLOCK_BYTES if device.is_cuda else _HOST_BLOCK_BYTES
    if settings.memory is not None:
        block_bytes = min(block_bytes, settings.memory // 8)
    return max(int(block_bytes // max(bytes_per_row, 1)), 1)


def map_blocks[Result](
    task: Callable[[int, int], Result], n_rows: int, bytes_per_row: float, device: Device
) -> list[Result]:
    """Split `range(n_rows)` into blocks, and apply `map_ranges` to them."""
    return map_ranges(task, split_range(n_rows, compute_block_size(bytes_per_row, device)), device)


def map_ranges[Result](
    task: Callable[..., Result], blocks: list[tuple[int, int]], device: Device
) -> list[Result]:
    """Return `task(start, stop)` for each of `blocks`, in parallel if `device` is the host.

    Threads do not speed up other devices, and a GPU's context belongs to the calling thread.
    """
    return map_parallel(task, blocks) if device is HOST else [task(*block) for block in blocks]


def map_rows(function: Callable[[Array], Array], rows: Array, n_columns: int, dtype: Any) -> Array:
    """Return `function(rows)` as a C-contiguous array with `n_columns`, computed block by block."""
    device = get_device(rows)
    result = device.empty((rows.shape[0], n_columns), dtype)

    def fill_block(start: int, stop: int) -> None:
        block = function(rows[start:stop, ...])
        result[start:stop, ...] = device.xp.astype(block, dtype, copy=False)

    map_blocks(fill_block, rows.shape[0], 24 * n_columns, device)
    return result


def take_rows(rows: Array, indices: Array) -> Array:
    """Return `take(rows, indices)`, computed in parallel for a large NumPy array."""
    row_bytes = 4 * rows.size / rows.shape[0] + 8
    if not (type(rows) is np.ndarray and is_contiguous(rows) and len(indices) * row_bytes > 2**21):
        return take(rows, indices)
    result = np.empty((len(indices), *rows.shape[1:]), rows.dtype)

    def fill_block(start: int, stop: int) -> None:
        # With the default mode="raise", NumPy buffers `out`.
        rows.take(indices[start:stop], axis=0, out=result[start:stop], mode="clip")

    map_blocks(fill_block, len(indices), row_bytes, HOST)
    return result
