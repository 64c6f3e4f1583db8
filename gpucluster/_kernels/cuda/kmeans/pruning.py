"""Prove most labels from the centers' shifts, and sort the other samples by how to search them.

A cluster is *local* if its samples are searched in tiles of their own, among nearby centers only.
"""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.half import (
    HalfRows,
    HalfTransform,
    convert_rows,
    load_points,
    load_transformed,
)
from gpucluster._kernels.cuda.kmeans.differences import (
    MAX_FEATURES,
    bound_below,
    bound_rounding,
    estimate_rdists,
)
from gpucluster._kernels.cuda.kmeans.grouping import Grouping, add_entries
from gpucluster._kernels.cuda.kmeans.products import (
    HalfCenters,
    ProductConfig,
    bound_bias_error,
    bound_distances_below,
    compute_scores,
    load_samples,
)
from gpucluster._kernels.cuda.kmeans.results import (
    MAX_DISTANCE,
    ROUND_DOWN,
    ROUND_UP,
    Problem,
    RowList,
    append_rows,
    bound_exact_distance,
)
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.interface import NEIGHBOR_RADIUS_RATIO, Bounds, CenterShifts

_NEIGHBOR_RADIUS_RATIO = tl.constexpr(NEIGHBOR_RADIUS_RATIO)
_SAMPLES_PER_RADIUS = tl.constexpr(16)
# A local search costs about this many times more for each center that it scans.
_LOCAL_COST = tl.constexpr(6)
# The float16 copy does not resolve a cluster that is this many radii from the origin.
_MAX_RADII_FROM_ORIGIN = tl.constexpr(6)


class Movement(NamedTuple):
    """The input and output of `prepare_centers` when bounds are used."""

    previous_centers: Array
    center_shifts: Array
    # int32 zeros, which receive the bits of each cluster's estimated radius.
    radii: Array


