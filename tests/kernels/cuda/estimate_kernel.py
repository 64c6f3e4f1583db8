"""A kernel that exposes the bounds on a tree's rdists. Importing it requires Triton."""

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.tree.estimates import estimate_leaf, load_point, round_down, round_up


@jit
def bound_first_leaf(
    queries_ptr, words_ptr, bounds_ptr, N_FEATURES: tl.constexpr, ESTIMATE, BLOCK: tl.constexpr
):
    """Fill `bounds_ptr`, of shape (2, BLOCK, 16), for BLOCK queries and the first leaf's rows."""
    queries = tl.arange(0, BLOCK)
    point = load_point(queries_ptr + queries * N_FEATURES, N_FEATURES, ESTIMATE)
    estimates = estimate_leaf(words_ptr, tl.zeros_like(queries), point, ESTIMATE)
    out_ptrs = bounds_ptr + queries[None, :] * 16 + tl.arange(0, 16)[:, None]
    tl.store(out_ptrs, round_down(estimates, point))
    tl.store(out_ptrs + BLOCK * 16, round_up(estimates, point))
