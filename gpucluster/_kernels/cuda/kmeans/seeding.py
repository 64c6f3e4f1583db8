"""The pairs in which a candidate center is nearer to a sample than the sample's limit."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.lists import collect_on_host, find_lowest_bit, reserve_slots
from gpucluster._kernels.cuda.reductions import compute_rdist_coalesced, reduce_any
from gpucluster._kernels.cuda.tile_sizes import get_tile_size
from gpucluster._kernels.cuda.tiles import (
    FilterConfig,
    cast_scale,
    compute_fp16_scale,
    compute_squared_norms,
    estimate_squared_distances,
    make_filter_config,
)
from gpucluster._kernels.interface import AffineTransform

# A round of seeding finds about as many pairs for each sample as it has trials for each center.
_PAIRS_PER_SAMPLE = 24


class _Pairs(NamedTuple):
    length: Array  # (1,)
    capacity: int
    trials: Array  # indices into the candidates
    samples: Array
    rdists: Array


def find_near_pairs(
    rows: Array, candidates: Array, radii: Array, affine: AffineTransform
) -> list[Array] | None:
    if not affine.fits_float32:
        return None
    device = get_device(rows)
    xp = device.xp
    n_samples, n_features = rows.shape
    tile = get_tile_size("seeding", rows.itemsize)
    candidates = device.put(candidates)
    radii = device.put(radii)

    def fill_pairs(*fields: Array) -> None:
        pairs = _Pairs(*fields)
        launch(
            _filter_pairs,
            triton.cdiv(n_samples, tile.block_m),
            num_warps=tile.num_warps,
            rows_ptr=rows,
            n_samples=n_samples,
            candidates_ptr=candidates,
            n_candidates=candidates.shape[0],
            radii_ptr=radii,
            affine=affine,
            pairs=pairs,
            FILTER=make_filter_config(n_features, tile.block_k, split=True),
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
        )
        launch(
            _refine_pairs,
            min(triton.cdiv(pairs.capacity, 128), 2048),
            rows_ptr=rows,
            candidates_ptr=candidates,
            pairs=pairs,
            N_FEATURES=n_features,
            BLOCK_M=128,
        )

    capacity = n_samples * min(candidates.shape[0], _PAIRS_PER_SAMPLE)
    return collect_on_host(
        device, (xp.int32, xp.int32, xp.float64), capacity, fill_pairs, capacity // 3
    )


@jit
def _filter_pairs(
    rows_ptr: tl.tensor,  # (n_samples, N_FEATURES)
    n_samples: tl.tensor,
    candidates_ptr: tl.tensor,  # (n_candidates,): indices of rows
    n_candidates: tl.tensor,
    radii_ptr: tl.tensor,  # (n_samples,) float32, after the transform
    affine: AffineTransform,
    pairs: _Pairs,
    FILTER: FilterConfig,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    samples = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_sample = samples < n_samples
    x_ptrs = rows_ptr + tl.minimum(samples, n_samples - 1) * FILTER.N_FEATURES
    radii = tl.load(radii_ptr + samples, is_sample, 0)
    affine = AffineTransform(affine.origin, cast_scale(affine.scale, rows_ptr, rows_ptr))
    x_squared_norms = compute_squared_norms(x_ptrs, affine, FILTER)
    for start in range(0, n_candidates.to(tl.int32), BLOCK_N):
        offsets = tl.arange(0, BLOCK_N)
        candidates = tl.load(candidates_ptr + tl.minimum(start + offsets, n_candidates - 1))
        y_ptrs = rows_ptr + candidates * FILTER.N_FEATURES
        y_squared_norms = compute_squared_norms(y_ptrs, affine, FILTER)
        max_squared_norm = tl.maximum(tl.max(x_squared_norms), tl.max(y_squared_norms))
        fp16_scale = compute_fp16_scale(tl.sqrt(max_squared_norm))
        estimates, errors = estimate_squared_distances(
            x_ptrs, x_squared_norms, y_ptrs, affine, fp16_scale, FILTER
        )
        limits = radii * fp16_scale
        is_near = estimates - errors <= (limits * limits)[:, None]
        is_near &= is_sample[:, None] & (start + offsets < n_candidates)[None, :]
        bits = tl.sum(tl.where(is_near, 1 << offsets[None, :], 0), 1)
        while reduce_any(bits != 0):
            slots = reserve_slots(bits != 0, pairs.length)
            mask = (bits != 0) & (slots < pairs.capacity)
            tl.store(pairs.trials + slots, start + find_lowest_bit(bits), mask)
            tl.store(pairs.samples + slots, samples, mask)
            bits &= bits - 1


@jit
def _refine_pairs(
    rows_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    pairs: _Pairs,
    N_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    n_pairs = tl.minimum(tl.load(pairs.length), pairs.capacity)
    for start in range(tl.program_id(0) * BLOCK_M, n_pairs, tl.num_programs(0) * BLOCK_M):
        slots = tl.minimum(start + tl.arange(0, BLOCK_M), n_pairs - 1)
        x_ptrs = rows_ptr + tl.load(pairs.samples + slots).to(tl.int64) * N_FEATURES
        y_ptrs = rows_ptr + tl.load(candidates_ptr + tl.load(pairs.trials + slots)) * N_FEATURES
        tl.store(pairs.rdists + slots, compute_rdist_coalesced(x_ptrs, y_ptrs, N_FEATURES, 2))
