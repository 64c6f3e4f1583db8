"""The condensed distance matrix: the upper triangle, row by row, on the host."""

import math

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.memory import map_ranges
from gpucluster._arrays.threads import split_range
from gpucluster._distance.base import PRECOMPUTED, Metric
from gpucluster._kernels.selection import get_backend
from gpucluster._search.matrix import compute_distance_matrix


def count_condensed_samples(n_distances: int) -> int:
    n_samples = (1 + math.isqrt(1 + 8 * n_distances)) // 2
    if math.comb(n_samples, 2) != n_distances:
        raise ValueError(
            f"A 1-D X is a condensed distance matrix, but len(X)={n_distances} is not n(n-1)/2 "
            "for any integer n. For samples with one feature, pass X.reshape(-1, 1)."
        )
    return n_samples


def compute_condensed_distances(rows: Array, metric: Metric) -> Array:
    """Return the distances between transformed `rows`, or those of a precomputed square matrix.

    They are computed from exact rdists, so that ties are reproducible.
    """
    device = get_device(rows)
    n_samples = rows.shape[0]
    condensed = np.empty(math.comb(n_samples, 2))
    backend = None if metric == PRECOMPUTED else get_backend(device, metric.reduction)

    def fill_block(start: int, stop: int) -> None:
        if backend is None:
            block = rows[start:stop, start:]
        else:
            block = compute_distance_matrix(
                rows[start:stop, :], rows[start:, :], metric, backend, device.xp.float64, None
            )
        offset = len(condensed) - math.comb(n_samples - start, 2)
        for i, distances in enumerate(to_host(block)):
            n_entries = n_samples - start - i - 1
            # Adding zero converts -0.0 to 0.0, so that the bit patterns sort as the values do.
            np.add(distances[i + 1 :], 0.0, out=condensed[offset : offset + n_entries])
            offset += n_entries

    block_size = max(2**25 // n_samples, 64) if device.is_cuda else 64
    map_ranges(fill_block, split_range(n_samples, block_size), device)
    return condensed
