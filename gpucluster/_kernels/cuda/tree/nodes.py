"""Reduce a tree's rows, keys, penalties or labels to its nodes, from the leaves up."""

import math

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.reductions import INF, compute_rdist
from gpucluster._kernels.cuda.tree.estimates import split_words
from gpucluster._kernels.interface import LEAF_SIZE, NO_KEY, Tree, count_leaves

_LEVELS_PER_LAUNCH = 8
_BLOCK_SIZE = 512
_LEAF_SIZE = tl.constexpr(LEAF_SIZE)
_MINIMA, _BOXES, _LABELS = (tl.constexpr(mode) for mode in range(3))


def build_nodes(rows: Array, order: Array | None = None) -> Tree:
    """Return the tree over `rows[order]`."""
    device = get_device(rows)
    n_samples, n_features = rows.shape
    n_leaves = triton.cdiv(n_samples, LEAF_SIZE)
    word_shape = (n_leaves, n_features, rows.itemsize // 4, LEAF_SIZE)
    row_words = device.empty(word_shape, device.xp.float32)
    sorted_rows = rows if order is None else device.empty(rows.shape, rows.dtype)
    boxes = device.empty((2 * count_leaves(n_samples, LEAF_SIZE), 2, n_features), rows.dtype)
    with launch_together():
        launch(
            _gather_rows,
            triton.cdiv(n_leaves * LEAF_SIZE, _BLOCK_SIZE),
            rows_ptr=rows,
            order_ptr=order,
            sorted_ptr=sorted_rows,
            words_ptr=row_words,
            n_samples=n_samples,
            N_FEATURES=n_features,
            BLOCK=_BLOCK_SIZE,
        )
        _reduce_into_nodes(sorted_rows, boxes, math.inf, _BOXES)
        return Tree(sorted_rows, boxes, None, row_words, _make_words(boxes))


def compute_node_minima(values: Array) -> Array:
    """Return each node's minimum value, which is `NO_KEY` or infinity for an empty node."""
    device = get_device(values)
    nodes = device.empty(2 * count_leaves(values.shape[0], LEAF_SIZE), values.dtype)
    identity = NO_KEY if values.dtype == device.xp.int64 else math.inf
    _reduce_into_nodes(values[:, None], nodes, identity, _MINIMA)
    return nodes


def compute_node_labels(labels: Array) -> Array:
    """Ignores the rows labeled -1. A node with no other rows gets `NO_KEY`."""
    nodes = get_device(labels).empty(2 * count_leaves(labels.shape[0], LEAF_SIZE), labels.dtype)
    _reduce_into_nodes(labels[:, None], nodes, NO_KEY, _LABELS)
    return nodes


def find_dense_boxes(
    boxes: Array, block_size: int, n_samples: int, reduction: Reduction, limit: float
) -> Array:
    device = get_device(boxes)
    starts = device.empty(n_samples, device.xp.int64)
    launch(
        _find_dense_boxes,
        triton.cdiv(n_samples, _BLOCK_SIZE),
        boxes_ptr=boxes,
        starts_ptr=starts,
        n_samples=n_samples,
        log_block_size=block_size.bit_length() - 1,
        limit=float(limit),
        N_FEATURES=boxes.shape[2],
        P=reduction.p,
        BLOCK=_BLOCK_SIZE,
    )
    return starts


def _make_words(values: Array) -> Array:
    if values.itemsize == 4:
        return values
    device = get_device(values)
    words = device.empty((*values.shape, 2), device.xp.float32)
    launch(
        _split_values,
        triton.cdiv(values.size, _BLOCK_SIZE),
        values_ptr=values,
        words_ptr=words,
        n_values=values.size,
        BLOCK=_BLOCK_SIZE,
    )
    return words


def _reduce_into_nodes(values: Array, nodes: Array, identity: float, mode: tl.constexpr) -> None:
    n_values, n_features = values.shape
    value_stride = n_features
    level_size = nodes.shape[0] // 2
    block_m = 2 ** (_LEVELS_PER_LAUNCH - 1)
    fan_in = LEAF_SIZE
    while level_size:
        launch(
            _reduce_levels,
            triton.cdiv(level_size, block_m),
            values_ptr=values,
            n_values=n_values,
            value_stride=value_stride,
            fan_in=fan_in,
            nodes_ptr=nodes,
            level_size=level_size,
            identity=identity,
            N_FEATURES=n_features,
            MODE=mode.value,
            N_LEVELS=_LEVELS_PER_LAUNCH,
        )
        n_values = level_size // block_m
        values = nodes[n_values:]
        value_stride = nodes.size // nodes.shape[0]
        level_size = n_values // 2
        fan_in = 2


@jit
def _gather_rows(
    rows_ptr: tl.tensor,  # (n_samples, N_FEATURES)
    order_ptr: tl.tensor,  # (n_samples,), or None if the rows are sorted
    sorted_ptr: tl.tensor,  # (n_samples, N_FEATURES)
    words_ptr: tl.tensor,  # (n_leaves, N_FEATURES, N_WORDS, LEAF_SIZE)
    n_samples: tl.tensor,
    N_FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    N_WORDS: tl.constexpr = rows_ptr.dtype.element_ty.primitive_bitwidth // 32
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = positions < n_samples
    rows = positions if order_ptr is None else tl.load(order_ptr + positions, mask, 0)
    offsets = positions % _LEAF_SIZE
    has_leaf = positions - offsets < n_samples
    for j in tl.static_range(N_FEATURES):
        values = tl.load(rows_ptr + rows * N_FEATURES + j, mask, INF)
        if order_ptr is not None:
            tl.store(sorted_ptr + positions * N_FEATURES + j, values, mask)
        word_ptrs = words_ptr + ((positions - offsets) * N_FEATURES + j * _LEAF_SIZE) * N_WORDS
        words = split_words(values) if N_WORDS == 2 else (values,)
        for i in tl.static_range(N_WORDS):
            tl.store(word_ptrs + i * _LEAF_SIZE + offsets, words[i], has_leaf)


@jit
def _split_values(
    values_ptr: tl.tensor, words_ptr: tl.tensor, n_values: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_values
    high, low = split_words(tl.load(values_ptr + offsets, mask, 0))
    word_ptrs = words_ptr + 2 * offsets[:, None] + tl.arange(0, 2)[None, :]
    tl.store(word_ptrs, tl.join(high, low), mask[:, None])


@jit
def _combine_nodes(
    left: tl.tensor, right: tl.tensor, identity: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    combined = tl.minimum(left, right)
    if MODE == _LABELS:
        combined = tl.where((left == right) | (tl.maximum(left, right) == identity), combined, -1)
    return combined


@jit
def _reduce_levels(
    values_ptr: tl.tensor,  # (n_values, value_stride): rows or, if `fan_in` is 2, the level below
    n_values: tl.tensor,
    value_stride: tl.tensor,
    fan_in: tl.tensor,
    nodes_ptr: tl.tensor,  # (n_nodes, NODE_STRIDE): the minima, then any maxima
    level_size: tl.tensor,
    identity: tl.tensor,
    N_FEATURES: tl.constexpr,
    MODE: tl.constexpr,
    N_LEVELS: tl.constexpr,
) -> None:
    """Fill the level that has `level_size` nodes, and the N_LEVELS - 1 levels above it."""
    BLOCK_M: tl.constexpr = 2 ** (N_LEVELS - 1)
    NODE_STRIDE: tl.constexpr = 2 * N_FEATURES if MODE == _BOXES else 1
    start = tl.program_id(0).to(tl.int64) * BLOCK_M
    first_children = (start + tl.arange(0, BLOCK_M)) * fan_in
    identity = identity.to(values_ptr.dtype.element_ty)
    for column in range(NODE_STRIDE):
        # max(values) = -min(-values)
        sign = tl.where(column < N_FEATURES, 1, -1).to(identity.dtype)
        value_ptrs = values_ptr + first_children * value_stride + column % value_stride
        nodes = tl.zeros((BLOCK_M,), identity.dtype) + identity
        for i in tl.range(fan_in, loop_unroll_factor=2):
            values = tl.load(value_ptrs, first_children + i < n_values, sign * identity)
            if MODE == _LABELS:
                values = tl.where((values < 0) & (fan_in > 2), identity, values)
            nodes = _combine_nodes(nodes, sign * values, identity, MODE)
            value_ptrs += value_stride
        for level in tl.static_range(N_LEVELS):
            offsets = (start >> level) + tl.arange(0, BLOCK_M >> level)
            n_nodes = level_size >> level
            out_ptrs = nodes_ptr + (n_nodes + offsets) * NODE_STRIDE + column
            tl.store(out_ptrs, sign * nodes, offsets < n_nodes)
            if level < N_LEVELS - 1:
                pairs = tl.reshape(nodes, (BLOCK_M >> level + 1, 2))
                nodes = tl.min(pairs, 1)
                if MODE == _LABELS:
                    nodes = _combine_nodes(nodes, tl.max(pairs, 1), identity, MODE)
        if start == 0:  # node 0 is unused, but a finished thread reads it
            tl.store(nodes_ptr + column, sign * identity)


@jit
def _find_dense_boxes(
    boxes_ptr: tl.tensor,  # (n_samples >> log_block_size, 2, N_FEATURES)
    starts_ptr: tl.tensor,  # (n_samples,)
    n_samples: tl.tensor,
    log_block_size: tl.tensor,
    limit: tl.tensor,
    N_FEATURES: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    blocks = positions >> log_block_size
    is_complete = blocks < n_samples >> log_block_size
    box_ptrs = boxes_ptr + tl.where(is_complete, blocks, 0) * (2 * N_FEATURES)
    is_dense = is_complete & (
        compute_rdist(box_ptrs, box_ptrs + N_FEATURES, N_FEATURES, P) <= limit
    )
    starts = tl.where(is_dense, blocks << log_block_size, -1)
    tl.store(starts_ptr + positions, starts, positions < n_samples)
