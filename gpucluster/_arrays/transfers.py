"""Copies of large arrays between the host and a GPU, by several threads through pinned buffers.

The bus is several times as fast as one thread's copy to or from pinned memory. So each thread
takes chunks from a shared queue, and copies one while the bus transfers another. A function
returns only when its transfers have ended, so its result can be used on any stream.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.threads import get_thread_count, map_parallel, split_range

_CHUNK_BYTES = 2**22
_MIN_CHUNKS = 4
_MAX_THREADS = 8


def is_large_transfer(array: Array) -> bool:
    return bool(array.nbytes >= _MIN_CHUNKS * _CHUNK_BYTES and array.dtype.kind in "biuf")


def record_event(array: Array) -> Any:
    """Return an event that follows the work queued on the current stream of `array`'s GPU."""
    import cupy

    with type(array.device)(array.device.id):
        return cupy.cuda.get_current_stream().record()


def upload_array(source: Array) -> Array:
    """Return a C-ordered copy of the NumPy array `source` on the current GPU."""
    import cupy

    target = cupy.empty(source.shape, source.dtype.newbyteorder("="))
    # The memory pool can return a block that queued kernels still use.
    upload_into(source, target, record_event(target))
    return target


def upload_into(source: Array, target: Array, ready_event: Any) -> None:
    """Copy `source`, of any layout, to the C-ordered `target` once `ready_event` has occurred."""

    def upload_chunk(host_chunk: Array, gpu_chunk: Array, pinned: Array, stream: Any) -> None:
        pinned[...] = host_chunk
        gpu_chunk.set(pinned, stream)

    _transfer_chunks(source, target, ready_event, upload_chunk, None)


def download_array(source: Array) -> Array:
    """Return a NumPy copy of the C-ordered CuPy array `source`."""

    def download_chunk(host_chunk: Array, gpu_chunk: Array, pinned: Array, stream: Any) -> None:
        gpu_chunk.get(stream, out=pinned, blocking=False)

    target = np.empty(source.shape, source.dtype)
    _transfer_chunks(target, source, record_event(source), download_chunk, np.copyto)
    return target


def _split_chunks(host_array: Array, gpu_array: Array) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of views of at most `_CHUNK_BYTES`, of which the GPU's are contiguous."""
    row_bytes = math.prod(gpu_array.shape[1:]) * gpu_array.itemsize
    if row_bytes > _CHUNK_BYTES:
        for index in range(gpu_array.shape[0]):
            yield from _split_chunks(host_array[index], gpu_array[index])
    else:
        for start, stop in split_range(gpu_array.shape[0], _CHUNK_BYTES // row_bytes):
            yield host_array[start:stop], gpu_array[start:stop]


def _transfer_chunks(
    host_array: Array,
    gpu_array: Array,
    ready_event: Any,
    start_transfer: Callable[[Array, Array, Array, Any], None],
    finish_transfer: Callable[[Array, Array], None] | None,
) -> None:
    """Call `start_transfer` on each chunk, and `finish_transfer` when the bus has copied it."""
    import cupy
    import cupyx

    chunks = deque(_split_chunks(host_array, gpu_array))

    def drain_queue() -> None:
        # Two buffers, each with its own stream, so that one can be awaited without the other.
        buffers = [cupyx.empty_pinned(_CHUNK_BYTES, np.uint8) for _ in range(2)]
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        in_flight: list[tuple[Array, Array] | None] = [None, None]
        for stream in streams:
            stream.wait_event(ready_event)
        index = 0
        try:
            while chunks or any(in_flight):
                index = 1 - index
                if transfer := in_flight[index]:
                    streams[index].synchronize()
                    in_flight[index] = None
                    if finish_transfer is not None:
                        finish_transfer(*transfer)
                try:
                    host_chunk, gpu_chunk = chunks.popleft()
                except IndexError:
                    continue
                pinned = buffers[index][: gpu_chunk.nbytes].view(gpu_chunk.dtype)
                pinned = pinned.reshape(gpu_chunk.shape)
                in_flight[index] = host_chunk, pinned
                start_transfer(host_chunk, gpu_chunk, pinned, streams[index])
        except BaseException:
            chunks.clear()  # the other threads stop too
            for stream in streams:
                stream.synchronize()  # the buffers are about to return to their pool
            raise

    def run_worker() -> None:
        # Each thread has its own current GPU, and a `Device` may be entered by only one.
        with type(gpu_array.device)(gpu_array.device.id):
            drain_queue()

    n_threads = min(get_thread_count(), _MAX_THREADS, -(-len(chunks) // 2))
    map_parallel(run_worker, [()] * n_threads)
