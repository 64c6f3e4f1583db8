"""Sorting rows into a tree of boxes, for few features."""

import math
from collections.abc import Callable

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import (
    count_true,
)
from gpucluster._arrays.steps import define_step
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.interface import (
    LEAF_SIZE,
    NO_KEY,
    Tree,
    count_leaves,
)
from gpucluster._kernels.selection import get_backend
from gpucluster._search.ordering import sort_by_kd_tree


@define_step
def build_tree(rows: Array) -> tuple[Tree, Array]:
    """Return the tree, and the original index of each of its rows."""
    rows, order = sort_by_kd_tree(rows, LEAF_SIZE)
    return build_nodes(rows), order


@define_step
def build_nodes(rows: Array) -> Tree:
    """Return the tree over sorted `rows`."""
    xp = get_namespace(rows)
    corners = [reduce_by_node(rows, xp.minimum, 0.0), reduce_by_node(rows, xp.maximum, 0.0)]
    return Tree(rows, xp.astype(xp.stack(corners, axis=1), xp.float64, copy=False))


@define_step
def sort_queries(rows: Array, tree: Tree) -> tuple[Array, Array, Array | None]:
    """Return the spatially sorted rows, their original indices, and their leaves or None."""
    return *sort_by_kd_tree(rows, LEAF_SIZE), None


@define_step
def compute_node_minima(values: Array) -> Array:
    """Return the minimum of the rows' keys or penalties for each node of a tree."""
    xp = get_namespace(values)
    return reduce_by_node(values, xp.minimum, NO_KEY if values.dtype == xp.int64 else xp.inf)


@define_step
def compute_node_labels(labels: Array) -> Array:
    """Return the common label of each node's rows, or -1 if their labels differ.

    Penalties must exclude the rows labeled -1 from every result, so a backend may ignore them.
    """
    xp = get_namespace(labels)
    return reduce_by_node(labels, lambda left, right: xp.where(left == right, left, -1), -1)


def reduce_by_node(
    values: Array, combine: Callable[[Array, Array], Array], fill_value: float
) -> Array:
    """Reduce the rows' `values` for each node of a tree. Empty nodes get `fill_value`."""
    device = get_device(values)
    xp = device.xp
    n_samples, *row_shape = values.shape
    level_start = count_leaves(n_samples, LEAF_SIZE)
    nodes = device.full((2 * level_start, *row_shape), fill_value, values.dtype)

    def reduce_leaves(start: int, stop: int) -> None:
        block = values[start * LEAF_SIZE : min(stop * LEAF_SIZE, n_samples), ...]
        if n_padding := -block.shape[0] % LEAF_SIZE:
            block = xp.concat([block, xp.broadcast_to(block[-1:, ...], (n_padding, *row_shape))])
        # NumPy is fast only if the longest axis is innermost.
        block = xp.moveaxis(xp.reshape(block, (stop - start, LEAF_SIZE, *row_shape)), 0, -1)
        block = np.ascontiguousarray(block) if xp is np else block
        while (half := block.shape[0] // 2) > 0:
            block = combine(block[:half, ...], block[half:, ...])
        nodes[level_start + start : level_start + stop, ...] = xp.moveaxis(block[0, ...], -1, 0)

    n_nonempty = -(-n_samples // LEAF_SIZE)
    map_blocks(reduce_leaves, n_nonempty, 16 * LEAF_SIZE * math.prod(row_shape), device)
    while level_start > 1:
        children = nodes[level_start : level_start + n_nonempty, ...]
        n_pairs = n_nonempty // 2
        level_start //= 2
        n_nonempty -= n_pairs
        nodes[level_start : level_start + n_nonempty, ...] = children[::2, ...]
        if n_pairs:
            nodes[level_start : level_start + n_pairs, ...] = combine(
                children[: 2 * n_pairs : 2, ...], children[1::2, ...]
            )
    return nodes


def find_dense_nodes(
    tree: Tree, reduction: Reduction, limit: float, min_block_size: int
) -> Array | None:
    """See `Index.find_dense_blocks`."""
    block_size = LEAF_SIZE * count_leaves(min_block_size, LEAF_SIZE)
    n_samples = tree.rows.shape[0]
    if n_samples < block_size:
        return None
    node = count_leaves(n_samples, LEAF_SIZE) * LEAF_SIZE // block_size  # the first block
    boxes = tree.boxes[node : node + n_samples // block_size, ...]
    return find_dense_boxes(boxes, block_size, n_samples, reduction, limit)


@define_step
def find_dense_boxes(
    boxes: Array, block_size: int, n_samples: int, reduction: Reduction, limit: float
) -> Array | None:
    """Return the first position of each row's block if its diagonal is within `limit`, else -1.

    `boxes` bound the complete blocks. The result may be None if it would be -1 for every row.
    """
    device = get_device(boxes)
    xp = device.xp
    n_blocks, n_remaining = divmod(n_samples, block_size)
    corners = xp.reshape(boxes, (2 * n_blocks, -1))
    lower_indices = device.arange(0, 2 * n_blocks, 2)
    diagonals = get_backend(device, reduction).compute_paired_rdist(
        corners, lower_indices, corners, lower_indices + 1, reduction
    )
    if not count_true(is_dense := diagonals <= limit):
        return None
    starts = xp.where(is_dense, device.arange(0, n_blocks * block_size, block_size), -1)
    starts = xp.reshape(xp.broadcast_to(starts[:, None], (n_blocks, block_size)), (-1,))
    return xp.concat([starts, device.full(n_remaining, -1, xp.int64)])
