"""The register tile that all dense kernels are built from.

A *panel* holds one row in each SIMD lane, so its shape is (n_features, n_lanes). A *tile* reduces
a panel with four other rows, whose values are broadcast, and keeps its accumulators in registers.
"""

from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.cpu.reductions import accumulate_feature
from gpucluster._kernels.interface import AffineTransform
from gpucluster._kernels.jit import compile_inline, compile_kernel, get_workspace


def count_tile_lanes(dtype: Any) -> int:
    return int(simd.TILE_BYTES // np.dtype(dtype).itemsize)


def get_panels(n_panels: int, n_features: int, dtype: Any) -> Array:
    """Return scratch panels. `pack_panel` needs `n_features` rounded up to a multiple of 8."""
    shape = n_panels, -(-n_features // 8) * 8, count_tile_lanes(dtype)
    return get_workspace("panels", shape, dtype)


@compile_inline
def _load_transformed(
    X: Array, offset: int, n_values: int, origin: Any, scale: float, out: Array
) -> Any:
    """Load values of `X`, transform them in float64, and convert them to the dtype of `out`."""
    values = simd.convert(simd.load_masked(X, offset, origin, n_values), np.float64)
    return simd.convert((values - origin) * scale, out.dtype)


@compile_kernel
def pack_panel(
    X: Array, rows: Array, start: int, stop: int, affine: AffineTransform, panel: Array
) -> None:
    """Fill `panel` with the transformed `X[rows[start:stop]]`. Unused lanes repeat the last row."""
    n_features = X.shape[1]
    n_lanes = panel.shape[1]
    for lane in range(0, n_lanes, 8):
        i = start + lane
        offset0 = simd.load_scalar(rows, min(i, stop - 1)) * n_features
        offset1 = simd.load_scalar(rows, min(i + 1, stop - 1)) * n_features
        offset2 = simd.load_scalar(rows, min(i + 2, stop - 1)) * n_features
        offset3 = simd.load_scalar(rows, min(i + 3, stop - 1)) * n_features
        offset4 = simd.load_scalar(rows, min(i + 4, stop - 1)) * n_features
        offset5 = simd.load_scalar(rows, min(i + 5, stop - 1)) * n_features
        offset6 = simd.load_scalar(rows, min(i + 6, stop - 1)) * n_features
        offset7 = simd.load_scalar(rows, min(i + 7, stop - 1)) * n_features
        for feature in range(0, n_features, 8):
            n_values = n_features - feature
            origin = simd.load_masked(affine.origin, feature, simd.broadcast_f64x8(0), n_values)
            columns = simd.transpose(
                (
                    _load_transformed(X, offset0 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset1 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset2 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset3 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset4 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset5 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset6 + feature, n_values, origin, affine.scale, panel),
                    _load_transformed(X, offset7 + feature, n_values, origin, affine.scale, panel),
                )
            )
            for j in range(8):
                simd.store(panel, (feature + j) * n_lanes + lane, columns[j])


@compile_kernel
def transform_rows(X: Array, origin: Array, scale: float, out: Array, squared_norms: Array) -> None:
    """Set `out` to `(X - origin) * scale`, and the float64 `squared_norms` to those of its rows."""
    n_features = X.shape[1]
    for row in range(len(X)):
        total = simd.broadcast_f64x8(0)
        for feature in range(0, n_features, 8):
            offset = row * n_features + feature
            n_values = n_features - feature
            origin_values = simd.load_masked(origin, feature, total, n_values)
            values = _load_transformed(X, offset, n_values, origin_values, scale, out)
            simd.store_masked(out, offset, values, n_values)
            values64 = simd.convert(values, np.float64)
            total = simd.multiply_add(values64, values64, total)
        squared_norms[row] = simd.reduce_add(total)


@compile_inline
def compute_squared_norms(panel: Array, n_features: int) -> Any:
    """Return each lane's squared norm, accumulated in float64 so that it is rounded only once."""
    total = simd.convert(simd.broadcast_tile(panel, 0), np.float64)
    for feature in range(n_features):
        x = simd.convert(simd.load(panel, feature * simd.count_lanes(total), total), np.float64)
        total = simd.multiply_add(x, x, total)
    return simd.convert(total, panel.dtype)


@compile_inline
def reduce_tile(
    panel: Array, Y: Array, rows: tuple[int, ...], features: range, totals: Any, reduction: Any
) -> Any:
    """Accumulate `features` of `panel` and of four `rows` of `Y` into the four `totals`."""
    offset0 = rows[0] * Y.shape[1]
    offset1 = rows[1] * Y.shape[1]
    offset2 = rows[2] * Y.shape[1]
    offset3 = rows[3] * Y.shape[1]
    total0, total1, total2, total3 = totals
    for feature in features:
        x = simd.load(panel, feature * simd.count_lanes(total0), total0)
        total0 = accumulate_feature(total0, x, simd.load_scalar(Y, offset0 + feature), reduction)
        total1 = accumulate_feature(total1, x, simd.load_scalar(Y, offset1 + feature), reduction)
        total2 = accumulate_feature(total2, x, simd.load_scalar(Y, offset2 + feature), reduction)
        total3 = accumulate_feature(total3, x, simd.load_scalar(Y, offset3 + feature), reduction)
    return total0, total1, total2, total3


@compile_inline
def reduce_row(panel: Array, Y: Array, row: int, reduction: Any) -> Any:
    """Return the rdist of each lane of `panel` and `Y[row]`."""
    total = simd.broadcast_tile(panel, 0)
    for feature in range(Y.shape[1]):
        x = simd.load(panel, feature * simd.count_lanes(total), total)
        y = simd.load_scalar(Y, row * Y.shape[1] + feature)
        total = accumulate_feature(total, x, y, reduction)
    return total
