"""Sorting rows as the leaves of a balanced k-d tree, so that nearby rows are adjacent."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, get_namespace
from gpucluster._arrays.ops import as_contiguous, take, take_columns
from gpucluster._arrays.sorting import argsort_approximately
from gpucluster._arrays.threads import map_parallel, split_range
from gpucluster._kernels.interface import count_leaves

# A CPU sorts a subtree of up to this many rows through all its levels at once, in its cache.
_HOST_SUBTREE_SIZE = 2**15


def sort_by_kd_tree(rows: Array, leaf_size: int) -> tuple[Array, Array]:
    """Return the sorted rows and their original indices.

    At each level, every node is sorted along its widest feature and split into equal children.
    Splitting by rank, not by value, keeps outliers and duplicates from unbalancing the tree.
    """
    device = get_device(rows)
    n_samples = rows.shape[0]
    if n_samples <= leaf_size:
        return rows, device.arange(n_samples)
    output = device.empty(rows.shape, rows.dtype), device.empty(n_samples, device.xp.int64)
    _sort_subtrees(rows, None, leaf_size * count_leaves(n_samples, leaf_size), leaf_size, *output)
    return output


def _sort_subtrees(
    rows: Array,
    indices: Array | None,
    node_size: int,
    leaf_size: int,
    out_rows: Array,
    out_indices: Array,
) -> None:
    """Split nodes of `node_size` rows down to leaves.

    `indices` has the rows' original indices, or is None if the rows are in their original order.
    """
    device = get_device(rows)
    n_samples, n_features = rows.shape
    if device is HOST and n_samples > _HOST_SUBTREE_SIZE:
        order = _argsort_nodes(rows, node_size)
        child_size = _get_child_size(node_size, leaf_size, n_features)

        def sort_children(start: int, stop: int) -> None:
            members = order[start:stop]
            _sort_subtrees(
                rows=take(rows, members),
                indices=members if indices is None else take(indices, members),
                node_size=child_size,
                leaf_size=leaf_size,
                out_rows=out_rows[start:stop],
                out_indices=out_indices[start:stop],
            )

        map_parallel(sort_children, split_range(n_samples, max(child_size, _HOST_SUBTREE_SIZE)))
        return
    # NumPy gathers rows faster if their size in bytes is a power of two.
    if device is HOST and n_features == 3:
        rows = np.column_stack([*rows.T, rows[:, 0]])
    while node_size > leaf_size:
        order = _argsort_nodes(rows, node_size)
        node_size = _get_child_size(node_size, leaf_size, n_features)
        rows = take(rows, order)
        indices = order if indices is None else take(indices, order)
    out_rows[...] = rows[:, :n_features]
    out_indices[...] = indices


def _get_child_size(node_size: int, leaf_size: int, n_features: int) -> int:
    """A higher fan-out saves levels, but near the leaves it would make the boxes elongated."""
    if n_features == 1:
        return leaf_size
    if n_features > 4 or node_size <= leaf_size * (2 if n_features == 2 else 8):
        return node_size // 2
    return node_size // (4 if node_size <= 2**9 * leaf_size else 8)


def _argsort_nodes(rows: Array, node_size: int) -> Array:
    """Return the permutation that sorts each node. The last may have under `node_size` rows."""
    n_samples = rows.shape[0]
    tail_start = n_samples // node_size * node_size
    if tail_start in (0, n_samples):
        return _argsort_equal_nodes(rows, min(node_size, n_samples))
    tail = _argsort_equal_nodes(rows[tail_start:, :], n_samples - tail_start) + tail_start
    return get_namespace(rows).concat([_argsort_equal_nodes(rows[:tail_start, :], node_size), tail])


def _argsort_equal_nodes(rows: Array, node_size: int) -> Array:
    """Argsort each node along the feature that has the largest range in a sample of its rows."""
    xp = get_namespace(rows)
    stride = max(node_size // (8 if node_size <= 64 else 32), 1)
    nodes = xp.reshape(rows, (-1, node_size, rows.shape[1]))
    sample = as_contiguous(xp.permute_dims(nodes[:, stride // 2 :: stride, :], (1, 0, 2)))
    half_ranges = xp.max(sample, axis=0) / 2 - xp.min(sample, axis=0) / 2
    return argsort_approximately(take_columns(nodes, xp.argmax(half_ranges, axis=1)))
