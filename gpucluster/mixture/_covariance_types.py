"""The shapes of a mixture's covariances.

Computation uses a matrix, or a vector of variances, for each component. The fitted attributes of
"tied" and "spherical" mixtures omit the copies that this implies.
"""

from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.inputs import read_parameter_array

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


def has_matrices(covariance_type: str) -> bool:
    return covariance_type in ("full", "tied")


def compress_components(values: Array, covariance_type: str) -> Array:
    if covariance_type == "tied":
        return np.array(values[0])
    return np.array(values[:, 0] if covariance_type == "spherical" else values)


def read_components(
    values: Any, name: str, covariance_type: str, n_components: int, n_features: int
) -> Array:
    """Validate `values` in the fitted attributes' shape, and return an entry for each component."""
    shape = (n_components, n_features, n_features)[: 2 + has_matrices(covariance_type)]
    compressed_shape = {"tied": shape[1:], "spherical": shape[:1]}.get(covariance_type, shape)
    array = read_parameter_array(values, name, compressed_shape)
    return np.broadcast_to(
        array[:, None] if covariance_type == "spherical" else array, shape
    ).copy()


def count_free_parameters(covariance_type: str, n_components: int, n_features: int) -> int:
    per_matrix = n_features * (n_features + 1) // 2
    counts = {
        "full": n_components * per_matrix,
        "tied": per_matrix,
        "diag": n_components * n_features,
        "spherical": n_components,
    }
    return counts[covariance_type] + n_components * n_features + n_components - 1
