"""The E-step. A program computes the responsibilities of one tile of samples.

Its stages exchange values through the tile's part of the scratch arrays, which stays in cache.
With USE_DIGITS, log-densities are in base 2, and are integers with `fraction_bits`.
"""

from typing import NamedTuple

import numpy as np
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.cuda.mixture.products import (
    TILE_SAMPLES,
    accumulate_product,
    encode_responsibilities,
    make_accumulators,
    make_monomials,
    merge_accumulators,
)

_TABLE_BITS = tl.constexpr(12)
POWERS_OF_TWO = np.exp2(-np.arange(2**_TABLE_BITS.value) / 2**_TABLE_BITS.value)
# The relative error of the quadratic between the table's entries.
EXPONENTIAL_ERROR = 1e-12
_MAX_EXPONENT = tl.constexpr(1020)
# Components or features that a thread loads at once.
_UNROLL = tl.constexpr(4)


class Basis(NamedTuple):
    """The monomials. Factor 0 is `scales[0]`; factor j + 1 is `(x - origin)[j] * scales[j + 1]`."""

    transform: Array  # (2, n_factors) float64: -1 and the origin; the scales
    pairs: Array  # (2, n_padded_monomials) int32: the factors of each monomial
    n_factors: int
    n_padded_monomials: int
    n_components: int


class Densities(NamedTuple):
    coefficients: Array  # (n_padded_components, n_padded_monomials): float64, or words
    powers_of_two: Array | None = None
    fraction_bits: int = 0
    unit: float = 1.0  # of a log-density, in natural logarithms


class Scratch(NamedTuple):
    factors: Array  # (n_tiles, n_factors, TILE_SAMPLES) float64
    # (n_tiles, n_components, TILE_SAMPLES): the results of `encode_responsibilities`
    responsibilities: Array
    totals: Array  # (n_tiles * TILE_SAMPLES,) float64


class Outputs(NamedTuple):
    """The results to store. If all are None but the first, responsibilities go to the scratch."""

    tile_log_likelihoods: Array | None = None  # (n_tiles,)
    log_likelihoods: Array | None = None  # (n_samples,)
    labels: Array | None = None  # (n_samples,) int64
    probabilities: Array | None = None  # (n_samples, n_components)


@jit
def _store_factors(
    x_ptr: tl.tensor, samples: tl.tensor, basis: Basis, factors_ptr: tl.tensor
) -> None:
    for start in range(0, basis.n_factors, _UNROLL):
        indices = (start + tl.arange(0, _UNROLL))[:, None]
        mask = indices < basis.n_factors
        x_ptrs = x_ptr + samples[None, :] * (basis.n_factors - 1) + (indices - 1)
        values = tl.load(x_ptrs, mask & (indices > 0), 0).to(tl.float64)
        values -= tl.load(basis.transform + indices, mask, 0)
        values *= tl.load(basis.transform + basis.n_factors + indices, mask, 0)
        tl.store(_point_to_rows(factors_ptr, indices), values, mask)


