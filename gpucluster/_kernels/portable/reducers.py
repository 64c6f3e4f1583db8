"""Reducers accumulate a search's result from tiles: the k nearest rows, a count, or a list."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device, get_device, get_namespace
from gpucluster._arrays.memory import map_ranges
from gpucluster._arrays.ops import (
    assign,
    compute_prefix_sum,
    count_labels,
    count_true,
    find_nonzero,
    scatter,
    take,
)
from gpucluster._arrays.sorting import argsort_lexically, find_kth_smallest
from gpucluster._arrays.threads import split_range
from gpucluster._kernels.interface import NO_KEY, Metadata, Queries, ScoreMode


class Tile(NamedTuple):
    """Bounds of shape (n_queries, n_targets) on the rdists between some queries and targets.

    `positions` and the arrays of `metadata` have one value per target, or one per entry.
    """

    lower: Array
    upper: Array
    # Maps query indices and column indices to exact rdists. None if `lower` is exact.
    refine: Callable[[Array, Array], Array] | None
    positions: Array
    metadata: Metadata


def map_fields[Record: (Metadata, Queries)](
    function: Callable[[Array], Array], record: Record
) -> Record:
    """Apply `function` to each field of `record` that is not None."""
    return type(record)(*(None if field is None else function(field) for field in record))


def take_metadata(metadata: Metadata, indices: Array) -> Metadata:
    return map_fields(lambda field: take(field, indices), metadata)


def _apply_penalties(
    rdists: Array, query_penalties: Array, target_penalties: Array, score_mode: ScoreMode
) -> Array:
    if score_mode == ScoreMode.MAXIMUM:
        xp = get_namespace(rdists)
        return xp.maximum(rdists, xp.maximum(query_penalties, target_penalties))
    penalty_sums = query_penalties + target_penalties
    return rdists + penalty_sums if score_mode == ScoreMode.SUM else rdists / -penalty_sums


def compute_scores(
    rdists: Array, queries: Queries, metadata: Metadata, score_mode: ScoreMode
) -> Array:
    """Convert an (n_queries, n_targets) matrix of rdists to scores."""
    if queries.penalties is None:
        return rdists
    return _apply_penalties(rdists, queries.penalties[:, None], metadata.penalties, score_mode)


class Reducer[Output](ABC):
    """Tracks, for each query of a tile, the (score, key) that a candidate must precede."""

    def __init__(self, queries: Queries) -> None:
        self.queries = queries
        self.device = get_device(queries.limits)
        self.n_queries = queries.limits.shape[0]
        self.limits = queries.limits
        self.key_limits = self.device.full(self.n_queries, NO_KEY, self.device.xp.int64)

    @classmethod
    def run_search(
        cls,
        queries: Queries,
        visit_targets: Callable[["Reducer[Output]"], None],
        *arguments: Any,
        tile_size: int = 128,
    ) -> Output:
        """Call `visit_targets(cls(query_tile, *arguments))` for each tile; return the output.

        A tile has `tile_size` queries, or 64 times as many on a GPU.
        """
        device = get_device(queries.limits)
        n_queries = queries.limits.shape[0]
        output = cls.allocate_output(device, n_queries, *arguments)

        def search_tile(start: int, stop: int) -> None:
            reducer = cls(map_fields(lambda field: field[start:stop, ...], queries), *arguments)
            visit_targets(reducer)
            reducer.write_output(output)

        map_ranges(
            search_tile, split_range(n_queries, tile_size * (64 if device.is_cuda else 1)), device
        )
        return output

    def mask_candidates(self, scores: Array, metadata: Metadata) -> Array:
        """Return True for each entry of `scores` that could be in its query's result."""
        limits = self.limits[:, None]
        has_lower_key = metadata.keys < self.key_limits[:, None]
        is_candidate = (scores < limits) | ((scores == limits) & has_lower_key)
        if self.queries.labels is not None:
            is_candidate &= self.queries.labels[:, None] != metadata.labels
        return is_candidate

    def push_candidates(self, tile: Tile, score_mode: ScoreMode) -> None:
        """Filter `tile` by its bounds, refine the remainder, and accumulate those within limits."""
        xp = self.device.xp
        queries = self.queries
        # Except for QUOTIENT, score >= rdist, and this one comparison often rejects most entries.
        is_quotient = score_mode == ScoreMode.QUOTIENT
        is_candidate = None if is_quotient else tile.lower <= self.limits[:, None]
        if is_candidate is None or 16 * count_true(is_candidate) > tile.lower.size:
            is_candidate = self._filter_tile(tile, score_mode)
        entries = find_nonzero(is_candidate)
        query_indices = entries // tile.lower.shape[1]
        columns = entries % tile.lower.shape[1]

        def take_entries(values: Array) -> Array:
            return take(xp.reshape(values, (-1,)), columns if values.ndim == 1 else entries)

        scores = tile.refine(query_indices, columns) if tile.refine else take_entries(tile.lower)
        if queries.penalties is not None:
            scores = _apply_penalties(
                scores,
                take(queries.penalties, query_indices),
                take_entries(tile.metadata.penalties),
                score_mode,
            )
        keys = take_entries(tile.metadata.keys)
        is_accepted = (scores <= take(self.limits, query_indices)) & (keys < NO_KEY)
        if queries.labels is not None:
            is_accepted &= take(queries.labels, query_indices) != take_entries(tile.metadata.labels)
        if (accepted := find_nonzero(is_accepted)).shape[0]:
            candidates = query_indices, scores, keys, take_entries(tile.positions)
            self.accumulate(*(take(values, accepted) for values in candidates))

    def _filter_tile(self, tile: Tile, score_mode: ScoreMode) -> Array:
        lower = compute_scores(tile.lower, self.queries, tile.metadata, score_mode)
        return self.mask_candidates(lower, tile.metadata)

    @staticmethod
    @abstractmethod
    def allocate_output(device: Device, n_queries: int, *arguments: Any) -> Output:
        """Return uninitialized arrays for the results of all tiles."""

    @abstractmethod
    def accumulate(
        self, query_indices: Array, scores: Array, keys: Array, positions: Array
    ) -> None:
        """Merge (query, target) pairs, with their exact `scores`, into the results."""

    @abstractmethod
    def write_output(self, output: Output) -> None:
        """Store this tile's results at `queries.output_indices`."""


