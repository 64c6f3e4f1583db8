"""Sorting, selection and permutations, each by the fastest method of the array's library."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, get_namespace, to_host
from gpucluster._arrays.ops import (
    assign,
    clip_min,
    compute_prefix_sum,
    count_labels,
    fetch_scalars,
    find_nonzero,
    take,
)


def encode_labels(labels: Array) -> tuple[Array, Array]:
    """Return the sorted unique `labels`, on the host, and the index of each label among them."""
    device = get_device(labels)
    xp = device.xp
    with device.activate():
        if labels.dtype in (xp.int32, xp.int64):
            min_label, max_label = fetch_scalars(xp.min(labels), xp.max(labels))
            if -1 <= min_label <= max_label < labels.shape[0]:  # counting is faster than sorting
                is_used = count_labels(labels := labels + 1, int(max_label) + 2) > 0
                classes = to_host(xp.astype(find_nonzero(is_used) - 1, labels.dtype))
                return classes, take(compute_prefix_sum(xp.astype(is_used, xp.int8)), labels)
        if device is HOST and labels.dtype == object:  # hashing is faster than sorting objects
            codes = {label: code for code, label in enumerate(sorted(set(labels)))}
            return np.array([*codes], object), np.fromiter(map(codes.get, labels), np.int64)
        if device is HOST:
            return np.unique(labels, return_inverse=True)
        sortable = xp.astype(labels, xp.int8) if labels.dtype == xp.bool else labels
        classes = xp.sort(xp.unique_values(sortable))
        return to_host(xp.astype(classes, labels.dtype)), xp.searchsorted(classes, sortable)


def find_largest(values: Array, k: int) -> Array:
    """Return the indices of the `k` largest `values`, in descending order; ties by lowest index."""
    xp = get_namespace(values)
    stride = min(values.shape[0] // (4 * k + 4), 64)
    if stride > 1:
        # A threshold estimated from a subsample avoids a full sort.
        subsample = xp.sort(values[::stride], stable=False)
        threshold = subsample[max(subsample.shape[0] - 5 * k // (4 * stride) - 8, 0)]
        candidates = find_nonzero(values >= threshold)
        if candidates.shape[0] >= k:
            return take(candidates, xp.argsort(-take(values, candidates), stable=True)[:k])
    return xp.argsort(-values, stable=True)[: min(k, values.shape[0])]


def argsort_approximately(values: Array) -> Array:
    """Argsort each row of a matrix, into flat indices. Nearly equal values may be out of order."""
    device = get_device(values)
    n_rows, n_columns = values.shape
    if device is not HOST:
        # CuPy uses radix sort for a vector but merge sort for a matrix, so sort one vector in
        # which row i is scaled to [2 * i, 2 * i + 1].
        xp = device.xp
        minima = xp.astype(xp.min(values, axis=1), xp.float64)
        maxima = xp.astype(xp.max(values, axis=1), xp.float64)
        scaled = (values - minima[:, None]) / clip_min(maxima - minima, 1e-300)[:, None]
        keys = scaled + xp.astype(device.arange(0, 2 * n_rows, 2), xp.float64)[:, None]
        return xp.argsort(xp.reshape(keys, (-1,)), stable=False)
    # NumPy's sort is several times faster than its argsort, so pack the index into the low bits.
    keys = np.subtract(values, values[:, n_columns // 2, None], dtype=np.float64)
    bits = keys.view(np.int64).reshape(-1)
    index_mask = (1 << (values.size - 1).bit_length()) - 1
    bits &= ~index_mask
    bits |= np.arange(values.size)
    keys.sort(axis=1)
    bits &= index_mask
    return bits


def argsort_labels(labels: Array, n_labels: int) -> Array:
    """Return the stable argsort of `labels`, which are less than `n_labels`."""
    xp = get_namespace(labels)
    # NumPy uses radix sort for 16-bit integers.
    return xp.argsort(xp.astype(labels, xp.int16) if n_labels < 2**15 else labels, stable=True)


def argsort_lexically(*keys: Array) -> Array:
    """Return the order that sorts by the first key, then by the second, and so on."""
    xp = get_namespace(keys[0])
    order = xp.argsort(keys[-1], stable=True)
    for key in reversed(keys[:-1]):
        order = take(order, xp.argsort(take(key, order), stable=True))
    return order


def find_kth_smallest(values: Array, k: int) -> Array:
    """Return the k-th smallest value of each row; `k=1` is the minimum."""
    xp = get_namespace(values)
    if k == 1:
        return xp.min(values, axis=1)
    partitioned = np.partition(values, k - 1, axis=1) if xp is np else xp.sort(values, axis=1)
    return partitioned[:, k - 1]


def invert_permutation(order: Array) -> Array:
    """Return `inverse` such that `inverse[order[i]] == i`."""
    device = get_device(order)
    inverse = device.empty(order.shape[0], device.xp.int64)
    assign(inverse, order, device.arange(order.shape[0]))
    return inverse
