"""The steps of k-means."""

from gpucluster._kernels.cuda.kmeans.assignment import find_two_nearest, update_labels
from gpucluster._kernels.cuda.kmeans.means import move_centers
from gpucluster._kernels.cuda.kmeans.seeding import find_near_pairs
from gpucluster._kernels.cuda.kmeans.sums import sum_by_label, update_sums

__all__ = [
    "find_near_pairs",
    "find_two_nearest",
    "move_centers",
    "sum_by_label",
    "update_labels",
    "update_sums",
]
