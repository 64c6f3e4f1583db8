"""The steps that label connected components."""

from typing import Any

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cuda.graph.subsets import compute_ranks, count_programs, get_rows
from gpucluster._kernels.cuda.graph.union_find import (
    count_sets,
    number_sets,
    take_ranks,
    unite_sets,
)
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.reductions import compute_rdist

# Most members are within the limit of one of this many rows before them on the curve.
_LINK_WINDOW = tl.constexpr(12)


def link_nearby_rows(
    is_member: Array,
    block_starts: Array | None,
    rows: Any,
    reduction: Reduction | None,
    limit: float,
) -> tuple[Array, Array]:
    # Only rows with few features are sorted along a curve, and cheap to compare.
    has_window = block_starts is not None and reduction is not None
    device = get_device(is_member)
    n_rows = is_member.shape[0]
    parents = device.empty(n_rows, device.xp.int64)
    is_unlinked = device.empty(n_rows, device.xp.bool)
    launch(
        _link_nearby_rows,
        count_programs(n_rows),
        is_member_ptr=is_member,
        block_starts_ptr=block_starts,
        parents_ptr=parents,
        is_unlinked_ptr=is_unlinked,
        n_rows=n_rows,
        rows_ptr=rows if has_window else None,
        limit=float(limit),
        N_FEATURES=rows.shape[1] if has_window else 0,
        P=reduction.p if has_window and reduction else 0,
    )
    return parents, is_unlinked


def label_linked_rows(parents: Array, is_member: Array) -> tuple[Array, int]:
    parents = get_device(parents).xp.where(is_member, parents, -1)
    with launch_together():
        labels, _, root_counts = number_sets(parents, parents)
    return labels, count_sets(root_counts)


def merge_labels(
    labels: Array, n_labels: int, sources: Array, neighbors: Array
) -> tuple[Array, int]:
    parents = get_device(labels).arange(n_labels)
    with launch_together():
        launch(
            _unite_labels,
            count_programs(sources.shape[0]),
            labels_ptr=labels,
            sources_ptr=sources,
            neighbors_ptr=neighbors,
            parents_ptr=parents,
            n_edges=sources.shape[0],
            n_labels=n_labels,
        )
        labels, _, root_counts = number_sets(parents, labels)
    return labels, count_sets(root_counts)


def relabel_by_first_index(labels: Array, n_labels: int) -> tuple[Array, int]:
    device = get_device(labels)
    n_rows = labels.shape[0]
    first_rows = device.full(n_labels + 1, n_rows, device.xp.int64)
    is_first = device.empty(n_rows, device.xp.bool)
    with launch_together():
        for is_complete in (0, 1):
            launch(
                _find_first_rows,
                count_programs(n_rows),
                labels_ptr=labels,
                first_rows_ptr=first_rows,
                is_first_ptr=is_first,
                n_rows=n_rows,
                is_complete=is_complete,
            )
        ranks, first_counts = compute_ranks(is_first)
        labels = take_ranks(ranks, first_rows, labels)
    return labels, count_sets(first_counts)


@jit
def lower_minima(minima_ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Take the atomic minimum. Reading first spares a large component most of the contention."""
    minima = tl.load(minima_ptrs, mask, values, volatile=True)
    tl.atomic_min(minima_ptrs, values, values < minima, sem="relaxed")


@jit
def _link_nearby_rows(
    is_member_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,  # or None
    parents_ptr: tl.tensor,
    is_unlinked_ptr: tl.tensor,
    n_rows: tl.tensor,
    rows_ptr: tl.tensor,  # (n_rows, N_FEATURES), or None
    limit: tl.tensor,
    N_FEATURES: tl.constexpr,
    P: tl.constexpr,
) -> None:
    rows, mask = get_rows(n_rows)
    parents = rows
    if rows_ptr is not None:
        for lag in range(1, _LINK_WINDOW + 1):
            others = tl.maximum(rows - lag, 0)
            rdists = compute_rdist(
                rows_ptr + rows * N_FEATURES, rows_ptr + others * N_FEATURES, N_FEATURES, P
            )
            parents = tl.where(tl.load(is_member_ptr + others) & (rdists <= limit), others, parents)
    if block_starts_ptr is not None:
        starts = tl.load(block_starts_ptr + rows)
        parents = tl.where(
            tl.load(is_member_ptr + starts, starts >= 0, 0) & (starts < rows), starts, parents
        )
    tl.store(parents_ptr + rows, parents, mask)
    tl.store(is_unlinked_ptr + rows, tl.load(is_member_ptr + rows) & (parents == rows), mask)


@jit
def _unite_labels(
    labels_ptr: tl.tensor,
    sources_ptr: tl.tensor,  # (n_edges,)
    neighbors_ptr: tl.tensor,  # (n_edges,)
    parents_ptr: tl.tensor,  # (n_labels,)
    n_edges: tl.tensor,
    n_labels: tl.tensor,
) -> None:
    edges, mask = get_rows(n_edges)
    lefts = tl.load(labels_ptr + tl.load(sources_ptr + edges))
    neighbors = tl.load(neighbors_ptr + edges)
    mask &= neighbors >= 0
    rights = tl.load(labels_ptr + neighbors, mask, 0)
    unite_sets(parents_ptr, lefts, rights, mask, edges % n_labels)


@jit
def _find_first_rows(
    labels_ptr: tl.tensor,
    first_rows_ptr: tl.tensor,  # (n_labels,)
    is_first_ptr: tl.tensor,  # (n_rows,): written if `first_rows_ptr` is complete
    n_rows: tl.tensor,
    is_complete: tl.tensor,
) -> None:
    rows, mask = get_rows(n_rows)
    labels = tl.load(labels_ptr + rows)
    if is_complete != 0:
        first_rows = tl.load(first_rows_ptr + labels, labels >= 0, -1)
        tl.store(is_first_ptr + rows, first_rows == rows, mask)
    else:
        lower_minima(first_rows_ptr + labels, rows, mask & (labels >= 0))
