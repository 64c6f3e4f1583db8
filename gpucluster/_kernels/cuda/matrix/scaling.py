"""The range in which a matrix may be computed by inexact arithmetic, and the order of its tiles."""

from typing import NamedTuple

import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._distance.reductions import Reduction, ScaledNorm, SumOfPowers, SumOfSquares
from gpucluster._kernels.cuda.launcher import jit
from gpucluster._kernels.interface import AffineTransform

# With more, the rounding of a float32 sum could exceed `MATRIX_TOLERANCE`.
_MAX_FEATURES = 2**13
# Rows of tiles that share each block of Y in cache.
_GROUP_ROWS = tl.constexpr(8)


class Scaling(NamedTuple):
    scale: float  # multiplies the samples
    out_scale: float  # multiplies their rdist, or its square root


def make_scaling(
    n_features: int,
    reduction: Reduction,
    affine: AffineTransform | None,
    root: bool,
    factor: float,
    out: Array,
) -> Scaling | None:
    """Return None if the entries must come from the exact rdist."""
    if affine is None or n_features > _MAX_FEATURES or not affine.fits_float32:
        return None
    if isinstance(reduction, SumOfPowers | ScaledNorm):
        return None
    scaling = Scaling(1.0, float(factor))
    if isinstance(reduction, SumOfSquares):  # only squares can overflow or underflow
        scaling = Scaling(affine.scale, factor / affine.scale ** (1 if root else 2))
    return scaling if out.itemsize == 8 or 1e-37 < scaling.out_scale < 1e37 else None


@jit
def locate_tile(
    n_rows: tl.tensor, n_columns: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return the first row and the first column of this program's tile, as int64."""
    group_size = _GROUP_ROWS * tl.cdiv(n_columns, BLOCK_N).to(tl.int32)
    first_tile_row = tl.program_id(0) // group_size * _GROUP_ROWS
    n_tile_rows = tl.minimum(tl.cdiv(n_rows, BLOCK_M).to(tl.int32) - first_tile_row, _GROUP_ROWS)
    index = tl.program_id(0) % group_size
    tile_row = first_tile_row + index % n_tile_rows
    return tile_row.to(tl.int64) * BLOCK_M, (index // n_tile_rows).to(tl.int64) * BLOCK_N


@jit
def convert_rdists(rdists: tl.tensor, out_scale: tl.tensor, APPLY_SQRT: tl.constexpr) -> tl.tensor:
    if APPLY_SQRT:
        rdists = tl.sqrt(rdists)
    return rdists * out_scale.to(rdists.dtype)
