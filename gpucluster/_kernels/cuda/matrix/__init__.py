"""The distance matrix: by dot products where they are faster, and otherwise by differences."""

from gpucluster._arrays import Array
from gpucluster._distance.reductions import Reduction, SumOfSquares
from gpucluster._kernels.cuda.matrix.differences import fill_by_differences
from gpucluster._kernels.cuda.matrix.products import fill_by_products
from gpucluster._kernels.cuda.matrix.scaling import make_scaling
from gpucluster._kernels.cuda.tiles import DOT_MIN_FEATURES
from gpucluster._kernels.interface import AffineTransform


def fill_distance_matrix(
    X: Array,
    Y: Array,
    reduction: Reduction,
    affine: AffineTransform | None,
    root: bool,
    factor: float,
    out: Array,
) -> None:
    scaling = make_scaling(X.shape[1], reduction, affine, root, factor, out)
    can_use_dot = isinstance(reduction, SumOfSquares) and X.shape[1] >= DOT_MIN_FEATURES
    if scaling and affine and can_use_dot:
        fill_by_products(X, Y, affine, scaling, root, out)
        return
    uses_float32 = X.itemsize == Y.itemsize == out.itemsize == 4
    fill_by_differences(X, Y, reduction, scaling if uses_float32 else None, root, factor, out)