class NearestReducer(Reducer[tuple[Array, Array]]):
    """Keeps each query's `k` lowest (score, key) pairs, sorted, in flat arrays."""

    def __init__(self, queries: Queries, k: int) -> None:
        super().__init__(queries)
        self.k = k
        self.query_indices = self.device.arange(self.n_queries * k) // k
        self.scores = take(self.limits, self.query_indices)
        self.keys = take(self.key_limits, self.query_indices)

    @staticmethod
    def allocate_output(device: Device, n_queries: int, *arguments: Any) -> tuple[Array, Array]:
        shape = (n_queries, *arguments)
        return device.empty(shape, device.xp.float64), device.empty(shape, device.xp.int64)

    def _filter_tile(self, tile: Tile, score_mode: ScoreMode) -> Array:
        """Also reject each entry whose lower bound exceeds its query's k-th upper bound."""
        xp = self.device.xp
        lower = upper = compute_scores(tile.lower, self.queries, tile.metadata, score_mode)
        is_candidate = self.mask_candidates(lower, tile.metadata)
        if lower.shape[1] <= self.k:
            return is_candidate
        if tile.refine is not None:
            upper = compute_scores(tile.upper, self.queries, tile.metadata, score_mode)
        kth_upper = find_kth_smallest(xp.where(is_candidate, upper, xp.inf), self.k)
        return is_candidate & (lower <= kth_upper[:, None])

    def accumulate(
        self, query_indices: Array, scores: Array, keys: Array, positions: Array
    ) -> None:
        xp = self.device.xp
        query_indices = xp.concat([self.query_indices, query_indices])
        scores = xp.concat([self.scores, scores])
        keys = xp.concat([self.keys, keys])
        if self.k == 1:  # needs no sort
            scatter("minimum", self.scores, query_indices, scores)
            self.keys = xp.full_like(self.keys, NO_KEY)
            tied_keys = xp.where(scores == take(self.scores, query_indices), keys, NO_KEY)
            scatter("minimum", self.keys, query_indices, tied_keys)
        else:
            starts = compute_prefix_sum(count_labels(query_indices, self.n_queries))[:-1]
            ranks = xp.reshape(starts[:, None] + self.device.arange(self.k), (-1,))
            best = take(argsort_lexically(query_indices, scores, keys), ranks)
            self.scores = take(scores, best)
            self.keys = take(keys, best)
        self.limits = self.scores[self.k - 1 :: self.k]
        self.key_limits = self.keys[self.k - 1 :: self.k]

    def write_output(self, output: tuple[Array, Array]) -> None:
        xp = self.device.xp
        is_valid = self.keys < NO_KEY
        padded = xp.where(is_valid, self.scores, xp.inf), xp.where(is_valid, self.keys, -1)
        for array, values in zip(output, padded, strict=True):
            assign(array, self.queries.output_indices, xp.reshape(values, (-1, self.k)))


