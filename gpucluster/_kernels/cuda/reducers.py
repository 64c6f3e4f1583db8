"""Reduce the targets that a search visits to the k nearest, a count, or a list.

Tiles have shape (targets, queries).
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._kernels import interface
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reductions import INF, compute_rdist_coalesced, reduce_any
from gpucluster._kernels.interface import Metadata, Queries, ScoreMode

COUNT, WEIGHTED_COUNT, NEAREST, LIST = (tl.constexpr(mode) for mode in range(4))
NO_KEY = tl.constexpr(interface.NO_KEY)
NO_PENALTY, MAXIMUM, SUM, QUOTIENT = (tl.constexpr(mode.value) for mode in ScoreMode)


class SearchConfig(NamedTuple):
    """The compile-time constants of a search."""

    N_FEATURES: int
    P: float
    MODE: int  # COUNT, WEIGHTED_COUNT, NEAREST or LIST
    K: int  # neighbors per query that are held in registers
    SCORE_MODE: int
    HAS_LABELS: bool


class SearchTask(NamedTuple):
    """The runtime arguments that define a search's output."""

    prefix_sums_ptr: tl.tensor  # the targets' cumulative weights; for LIST, the output offsets
    scores_ptr: tl.tensor
    keys_ptr: tl.tensor  # receives the counts, for COUNT and WEIGHTED_COUNT
    max_count: tl.tensor  # k, for NEAREST
    first_rank: tl.tensor  # the number of neighbors that earlier launches wrote


class QueryTile(NamedTuple):
    """A program's queries. Each field has shape (BLOCK_M,)."""

    indices: tl.tensor  # clamped to the last query where `mask` is false
    mask: tl.tensor
    row_ptrs: tl.tensor
    labels: tl.tensor
    penalties: tl.tensor
    # The neighbor of rank `first_rank - 1`, which every new neighbor must follow.
    previous_score: tl.tensor
    previous_key: tl.tensor


class SearchState(NamedTuple):
    """The partial results for a `QueryTile`."""

    limit: tl.tensor  # (BLOCK_M,): a target must precede (limit, worst_key); -1 when finished
    worst_key: tl.tensor  # (BLOCK_M,)
    total: tl.tensor  # (BLOCK_M,): the count; for LIST, the next output index
    best_scores: tl.tensor  # (K, BLOCK_M), unsorted
    best_keys: tl.tensor  # (K, BLOCK_M)


