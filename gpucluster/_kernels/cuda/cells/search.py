"""Search sums of squares by a filter on tensor cores, and refine only its candidates.

    for the k nearest, lower each query's limit to the k-th upper bound in a sample of the targets
    list the tiles of targets that the cells' balls do not prune
    list the targets whose lower bound is below the limit
    for the k nearest, lower the limit again, to the k-th upper bound among those candidates
    compute the exact scores of the remaining candidates

A query whose list of candidates overflows is searched again, with more memory. A search that can
end early, as DBSCAN's do, first visits only a few of the tiles, and repeats likewise.
"""

from typing import Any

import triton

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device, get_device, to_host
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import find_nonzero, take
from gpucluster._arrays.threads import split_range
from gpucluster._kernels.cuda.cells.filtering import (
    BUCKETS_PER_SPLIT,
    MAX_STRIDE,
    Entries,
    TileLists,
    bound_buckets,
    list_candidates,
    lower_limits,
)
from gpucluster._kernels.cuda.cells.half_cells import HalfCells, get_cell_ranges
from gpucluster._kernels.cuda.cells.pruning import Balls, Truncation, list_tiles
from gpucluster._kernels.cuda.cells.refinement import (
    GROUP_SIZE,
    Scratch,
    bound_entries,
    refine_candidates,
)
from gpucluster._kernels.cuda.cells.terms import WORD_SIZE, Terms, TileConfig, compute_terms
from gpucluster._kernels.cuda.half import convert_to_half
from gpucluster._kernels.cuda.launcher import launch, launch_together
from gpucluster._kernels.cuda.reducers import COUNT, NEAREST, WEIGHTED_COUNT, SearchTask
from gpucluster._kernels.cuda.tile_sizes import get_tile_size
from gpucluster._kernels.interface import Cells, Metadata, Queries, ScoreMode, Targets

# Splits aim at this many programs: enough for several waves, or for one wave in the sampling pass.
_FILTER_PROGRAMS = 2048
_SAMPLING_PROGRAMS = 256
_MIN_TILES_PER_SPLIT = 8
# With fewer, several of the k nearest would often share a bucket.
_BUCKETS_PER_NEIGHBOR = 3
_ENTRY_BYTES = 16
# The tiles that a search which can end early visits at first, and their growth in each repeat.
_FIRST_LIST_LENGTH = 64
_LIST_GROWTH = 16


def search_half_cells(
    queries: Queries, targets: Targets, half: HalfCells, mode: Any, task: SearchTask
) -> None:
    device = get_device(queries.rows)
    int32 = device.xp.int32
    search = _Search(targets, half, mode, task, has_labels=queries.labels is not None)
    n_words = triton.cdiv(targets.blocks.rows.shape[0], WORD_SIZE.value)
    capacity = _estimate_capacity(queries.rows.shape[0], search.k, device)
    while True:
        capacity = min(capacity, n_words)
        can_repeat = capacity < n_words or search.truncation is not None
        n_lost = device.empty(queries.rows.shape[0], int32)
        max_lost = device.zeros(1, int32) if can_repeat else device.empty(1, int32)
        for start, stop in split_range(queries.rows.shape[0], search.get_batch_size(capacity)):
            batch = Queries(*(None if field is None else field[start:stop] for field in queries))
            with launch_together():
                search.search_batch(batch, capacity, n_lost[start:stop], max_lost)
        if not can_repeat or (shortfall := int(to_host(max_lost)[0])) == 0:
            return
        pending = find_nonzero(n_lost)
        queries = Queries(*(None if field is None else take(field, pending) for field in queries))
        capacity = 2 * capacity + shortfall
        search.max_list_length *= _LIST_GROWTH


def _estimate_capacity(n_queries: int, k: int, device: Device) -> int:
    """Return entries per query: enough for nearly all searches of the k nearest, or more."""
    affordable = compute_block_size(4 * _ENTRY_BYTES * n_queries, device)
    return int(max(MAX_STRIDE.value * (2 * k + 16), affordable))


