"""What a search accumulates for each query: its k nearest rows, a count, or a list of rows.

A *query tile* is a group of queries that are searched together, one in each SIMD lane.
"""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.sorting import Entries, sort_partially, store_entry
from gpucluster._kernels.interface import NO_KEY, Metadata, ScoreMode
from gpucluster._kernels.jit import compile_inline, compile_kernel

# The rows of `QueryTile.state`.
LIMIT, WORST_KEY, LABEL, PENALTY, COUNTER = range(5)
# The values of `Task.mode`. For k <= MAX_SORTED_K, the nearest rows are kept sorted. For larger k
# they are appended to a buffer, which is truncated to its k best entries whenever it is full.
TOP_K_SORTED, TOP_K_BUFFERED, COUNT, LIST, SORTED_LIST = range(5)
MAX_SORTED_K = 64


class Task(NamedTuple):
    mode: int
    k: int  # max_count if mode is COUNT
    score_mode: int
    has_labels: bool
    prefix_sums: Array  # COUNT: cumulative weights, or empty. LIST, SORTED_LIST: output offsets.


class QueryMetadata(NamedTuple):
    """`Queries` with empty arrays instead of None, and without `rows`, whose dtype varies."""

    limits: Array
    labels: Array
    penalties: Array
    assigned_cells: Array
    output_indices: Array


class SearchTargets(NamedTuple):
    """`Targets` for compiled code."""

    rows: Array
    reduction: Reduction
    # Each is a `Metadata` with empty arrays instead of None.
    row_metadata: Any
    block_metadata: Any


class QueryTile(NamedTuple):
    state: Array  # (5, n_lanes) float64
    entries: Entries  # (n_lanes, capacity) in the top-k modes; the results in the list modes
    sort_scratch: Array


@compile_inline
def _compute_scores(rdists: Any, penalty: float, task: Task, state: Array) -> Any:
    """Return each lane's score for a row that has `penalty`. See `ScoreMode`."""
    if task.score_mode == ScoreMode.NONE:
        return rdists
    query_penalties = simd.load(state, PENALTY * simd.count_lanes(rdists), rdists)
    if task.score_mode == ScoreMode.MAXIMUM:
        return simd.maximum(rdists, simd.maximum(query_penalties, penalty))
    if task.score_mode == ScoreMode.SUM:
        return rdists + (query_penalties + penalty)
    return rdists / (0 - (query_penalties + penalty))


@compile_inline
def compute_lane_score(rdist: float, lane: int, penalty: float, task: Task, state: Array) -> Any:
    """The scalar version of `_compute_scores`. `task.score_mode` must not be `ScoreMode.NONE`."""
    if task.score_mode == ScoreMode.MAXIMUM:
        return max(rdist, state[PENALTY, lane], penalty)
    penalties = state[PENALTY, lane] + penalty
    return rdist + penalties if task.score_mode == ScoreMode.SUM else rdist / -penalties


@compile_inline
def compute_max_rdists(min_penalty: float, task: Task, state: Array, like: Any) -> Any:
    """Invert `_compute_scores`: bound the rdists whose scores are within each lane's limit.

    The bound holds for rows whose penalty is at least `min_penalty`.
    """
    limits = simd.load(state, LIMIT * simd.count_lanes(like), like)
    if task.score_mode <= ScoreMode.MAXIMUM:
        return limits
    penalties = simd.load(state, PENALTY * simd.count_lanes(like), like) + min_penalty
    return (
        limits * (1 + 1e-15) - penalties
        if task.score_mode == ScoreMode.SUM
        else limits * (0 - penalties)
    )


@compile_inline
def score_candidate(rdists: Any, metadata: Metadata, index: int, task: Task, state: Array) -> Any:
    """Score row or block `index`. Return the scores, and a bitmask of the lanes that accept it."""
    n_lanes = simd.count_lanes(rdists)
    penalty = simd.load_scalar(metadata.penalties, index) if task.score_mode else 0.0
    scores = _compute_scores(rdists, penalty, task, state)
    limits = simd.load(state, LIMIT * n_lanes, rdists)
    worst_keys = simd.load(state, WORST_KEY * n_lanes, rdists)
    has_lower_key = worst_keys > simd.load_scalar(metadata.keys, index)
    mask = (scores < limits) | ((scores == limits) & has_lower_key)
    if task.has_labels:
        query_labels = simd.load(state, LABEL * n_lanes, rdists)
        mask = mask & (query_labels != simd.load_scalar(metadata.labels, index))
    return scores, simd.movemask(mask)


@compile_kernel
def init_query_tile(
    queries: QueryMetadata, start: int, n_queries: int, task: Task, query_tile: QueryTile
) -> None:
    """Load `n_queries` queries from `start`. Unused lanes get a limit of -1, so accept no row."""
    state, (scores, keys), _ = query_tile
    for lane in range(state.shape[1]):
        i = start + min(lane, n_queries - 1)
        state[LIMIT, lane] = queries.limits[i] if lane < n_queries else -1.0
        state[WORST_KEY, lane] = NO_KEY
        state[LABEL, lane] = queries.labels[i] if task.has_labels else 0
        state[PENALTY, lane] = queries.penalties[i] if task.score_mode else 0.0
        state[COUNTER, lane] = (
            task.prefix_sums[queries.output_indices[i]] if task.mode >= LIST else 0
        )
        if task.mode == TOP_K_SORTED:
            for offset in range(lane * scores.shape[1], (lane + 1) * scores.shape[1], 8):
                simd.store(scores, offset, simd.broadcast_f64x8(state[LIMIT, lane]))
                simd.store(keys, offset, simd.convert(simd.broadcast_f64x8(NO_KEY), np.int64))