class CountReducer(Reducer[Array]):
    """Counts each query's targets, or sums their weights, up to `max_count`."""

    def __init__(self, queries: Queries, cumulative_weights: Array | None, max_count: int) -> None:
        super().__init__(queries)
        self.cumulative_weights = cumulative_weights
        self.max_count = max_count
        self.counts = self.device.zeros(self.n_queries, self.device.xp.int64)

    @staticmethod
    def allocate_output(device: Device, n_queries: int, *arguments: Any) -> Array:
        return device.empty(n_queries, device.xp.int64)

    def accumulate(
        self, query_indices: Array, scores: Array, keys: Array, positions: Array
    ) -> None:
        if (cumulative := self.cumulative_weights) is None:
            self.counts += count_labels(query_indices, self.n_queries)
        else:
            weights = take(cumulative, positions + 1) - take(cumulative, positions)
            scatter("add", self.counts, query_indices, weights)
        self.limits = self.device.xp.where(self.counts < self.max_count, self.limits, -1.0)

    def write_output(self, output: Array) -> None:
        assign(
            output, self.queries.output_indices, self.device.xp.minimum(self.counts, self.max_count)
        )


class ListReducer(Reducer[tuple[Array, Array]]):
    """Lists each query's (score, key) pairs, sorted, from `offsets[output_index]` on."""

    def __init__(self, queries: Queries, offsets: Array, is_sorted: bool = True) -> None:
        super().__init__(queries)
        self.offsets = offsets
        self.chunks: list[tuple[Array, Array, Array]] = []

    @staticmethod
    def allocate_output(device: Device, n_queries: int, *arguments: Any) -> tuple[Array, Array]:
        n_pairs = int(arguments[0][-1])
        return device.empty(n_pairs, device.xp.float64), device.empty(n_pairs, device.xp.int64)

    def accumulate(
        self, query_indices: Array, scores: Array, keys: Array, positions: Array
    ) -> None:
        self.chunks.append((query_indices, scores, keys))

    def write_output(self, output: tuple[Array, Array]) -> None:
        if not self.chunks:
            return
        query_indices, scores, keys = map(self.device.xp.concat, zip(*self.chunks, strict=True))
        order = argsort_lexically(query_indices, scores, keys)
        starts = compute_prefix_sum(count_labels(query_indices, self.n_queries))[:-1]
        shifts = take(self.offsets, self.queries.output_indices) - starts
        entries = self.device.arange(order.shape[0]) + take(shifts, take(query_indices, order))
        assign(output[0], entries, take(scores, order))
        assign(output[1], entries, take(keys, order))
