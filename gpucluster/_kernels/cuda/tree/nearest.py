"""Find the k nearest rows by their float32 estimates, and refine only those k in float64.

A thread keeps its k + 1 lowest estimates in ascending order. The low bits of each *entry* hold a
slot, at which a table in memory has the row, so that an insertion takes two instructions an entry.
No other row has an estimate below the last entry. If the k refined scores are below the bound
that this gives, they are the result. Otherwise `search_tree` repeats the query.
"""

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reducers import NO_KEY, SearchConfig, SearchTask, precedes
from gpucluster._kernels.cuda.reductions import compute_rdist, reduce_any
from gpucluster._kernels.cuda.tree.estimates import (
    LEAF_SIZE,
    EstimateConfig,
    convert_to_bits,
    estimate_boxes,
    estimate_leaf,
    load_point,
    round_down,
    round_up,
)
from gpucluster._kernels.cuda.tree.traversal import (
    NO_PRIORITY,
    OFFSET_MASK,
    TreeArrays,
    drop_pending,
    enter_pair,
    find_next_priority,
    make_cursor,
    make_priorities,
    move_to_pair,
    shift_left,
    should_traverse,
    take_leaf,
)
from gpucluster._kernels.interface import Queries

_FLOAT32_INF_BITS = tl.constexpr(0x7F800000)
_INF_BITS = tl.constexpr(0x7FF << 52)


@jit
def _convert_to_int(estimate: tl.tensor) -> tl.tensor:
    return estimate.to(tl.int32, bitcast=True)


