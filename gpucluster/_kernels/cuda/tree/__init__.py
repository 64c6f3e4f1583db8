"""Building and searching the tree of boxes, for few features."""

from gpucluster._kernels.cuda.tree.building import build_tree, sort_queries
from gpucluster._kernels.cuda.tree.nodes import (
    build_nodes,
    compute_node_labels,
    compute_node_minima,
    find_dense_boxes,
)

__all__ = [
    "build_nodes",
    "build_tree",
    "compute_node_labels",
    "compute_node_minima",
    "find_dense_boxes",
    "sort_queries",
]
