"""The primitives for sums of squares of float64 CSR rows, using SciPy's or CuPy's products.

An rdist is estimated as |x|² + |y|² - 2 x·y in float64, which keeps 13 digits unless it cancels.
Where its error could change a decision, the exact rdist is computed from the sparse differences.
"""

import functools
import math
import operator
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.memory import compute_block_size, map_blocks
from gpucluster._arrays.ops import (
    as_contiguous,
    assign,
    compute_segment_ids,
    count_true,
    find_nonzero,
    scatter,
    take,
)
from gpucluster._arrays.sparse import as_dense, as_sparse, is_sparse, make_csr, slice_rows
from gpucluster._arrays.sums import FixedPoint, sum_rows, sum_stored_values
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import Reduction
from gpucluster._kernels.interface import (
    EXACT_LANES,
    FLOAT64_ROUNDOFF,
    AffineTransform,
    Bounds,
    CenterShifts,
    bound_sum_error,
)
from gpucluster._kernels.portable.sums import find_relabeled

NAME = "sparse"

# An estimate below this fraction of |x|² + |y|² is recomputed exactly.
_CANCELLATION_RATIO = 4e-3
_UNIT_NORM_TOLERANCE = 2e-14
# cuSPARSE stores every term of a sparse product, and counts them in 32 bits. It fails near 2**30
# terms, and returns zeros past 2**31 (CuPy issue 10033).
_MAX_PRODUCT_TERMS = 2**26


def _compute_squared_norms(rows: Any) -> Array:
    """Unit rows get exactly 1, so that the rdists of orthogonal pairs tie exactly."""
    xp = get_namespace(rows)
    norms = (
        sum_stored_values(rows, rows.data * rows.data) if is_sparse(rows) else sum_rows(rows * rows)
    )
    return xp.where(xp.abs(norms - 1) < _UNIT_NORM_TOLERANCE, 1.0, norms)