@jit
def prepare_centers(
    problem: Problem,
    n_features: tl.tensor,
    transform: HalfTransform,
    centers: HalfCenters,  # or None
    points_ptr: tl.tensor,  # (n_clusters, MAX_FEATURES) or, with `centers`, of n_features
    movement: Movement,  # or None
    bound_ptrs: Bounds,
    lengths_ptr: tl.tensor,  # (8,): the lengths of lists, which this sets to 0
    USE_FLOAT64: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Transform the centers for the filters, and measure how far each has moved."""
    if tl.program_id(0) == 0:
        tl.store(lengths_ptr + tl.arange(0, 8), 0)
    first = tl.program_id(0).to(tl.int64) * BLOCK_M
    indices = tl.minimum(first + tl.arange(0, BLOCK_M), problem.n_clusters - 1)
    if centers is None:
        features = tl.arange(0, MAX_FEATURES)
        row_ptrs = problem.centers + indices * n_features
        points = load_transformed(
            row_ptrs, features, n_features, transform.origin, transform.scale, USE_FLOAT64
        )
        tl.store(points_ptr + indices[:, None] * MAX_FEATURES + features[None, :], points)
    else:
        half_ptrs = HalfRows(
            centers.rows, centers.squared_norms, centers.residuals, centers.magnitudes
        )
        squared_norms = convert_rows(
            problem.centers, indices, n_features, transform, half_ptrs, USE_FLOAT64, BLOCK_K
        )
        error = bound_bias_error(tl.cdiv(n_features, BLOCK_K) * BLOCK_K)
        tl.store(centers.biases + indices, squared_norms * (0.5 * error - 0.5))
    if movement is not None:
        squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
        for start in range(0, n_features, BLOCK_K):
            columns = start + tl.arange(0, BLOCK_K)[None, :]
            offsets = indices[:, None] * n_features + columns
            new = tl.load(problem.centers + offsets, columns < n_features, 0).to(tl.float64)
            old = tl.load(movement.previous_centers + offsets, columns < n_features, 0).to(
                tl.float64
            )
            squares += (new - old) * (new - old)
            if centers is not None:
                row_ptrs = problem.centers + indices * n_features
                points = load_points(
                    row_ptrs, start + tl.arange(0, BLOCK_K), n_features, transform, USE_FLOAT64
                )
                tl.store(points_ptr + offsets, points, columns < n_features)
        shifts = bound_exact_distance(tl.sum(squares, 1), transform.scale)
        tl.store(movement.center_shifts + indices, shifts)
        # Non-negative floats order as their bits do.
        draws = first * _SAMPLES_PER_RADIUS + tl.arange(0, BLOCK_M * _SAMPLES_PER_RADIUS)
        n_draws = problem.n_clusters * _SAMPLES_PER_RADIUS
        rows = tl.minimum(draws, n_draws - 1) * problem.n_samples // n_draws
        bits = tl.load(bound_ptrs.upper + rows).to(tl.int32, bitcast=True)
        tl.atomic_max(movement.radii + tl.load(bound_ptrs.labels + rows), bits, sem="relaxed")


@jit
def compare_centers(
    n_clusters: tl.tensor,
    transform: HalfTransform,
    centers: HalfCenters,  # or None
    points_ptr: tl.tensor,  # used if `centers` is None
    radii_ptr: tl.tensor,  # `Movement.radii`, which this sets back to 0
    shift_ptrs: CenterShifts,  # `center_shift` is input, and the rest output
    is_local_ptr: tl.tensor,  # (n_clusters,)
    TILE: ProductConfig,  # for points, N_PADDED is n_features
) -> None:
    n_clusters = n_clusters.to(tl.int32)
    indices = tl.minimum(
        tl.program_id(0) * TILE.BLOCK_M + tl.arange(0, TILE.BLOCK_M), n_clusters - 1
    )
    radii = tl.load(radii_ptr + indices).to(tl.float32, bitcast=True)
    is_sampled = radii > 0
    radii += tl.load(shift_ptrs.center_shift + indices)
    neighbor_radii = tl.minimum(radii * _NEIGHBOR_RADIUS_RATIO, MAX_DISTANCE)
    if centers is None:
        point = ()
        for j in tl.static_range(TILE.N_PADDED):
            point += (tl.load(points_ptr + indices * MAX_FEATURES + j)[:, None],)
        errors = bound_rounding(point)
        is_unresolved = indices < 0  # all false
    else:
        half_ptrs = HalfRows(
            centers.rows, centers.squared_norms, centers.residuals, centers.magnitudes
        )
        samples = load_samples(indices.to(tl.int64), half_ptrs, TILE)
        inverse_factor = ROUND_DOWN / tl.load(transform.factor)
        norms = tl.sqrt(samples.squared_norms) * inverse_factor
        is_unresolved = norms > _MAX_RADII_FROM_ORIGIN * radii
    min_distances = tl.full((TILE.BLOCK_M, TILE.BLOCK_N), MAX_DISTANCE, tl.float32)
    other_shifts = tl.zeros_like(min_distances)
    neighbor_shifts = tl.zeros_like(min_distances)
    n_neighbors = tl.zeros(min_distances.shape, tl.int32)
    for start in range(0, n_clusters, TILE.BLOCK_N):
        columns = start + tl.arange(0, TILE.BLOCK_N)
        mask = columns < n_clusters
        if centers is None:
            center_ptrs = points_ptr + tl.minimum(columns, n_clusters - 1)[None, :] * MAX_FEATURES
            distances = bound_below(estimate_rdists(point, center_ptrs), errors)
        else:
            scores = compute_scores(samples, columns, mask, centers, TILE)
            distances = bound_distances_below(
                samples.squared_norms[:, None], scores, samples.norm_error
            )
            distances *= inverse_factor
        row_ptrs = shift_ptrs.center_distances + indices.to(tl.int64)[:, None] * n_clusters
        tl.store(row_ptrs + columns[None, :], distances, mask[None, :])
        is_other = mask[None, :] & (columns[None, :] != indices[:, None])
        is_neighbor = is_other & (distances < neighbor_radii[:, None])
        shifts = tl.load(shift_ptrs.center_shift + columns, mask, 0)[None, :]
        min_distances = tl.where(is_other, tl.minimum(min_distances, distances), min_distances)
        other_shifts = tl.where(is_other, tl.maximum(other_shifts, shifts), other_shifts)
        neighbor_shifts = tl.where(
            is_neighbor, tl.maximum(neighbor_shifts, shifts), neighbor_shifts
        )
        n_neighbors += is_neighbor.to(tl.int32)
    tl.store(shift_ptrs.min_center_distance + indices, tl.min(min_distances, 1))
    tl.store(shift_ptrs.max_other_shift + indices, tl.max(other_shifts, 1))
    tl.store(shift_ptrs.max_neighbor_shift + indices, tl.max(neighbor_shifts, 1))
    tl.store(shift_ptrs.non_neighbor_bound + indices, neighbor_radii)
    is_local = is_unresolved | (tl.sum(n_neighbors, 1) * _LOCAL_COST < n_clusters)
    tl.store(is_local_ptr + indices, is_local & is_sampled)
    tl.debug_barrier()
    tl.store(radii_ptr + indices, 0)


@jit
def update_bounds(
    bound_ptrs: Bounds,  # each (n_samples,)
    shift_ptrs: CenterShifts,
    is_local_ptr: tl.tensor,
    n_samples: tl.tensor,
    stale: RowList,
    grouping: Grouping,  # or None, if no cluster is local
    BLOCK_M: tl.constexpr,
) -> None:
    """Widen the bounds by the center shifts, and list the samples whose bounds then overlap."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = rows < n_samples
    labels = tl.load(bound_ptrs.labels + rows, mask, 0)
    upper = tl.load(bound_ptrs.upper + rows, mask, 0)
    upper = (upper + tl.load(shift_ptrs.center_shift + labels)) * ROUND_UP
    lower = tl.load(bound_ptrs.lower + rows, mask, 0)
    local_bound = tl.minimum(
        lower - tl.load(shift_ptrs.max_neighbor_shift + labels),
        tl.load(shift_ptrs.non_neighbor_bound + labels) - upper,
    )
    global_bound = tl.maximum(
        lower - tl.load(shift_ptrs.max_other_shift + labels),
        tl.load(shift_ptrs.min_center_distance + labels) - upper,
    )
    lower = tl.maximum(tl.maximum(local_bound, global_bound) * ROUND_DOWN, 0)
    is_stale = mask & (upper >= lower)
    tl.store(bound_ptrs.upper + rows, upper, mask)
    tl.store(bound_ptrs.lower + rows, lower, mask)
    if grouping is not None:
        is_local = is_stale & tl.load(is_local_ptr + labels)
        add_entries(rows, labels, is_local, grouping)
        is_stale &= ~is_local
    append_rows(rows, is_stale, stale)
