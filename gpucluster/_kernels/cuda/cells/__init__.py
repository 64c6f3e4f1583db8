"""Searching cells, for many features, and the steps around a search."""

from gpucluster._kernels.cuda.cells.merging import merge_reciprocal_pairs
from gpucluster._kernels.cuda.cells.steps import (
    check_query_range,
    compute_segment_labels,
    compute_segment_minima,
    convert_rdists,
)

__all__ = [
    "check_query_range",
    "compute_segment_labels",
    "compute_segment_minima",
    "convert_rdists",
    "merge_reciprocal_pairs",
]
