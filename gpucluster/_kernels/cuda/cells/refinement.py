"""Turn a query's candidates into its result. Each program has one query and one warp."""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels import interface
from gpucluster._kernels.cuda.cells.filtering import Entries
from gpucluster._kernels.cuda.cells.terms import WORD_SIZE, Terms, are_results_tied, load_optional
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.lists import find_lowest_bit
from gpucluster._kernels.cuda.reducers import (
    LIST,
    MAXIMUM,
    NEAREST,
    NO_KEY,
    WEIGHTED_COUNT,
    SearchTask,
    compute_scores,
    precedes,
)
from gpucluster._kernels.cuda.reductions import INF, compute_rdist_coalesced, reduce_any
from gpucluster._kernels.interface import Metadata, Queries

# The number of exact rdists that a warp computes at a time.
GROUP_SIZE = tl.constexpr(32 // interface.EXACT_LANES)
_RANK_BLOCK_SIZE = tl.constexpr(8)
_NO_POSITION = tl.constexpr(2**31 - 1)


class Scratch(NamedTuple):
    """Memory that only the search for the k nearest needs."""

    # (n_queries, capacity) float32: bounds on the minimum score of each entry's candidates.
    lower: Array
    upper: Array
    # (n_queries, 2 * k + GROUP_SIZE): the best candidates so far, unsorted.
    scores: Array
    keys: Array


@jit
def _load_entries(
    entries: Entries, query: tl.tensor, slots: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return the index of each entry's word, and its bit mask."""
    values = tl.load(entries.words + query * entries.capacity + slots, mask, 0)
    return (values >> 32).to(tl.int32), values.to(tl.int32)


@jit
def _get_first_positions(words: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """Return the position of each entry's first candidate."""
    return tl.where(masks != 0, words * WORD_SIZE + find_lowest_bit(masks), _NO_POSITION)


@jit
def bound_entries(
    queries: Terms,
    targets: Terms,
    entries: Entries,
    scratch: Scratch,
    SCORE_MODE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Recompute the candidates' products, to fill `scratch.lower` and `scratch.upper`."""
    query = tl.program_id(0)
    n_entries = tl.minimum(tl.load(queries.n_entries + query), entries.capacity.to(tl.int32))
    n_features = queries.n_features.to(tl.int32) // BLOCK_K * BLOCK_K  # for alignment
    # The query is loaded in the shape of the targets, so that both have the same layout.
    features = tl.broadcast_to(tl.arange(0, BLOCK_K)[None, :], (BLOCK_N, BLOCK_K))
    query_ptrs = queries.rows + query.to(tl.int64) * n_features + features
    query_penalty = load_optional(queries.penalties, query)
    for first_slot in range(0, n_entries, BLOCK_N):
        slots = first_slot + tl.arange(0, BLOCK_N)
        words, masks = _load_entries(entries, query, slots, slots < n_entries)
        lower = tl.full((BLOCK_N,), INF, tl.float32)
        upper = lower
        if SCORE_MODE == MAXIMUM:
            is_tied = are_results_tied(queries, query)  # then only keys rank them
            lower = tl.where(is_tied, -INF, lower)
            masks = tl.where(is_tied, 0, masks)
        while reduce_any(masks != 0):
            mask = masks != 0
            positions = tl.where(mask, _get_first_positions(words, masks), 0)
            target_ptrs = targets.rows + positions.to(tl.int64)[:, None] * n_features + features
            sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
            for start in tl.range(0, n_features, BLOCK_K, loop_unroll_factor=2):
                values = tl.load(target_ptrs + start, mask[:, None], 0).to(tl.float32)
                sums = tl.fma(tl.load(query_ptrs + start).to(tl.float32), values, sums)
            products = tl.sum(sums, 1)
            penalties = load_optional(targets.penalties, positions)
            rdists = tl.load(queries.lower + query) + tl.load(targets.lower + positions) - products
            scores = compute_scores(rdists, query_penalty, penalties, SCORE_MODE)
            lower = tl.where(mask, tl.minimum(lower, scores), lower)
            rdists = tl.load(queries.upper + query) + tl.load(targets.upper + positions) - products
            scores = compute_scores(rdists, query_penalty, penalties, SCORE_MODE)
            upper = tl.where(mask, tl.minimum(upper, scores), upper)
            masks &= masks - 1
        tl.store(scratch.lower + query * entries.capacity + slots, lower, slots < n_entries)
        tl.store(scratch.upper + query * entries.capacity + slots, upper, slots < n_entries)


@jit
def _pop_group(words: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """Return the GROUP_SIZE lowest positions, or _NO_POSITION, and `masks` without them."""
    group = tl.zeros((GROUP_SIZE,), tl.int32)
    for i in tl.static_range(GROUP_SIZE):
        positions = _get_first_positions(words, masks)
        position = tl.min(positions)
        group = tl.where(tl.arange(0, GROUP_SIZE) == i, position, group)
        masks = tl.where(positions == position, masks & (masks - 1), masks)
    return group, masks


@jit
def _drop_later_ties(
    masks: tl.tensor, word_keys: tl.tensor, can_improve: tl.tensor, worst_key: tl.tensor
) -> tl.tensor:
    """Once the k-th score is the query's penalty, only a lower key can displace its target."""
    return tl.where(word_keys < tl.where(can_improve, NO_KEY, worst_key), masks, 0)


@jit
def _as_bits(scores: tl.tensor) -> tl.tensor:
    """Scores are not negative, so they order as their bits, which consumer GPUs compare faster."""
    return scores.to(tl.int64, bitcast=True)


@jit
def _store_nearest(
    scores_ptr: tl.tensor, keys_ptr: tl.tensor, size: tl.tensor, task: SearchTask, output: tl.tensor
) -> None:
    """Write the first k of `size` candidates in order, from the flat index `output` on."""
    tl.debug_barrier()
    offsets = tl.arange(0, _RANK_BLOCK_SIZE)
    for start in range(0, tl.maximum(size, task.max_count.to(tl.int32)), _RANK_BLOCK_SIZE):
        mask = start + offsets < size
        scores = tl.load(scores_ptr + start + offsets, mask, INF)
        keys = tl.load(keys_ptr + start + offsets, mask, -1)
        counts = tl.zeros((_RANK_BLOCK_SIZE, _RANK_BLOCK_SIZE), tl.int32)
        for other_start in range(0, size, _RANK_BLOCK_SIZE):
            others = other_start + offsets[None, :]
            counts += precedes(
                _as_bits(tl.load(scores_ptr + others, others < size, INF)),
                tl.load(keys_ptr + others, others < size, NO_KEY),
                _as_bits(scores)[:, None],
                keys[:, None],
            ).to(tl.int32)
        ranks = tl.where(mask, tl.sum(counts, 1), start + offsets)
        tl.store(task.scores_ptr + output + ranks, scores, ranks < task.max_count)
        tl.store(task.keys_ptr + output + ranks, keys, ranks < task.max_count)
    tl.debug_barrier()


@jit
def _keep_nearest(
    scores_ptr: tl.tensor, keys_ptr: tl.tensor, size: tl.tensor, task: SearchTask, output: tl.tensor
) -> tl.tensor:
    """Move the first k of `size` candidates to the front. Return the k-th score and key."""
    _store_nearest(scores_ptr, keys_ptr, size, task, output)
    for start in range(0, task.max_count, 32):
        ranks = start + tl.arange(0, 32)
        mask = ranks < task.max_count
        tl.store(scores_ptr + ranks, tl.load(task.scores_ptr + output + ranks, mask), mask)
        tl.store(keys_ptr + ranks, tl.load(task.keys_ptr + output + ranks, mask), mask)
    last = output + task.max_count - 1
    return tl.load(task.scores_ptr + last), tl.load(task.keys_ptr + last)


@jit
def refine_candidates(
    query_ptrs: Queries,
    rows_ptr: tl.tensor,
    metadata_ptrs: Metadata,
    queries: Terms,
    targets: Terms,
    entries: Entries,
    scratch: Scratch,  # None unless MODE is NEAREST
    task: SearchTask,
    skipped_keys_ptr: tl.tensor,  # see `TileLists`
    n_lost_ptr: tl.tensor,  # (n_queries,): 0 if the result is complete, else at least the overflow
    max_lost_ptr: tl.tensor,
    N_FEATURES: tl.constexpr,
    MODE: tl.constexpr,
    SCORE_MODE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries that share a list of tiles
    BLOCK_N: tl.constexpr,  # entries
) -> None:
    query = tl.program_id(0).to(tl.int64)
    n_found = tl.load(queries.n_entries + query)
    n_entries = tl.minimum(n_found, entries.capacity.to(tl.int32))
    output = tl.load(query_ptrs.output_indices + query)
    query_penalty = load_optional(query_ptrs.penalties, query)
    # A result must precede (limit, worst_key).
    limit = tl.load(query_ptrs.limits + query)
    worst_key = tl.full((), NO_KEY, tl.int64)
    total = tl.zeros((), tl.int64)
    if MODE == NEAREST:
        output *= task.max_count
        scores_ptr = scratch.scores + query * (2 * task.max_count + GROUP_SIZE)
        keys_ptr = scratch.keys + query * (2 * task.max_count + GROUP_SIZE)
    elif MODE == LIST:
        scores_ptr = task.scores_ptr + tl.load(task.prefix_sums_ptr + output)
        keys_ptr = task.keys_ptr + tl.load(task.prefix_sums_ptr + output)
    IS_COUNT: tl.constexpr = MODE != NEAREST and MODE != LIST

    for first_slot in range(0, n_entries, BLOCK_N):
        slots = first_slot + tl.arange(0, BLOCK_N)
        mask = slots < n_entries
        if MODE == NEAREST:
            lower = tl.load(scratch.lower + query * entries.capacity + slots, mask, 0)
            mask &= lower < tl.load(queries.limits + query)
        elif IS_COUNT:
            mask = slots < tl.where(total < task.max_count, n_entries, 0)
        words, masks = _load_entries(entries, query, slots, mask)
        if SCORE_MODE == MAXIMUM:
            word_keys = tl.load(targets.word_keys + words)
            masks = _drop_later_ties(masks, word_keys, limit > query_penalty, worst_key)
        while reduce_any(masks != 0):
            positions, masks = _pop_group(words, masks)
            is_result = positions != _NO_POSITION
            positions = tl.where(is_result, positions, 0).to(tl.int64)
            x_ptrs = query_ptrs.rows + tl.full((GROUP_SIZE,), query * N_FEATURES, tl.int64)
            y_ptrs = rows_ptr + positions * N_FEATURES
            rdists = compute_rdist_coalesced(x_ptrs, y_ptrs, N_FEATURES, 2)
            penalties = load_optional(metadata_ptrs.penalties, positions)
            scores = compute_scores(rdists, query_penalty, penalties, SCORE_MODE)
            keys = tl.load(metadata_ptrs.keys + positions)
            is_result &= precedes(scores, keys, limit, worst_key)
            weights = is_result.to(tl.int32)
            if MODE == WEIGHTED_COUNT:
                sum_ptrs = task.prefix_sums_ptr + positions
                weights *= tl.load(sum_ptrs + 1) - tl.load(sum_ptrs)
            if not IS_COUNT:
                result_slots = total + tl.cumsum(weights, 0) - 1
                tl.store(scores_ptr + result_slots, scores, is_result)
                tl.store(keys_ptr + result_slots, keys, is_result)
            total += tl.sum(weights)
            if IS_COUNT:
                masks = tl.where(total < task.max_count, masks, 0)
            elif MODE == NEAREST:  # noqa: SIM102 (only the outer condition is a constant)
                if total >= 2 * task.max_count:
                    size = total.to(tl.int32)
                    limit, worst_key = _keep_nearest(scores_ptr, keys_ptr, size, task, output)
                    total = task.max_count
                    if SCORE_MODE == MAXIMUM:
                        masks = _drop_later_ties(masks, word_keys, limit > query_penalty, worst_key)

    n_lost = n_found - n_entries
    if MODE == NEAREST:
        _store_nearest(scores_ptr, keys_ptr, total.to(tl.int32), task, output)
    if skipped_keys_ptr is not None:
        skipped_key = tl.load(skipped_keys_ptr + query // BLOCK_M)
        is_complete = skipped_key == NO_KEY
        if MODE == NEAREST:
            last = output + task.max_count - 1
            is_complete |= (total >= task.max_count) & precedes(
                tl.load(task.scores_ptr + last),
                tl.load(task.keys_ptr + last),
                query_penalty,
                skipped_key,
            )
        n_lost = tl.maximum(n_lost, 1 - is_complete.to(tl.int32))
    if IS_COUNT:
        tl.store(task.keys_ptr + output, tl.minimum(total, task.max_count))
        n_lost = tl.where(total < task.max_count, n_lost, 0)
    tl.store(n_lost_ptr + query, n_lost)
    tl.atomic_max(max_lost_ptr, n_lost, n_lost > 0, sem="relaxed")
