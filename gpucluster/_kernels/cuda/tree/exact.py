"""Search a tree for any task, comparing the exact (score, key) of each row that estimates allow.

Scores are float64 bits. A query's K nearest neighbors are in ascending order.
"""

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reducers import (
    LIST,
    MAXIMUM,
    NEAREST,
    NO_KEY,
    NO_PENALTY,
    WEIGHTED_COUNT,
    QueryTile,
    SearchConfig,
    SearchTask,
    compute_scores,
    load_queries,
    precedes,
    sum_weights,
)
from gpucluster._kernels.cuda.reductions import (
    INF,
    add_term,
    compute_rdist,
    compute_term,
    reduce_any,
)
from gpucluster._kernels.cuda.tree.estimates import (
    LEAF_SIZE,
    EstimateConfig,
    Point,
    convert_to_bits,
    convert_to_prefix,
    estimate_boxes,
    estimate_leaf,
    get_prefix,
    load_leaf_values,
    load_point,
    round_down,
)
from gpucluster._kernels.cuda.tree.traversal import (
    NO_PRIORITY,
    OFFSET_MASK,
    Cursor,
    TreeArrays,
    drop_pending,
    enter_pair,
    find_next_priority,
    finish_where,
    make_cursor,
    make_priorities,
    move_to_pair,
    shift_left,
    should_traverse,
    take_leaf,
)
from gpucluster._kernels.interface import Metadata, Queries

_MAX_PREFIX = tl.constexpr((1023 + 127) << 20)  # of 2**127, above which estimates overflow
_INF_PREFIX = tl.constexpr(0x7FF << 20)


@jit
def _bound_rdist(estimate: tl.tensor, point: Point) -> tl.tensor:
    """Return the bits of a lower bound on the rdist that has this `estimate`."""
    return convert_to_prefix(round_down(estimate, point)).to(tl.int64) << 32


@jit
def _add_penalties(
    rdist: tl.tensor, penalty: tl.tensor, queries: QueryTile, SCORE_MODE: tl.constexpr
) -> tl.tensor:
    """Return the bits of the score, from the bits of `rdist` and the target's float64 `penalty`."""
    if SCORE_MODE == MAXIMUM:
        query_penalty = convert_to_bits(queries.penalties)
        score = tl.maximum(tl.maximum(rdist, query_penalty), convert_to_bits(penalty))
    else:
        rdists = rdist.to(tl.float64, bitcast=True)
        score = convert_to_bits(compute_scores(rdists, queries.penalties, penalty, SCORE_MODE))
    return score


@jit
def _compute_box_rdists(
    node: tl.tensor, tree: TreeArrays, queries: QueryTile, SEARCH: SearchConfig
) -> tl.tensor:
    """Return the bits of the exact rdist to the node's nearest point and to its farthest corner."""
    box_ptrs = tree.boxes_ptr + node.to(tl.int64) * (2 * SEARCH.N_FEATURES)
    nearest = tl.zeros(node.shape, tl.float64)
    farthest = tl.zeros(node.shape, tl.float64)
    for j in range(SEARCH.N_FEATURES):
        x = tl.load(queries.row_ptrs + j).to(tl.float64)
        below = tl.load(box_ptrs + j).to(tl.float64) - x
        above = x - tl.load(box_ptrs + SEARCH.N_FEATURES + j).to(tl.float64)
        gap = tl.maximum(tl.maximum(below, above), 0)
        nearest = add_term(nearest, compute_term(gap, SEARCH.P), SEARCH.P)
        farthest = add_term(farthest, compute_term(tl.minimum(below, above), SEARCH.P), SEARCH.P)
    return convert_to_bits(nearest), convert_to_bits(farthest)


