"""Estimates of common jobs' sizes, by which a call selects its device and backend."""

import math

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device
from gpucluster._arrays.memory import require_memory
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.base import PRECOMPUTED
from gpucluster._distance.reductions import SumOfSquares
from gpucluster._distance.registry import get_metric
from gpucluster._kernels.interface import MAX_TREE_FEATURES
from gpucluster._kernels.selection import Cost


def _uses_products(metric: str) -> bool:
    return isinstance(get_metric(metric).reduction, SumOfSquares)


def estimate_matrix_cost(n_queries: int, target_shape: tuple[int, int], metric: str) -> Cost:
    """Return the cost of all distances from `n_queries` samples to samples of `target_shape`."""
    if metric == PRECOMPUTED.name:
        return Cost()
    n_targets, n_features = target_shape
    pair_operations = 6 + n_features / 32 if _uses_products(metric) else 2 * n_features
    portable_operations = (
        n_queries * n_targets * pair_operations + 3 * (n_queries + n_targets) * n_features
    )
    return Cost(n_queries * n_targets * n_features, portable_operations)


def require_matrix_memory(shape: tuple[int, int], dtype_name: str, device: Device) -> None:
    n_bytes = shape[0] * shape[1] * np.dtype(dtype_name).itemsize
    description = f"A {shape[0]:,} × {shape[1]:,} distance matrix"
    require_memory(n_bytes, device, description, "Pass fewer samples at a time")


def estimate_search_cost(queries: Array, n_targets: int, metric: str, n_rounds: float = 1) -> Cost:
    """Return the cost of `n_rounds` searches for the neighbors of `queries` among `n_targets`."""
    if metric == PRECOMPUTED.name:  # nothing to compute that would repay a transfer
        return Cost(is_host_only=is_sparse(queries))
    n_queries, n_features = queries.shape
    has_tree = n_features <= MAX_TREE_FEATURES
    n_scanned = (
        min(n_targets, (math.sqrt(n_targets) + 20) * 2**n_features) if has_tree else n_targets
    )
    pair_operations = 12 + (n_features / 8 if _uses_products(metric) else 3 * n_features)
    return Cost(
        n_queries * (20_000.0 if has_tree else n_targets * n_features / 4) * min(n_rounds, 2),
        n_queries * (5000 + n_scanned * pair_operations) * n_rounds,
    )


def estimate_assignment_cost(queries: Array, n_centers: int, metric: str) -> Cost:
    """Return the cost of finding the nearest of `n_centers` for each query."""
    n_queries, n_features = queries.shape
    if metric in ("euclidean", "sqeuclidean"):
        portable_operations = n_queries * (4 * n_features + 6 * n_centers)
    else:
        portable_operations = estimate_search_cost(queries, n_centers, metric).portable_operations
    return Cost(queries.size * n_centers, portable_operations)
