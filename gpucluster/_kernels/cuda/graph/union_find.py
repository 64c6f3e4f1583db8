"""Concurrent union-find, after Jaiganesh and Burtscher's ECL-CC (2018).

A parent is never above its child, and only ever decreases. So a stale read gives an ancestor,
and each set's root is its lowest member, in whatever order the programs run.
"""

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._kernels.cuda.graph.subsets import compute_ranks, count_programs, get_rows
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.reductions import reduce_any


def number_sets(parents: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Point each member at its root, and number the sets in order of root.

    A parent of -1 marks a non-member. `labels` are members or -1. Returns the number of each
    label's set, the number of roots before each member, and the argument of `count_sets`.
    """
    device = get_device(parents)
    n_members = parents.shape[0]
    is_root = device.empty(n_members, device.xp.bool)
    launch(
        _flatten_sets,
        count_programs(n_members),
        parents_ptr=parents,
        is_root_ptr=is_root,
        n_members=n_members,
    )
    ranks, root_counts = compute_ranks(is_root)
    return take_ranks(ranks, parents, labels), ranks, root_counts


def take_ranks(ranks: Array, roots: Array, labels: Array) -> Array:
    """Return `ranks[roots[labels]]`, with -1 where a label is -1."""
    out = get_device(labels).xp.empty_like(labels)
    launch(
        _take_ranks,
        count_programs(labels.shape[0]),
        ranks_ptr=ranks,
        roots_ptr=roots,
        labels_ptr=labels,
        out_ptr=out,
        n_rows=labels.shape[0],
    )
    return out


def count_sets(root_counts: Array) -> int:
    return int(to_host(root_counts).sum())


@jit
def find_roots(parents_ptr: tl.tensor, members: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the roots of `members` where `mask` is true, and `members` elsewhere."""
    parents = tl.load(parents_ptr + members, mask, members, volatile=True)
    while reduce_any(parents != members):
        grandparents = tl.load(parents_ptr + parents, parents != members, parents, volatile=True)
        # Every thread on a long path shortens it, so that it takes logarithmic time.
        tl.atomic_min(parents_ptr + members, grandparents, grandparents != parents, sem="relaxed")
        members = parents
        parents = grandparents
    return members


@jit
def unite_sets(
    parents_ptr: tl.tensor, lefts: tl.tensor, rights: tl.tensor, mask: tl.tensor, spares: tl.tensor
) -> tl.tensor:
    """Unite the sets of `lefts` and `rights` where `mask` is true. Return where they differed.

    Compare-and-swap has no mask, so idle threads fail it at `spares`, which are distinct members.
    """
    lefts = find_roots(parents_ptr, lefts, mask)
    rights = find_roots(parents_ptr, rights, mask)
    is_pending = mask & (lefts != rights)
    is_united = tl.zeros_like(mask)
    while reduce_any(is_pending):
        lower = tl.minimum(lefts, rights)
        higher = tl.maximum(lefts, rights)
        expected = tl.where(is_pending, higher, -2)
        ptrs = parents_ptr + tl.where(is_pending, higher, spares)
        previous = tl.atomic_cas(ptrs, expected, lower, sem="relaxed")
        is_united |= previous == expected
        is_pending &= previous != expected
        lefts = find_roots(parents_ptr, lower, is_pending)
        rights = find_roots(parents_ptr, previous, is_pending)
        is_pending &= lefts != rights
    return is_united


@jit
def _flatten_sets(parents_ptr: tl.tensor, is_root_ptr: tl.tensor, n_members: tl.tensor) -> None:
    members, mask = get_rows(n_members)
    parents = tl.load(parents_ptr + members, volatile=True)
    roots = find_roots(parents_ptr, parents, mask & (parents >= 0))
    tl.atomic_min(parents_ptr + members, roots, mask & (roots != parents), sem="relaxed")
    tl.store(is_root_ptr + members, roots == members, mask)


@jit
def _take_ranks(
    ranks_ptr: tl.tensor,
    roots_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
) -> None:
    rows, mask = get_rows(n_rows)
    labels = tl.load(labels_ptr + rows)
    roots = tl.load(roots_ptr + labels, labels >= 0, 0)
    tl.store(out_ptr + rows, tl.load(ranks_ptr + roots, labels >= 0, -1), mask)
