"""The M-step's sums. Each program sums a range of tiles; the ranges are then added in order."""

import triton.language as tl

from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.mixture.expectation import Basis, Scratch
from gpucluster._kernels.cuda.mixture.products import (
    TILE_SAMPLES,
    accumulate_product,
    make_accumulators,
    make_monomials,
    merge_accumulators,
)


@jit
def sum_moments(
    basis: Basis,
    scratch: Scratch,
    out_ptr: tl.tensor,  # (n_ranges, n_components, n_padded_monomials) float64
    n_tiles: tl.tensor,
    tiles_per_range: tl.tensor,
    USE_DIGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # monomials
    BLOCK_N: tl.constexpr,  # components
    BLOCK_K: tl.constexpr,  # samples
) -> None:
    # Programs that read the same tiles are adjacent, so that they share them in cache.
    n_monomial_blocks = tl.cdiv(basis.n_padded_monomials, BLOCK_M).to(tl.int32)
    n_component_blocks = tl.cdiv(basis.n_components, BLOCK_N).to(tl.int32)
    indices = tl.program_id(0) % n_monomial_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    block_index = tl.program_id(0) // n_monomial_blocks
    components = (block_index % n_component_blocks * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    range_index = block_index // n_component_blocks
    is_monomial = indices < basis.n_padded_monomials
    is_component = components < basis.n_components
    samples = tl.arange(0, BLOCK_K)
    left = tl.load(basis.pairs + indices, is_monomial, 0)
    right = tl.load(basis.pairs + basis.n_padded_monomials + indices, is_monomial, 0)
    left_offsets = left[None, :] * TILE_SAMPLES + samples[:, None]
    right_offsets = right[None, :] * TILE_SAMPLES + samples[:, None]
    component_offsets = tl.where(is_component, components, 0) * TILE_SAMPLES + samples[None, :]
    accumulators = make_accumulators(BLOCK_N, BLOCK_M, USE_DIGITS)
    first_tile = range_index * tiles_per_range
    stop_tile = tl.minimum(first_tile + tiles_per_range, n_tiles)
    for start in range(first_tile * TILE_SAMPLES, stop_tile * TILE_SAMPLES, BLOCK_K):
        # In this form, Triton infers that the loads are aligned.
        tile_start = tl.cast(start, tl.int64) // TILE_SAMPLES * TILE_SAMPLES
        offset = (start - tile_start) // BLOCK_K * BLOCK_K
        factors_ptr = scratch.factors + (tile_start * basis.n_factors + offset)
        tile_ptr = scratch.responsibilities + (tile_start * basis.n_components + offset)
        monomials = make_monomials(
            tl.load(factors_ptr + left_offsets), tl.load(factors_ptr + right_offsets), USE_DIGITS
        )
        responsibilities = tl.load(tile_ptr + component_offsets)
        accumulators = accumulate_product(responsibilities, monomials, accumulators, USE_DIGITS)
    rows = range_index * basis.n_components + components
    tl.store(
        out_ptr + rows * basis.n_padded_monomials + indices[None, :],
        merge_accumulators(accumulators, USE_DIGITS).to(tl.float64),
        is_component & is_monomial[None, :],
    )


@jit
def add_partial_sums(
    moments_ptr: tl.tensor,  # (n_ranges, n_moments)
    log_likelihoods_ptr: tl.tensor,  # (n_log_likelihoods,)
    totals_ptr: tl.tensor,  # (n_moments + 1,)
    n_ranges: tl.tensor,
    n_moments: tl.tensor,
    n_log_likelihoods: tl.tensor,
    n_initialized: tl.tensor,  # 0 to overwrite the totals; their number to add to them
    BLOCK: tl.constexpr,
) -> None:
    """Program 0 sums the log-likelihoods, and each other program BLOCK moments."""
    rows = tl.arange(0, 16)[:, None]
    columns = tl.arange(0, BLOCK)
    sums = tl.zeros((16, BLOCK), tl.float64)
    if tl.program_id(0) == 0:
        for start in range(0, n_log_likelihoods, 16 * BLOCK):
            tiles = start + rows * BLOCK + columns[None, :]
            sums += tl.load(log_likelihoods_ptr + tiles, tiles < n_log_likelihoods, 0)
        total = tl.sum(sums) + tl.load(totals_ptr + n_moments, n_initialized > 0, 0)
        tl.debug_barrier()  # every thread loads the total
        tl.store(totals_ptr + n_moments, total)
    else:
        indices = (tl.program_id(0) - 1).to(tl.int64) * BLOCK + columns
        mask = indices < n_moments
        for start in range(0, n_ranges, 16):
            ptrs = moments_ptr + (start + rows) * n_moments + indices[None, :]
            sums += tl.load(ptrs, mask[None, :] & (start + rows < n_ranges), 0)
        totals = tl.sum(sums, 0) + tl.load(
            totals_ptr + indices, mask & (indices < n_initialized), 0
        )
        tl.debug_barrier()
        tl.store(totals_ptr + indices, totals, mask)
