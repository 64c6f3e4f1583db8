"""The nearest center for a tile of samples of one cluster, from products with nearby centers only.

The cluster's center, its *anchor* a, is the origin. That keeps the rounding errors small beside the
distances within a cluster, however far it is from the other clusters.

If it is precise enough, the samples' float16 copy is read in their place. With the notation of
`half`, e = p - h, and a center q,

    |p - q|² = |h - q|² - 2 e·(q - a) + (2 e·(h - a) + |e|²).

The second term is at most 2 r |q - a|. The last is the same for every center, so it widens the
stored bounds but cannot change which is nearest. The points p and q are rounded too, which moves a
distance of at most t by at most s = 2**-23 * (2 g + t), and its square by (2 t + s) * s.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._kernels.cuda.half import HalfRows, HalfTransform
from gpucluster._kernels.cuda.kmeans.grouping import TILE_SIZE, Grouping, load_tile, reset_counts
from gpucluster._kernels.cuda.kmeans.results import (
    MIN_DISTANCE,
    ROUND_DOWN,
    ROUND_UP,
    Problem,
    RowList,
    append_rows,
    list_candidates,
    store_bounds,
)
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.reductions import INF
from gpucluster._kernels.cuda.tiles import (
    FilterConfig,
    cast_scale,
    compute_fp16_scale,
    compute_squared_norms,
    estimate_squared_distances,
)
from gpucluster._kernels.interface import AffineTransform, Bounds

# With larger residuals beside the distances to the anchor, too many samples would be ambiguous.
_MAX_RESIDUAL_RATIO = tl.constexpr(2.0**-8)
# A sample of at most this norm is not clipped, nor is a center within this distance of it.
_MAX_UNCLIPPED = tl.constexpr(2.0**13)


class _Tile(NamedTuple):
    """Samples and centers in one form. The last three fields are 0, 0 and 1 for the originals."""

    row_ptrs: tl.tensor  # (TILE_SIZE,)
    centers_ptr: tl.tensor
    scale: tl.tensor
    residuals: tl.tensor  # r
    magnitudes: tl.tensor  # g
    factor: tl.tensor  # by which scaled distances exceed those of the `AffineTransform`


@jit
def _search_tile(
    tile: _Tile,
    anchor: tl.tensor,
    n_clusters: tl.tensor,
    center_distances_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    FILTER: FilterConfig,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return each sample's label, its two bounds, and whether the label is proven."""
    UNDERFLOW_ERROR: tl.constexpr = MIN_DISTANCE * FILTER.N_FEATURES
    affine = AffineTransform(tile.centers_ptr + anchor * FILTER.N_FEATURES, tile.scale)
    squared_norms = compute_squared_norms(tile.row_ptrs, affine, FILTER)
    norms = tl.sqrt(squared_norms) * (1 + FILTER.NORM_ERROR) + UNDERFLOW_ERROR + tile.residuals
    anchor_distances = (norms + 2.0**-23 * (2 * tile.magnitudes + norms)) / tile.factor * ROUND_UP
    n_candidates, next_distance = list_candidates(
        center_distances_ptr + anchor * n_clusters,
        n_clusters,
        2 * tl.max(anchor_distances),
        candidates_ptr,
    )
    max_squared_norm = tl.max(squared_norms)
    # Squared distances, without the common term. The first two are lower bounds.
    best = tl.full((TILE_SIZE,), INF, tl.float32)
    second = best
    best_upper = best
    labels = tl.zeros((TILE_SIZE,), tl.int32)
    for start in range(0, n_candidates, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        candidates = tl.load(candidates_ptr + tl.minimum(columns, n_candidates - 1))
        y_ptrs = tile.centers_ptr + candidates.to(tl.int64) * FILTER.N_FEATURES
        y_squared_norms = compute_squared_norms(y_ptrs, affine, FILTER)
        y_norms = tl.sqrt(y_squared_norms) * (1 + FILTER.NORM_ERROR) + UNDERFLOW_ERROR
        fp16_scale = compute_fp16_scale(tl.maximum(tl.sqrt(max_squared_norm), tl.max(y_norms)))
        estimates, errors = estimate_squared_distances(
            tile.row_ptrs, squared_norms, y_ptrs, affine, fp16_scale, FILTER
        )
        inverse_scale = tl.div_rn(1.0, fp16_scale)
        estimates *= inverse_scale * inverse_scale
        lengths = norms[:, None] + y_norms[None, :]
        roundings = 2.0**-23 * (2 * tile.magnitudes[:, None] + lengths)
        errors = errors * (inverse_scale * inverse_scale) + (2 * lengths + roundings) * roundings
        errors = tl.fma((tile.residuals * (2 * ROUND_UP))[:, None], y_norms[None, :], errors)
        best_upper = tl.minimum(best_upper, tl.min(estimates + errors, 1))
        rdists = tl.where((columns < n_candidates)[None, :], estimates - errors, INF)
        tile_best = tl.min(rdists, 1)
        tile_labels = tl.min(
            tl.where(rdists == tile_best[:, None], candidates[None, :], 2**31 - 1), 1
        )
        rdists = tl.where(candidates[None, :] == tile_labels[:, None], INF, rdists)
        second = tl.minimum(tl.minimum(second, tl.min(rdists, 1)), tl.maximum(best, tile_best))
        labels = tl.where(tile_best < best, tile_labels, labels)
        best = tl.minimum(best, tile_best)

    common_error = tile.residuals * (2 * ROUND_UP) * norms
    upper = tl.sqrt(tl.maximum(best_upper + common_error, 0)) * ROUND_UP + UNDERFLOW_ERROR
    lower = tl.sqrt(tl.maximum(second - common_error, 0)) * ROUND_DOWN - UNDERFLOW_ERROR
    other_bound = (next_distance - anchor_distances) * ROUND_DOWN
    # The margin keeps distances that underflow, in float32 here or in the exact rdist, ambiguous.
    margin = 4 * (UNDERFLOW_ERROR + tile.factor * MIN_DISTANCE)
    is_proven = second > best_upper + margin * (upper + margin)
    upper = tl.where((tile.magnitudes > 0) & (upper > _MAX_UNCLIPPED), INF, upper / tile.factor)
    is_proven &= upper * ROUND_UP + 2 * MIN_DISTANCE < other_bound
    return labels, upper, tl.minimum(lower / tile.factor, other_bound), is_proven


@jit
def filter_by_anchor(
    problem: Problem,
    grouping: Grouping,
    half_ptrs: HalfRows,
    transform: HalfTransform,
    points_ptr: tl.tensor,  # (n_clusters, N_FEATURES): the centers as float32 points
    center_distances_ptr: tl.tensor,  # (n_clusters, n_clusters): lower bounds between those points
    candidates_ptr: tl.tensor,  # (n_programs, n_clusters) scratch memory
    bound_ptrs: Bounds,
    ambiguous: RowList,
    FILTER: FilterConfig,
    N_PADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    candidates_ptr += tl.program_id(0) * problem.n_clusters
    one = tl.full((), 1, tl.float32)
    zeros = tl.zeros((TILE_SIZE,), tl.float32)
    for index in range(tl.program_id(0), reset_counts(grouping), tl.num_programs(0)):
        anchor, rows, mask = load_tile(index, grouping)
        factor = tl.load(transform.factor)
        residuals = tl.load(half_ptrs.residuals + rows)
        magnitudes = tl.load(half_ptrs.magnitudes + rows)
        radius = tl.max(tl.load(bound_ptrs.upper + rows)) * factor
        max_error = tl.max(
            tl.where(magnitudes < _MAX_UNCLIPPED, residuals + 2.0**-20 * magnitudes, INF)
        )
        if max_error < _MAX_RESIDUAL_RATIO * radius:
            copies = _Tile(
                half_ptrs.rows + rows * N_PADDED, points_ptr, one, residuals, magnitudes, factor
            )
            labels, upper, lower, is_proven = _search_tile(
                copies,
                anchor,
                problem.n_clusters,
                center_distances_ptr,
                candidates_ptr,
                FILTER,
                BLOCK_N,
            )
        else:
            scale = cast_scale(transform.scale, problem.rows, problem.centers)
            row_ptrs = problem.rows + rows * FILTER.N_FEATURES
            originals = _Tile(row_ptrs, problem.centers, scale, zeros, zeros, one)
            labels, upper, lower, is_proven = _search_tile(
                originals,
                anchor,
                problem.n_clusters,
                center_distances_ptr,
                candidates_ptr,
                FILTER,
                BLOCK_N,
            )
        store_bounds(rows, mask, Bounds(labels, upper, lower), bound_ptrs)
        append_rows(rows, mask & ~is_proven, ambiguous)
