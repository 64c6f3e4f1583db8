"""Lists that programs append to, in any order, and whose length stays on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device
from gpucluster._arrays.downloads import fetch_arrays
from gpucluster._kernels.cuda.launcher import jit, launch_together


@jit
def reserve_slots(mask: tl.tensor, length_ptr: tl.tensor) -> tl.tensor:
    """Lengthen a list with one atomic. Return a slot for each true entry of the 1-D `mask`."""
    flags = mask.to(tl.int32)
    n_new = tl.sum(flags)
    slots = tl.zeros(mask.shape, length_ptr.dtype.element_ty)
    if n_new > 0:
        slots += tl.atomic_add(length_ptr, n_new, sem="relaxed") + tl.cumsum(flags) - 1
    return slots


@jit
def find_lowest_bit(bits: tl.tensor) -> tl.tensor:
    """Return the index of the lowest set bit of integer `bits`, or -127 if there is none."""
    # The exponent of a power of two is the index of its bit.
    return (((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


def get_index_dtype(device: Device, n_indices: int) -> Any:
    return device.xp.int32 if n_indices < 2**30 else device.xp.int64


def collect_on_host(
    device: Device, dtypes: Sequence[Any], capacity: int, fill: Callable[..., None], n_expected: int
) -> list[Array]:
    """Return the columns of the list that `fill(length, capacity, *columns)` launches kernels for.

    They must count every entry, but store only those within the capacity. If any does not fit,
    they run again. Up to `n_expected` entries arrive with the length, in one synchronization.
    """
    length = device.put(np.zeros(1, np.int64))
    columns = [device.empty(capacity, dtype) for dtype in dtypes]
    with launch_together():
        fill(length, capacity, *columns)
    length, *heads = fetch_arrays(length, *(column[:n_expected] for column in columns))
    if (n_entries := int(length[0])) > capacity:
        return collect_on_host(device, dtypes, n_entries, fill, n_entries)
    if n_entries > n_expected:
        return fetch_arrays(*(column[:n_entries] for column in columns))
    return [head[:n_entries] for head in heads]
