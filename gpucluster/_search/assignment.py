"""The nearest center of each row, for centers that move a little at each iteration."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.inputs import check_max_abs
from gpucluster._arrays.memory import fits_in_budget, map_blocks
from gpucluster._arrays.ops import assign, count_true, find_nonzero, scatter, take
from gpucluster._arrays.sparse import is_sparse
from gpucluster._arrays.steps import define_step
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels.interface import (
    FLOAT32_ROUNDOFF,
    MATRIX_TOLERANCE,
    MAX_FILTER_DISTANCE,
    MIN_FILTER_DISTANCE,
    NEIGHBOR_RADIUS_RATIO,
    AffineTransform,
    AssignmentState,
    Backend,
    Bounds,
    CenterShifts,
)
from gpucluster._kernels.selection import get_backend
from gpucluster._search.affine import Clamp, find_clamp, fit_affine_transform

# If a full scan has fewer operations, maintaining bounds costs more than it saves.
_BOUNDS_MIN_OPERATIONS = 2**22
_TUNED_SPEEDUP = 4


class Assignment:
    """Tracks the same rows across calls to `update`, skipping those whose label cannot change."""

    def __init__(
        self, affine: AffineTransform, backend: Backend, preview: Array | None = None
    ) -> None:
        """`preview` holds some typical rows. By default the first centers serve as those."""
        self._preview = preview
        self._affine = self._unclamped_affine = affine
        self._backend = backend
        self._centers: Array | None = None
        self._clamp: Clamp | None = None

    def update(self, rows: Array, centers: Array) -> Array:
        """Return the int32 label of each row's nearest center. The next call overwrites it."""
        if self._centers is None and self._should_use_bounds(rows, centers):
            self._clamp = find_clamp(
                centers if self._preview is None else self._preview, self._affine
            )
            self._affine = self._affine if self._clamp is None else self._clamp.affine
        if (clamp := self._clamp) is None:
            return self._update_labels(rows, centers)
        unclamped = Assignment(self._unclamped_affine, self._backend)
        if not count_true(~clamp.mask_outliers(centers)):
            return unclamped._update_labels(rows, centers)
        labels = self._update_labels(clamp.clip_rows(rows), clamp.clip_rows(centers))
        if (outliers := find_nonzero(clamp.mask_outliers(rows))).shape[0]:
            assign(labels, outliers, unclamped._update_labels(take(rows, outliers), centers))
            assign(self._state.bounds.upper, outliers, MAX_FILTER_DISTANCE)
        return labels

    def _should_use_bounds(self, rows: Array, centers: Array) -> bool:
        operations = rows.shape[0] * (centers.shape[0] + 8) * (rows.shape[1] + 8)
        speedup = 1 if self._backend.NAME == "portable" else _TUNED_SPEEDUP
        return not is_sparse(rows) and operations > _BOUNDS_MIN_OPERATIONS * speedup

    def _update_labels(self, rows: Array, centers: Array) -> Array:
        previous_centers = self._centers
        if previous_centers is None:
            device = get_device(rows)
            dtypes = (device.xp.int32, device.xp.float32, device.xp.float32)
            bounds = Bounds(*(device.empty(rows.shape[0], dtype) for dtype in dtypes))
            self._state = AssignmentState(self._affine, bounds, self._backend, {})
        elif centers is previous_centers:
            return self._state.bounds.labels
        elif centers.shape != previous_centers.shape or not self._should_use_bounds(rows, centers):
            previous_centers = None
        labels = update_labels(rows, centers, previous_centers, self._state)
        self._centers = centers
        return labels


@define_step
def update_labels(
    rows: Array, centers: Array, previous_centers: Array | None, state: AssignmentState
) -> Array:
    """Update `state.bounds`, which hold for any `previous_centers`, and return its labels."""
    shifts = None if previous_centers is None else _compute_shifts(previous_centers, centers, state)
    state.backend.update_assignments(rows, centers, state.affine, state.bounds, shifts)
    return state.bounds.labels


def _compute_shifts(
    previous_centers: Array, centers: Array, state: AssignmentState
) -> CenterShifts:
    device = get_device(centers)
    xp = device.xp
    n_centers = centers.shape[0]
    indices = device.arange(n_centers)
    rdists = state.backend.compute_paired_rdist(
        previous_centers, None, centers, indices, SUM_OF_SQUARES
    )
    shifts = xp.sqrt(rdists) * (state.affine.scale * (1 + 2 * FLOAT32_ROUNDOFF))
    shifts = xp.astype(shifts + MIN_FILTER_DISTANCE, xp.float32)
    is_max = indices == xp.argmax(shifts)
    max_other_shift = xp.where(is_max, xp.max(xp.where(is_max, 0.0, shifts)), xp.max(shifts))
    labels, upper, _ = state.bounds
    if 16 * n_centers > labels.shape[0] or not fits_in_budget(16 * n_centers**2, device):
        zeros = device.zeros(n_centers, xp.float32)
        return CenterShifts(shifts, max_other_shift, max_other_shift, zeros, zeros, None)

    center_distances = device.empty((n_centers, n_centers), xp.float32)
    factor = state.affine.scale * (1 - 2 * MATRIX_TOLERANCE[4])
    state.backend.fill_distance_matrix(
        centers, centers, SUM_OF_SQUARES, state.affine, True, factor, center_distances
    )
    stride = max(labels.shape[0] // (16 * n_centers), 1)
    radii = device.zeros(n_centers, xp.float32)
    scatter("maximum", radii, labels[::stride], upper[::stride])
    neighbor_radii = NEIGHBOR_RADIUS_RATIO * radii
    flat = xp.reshape(center_distances, (-1,))
    max_neighbor_shift = device.empty(n_centers, xp.float32)
    min_distance = device.empty(n_centers, xp.float32)

    def reduce_block(start: int, stop: int) -> None:
        block = xp.reshape(flat[start * n_centers : stop * n_centers], (-1, n_centers))
        is_neighbor = xp.astype(block < neighbor_radii[start:stop, None], xp.float32)
        max_neighbor_shift[start:stop] = xp.max(is_neighbor * shifts, axis=1)
        min_distance[start:stop] = xp.min(block, axis=1)

    flat[:: n_centers + 1] = MAX_FILTER_DISTANCE
    map_blocks(reduce_block, n_centers, 16 * n_centers, device)
    flat[:: n_centers + 1] = 0.0
    return CenterShifts(
        center_shift=shifts,
        max_other_shift=max_other_shift,
        max_neighbor_shift=max_neighbor_shift,
        non_neighbor_bound=neighbor_radii,
        min_center_distance=min_distance,
        center_distances=center_distances,
    )


def assign_to_centers(
    rows: Array, centers: Array, affine: AffineTransform, backend: Backend
) -> tuple[Array, Array]:
    """Return each row's nearest center and its exact squared distance."""
    labels = Assignment(affine, backend).update(rows, centers)
    return labels, backend.compute_paired_rdist(rows, None, centers, labels, SUM_OF_SQUARES)


def find_euclidean_labels(rows: Array, centers: Array) -> Array:
    """Return the int32 label of each row's nearest center, for dense arrays of the same dtype."""
    affine = fit_affine_transform(centers, max(check_max_abs(rows), check_max_abs(centers)))
    return Assignment(affine, get_backend(get_device(rows))).update(rows, centers)
