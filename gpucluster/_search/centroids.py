"""The centroid of each group of samples. Groups are numbered from 0, and none is empty."""

import itertools
from collections.abc import Iterator

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.inputs import as_floats, get_float_name
from gpucluster._arrays.ops import (
    as_contiguous,
    count_group_sizes,
    find_nonzero,
    scatter,
    take,
    take_columns,
)
from gpucluster._arrays.sorting import argsort_labels
from gpucluster._arrays.sparse import as_dense, is_sparse
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.base import Metric
from gpucluster._distance.great_circle import GreatCircleMetric
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._distance.reductions import MismatchCount, SumOfAbsolutes
from gpucluster._kernels.selection import get_backend
from gpucluster._search.group_sums import sum_distances_by_group


def sum_by_host_labels(
    data: Dataset, fixed_point: FixedPoint, labels: Array | None, n_labels: int
) -> tuple[Array, Array]:
    """Return the weighted sum and the weight of the samples with each label, or of all samples."""
    return fixed_point.decode(data.sum_batches(sum_batch, fixed_point, labels, n_labels))


def sum_batch(batch: Batch, fixed_point: FixedPoint, labels: Array | None, n_labels: int) -> Array:
    device = batch.device
    if labels is None:
        batch_labels = device.zeros(len(batch), device.xp.int32)
    else:
        batch_labels = device.put(labels[batch.start : batch.start + len(batch)], device.xp.int32)
    backend = get_backend(device, is_sparse=is_sparse(batch.rows))
    return backend.sum_by_label(
        batch.rows, batch.weights, as_contiguous(batch_labels), None, fixed_point, n_labels
    )


def compute_group_means(
    samples: Array,
    groups: Array,
    n_groups: int,
    metric: Metric = EUCLIDEAN,
    weights: Array | None = None,
) -> Array:
    """Return float64 means. For latitudes and longitudes, these are means on the sphere."""
    if isinstance(metric, GreatCircleMetric):
        vectors = compute_group_means(
            metric.transform(samples), groups, n_groups, EUCLIDEAN, weights
        )
        return metric.convert_to_coordinates(vectors)
    data = Dataset(samples, weights, get_device(samples), EUCLIDEAN)
    sums, total_weights = sum_by_host_labels(data, data.make_fixed_point(), groups, n_groups)
    return sums / total_weights[:, None]


def compute_group_centroids(samples: Array, groups: Array, n_groups: int, metric: Metric) -> Array:
    """Return medians for the Manhattan distance, modes for Hamming's, and otherwise means."""
    if not isinstance(metric.reduction, SumOfAbsolutes | MismatchCount):
        return compute_group_means(samples, groups, n_groups, metric)
    xp = get_namespace(samples)
    samples = as_floats(samples, get_float_name(samples))
    centroids = []
    for members in iterate_group_members(samples, groups, n_groups):
        columns = xp.sort(take(samples, members).T, axis=1, stable=False)
        if isinstance(metric.reduction, MismatchCount):
            centroids.append(xp.astype(_find_modes(columns), xp.float64))
        else:
            middle = columns[:, (members.shape[0] - 1) // 2 : members.shape[0] // 2 + 1]
            centroids.append(xp.mean(xp.astype(middle, xp.float64), axis=1))
    return xp.stack(centroids)


def _find_modes(columns: Array) -> Array:
    """Return the most frequent value of each of the sorted `columns`; the smallest if they tie."""
    device = get_device(columns)
    xp = device.xp
    n_features, n_samples = columns.shape
    is_last = device.full(columns.shape, True, xp.bool)
    is_last[:, :-1] = columns[:, :-1] != columns[:, 1:]
    ends = find_nonzero(is_last)
    counts = ends - xp.concat([device.full(1, -1, xp.int64), ends[:-1]])
    keys = device.zeros(n_features, xp.int64)
    scatter(
        "maximum", keys, ends // n_samples, counts * n_samples + (n_samples - 1 - ends % n_samples)
    )
    return take_columns(columns[:, None, :], n_samples - 1 - keys % n_samples)[:, 0]


def find_group_medoids(
    samples: Array, groups: Array, n_groups: int, metric: Metric, weights: Array
) -> Array:
    """Return each group's sample of least weighted distance to the others, in quadratic time."""
    xp = get_namespace(samples)
    transformed = metric.transform(samples)
    medoids = []
    for members in iterate_group_members(samples, groups, n_groups):
        rows = take(transformed, members)
        sums = sum_distances_by_group(
            rows, rows, np.array(members.shape), metric, "float64", take(weights, members)
        )
        medoids.append(take(members, xp.argmin(sums, axis=0)))
    return as_dense(take(samples, xp.concat(medoids)))


def iterate_group_members(samples: Array, groups: Array, n_groups: int) -> Iterator[Array]:
    """Yield the indices of each group's samples, on the samples' device."""
    order = argsort_labels(get_device(samples).put(groups), n_groups)
    offsets = [0, *np.cumsum(count_group_sizes(groups, n_groups)).tolist()]
    return (order[start:stop] for start, stop in itertools.pairwise(offsets))
