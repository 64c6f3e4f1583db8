"""The nearest center from float16 products with every center, for many features.

With the points p (a sample) and q (a center), and the residuals r and magnitudes g of `half`:

    score = h·h' + a * g' - (1 - δ) |q|² / 2,   a = r + (RESIDUAL_RATIO + ε) * g,   δ = ε + η

where ε is `bound_dot_error` and η is `bound_norm_error`. The terms in a and δ cover the rounding of
both rows to float16 and the truncation of the sum, which starts from the other two terms. So

    (1 - η) |p|² - 2 * score  <=  d²  <=  (1 + η) |p|² - 2 * score + 4 * a * g' + 2 * δ |q|².

Each center has its own error term, so that a distant one does not widen the others' bounds.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.half import (
    MIN_CLIPPED_SQUARED_NORM,
    RESIDUAL_RATIO,
    HalfRows,
    HalfTransform,
    bound_dot_error,
    bound_norm_error,
)
from gpucluster._kernels.cuda.kmeans.results import (
    ROUND_UP,
    Problem,
    RowList,
    append_rows,
    bound_exact_distance,
    count_rows,
    load_rows,
    store_bounds,
    store_exact_results,
)
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.lists import find_lowest_bit
from gpucluster._kernels.cuda.reductions import INF, compute_rdist_coalesced, reduce_any
from gpucluster._kernels.interface import Bounds

# A sample's candidates are the bits of an int32 in each tile. They are refined once there are
# _MIN_REFINED, which lowers the threshold for the remaining tiles.
_BITS = tl.constexpr(32)
_MIN_REFINED = tl.constexpr(8)
MAX_CANDIDATES = tl.constexpr(_BITS + _MIN_REFINED)


class ProductConfig(NamedTuple):
    N_PADDED: int
    BLOCK_M: int  # samples
    BLOCK_N: int  # centers
    BLOCK_K: int  # features; if it is N_PADDED, the samples are loaded once


class HalfCenters(NamedTuple):
    rows: Array
    squared_norms: Array
    residuals: Array
    magnitudes: Array
    biases: Array  # -(1 - δ) |q|² / 2


class _Samples(NamedTuple):
    """A tile of float16 samples."""

    row_ptrs: tl.tensor  # (M,)
    first_block: tl.tensor  # (M, BLOCK_K)
    squared_norms: tl.tensor
    error_factors: tl.tensor  # a
    norm_error: tl.tensor  # η


@jit
def bound_bias_error(n_padded: tl.tensor) -> tl.tensor:
    """Return δ."""
    return bound_dot_error(n_padded) + bound_norm_error(n_padded)


@jit
def load_samples(rows: tl.tensor, half_ptrs: HalfRows, TILE: ProductConfig) -> _Samples:
    n_padded = tl.full((), TILE.N_PADDED, tl.int32)
    row_ptrs = half_ptrs.rows + rows * TILE.N_PADDED
    ratio = RESIDUAL_RATIO + bound_dot_error(n_padded)
    factors = tl.load(half_ptrs.residuals + rows) + ratio * tl.load(half_ptrs.magnitudes + rows)
    return _Samples(
        row_ptrs=row_ptrs,
        first_block=tl.load(row_ptrs[:, None] + tl.arange(0, TILE.BLOCK_K)[None, :]),
        squared_norms=tl.load(half_ptrs.squared_norms + rows),
        # The sum also truncates the term a * g' itself.
        error_factors=factors * (1 + 2 * bound_dot_error(n_padded)),
        norm_error=bound_norm_error(n_padded),
    )


@jit
def compute_scores(
    samples: _Samples,
    columns: tl.tensor,
    mask: tl.tensor,
    centers: HalfCenters,
    TILE: ProductConfig,
) -> tl.tensor:
    """Return the (M, N) scores of the centers `columns`; minus infinity outside `mask`."""
    magnitudes = tl.load(centers.magnitudes + columns, mask, 0)[None, :]
    biases = tl.load(centers.biases + columns, mask, -INF)[None, :]
    scores = tl.fma(samples.error_factors[:, None], magnitudes, biases)
    features = tl.arange(0, TILE.BLOCK_K)
    center_ptrs = centers.rows + columns.to(tl.int64)[None, :] * TILE.N_PADDED + features[:, None]
    if TILE.BLOCK_K == TILE.N_PADDED:
        scores = tl.dot(samples.first_block, tl.load(center_ptrs, mask[None, :], 0), scores)
    else:
        sample_ptrs = samples.row_ptrs[:, None] + features[None, :]
        for start in range(0, TILE.N_PADDED, TILE.BLOCK_K):
            block = tl.load(center_ptrs + start, mask[None, :], 0)
            scores = tl.dot(tl.load(sample_ptrs + start), block, scores)
    return scores


@jit
def bound_distances_below(
    squared_norms: tl.tensor, scores: tl.tensor, error: tl.tensor
) -> tl.tensor:
    return tl.sqrt(tl.maximum(squared_norms * (1 - error) - 2 * scores, 0))


@jit
def filter_by_products(
    problem: Problem,
    stale: RowList,  # or None for every sample
    half_ptrs: HalfRows,
    centers: HalfCenters,
    transform: HalfTransform,
    bound_ptrs: Bounds,
    ambiguous: RowList,
    TILE: ProductConfig,
) -> None:
    """Find each sample's two best scores with two maxima for each score, and no index.

    One maximum is along each tile, and the other across tiles. The best tile and the best column
    locate the best center. The second best is in another tile or in another column.
    """
    n_rows = count_rows(stale, problem.n_samples)
    if tl.program_id(0).to(tl.int64) * TILE.BLOCK_M < n_rows:
        rows, mask = load_rows(stale, n_rows, tl.program_id(0), TILE.BLOCK_M)
        samples = load_samples(rows, half_ptrs, TILE)
        n_clusters = tl.cast(problem.n_clusters, tl.int32)
        offsets = tl.arange(0, TILE.BLOCK_N)
        best = tl.full((TILE.BLOCK_M,), -INF, tl.float32)
        second = best
        best_start = tl.zeros((TILE.BLOCK_M,), tl.int32)
        column_best = tl.full((TILE.BLOCK_M, TILE.BLOCK_N), -INF, tl.float32)
        if problem.excluded is not None:
            excluded = tl.load(problem.excluded + rows)[:, None]
        for start in range(0, n_clusters, TILE.BLOCK_N):
            columns = start + offsets
            scores = compute_scores(samples, columns, columns < n_clusters, centers, TILE)
            if problem.excluded is not None:
                scores = tl.where(columns[None, :] == excluded, -INF, scores)
            column_best = tl.maximum(column_best, scores)
            tile_best = tl.max(scores, 1)
            best_start = tl.where(tile_best > best, start, best_start)
            second = tl.maximum(second, tl.minimum(best, tile_best))
            best = tl.maximum(best, tile_best)
        column = tl.min(tl.where(column_best == best[:, None], offsets[None, :], TILE.BLOCK_N), 1)
        others = tl.where(offsets[None, :] == column[:, None], -INF, column_best)
        second = tl.maximum(second, tl.max(others, 1))
        # If the best scores tie, this can be neither center, but then the sample is ambiguous.
        labels = tl.minimum(best_start + column, n_clusters - 1)

        center_norms = tl.load(centers.squared_norms + labels)
        errors = 4 * samples.error_factors * tl.load(centers.magnitudes + labels)
        errors += 2 * bound_bias_error(tl.full((), TILE.N_PADDED, tl.int32)) * center_norms
        upper = samples.squared_norms * (1 + samples.norm_error) - 2 * best + errors
        is_clipped = tl.maximum(samples.squared_norms, center_norms) >= MIN_CLIPPED_SQUARED_NORM
        upper = tl.where(is_clipped | (second == best), INF, tl.sqrt(tl.maximum(upper, 0)))
        lower = bound_distances_below(samples.squared_norms, second, samples.norm_error)
        factor = tl.load(transform.factor)
        results = Bounds(labels, upper / factor, lower / factor)
        append_rows(rows, store_bounds(rows, mask, results, bound_ptrs), ambiguous)


@jit
def refine_by_products(
    problem: Problem,
    ambiguous: RowList,
    half_ptrs: HalfRows,
    centers: HalfCenters,
    transform: HalfTransform,
    bound_ptrs: Bounds,
    candidates_ptr: tl.tensor,  # (n_programs, MAX_CANDIDATES, BLOCK_M) scratch memory
    N_FEATURES: tl.constexpr,
    TILE: ProductConfig,  # BLOCK_N is 32
) -> None:
    """Compute the exact rdist to the labeled center, and to each whose score could beat it."""
    n_rows = count_rows(ambiguous, problem.n_samples)
    n_clusters = tl.cast(problem.n_clusters, tl.int32)
    candidates_ptr += tl.program_id(0) * (MAX_CANDIDATES * TILE.BLOCK_M)
    candidate_ptrs = candidates_ptr + tl.arange(0, TILE.BLOCK_M)
    offsets = tl.arange(0, _BITS)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, TILE.BLOCK_M), tl.num_programs(0)):
        rows, mask = load_rows(ambiguous, n_rows, tile, TILE.BLOCK_M)
        samples = load_samples(rows, half_ptrs, TILE)
        first_labels = tl.load(bound_ptrs.labels + rows)
        excluded = first_labels
        if problem.excluded is not None:
            excluded = tl.load(problem.excluded + rows)
            first_labels = tl.where(
                first_labels == excluded, (excluded + 1) % n_clusters, first_labels
            )
        tl.debug_barrier()
        tl.store(candidate_ptrs, first_labels)
        n_candidates = tl.full((TILE.BLOCK_M,), 1, tl.int32)
        max_candidates = tl.full((), 1, tl.int32)
        labels = first_labels
        best = tl.full((TILE.BLOCK_M,), INF, tl.float64)
        upper = tl.zeros((TILE.BLOCK_M,), tl.float32)
        start = tl.zeros((), tl.int32)
        while max_candidates > 0:
            tl.debug_barrier()
            for slot in range(max_candidates):
                is_listed = slot < n_candidates
                candidates = tl.load(candidate_ptrs + slot * TILE.BLOCK_M, is_listed, 0)
                y_ptrs = problem.centers + candidates.to(tl.int64) * N_FEATURES
                x_ptrs = problem.rows + rows * N_FEATURES
                rdists = compute_rdist_coalesced(x_ptrs, y_ptrs, N_FEATURES, 2)
                is_better = (rdists < best) | ((rdists == best) & (candidates < labels))
                labels = tl.where(is_listed & is_better, candidates, labels)
                best = tl.where(is_listed & is_better, rdists, best)
            tl.debug_barrier()
            upper = bound_exact_distance(best, transform.scale)
            radii = upper * tl.load(transform.factor) * ROUND_UP
            thresholds = (samples.squared_norms * (1 - samples.norm_error) - radii * radii) * 0.5
            # A finite threshold excludes the columns past the last center.
            thresholds = tl.where(mask, tl.maximum(thresholds, -3e38), INF)
            n_candidates = tl.zeros_like(n_candidates)
            max_candidates = tl.zeros_like(max_candidates)
            while (start < n_clusters) & (max_candidates < _MIN_REFINED):
                columns = start + offsets
                scores = compute_scores(samples, columns, columns < n_clusters, centers, TILE)
                bits = tl.sum(tl.where(scores >= thresholds[:, None], 1 << offsets[None, :], 0), 1)
                bits = _clear_bit(_clear_bit(bits, first_labels - start), excluded - start)
                while reduce_any(bits != 0):
                    slot_ptrs = candidate_ptrs + n_candidates * TILE.BLOCK_M
                    tl.store(slot_ptrs, start + find_lowest_bit(bits), bits != 0)
                    n_candidates += (bits != 0).to(tl.int32)
                    max_candidates = tl.max(n_candidates)
                    bits &= bits - 1
                start += _BITS
        store_exact_results(rows, mask, labels, upper, bound_ptrs)


@jit
def _clear_bit(bits: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.where((index >= 0) & (index < _BITS), bits & ~(1 << (index & (_BITS - 1))), bits)