@jit
def load_queries(
    query_ptrs: Queries,
    n_queries: tl.tensor,
    task: SearchTask,
    SEARCH: SearchConfig,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Return this program's `QueryTile`, and each query's initial limit and total."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = indices < n_queries
    indices = tl.minimum(indices, n_queries - 1)
    output_indices = tl.load(query_ptrs.output_indices + indices)
    limit = tl.where(mask, tl.load(query_ptrs.limits + indices), -1)
    previous_score = tl.full((BLOCK_M,), -1, tl.float64)
    previous_key = tl.zeros((BLOCK_M,), tl.int64)
    total = tl.zeros((BLOCK_M,), tl.int64)
    if SEARCH.MODE == NEAREST:
        previous = output_indices * task.max_count + task.first_rank - 1
        has_previous = mask & (previous >= output_indices * task.max_count)
        previous_score = tl.load(task.scores_ptr + previous, has_previous, -1)
        previous_key = tl.load(task.keys_ptr + previous, has_previous, 0)
        limit = tl.where(previous_key < 0, -1, limit)
    if SEARCH.MODE == LIST:
        total = tl.load(task.prefix_sums_ptr + output_indices)
    queries = QueryTile(
        indices=indices,
        mask=mask,
        row_ptrs=query_ptrs.rows + indices * SEARCH.N_FEATURES,
        labels=tl.load(query_ptrs.labels + indices),
        penalties=tl.load(query_ptrs.penalties + indices),
        previous_score=previous_score,
        previous_key=previous_key,
    )
    return queries, limit, total


@jit
def make_state(limit: tl.tensor, total: tl.tensor, task: SearchTask, K: tl.constexpr) -> tl.tuple:
    ranks = tl.arange(0, K)[:, None]
    # Entries past rank k hold -2, which is never the worst score. Empty entries have distinct keys.
    best_scores = tl.where(task.first_rank + ranks < task.max_count, limit[None, :], -2)
    best_keys = tl.zeros(best_scores.shape, tl.int64) + ranks + NO_KEY
    return _complete_state(limit, total, best_scores, best_keys)


@jit
def _complete_state(
    limit: tl.tensor, total: tl.tensor, best_scores: tl.tensor, best_keys: tl.tensor
) -> SearchState:
    """Return the state whose `worst_key` is the maximum key with a score of `limit`."""
    worst_key = tl.max(tl.where(best_scores == limit[None, :], best_keys, -1), 0)
    return SearchState(limit, worst_key, total, best_scores, best_keys)


@jit
def precedes(
    score: tl.tensor, key: tl.tensor, other_score: tl.tensor, other_key: tl.tensor
) -> tl.tensor:
    """Return whether (score, key) is lexicographically less than (other_score, other_key)."""
    return (score < other_score) | ((score <= other_score) & (key < other_key))


@jit
def compute_scores(
    rdists: tl.tensor,
    query_penalties: tl.tensor,
    target_penalties: tl.tensor,
    SCORE_MODE: tl.constexpr,
) -> tl.tensor:
    """Combine rdists with penalties."""
    if SCORE_MODE == MAXIMUM:
        rdists = tl.maximum(rdists, tl.maximum(query_penalties, target_penalties))
    elif SCORE_MODE == SUM:
        rdists += query_penalties + target_penalties
    elif SCORE_MODE == QUOTIENT:
        rdists /= -(query_penalties + target_penalties)
    return rdists


@jit
def score_target(
    rdist: tl.tensor,
    index: tl.tensor,
    metadata_ptrs: Metadata,
    queries: QueryTile,
    SEARCH: SearchConfig,
) -> tl.tensor:
    """Return the score of the row or node at `index`, and whether its label allows it."""
    score = rdist.to(tl.float64)
    is_allowed = index >= 0  # all true
    if SEARCH.SCORE_MODE != NO_PENALTY:
        penalty = tl.load(metadata_ptrs.penalties + index)
        score = compute_scores(score, queries.penalties, penalty, SEARCH.SCORE_MODE)
    if SEARCH.HAS_LABELS:
        is_allowed = queries.labels != tl.load(metadata_ptrs.labels + index)
    return score, is_allowed


@jit
def find_candidates(
    rdists: tl.tensor,  # (targets, BLOCK_M)
    indices: tl.tensor,  # (targets,): the rows or blocks, as indices into `metadata_ptrs`
    metadata_ptrs: Metadata,
    queries: QueryTile,
    state: SearchState,
    SEARCH: SearchConfig,
) -> tl.tensor:
    """Return the scores of a tile, and the mask of the pairs that could change `state`."""
    keys = tl.load(metadata_ptrs.keys + indices)[:, None]
    scores = rdists
    if SEARCH.SCORE_MODE != NO_PENALTY:
        penalties = tl.load(metadata_ptrs.penalties + indices)[:, None]
        scores = compute_scores(rdists, queries.penalties[None, :], penalties, SEARCH.SCORE_MODE)
    mask = (keys < NO_KEY) & precedes(scores, keys, state.limit[None, :], state.worst_key[None, :])
    if SEARCH.HAS_LABELS:
        mask &= queries.labels[None, :] != tl.load(metadata_ptrs.labels + indices)[:, None]
    return scores, mask


@jit
def sum_weights(
    start: tl.tensor, stop: tl.tensor, task: SearchTask, MODE: tl.constexpr
) -> tl.tensor:
    """Return the total weight of the rows from `start` to `stop`."""
    ptr = task.prefix_sums_ptr
    return tl.load(ptr + stop) - tl.load(ptr + start) if MODE == WEIGHTED_COUNT else stop - start


@jit
def _add_count(increment: tl.tensor, state: SearchState, task: SearchTask) -> SearchState:
    total = state.total + increment
    limit = tl.where(total < task.max_count, state.limit, -1)
    return SearchState(limit, state.worst_key, total, state.best_scores, state.best_keys)


@jit
def push_candidates(
    rdists: tl.tensor,  # (BLOCK_N, BLOCK_M): lower bounds, unless IS_EXACT
    start: tl.tensor,
    stop: tl.tensor,
    rows_ptr: tl.tensor,
    metadata_ptrs: Metadata,
    queries: QueryTile,
    state: SearchState,
    task: SearchTask,
    SEARCH: SearchConfig,
    IS_EXACT: tl.constexpr,
) -> SearchState:
    """Update `state` with the BLOCK_N rows from `start` on, excluding those from `stop` on."""
    offsets = tl.arange(0, rdists.shape[0])
    rows = tl.minimum(start + offsets, stop - 1)
    scores, is_candidate = find_candidates(rdists, rows, metadata_ptrs, queries, state, SEARCH)
    is_candidate &= (start + offsets < stop)[:, None]
    if IS_EXACT and SEARCH.MODE <= WEIGHTED_COUNT:
        weights = sum_weights(rows, rows + 1, task, SEARCH.MODE)
        state = _add_count(tl.sum(tl.where(is_candidate, weights[:, None], 0), 0), state, task)
    else:
        # Each query pops its lowest-scoring candidate, until none is within its limit.
        while reduce_any(is_candidate):
            score = tl.min(tl.where(is_candidate, scores, INF), 0)  # (BLOCK_M,)
            is_min = is_candidate & (scores == score[None, :])
            offset = tl.min(tl.where(is_min, offsets[:, None], rdists.shape[0]), 0)
            row = tl.minimum(start + offset, stop - 1)
            if not IS_EXACT:
                y_ptrs = rows_ptr + row * SEARCH.N_FEATURES
                rdist = compute_rdist_coalesced(
                    queries.row_ptrs, y_ptrs, SEARCH.N_FEATURES, SEARCH.P
                )
                score = score_target(rdist, row, metadata_ptrs, queries, SEARCH)[0]
            key = tl.load(metadata_ptrs.keys + row)
            mask = (offset < rdists.shape[0]) & precedes(score, key, state.limit, state.worst_key)
            state = _push_row(score, key, row, mask, queries, state, task, SEARCH.MODE)
            is_candidate &= (offsets[:, None] != offset[None, :]) & (scores <= state.limit[None, :])
    return state


@jit
def _push_row(
    score: tl.tensor,
    key: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    queries: QueryTile,
    state: SearchState,
    task: SearchTask,
    MODE: tl.constexpr,
) -> SearchState:
    """Add one row to the results of each query in `mask`."""
    if MODE == NEAREST:
        mask &= precedes(queries.previous_score, queries.previous_key, score, key)
        is_replaced = mask[None, :] & (state.best_keys == state.worst_key[None, :])
        best_scores = tl.where(is_replaced, score[None, :], state.best_scores)
        best_keys = tl.where(is_replaced, key[None, :], state.best_keys)
        state = _complete_state(tl.max(best_scores, 0), state.total, best_scores, best_keys)
    elif MODE == LIST:
        tl.store(task.scores_ptr + state.total, score, mask)
        tl.store(task.keys_ptr + state.total, key, mask)
        total = state.total + mask.to(tl.int64)
        state = SearchState(state.limit, state.worst_key, total, state.best_scores, state.best_keys)
    else:
        state = _add_count(tl.where(mask, sum_weights(row, row + 1, task, MODE), 0), state, task)
    return state


@jit
def store_results(
    output_indices: tl.tensor,
    mask: tl.tensor,
    state: SearchState,
    task: SearchTask,
    MODE: tl.constexpr,
) -> None:
    """Store the counts, or the neighbors in ascending order. LIST has already stored its rows."""
    if MODE == NEAREST:
        k = task.max_count
        keys = state.best_keys
        scores = tl.where(keys < NO_KEY, state.best_scores, INF)
        for rank in range(task.first_rank, tl.minimum(task.first_rank + scores.shape[0], k)):
            score = tl.min(scores, 0)
            key = tl.min(tl.where(scores == score[None, :], keys, NO_KEY), 0)
            tl.store(task.scores_ptr + output_indices * k + rank, score, mask)
            tl.store(
                task.keys_ptr + output_indices * k + rank, tl.where(key < NO_KEY, key, -1), mask
            )
            is_stored = keys == key[None, :]
            scores = tl.where(is_stored, INF, scores)
            keys = tl.where(is_stored, NO_KEY, keys)
    elif MODE != LIST:
        tl.store(task.keys_ptr + output_indices, tl.minimum(state.total, task.max_count), mask)
