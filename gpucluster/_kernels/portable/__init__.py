"""The primitives in Array API code. They define what the tuned backends must compute."""

from gpucluster._kernels.portable.matrix import fill_distance_matrix
from gpucluster._kernels.portable.nearest import update_assignments
from gpucluster._kernels.portable.reductions import compute_paired_rdist
from gpucluster._kernels.portable.search import count_within, find_k_nearest, list_within
from gpucluster._kernels.portable.sums import sum_by_label

NAME = "portable"

__all__ = [
    "NAME",
    "compute_paired_rdist",
    "count_within",
    "fill_distance_matrix",
    "find_k_nearest",
    "list_within",
    "sum_by_label",
    "update_assignments",
]