@jit
def _insert_entry(entries: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Insert `entry` into the ascending `entries`, and drop the last."""
    inserted = (tl.minimum(entries[0], entry),)
    for i in tl.static_range(1, len(entries)):
        inserted += (tl.minimum(entries[i], tl.maximum(entries[i - 1], entry)),)
    return inserted


@jit
def find_nearest_by_estimates(
    query_ptrs: Queries,
    n_queries: tl.tensor,
    keys_ptr: tl.tensor,  # (n_rows,)
    task: SearchTask,
    tree: TreeArrays,
    slots_ptr: tl.tensor,  # (n_programs, k + 1, 32) int32, uninitialized
    retry_limits_ptr: tl.tensor,  # (n_queries,): receives a bound on the k-th score, or -1 if done
    SEARCH: SearchConfig,  # K is at least k
    ESTIMATE: EstimateConfig,
    SLOT_MASK: tl.constexpr,  # at least K and OFFSET_MASK
) -> None:
    k = task.max_count.to(tl.int32)
    indices = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    mask = indices < n_queries
    indices = tl.minimum(indices, n_queries - 1)
    slot_ptrs = slots_ptr + tl.program_id(0).to(tl.int64) * 32 * (k + 1) + tl.arange(0, 32)
    x_ptrs = query_ptrs.rows + indices * SEARCH.N_FEATURES
    point = load_point(x_ptrs, SEARCH.N_FEATURES, ESTIMATE)
    limit = tl.load(query_ptrs.limits + indices)
    empty = _convert_to_int(round_up(round_up(tl.abs(limit.to(tl.float32)), point), point))
    empty = tl.minimum((empty | SLOT_MASK) + 1, _FLOAT32_INF_BITS)
    # Unused entries come first and are negative.
    n_unused = SEARCH.K - k
    entries = ()
    for i in tl.static_range(SEARCH.K + 1):
        entries += (tl.where(i < n_unused, -1, empty + (i - n_unused)),)

    cursor = make_cursor(query_ptrs.assigned_cells, indices, mask, mask, tree)
    n_iterations = 0
    while reduce_any(cursor.node > 0):
        cursor, leaf, has_leaf = take_leaf(cursor, tree)
        estimates = estimate_leaf(tree.row_words_ptr, leaf, point, ESTIMATE)
        priorities = make_priorities(_convert_to_int(estimates))
        priority = tl.where(has_leaf, tl.min(priorities, 0), NO_PRIORITY)
        while reduce_any(priority | SLOT_MASK < entries[-1]):
            is_inserted = priority | SLOT_MASK < entries[-1]
            slot = entries[-1] & SLOT_MASK
            tl.store(
                slot_ptrs + slot * 32, leaf * LEAF_SIZE + (priority & OFFSET_MASK), is_inserted
            )
            entry = tl.where(is_inserted, priority & ~SLOT_MASK | slot, NO_PRIORITY)
            entries = _insert_entry(entries, entry)
            priority = find_next_priority(priorities, priority)
        threshold = entries[-1] & ~SLOT_MASK

        # Once the threshold is tight, one pass without divergence prunes most ancestors' siblings.
        n_iterations += 1
        if n_iterations == 2 + k // 8:
            for level in range(tree.height.to(tl.int32)):
                sibling = (cursor.node >> level) ^ 1
                box = estimate_boxes(tree.box_words_ptr, sibling, 1, point, ESTIMATE)[0][0]
                cursor = drop_pending(cursor, level, _convert_to_int(box) >= threshold)
        while should_traverse(cursor):
            cursor, is_tested = move_to_pair(cursor)
            pair = estimate_boxes(tree.box_words_ptr, cursor.node >> 1, 2, point, ESTIMATE)[0]
            is_candidate = (
                is_tested[0] & (_convert_to_int(pair[0]) < threshold),
                is_tested[1] & (_convert_to_int(pair[1]) < threshold),
            )
            cursor = enter_pair(cursor, is_candidate, pair[1] < pair[0])

    # Estimates are nearly in the order of the scores, so one pass of bubble sort usually suffices.
    other_bound = round_down((entries[-1] & ~SLOT_MASK).to(tl.float32, bitcast=True), point)
    limit_bits = convert_to_bits(limit + 0.0)
    output_starts = tl.load(query_ptrs.output_indices + indices) * k
    max_score = tl.full((32,), -1, tl.int64)
    max_key = tl.full((32,), -1, tl.int64)
    stored_score = max_score
    stored_key = max_key
    is_sorted = mask
    for rank in range(-n_unused, k):
        entry = entries[0]
        entries = shift_left(entries)
        if rank >= 0:
            row = tl.load(slot_ptrs + (entry & SLOT_MASK) * 32, entry < empty, 0).to(tl.int64)
            y_ptrs = tree.rows_ptr + row * SEARCH.N_FEATURES
            score = convert_to_bits(compute_rdist(x_ptrs, y_ptrs, SEARCH.N_FEATURES, SEARCH.P))
            is_found = (entry < empty) & (score <= limit_bits)
            score = tl.where(is_found, score, _INF_BITS)
            key = tl.load(keys_ptr + row, is_found, NO_KEY)
            is_swapped = precedes(score, key, max_score, max_key)
            is_sorted &= ~precedes(score, key, stored_score, stored_key)
            stored_score = tl.where(is_swapped, score, max_score)
            stored_key = tl.where(is_swapped, key, max_key)
            max_score = tl.where(is_swapped, max_score, score)
            max_key = tl.where(is_swapped, max_key, key)
            _store_neighbor(
                task, output_starts + rank - 1, stored_score, stored_key, mask & (rank > 0)
            )
    _store_neighbor(task, output_starts + k - 1, max_score, max_key, mask)
    bound = tl.minimum(max_score, limit_bits).to(tl.float64, bitcast=True)
    is_done = is_sorted & (bound < other_bound)
    tl.store(retry_limits_ptr + indices, tl.where(is_done, -1, bound), mask)


@jit
def _store_neighbor(
    task: SearchTask, offsets: tl.tensor, score: tl.tensor, key: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(task.scores_ptr + offsets, score.to(tl.float64, bitcast=True), mask)
    tl.store(task.keys_ptr + offsets, tl.where(key < NO_KEY, key, -1), mask)
