"""The nearest center from float32 differences, for few features. Each thread has its own samples.

A sample and a center are transformed to the float32 points p and q, each of which errs by at most
2**-24 of its norm. As |q| <= |p| + d, their distance d errs by at most 2**-24 * (2 |p| + d). Up to
8 squared differences, their sum and an approximate root add under 12 * 2**-24 * d.
"""

import triton.language as tl

from gpucluster._kernels.cuda.kmeans.grouping import Grouping, load_tile, reset_counts
from gpucluster._kernels.cuda.kmeans.results import (
    MIN_DISTANCE,
    ROUND_DOWN,
    ROUND_UP,
    Problem,
    RowList,
    append_rows,
    bound_exact_distance,
    count_rows,
    list_candidates,
    load_rows,
    store_bounds,
    store_exact_results,
)
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reductions import INF, compute_rdist
from gpucluster._kernels.interface import FLOAT32_ROUNDOFF, AffineTransform, Bounds

# The transformed centers are padded to this many features.
MAX_FEATURES = tl.constexpr(8)
_NORM_ERROR = tl.constexpr(2.1 * FLOAT32_ROUNDOFF)
_RELATIVE_ERROR = tl.constexpr(16 * FLOAT32_ROUNDOFF)


@jit
def load_points(
    row_ptrs: tl.tensor,
    affine: AffineTransform,
    N_FEATURES: tl.constexpr,
    USE_FLOAT64: tl.constexpr,
) -> tl.tensor:
    """Return a tuple of transformed features, and its `bound_rounding`."""
    DTYPE: tl.constexpr = tl.float64 if USE_FLOAT64 else tl.float32
    point = ()
    for j in tl.static_range(N_FEATURES):
        differences = tl.load(row_ptrs + j).to(DTYPE) - tl.load(affine.origin + j).to(DTYPE)
        point += ((differences * tl.cast(affine.scale, DTYPE)).to(tl.float32),)
    return point, bound_rounding(point)


@jit
def bound_rounding(point: tl.tensor) -> tl.tensor:
    """Return the absolute error of a distance from `point`."""
    squared_norms = point[0] * point[0]
    for j in tl.static_range(1, len(point)):
        squared_norms = tl.fma(point[j], point[j], squared_norms)
    return tl.sqrt(squared_norms) * _NORM_ERROR + MIN_DISTANCE


@jit
def estimate_rdists(point: tl.tensor, center_ptrs: tl.tensor) -> tl.tensor:
    difference = point[0] - tl.load(center_ptrs)
    rdists = difference * difference
    for j in tl.static_range(1, len(point)):
        difference = point[j] - tl.load(center_ptrs + j)
        rdists = tl.fma(difference, difference, rdists)
    return rdists


@jit
def bound_below(rdists: tl.tensor, errors: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sqrt(rdists) * (1 - _RELATIVE_ERROR) - errors, 0)


@jit
def _bound_above(rdists: tl.tensor, errors: tl.tensor) -> tl.tensor:
    return tl.sqrt(rdists) * (1 + _RELATIVE_ERROR) + errors


@jit
def _find_top2(
    point: tl.tensor,
    errors: tl.tensor,
    points_ptr: tl.tensor,
    candidates_ptr: tl.tensor,  # or None for the centers 0, 1, 2, ...
    n_candidates: tl.tensor,
    excluded: tl.tensor,  # or None
) -> Bounds:
    best = tl.full(errors.shape, INF, tl.float32)
    second = best
    labels = tl.zeros(errors.shape, tl.int32)
    for index in tl.range(n_candidates.to(tl.int32), loop_unroll_factor=4):
        center = index if candidates_ptr is None else tl.load(candidates_ptr + index)
        rdists = estimate_rdists(point, points_ptr + center * MAX_FEATURES)
        if excluded is not None:
            rdists = tl.where(excluded == center, INF, rdists)
        labels = tl.where(rdists < best, center, labels)
        second = tl.minimum(second, tl.maximum(best, rdists))
        best = tl.minimum(best, rdists)
    return Bounds(labels, _bound_above(best, errors), bound_below(second, errors))