@jit
def _point_to_rows(tile_ptr: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tile_ptr + indices * TILE_SAMPLES + tl.arange(0, TILE_SAMPLES)[None, :]


@jit
def _store_log_densities(
    basis: Basis,
    coefficients_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    out_ptr: tl.tensor,
    USE_DIGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    n_monomials = tl.cast(basis.n_padded_monomials, tl.int32) // BLOCK_K * BLOCK_K
    for first_component in range(0, tl.cast(basis.n_components, tl.int32), BLOCK_N):
        components = (first_component + tl.arange(0, BLOCK_N))[:, None]
        row_ptrs = coefficients_ptr + components.to(tl.int64) * n_monomials
        for first_sample in range(0, TILE_SAMPLES, BLOCK_M):
            samples = (first_sample + tl.arange(0, BLOCK_M))[None, :]
            accumulators = make_accumulators(BLOCK_N, BLOCK_M, USE_DIGITS)
            for start in range(0, n_monomials, BLOCK_K):
                indices = start + tl.arange(0, BLOCK_K)
                left = tl.load(basis.pairs + indices)[:, None] * TILE_SAMPLES
                right = tl.load(basis.pairs + n_monomials + indices)[:, None] * TILE_SAMPLES
                monomials = make_monomials(
                    tl.load(factors_ptr + left + samples),
                    tl.load(factors_ptr + right + samples),
                    USE_DIGITS,
                )
                coefficients = tl.load(row_ptrs + indices[None, :])
                accumulators = accumulate_product(coefficients, monomials, accumulators, USE_DIGITS)
            tl.store(
                out_ptr + components * TILE_SAMPLES + samples,
                merge_accumulators(accumulators, USE_DIGITS),
                components < basis.n_components,
            )


@jit
def _compute_density_ratios(
    differences: tl.tensor, densities: Densities, USE_DIGITS: tl.constexpr
) -> tl.tensor:
    """Return the float64 exponentials of `-differences`, which are non-positive log-densities."""
    if USE_DIGITS:
        # A table and a quadratic take a fifth of the float64 operations of `exp`.
        remainder_bits = densities.fraction_bits - _TABLE_BITS
        steps = differences >> remainder_bits
        remainders = (differences - (steps << remainder_bits)).to(tl.float64)
        powers = tl.load(densities.powers_of_two + (steps & (2**_TABLE_BITS - 1)))
        slopes = tl.fma(remainders, densities.unit * densities.unit * 0.5, -densities.unit)
        powers *= tl.fma(remainders, slopes, tl.full((), 1, tl.float64))
        exponents = steps >> _TABLE_BITS
        bits = powers.to(tl.int64, bitcast=True) - (exponents << 52)
        ratios = tl.where(exponents < _MAX_EXPONENT, bits, 0).to(tl.float64, bitcast=True)
    else:
        ratios = tl.exp(-differences)
    return ratios


@jit
def _get_components(start: tl.tensor, basis: Basis) -> tl.tensor:
    """Return a column of components, in which the last component repeats."""
    return tl.minimum(start + tl.arange(0, _UNROLL), tl.cast(basis.n_components, tl.int32) - 1)[
        :, None
    ]


@jit
def _find_maxima(tile_ptr: tl.tensor, basis: Basis) -> tl.tuple:
    """Return each sample's maximum log-density, and the first component that has it."""
    labels = _get_components(0, basis) + tl.zeros((_UNROLL, TILE_SAMPLES), tl.int32)
    maxima = tl.load(_point_to_rows(tile_ptr, _get_components(0, basis)))
    for start in range(_UNROLL, tl.cast(basis.n_components, tl.int32), _UNROLL):
        components = _get_components(start, basis)
        values = tl.load(_point_to_rows(tile_ptr, components))
        labels = tl.where(values > maxima, components, labels)
        maxima = tl.maximum(maxima, values)
    maximum = tl.max(maxima, 0)
    last_component = tl.cast(basis.n_components, tl.int32) - 1
    return maximum, tl.min(tl.where(maxima < maximum[None, :], last_component, labels), 0)


@jit
def _replace_with_ratios(
    tile_ptr: tl.tensor,
    maxima: tl.tensor,
    basis: Basis,
    densities: Densities,
    USE_DIGITS: tl.constexpr,
) -> tl.tensor:
    """Replace log-densities with the bits of the densities over their maximum. Return the sums."""
    totals = tl.zeros((_UNROLL, TILE_SAMPLES), tl.float64)
    for start in range(0, tl.cast(basis.n_components, tl.int32), _UNROLL):
        components = (start + tl.arange(0, _UNROLL))[:, None]
        mask = components < basis.n_components
        ptrs = _point_to_rows(tile_ptr, components)
        log_densities = tl.load(ptrs, mask, 0)
        ratios = _compute_density_ratios(maxima[None, :] - log_densities, densities, USE_DIGITS)
        tl.store(ptrs, ratios.to(log_densities.dtype, bitcast=True), mask)
        totals += tl.where(mask, ratios, 0)
    return tl.sum(totals, 0)


@jit
def _point_to_tile(basis: Basis, scratch: Scratch) -> tl.tuple:
    """Return this program's samples, and pointers to their factors and responsibilities."""
    start = tl.program_id(0).to(tl.int64) * TILE_SAMPLES
    return (
        start + tl.arange(0, TILE_SAMPLES),
        scratch.factors + start * basis.n_factors,
        scratch.responsibilities + start * basis.n_components,
    )


@jit
def compute_responsibilities(
    x_ptr: tl.tensor,  # (n_samples, n_factors - 1)
    n_samples: tl.tensor,
    basis: Basis,
    densities: Densities,
    scratch: Scratch,
    outputs: Outputs,
    USE_DIGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    samples, factors_ptr, tile_ptr = _point_to_tile(basis, scratch)
    is_sample = samples < n_samples
    _store_factors(x_ptr, tl.minimum(samples, n_samples - 1), basis, factors_ptr)
    tl.debug_barrier()
    _store_log_densities(
        basis, densities.coefficients, factors_ptr, tile_ptr, USE_DIGITS, BLOCK_M, BLOCK_N, BLOCK_K
    )
    tl.debug_barrier()
    maxima, labels = _find_maxima(tile_ptr, basis)
    if outputs.labels is not None:
        tl.store(outputs.labels + samples, labels, is_sample)
    else:
        tl.debug_barrier()
        totals = _replace_with_ratios(tile_ptr, maxima, basis, densities, USE_DIGITS)
        # Several warps hold each total. After a load only one does, and computes its logarithm.
        tl.store(scratch.totals + samples, totals)
        tl.debug_barrier()
        log_totals = tl.log(tl.load(scratch.totals + samples))
        log_likelihoods = maxima.to(tl.float64) * densities.unit + log_totals
        if outputs.log_likelihoods is not None:
            tl.store(outputs.log_likelihoods + samples, log_likelihoods, is_sample)
        else:
            _normalize_ratios(tile_ptr, totals, samples, is_sample, basis, outputs, USE_DIGITS)
        if outputs.tile_log_likelihoods is not None:
            tile_sum = tl.sum(tl.where(is_sample, log_likelihoods, 0))
            tl.store(outputs.tile_log_likelihoods + tl.program_id(0), tile_sum)


@jit
def _normalize_ratios(
    tile_ptr: tl.tensor,
    totals: tl.tensor,
    samples: tl.tensor,
    is_sample: tl.tensor,
    basis: Basis,
    outputs: Outputs,
    USE_DIGITS: tl.constexpr,
) -> None:
    scales = tl.where(is_sample, 1 / totals, 0)[None, :]
    for start in range(0, tl.cast(basis.n_components, tl.int32), _UNROLL):
        components = (start + tl.arange(0, _UNROLL))[:, None]
        mask = components < basis.n_components
        ptrs = _point_to_rows(tile_ptr, components)
        ratios = tl.load(ptrs, mask, 0).to(tl.float64, bitcast=True)
        if outputs.probabilities is not None:
            out_ptrs = outputs.probabilities + samples[None, :] * basis.n_components + components
            tl.store(out_ptrs, ratios * scales, mask & is_sample[None, :])
        else:
            tl.store(ptrs, encode_responsibilities(ratios, scales, USE_DIGITS), mask)


@jit
def copy_responsibilities(
    x_ptr: tl.tensor,  # (n_samples, n_factors - 1)
    initial_ptr: tl.tensor,  # (n_samples,) labels, or (n_components, n_samples) float64
    n_samples: tl.tensor,
    basis: Basis,
    scratch: Scratch,
    USE_DIGITS: tl.constexpr,
) -> None:
    """Fill `scratch` as `compute_responsibilities` does, from initial responsibilities."""
    samples, factors_ptr, tile_ptr = _point_to_tile(basis, scratch)
    scales = (samples < n_samples).to(tl.float64)[None, :]
    samples = tl.minimum(samples, n_samples - 1)
    _store_factors(x_ptr, samples, basis, factors_ptr)
    for start in range(0, tl.cast(basis.n_components, tl.int32), _UNROLL):
        components = _get_components(start, basis)
        if initial_ptr.dtype.element_ty == tl.float64:
            values = tl.load(initial_ptr + components * n_samples + samples[None, :])
        else:
            values = (tl.load(initial_ptr + samples)[None, :] == components).to(tl.float64)
        encoded = encode_responsibilities(values, scales, USE_DIGITS)
        tl.store(_point_to_rows(tile_ptr, components), encoded)
