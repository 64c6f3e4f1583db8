"""DBSCAN of a Dask array: cut space into boxes, cluster each with its halo, and join clusters.

A box's halo is the samples within `eps` of it. With it, a worker has every neighbor of the box's
samples, and so finds its core samples. Only indices near a border, and one index for each cluster,
go to the client.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.dask_dataset import get_dask_client, list_chunks
from gpucluster._arrays.devices import Device, get_device, to_host
from gpucluster._arrays.inputs import check_max_abs, move_off_gpu
from gpucluster._arrays.ops import find_nonzero, take
from gpucluster._arrays.settings import bind_settings
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import MismatchCount
from gpucluster._estimator.call import open_call
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._host.union_find import find_components
from gpucluster._kernels.interface import MAX_TREE_FEATURES
from gpucluster._kernels.selection import Cost
from gpucluster._search.block_index import BlockIndex
from gpucluster._search.density import (
    find_components_within,
    find_core_samples,
    find_nearest_member,
)

_SUBSAMPLE_PER_BOX = 2000
_MAX_INDEX = np.iinfo(np.int64).max


class Job(NamedTuple):
    metric: Metric
    max_rdist: float
    min_samples: int
    device: str

    @property
    def halo_width(self) -> float:
        """No two neighbors differ by more than this in one feature."""
        p = self.metric.reduction.p
        return float(self.max_rdist ** (1 / p if 0 < p < np.inf else 1)) * (1 + 1e-9)


class _Partition(NamedTuple):
    """A box's samples and its halo, on the host, in the order of their global `indices`."""

    rows: Array
    indices: Array
    weights: Array | None
    is_inside: Array
    is_shared: Array  # may be in another partition too


class _Summary(NamedTuple):
    """What the client needs in order to join a partition's clusters with the others'."""

    first_indices: Array  # of each cluster's core samples
    shared_indices: Array  # of the core samples that are shared
    shared_labels: Array


def check_partitionable(metric: Metric, metric_params: Any, n_features: int) -> None:
    has_boxes = metric.supports_pruning and not isinstance(metric.reduction, MismatchCount)
    if n_features > MAX_TREE_FEATURES or not has_boxes:
        raise ValueError(
            f"DBSCAN of a Dask array cuts space into boxes, which requires at most "
            f"{MAX_TREE_FEATURES} features and a norm, angular or geographic metric; got "
            f"n_features={n_features}, metric={metric.name!r}."
        )
    if "V" in metric.parameter_names and not metric_params:
        raise ValueError("DBSCAN of a Dask array requires V or VI in metric_params.")


