"""The steps of a Borůvka round. Scores are non-negative, so their bits compare as integers."""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.graph.components import lower_minima
from gpucluster._kernels.cuda.graph.subsets import count_programs, get_rows, list_positions
from gpucluster._kernels.cuda.graph.union_find import count_sets, number_sets, unite_sets
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.reductions import INF, reduce_any
from gpucluster._kernels.interface import OutgoingEdges


class _Components(NamedTuple):
    """int64 arrays with an entry for each component."""

    min_keys: Array
    sources: Array  # the row of its minimum edge, or -1
    successors: Array  # the component at the other end of that edge, or -1
    parents: Array


def find_known_minima(
    labels: Array, edges: OutgoingEdges, n_components: int, initial_score: float
) -> Array:
    min_scores = get_device(labels).full(n_components, initial_score, edges.scores.dtype)
    launch(
        _find_known_minima,
        count_programs(labels.shape[0]),
        labels_ptr=labels,
        edge_ptrs=edges,
        min_scores_ptr=min_scores,
        n_rows=labels.shape[0],
        k=edges.k,
    )
    return min_scores


def list_pending_rows(
    labels: Array, edges: OutgoingEdges, min_scores: Array, subset: Array | None
) -> Array:
    """Tests every row, because no row outside `subset` is pending."""
    device = get_device(labels)
    is_pending = device.empty(labels.shape[0], device.xp.bool)
    launch(
        _mark_pending_rows,
        count_programs(labels.shape[0]),
        labels_ptr=labels,
        edge_ptrs=edges,
        min_scores_ptr=min_scores,
        is_pending_ptr=is_pending,
        n_rows=labels.shape[0],
    )
    return list_positions(is_pending, None)


def get_search_limits(labels: Array, batch: Array, min_scores: Array, limit: float) -> Array:
    limits = get_device(labels).empty(batch.shape[0], min_scores.dtype)
    launch(
        _get_search_limits,
        count_programs(batch.shape[0]),
        labels_ptr=labels,
        batch_ptr=batch,
        min_scores_ptr=min_scores,
        limits_ptr=limits,
        n_queries=batch.shape[0],
        limit=float(limit),
    )
    return limits


def store_edges(
    labels: Array,
    edges: OutgoingEdges,
    min_scores: Array,
    batch: Array,
    results: tuple[Array, Array],
    limits: Array,
    limit: float,
) -> Array:
    launch(
        _store_edges,
        count_programs(batch.shape[0]),
        labels_ptr=labels,
        edge_ptrs=edges,
        min_scores_ptr=min_scores,
        batch_ptr=batch,
        scores_ptr=results[0],
        keys_ptr=results[1],
        limits_ptr=limits,
        n_queries=batch.shape[0],
        k=edges.k,
        limit=float(limit),
    )
    return min_scores


