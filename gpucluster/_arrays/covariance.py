"""The sample covariance, for the metrics that estimate `V` or `VI` from the data."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.threads import split_range


def compute_covariance(samples: tuple[Array, ...], origin: Array, is_full: bool) -> Array:
    """Return the covariance matrix of the stacked `samples` if `is_full`, else its diagonal."""
    n_samples = sum(rows.shape[0] for rows in samples)
    n_features = len(origin)
    if n_samples < (min_samples := n_features + 1 if is_full else 2):
        raise ValueError(
            f"Estimating the metric's V or VI requires n_samples >= {min_samples}; "
            f"got n_samples={n_samples}. Pass V or VI."
        )
    device = get_device(samples[0])
    xp = device.xp
    shift = device.put(origin)
    # The block size ignores the memory budget, so that the result does not depend on it.
    block_size = max((2**24 if device.is_cuda else 2**18) // n_features, 256)
    sums = products = 0.0
    for rows in samples:
        for start, stop in split_range(rows.shape[0], block_size):
            block = xp.astype(rows[start:stop, :], xp.float64, copy=False) - shift
            ones = device.full(stop - start, 1.0, xp.float64)
            sums += ones @ block
            products += block.T @ block if is_full else ones @ (block * block)
    sums = to_host(sums)
    correction = (np.outer(sums, sums) if is_full else sums**2) / n_samples
    return (to_host(products) - correction) / (n_samples - 1)


def _compute_scales(covariance: Array) -> Array:
    """Return the divisors that convert `covariance` to a correlation matrix."""
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))
    return np.outer(deviations, deviations)


def is_invertible(covariance: Array) -> bool:
    scales = _compute_scales(covariance)
    return bool(scales.all() and np.linalg.cond(covariance / scales) <= 1e13)


def invert_covariance(covariance: Array) -> Array:
    scales = _compute_scales(covariance)
    if not is_invertible(covariance):
        raise ValueError(
            "metric='mahalanobis' cannot invert the covariance matrix: a feature is constant or "
            "a linear combination of other features. Remove that feature, or pass VI."
        )
    return np.linalg.inv(covariance / scales) / scales
