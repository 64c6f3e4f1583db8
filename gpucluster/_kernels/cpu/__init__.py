"""The primitives as vectorized, multithreaded Numba kernels."""

from gpucluster._kernels.cpu.matrix import fill_distance_matrix
from gpucluster._kernels.cpu.nearest import update_assignments
from gpucluster._kernels.cpu.reductions import compute_paired_rdist
from gpucluster._kernels.cpu.search import count_within, find_k_nearest, list_within
from gpucluster._kernels.cpu.sums import sum_by_label

NAME = "cpu"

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