class _Search:
    """What the batches of queries share."""

    def __init__(
        self, targets: Targets, half: HalfCells, mode: Any, task: SearchTask, has_labels: bool
    ) -> None:
        assert isinstance(targets.blocks, Cells)
        self.cells = cells = targets.blocks
        self.device = get_device(cells.rows)
        self.targets = targets
        self.half = half
        self.mode = mode
        self.task = task
        self.k = task.max_count if mode == NEAREST else 0
        n_features = half.rows.rows.shape[1]
        self.tile = get_tile_size("search")
        is_wide = n_features > self.tile.block_k
        if is_wide:
            has_metadata = has_labels or targets.score_mode  # which takes more registers
            self.tile = get_tile_size("search, wide, labels" if has_metadata else "search, wide")
        self.config = TileConfig(
            BLOCK_M=self.tile.block_m,
            BLOCK_N=self.tile.block_n,
            BLOCK_K=min(n_features, 64, self.tile.block_k) if is_wide else n_features,
            IS_WIDE=is_wide,
            SCORE_MODE=int(targets.score_mode),
        )
        self.n_tiles = triton.cdiv(cells.rows.shape[0], self.tile.block_n)
        self.terms = self._compute_target_terms(half.rows, targets.row_metadata, has_labels)
        self.balls = None
        if half.centers is not None:
            centers = self._compute_target_terms(half.centers, targets.block_metadata, has_labels)
            cell_ranges = get_cell_ranges(cells, self.tile.block_n)
            self.balls = Balls(centers, cells.radii, half.transform, cell_ranges)
        self.max_list_length = _FIRST_LIST_LENGTH

    @property
    def truncation(self) -> Truncation | None:
        if self.balls is None or 2 * self.max_list_length >= self.n_tiles:
            return None
        if self.k and self.targets.score_mode == ScoreMode.MAXIMUM:
            return Truncation(self.max_list_length, self.terms.word_keys)
        is_capped = self.mode == COUNT and self.task.max_count < self.terms.n_rows
        if is_capped or self.mode == WEIGHTED_COUNT:
            return Truncation(self.max_list_length, None)
        return None

    def _compute_target_terms(self, half: Any, metadata: Metadata, has_labels: bool) -> Terms:
        metadata = metadata if has_labels else metadata._replace(labels=None)
        return compute_terms(half, self.half.transform, metadata, None, self.targets.score_mode)

    def get_batch_size(self, capacity: int) -> int:
        list_bytes = 0 if self.balls is None else 16 * self.n_tiles / self.tile.block_m
        row_bytes = 2 * self.terms.n_features + 256
        n_bytes = _ENTRY_BYTES * capacity + 56 * self.k + row_bytes + list_bytes
        size = compute_block_size(n_bytes, self.device)
        return size - size % self.tile.block_m or size

    def search_batch(self, batch: Queries, capacity: int, n_lost: Array, max_lost: Array) -> None:
        device = self.device
        xp = device.xp
        n_queries = batch.rows.shape[0]
        queries = compute_terms(
            convert_to_half(batch.rows, self.half.transform, self.half.use_float64),
            self.half.transform,
            Metadata(None, batch.labels, batch.penalties),
            batch.limits,
            self.targets.score_mode,
        )
        lists = self._select_tiles(queries, batch.assigned_cells)
        entries = Entries(device.empty((n_queries, capacity), xp.int64), capacity)
        max_splits = self.n_tiles // _MIN_TILES_PER_SPLIT
        n_splits = self._count_splits(queries, _FILTER_PROGRAMS, max_splits)
        launch(
            list_candidates, entries=entries, **self._get_tile_arguments(queries, lists, n_splits)
        )
        scratch = None
        if self.k:
            best_shape = n_queries, 2 * self.k + GROUP_SIZE.value
            scratch = Scratch(
                lower=device.empty((n_queries, capacity), xp.float32),
                upper=device.empty((n_queries, capacity), xp.float32),
                scores=device.empty(best_shape, xp.float64),
                keys=device.empty(best_shape, xp.int64),
            )
            block_k = min(queries.n_features, 32)
            launch(
                bound_entries,
                n_queries,
                num_warps=1,
                queries=queries,
                targets=self.terms,
                entries=entries,
                scratch=scratch,
                SCORE_MODE=self.config.SCORE_MODE,
                BLOCK_N=16,
                BLOCK_K=block_k,
            )
            self._lower_limits(queries, scratch.upper, queries.n_entries)
        launch(
            refine_candidates,
            n_queries,
            num_warps=1,
            query_ptrs=batch,
            rows_ptr=self.cells.rows,
            metadata_ptrs=self.targets.row_metadata,
            queries=queries,
            targets=self.terms,
            entries=entries,
            scratch=scratch,
            task=self.task,
            skipped_keys_ptr=lists.skipped_keys,
            n_lost_ptr=n_lost,
            max_lost_ptr=max_lost,
            N_FEATURES=batch.rows.shape[1],
            MODE=self.mode.value,
            BLOCK_M=self.tile.block_m,
            BLOCK_N=128 if self.k > 2 else 32,
            SCORE_MODE=self.config.SCORE_MODE,
        )

    def _select_tiles(self, queries: Terms, assigned_cells: Array) -> TileLists:
        """Return the tiles to visit, after lowering the limits of a search for the k nearest."""
        lists = TileLists(None, None, self.n_tiles)
        if self.k:
            self._sample_targets(queries, lists, assigned_cells)
        if self.balls is None:
            return lists
        arguments = self.balls, self.config, self.tile.num_warps, self.truncation
        lists = list_tiles(queries, *arguments)
        if self.k:
            self._sample_targets(queries, lists, assigned_cells)
            # A query whose assigned cell has only its own label had no limit to prune with.
            if queries.labels is not None:
                lists = list_tiles(queries, *arguments)
        return lists

    def _sample_targets(self, queries: Terms, lists: TileLists, assigned_cells: Array) -> None:
        n_splits = max(
            self._count_splits(queries, _SAMPLING_PROGRAMS, self.n_tiles // (4 * MAX_STRIDE.value)),
            triton.cdiv(_BUCKETS_PER_NEIGHBOR * self.k, BUCKETS_PER_SPLIT.value),
        )
        shape = queries.n_rows, n_splits * BUCKETS_PER_SPLIT.value
        buckets = self.device.empty(shape, self.device.xp.float32)
        launch(
            bound_buckets,
            **self._get_tile_arguments(queries, lists, n_splits),
            assigned_cells_ptr=assigned_cells,
            starts_ptr=self.cells.starts,
            k=self.k,
            buckets_ptr=buckets,
        )
        self._lower_limits(queries, buckets, None)

    def _count_splits(self, queries: Terms, n_programs: int, max_splits: int) -> int:
        n_query_tiles = triton.cdiv(queries.n_rows, self.tile.block_m)
        return int(max(min(triton.cdiv(n_programs, n_query_tiles), max_splits), 1))

    def _get_tile_arguments(
        self, queries: Terms, lists: TileLists, n_splits: int
    ) -> dict[str, Any]:
        # Triton divides the stages between the load of a tile's index and the load of its rows.
        is_indirect = lists.tiles is not None and not self.config.IS_WIDE
        return {
            "n_programs": triton.cdiv(queries.n_rows, self.tile.block_m) * n_splits,
            "num_warps": self.tile.num_warps,
            "num_stages": 2 * self.tile.num_stages - 1 if is_indirect else self.tile.num_stages,
            "queries": queries,
            "targets": self.terms,
            "lists": lists,
            "n_splits": n_splits,
            "TILE": self.config,
        }

    def _lower_limits(self, queries: Terms, bounds: Array, lengths: Array | None) -> None:
        block_m, block_n = (32, 16) if self.k == 1 else (4, 128)
        launch(
            lower_limits,
            triton.cdiv(queries.n_rows, block_m),
            queries=queries,
            bounds_ptr=bounds,
            n_columns=bounds.shape[1],
            lengths_ptr=lengths,
            k=self.k,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )
