"""The passes on tensor cores: one bounds the k-th score, and one lists the candidates.

A program has a tile of queries, and one of `n_splits` parts of the tiles of targets that they
visit. Consecutive programs have the same part, so that they share it in the cache.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.cells.terms import (
    WORD_SIZE,
    Terms,
    TileConfig,
    load_optional,
    load_tile,
    multiply_tiles,
    round_up_limit,
)
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reducers import MAXIMUM, NO_PENALTY, QUOTIENT, SUM, compute_scores
from gpucluster._kernels.cuda.reductions import INF

BUCKETS_PER_SPLIT = tl.constexpr(16)
# Sampling one tile in `stride` leaves about `stride * k` candidates.
MAX_STRIDE = tl.constexpr(16)
# A candidate costs about as much as this many pairs on tensor cores.
_CANDIDATE_COST = tl.constexpr(64)
# The search for a k-th smallest value rounds it up to a multiple of 2**_DROPPED_BITS ulps.
_DROPPED_BITS = tl.constexpr(12)
_INFINITY_BITS = tl.constexpr(0x7F800000)


class TileLists(NamedTuple):
    """The tiles of targets that each tile of queries visits. Without arrays, it visits all."""

    tiles: Array | None  # (n_query_tiles, n_tiles) int32
    lengths: Array | None  # (n_query_tiles,) int32
    n_tiles: int
    # (n_query_tiles,) int64, if lists may be truncated: a lower bound on the keys of the targets
    # that were cut off, or NO_KEY if there are none.
    skipped_keys: Array | None = None


class Entries(NamedTuple):
    """Each query's words that have a candidate, in any order. Those past `capacity` are lost."""

    words: Array  # (n_queries, capacity) int64: index << 32 | the bit mask of the candidates
    capacity: tl.tensor