@jit
def _test_node(
    node: tl.tensor,
    rdist: tl.tensor,
    metadata_ptrs: Metadata,
    queries: QueryTile,
    worst_score: tl.tensor,
    worst_key: tl.tensor,
    SEARCH: SearchConfig,
) -> tl.tensor:
    """Return whether `node` could contain a result, and its minimum score and key."""
    score = rdist
    if SEARCH.SCORE_MODE != NO_PENALTY:
        penalty = tl.load(metadata_ptrs.penalties + node)
        score = _add_penalties(rdist, penalty, queries, SEARCH.SCORE_MODE)
    if SEARCH.MODE == NEAREST:
        key = tl.load(metadata_ptrs.keys + node)
        is_candidate = key < NO_KEY
        key = key.to(worst_key.dtype)
        is_candidate &= precedes(score, key, worst_score, worst_key)
    else:
        key = tl.zeros_like(worst_key)
        is_candidate = score <= worst_score
    if SEARCH.HAS_LABELS:
        is_candidate &= queries.labels != tl.load(metadata_ptrs.labels + node)
    return is_candidate, score, key


@jit
def _load_metadata(values_ptr: tl.tensor, first_row: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """Return a leaf's labels or penalties."""
    if reduce_any(first_row + LEAF_SIZE > n_rows):
        values = load_leaf_values(values_ptr + first_row, n_rows - first_row)
    else:
        values = load_leaf_values(values_ptr + first_row)
    return values


@jit
def _filter_leaf(
    leaf: tl.tensor,
    first_row: tl.tensor,
    tree: TreeArrays,
    metadata_ptrs: Metadata,
    queries: QueryTile,
    point: Point,
    accept_limit: tl.tensor,
    task: SearchTask,
    SEARCH: SearchConfig,
    ESTIMATE: EstimateConfig,
) -> tl.tensor:
    """Return the rows' priorities, and the weight of those that are counted without refinement.

    A priority is the prefix of a lower bound on the row's score.
    """
    n_rows = tree.n_rows.to(first_row.dtype)
    if ESTIMATE.P != 0:
        estimates = estimate_leaf(tree.row_words_ptr, leaf, point, ESTIMATE)
    else:
        estimates = tl.zeros((LEAF_SIZE, 32), tl.float32)
    prefixes = convert_to_prefix(round_down(estimates, point))
    if SEARCH.SCORE_MODE != NO_PENALTY:
        penalties = _load_metadata(metadata_ptrs.penalties, first_row, n_rows)
        if SEARCH.SCORE_MODE == MAXIMUM:
            prefixes = tl.maximum(prefixes, get_prefix(convert_to_bits(queries.penalties)))
            prefixes = tl.maximum(prefixes, get_prefix(convert_to_bits(penalties)))
        else:
            rdists = prefixes.to(tl.int64) << 32
            prefixes = get_prefix(_add_penalties(rdists, penalties, queries, SEARCH.SCORE_MODE))
    priorities = make_priorities(prefixes)
    weight = tl.zeros(leaf.shape, tl.int32)
    if SEARCH.HAS_LABELS:
        labels = _load_metadata(metadata_ptrs.labels, first_row, n_rows)
        priorities = tl.where(labels == queries.labels, NO_PRIORITY, priorities)
    elif SEARCH.MODE <= WEIGHTED_COUNT and SEARCH.SCORE_MODE == NO_PENALTY:
        is_accepted = estimates < accept_limit  # never padding, whose estimate is infinite
        priorities = tl.where(is_accepted, NO_PRIORITY, priorities)
        weights = is_accepted.to(tl.int32)
        if SEARCH.MODE == WEIGHTED_COUNT:
            rows = tl.where(is_accepted, first_row[None, :] + tl.arange(0, LEAF_SIZE)[:, None], 0)
            weights = sum_weights(rows, rows + weights, task, SEARCH.MODE)
        weight = tl.sum(weights, 0)
    return priorities, weight


@jit
def _insert_sorted(
    scores: tl.tensor, keys: tl.tensor, score: tl.tensor, key: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Insert (score, key) into the sorted tuples where `mask` is true, and drop the last entry."""
    score = tl.where(mask, score, 2**63 - 1)
    is_shifted = precedes(score, key, scores[0], keys[0])
    new_scores = (tl.where(is_shifted, score, scores[0]),)
    new_keys = (tl.where(is_shifted, key, keys[0]),)
    for i in tl.static_range(1, len(scores)):
        incoming_score = tl.where(is_shifted, scores[i - 1], score)
        incoming_key = tl.where(is_shifted, keys[i - 1], key)
        is_shifted = precedes(score, key, scores[i], keys[i])
        new_scores += (tl.where(is_shifted, incoming_score, scores[i]),)
        new_keys += (tl.where(is_shifted, incoming_key, keys[i]),)
    return new_scores, new_keys


@jit
def _find_min_ambiguous(worst_score: tl.tensor, point: Point, is_slow: tl.tensor) -> tl.tensor:
    """Return the lowest prefix of a node's bound for which float64 could decide otherwise.

    Without float64, a distant query, or one near many duplicates, would visit every node that ties.
    A few ties cost less than float64 does, so it waits until the query `is_slow`.
    """
    prefix = get_prefix(worst_score)
    tiny_prefix = convert_to_prefix(point.absolute_error * 2.0**18)
    min_ambiguous = tl.where(prefix < tiny_prefix, 0, tl.minimum(prefix, _MAX_PREFIX) - 16)
    min_ambiguous = tl.where(is_slow & (prefix < _INF_PREFIX), min_ambiguous, NO_PRIORITY)
    # Float64 finds nothing nearer than duplicates, unless the squares of all values underflow.
    has_duplicates = (worst_score == 0) & (point.max_abs > 2.0**-30)
    min_ambiguous = tl.where(has_duplicates, NO_PRIORITY, min_ambiguous)
    return tl.where(point.absolute_error < INF, min_ambiguous, 0)


@jit
def _test_pair(
    cursor: Cursor,
    tree: TreeArrays,
    metadata_ptrs: Metadata,
    queries: QueryTile,
    point: Point,
    worst_score: tl.tensor,
    worst_key: tl.tensor,
    min_ambiguous: tl.tensor,
    accept_limit: tl.tensor,
    task: SearchTask,
    SEARCH: SearchConfig,
    ESTIMATE: EstimateConfig,
    COUNTS_NODES: tl.constexpr,
) -> tl.tensor:
    """Advance `cursor` by one pair of nodes. Also return the weight of those that are counted."""
    cursor, is_tested = move_to_pair(cursor)
    left = cursor.node & ~1
    nearest, farthest = estimate_boxes(tree.box_words_ptr, cursor.node >> 1, 2, point, ESTIMATE)
    rdists = (_bound_rdist(nearest[0], point), _bound_rdist(nearest[1], point))
    is_contained = (farthest[0] < accept_limit, farthest[1] < accept_limit)
    is_ambiguous = cursor.node < 0  # all false
    for side in tl.static_range(2):
        bound = rdists[side]
        if SEARCH.SCORE_MODE > MAXIMUM:
            penalty = tl.load(metadata_ptrs.penalties + left + side)
            bound = _add_penalties(bound, penalty, queries, SEARCH.SCORE_MODE)
        prefix = get_prefix(bound)
        is_ambiguous |= (
            is_tested[side] & (prefix >= min_ambiguous) & (prefix <= get_prefix(worst_score))
        )
    if reduce_any(is_ambiguous):
        left_rdists = _compute_box_rdists(left, tree, queries, SEARCH)
        right_rdists = _compute_box_rdists(left + 1, tree, queries, SEARCH)
        rdists = (left_rdists[0], right_rdists[0])
        is_contained = (left_rdists[1] <= worst_score, right_rdists[1] <= worst_score)

    weight = tl.zeros(left.shape, tl.int64)
    is_opened = ()
    ranks = ()  # the score and key of each side
    for side in tl.static_range(2):
        is_candidate, score, key = _test_node(
            left + side, rdists[side], metadata_ptrs, queries, worst_score, worst_key, SEARCH
        )
        is_candidate &= is_tested[side]
        if COUNTS_NODES:
            is_counted = is_candidate & is_contained[side]
            leaf = ((left + side) << cursor.height) - (1 << tree.height.to(tl.int32))
            start = tl.where(is_counted, leaf, 0).to(key.dtype) * LEAF_SIZE
            stop = start + (is_counted.to(key.dtype) * LEAF_SIZE << cursor.height)
            stop = tl.minimum(stop, tree.n_rows.to(key.dtype))
            weight += sum_weights(tl.minimum(start, stop), stop, task, SEARCH.MODE)
            is_candidate &= ~is_counted
        ranks += (score, key)
        is_opened += (is_candidate,)
    return enter_pair(cursor, is_opened, precedes(ranks[2], ranks[3], ranks[0], ranks[1])), weight


@jit
def search_tree(
    query_ptrs: Queries,
    n_queries: tl.tensor,
    row_metadata_ptrs: Metadata,
    block_metadata_ptrs: Metadata,
    task: SearchTask,
    tree: TreeArrays,
    keys_ascend: tl.tensor,
    SEARCH: SearchConfig,
    ESTIMATE: EstimateConfig,
    INDEX_BITS: tl.constexpr,
    COUNTS_NODES: tl.constexpr,  # whether to count the nodes within the limit without visiting them
    IS_RETRY: tl.constexpr,  # whether a negative limit marks a result that is already stored
) -> None:
    INDEX_DTYPE: tl.constexpr = tl.int32 if INDEX_BITS == 32 else tl.int64
    MAX_KEY: tl.constexpr = 2 ** (INDEX_BITS - 1) - 1
    n_rows = tree.n_rows.to(INDEX_DTYPE)
    queries, limit, total = load_queries(query_ptrs, n_queries, task, SEARCH, 32)
    is_stored = queries.mask
    if IS_RETRY:
        is_stored &= tl.load(query_ptrs.limits + queries.indices) >= 0
        if not reduce_any(is_stored):
            return
    point = load_point(queries.row_ptrs, SEARCH.N_FEATURES, ESTIMATE)
    accept_limit = round_down(round_down(limit.to(tl.float32), point), point)
    limit_bits = tl.where(limit >= 0, convert_to_bits(tl.abs(limit)), -1)
    previous_score = convert_to_bits(queries.previous_score)
    # Unused entries come first and hold -2, so the last entry is always the worst neighbor.
    n_unused = tl.zeros((32,), tl.int32)
    if SEARCH.MODE == NEAREST:
        n_unused += tl.maximum(SEARCH.K - (task.max_count - task.first_rank), 0).to(tl.int32)
    best_scores = ()
    best_keys = ()
    for i in tl.static_range(SEARCH.K):
        best_scores += (tl.where(i < n_unused, -2, limit_bits),)
        best_keys += (tl.full((32,), MAX_KEY, INDEX_DTYPE),)

    # If every result would tie, descending from the root in order of key finds the first at once.
    starts_at_leaf = queries.mask
    if SEARCH.SCORE_MODE == MAXIMUM:
        starts_at_leaf = limit_bits > convert_to_bits(queries.penalties)
    cursor = make_cursor(
        query_ptrs.assigned_cells, queries.indices, limit_bits >= 0, starts_at_leaf, tree
    )
    n_iterations = 0
    n_leaves = tl.zeros((32,), tl.int32)
    while reduce_any(cursor.node > 0):
        cursor, leaf, has_leaf = take_leaf(cursor, tree)
        first_row = leaf.to(INDEX_DTYPE) * LEAF_SIZE
        if reduce_any(has_leaf):
            priorities, weight = _filter_leaf(
                leaf=leaf,
                first_row=first_row,
                tree=tree,
                metadata_ptrs=row_metadata_ptrs,
                queries=queries,
                point=point,
                accept_limit=accept_limit,
                task=task,
                SEARCH=SEARCH,
                ESTIMATE=ESTIMATE,
            )
            total += tl.where(has_leaf, weight, 0)
            priority = tl.where(has_leaf, tl.min(priorities, 0), NO_PRIORITY)
            while reduce_any(priority <= get_prefix(best_scores[-1]) | OFFSET_MASK):
                row = first_row + (priority & OFFSET_MASK)
                mask = (priority < NO_PRIORITY) & (row < n_rows)
                row = tl.minimum(row, n_rows - 1)
                y_ptrs = tree.rows_ptr + row.to(tl.int64) * SEARCH.N_FEATURES
                rdist = compute_rdist(queries.row_ptrs, y_ptrs, SEARCH.N_FEATURES, SEARCH.P)
                score = convert_to_bits(rdist)
                if SEARCH.SCORE_MODE != NO_PENALTY:
                    penalty = tl.load(row_metadata_ptrs.penalties + row)
                    score = _add_penalties(score, penalty, queries, SEARCH.SCORE_MODE)
                key = tl.load(row_metadata_ptrs.keys + row).to(INDEX_DTYPE)
                mask &= precedes(score, key, best_scores[-1], best_keys[-1])
                priority = find_next_priority(priorities, priority)
                if SEARCH.MODE == NEAREST:
                    mask &= precedes(previous_score, queries.previous_key, score, key)
                    best_scores, best_keys = _insert_sorted(
                        best_scores, best_keys, score, key, mask
                    )
                    if SEARCH.K == 1 and SEARCH.SCORE_MODE == MAXIMUM:
                        # No score is below the query's penalty, and later ties have higher keys.
                        is_minimal = best_scores[0] <= convert_to_bits(queries.penalties)
                        is_minimal &= (keys_ascend != 0) & (best_keys[0] <= key)
                        priority = tl.where(is_minimal, NO_PRIORITY, priority)
                elif SEARCH.MODE == LIST:
                    tl.store(task.scores_ptr + total, score.to(tl.float64, bitcast=True), mask)
                    tl.store(task.keys_ptr + total, key, mask)
                    total += mask.to(tl.int64)
                else:
                    total += tl.where(mask, sum_weights(row, row + 1, task, SEARCH.MODE), 0)
        if SEARCH.MODE <= WEIGHTED_COUNT:
            cursor = finish_where(cursor, total >= task.max_count)

        # One pass without divergence prunes most of the ancestors' siblings.
        n_iterations += 1
        if (n_iterations == 1 + SEARCH.K // 8) & reduce_any(
            cursor.pending * (cursor.node > 0) != 0
        ):
            for level in range(tree.height.to(tl.int32)):
                sibling = (cursor.node >> level) ^ 1
                box = estimate_boxes(tree.box_words_ptr, sibling, 1, point, ESTIMATE)[0][0]
                is_candidate = _test_node(
                    sibling,
                    _bound_rdist(box, point),
                    block_metadata_ptrs,
                    queries,
                    best_scores[-1],
                    best_keys[-1],
                    SEARCH,
                )[0]
                cursor = drop_pending(cursor, level, ~is_candidate)
        n_leaves += has_leaf.to(tl.int32)
        min_ambiguous = _find_min_ambiguous(best_scores[-1], point, n_leaves > 12 + SEARCH.K // 2)
        while should_traverse(cursor):
            cursor, node_weight = _test_pair(
                cursor=cursor,
                tree=tree,
                metadata_ptrs=block_metadata_ptrs,
                queries=queries,
                point=point,
                worst_score=best_scores[-1],
                worst_key=best_keys[-1],
                min_ambiguous=min_ambiguous,
                accept_limit=accept_limit,
                task=task,
                SEARCH=SEARCH,
                ESTIMATE=ESTIMATE,
                COUNTS_NODES=COUNTS_NODES,
            )
            if COUNTS_NODES:
                total += node_weight
                cursor = finish_where(cursor, total >= task.max_count)

    output_indices = tl.load(query_ptrs.output_indices + queries.indices)
    if SEARCH.MODE == NEAREST:
        offsets = output_indices * task.max_count + task.first_rank - n_unused
        for rank in range(SEARCH.K):
            is_valid = best_keys[0] < MAX_KEY
            is_used = is_stored & (n_unused <= rank)
            best_score = tl.where(is_valid, best_scores[0].to(tl.float64, bitcast=True), INF)
            tl.store(task.scores_ptr + offsets + rank, best_score, is_used)
            tl.store(task.keys_ptr + offsets + rank, tl.where(is_valid, best_keys[0], -1), is_used)
            best_scores = shift_left(best_scores)
            best_keys = shift_left(best_keys)
    elif SEARCH.MODE != LIST:
        tl.store(task.keys_ptr + output_indices, tl.minimum(total, task.max_count), is_stored)
