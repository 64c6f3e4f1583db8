"""One round of Ward's merges, with one synchronization."""

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._kernels.cluster_state import ClusterState
from gpucluster._kernels.cuda.launcher import jit, launch

_BLOCK_SIZE = tl.constexpr(512)
_TILE_VALUES = 1024
# The low half of a running sum counts the pairs' second clusters, and the high half their first.
_HALF_BITS = tl.constexpr(32)


def merge_reciprocal_pairs(
    means: Array, clusters: ClusterState, is_ward: bool
) -> tuple[Array, ClusterState, tuple[Array, ...]] | None:
    """Decline for variances, which must be summed in the order of the array operations."""
    n_clusters, n_features = means.shape
    if not is_ward or n_clusters >= 2**_HALF_BITS.value:
        return None
    device = get_device(means)
    xp = device.xp
    flags = device.empty(n_clusters, xp.int64)
    launch(
        _flag_pairs,
        triton.cdiv(n_clusters, _BLOCK_SIZE.value),
        neighbors_ptr=clusters.neighbors,
        n_clusters=n_clusters,
        flags_ptr=flags,
    )
    running_sums = xp.cumsum(flags)
    new_means = device.empty(means.shape, means.dtype)
    new_clusters = ClusterState(*(device.empty(n_clusters, field.dtype) for field in clusters))
    merges = device.empty((1 + n_clusters // 2, 3), xp.int64)
    block_k = min(max(triton.next_power_of_2(n_features), 4), 32)
    launch(
        _merge_pairs,
        triton.cdiv(n_clusters, _TILE_VALUES // block_k),
        means_ptr=means,
        cluster_ptrs=clusters,
        n_clusters=n_clusters,
        n_features=n_features,
        running_sums_ptr=running_sums,
        new_means_ptr=new_means,
        new_cluster_ptrs=new_clusters,
        merges_ptr=merges,
        BLOCK_M=_TILE_VALUES // block_k,
        BLOCK_K=block_k,
    )
    merges = to_host(merges)
    n_merges = int(merges[0, 0])
    lefts, rights, heights = merges[1 : 1 + n_merges].T.copy()
    n_kept = n_clusters - n_merges
    return (
        new_means[:n_kept],
        ClusterState(*(field[:n_kept] for field in new_clusters)),
        (lefts, rights, heights.view(float)),
    )


@jit
def _flag_pairs(neighbors_ptr: tl.tensor, n_clusters: tl.tensor, flags_ptr: tl.tensor) -> None:
    indices = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    neighbors = tl.load(neighbors_ptr + indices, indices < n_clusters, 0)
    is_paired = tl.load(neighbors_ptr + neighbors) == indices
    flags = is_paired.to(tl.int64) << tl.where(indices < neighbors, _HALF_BITS, 0)
    tl.store(flags_ptr + indices, flags, indices < n_clusters)


@jit
def _get_new_indices(running_sums_ptr: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return indices - (tl.load(running_sums_ptr + indices) & (2**_HALF_BITS - 1))


@jit
def _merge_pairs(
    means_ptr: tl.tensor,
    cluster_ptrs: ClusterState,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    running_sums_ptr: tl.tensor,
    new_means_ptr: tl.tensor,
    new_cluster_ptrs: ClusterState,
    merges_ptr: tl.tensor,  # a row with their number, then the two sample ids and the height's bits
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    p = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = p < n_clusters
    p = tl.minimum(p, n_clusters - 1)
    q = tl.load(cluster_ptrs.neighbors + p)
    neighbors_of_q = tl.load(cluster_ptrs.neighbors + q)
    is_merged = mask & (neighbors_of_q == p) & (p < q)
    is_kept = is_merged | (mask & (neighbors_of_q != p))
    sample_ids = tl.load(cluster_ptrs.sample_ids + p)
    min_scores = tl.load(cluster_ptrs.min_scores + p)
    counts = tl.load(running_sums_ptr + p) >> _HALF_BITS
    merge_ptrs = merges_ptr + 3 * counts
    tl.store(merge_ptrs, sample_ids, is_merged)
    tl.store(merge_ptrs + 1, tl.load(cluster_ptrs.sample_ids + q), is_merged)
    tl.store(merge_ptrs + 2, min_scores.to(tl.int64, bitcast=True), is_merged)
    if tl.program_id(0) == 0:
        tl.store(merges_ptr, tl.load(running_sums_ptr + n_clusters - 1) >> _HALF_BITS)

    added_sizes = tl.load(cluster_ptrs.sizes + q, is_merged, 0)
    sizes = tl.load(cluster_ptrs.sizes + p) + added_sizes
    is_q_paired = tl.load(cluster_ptrs.neighbors + neighbors_of_q) == q
    neighbors = tl.where(is_q_paired, -1, _get_new_indices(running_sums_ptr, q))
    outputs = _get_new_indices(running_sums_ptr, p)
    tl.store(new_cluster_ptrs.sample_ids + outputs, sample_ids, is_kept)
    tl.store(new_cluster_ptrs.sizes + outputs, sizes, is_kept)
    tl.store(new_cluster_ptrs.penalties + outputs, -0.5 / sizes, is_kept)
    tl.store(new_cluster_ptrs.neighbors + outputs, neighbors, is_kept)
    tl.store(new_cluster_ptrs.min_scores + outputs, min_scores, is_kept)
    weights = (added_sizes / sizes)[:, None]
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)[None, :]
        is_stored = is_kept[:, None] & (features < n_features)
        is_updated = is_stored & is_merged[:, None]
        values = tl.load(means_ptr + p[:, None] * n_features + features, is_stored, 0)
        others = tl.load(means_ptr + q[:, None] * n_features + features, is_updated, 0)
        values = tl.where(is_updated, values + weights * (others - values), values)
        tl.store(new_means_ptr + outputs[:, None] * n_features + features, values, is_stored)
