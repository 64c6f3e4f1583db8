"""The float16 copy of cells, which their cache keeps between searches."""

import math
from typing import NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.memory import fits_in_budget
from gpucluster._kernels.cuda.half import (
    MAX_HALF_FEATURES,
    RESIDUAL_RATIO,
    HalfRows,
    HalfTransform,
    convert_to_half,
    count_padded_features,
    fit_half_transform,
    needs_float64,
)
from gpucluster._kernels.cuda.launcher import launch_together
from gpucluster._kernels.interface import Cells

# Positions are int32, with room for the padding.
_MAX_ROWS = 2**31 - 2**16
# A cell is resolved if the gap between a pair's bounds is at most this part of its squared radius.
_MAX_RELATIVE_GAP = 1 / 8


class HalfCells(NamedTuple):
    transform: HalfTransform
    use_float64: bool
    rows: HalfRows
    centers: HalfRows | None  # None if there is only one cell


def get_half_cells(cells: Cells, query_rows: Array) -> HalfCells | None:
    """Return None if the copy does not fit in memory, or is too coarse to filter with."""
    if cells.affine is None:
        return None
    use_float64 = needs_float64(cells.affine, cells.rows, query_rows)
    key = f"half, use_float64={use_float64}"
    if key not in cells.cache:
        cells.cache[key] = _convert_cells(cells, use_float64)
    half: HalfCells | None = cells.cache[key]
    return half


def get_cell_ranges(cells: Cells, tile_size: int) -> Array:
    """See `Balls.cell_ranges`."""
    key = f"cell ranges, tile_size={tile_size}"
    if key not in cells.cache:
        device = get_device(cells.rows)
        first_rows = np.arange(0, cells.rows.shape[0], tile_size)
        positions = device.put(first_rows[:, None] + [0, tile_size - 1])
        cells.cache[key] = device.xp.searchsorted(cells.starts, positions, side="right")
    return cells.cache[key]


def _convert_cells(cells: Cells, use_float64: bool) -> HalfCells | None:
    assert cells.affine is not None
    n_rows, n_features = cells.rows.shape
    n_bytes = n_rows * (2 * count_padded_features(n_features) + 32)
    is_supported = n_rows <= _MAX_ROWS and n_features <= MAX_HALF_FEATURES
    if not (is_supported and fits_in_budget(n_bytes, get_device(cells.rows))):
        return None
    has_centers = cells.radii.shape[0] > 1
    with launch_together():
        transform = fit_half_transform(cells.rows, cells.affine)
        centers = convert_to_half(cells.centers, transform, use_float64) if has_centers else None
    if centers is not None and not _resolves_cells(centers, cells.radii, transform):
        return None
    rows = convert_to_half(cells.rows, transform, use_float64)
    return HalfCells(transform, use_float64, rows, centers)


def _resolves_cells(centers: HalfRows, radii: Array, transform: HalfTransform) -> bool:
    """Cells that are small for their distance from the origin need their centers as origins."""
    magnitudes, radii, factor = map(to_host, (centers.magnitudes, radii, transform.factor))
    # The gap is twice the slacks of both rows.
    min_radii = magnitudes * math.sqrt(8 * RESIDUAL_RATIO.value / _MAX_RELATIVE_GAP)
    radii = radii * (transform.scale * float(factor[0]))
    return bool(4 * np.sum((radii > 0) & (radii < min_radii)) <= np.sum(radii > 0))
