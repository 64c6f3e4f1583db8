"""Neighbor queries of the public API: distances and original indices, in the queries' order."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device, get_device, get_namespace
from gpucluster._arrays.memory import fits_in_budget, map_blocks, require_memory
from gpucluster._arrays.ops import (
    as_contiguous,
    assign,
    compute_prefix_sum,
    compute_segment_ids,
    find_nonzero,
    take,
)
from gpucluster._arrays.sorting import find_largest
from gpucluster._arrays.sparse import as_sparse, is_sparse
from gpucluster._arrays.steps import define_step
from gpucluster._distance.base import PRECOMPUTED, Metric
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._distance.spherical import SphericalMetric
from gpucluster._kernels.interface import Queries
from gpucluster._kernels.portable.reducers import map_fields
from gpucluster._kernels.selection import get_backend
from gpucluster._search.assignment import find_euclidean_labels
from gpucluster._search.block_index import BlockIndex, uses_tensor_cores
from gpucluster._search.index import Index, compute_min_rdist
from gpucluster._search.matrix import ANTIPODAL_HALF_CHORD, compute_antipodal_distances
from gpucluster._search.precomputed import MatrixIndex
from gpucluster._search.sparse import SparseIndex

_BYTES_PER_NEIGHBOR = 16
# scikit-learn's users expect `fit` to build the index for up to this many features.
_MAX_EAGER_INDEX_FEATURES = 15
_MAX_LINEAR_SCAN_QUERIES = 4
# Tensor cores split the rows among programs, but one warp ranks all the neighbors of a query.
_MAX_SPLIT_SEARCH_K = 256


def build_index(
    rows: Any, metric: Metric, n_queries: float = math.inf, use_fine_cells: bool = False
) -> Index:
    if metric == PRECOMPUTED:
        return MatrixIndex(rows)
    if is_sparse(rows):
        return SparseIndex(rows, metric)
    return BlockIndex(rows, metric, n_queries, use_fine_cells)


def is_quick_to_scan(rows: Any) -> bool:
    """Return whether a portable scan for one query takes a fraction of a millisecond."""
    return bool(rows.shape[0] * (rows.shape[1] + 8) <= 2**18)


class NeighborSearch:
    """Transformed rows, with an index that is built once enough queries amortize its cost.

    If the queries `X` are None, each row is a query, and is excluded from its neighbors.
    """

    def __init__(self, rows: Any, metric: Metric) -> None:
        self.rows = rows
        self.metric = metric
        self._query_count = 0
        is_eager = metric == PRECOMPUTED or rows.shape[1] <= _MAX_EAGER_INDEX_FEATURES
        self._index = build_index(rows, metric) if is_eager else None

    @functools.cached_property
    def _sparse_index(self) -> Index:
        device = get_device(self.rows)
        return SparseIndex(as_sparse(device.put(self.rows, device.xp.float64)), self.metric)

    @functools.cached_property
    def _min_rdist(self) -> Array | None:
        return compute_min_rdist(self.rows, self.metric)

    def _prepare_search(self, X: Any, limit: float = math.inf) -> tuple[Index, Queries]:
        if self.metric != PRECOMPUTED and is_sparse(X) and not is_sparse(self.rows):
            return self._sparse_index, self._sparse_index.make_queries(X, limit)
        n_queries = (self.rows if X is None else X).shape[0]
        index = self._index
        if index is None or index.needs_rebuild(self._query_count + n_queries):
            index = self._index = build_index(self.rows, self.metric, self._query_count + n_queries)
        self._query_count += max(n_queries, 64)
        if X is not None:
            return index, index.make_queries(X, limit)
        return index, index.make_self_queries(limits=limit)._replace(output_indices=index.order)

    def find_nearest(self, X: Any, k: int) -> tuple[Array, Array]:
        """Return the distances and indices of each query's `k` nearest rows."""
        n_queries = (self.rows if X is None else X).shape[0]
        require_memory(
            _BYTES_PER_NEIGHBOR * n_queries * k,
            get_device(self.rows),
            f"Listing {k:,} neighbors for each of {n_queries:,} queries",
            "Reduce n_neighbors or the number of queries per call",
        )
        if X is not None and self._should_scan_linearly(X, k):
            rdists, indices = self._scan_linearly(X, k)
        else:
            index, queries = self._prepare_search(X)
            rdists, indices = index.find_nearest(queries, k + (X is None))
            if X is None:
                rdists, indices = _exclude_self(rdists, indices)
        if self.metric == PRECOMPUTED and (incomplete := find_nonzero(indices[:, -1] < 0)).shape[0]:
            raise ValueError(
                f"Row {int(incomplete[0])} of the distance matrix has fewer than {k} neighbors."
            )
        xp = get_namespace(indices)
        distances = self._convert_to_distances(
            X, xp.reshape(rdists, (-1,)), xp.reshape(indices, (-1,)), lambda entries: entries // k
        )
        return xp.reshape(distances, indices.shape), indices

    def _should_scan_linearly(self, X: Any, k: int) -> bool:
        """With so few queries, most SIMD lanes of a tile and all threads but one would be idle."""
        is_indexed = self.rows.shape[1] <= _MAX_EAGER_INDEX_FEATURES and not is_quick_to_scan(
            self.rows
        )
        if self.metric == PRECOMPUTED or is_indexed or is_sparse(X) or is_sparse(self.rows):
            return False
        is_split = k <= _MAX_SPLIT_SEARCH_K and uses_tensor_cores(self.rows, self.metric)
        return X.shape[0] <= _MAX_LINEAR_SCAN_QUERIES and not is_split

    def _scan_linearly(self, X: Array, k: int) -> tuple[Array, Array]:
        """Compute the exact rdist to every row, for one query at a time."""
        device = get_device(X)
        xp = device.xp
        backend = get_backend(device, self.metric.reduction)
        query_min_rdist = compute_min_rdist(X, self.metric)
        rdists = []
        indices = []
        for i in range(X.shape[0]):
            x_indices = device.full(self.rows.shape[0], i, xp.int64)
            scores = backend.compute_paired_rdist(
                self.rows, None, X, x_indices, self.metric.reduction
            )
            for min_rdist in (
                self._min_rdist,
                None if query_min_rdist is None else query_min_rdist[i],
            ):
                scores = scores if min_rdist is None else xp.maximum(scores, min_rdist)
            indices.append(find_largest(-scores, k))
            rdists.append(take(scores, indices[-1]))
        return xp.stack(rdists), xp.stack(indices)

    def list_within(
        self, iterate_batches: Callable[[], Iterator[Any]], radius: float, is_sorted: bool
    ) -> tuple[Array, Array, Array]:
        """Return the flat distances and indices of the rows within `radius`, and CSR offsets.

        All batches of queries are counted before any is listed, to reject an oversized result.
        """
        limit = self.metric.convert_to_rdist(radius)
        batch_counts = []
        for X in iterate_batches():
            index, queries = self._prepare_search(X, limit)
            _check_estimated_size(index, queries)
            batch_counts.append(index.count_within(queries))
        xp = get_namespace(batch_counts[0])
        n_pairs = sum(int(xp.sum(counts)) for counts in batch_counts)
        _require_list_memory(n_pairs, f"{n_pairs:,}", get_device(batch_counts[0]))
        if len(batch_counts) == 1:
            return self._list_batch(X, index, queries, batch_counts[0], is_sorted)
        chunks = [
            self._list_batch(X, *self._prepare_search(X, limit), counts, is_sorted)[:2]
            for X, counts in zip(iterate_batches(), batch_counts, strict=True)
        ]
        distances, indices = map(xp.concat, zip(*chunks, strict=True))
        return distances, indices, compute_prefix_sum(xp.concat(batch_counts))

    def _list_batch(
        self, X: Any, index: Index, queries: Queries, counts: Array, is_sorted: bool
    ) -> tuple[Array, Array, Array]:
        xp = get_namespace(counts)
        offsets = compute_prefix_sum(counts)
        rdists, indices = index.list_within(queries, offsets, is_sorted)
        if X is None:
            kept = find_nonzero(indices != compute_segment_ids(offsets, indices.shape[0]))
            offsets = xp.searchsorted(kept, offsets)
            rdists = take(rdists, kept)
            indices = take(indices, kept)
        distances = self._convert_to_distances(
            X, rdists, indices, lambda entries: xp.searchsorted(offsets, entries, side="right") - 1
        )
        return distances, indices, offsets

    def _convert_to_distances(
        self, X: Any, rdists: Array, indices: Array, get_query_indices: Callable[[Array], Array]
    ) -> Array:
        """Convert flat `rdists` in place. `get_query_indices` maps their entries to rows of `X`."""
        metric = self.metric
        device = get_device(rdists)
        is_angular = isinstance(metric, SphericalMetric) and metric.is_nonlinear
        antipodal = find_nonzero(rdists > (2 * ANTIPODAL_HALF_CHORD) ** 2) if is_angular else None
        rdists = convert_rdists(rdists, metric)
        if isinstance(metric, SphericalMetric) and antipodal is not None and antipodal.shape[0]:
            refined = compute_antipodal_distances(
                X=self.rows if X is None else X,
                x_indices=get_query_indices(antipodal),
                Y=self.rows,
                y_indices=take(indices, antipodal),
                metric=metric,
                backend=get_backend(device),
            )
            assign(rdists, antipodal, refined)
        return rdists