def contract_min_edges(
    labels: Array, edges: OutgoingEdges, min_scores: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    device = get_device(labels)
    xp = device.xp
    n_rows = labels.shape[0]
    n_components = min_scores.shape[0]
    components = _Components(*(device.empty(n_components, xp.int64) for _ in range(4)))
    lefts, rights, scores = (
        device.empty(n_components, dtype) for dtype in (xp.int64, xp.int64, xp.float64)
    )
    n_programs = count_programs(n_components)
    with launch_together():
        launch(_reset_components, n_programs, component_ptrs=components, n_components=n_components)
        for has_min_keys in (0, 1):
            launch(
                _select_min_edges,
                count_programs(n_rows),
                labels_ptr=labels,
                edge_ptrs=edges,
                min_scores_ptr=min_scores,
                component_ptrs=components,
                n_rows=n_rows,
                has_min_keys=has_min_keys,
            )
        launch(_unite_successors, n_programs, component_ptrs=components, n_components=n_components)
        labels, ranks, root_counts = number_sets(components.parents, labels)
        launch(
            _list_forest_edges,
            n_programs,
            edge_ptrs=edges,
            component_ptrs=components,
            ranks_ptr=ranks,
            lefts_ptr=lefts,
            rights_ptr=rights,
            scores_ptr=scores,
            n_components=n_components,
        )
    n_edges = n_components - count_sets(root_counts)
    return labels, (lefts[:n_edges], rights[:n_edges], scores[:n_edges])


@jit
def _lower_min_scores(min_score_ptrs: tl.tensor, scores: tl.tensor, mask: tl.tensor) -> None:
    # A precomputed distance can be -0.0.
    bits = scores.to(tl.int64, bitcast=True) & 2**63 - 1
    lower_minima(min_score_ptrs.to(tl.pointer_type(tl.int64)), bits, mask)


@jit
def _is_internal(labels_ptr: tl.tensor, labels: tl.tensor, neighbors: tl.tensor) -> tl.tensor:
    return tl.load(labels_ptr + neighbors, neighbors >= 0, -1) == labels


@jit
def _find_known_minima(
    labels_ptr: tl.tensor,
    edge_ptrs: OutgoingEdges,
    min_scores_ptr: tl.tensor,
    n_rows: tl.tensor,
    k: tl.tensor,
) -> None:
    rows, mask = get_rows(n_rows)
    labels = tl.load(labels_ptr + rows)
    neighbors = tl.load(edge_ptrs.neighbors + rows, mask, -1)
    scores = tl.load(edge_ptrs.scores + rows, neighbors >= 0, INF)
    is_stale = _is_internal(labels_ptr, labels, neighbors)
    is_internal = is_stale
    if edge_ptrs.cached_scores is not None:
        for column in range(1, k):
            entries = rows * k + column
            neighbors = tl.load(edge_ptrs.cached_neighbors + entries, is_internal, neighbors)
            scores = tl.load(edge_ptrs.cached_scores + entries, is_internal, scores)
            is_internal = _is_internal(labels_ptr, labels, neighbors)
        tl.store(edge_ptrs.scores + rows, scores, is_stale)
    neighbors = tl.where(is_internal, -1, neighbors)
    tl.store(edge_ptrs.neighbors + rows, neighbors, is_stale)
    _lower_min_scores(min_scores_ptr + labels, scores, neighbors >= 0)


@jit
def _mark_pending_rows(
    labels_ptr: tl.tensor,
    edge_ptrs: OutgoingEdges,
    min_scores_ptr: tl.tensor,
    is_pending_ptr: tl.tensor,
    n_rows: tl.tensor,
) -> None:
    rows, mask = get_rows(n_rows)
    scores = tl.load(edge_ptrs.scores + rows)
    min_scores = tl.load(min_scores_ptr + tl.load(labels_ptr + rows))
    may_improve = scores < min_scores if edge_ptrs.order is None else scores <= min_scores
    tl.store(is_pending_ptr + rows, may_improve & (tl.load(edge_ptrs.neighbors + rows) < 0), mask)


@jit
def _get_search_limits(
    labels_ptr: tl.tensor,
    batch_ptr: tl.tensor,
    min_scores_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    n_queries: tl.tensor,
    limit: tl.tensor,
) -> None:
    i, mask = get_rows(n_queries)
    min_scores = tl.load(min_scores_ptr + tl.load(labels_ptr + tl.load(batch_ptr + i)))
    tl.store(limits_ptr + i, tl.minimum(min_scores, limit), mask)


@jit
def _store_edges(
    labels_ptr: tl.tensor,
    edge_ptrs: OutgoingEdges,
    min_scores_ptr: tl.tensor,
    batch_ptr: tl.tensor,  # (n_queries,)
    scores_ptr: tl.tensor,  # (n_queries, k)
    keys_ptr: tl.tensor,  # (n_queries, k)
    limits_ptr: tl.tensor,  # (n_queries,)
    n_queries: tl.tensor,
    k: tl.tensor,
    limit: tl.tensor,
) -> None:
    i, mask = get_rows(n_queries)
    rows = tl.load(batch_ptr + i)
    limits = tl.load(limits_ptr + i)
    lower_bounds = tl.where(limits < limit, limits, INF)
    for column in range(k):
        neighbors = tl.load(keys_ptr + i * k + column)
        if edge_ptrs.positions is not None:
            neighbors = tl.load(edge_ptrs.positions + neighbors, neighbors >= 0, -1)
        scores = tl.load(scores_ptr + i * k + column, neighbors >= 0, lower_bounds)
        if edge_ptrs.cached_scores is not None:
            tl.store(edge_ptrs.cached_scores + rows * k + column, scores, mask)
            tl.store(edge_ptrs.cached_neighbors + rows * k + column, neighbors, mask)
        if column == 0:
            tl.store(edge_ptrs.scores + rows, scores, mask)
            tl.store(edge_ptrs.neighbors + rows, neighbors, mask)
            min_score_ptrs = min_scores_ptr + tl.load(labels_ptr + rows)
            _lower_min_scores(min_score_ptrs, scores, mask & (neighbors >= 0))


@jit
def _reset_components(component_ptrs: _Components, n_components: tl.tensor) -> None:
    components, mask = get_rows(n_components)
    tl.store(component_ptrs.min_keys + components, 2**63 - 1, mask)
    tl.store(component_ptrs.sources + components, -1, mask)
    tl.store(component_ptrs.successors + components, -1, mask)
    tl.store(component_ptrs.parents + components, components, mask)


@jit
def _select_min_edges(
    labels_ptr: tl.tensor,
    edge_ptrs: OutgoingEdges,
    min_scores_ptr: tl.tensor,
    component_ptrs: _Components,
    n_rows: tl.tensor,
    has_min_keys: tl.tensor,
) -> None:
    """Find the lowest key of each component's minimum edges; or, given that, store its edge."""
    rows, mask = get_rows(n_rows)
    labels = tl.load(labels_ptr + rows)
    neighbors = tl.load(edge_ptrs.neighbors + rows)
    mask &= neighbors >= 0
    mask &= tl.load(edge_ptrs.scores + rows, mask, 0) == tl.load(min_scores_ptr + labels, mask, 0)
    keys = rows
    if edge_ptrs.order is not None:
        lefts = tl.load(edge_ptrs.order + rows, mask, 0)
        rights = tl.load(edge_ptrs.order + neighbors, mask, 0)
        keys = tl.minimum(lefts, rights) * n_rows + tl.maximum(lefts, rights)
    if has_min_keys != 0:
        mask &= keys == tl.load(component_ptrs.min_keys + labels, mask, 0)
        tl.store(component_ptrs.sources + labels, rows, mask)
        tl.store(component_ptrs.successors + labels, tl.load(labels_ptr + neighbors, mask), mask)
    else:
        lower_minima(component_ptrs.min_keys + labels, keys, mask)


@jit
def _unite_successors(component_ptrs: _Components, n_components: tl.tensor) -> None:
    """Unite each component with its successor, and drop one edge of each cycle."""
    components, mask = get_rows(n_components)
    successors = tl.load(component_ptrs.successors + components, mask, -1)
    has_edge = successors >= 0
    is_united = unite_sets(component_ptrs.parents, components, successors, has_edge, components)
    # One thread of each cycle fails, by chance. It drops the edge of the lowest component instead.
    is_cyclic = has_edge & ~is_united
    lowest = components
    is_walking = is_cyclic
    while reduce_any(is_walking):
        lowest = tl.minimum(lowest, successors)
        successors = tl.load(component_ptrs.successors + successors, is_walking, components)
        is_walking &= successors != components
    tl.store(component_ptrs.sources + lowest, -1, is_cyclic)


@jit
def _list_forest_edges(
    edge_ptrs: OutgoingEdges,
    component_ptrs: _Components,
    ranks_ptr: tl.tensor,  # the number of roots before each component
    lefts_ptr: tl.tensor,
    rights_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    n_components: tl.tensor,
) -> None:
    """List an edge for each component but the roots: its own, or its root's if that was dropped."""
    components, mask = get_rows(n_components)
    roots = tl.load(component_ptrs.parents + components)
    mask &= roots != components
    sources = tl.load(component_ptrs.sources + components)
    sources = tl.load(component_ptrs.sources + roots, sources < 0, sources)
    offsets = components - tl.load(ranks_ptr + components)
    tl.store(lefts_ptr + offsets, sources, mask)
    tl.store(rights_ptr + offsets, tl.load(edge_ptrs.neighbors + sources, mask), mask)
    tl.store(scores_ptr + offsets, tl.load(edge_ptrs.scores + sources, mask), mask)
