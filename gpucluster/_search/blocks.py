"""The metadata of each block: a node of a tree, or a cell."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.ops import (
    compute_segment_ids,
    scatter,
    take,
)
from gpucluster._arrays.steps import define_step
from gpucluster._kernels.interface import (
    NO_KEY,
    Cells,
    Tree,
)
from gpucluster._search.tree import compute_node_labels, compute_node_minima


def compute_block_keys(blocks: Tree | Cells, keys: Array) -> Array:
    """Return the minimum key of each block, which for a cell is its first."""
    return compute_node_minima(keys) if isinstance(blocks, Tree) else take(keys, blocks.starts[:-1])


def compute_block_minima(blocks: Tree | Cells, values: Array) -> Array:
    """Return the minimum of the rows' penalties for each block."""
    if isinstance(blocks, Tree):
        return compute_node_minima(values)
    return compute_segment_minima(values, blocks.starts)


def compute_block_labels(blocks: Tree | Cells, labels: Array) -> Array:
    """Return the common label of each block's rows, or -1 if their labels differ."""
    if isinstance(blocks, Tree):
        return compute_node_labels(labels)
    return compute_segment_labels(labels, blocks.starts)


@define_step
def compute_segment_minima(values: Array, starts: Array) -> Array:
    """Return the minimum of each nonempty segment of int64 or float64 `values`."""
    if (xp := get_namespace(values)) is np:
        return np.minimum.reduceat(values, starts[:-1])
    fill_value = NO_KEY if values.dtype == xp.int64 else xp.inf
    minima = get_device(values).full(starts.shape[0] - 1, fill_value, values.dtype)
    scatter("minimum", minima, compute_segment_ids(starts, values.shape[0]), values)
    return minima


@define_step
def compute_segment_labels(labels: Array, starts: Array) -> Array:
    minima = compute_segment_minima(labels, starts)
    maxima = -compute_segment_minima(-labels, starts)
    return get_namespace(labels).where(minima == maxima, minima, -1)