def find_nearest_center(rows: Any, centers: Array, metric: Metric) -> Array:
    """Return the index of each transformed row's nearest center. Ties go to the lowest index."""
    if metric.reduction != SUM_OF_SQUARES or metric.allows_zero_norm or is_sparse(rows):
        return NeighborSearch(centers, metric).find_nearest(rows, 1)[1][:, 0]
    device = get_device(rows)
    if rows.dtype != centers.dtype:
        centers = device.put(centers, device.xp.float64)
    return device.put(find_euclidean_labels(rows, centers), device.xp.int64)


@define_step
def convert_rdists(rdists: Array, metric: Metric) -> Array:
    """Overwrite flat `rdists` with their distances, and return them."""

    def convert_block(start: int, stop: int) -> None:
        rdists[start:stop] = metric.convert_to_distance(rdists[start:stop])

    map_blocks(convert_block, rdists.shape[0], 24, get_device(rdists))
    return rdists


def _exclude_self(rdists: Array, indices: Array) -> tuple[Array, Array]:
    """Drop each row from its neighbors, or the last neighbor if duplicates displaced the row."""
    device = get_device(indices)
    xp = device.xp
    n_queries, k = indices.shape
    outputs = [device.empty((n_queries, k - 1), values.dtype) for values in (rdists, indices)]

    def compact_block(start: int, stop: int) -> None:
        is_self = indices[start:stop, :] == device.arange(start, stop)[:, None]
        rank = xp.where(xp.any(is_self, axis=1), xp.argmax(xp.astype(is_self, xp.int8), axis=1), k)
        is_before = device.arange(k - 1) < rank[:, None]
        for values, out in zip((rdists, indices), outputs, strict=True):
            out[start:stop, :] = xp.where(
                is_before, values[start:stop, :-1], values[start:stop, 1:]
            )

    map_blocks(compact_block, n_queries, 32 * k, device)
    return outputs[0], outputs[1]


def _check_estimated_size(index: Index, queries: Queries) -> None:
    """Reject a huge result from a sample of the queries, because even counting it is slow."""
    device = get_device(queries.limits)
    n_queries = queries.limits.shape[0]
    if n_queries <= 1024 or fits_in_budget(
        _BYTES_PER_NEIGHBOR * n_queries * index.n_samples, device
    ):
        return
    sampled_queries = map_fields(
        lambda field: as_contiguous(field[:: n_queries // 128, ...]), queries
    )
    n_sampled = sampled_queries.limits.shape[0]
    counts = index.count_within(sampled_queries._replace(output_indices=device.arange(n_sampled)))
    n_pairs = float(device.xp.sum(counts)) * n_queries / n_sampled
    if not fits_in_budget(_BYTES_PER_NEIGHBOR * n_pairs / 4, device):
        _require_list_memory(n_pairs, f"about {n_pairs:,.0f}", device)


def _require_list_memory(n_pairs: float, formatted_count: str, device: Device) -> None:
    require_memory(
        _BYTES_PER_NEIGHBOR * n_pairs,
        device,
        f"Listing {formatted_count} neighbors",
        "Reduce radius or the number of queries per call",
    )
