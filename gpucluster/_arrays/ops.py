"""Operations that the Array API standard lacks, or that its implementations run slowly."""

from collections.abc import Callable

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, get_namespace, to_host
from gpucluster._arrays.sparse import is_sparse

_SIGN_BIT = np.uint64(2**63)


def is_contiguous(array: Array) -> bool:
    """Return whether `array` is C-contiguous and aligned; True if its library has no flags."""
    flags = getattr(array, "flags", None)
    return flags is None or bool(flags.c_contiguous and getattr(flags, "aligned", True))


def take(array: Array, indices: Array) -> Array:
    """Return the rows of `array` at `indices`."""
    if type(array) is np.ndarray:
        # np.take is faster, but first copies an array that is not C-contiguous and aligned.
        return array.take(indices, axis=0) if is_contiguous(array) else array[indices]
    if not (is_sparse(array) or hasattr(array, "device")):
        return array[indices]
    with (device := get_device(array)).activate():
        return array[indices] if is_sparse(array) else device.xp.take(array, indices, axis=0)


def find_nonzero(mask: Array) -> Array:
    """Return the flat indices of the true entries of `mask`."""
    if (xp := get_namespace(mask)) is np:
        return mask.ravel().nonzero()[0]
    return xp.nonzero(xp.reshape(mask, (-1,)))[0]


def count_true(mask: Array) -> int:
    return int(get_namespace(mask).count_nonzero(mask))


def fetch_scalars(*values: Array) -> list[float]:
    """Copy 0-d arrays of one dtype to the host, with a single device synchronization."""
    xp = get_namespace(values[0])
    return list(map(float, values if xp is np else to_host(xp.stack(values))))


def clip_min(array: Array, min_value: float) -> Array:
    return get_namespace(array).maximum(array, min_value)


def as_contiguous(array: Array) -> Array:
    device = get_device(array)
    if device is not HOST:
        return device.xp.ascontiguousarray(array) if device.is_cuda else array
    needs_copy = type(array) is not np.ndarray or not is_contiguous(array)
    return np.array(array, order="C") if needs_copy else array


def compute_prefix_sum(values: Array) -> Array:
    """Return the int64 sums of the first 0, 1, ..., n integers of `values`."""
    device = get_device(values)
    xp = device.xp
    sums = device.zeros(values.shape[0] + 1, xp.int64)
    sums[1:] = getattr(xp, "cumsum", xp.cumulative_sum)(values, dtype=xp.int64)
    return sums


def assign(target: Array, indices: Array, values: Array) -> None:
    """Set `target[indices] = values`. Duplicate indices must have equal values."""
    _update_in_place(lambda _, array, *item: array.__setitem__(*item), target, indices, values)


def scatter(reduction: str, target: Array, indices: Array, values: Array) -> None:
    """Reduce `values` into `target[indices]` by "add", "minimum" or "maximum".

    Use "add" only for integers: a GPU adds floats in a nondeterministic order.
    """
    device = get_device(target)
    if not (device.is_cuda and target.itemsize == 8):
        _update_in_place(
            lambda xp, *arrays: getattr(xp, reduction).at(*arrays), target, indices, values
        )
        return
    # CuPy's 64-bit integer atomics are unsigned, and its float64 minimum.at and maximum.at round
    # to float32, so the reduction runs on uint64 keys.
    values = values.astype(target.dtype, copy=False)
    target_bits = target.view(np.uint64)
    if reduction == "add":
        device.xp.add.at(target_bits, indices, values.view(np.uint64))
        return
    keys = _flip_negative(target) ^ _SIGN_BIT
    getattr(device.xp, reduction).at(keys, indices, _flip_negative(values) ^ _SIGN_BIT)
    target_bits[...] = _flip_negative((keys ^ _SIGN_BIT).view(target.dtype))


def _flip_negative(values: Array) -> Array:
    """Return uint64 bits that, viewed as int64, sort as `values` do. The map is an involution."""
    bits = values.view(np.int64)
    if values.dtype.kind == "f":
        bits = bits ^ ((bits >> 63) & (2**63 - 1))
    return bits.view(np.uint64)


def _update_in_place(
    update: Callable[..., None], target: Array, indices: Array, values: Array
) -> None:
    """Call `update(xp, target, indices, values)`; on a host copy, except for NumPy and CuPy."""
    device = get_device(target)
    if device is HOST or device.is_cuda:
        update(device.xp, target, indices, values)
        return
    host_copy = np.array(to_host(target))
    update(np, host_copy, to_host(indices), values if np.isscalar(values) else to_host(values))
    target[...] = device.put(host_copy)


def count_labels(labels: Array, n_labels: int) -> Array:
    """Return the number of occurrences of each label in `range(n_labels)`."""
    device = get_device(labels)
    if labels.shape[0] and (device is HOST or device.is_cuda):
        return device.xp.bincount(labels, minlength=n_labels)
    counts = device.zeros(n_labels, device.xp.int64)
    scatter("add", counts, labels, device.full(labels.shape[0], 1, counts.dtype))
    return counts


def count_group_sizes(groups: Array, n_groups: int) -> Array:
    """Return `count_labels(groups, n_groups)` on the host."""
    with get_device(groups).activate():
        return to_host(count_labels(groups, n_groups))


def take_columns(matrices: Array, columns: Array) -> Array:
    """Return `matrices[i, :, columns[i]]` for each i."""
    device = get_device(matrices)
    if device is HOST:
        return matrices[np.arange(len(columns)), :, columns]
    return device.xp.take_along_axis(matrices, columns[:, None, None], axis=2)[..., 0]


def compute_segment_ids(offsets: Array, n_items: int) -> Array:
    """Return the segment of each item, from CSR-style `offsets` that end with `n_items`."""
    device = get_device(offsets)
    if device is HOST:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return device.xp.searchsorted(offsets, device.arange(n_items), side="right") - 1
