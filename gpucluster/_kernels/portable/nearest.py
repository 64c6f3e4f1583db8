"""The nearest center of each row, updated as the centers move."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import assign, clip_min, count_true, find_nonzero, take
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels.interface import (
    FLOAT32_ROUNDOFF,
    FLOAT64_ROUNDOFF,
    MAX_FILTER_DISTANCE,
    MIN_FILTER_DISTANCE,
    AffineTransform,
    Bounds,
    CenterShifts,
    bound_sum_error,
)
from gpucluster._kernels.portable.matrix import CenteredRows, center_rows
from gpucluster._kernels.portable.reductions import compute_paired_rdist

_ROUND_UP = 1 + 4 * FLOAT32_ROUNDOFF
_ROUND_DOWN = 1 - 4 * FLOAT32_ROUNDOFF
# With at most this many (row, center) pairs, call overhead dominates, so bounds are not computed.
_MAX_PAIRS_WITHOUT_BOUNDS = 2**16


def update_assignments(
    X: Array, centers: Array, affine: AffineTransform, bounds: Bounds, shifts: CenterShifts | None
) -> None:
    """Update `bounds` so that each label is the center with the minimum exact sum of squares.

    Ties go to the lowest index. With `shifts`, rows whose bounds prove their label are skipped.
    Without it, nothing is read from `bounds`.
    """
    device = get_device(X)
    stale = None if shifts is None else _update_bounds(bounds, shifts)
    targets = center_rows(centers, affine.origin)
    is_small = shifts is None and X.shape[0] * centers.shape[0] <= _MAX_PAIRS_WITHOUT_BOUNDS
    if is_small and (labels := _find_unambiguous_labels(X, targets, affine)) is not None:
        bounds.labels[...] = labels
        bounds.upper[...] = MAX_FILTER_DISTANCE
        bounds.lower[...] = 0.0
        return
    block_size = max(compute_block_size(12 * centers.shape[0] + 16 * X.shape[1], device), 64)
    for start, stop in split_range((X if stale is None else stale).shape[0], block_size):
        rows = X[start:stop, :] if stale is None else take(X, stale[start:stop])
        for output, values in zip(bounds, _find_top2(rows, targets, affine), strict=True):
            values = device.xp.astype(values, output.dtype)
            if stale is None:
                output[start:stop] = values
            else:
                assign(output, stale[start:stop], values)


def _find_unambiguous_labels(
    rows: Array, centers: CenteredRows, affine: AffineTransform
) -> Array | None:
    """Return the labels with a minimum of array operations, or None if any is ambiguous."""
    device = get_device(rows)
    xp = device.xp
    centered = rows - affine.origin
    scores = (-2.0 * centers.centered) @ centered.T
    scores += centers.squared_norms[:, None]
    # The squared Frobenius norm bounds every row's squared norm.
    flat = xp.reshape(centered, (-1,))
    relative_error = 4 * bound_sum_error(rows.shape[1], FLOAT64_ROUNDOFF)
    error_bound = (flat @ flat + xp.max(centers.squared_norms)) * relative_error
    is_candidate = scores <= xp.min(scores, axis=0) + error_bound
    if count_true(is_candidate) > rows.shape[0]:
        return None
    center_indices = xp.astype(device.arange(scores.shape[0]), xp.float64)
    return xp.astype(center_indices @ xp.astype(is_candidate, xp.float64), xp.int32)


def _update_bounds(bounds: Bounds, shifts: CenterShifts) -> Array:
    """Widen `bounds` by `shifts` (Hamerly 2010); return the rows whose labels are ambiguous."""
    labels, upper, lower = bounds
    xp = get_namespace(labels)
    upper[...] = (upper + take(shifts.center_shift, labels)) * _ROUND_UP
    local_lower = xp.minimum(
        lower - take(shifts.max_neighbor_shift, labels),
        take(shifts.non_neighbor_bound, labels) - upper,
    )
    global_lower = xp.maximum(
        lower - take(shifts.max_other_shift, labels),
        take(shifts.min_center_distance, labels) - upper,
    )
    lower[...] = clip_min(xp.maximum(local_lower, global_lower) * _ROUND_DOWN, 0.0)
    return find_nonzero(upper >= lower)


def _find_top2(rows: Array, centers: CenteredRows, affine: AffineTransform) -> Bounds:
    """Return each row's label, with bounds on the distances to its two nearest centers."""
    device = get_device(rows)
    xp = device.xp
    n_samples, n_features = rows.shape
    error = 2 * bound_sum_error(n_features, FLOAT64_ROUNDOFF)
    _, centered, row_norms = center_rows(rows, affine.origin)
    # (n_centers, n_samples): rdist, minus the row's squared norm and the center's error bound.
    scores = (-2.0 * centers.centered) @ centered.T
    scores += (centers.squared_norms * (1 - error))[:, None]
    best = xp.min(scores, axis=0)
    # NumPy's argmin is slow along axis 0. Any minimum will do, as ties are refined below.
    indices = xp.astype(device.arange(scores.shape[0]), xp.int32)[:, None]
    labels = xp.astype(xp.max(xp.astype(scores == best, xp.int32) * indices, axis=0), xp.int64)
    threshold = best + (2 * error) * (row_norms + take(centers.squared_norms, labels))
    flat = xp.reshape(scores, (-1,))
    best_entries = labels * n_samples + device.arange(n_samples)
    assign(flat, best_entries, xp.inf)
    second = xp.min(xp.reshape(flat, scores.shape), axis=0)
    if count_true(is_ambiguous := second <= threshold):
        assign(flat, best_entries, best)
        ambiguous = find_nonzero(is_ambiguous)
        ambiguous_scores = take(xp.reshape(flat, scores.shape).T, ambiguous)
        is_candidate = ambiguous_scores <= take(threshold, ambiguous)[:, None]
        assign(
            labels, ambiguous, _refine_labels(take(rows, ambiguous), centers.original, is_candidate)
        )
        second = xp.where(is_ambiguous, best, second)
    upper = xp.sqrt(clip_min(threshold + row_norms, 0.0)) * (affine.scale * _ROUND_UP)
    lower = xp.sqrt(clip_min(second + row_norms * (1 - error), 0.0)) * (affine.scale * _ROUND_DOWN)
    return Bounds(labels, upper + MIN_FILTER_DISTANCE, xp.minimum(lower, MAX_FILTER_DISTANCE))


def _refine_labels(rows: Array, centers: Array, is_candidate: Array) -> Array:
    """Return each row's candidate center with the minimum exact rdist."""
    xp = get_namespace(rows)
    n_centers = centers.shape[0]
    entries = find_nonzero(is_candidate)
    rdists = get_device(rows).full(is_candidate.size, xp.inf, xp.float64)
    exact_rdists = compute_paired_rdist(
        rows, entries // n_centers, centers, entries % n_centers, SUM_OF_SQUARES
    )
    assign(rdists, entries, exact_rdists)
    return xp.argmin(xp.reshape(rdists, is_candidate.shape), axis=1)