@jit
def _locate_program(queries: Terms, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return the program's tile of queries, their indices, and the index of its split."""
    n_query_tiles = tl.cdiv(queries.n_rows.to(tl.int32), BLOCK_M)
    query_tile = tl.program_id(0) % n_query_tiles
    indices = query_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    return query_tile, indices, tl.program_id(0) // n_query_tiles


@jit
def _split_range(length: tl.tensor, split: tl.tensor, n_splits: tl.tensor) -> tl.tensor:
    length = length.to(tl.int64)
    return (length * split // n_splits).to(tl.int32), (length * (split + 1) // n_splits).to(
        tl.int32
    )


@jit
def _get_tile(lists: TileLists, query_tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    if lists.tiles is not None:
        index = tl.load(lists.tiles + query_tile * lists.n_tiles + index)
    return index


@jit
def bound_buckets(
    queries: Terms,
    targets: Terms,
    lists: TileLists,
    assigned_cells_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    k: tl.tensor,
    n_splits: tl.tensor,
    buckets_ptr: tl.tensor,  # (n_queries, n_splits * BUCKETS_PER_SPLIT)
    TILE: TileConfig,
) -> None:
    """Store upper bounds on the minimum score in disjoint buckets of a sample of the targets.

    The sample is from `lists` or, without them, from around the queries' assigned cells.
    """
    query_tile, indices, split = _locate_program(queries, TILE.BLOCK_M)
    mask = indices < queries.n_rows
    if lists.tiles is None:
        cells = tl.load(assigned_cells_ptr + tl.minimum(indices, queries.n_rows - 1))
        first = tl.maximum(tl.load(starts_ptr + tl.min(cells)) // TILE.BLOCK_N - n_splits // 2, 0)
        last = tl.cdiv(tl.load(starts_ptr + tl.max(cells) + 1), TILE.BLOCK_N) + n_splits // 2
        length = (tl.minimum(last, lists.n_tiles) - first).to(tl.int32)
        first = first.to(tl.int32)
    else:
        first = 0
        length = tl.load(lists.lengths + query_tile)
    # This stride minimizes the cost of the sample plus that of the candidates.
    stride = tl.sqrt(length.to(tl.float32) * TILE.BLOCK_N / (k.to(tl.float32) * _CANDIDATE_COST))
    stride = tl.minimum(
        tl.minimum(stride.to(tl.int32), MAX_STRIDE), length // n_splits.to(tl.int32)
    )
    stride = tl.maximum(stride, 1)
    start, stop = _split_range(tl.cdiv(length, stride), split, n_splits)

    first_query = query_tile * TILE.BLOCK_M
    query_values = load_tile(queries, first_query, 0, TILE.BLOCK_M, TILE)
    query_terms = tl.load(queries.upper + indices)[:, None]
    query_penalties = load_optional(queries.penalties, indices)[:, None]
    query_labels = load_optional(queries.labels, indices)[:, None]
    DEPTH: tl.constexpr = TILE.BLOCK_N // BUCKETS_PER_SPLIT
    bounds = tl.full((TILE.BLOCK_M, BUCKETS_PER_SPLIT), INF, tl.float32)
    for step in range(start, stop):
        first_target = _get_tile(lists, query_tile, first + step * stride) * TILE.BLOCK_N
        columns = first_target + tl.arange(0, TILE.BLOCK_N)
        scores = tl.load(targets.upper + columns)[None, :]
        scores -= multiply_tiles(queries, first_query, query_values, targets, first_target, TILE)
        if TILE.SCORE_MODE != NO_PENALTY:
            penalties = tl.load(targets.penalties + columns)[None, :]
            scores = compute_scores(
                scores + query_terms, query_penalties, penalties, TILE.SCORE_MODE
            )
        if queries.labels is not None:
            is_allowed = query_labels != tl.load(targets.labels + columns)[None, :]
            scores = tl.where(is_allowed, scores, INF)
        minima = tl.min(tl.reshape(scores, (TILE.BLOCK_M, DEPTH, BUCKETS_PER_SPLIT)), 1)
        bounds = tl.minimum(bounds, minima)
    if TILE.SCORE_MODE == NO_PENALTY:
        bounds += query_terms
    bucket_ptrs = buckets_ptr + (indices * n_splits + split) * BUCKETS_PER_SPLIT
    tl.store(bucket_ptrs[:, None] + tl.arange(0, BUCKETS_PER_SPLIT)[None, :], bounds, mask[:, None])


@jit
def lower_limits(
    queries: Terms,
    bounds_ptr: tl.tensor,  # (n_queries, n_columns): upper bounds on the scores of distinct targets
    n_columns: tl.tensor,
    lengths_ptr: tl.tensor,  # the number of valid columns in each row, or None if all are
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Lower each query's limit to its k-th smallest bound, found by bisection on the bits."""
    indices = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    lengths = tl.where(indices < queries.n_rows, n_columns.to(tl.int32), 0)
    if lengths_ptr is not None:
        lengths = tl.minimum(lengths, tl.load(lengths_ptr + indices))
    max_length = tl.max(lengths)
    row_ptrs = bounds_ptr + indices[:, None] * n_columns
    columns = tl.arange(0, BLOCK_N)[None, :]
    first_bounds = tl.load(row_ptrs + columns, columns < lengths[:, None], INF)
    if k == 1:
        for start in range(BLOCK_N, max_length, BLOCK_N):
            bounds = tl.load(row_ptrs + start + columns, start + columns < lengths[:, None], INF)
            first_bounds = tl.minimum(first_bounds, bounds)
        limits = tl.min(first_bounds, 1)
    else:
        # The largest value with fewer than k bounds below it. Positive floats order as their bits.
        low = tl.zeros((BLOCK_M,), tl.int32)
        for bit in range(30, _DROPPED_BITS - 1, -1):
            middle = (low + (1 << bit))[:, None]
            counts = (first_bounds.to(tl.int32, bitcast=True) < middle).to(tl.int32)
            for start in range(BLOCK_N, max_length, BLOCK_N):
                mask = start + columns < lengths[:, None]
                bounds = tl.load(row_ptrs + start + columns, mask, INF)
                counts += (bounds.to(tl.int32, bitcast=True) < middle).to(tl.int32)
            low = tl.where(tl.sum(counts, 1) < k.to(tl.int32), low + (1 << bit), low)
        high = tl.minimum(low, _INFINITY_BITS - 2**_DROPPED_BITS) + 2**_DROPPED_BITS
        limits = high.to(tl.float32, bitcast=True)
    limits = round_up_limit(limits)
    tl.store(queries.limits + indices, tl.minimum(tl.load(queries.limits + indices), limits))


@jit
def list_candidates(
    queries: Terms,
    targets: Terms,
    lists: TileLists,
    n_splits: tl.tensor,
    entries: Entries,
    TILE: TileConfig,
) -> None:
    """Append an entry for each word with a target whose lower bound is below the query's limit."""
    query_tile, indices, split = _locate_program(queries, TILE.BLOCK_M)
    length = lists.n_tiles if lists.tiles is None else tl.load(lists.lengths + query_tile)
    start, stop = _split_range(length, split, n_splits)

    first_query = query_tile * TILE.BLOCK_M
    query_values = load_tile(queries, first_query, 0, TILE.BLOCK_M, TILE)
    limits = tl.load(queries.limits + indices)[:, None]
    query_penalties = load_optional(queries.penalties, indices)[:, None]
    query_labels = load_optional(queries.labels, indices)[:, None]
    # The test is `score < limit`, with what depends only on the query moved to the right.
    thresholds = limits * -query_penalties if TILE.SCORE_MODE == QUOTIENT else limits
    if TILE.SCORE_MODE == SUM:
        thresholds -= query_penalties
    query_terms = tl.load(queries.lower + indices)[:, None]
    if TILE.SCORE_MODE == MAXIMUM:
        thresholds = tl.where(query_penalties < limits, thresholds, -INF)
    else:
        thresholds -= query_terms

    N_WORDS: tl.constexpr = TILE.BLOCK_N // WORD_SIZE
    bits = (1 << (tl.arange(0, TILE.BLOCK_N) % WORD_SIZE))[None, :]
    words = tl.arange(0, TILE.BLOCK_M * N_WORDS) % N_WORDS
    word_queries = first_query + tl.arange(0, TILE.BLOCK_M * N_WORDS) // N_WORDS
    entry_ptrs = entries.words + word_queries * entries.capacity
    capacity = entries.capacity.to(tl.int32)
    # An entry is stored one iteration late, so that nothing waits for the atomic's result.
    slots = tl.zeros_like(words)
    masks = tl.zeros_like(words)
    first_word = 0
    for step in range(start, stop):
        tile = _get_tile(lists, query_tile, step)
        first_target = tile * TILE.BLOCK_N
        columns = first_target + tl.arange(0, TILE.BLOCK_N)
        terms = tl.load(targets.lower + columns)[None, :]
        penalties = load_optional(targets.penalties, columns)[None, :]
        labels = load_optional(targets.labels, columns)[None, :]
        products = multiply_tiles(queries, first_query, query_values, targets, first_target, TILE)
        _store_entries(entry_ptrs, capacity, slots, first_word + words, masks)
        if TILE.SCORE_MODE == SUM:
            terms += penalties
        elif TILE.SCORE_MODE == QUOTIENT:
            terms = tl.fma(limits, penalties, terms)
        values = terms - products
        if TILE.SCORE_MODE == MAXIMUM:
            values = tl.maximum(values + query_terms, penalties)
        if queries.labels is not None:
            values = tl.where(query_labels != labels, values, INF)
        is_candidate = values < thresholds
        word_bits = tl.reshape(tl.where(is_candidate, bits, 0), (TILE.BLOCK_M, N_WORDS, WORD_SIZE))
        masks = tl.reshape(tl.sum(word_bits, 2), words.shape)
        slots = tl.atomic_add(queries.n_entries + word_queries, 1, masks != 0, sem="relaxed")
        first_word = tile * N_WORDS
    _store_entries(entry_ptrs, capacity, slots, first_word + words, masks)


@jit
def _store_entries(
    entry_ptrs: tl.tensor, capacity: tl.tensor, slots: tl.tensor, words: tl.tensor, masks: tl.tensor
) -> None:
    values = (words.to(tl.int64) << 32) | masks.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(entry_ptrs + slots, values, (masks != 0) & (slots < capacity))
