"""Scaling rows to unit norm, with the operations and order of `_distance.spherical`."""

import numpy as np
import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._distance.minkowski import MIN_SQUARABLE
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.reductions import reduce_any

_MIN_SQUARABLE = tl.constexpr(MIN_SQUARABLE)
_BLOCK_SIZE = 256


def normalize_samples(samples: Array) -> Array | None:
    if samples.dtype not in (np.float32, np.float64) or not samples.flags.c_contiguous:
        return None
    device = get_device(samples)
    rows = device.empty(samples.shape, device.xp.float64)
    n_samples, n_features = samples.shape
    launch(
        _normalize_samples,
        n_samples,
        num_warps=1,
        samples_ptr=samples,
        n_features=n_features,
        out_ptr=rows,
    )
    return rows


def has_zero_norm(rows: Array) -> Array:
    device = get_device(rows)
    n_rows, n_features = rows.shape
    mask = device.empty(n_rows, device.xp.bool)
    launch(
        _mask_zero_rows,
        triton.cdiv(n_rows, _BLOCK_SIZE),
        rows_ptr=rows,
        n_rows=n_rows,
        n_features=n_features,
        out_ptr=mask,
        BLOCK_M=_BLOCK_SIZE,
    )
    return mask


@jit
def _compute_norm(
    row_ptr: tl.tensor,
    factor: tl.tensor,
    n_features: tl.tensor,
    scratch_ptr: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the norm of a row times `factor`, adding its squares as `sum_rows` does."""
    tl.debug_barrier()
    for start in range(0, n_features, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)
        values = tl.load(row_ptr + features, features < n_features, 0).to(tl.float64) * factor
        tl.store(scratch_ptr + features, values * values, features < n_features)
    n_terms = n_features
    while n_terms > 1:
        tl.debug_barrier()
        n_pairs = n_terms // 2
        for start in range(0, n_pairs, BLOCK_K):
            pairs = start + tl.arange(0, BLOCK_K)
            is_pair = pairs < n_pairs
            ptrs = scratch_ptr + pairs
            pair_sums = tl.load(ptrs, is_pair, 0) + tl.load(ptrs + n_pairs, is_pair, 0)
            pair_sums += tl.load(ptrs + 2 * n_pairs, pairs < n_terms % 2, 0)
            tl.store(ptrs, pair_sums, is_pair)
        n_terms = n_pairs
    tl.debug_barrier()
    norm = tl.sqrt(tl.load(scratch_ptr))
    tl.debug_barrier()
    return norm


@jit
def measure_row(
    row_ptr: tl.tensor, n_features: tl.tensor, scratch_ptr: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return a factor that keeps the row's squares from underflowing, and its norm after that."""
    factor = tl.full((), 1, tl.float64)
    norm = _compute_norm(row_ptr, factor, n_features, scratch_ptr, BLOCK_K)
    if norm < tl.full((), _MIN_SQUARABLE, tl.float64):
        factor = tl.full((), 2.0**700, tl.float64)
        norm = _compute_norm(row_ptr, factor, n_features, scratch_ptr, BLOCK_K)
    return factor, norm


@jit
def _normalize_samples(samples_ptr: tl.tensor, n_features: tl.tensor, out_ptr: tl.tensor) -> None:
    samples_ptr += tl.program_id(0) * n_features
    out_ptr += tl.program_id(0) * n_features
    n_features = n_features.to(tl.int32)
    factor, norm = measure_row(samples_ptr, n_features, out_ptr, 32)
    for start in range(0, n_features, 32):
        features = start + tl.arange(0, 32)
        values = tl.load(samples_ptr + features, features < n_features, 0).to(tl.float64) * factor
        tl.store(out_ptr + features, values / tl.where(norm > 0, norm, 1), features < n_features)


@jit
def _mask_zero_rows(
    rows_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Read each row only as far as its first nonzero value."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_zero = rows < n_rows
    feature = tl.zeros((), tl.int64)
    while (feature < n_features) & reduce_any(is_zero):
        is_zero &= tl.load(rows_ptr + rows * n_features + feature, is_zero, 0) == 0
        feature += 1
    tl.store(out_ptr + rows, is_zero, rows < n_rows)