@compile_inline
def push_candidate(
    lane: int, score: float, key: int, row: int, task: Task, query_tile: QueryTile
) -> None:
    """Add a row whose `score` is within the query's initial limit. It need not be in the top k."""
    state, entries, _ = query_tile
    if task.mode == TOP_K_SORTED:
        start = lane * entries.scores.shape[1]
        _insert_sorted(entries, start, task.k, score, key)
        _update_limit(lane, start + task.k - 1, query_tile)
    elif task.mode == TOP_K_BUFFERED:
        _append_to_buffer(lane, score, key, task.k, query_tile)
    elif task.mode == COUNT:
        count_rows(lane, row, row + 1, task, state)
    else:
        store_entry(entries, int(state[COUNTER, lane]), (score, key))
        state[COUNTER, lane] += 1


@compile_inline
def _update_limit(lane: int, kth_index: int, query_tile: QueryTile) -> None:
    """Make the entry at `kth_index` the one that later candidates of `lane` must precede."""
    state, (scores, keys), _ = query_tile
    simd.store_scalar(state, LIMIT * state.shape[1] + lane, simd.load_scalar(scores, kth_index))
    simd.store_scalar(state, WORST_KEY * state.shape[1] + lane, simd.load_scalar(keys, kth_index))


@compile_inline
def _append_to_buffer(lane: int, score: float, key: int, k: int, query_tile: QueryTile) -> None:
    state, entries, scratch = query_tile
    capacity = entries.scores.shape[1]
    counter_offset = COUNTER * state.shape[1] + lane
    start = lane * capacity
    n_entries = int(simd.load_scalar(state, counter_offset)) + 1
    store_entry(entries, start + n_entries - 1, (score, key))
    if n_entries == capacity:
        sort_partially(entries, start, start + capacity, start + k - 1, start + k, scratch)
        _update_limit(lane, start + k - 1, query_tile)
        n_entries = k
    simd.store_scalar(state, counter_offset, n_entries)


@compile_inline
def count_rows(lane: int, start: int, stop: int, task: Task, state: Array) -> None:
    """Add the weight of rows `start:stop` to the count of `lane`, and disable it at `task.k`."""
    counter_offset = COUNTER * state.shape[1] + lane
    weight = (
        simd.load_scalar(task.prefix_sums, stop) - simd.load_scalar(task.prefix_sums, start)
        if len(task.prefix_sums)
        else stop - start
    )
    total = simd.load_scalar(state, counter_offset) + weight
    simd.store_scalar(state, counter_offset, total)
    # LIMIT is row 0, so its offset is `lane`.
    simd.store_scalar(state, lane, simd.load_scalar(state, lane) if total < task.k else -1.0)


@compile_inline
def _insert_sorted(entries: Entries, start: int, k: int, score: float, key: int) -> None:
    """Insert into `k` sorted entries without branching: shift the greater entries up by one."""
    carry_scores = simd.broadcast_f64x8(-np.inf)
    carry_keys = simd.convert(simd.broadcast_f64x8(0), np.int64)
    offset = start
    while True:
        scores = simd.load(entries.scores, offset, carry_keys)
        keys = simd.load(entries.keys, offset, carry_keys)
        left_scores = simd.shift_lanes(carry_scores, scores)
        left_keys = simd.shift_lanes(carry_keys, keys)
        is_greater = (scores > score) | ((scores == score) & (keys > key))
        is_left_greater = (left_scores > score) | ((left_scores == score) & (left_keys > key))
        simd.store(entries.scores, offset, simd.minimum(scores, simd.maximum(left_scores, score)))
        shifted_keys = simd.where(is_left_greater, left_keys, key)
        simd.store(entries.keys, offset, simd.where(is_greater, shifted_keys, keys))
        carry_scores = scores
        carry_keys = keys
        offset += 8
        if offset >= start + k:
            break


@compile_kernel
def store_results(output_indices: Array, task: Task, query_tile: QueryTile, out: Entries) -> None:
    """Write the results of the tile's queries to `out`. Counts are written to `out.keys`."""
    state, entries, scratch = query_tile
    for lane, output_index in enumerate(output_indices):
        counter = int(state[COUNTER, lane])
        if task.mode == COUNT:
            simd.store_scalar(out.keys, output_index, min(counter, task.k))
        elif task.mode == SORTED_LIST:
            start = task.prefix_sums[output_index]
            sort_partially(entries, start, counter, start, counter, scratch)
        elif task.mode != LIST:
            start = lane * entries.scores.shape[1]
            if task.mode == TOP_K_BUFFERED:
                sort_partially(entries, start, start + counter, start, start + task.k, scratch)
            for rank in range(task.k):
                key = simd.load_scalar(entries.keys, start + rank)
                is_valid = key < NO_KEY if task.mode == TOP_K_SORTED else rank < counter
                score = simd.load_scalar(entries.scores, start + rank)
                entry = (score if is_valid else np.inf, key if is_valid else -1)
                store_entry(out, output_index * task.k + rank, entry)
