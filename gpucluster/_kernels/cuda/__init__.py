"""The primitives and steps as fused Triton kernels, launched on CuPy arrays.

In a kernel, `*_ptr` is a pointer, `*_ptrs` is a tensor or named tuple of pointers, and an
uppercase name is a compile-time constant or a named tuple of them. Pass a named tuple of
constants on as an argument: assigning it to a variable would convert its fields to tensors.
"""

# ruff: noqa: F401, F403 (this module's namespace is the backend)

from gpucluster._kernels.cuda.cells import *
from gpucluster._kernels.cuda.graph import *
from gpucluster._kernels.cuda.kmeans import *
from gpucluster._kernels.cuda.matrix import fill_distance_matrix
from gpucluster._kernels.cuda.mixture import *
from gpucluster._kernels.cuda.norms import has_zero_norm, normalize_samples
from gpucluster._kernels.cuda.reductions import compute_paired_rdist
from gpucluster._kernels.cuda.sampling import find_top_priorities
from gpucluster._kernels.cuda.search import count_within, find_k_nearest, list_within
from gpucluster._kernels.cuda.statistics import compute_partial_sum, measure_range
from gpucluster._kernels.cuda.tree import *

NAME = "cuda"
