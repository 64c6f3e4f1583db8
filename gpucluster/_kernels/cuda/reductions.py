"""Reduced distances (rdist), accumulated in the order that `interface` specifies.

Kernels identify a reduction by P, its `p`: 0 counts mismatches, infinity takes the maximum,
and a negative P is the norm of order -P.
"""

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.cuda.launcher import jit, launch

INF = tl.constexpr(float("inf"))


@jit
def reduce_any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@jit
def compute_power(base: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    logarithm = tl.log2(tl.where(base > 0, base, 1)) * tl.full((), EXPONENT, base.dtype)
    return tl.where(base > 0, tl.exp2(logarithm), 0)


@jit
def compute_term(difference: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Return one feature's contribution to the rdist."""
    magnitude = tl.abs(difference)
    if P == 2:
        term = difference * difference
    elif P == 0:
        term = (difference != 0).to(difference.dtype)
    elif P == 1 or P == INF or P < 0:
        term = magnitude
    elif P <= 16 and (2 * P) % 1 == 0:
        term = tl.full(magnitude.shape, 1, magnitude.dtype) if P % 1 == 0 else tl.sqrt(magnitude)
        for exponent in tl.static_range(1, 17):
            if exponent <= P:
                term *= magnitude
    else:
        term = compute_power(magnitude, P)
    return term


@jit
def add_term(rdist: tl.tensor, term: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Combine `rdist` with a term, or with another partial rdist."""
    if P < 0:
        larger = tl.maximum(rdist, term)
        smaller = tl.minimum(rdist, term)
        ratio = tl.where(smaller < larger, smaller / larger, 1)
        rdist = larger * compute_power(compute_power(ratio, -P) + 1, -1 / P)
    else:
        rdist = tl.maximum(rdist, term) if P == INF else rdist + term
    return rdist


@jit
def _load_term(
    x_ptrs: tl.tensor,
    y_ptrs: tl.tensor,
    j: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    difference = tl.load(x_ptrs + j).to(DTYPE) - tl.load(y_ptrs + j).to(DTYPE)
    if scale is not None:
        difference *= scale.to(DTYPE)
    return compute_term(difference, P)


@jit
def compute_rdist(
    x_ptrs: tl.tensor,
    y_ptrs: tl.tensor,
    N_FEATURES: tl.constexpr,
    P: tl.constexpr,
    DTYPE: tl.constexpr = tl.float64,
    scale: tl.tensor = None,
) -> tl.tensor:
    """Return the rdist for two broadcastable tensors of row pointers. It is exact in float64."""
    rdist = tl.zeros_like(tl.load(x_ptrs).to(DTYPE) - tl.load(y_ptrs).to(DTYPE))
    if N_FEATURES <= 8:
        for j in tl.static_range(N_FEATURES):
            rdist = add_term(rdist, _load_term(x_ptrs, y_ptrs, j, scale, P, DTYPE), P)
    else:
        for lane in range(8):
            partial = tl.zeros_like(rdist)
            for j in range(lane, N_FEATURES, 8):
                partial = add_term(partial, _load_term(x_ptrs, y_ptrs, j, scale, P, DTYPE), P)
            rdist = add_term(rdist, partial, P)
    return rdist


@jit
def _deinterleave(matrix: tl.tensor) -> tl.tensor:
    """Return the even columns and the odd columns."""
    return tl.split(tl.reshape(matrix, (matrix.shape[0], matrix.shape[1] // 2, 2)))


@jit
def compute_rdist_coalesced(
    x_ptrs: tl.tensor, y_ptrs: tl.tensor, N_FEATURES: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Return the exact rdist for two vectors of row pointers. Adjacent threads load one row."""
    if N_FEATURES <= 8:
        rdist = compute_rdist(x_ptrs, y_ptrs, N_FEATURES, P)
    else:
        lanes = tl.arange(0, 8)[None, :]
        partial = tl.zeros((x_ptrs.shape[0], 8), tl.float64)
        for start in range(0, N_FEATURES, 8):
            mask = start + lanes < N_FEATURES
            x = tl.load(x_ptrs[:, None] + start + lanes, mask, 0).to(tl.float64)
            y = tl.load(y_ptrs[:, None] + start + lanes, mask, 0).to(tl.float64)
            partial = add_term(partial, compute_term(x - y, P), P)
        even, odd = _deinterleave(partial)
        lanes_04, lanes_26 = _deinterleave(even)
        lanes_15, lanes_37 = _deinterleave(odd)
        pairs = (tl.split(lanes_04), tl.split(lanes_15), tl.split(lanes_26), tl.split(lanes_37))
        rdist = pairs[0][0]
        for lane in tl.static_range(1, 8):
            rdist = add_term(rdist, pairs[lane % 4][lane // 4], P)
    return rdist


@jit
def _fill_paired_rdist(
    x_ptr: tl.tensor,  # (n_samples_X, N_FEATURES)
    x_indices_ptr: tl.tensor,  # (n_pairs,), or None for 0, 1, 2, ...
    y_ptr: tl.tensor,  # (n_samples_Y, N_FEATURES)
    y_indices_ptr: tl.tensor,  # (n_pairs,)
    out_ptr: tl.tensor,  # (n_pairs,)
    n_pairs: tl.tensor,
    N_FEATURES: tl.constexpr,
    P: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    i = tl.minimum(pairs, n_pairs - 1)
    j = tl.load(y_indices_ptr + i).to(tl.int64)
    if x_indices_ptr is not None:
        i = tl.load(x_indices_ptr + i).to(tl.int64)
    out_ptrs = out_ptr + pairs
    rdists = compute_rdist_coalesced(x_ptr + i * N_FEATURES, y_ptr + j * N_FEATURES, N_FEATURES, P)
    tl.store(out_ptrs, rdists, pairs < n_pairs)


def compute_paired_rdist(
    X: Array, x_indices: Array | None, Y: Array, y_indices: Array, reduction: Reduction
) -> Array:
    device = get_device(X)
    n_pairs = y_indices.shape[0]
    rdists = device.empty(n_pairs, device.xp.float64)
    block_m = 512 if X.shape[1] <= 8 else 128
    launch(
        _fill_paired_rdist,
        triton.cdiv(n_pairs, block_m),
        x_ptr=X,
        x_indices_ptr=x_indices,
        y_ptr=Y,
        y_indices_ptr=y_indices,
        out_ptr=rdists,
        n_pairs=n_pairs,
        N_FEATURES=X.shape[1],
        P=reduction.p,
        BLOCK_M=block_m,
    )
    return rdists
