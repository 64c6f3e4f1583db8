"""The searches of density-based clustering. Per-row arrays are in the index's order."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.ops import (
    as_contiguous,
    assign,
    compute_prefix_sum,
    count_true,
    find_nonzero,
    take,
)
from gpucluster._arrays.steps import define_step
from gpucluster._distance.reductions import Reduction
from gpucluster._host.union_find import find_components
from gpucluster._search.index import Index, list_positions

# A sample of the queries finds most edges. The others then skip the blocks of their component.
_SAMPLING_STRIDES = (64, 8)


def find_core_samples(index: Index, limit: float, min_samples: int, weights: Array | None) -> Array:
    """Return True for each row whose neighborhood has a total weight of at least `min_samples`.

    A neighborhood contains the row itself, and the rows within `limit` of it.
    """
    device = get_device(index.order)
    xp = device.xp
    min_weight = min_samples
    integer_weights = 1
    cumulative_weights = None
    if weights is not None:
        # Integer sums do not depend on order. Rounding up makes ten weights of 0.1 reach 1.
        scale = 2 ** max(min(61 - index.n_samples.bit_length(), 51) - min_samples.bit_length(), 0)
        integer_weights = xp.astype(
            xp.ceil(xp.minimum(weights, float(min_samples)) * scale), xp.int64
        )
        cumulative_weights = compute_prefix_sum(integer_weights)
        min_weight *= scale
    block_starts = index.find_dense_blocks(limit, min_samples) if weights is None else None
    is_core = device.zeros(index.n_samples, xp.bool) if block_starts is None else block_starts >= 0
    subset = None if block_starts is None else list_positions(~is_core, None)
    for batch in index.split_queries(subset):
        counts = index.count_within(
            index.make_self_queries(batch, limit), cumulative_weights, min_weight
        )
        assign(is_core, batch, counts >= min_weight)
    # Because of `min_rdist`, a search does not find a zero-norm row in its neighborhood.
    return is_core | (integer_weights >= min_weight)


def find_components_within(index: Index, is_member: Array, limit: float) -> tuple[Array, int]:
    """Label the connected components of the graph that joins members within `limit`.

    Returns the labels, which are -1 for non-members, and the number of components.

    Any edge to another component suffices, so penalties make all edges within `limit` tie,
    and a search stops at the first. A row that finds no edge is not searched again.
    """
    device = get_device(index.order)
    xp = device.xp
    penalties = index.apply_min_rdist(
        xp.where(is_member, device.full(1, limit, xp.float64), xp.inf)
    )
    targets = index.make_targets(penalties=penalties, by_position=True)

    def find_neighbors(subset: Array, targets: Any) -> Array:
        """Return the first member within `limit` of each row in `subset`, or -1."""
        return _join_first_keys(
            subset,
            [
                index.find_nearest(index.make_self_queries(batch, limit, targets), 1, targets)[1]
                for batch in index.split_queries(subset)
            ],
        )

    # A row's first member within `limit` is never after the row itself, so the links are acyclic.
    block_starts = index.find_dense_blocks(limit, 1)
    reduction = index.metric.reduction if index.min_rdist is None else None
    parents, is_unlinked = link_nearby_rows(is_member, block_starts, index.rows, reduction, limit)
    unlinked = list_positions(is_unlinked, None)
    neighbors = find_neighbors(unlinked, targets)
    assign(parents, unlinked, xp.where(neighbors >= 0, neighbors, unlinked))
    labels, n_components = label_linked_rows(parents, is_member)
    del block_starts, parents, is_unlinked, unlinked

    active = list_positions(is_member, None)
    for stride in itertools.chain(_SAMPLING_STRIDES, itertools.repeat(1)):
        if n_components <= 1:
            break
        sources = as_contiguous(active[::stride])
        neighbors = find_neighbors(sources, index.relabel_targets(targets, labels))
        if stride == 1 and (active := take(active, list_positions(neighbors >= 0, None))).size == 0:
            break
        labels, n_components = merge_labels(labels, n_components, sources, neighbors)
    return labels, n_components


@define_step
def link_nearby_rows(
    is_member: Array,
    block_starts: Array | None,
    rows: Any,
    reduction: Reduction | None,
    limit: float,
) -> tuple[Array, Array]:
    """Link rows without a search. Return their parents, and a mask of the members that are roots.

    A row's parent is the first row of its dense block if that is a member, or else the row itself.
    A backend may choose any other earlier member whose `reduction` of `rows` is within `limit`.
    """
    device = get_device(is_member)
    xp = device.xp
    positions = device.arange(is_member.shape[0])
    if block_starts is None:
        return positions, is_member
    is_linked = (block_starts >= 0) & take(is_member, xp.maximum(block_starts, 0))
    parents = xp.where(is_linked, block_starts, positions)
    return parents, is_member & (parents == positions)


@define_step
def label_linked_rows(parents: Array, is_member: Array) -> tuple[Array, int]:
    """Label the members by their tree in the forest `parents`. Return the number of trees too."""
    device = get_device(parents)
    xp = device.xp
    while count_true((grandparents := take(parents, parents)) != parents):
        parents = take(grandparents, grandparents)
    is_root = is_member & (parents == device.arange(parents.shape[0]))
    root_labels = compute_prefix_sum(xp.astype(is_root, xp.int8))
    return xp.where(is_member, take(root_labels, parents), -1), int(root_labels[-1])


@define_step
def merge_labels(
    labels: Array, n_labels: int, sources: Array, neighbors: Array
) -> tuple[Array, int]:
    """Merge the components of `sources` with those of their `neighbors` that are not -1.

    Returns the new labels, numbered in order of their lowest old label, and their count.
    """
    hits = find_nonzero(neighbors >= 0)
    keys = take(labels, take(sources, hits)) * n_labels + take(labels, take(neighbors, hits))
    edges = np.divmod(to_host(_drop_consecutive_duplicates(keys)), n_labels)
    merged_labels, is_forest_edge = find_components(n_labels, *edges)
    labels = take(get_device(labels).put(np.append(-1, merged_labels)), labels + 1)
    return labels, n_labels - int(is_forest_edge.sum())


def _join_first_keys(subset: Array, batch_keys: list[Array]) -> Array:
    """Concatenate the keys of searches with k = 1 for the batches of `subset`."""
    keys = [keys[:, 0] for keys in batch_keys]
    return keys[0] if len(keys) == 1 else get_namespace(subset).concat([subset[:0], *keys])


def _drop_consecutive_duplicates(values: Array) -> Array:
    """Nearby rows find the same edge, so most duplicates are consecutive."""
    if values.shape[0] < 2:
        return values
    segment_starts = find_nonzero(values[1:] != values[:-1]) + 1
    return get_namespace(values).concat([values[:1], take(values, segment_starts)])


def find_nearest_member(index: Index, subset: Array, is_member: Array, limit: float) -> Array:
    """Return, for each row in `subset`, the original index of its nearest member.

    The result is -1 if no member is within `limit`.
    """
    device = get_device(index.order)
    xp = device.xp
    penalties = index.apply_min_rdist(xp.where(is_member, device.zeros(1, xp.float64), xp.inf))
    targets = index.make_targets(penalties=penalties)
    nearest = [
        index.find_nearest(index.make_self_queries(batch, limit), 1, targets)[1]
        for batch in index.split_queries(subset)
    ]
    return _join_first_keys(subset, nearest)


def iterate_neighbors(
    index: Index, k: int, limit: float = math.inf
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of positions, with the rdists and positions of their `k` nearest rows.

    A row is a neighbor of itself.
    """
    targets = index.make_targets(by_position=True)
    for batch in index.split_queries(None, k):
        yield batch, *index.find_nearest(index.make_self_queries(batch, limit, targets), k, targets)


def compute_core_rdist(index: Index, k: int) -> Array:
    """Return each row's rdist to its k-th nearest row, counting itself as the first."""
    device = get_device(index.order)
    core_rdists = device.zeros(index.n_samples, device.xp.float64)
    if k > 1:
        for batch, rdists, _ in iterate_neighbors(index, k):
            assign(core_rdists, batch, rdists[:, -1])
    return core_rdists
