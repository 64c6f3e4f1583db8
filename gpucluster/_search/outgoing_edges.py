"""The searches of one Borůvka round, which find each component's minimum outgoing edge."""

import math
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.ops import as_contiguous, assign, find_nonzero, scatter, take
from gpucluster._arrays.steps import define_step
from gpucluster._kernels.interface import OutgoingEdges
from gpucluster._search.index import Index

# In large components, sampled queries first find a bound that prunes the other searches.
_SAMPLING_STRIDES = (1024, 32, 1)


def find_min_scores(
    index: Index, targets: Any, edges: OutgoingEdges, n_components: int, limit: float
) -> Array:
    """Return each component's minimum score. Searches only the rows that could improve it."""
    labels = targets.row_metadata.labels
    min_scores = find_known_minima(labels, edges, n_components, math.nextafter(limit, math.inf))
    pending = list_pending_rows(labels, edges, min_scores, None)
    for stride in _SAMPLING_STRIDES:
        if stride > 1 and stride * n_components > pending.shape[0]:
            continue
        for batch in index.split_queries(as_contiguous(pending[::stride]), edges.k):
            limits = get_search_limits(labels, batch, min_scores, limit)
            results = index.find_nearest(
                index.make_self_queries(batch, limits, targets), edges.k, targets
            )
            min_scores = store_edges(labels, edges, min_scores, batch, results, limits, limit)
        if stride > 1:
            pending = list_pending_rows(labels, edges, min_scores, pending)
    return min_scores


@define_step
def find_known_minima(
    labels: Array, edges: OutgoingEdges, n_components: int, initial_score: float
) -> Array:
    """Replace the `edges` that are now internal. Return each component's minimum known score."""
    _replace_internal_edges(labels, edges)
    min_scores = get_device(labels).full(n_components, initial_score, edges.scores.dtype)
    known = find_nonzero(edges.neighbors >= 0)
    scatter("minimum", min_scores, take(labels, known), take(edges.scores, known))
    return min_scores


def _replace_internal_edges(labels: Array, edges: OutgoingEdges) -> None:
    """Replace each edge that is now within one component by the next cached edge, or by -1."""
    device = get_device(labels)
    xp = device.xp
    k = edges.k
    stale = find_nonzero(
        (edges.neighbors >= 0) & (take(labels, xp.maximum(edges.neighbors, 0)) == labels)
    )
    assign(edges.neighbors, stale, -1)
    if k == 1 or stale.shape[0] == 0:
        return
    cached = take(edges.cached_neighbors, stale)
    is_internal = (cached >= 0) & (_take_2d(labels, cached) == take(labels, stale)[:, None])
    columns = xp.min(xp.where(is_internal, k, device.arange(k)), axis=1)
    entries = stale * k + xp.minimum(columns, k - 1)
    assign(edges.scores, stale, take(xp.reshape(edges.cached_scores, (-1,)), entries))
    neighbors = take(xp.reshape(edges.cached_neighbors, (-1,)), entries)
    assign(edges.neighbors, stale, xp.where(columns < k, neighbors, -1))


@define_step
def list_pending_rows(
    labels: Array, edges: OutgoingEdges, min_scores: Array, subset: Array | None
) -> Array:
    """Return the rows whose unknown edge could be the minimum. All are in `subset`, if given."""
    scores, neighbors, labels = (
        values if subset is None else take(values, subset)
        for values in (edges.scores, edges.neighbors, labels)
    )
    bounds = take(min_scores, labels)
    may_improve = scores < bounds if edges.order is None else scores <= bounds
    pending = find_nonzero(may_improve & (neighbors < 0))
    return pending if subset is None else take(subset, pending)


@define_step
def get_search_limits(labels: Array, batch: Array, min_scores: Array, limit: float) -> Array:
    return get_namespace(labels).minimum(take(min_scores, take(labels, batch)), limit)


@define_step
def store_edges(
    labels: Array,
    edges: OutgoingEdges,
    min_scores: Array,
    batch: Array,
    results: tuple[Array, Array],
    limits: Array,
    limit: float,
) -> Array:
    """Store the `results` of a search for `batch`. Return `min_scores`, lowered in place."""
    xp = get_namespace(labels)
    scores, neighbors = results
    if edges.positions is not None:
        neighbors = xp.where(neighbors >= 0, _take_2d(edges.positions, neighbors), -1)
    scatter("minimum", min_scores, take(labels, batch), scores[:, 0])
    # An empty result proves a lower bound; at the global limit, that there is no edge.
    lower_bounds = xp.where(limits < limit, limits, xp.inf)
    scores = xp.where(neighbors >= 0, scores, lower_bounds[:, None])
    assign(edges.scores, batch, scores[:, 0])
    assign(edges.neighbors, batch, neighbors[:, 0])
    if edges.k > 1:
        assign(edges.cached_scores, batch, scores)
        assign(edges.cached_neighbors, batch, neighbors)
    return min_scores


def _take_2d(values: Array, neighbors: Array) -> Array:
    """Return `values[neighbors]` for a matrix of indices, with `values[0]` for each -1."""
    xp = get_namespace(neighbors)
    return xp.reshape(take(values, xp.reshape(xp.maximum(neighbors, 0), (-1,))), neighbors.shape)
