"""The order in which each thread of a warp visits a tree for its query. It needs no stack.

    start at the query's assigned leaf, with every ancestor's sibling pending
    while any thread has a leaf:
        visit its rows, in ascending order of their estimates
        pop and descend, nearer child first, until most threads have their next leaf

Tensors have shape (32,), or (LEAF_SIZE, 32) for a leaf's rows. A query's features and its
neighbors are tuples of tensors, which stay in registers.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.lists import find_lowest_bit
from gpucluster._kernels.cuda.tree.estimates import LEAF_SIZE

# A row's *priority* is a non-negative int32 whose low bits are its offset in its leaf.
OFFSET_MASK = tl.constexpr(LEAF_SIZE.value - 1)
NO_PRIORITY = tl.constexpr(2**31 - 1)


class TreeArrays(NamedTuple):
    """The arguments that describe a `Tree` to a kernel."""

    rows_ptr: tl.tensor  # (n_rows, N_FEATURES)
    boxes_ptr: tl.tensor  # (2 << height, 2, N_FEATURES)
    row_words_ptr: tl.tensor
    box_words_ptr: tl.tensor
    n_rows: tl.tensor
    height: tl.tensor


class Cursor(NamedTuple):
    node: tl.tensor  # 0 when the thread has finished
    height: tl.tensor  # of `node`; 0 for a leaf
    pending: tl.tensor  # bit i is set if the ancestor i levels up has an unvisited sibling
    is_open: tl.tensor  # whether `node` is a candidate that has not been visited


@jit
def make_cursor(
    leaves_ptr: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    starts_at_leaf: tl.tensor,
    tree: TreeArrays,
) -> Cursor:
    """Start where `mask` is true: at the assigned leaves if there are any, or else at the root."""
    node = tl.full(mask.shape, 1, tl.int32)
    height = tl.zeros(mask.shape, tl.int32) + tree.height.to(tl.int32)
    pending = tl.zeros(mask.shape, tl.int32)
    if leaves_ptr is not None:
        leaves = tl.load(leaves_ptr + indices).to(tl.int32)
        node = tl.where(starts_at_leaf, (1 << height) + leaves, node)
        pending = tl.where(starts_at_leaf, (1 << height) - 1, pending)
        height = tl.where(starts_at_leaf, 0, height)
    return Cursor(tl.where(mask, node, 0), height, pending, mask)


@jit
def should_traverse(cursor: Cursor) -> tl.tensor:
    """Return whether more threads are looking for a leaf than have reached one."""
    votes = tl.where(cursor.is_open & (cursor.height == 0), -1, 1)
    return tl.sum(tl.where(cursor.node > 0, votes, 0)) > 0


@jit
def take_leaf(cursor: Cursor, tree: TreeArrays) -> tl.tensor:
    """Return the cursor past its open leaf, that leaf's index or 0, and whether there is one."""
    leaf = cursor.node - (1 << tree.height.to(tl.int32))
    has_leaf = (
        cursor.is_open & (leaf >= 0) & (leaf <= ((tree.n_rows - 1) // LEAF_SIZE).to(tl.int32))
    )
    cursor = Cursor(cursor.node, cursor.height, cursor.pending, cursor.is_open & (leaf < 0))
    return cursor, tl.where(has_leaf, leaf, 0), has_leaf


@jit
def finish_where(cursor: Cursor, mask: tl.tensor) -> Cursor:
    return Cursor(tl.where(mask, 0, cursor.node), cursor.height, cursor.pending, cursor.is_open)


@jit
def drop_pending(cursor: Cursor, level: tl.tensor, mask: tl.tensor) -> Cursor:
    """Prune the sibling of the ancestor `level` levels up, where `mask` is true."""
    pending = tl.where(mask, cursor.pending & ~(1 << level), cursor.pending)
    return Cursor(cursor.node, cursor.height, pending, cursor.is_open)


@jit
def move_to_pair(cursor: Cursor) -> tl.tensor:
    """Move to the children of the open node, or else of the lowest pending sibling.

    A pending leaf takes the place of its children. Returns the cursor, which is at one of a pair
    of siblings, and a mask for each of the pair that is to be tested.
    """
    is_active = (cursor.node > 0) & (~cursor.is_open | (cursor.height > 0))
    is_popping = is_active & ~cursor.is_open
    n_levels = tl.maximum(find_lowest_bit(cursor.pending), 0)
    n_levels = tl.where(is_popping, n_levels, 0)
    node = (cursor.node >> n_levels) ^ is_popping.to(tl.int32)
    node = tl.where(is_popping & (cursor.pending == 0), 0, node)
    pending = (cursor.pending >> n_levels) ^ is_popping.to(tl.int32)
    height = cursor.height + n_levels
    is_active &= node > 0
    is_descending = is_active & (height > 0)
    shift = is_descending.to(tl.int32)
    cursor = Cursor(node << shift, height - shift, pending << shift, cursor.is_open & ~is_active)
    is_right = cursor.node & 1 != 0
    return cursor, (is_active & ~is_right, is_descending | (is_active & is_right))


@jit
def enter_pair(cursor: Cursor, is_candidate: tl.tensor, is_right_first: tl.tensor) -> Cursor:
    """Open the first of the pair that `is_candidate`, and leave the other pending."""
    is_either = is_candidate[0] | is_candidate[1]
    is_right = is_candidate[1] & (~is_candidate[0] | is_right_first)
    pending = cursor.pending | (is_candidate[0] & is_candidate[1]).to(tl.int32)
    node = cursor.node | is_right.to(tl.int32)
    return Cursor(node, cursor.height, pending, cursor.is_open | is_either)


@jit
def make_priorities(values: tl.tensor) -> tl.tensor:
    """Return the priorities of a leaf's rows, from their non-negative int32 `values`."""
    return values & ~OFFSET_MASK | tl.arange(0, LEAF_SIZE)[:, None]


@jit
def find_next_priority(priorities: tl.tensor, previous: tl.tensor) -> tl.tensor:
    """Return the minimum of the `priorities` above `previous`, or NO_PRIORITY."""
    # In unsigned arithmetic, the others wrap to 2**31 or more.
    start = previous.to(tl.uint32) + 1
    gap = tl.min(priorities.to(tl.uint32) - start, 0)
    return tl.where(gap.to(tl.int32) >= 0, (start + gap).to(tl.int32), NO_PRIORITY)


@jit
def shift_left(values: tl.tensor) -> tl.tensor:
    """Drop the first of a tuple and repeat its last, so that a loop can read each at index 0."""
    shifted = ()
    for i in tl.static_range(len(values)):
        shifted += (values[min(i + 1, len(values) - 1)],)
    return shifted
