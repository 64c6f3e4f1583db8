"""Brute-force searches among sparse rows, one tile of queries at a time."""

import functools
import math
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import assign, find_nonzero, take
from gpucluster._arrays.sparse import as_sparse, slice_rows
from gpucluster._arrays.threads import split_range
from gpucluster._distance.base import Metric
from gpucluster._kernels.interface import Queries
from gpucluster._kernels.portable.reducers import CountReducer, Reducer, Tile, take_metadata
from gpucluster._kernels.portable.sparse import TransposedTargets
from gpucluster._search.index import compute_min_rdist
from gpucluster._search.precomputed import MatrixIndex, RowView


class SparseIndex(MatrixIndex):
    """Filters by sparse matrix products, and refines by sparse differences."""

    def __init__(self, rows: Any, metric: Metric) -> None:
        device = get_device(rows)
        self.metric = metric
        self.order = device.arange(rows.shape[0])
        self.min_rdist = compute_min_rdist(rows, metric)
        self.rows = RowView(rows, self.order, is_self_query=True)
        # A tile is dense, and has 64 times as many queries on a GPU.
        block_size = max(compute_block_size(2**16 if device.is_cuda else 256, device), 256)
        self._blocks = [
            (device.arange(start, stop), TransposedTargets(slice_rows(rows, start, stop)))
            for start, stop in split_range(rows.shape[0], block_size)
        ]

    def make_queries(self, rows: Array, limits: float = math.inf) -> Queries:
        device = get_device(rows)
        return super().make_queries(as_sparse(device.put(rows, device.xp.float64)), limits)

    def _scan_targets(self, targets: Any, reducer: Reducer[Any]) -> None:
        queries = reducer.queries
        X = take(queries.rows.matrix, queries.rows.indices)
        for positions, block in self._blocks:
            rdists, errors = block.estimate_rdists(X)
            tile = Tile(
                rdists, rdists, None, positions, take_metadata(targets.row_metadata, positions)
            )
            if relative_error := block.bound_relative_error(X):
                # Cosine distances without a common feature are exact, also for zero-norm rows.
                is_exact = (
                    rdists == errors
                    if self.metric.allows_zero_norm
                    else block.mask_orthogonal(X, rdists)
                )
                errors *= relative_error
                errors[is_exact] = 0.0
                lower = get_namespace(X).maximum(rdists - errors, 0.0)
                tile = tile._replace(lower=lower, upper=rdists + errors)
                # An rdist up to this threshold gives the same result whatever its last bits.
                thresholds = (
                    reducer.limits if isinstance(reducer, CountReducer) else queries.penalties
                )
                tile = tile._replace(
                    refine=functools.partial(_refine_entries, X, block, tile, thresholds)
                )
            reducer.push_candidates(tile, targets.score_mode)


def _refine_entries(
    X: Any,
    block: TransposedTargets,
    tile: Tile,
    thresholds: Array | None,
    query_indices: Array,
    column_indices: Array,
) -> Array:
    """Return the entries' exact rdists, or lower bounds for those at most their threshold."""
    xp = get_namespace(tile.lower)
    entries = query_indices * tile.lower.shape[1] + column_indices
    rdists = take(xp.reshape(tile.lower, (-1,)), entries)
    upper = take(xp.reshape(tile.upper, (-1,)), entries)
    lower = rdists if thresholds is None else xp.maximum(rdists, take(thresholds, query_indices))
    ambiguous = find_nonzero(upper > lower)
    assign(rdists, ambiguous, block.refine_entries(X, take(entries, ambiguous)))
    return rdists
