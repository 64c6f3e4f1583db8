"""Double-buffered uploads: each batch is copied to the GPU while the previous one is processed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device
from gpucluster._arrays.threads import submit
from gpucluster._arrays.transfers import record_event, upload_into


def upload_batches(batches: Sequence[Array], device: Device) -> Iterator[Array]:
    """Yield each of `batches` on `device`. Batch i + 2 overwrites the array yielded for batch i."""
    if not (device.is_cuda and len(batches) > 1 and isinstance(batches[0], np.ndarray)):
        yield from map(device.put, batches)
        return
    import cupy

    shape = (max(map(len, batches)), *batches[0].shape[1:])
    dtype = batches[0].dtype.newbyteorder("=")
    buffers = [cupy.empty(shape, dtype) for _ in range(2)]

    def upload_batch(index: int, buffer_free_event: Any) -> Array:
        target = buffers[index % 2][: len(batches[index])]
        upload_into(batches[index], target, buffer_free_event)
        return target

    future = submit(upload_batch, 0, record_event(buffers[0]))
    try:
        for index in range(1, len(batches) + 1):
            uploaded = future.result()
            if index < len(batches):
                future = submit(upload_batch, index, record_event(buffers[0]))
            yield uploaded
    finally:
        future.exception()  # blocks until the copy ends, because the buffers are about to be freed
