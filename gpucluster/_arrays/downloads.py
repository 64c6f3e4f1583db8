"""Copying several arrays to the host with one synchronization."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host

# Pinned memory is scarce, and a synchronization is negligible beside a larger copy.
_MAX_PINNED_BYTES = 2**24


def fetch_arrays(*arrays: Array) -> list[Array]:
    """Return `to_host` of each of the dense `arrays`, which are on one device."""
    device = get_device(arrays[0])
    if not device.is_cuda or sum(array.nbytes for array in arrays) > _MAX_PINNED_BYTES:
        return [to_host(array) for array in arrays]
    import cupy
    import cupyx

    with device.activate():
        # A copy returns at once only if its target is pinned. A contiguous copy of a source must
        # outlive the transfer only on its stream, where later work is ordered after it.
        outputs = [
            array.get(out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
            if array.size
            else to_host(array)
            for array in arrays
        ]
        cupy.cuda.get_current_stream().synchronize()
    return outputs
