"""Silhouettes (Rousseeuw, 1987), in linear memory and quadratic time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.inputs import as_array, get_float_name, read_samples
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import take
from gpucluster._arrays.sorting import argsort_labels, invert_permutation
from gpucluster._arrays.sparse import slice_rows
from gpucluster._arrays.threads import split_range
from gpucluster._distance.registry import fit_metric
from gpucluster._distance.spherical import SphericalMetric, has_zero_norm
from gpucluster._estimator.call import define_function, open_call
from gpucluster._estimator.costs import estimate_matrix_cost
from gpucluster._estimator.labels import read_labels
from gpucluster._estimator.parameters import (
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    RandomState,
    make_generator,
)
from gpucluster._search.group_sums import sum_column_segments, sum_distances_by_group
from gpucluster._search.precomputed import read_distances, take_matrix_columns
from gpucluster.metrics._groups import Labels, read_groups

_Samples = Annotated[Any, "Samples or, with metric='precomputed', a dense distance matrix."]


@define_function
def silhouette_samples(
    X: _Samples,
    labels: Labels,
    *,
    metric: MetricOrPrecomputed = "euclidean",
    n_jobs: Ignored = None,
    device: DeviceName = "auto",
    **params: Annotated[Any, "The metric's parameters."],
) -> Any:
    """Return (b - a) / max(a, b) for each sample, or 0 if it is alone in its cluster.

    a is the sample's mean distance to the rest of its cluster, and b is the smallest mean distance
    to another cluster.

    Examples
    --------
    >>> from gpucluster.metrics import silhouette_samples
    >>> silhouette_samples([[0], [1], [5]], [0, 0, 1]).tolist()
    [0.8, 0.75, 0.0]
    """
    is_precomputed = metric == "precomputed"

    def read(X: Any) -> Array:
        if is_precomputed:
            return read_distances(as_array(X, "X"), require_square=True)
        return read_samples(X, metric=metric, sparse=True)

    with open_call(
        X,
        read,
        device,
        lambda samples: estimate_matrix_cost(samples.shape[0], samples.shape, metric),
    ) as call:
        xp = call.device.xp
        n_samples = call.samples.shape[0]
        groups, sizes = read_groups(labels, n_samples)
        order = argsort_labels(groups := call.device.put(groups), len(sizes))
        groups = take(groups, order)
        if is_precomputed:
            sum_distances, self_distances = _prepare_precomputed(call.device_samples, order, sizes)
        else:
            sum_distances, self_distances = _prepare_samples(
                call.device_samples, order, sizes, metric, params
            )
        device_sizes = call.device.put(sizes, xp.float64)
        block_size = max(
            compute_block_size(n_samples if is_precomputed else len(sizes), call.device), 256
        )
        blocks = []
        for start, stop in split_range(n_samples, block_size):
            sums = sum_distances(start, stop)
            is_same_group = groups[start:stop, None] == call.device.arange(len(sizes))
            n_others = take(device_sizes, groups[start:stop]) - 1
            a = xp.sum(xp.where(is_same_group, sums, 0.0), axis=1) - self_distances[start:stop]
            a /= xp.maximum(n_others, 1.0)
            b = xp.min(xp.where(is_same_group, xp.inf, sums / device_sizes), axis=1)
            larger = xp.maximum(a, b)
            blocks.append(xp.where(n_others > 0, (b - a) / xp.where(larger > 0, larger, 1.0), 0.0))
        return call.convert_output(take(xp.concat(blocks), invert_permutation(order)))


def _prepare_precomputed(
    matrix: Array, order: Array, sizes: Array
) -> tuple[Callable[[int, int], Array], Array]:
    """Return a function that sums a range of the sorted samples' distances by group, and their
    distances to themselves.
    """
    xp = get_namespace(matrix)
    diagonal = xp.astype(xp.linalg.diagonal(matrix), xp.float64)
    if xp.any(diagonal > 1e-4 * xp.max(matrix)):
        raise ValueError("The precomputed distance matrix must have zeros on its diagonal.")

    def sum_distances(start: int, stop: int) -> Array:
        block = take_matrix_columns(take(matrix, order[start:stop]), order)
        return sum_column_segments(block, np.cumsum(sizes) - sizes)

    return sum_distances, take(diagonal, order)


def _prepare_samples(
    samples: Array, order: Array, sizes: Array, metric_name: str, parameters: dict[str, Any]
) -> tuple[Callable[[int, int], Array], Array]:
    """As `_prepare_precomputed`, for distances that are computed."""
    device = get_device(samples)
    metric = fit_metric(metric_name, parameters, samples)
    # Silhouettes are ratios, so tiny distances can stay scaled up.
    metric = metric if metric.scale == 1 else replace(metric, factor=1.0)
    rows = take(metric.transform(samples), order)
    self_distances = device.zeros(rows.shape[0], device.xp.float64)
    if isinstance(metric, SphericalMetric):
        self_distances = (
            device.xp.astype(has_zero_norm(rows), device.xp.float64) * metric.zero_norm_distance
        )

    def sum_distances(start: int, stop: int) -> Array:
        return sum_distances_by_group(
            slice_rows(rows, start, stop), rows, sizes, metric, get_float_name(samples)
        )

    return sum_distances, self_distances


@define_function
def silhouette_score(
    X: _Samples,
    labels: Labels,
    *,
    metric: MetricOrPrecomputed = "euclidean",
    sample_size: Annotated[int | None, Integer(3), "Score a random subsample of this size."] = None,
    random_state: RandomState = None,
    device: DeviceName = "auto",
    **params: Annotated[Any, "The metric's parameters."],
) -> float:
    """Return the mean of `silhouette_samples`.

    Examples
    --------
    >>> from gpucluster.metrics import silhouette_score
    >>> round(silhouette_score([[0], [1], [10], [11]], [0, 0, 1, 1]), 3)
    0.9
    """
    if sample_size is not None:
        X = read_samples(X, metric=metric, sparse=True)
        X, labels = take_subsample(
            X, labels, draw_subsample(X.shape[0], sample_size, random_state), metric
        )
    values = silhouette_samples(X, labels, metric=metric, device=device, **params)
    return float(np.mean(to_host(as_array(values, "silhouettes"))))


def draw_subsample(n_samples: int, sample_size: int, random_state: Any) -> Array:
    return np.sort(
        make_generator(random_state).choice(n_samples, min(sample_size, n_samples), replace=False)
    )


def take_subsample(samples: Array, labels: Any, indices: Array, metric: str) -> tuple[Array, Array]:
    labels = read_labels(labels, samples.shape[0])
    device = get_device(samples)
    with device.activate():
        rows = take(samples, device.put(indices))
        if metric == "precomputed":
            rows = take_matrix_columns(rows, device.put(indices))
    return rows, take(labels, get_device(labels).put(indices))