class TransposedTargets:
    """Sparse or dense target rows, prepared for products with many blocks of sparse rows."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.squared_norms = _compute_squared_norms(rows)
        self._transposed = rows.T.tocsr() if is_sparse(rows) else as_contiguous(rows.T)
        self._max_row_nnz = _count_max_row_nnz(rows) if is_sparse(rows) else rows.shape[1]
        self._has_small_integers = is_sparse(rows) and _has_small_integers(rows)

    def _compute_products(self, X: Any) -> Array:
        """Return dense `X @ rows.T`. Halves `X` while cuSPARSE would have too many terms."""
        device = get_device(X)
        if device.is_cuda and is_sparse(self._transposed) and (n_rows := X.shape[0]) > 1:
            terms_by_feature = device.xp.diff(self._transposed.indptr)
            if int(device.xp.sum(take(terms_by_feature, X.indices))) > _MAX_PRODUCT_TERMS:
                halves = slice_rows(X, 0, n_rows // 2), slice_rows(X, n_rows // 2, n_rows)
                return device.xp.concat([self._compute_products(half) for half in halves])
        return as_contiguous(as_dense(X @ self._transposed))

    def estimate_rdists(self, X: Any) -> tuple[Array, Array]:
        """Return the estimates, and |x|² + |y|², to which their errors are proportional."""
        norm_sums = _compute_squared_norms(X)[:, None] + self.squared_norms
        rdists = self._compute_products(X)
        rdists *= -2
        rdists += norm_sums
        return rdists, norm_sums

    def bound_relative_error(self, X: Any) -> float:
        """Bound the error of `estimate_rdists(X)`, relative to |x|² + |y|²."""
        if self._has_small_integers and _has_small_integers(X):
            return 0.0
        n_terms = _count_max_row_nnz(X) + self._max_row_nnz
        return 6 * bound_sum_error(n_terms, FLOAT64_ROUNDOFF) + 2 * _UNIT_NORM_TOLERANCE

    def refine_entries(self, X: Any, entries: Array) -> Array:
        """Return the exact rdists at the flat `entries` of the (n_samples_X, n_targets) matrix."""
        n_targets = self._rows.shape[0]
        return _compute_exact_rdist(X, entries // n_targets, self._sparse_rows, entries % n_targets)

    def mask_orthogonal(self, X: Any, rdists: Array) -> Array:
        """Return True for orthogonal unit rows. Text has many such pairs, and they tie exactly."""
        return (rdists == 2) & (_compute_squared_norms(X) == 1)[:, None] & (self.squared_norms == 1)

    @functools.cached_property
    def _sparse_rows(self) -> Any:
        return as_sparse(self._rows)


def _has_small_integers(rows: Any) -> bool:
    """Return whether the values are integers so small that all dot products are exact."""
    xp = get_namespace(rows)
    max_abs = 2.0**24 / math.sqrt(rows.shape[1])
    return not count_true((rows.data != xp.round(rows.data)) | (xp.abs(rows.data) > max_abs))


def _count_max_row_nnz(rows: Any) -> int:
    return int(get_namespace(rows).max(rows.indptr[1:] - rows.indptr[:-1]))


def _estimate_row_bytes(X: Any) -> float:
    return float(16 + 8 * X.nnz / X.shape[0])


def _compute_exact_rdist(X: Any, x_indices: Array, Y: Any, y_indices: Array) -> Array:
    """Return the exact rdists of pairs of sparse rows, with the same bits as for dense rows."""
    device = get_device(X)
    rdists = device.empty(y_indices.shape[0], device.xp.float64)

    def fill_block(start: int, stop: int) -> None:
        # On the host, where SciPy adds the duplicates of an entry in their stored order.
        differences = to_host(take(X, x_indices[start:stop]) - take(Y, y_indices[start:stop]))
        lanes = differences.indices % EXACT_LANES
        terms = make_csr(
            differences.data**2, lanes, differences.indptr, (stop - start, EXACT_LANES)
        )
        rdists[start:stop] = device.put(functools.reduce(operator.add, terms.toarray().T))

    map_blocks(fill_block, rdists.shape[0], _estimate_row_bytes(X) + _estimate_row_bytes(Y), device)
    return rdists


def compute_paired_rdist(
    X: Any, x_indices: Array | None, Y: Any, y_indices: Array, reduction: Reduction
) -> Array:
    device = get_device(X)
    if is_sparse(Y) or x_indices is not None:
        x_indices = device.arange(X.shape[0]) if x_indices is None else x_indices
        return _compute_exact_rdist(X, x_indices, as_sparse(Y), y_indices)
    xp = device.xp
    norm_sums = take(_compute_squared_norms(Y), y_indices)
    rdists = device.empty(X.shape[0], xp.float64)

    def fill_block(start: int, stop: int) -> None:
        rows = slice_rows(X, start, stop)
        y_offsets = xp.astype(y_indices[start:stop], xp.int64) * Y.shape[1]
        y_entries = take(y_offsets, compute_segment_ids(rows.indptr, rows.nnz)) + rows.indices
        products = rows.data * take(xp.reshape(Y, (-1,)), y_entries)
        norm_sums[start:stop] += _compute_squared_norms(rows)
        rdists[start:stop] = norm_sums[start:stop] - 2 * sum_stored_values(rows, products)

    map_blocks(fill_block, X.shape[0], _estimate_row_bytes(X), device)
    if (inexact := find_nonzero(rdists < _CANCELLATION_RATIO * norm_sums)).shape[0]:
        exact_rdists = _compute_exact_rdist(X, inexact, as_sparse(Y), take(y_indices, inexact))
        assign(rdists, inexact, exact_rdists)
    return rdists


def fill_distance_matrix(
    X: Any,
    Y: Any,
    reduction: Reduction,
    affine: AffineTransform,
    root: bool,
    factor: float,
    out: Array,
) -> None:
    xp = get_namespace(X)
    targets = TransposedTargets(Y)

    def fill_block(start: int, stop: int) -> None:
        rows = slice_rows(X, start, stop)
        rdists, thresholds = targets.estimate_rdists(rows)
        thresholds *= _CANCELLATION_RATIO
        if (inexact := find_nonzero(rdists < thresholds)).shape[0]:
            assign(xp.reshape(rdists, (-1,)), inexact, targets.refine_entries(rows, inexact))
        out[start:stop, :] = (xp.sqrt(rdists) if root else rdists) * factor

    map_blocks(fill_block, X.shape[0], 16 * Y.shape[0], get_device(X))


def update_assignments(
    X: Any, centers: Array, affine: AffineTransform, bounds: Bounds, shifts: CenterShifts | None
) -> None:
    """Set only `bounds.labels`: centers of sparse rows are too nearly equidistant to prune."""
    xp = get_namespace(X)
    targets = TransposedTargets(centers)
    n_centers = centers.shape[0]
    error = targets.bound_relative_error(X)
    max_norm = xp.max(targets.squared_norms)

    def assign_block(start: int, stop: int) -> None:
        rows = slice_rows(X, start, stop)
        rdists, norm_sums = targets.estimate_rdists(rows)
        labels = xp.argmin(rdists, axis=1)
        flat = xp.reshape(rdists, (-1,))
        minima = take(flat, labels + get_device(X).arange(0, flat.shape[0], n_centers))
        is_candidate = rdists <= (minima + 2 * error * (norm_sums[:, 0] + max_norm))[:, None]
        if count_true(is_candidate) > stop - start:
            is_candidate &= (xp.sum(is_candidate, axis=1) > 1)[:, None]
            entries = find_nonzero(is_candidate & ~targets.mask_orthogonal(rows, rdists))
            assign(flat, entries, targets.refine_entries(rows, entries))
            labels = xp.argmin(rdists, axis=1)
        bounds.labels[start:stop] = labels

    map_blocks(assign_block, X.shape[0], 4 * n_centers + _estimate_row_bytes(X), get_device(X))


def sum_by_label(
    X: Any,
    weights: Array | None,
    labels: Array,
    previous_labels: Array | None,
    fixed_point: FixedPoint,
    n_labels: int,
) -> Array:
    device = get_device(X)
    xp = device.xp
    n_columns = X.shape[1] + 1
    label_stride = fixed_point.n_words * n_columns
    deltas = device.zeros(n_labels * label_stride, xp.int64)
    changed = find_relabeled(labels, previous_labels)
    block_size = compute_block_size(2 * _estimate_row_bytes(X), device)
    for start, stop in split_range(changed.shape[0], block_size):
        indices = changed[start:stop]
        rows = take(X, indices)
        # In COO form: the rows' stored entries, then their entries in the last column, of weights.
        entry_rows = xp.concat([take(indices, compute_segment_ids(rows.indptr, rows.nnz)), indices])
        columns = xp.concat(
            [xp.astype(rows.indices, xp.int64), device.full(stop - start, X.shape[1], xp.int64)]
        )
        values = xp.concat(
            [rows.data, device.full(stop - start, fixed_point.weight_scale, xp.float64)]
        )
        words = fixed_point.encode(
            values if weights is None else values * take(weights, entry_rows)
        )
        for sign, row_labels in ((1, labels), (-1, previous_labels)):
            if row_labels is not None:
                entries = xp.astype(take(row_labels, entry_rows), xp.int64) * label_stride + columns
                for i, word in enumerate(words):
                    scatter("add", deltas, entries + i * n_columns, sign * word)
    return xp.reshape(deltas, (n_labels, fixed_point.n_words, n_columns))
