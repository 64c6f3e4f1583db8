"""The range of queries that a float32 filter can take."""

from gpucluster._arrays import Array
from gpucluster._arrays.inputs import check_max_abs
from gpucluster._kernels.interface import Cells


def drop_overflowing_filter(cells: Cells, query_rows: Array) -> Cells:
    """Remove `cells.affine` if the queries are so far outside its range that float32 overflows."""
    if cells.affine is not None and check_max_abs(query_rows) * cells.affine.scale > 2.0**50:
        return cells._replace(affine=None)
    return cells
