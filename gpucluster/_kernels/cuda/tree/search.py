"""Launching the searches of a tree."""

import math
from typing import Any

import triton

from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.launcher import launch, launch_together
from gpucluster._kernels.cuda.reducers import NEAREST, WEIGHTED_COUNT
from gpucluster._kernels.cuda.tree.estimates import EstimateConfig
from gpucluster._kernels.cuda.tree.exact import search_tree
from gpucluster._kernels.cuda.tree.nearest import find_nearest_by_estimates
from gpucluster._kernels.cuda.tree.nodes import build_nodes
from gpucluster._kernels.cuda.tree.traversal import TreeArrays
from gpucluster._kernels.interface import LEAF_SIZE, Queries, Targets, Tree

# Neighbors are held in registers: one for each estimate, or three for each exact (score, key).
_MAX_ESTIMATED_K = 127
_MAX_EXACT_K = 32
# A count that stops this early gains less from whole nodes than testing for them costs.
_MAX_COUNT_BY_LEAVES = 4 * LEAF_SIZE


def launch_tree_search(
    queries: Queries, targets: Targets, common_arguments: dict[str, Any]
) -> None:
    task = common_arguments["task"]
    tree = targets.blocks
    assert isinstance(tree, Tree)
    tree = build_nodes(tree.rows) if tree.row_words is None else tree
    n_queries = queries.rows.shape[0]
    n_rows = tree.rows.shape[0]
    height = tree.boxes.shape[0].bit_length() - 2
    config = common_arguments["SEARCH"]
    estimate_config = EstimateConfig(
        P=config.P if config.P in (1, 2, math.inf) else 0,
        N_WORDS=tree.rows.itemsize // 4,
        HAS_LOW_WORDS=max(tree.rows.itemsize, queries.rows.itemsize) == 8,
    )
    index_bits = 32 if n_rows <= 2**30 else 64
    mode = config.MODE
    is_nearest = mode == NEAREST.value
    k = task.max_count if is_nearest else 1
    is_plain = is_nearest and not (config.SCORE_MODE or config.HAS_LABELS)
    uses_estimates = is_plain and estimate_config.P and k <= _MAX_ESTIMATED_K and index_bits == 32
    is_count = mode <= WEIGHTED_COUNT.value and not config.SCORE_MODE
    counts_nodes = is_count and task.max_count > _MAX_COUNT_BY_LEAVES
    arguments: dict[str, Any] = common_arguments | {
        "tree": TreeArrays(tree.rows, tree.boxes, tree.row_words, tree.box_words, n_rows, height),
        "ESTIMATE": estimate_config,
    }
    with launch_together():
        if uses_estimates:
            arguments["query_ptrs"] = _launch_by_estimates(arguments, k)
        exact_k = k if k <= 2 else min(4 * triton.cdiv(k, 4), _MAX_EXACT_K)
        arguments["SEARCH"] = config._replace(K=exact_k)
        for first_rank in range(0, k, exact_k):
            arguments["task"] = task._replace(first_rank=first_rank)
            launch(
                search_tree,
                triton.cdiv(n_queries, 32),
                num_warps=1,
                **arguments,
                keys_ascend=int(targets.keys_ascend),
                INDEX_BITS=index_bits,
                COUNTS_NODES=counts_nodes,
                IS_RETRY=bool(uses_estimates),
            )


def _launch_by_estimates(arguments: dict[str, Any], k: int) -> Queries:
    """Return the queries, with a negative limit for each whose result is then complete."""
    queries: Queries = arguments["query_ptrs"]
    device = get_device(queries.rows)
    n_programs = triton.cdiv(arguments["n_queries"], 32)
    retry_limits = device.xp.empty_like(queries.limits)
    step = max(triton.next_power_of_2(k) // 4, 4)
    arguments = arguments | {"SEARCH": arguments["SEARCH"]._replace(K=step * triton.cdiv(k, step))}
    launch(
        find_nearest_by_estimates,
        n_programs,
        num_warps=1,
        **arguments,
        keys_ptr=arguments["row_metadata_ptrs"].keys,
        slots_ptr=device.empty((n_programs, k + 1, 32), device.xp.int32),
        retry_limits_ptr=retry_limits,
        SLOT_MASK=max(triton.next_power_of_2(k + 1), LEAF_SIZE) - 1,
    )
    return queries._replace(limits=retry_limits)
