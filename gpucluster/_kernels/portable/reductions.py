"""The exact rdist."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import take
from gpucluster._distance.reductions import (
    MaxAbsolute,
    MismatchCount,
    Reduction,
    ScaledNorm,
    SumOfAbsolutes,
    SumOfSquares,
    SumOfTerms,
)
from gpucluster._kernels.interface import EXACT_LANES


def compute_exact_rdist(x: Array, y: Array, reduction: Reduction) -> Array:
    """Reduce `x` and `y` over their first axis, which indexes the features.

    The other axes broadcast. At least one of the arrays must be float64.
    """
    xp = get_namespace(x)
    if isinstance(reduction, SumOfTerms):
        x, y = (xp.astype(values, xp.float64, copy=False) for values in (x, y))
        return _sum_in_lane_order(reduction.compute_terms(x, y))
    differences = x - y
    if isinstance(reduction, SumOfSquares):
        return _sum_in_lane_order(differences * differences)
    if isinstance(reduction, MismatchCount):
        return xp.sum(xp.astype(differences != 0, xp.float64), axis=0)
    magnitudes = xp.abs(differences)
    if isinstance(reduction, MaxAbsolute):
        return xp.max(magnitudes, axis=0)
    if isinstance(reduction, ScaledNorm):
        max_abs = xp.max(magnitudes, axis=0)
        ratios = magnitudes / xp.where(max_abs > 0, max_abs, 1.0)
        return max_abs * _sum_powers(ratios, -reduction.p) ** (-1 / reduction.p)
    if isinstance(reduction, SumOfAbsolutes):
        return _sum_in_lane_order(magnitudes)
    return _sum_powers(magnitudes, reduction.p)


def _sum_in_lane_order(terms: Array) -> Array:
    """Sum over the first axis, in the order that `interface` specifies. Overwrites `terms`."""
    n_features = terms.shape[0]
    for start in range(EXACT_LANES, n_features, EXACT_LANES):
        n_lanes = min(EXACT_LANES, n_features - start)
        terms[:n_lanes, ...] += terms[start : start + n_lanes, ...]
    total = terms[0, ...]
    for lane in range(1, min(n_features, EXACT_LANES)):
        total = total + terms[lane, ...]
    return total


def _sum_powers(base: Array, p: float) -> Array:
    if p > 16 or (2 * p) % 1:
        return _sum_in_lane_order(base**p)
    power = get_namespace(base).sqrt(base) if p % 1 else 1.0
    for _ in range(int(p)):
        power = power * base
    return _sum_in_lane_order(power)


def compute_paired_rdist(
    X: Array, x_indices: Array | None, Y: Array, y_indices: Array, reduction: Reduction
) -> Array:
    """Return the exact rdist of `X[x_indices[i]]` and `Y[y_indices[i]]` for each i.

    If `x_indices` is None, pair i uses `X[i]`.
    """
    device = get_device(X)
    xp = device.xp
    rdists = device.empty(y_indices.shape[0], xp.float64)

    def fill_block(start: int, stop: int) -> None:
        x = X[start:stop, :] if x_indices is None else take(X, x_indices[start:stop])
        y = take(Y, y_indices[start:stop])
        rdists[start:stop] = compute_exact_rdist(
            xp.astype(x, xp.float64, copy=False).T, y.T, reduction
        )

    map_blocks(fill_block, y_indices.shape[0], 32 * X.shape[1], device)
    return rdists