@jit
def filter_by_differences(
    problem: Problem,
    stale: RowList,  # or None for every sample
    affine: AffineTransform,
    points_ptr: tl.tensor,  # (n_clusters, MAX_FEATURES): the transformed centers
    bound_ptrs: Bounds,
    ambiguous: RowList,
    N_FEATURES: tl.constexpr,
    USE_FLOAT64: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    n_rows = count_rows(stale, problem.n_samples)
    if tl.program_id(0).to(tl.int64) * BLOCK_M < n_rows:
        rows, mask = load_rows(stale, n_rows, tl.program_id(0), BLOCK_M)
        point, errors = load_points(
            problem.rows + rows * N_FEATURES, affine, N_FEATURES, USE_FLOAT64
        )
        excluded = None if problem.excluded is None else tl.load(problem.excluded + rows)
        results = _find_top2(point, errors, points_ptr, None, problem.n_clusters, excluded)
        append_rows(rows, store_bounds(rows, mask, results, bound_ptrs), ambiguous)


@jit
def filter_groups_by_differences(
    problem: Problem,
    grouping: Grouping,
    affine: AffineTransform,
    points_ptr: tl.tensor,
    center_distances_ptr: tl.tensor,  # (n_clusters, n_clusters): lower bounds
    candidates_ptr: tl.tensor,  # (n_programs, n_clusters) scratch memory
    bound_ptrs: Bounds,
    ambiguous: RowList,
    N_FEATURES: tl.constexpr,
    USE_FLOAT64: tl.constexpr,
) -> None:
    """Scan only the centers near the one that a tile's samples were nearest to."""
    candidates_ptr += tl.program_id(0) * problem.n_clusters
    for tile in range(tl.program_id(0), reset_counts(grouping), tl.num_programs(0)):
        anchor, rows, mask = load_tile(tile, grouping)
        point, errors = load_points(
            problem.rows + rows * N_FEATURES, affine, N_FEATURES, USE_FLOAT64
        )
        norms = _bound_above(estimate_rdists(point, points_ptr + anchor * MAX_FEATURES), errors)
        n_candidates, next_distance = list_candidates(
            center_distances_ptr + anchor * problem.n_clusters,
            problem.n_clusters,
            2 * ROUND_UP * tl.max(norms),
            candidates_ptr,
        )
        results = _find_top2(point, errors, points_ptr, candidates_ptr, n_candidates, None)
        lower = tl.minimum(results.lower, (next_distance - norms) * ROUND_DOWN)
        append_rows(
            rows,
            store_bounds(rows, mask, Bounds(results.labels, results.upper, lower), bound_ptrs),
            ambiguous,
        )


@jit
def refine_by_differences(
    problem: Problem,
    ambiguous: RowList,
    affine: AffineTransform,
    points_ptr: tl.tensor,
    bound_ptrs: Bounds,
    N_FEATURES: tl.constexpr,
    USE_FLOAT64: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Take one sample at a time, and compute exact rdists for the tiles that hold a candidate."""
    n_clusters = tl.cast(problem.n_clusters, tl.int32)
    n_rows = count_rows(ambiguous, problem.n_samples)
    for slot in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.load(ambiguous.indices + slot).to(tl.int64)
        x_ptr = problem.rows + row * N_FEATURES
        point, error = load_points(x_ptr, affine, N_FEATURES, USE_FLOAT64)
        upper = tl.load(bound_ptrs.upper + row)
        best = tl.full((BLOCK_N,), INF, tl.float64)
        labels = tl.zeros((BLOCK_N,), tl.int32)
        for start in range(0, n_clusters, BLOCK_N):
            centers = tl.minimum(start + tl.arange(0, BLOCK_N), n_clusters - 1)
            lower = bound_below(estimate_rdists(point, points_ptr + centers * MAX_FEATURES), error)
            if tl.min(lower) <= upper:
                y_ptrs = problem.centers + centers.to(tl.int64) * N_FEATURES
                rdists = compute_rdist(x_ptr, y_ptrs, N_FEATURES, 2)
                if problem.excluded is not None:
                    rdists = tl.where(centers == tl.load(problem.excluded + row), INF, rdists)
                labels = tl.where(rdists < best, centers, labels)
                best = tl.where(rdists < best, rdists, best)
        min_rdist = tl.min(best)
        label = tl.min(tl.where(best == min_rdist, labels, n_clusters))
        tl.debug_barrier()  # every thread must have read `upper`
        store_exact_results(
            row, row >= 0, label, bound_exact_distance(min_rdist, affine.scale), bound_ptrs
        )