def run_dask_dbscan(X: Any, sample_weight: Any, job: Job) -> tuple[Any, Any]:
    """Return Dask arrays of the labels and of the core sample mask, chunked as `X` is."""
    import dask.array.core

    def delay(function: Callable[..., Any], *arguments: Any) -> Any:
        return dask.delayed(bind_settings(function), pure=False, traverse=False)(*arguments)

    persist = get_dask_client().persist
    delayed_job = dask.delayed(job, pure=False, traverse=False)
    chunk_sizes = X.chunks[0]
    chunks = persist(
        [delay(_read_chunk, *chunk, delayed_job) for chunk in list_chunks(X, sample_weight)]
    )

    n_boxes = sum(map(bool, chunk_sizes))
    stride = max(X.shape[0] // (_SUBSAMPLE_PER_BOX * n_boxes), 1)
    subsamples = dask.compute(*(delay(_take_subsample, chunk, stride) for chunk in chunks))
    boxes = _make_boxes(np.vstack(subsamples), n_boxes)
    fragments = [delay(_split_by_box, chunk, boxes, job.halo_width) for chunk in chunks]
    partitions = persist(
        [delay(_concatenate_fragments, *(f[box] for f in fragments)) for box in range(len(boxes))]
    )
    del chunks, fragments

    core_masks = persist([delay(_find_cores, partition, delayed_job) for partition in partitions])
    pairs = list(zip(partitions, core_masks, strict=True))
    shared_cores = delay(np.concatenate, [delay(_list_shared_cores, *pair) for pair in pairs])
    results = persist(
        [delay(_cluster_partition, *pair, shared_cores, delayed_job) for pair in pairs]
    )
    label_maps = _join_clusters(dask.compute(*(result[0] for result in results)))

    offsets = np.cumsum([0, *chunk_sizes])
    tables = [
        delay(_split_by_chunk, result[1], label_map, offsets)
        for result, label_map in zip(results, label_maps, strict=True)
    ]
    meta = np.empty_like(X._meta, np.int64, shape=(0, 2))
    arrays = []
    for index, length in enumerate(chunk_sizes):
        chunk = delay(_assemble_chunk, length, meta, *(table[index] for table in tables))
        arrays.append(dask.array.core.from_delayed(chunk, (length, 2), meta=meta))
    output = dask.array.core.concatenate(arrays).persist()
    return output[:, 0], output[:, 1] > 0


def _read_chunk(samples: Array, weights: Array | None, start: int, job: Job) -> _Partition:
    samples = to_host(samples)
    check_max_abs(samples, first_row=start)
    mask = np.ones(len(samples), bool)
    indices = np.arange(start, start + len(samples))
    return _Partition(
        job.metric.transform(samples, start), indices, move_off_gpu(weights), mask, mask
    )


def _take_subsample(chunk: _Partition, stride: int) -> Array:
    return chunk.rows[::stride].astype(np.float64)


def _make_boxes(subsample: Array, n_boxes: int) -> Array:
    """Return (n_boxes, 2, n_features) half-open boxes that fill space and balance `subsample`."""
    whole_space = np.array([[-np.inf], [np.inf]]).repeat(subsample.shape[1], axis=1)
    stack = [(subsample, whole_space, n_boxes)]
    boxes = []
    while stack:
        rows, box, n_boxes = stack.pop()
        if n_boxes == 1 or len(rows) < 2:
            boxes.append(box)
            continue
        feature = np.argmax(np.subtract(*np.quantile(rows, [0.9, 0.1], axis=0)))
        threshold = np.quantile(rows[:, feature], n_boxes // 2 / n_boxes)
        lower_box = box.copy()
        lower_box[1, feature] = box[0, feature] = threshold
        is_lower = rows[:, feature] < threshold
        stack.append((rows[is_lower], lower_box, n_boxes // 2))
        stack.append((rows[~is_lower], box, n_boxes - n_boxes // 2))
    return np.array(boxes)


def _split_by_box(chunk: _Partition, boxes: Array, halo_width: float) -> list[_Partition]:
    fragments = []
    for low, high in boxes:
        is_near = (low - chunk.rows <= halo_width) & (chunk.rows - high <= halo_width)
        near = np.flatnonzero(is_near.all(axis=1))
        rows = chunk.rows[near]
        is_inside = ((rows >= low) & (rows < high)).all(axis=1)
        is_shared = ((rows - low <= halo_width) | (high - rows <= halo_width)).any(axis=1)
        weights = None if chunk.weights is None else chunk.weights[near]
        fragments.append(_Partition(rows, chunk.indices[near], weights, is_inside, is_shared))
    return fragments


def _concatenate_fragments(*fragments: _Partition) -> _Partition:
    columns = zip(*fragments, strict=True)
    return _Partition(
        *(None if arrays[0] is None else np.concatenate(arrays) for arrays in columns)
    )


@contextmanager
def _open_index(partition: _Partition, job: Job) -> Iterator[tuple[BlockIndex, Device]]:
    def estimate_cost(rows: Array) -> Cost:
        return estimate_search_cost(rows, len(rows), job.metric.name, n_rounds=2)

    with open_call(partition.rows, np.asarray, job.device, estimate_cost) as call:
        yield BlockIndex(call.device_samples, job.metric), call.device


def _find_cores(partition: _Partition, job: Job) -> Array:
    """Return a mask of the core samples inside the box."""
    if len(partition.rows) == 0:
        return partition.is_inside
    with _open_index(partition, job) as (index, device):
        weights = (
            None if partition.weights is None else take(device.put(partition.weights), index.order)
        )
        is_core = find_core_samples(index, job.max_rdist, job.min_samples, weights)
        return to_host(index.restore_order(is_core)) & partition.is_inside


def _list_shared_cores(partition: _Partition, is_core: Array) -> Array:
    return partition.indices[is_core & partition.is_shared]


def _cluster_partition(
    partition: _Partition, is_core: Array, shared_cores: Array, job: Job
) -> tuple[_Summary, Array]:
    """Return the summary, and a row of (index, local label, is core) for each sample in the box."""
    is_core = is_core.copy()
    is_core[~partition.is_inside] = np.isin(partition.indices[~partition.is_inside], shared_cores)
    labels = np.full(len(is_core), -1)
    n_clusters = 0
    if is_core.any():
        with _open_index(partition, job) as (index, device):
            is_member = take(device.put(is_core), index.order)
            components, n_clusters = find_components_within(index, is_member, job.max_rdist)
            labels = to_host(index.restore_order(components))
            non_core = find_nonzero(~is_member)
            nearest = to_host(find_nearest_member(index, non_core, is_member, job.max_rdist))
            labels[to_host(take(index.order, non_core))] = np.where(
                nearest >= 0, labels[nearest], -1
            )
    first_indices = np.full(n_clusters, _MAX_INDEX)
    np.minimum.at(first_indices, labels[is_core], partition.indices[is_core])
    is_shared_core = is_core & partition.is_shared
    summary = _Summary(first_indices, partition.indices[is_shared_core], labels[is_shared_core])
    return summary, np.column_stack([partition.indices, labels, is_core])[partition.is_inside]


def _join_clusters(summaries: tuple[_Summary, ...]) -> list[Array]:
    """Join clusters that share a core sample. Return each partition's map to the final labels."""
    first_indices, shared_indices, shared_labels = zip(*summaries, strict=True)
    offsets = np.cumsum([0, *map(len, first_indices)])
    clusters = np.concatenate(list(map(np.add, shared_labels, offsets)))
    _, first, inverse = np.unique(
        np.concatenate(shared_indices), return_index=True, return_inverse=True
    )
    components, _ = find_components(int(offsets[-1]), clusters, clusters[first][inverse])
    min_indices = np.full(len(components), _MAX_INDEX)
    np.minimum.at(min_indices, components, np.concatenate(first_indices))
    return np.split(np.unique(min_indices[components], return_inverse=True)[1], offsets[1:-1])


def _split_by_chunk(table: Array, label_map: Array, offsets: Array) -> list[Array]:
    table = np.column_stack([table[:, 0], np.append(label_map, -1)[table[:, 1]], table[:, 2]])
    fragments = np.split(table, np.searchsorted(table[:, 0], offsets[1:-1]))
    return [fragment - [start, 0, 0] for fragment, start in zip(fragments, offsets, strict=False)]


def _assemble_chunk(length: int, meta: Array, *fragments: Array) -> Array:
    chunk = np.empty((length, 2), np.int64)
    for fragment in fragments:
        chunk[fragment[:, 0]] = fragment[:, 1:]
    return get_device(meta).put(chunk)
