"""Scores that compare the dispersion within clusters with the distances between their means."""

import functools
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, to_host
from gpucluster._arrays.inputs import read_samples
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.sparse import is_sparse
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._distance.registry import fit_metric
from gpucluster._estimator.call import define_function, open_call
from gpucluster._estimator.parameters import DeviceName
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.centroids import compute_group_means
from gpucluster.metrics._groups import Labels, read_groups
from gpucluster.metrics.pairwise import pairwise_distances


def _compute_dispersion(
    X: Any, labels: Any, device: Any, power: float
) -> tuple[Array, Array, Array]:
    """Return the groups' sizes, their means, and the mean `power` of the distances to those."""
    read = functools.partial(read_samples, sparse=True)
    with open_call(X, read, device, lambda samples: Cost(samples.size, 16 * samples.size)) as call:
        groups, sizes = read_groups(labels, call.samples.shape[0])
        groups = call.device.put(groups)
        # Both scores are ratios, so tiny samples can stay scaled up.
        rows = fit_metric("euclidean", {}, call.device_samples).transform(call.device_samples)
        means = compute_group_means(rows, groups, len(sizes))
        backend = get_backend(call.device, is_sparse=is_sparse(rows))
        squares = backend.compute_paired_rdist(rows, None, means, groups, SUM_OF_SQUARES)
        # Scaled, as squares can exceed the largest magnitude that a sample may have.
        scale = float(call.device.xp.max(squares)) or 1.0
        dispersions = compute_group_means(
            (squares[:, None] / scale) ** (power / 2), groups, len(sizes)
        )
        return sizes, to_host(means), to_host(dispersions)[:, 0] * scale ** (power / 2)


@define_function
def calinski_harabasz_score(
    X: Annotated[Any, "The samples."], labels: Labels, *, device: DeviceName = "auto"
) -> float:
    """Return the ratio of the variance between clusters to that within them. Higher is better.

    Examples
    --------
    >>> from gpucluster.metrics import calinski_harabasz_score
    >>> calinski_harabasz_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    50.0
    """
    sizes, means, variances = _compute_dispersion(X, labels, device, 2)
    means = means - means[0]
    between = sizes @ np.sum((means - np.average(means, axis=0, weights=sizes)) ** 2, axis=1)
    within = sizes @ variances
    return (
        float(between * (sizes.sum() - len(sizes)) / (within * (len(sizes) - 1))) if within else 1.0
    )


@define_function
def davies_bouldin_score(
    X: Annotated[Any, "The samples."], labels: Labels, *, device: DeviceName = "auto"
) -> float:
    """Return the mean over clusters of the largest dispersion-to-separation ratio. Lower is better.

    Examples
    --------
    >>> from gpucluster.metrics import davies_bouldin_score
    >>> davies_bouldin_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    0.2
    """
    sizes, means, dispersions = _compute_dispersion(X, labels, device, 1)
    max_ratios = []
    for start, stop in split_range(len(sizes), compute_block_size(len(sizes), HOST)):
        distances = pairwise_distances(means[start:stop], means, device=device)
        ratios = (dispersions[start:stop, None] + dispersions) / np.where(
            distances > 0, distances, np.inf
        )
        max_ratios.append(np.max(ratios, axis=1))
    return float(np.concatenate(max_ratios).mean())
