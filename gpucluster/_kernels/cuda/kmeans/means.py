"""Move each center to its cluster's mean, with the operations and order of the portable step."""

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.minkowski import MIN_SQUARABLE
from gpucluster._kernels.cuda.launcher import jit, launch

_MIN_SQUARABLE = tl.constexpr(MIN_SQUARABLE)


def move_centers(
    totals: Array, fixed_point: FixedPoint, centers: Array, is_spherical: bool
) -> tuple[Array, Array, Array]:
    device = get_device(centers)
    xp = device.xp
    n_clusters, n_features = centers.shape
    new_centers = device.empty(centers.shape, centers.dtype)
    squared_shifts = device.empty(n_clusters, xp.float64)
    weights = device.empty(n_clusters, xp.float64)
    num_warps = 1 if n_features <= 96 else 4
    launch(
        _move_centers,
        n_clusters,
        num_warps=num_warps,
        totals_ptr=totals,
        fixed_point=fixed_point,
        centers_ptr=centers,
        n_features=n_features,
        squares_ptr=device.empty(centers.shape, xp.float64) if is_spherical else None,
        new_centers_ptr=new_centers,
        squared_shifts_ptr=squared_shifts,
        weights_ptr=weights,
        BLOCK_K=32 * num_warps,
    )
    return new_centers, squared_shifts, weights


@jit
def _decode_sums(
    ptrs: tl.tensor, mask: tl.tensor, n_features: tl.tensor, fixed_point: FixedPoint
) -> tl.tensor:
    """`FixedPoint.decode` of the values whose first words are at `ptrs`."""
    ptrs += (fixed_point.n_words - 1) * (n_features + 1)
    sums = tl.load(ptrs, mask, 0).to(tl.float64)
    for _ in range(fixed_point.n_words - 1):
        ptrs -= n_features + 1
        sums = sums * (1 / fixed_point.radix) + tl.load(ptrs, mask, 0).to(tl.float64)
    return sums * (1 / fixed_point.scale)


@jit
def _compute_norm(
    totals_ptr: tl.tensor,
    fixed_point: FixedPoint,
    n_features: tl.tensor,
    factor: tl.tensor,
    squares_ptr: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the norm of a cluster's sum times `factor`, adding squares as `sum_rows` does."""
    tl.debug_barrier()
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        mask = features < n_features
        sums = _decode_sums(totals_ptr + features, mask, n_features, fixed_point) * factor
        tl.store(squares_ptr + features, sums * sums, mask)
    n_terms = n_features
    while n_terms > 1:
        tl.debug_barrier()
        n_pairs = n_terms // 2
        for start in range(0, n_pairs, BLOCK_K):
            pairs = start + tl.arange(0, BLOCK_K)
            is_pair = pairs < n_pairs
            ptrs = squares_ptr + pairs
            pair_sums = tl.load(ptrs, is_pair, 0) + tl.load(ptrs + n_pairs, is_pair, 0)
            pair_sums += tl.load(ptrs + 2 * n_pairs, pairs < n_terms % 2, 0)
            tl.store(ptrs, pair_sums, is_pair)
        n_terms = n_pairs
    tl.debug_barrier()
    return tl.sqrt(tl.load(squares_ptr))


@jit
def _move_centers(
    totals_ptr: tl.tensor,  # (n_clusters, n_words, n_features + 1)
    fixed_point: FixedPoint,
    centers_ptr: tl.tensor,  # (n_clusters, n_features)
    n_features: tl.tensor,
    squares_ptr: tl.tensor,  # (n_clusters, n_features) scratch memory, or None unless spherical
    new_centers_ptr: tl.tensor,
    squared_shifts_ptr: tl.tensor,  # (n_clusters,)
    weights_ptr: tl.tensor,  # (n_clusters,)
    BLOCK_K: tl.constexpr,
) -> None:
    cluster = tl.program_id(0).to(tl.int64)
    totals_ptr += cluster * fixed_point.n_words * (n_features + 1)
    weight = _decode_sums(totals_ptr + n_features, cluster >= 0, n_features, fixed_point)
    weight *= 1 / fixed_point.weight_scale
    divisor = weight
    factor = tl.full((), 1, tl.float64)
    if squares_ptr is not None:
        squares_ptr += cluster * n_features
        divisor = _compute_norm(totals_ptr, fixed_point, n_features, factor, squares_ptr, BLOCK_K)
        if divisor < tl.full((), _MIN_SQUARABLE, tl.float64):
            factor = tl.full((), 2.0**700, tl.float64)
            divisor = _compute_norm(
                totals_ptr, fixed_point, n_features, factor, squares_ptr, BLOCK_K
            )
    squared_shifts = tl.zeros((BLOCK_K,), tl.float64)
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        mask = features < n_features
        old = tl.load(centers_ptr + cluster * n_features + features, mask, 0)
        sums = _decode_sums(totals_ptr + features, mask, n_features, fixed_point) * factor
        new = tl.where(divisor > 0, (sums / divisor).to(old.dtype), old)
        tl.store(new_centers_ptr + cluster * n_features + features, new, mask)
        differences = new.to(tl.float64) - old.to(tl.float64)
        squared_shifts += differences * differences
    tl.store(squared_shifts_ptr + cluster, tl.sum(squared_shifts))
    tl.store(weights_ptr + cluster, weight)
