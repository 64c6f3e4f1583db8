"""A Dask array as a `Dataset`: each chunk is a batch that stays on its worker.

The client computes on the host. Arguments move to each worker's device, and statistics return as
NumPy arrays. Dask rebuilds a lost batch with an empty cache, which costs only time.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset, Transformer
from gpucluster._arrays.devices import HOST, Device, get_device, to_host
from gpucluster._arrays.inputs import is_dask_array, move_off_gpu, read_dask_array, read_weights
from gpucluster._arrays.ops import as_contiguous
from gpucluster._arrays.settings import bind_settings

# The fraction of a worker's memory limit that the batches of its running tasks may take.
_MAX_MEMORY_FRACTION = 0.125


def get_dask_client() -> Any:
    import distributed

    try:
        return distributed.get_client()
    except ValueError:
        raise RuntimeError(
            "A Dask array as X requires a running client. Create a distributed.Client() first."
        ) from None


def list_chunks(samples: Any, sample_weight: Any) -> list[tuple[Any, Any, int]]:
    """Return each chunk's delayed samples, its delayed weights or None, and its start index."""
    import dask.array.core

    chunk_sizes = samples.chunks[0]
    if is_dask_array(sample_weight):
        sample_weight = _read_dask_weights(sample_weight, samples.shape[0])
    elif (sample_weight := read_weights(sample_weight, samples.shape[0])) is not None:
        sample_weight = dask.array.core.from_array(to_host(sample_weight), chunks=(chunk_sizes,))
    weights = itertools.repeat(None)
    if sample_weight is not None:
        weights = sample_weight.astype(np.float64).rechunk((chunk_sizes,)).to_delayed()
    starts = itertools.accumulate(chunk_sizes, initial=0)
    return list(zip(samples.to_delayed(optimize_graph=False)[:, 0], weights, starts, strict=False))


def _read_dask_weights(sample_weight: Any, n_samples: int) -> Any:
    import dask

    weights = read_dask_array(sample_weight)
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have shape ({n_samples},); got {weights.shape}.")
    find_range = dask.delayed(lambda values: (float(values.min()), float(values.max())))
    chunks = zip(weights.to_delayed(), weights.chunks[0], strict=True)
    ranges = dask.compute(*(find_range(chunk) for chunk, chunk_size in chunks if chunk_size))
    if not (np.min(ranges) >= 0 and 0 < np.max(ranges) < np.inf):
        raise ValueError("sample_weight must be finite and non-negative, and not all zero.")
    return weights


class DaskDataset(Dataset):
    def __init__(
        self,
        source: Any,
        sample_weight: Any,
        select_device: Callable[[Array], Device],
        transformer: Transformer,
    ) -> None:
        import dask

        self.device = HOST
        self.n_samples = int(source.shape[0])
        self._client = get_dask_client()
        self._source = source

        def make_batch(rows: Array, weights: Array | None, start: int) -> Batch:
            return Batch(rows, weights, start, select_device(rows), transformer)

        delayed = dask.delayed(bind_settings(make_batch), pure=False)
        chunks = zip(list_chunks(source, sample_weight), source.chunks[0], strict=True)
        self._futures = self._client.compute(
            [delayed(*chunk) for chunk, length in chunks if length]
        )
        bytes_per_sample = source.shape[1] * source.dtype.itemsize
        self._batch_bytes = [length * bytes_per_sample for length in source.chunks[0] if length]
        self._groups = self._group_by_worker()
        transformed = transformer.transform(np.ones((1, source.shape[1]), source.dtype))
        self._summarize(source, transformed, is_query=False)

    def map(
        self, function: Callable[..., Any], *arguments: Any, prefetch: bool = True
    ) -> list[Any]:
        """Pin each task to its batches' worker, or an idle worker would steal it and its data."""
        client = self._client
        task = _make_task(function, arguments)
        futures: dict[tuple[str, tuple[int, ...]], Any] = {}
        timeout = 1.0
        while True:
            for worker, indices in set(self._groups) - set(futures):
                batches = [self._futures[index] for index in indices]
                futures[worker, indices] = client.submit(
                    _compute_statistics, batches, task, workers=worker, pure=False
                )
            pending = [futures[group] for group in self._groups]
            gather = functools.partial(client.gather, pending, asynchronous=True)
            try:
                results = client.sync(gather, callback_timeout=timeout)
            except TimeoutError:  # a task is slow, or is pinned to a worker that has died
                self._groups = self._group_by_worker()
                timeout *= 1.5
                continue
            order = [index for _, indices in self._groups for index in indices]
            by_index = dict(zip(order, itertools.chain(*results), strict=True))
            return [by_index[index] for index in range(len(order))]

    def _group_by_worker(self) -> list[tuple[str, tuple[int, ...]]]:
        """Group the batches' indices into as few tasks as fit, as each task adds latency."""
        import distributed

        while True:
            distributed.wait(self._futures)
            for future in self._futures:
                if future.status != "finished":
                    future.result()  # raises, or waits until the batch is rebuilt
            locations = self._client.who_has(self._futures)
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            owners = [min(locations[future.key], default=None) for future in self._futures]
            if set(owners) <= set(workers):
                break
        groups = []
        for worker, details in workers.items():
            indices = [index for index, owner in enumerate(owners) if owner == worker]
            # A task's batches cannot be spilled while it runs.
            max_bytes = (details["memory_limit"] or math.inf) * _MAX_MEMORY_FRACTION
            n_rounds = max(math.ceil(sum(self._batch_bytes[i] for i in indices) / max_bytes), 1)
            n_tasks = min(n_rounds * details["nthreads"], len(indices))
            groups += [(worker, tuple(indices[offset::n_tasks])) for offset in range(n_tasks)]
        return groups

    def sum_batches(self, function: Callable[..., Array], *arguments: Any) -> Array:
        return sum(self.map(function, *arguments))

    def map_samples(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a persisted Dask array of int32 labels, chunked as the samples are."""
        import dask.array.core

        meta = np.empty_like(self._source._meta, np.int32, shape=(0,))
        task = _make_task(function, arguments)
        compute_chunk = dask.delayed(_compute_chunk, pure=False)
        futures = iter(self._futures)
        arrays = []
        for length in self._source.chunks[0]:
            chunk = compute_chunk(next(futures), task) if length else dask.delayed(meta)
            arrays.append(dask.array.core.from_delayed(chunk, (length,), meta=meta))
        return dask.array.core.concatenate(arrays).persist()


def _make_task(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[Batch], Any]:
    """A closure hides `arguments` from Dask, which would search them for tasks and keys."""

    def run_task(batch: Batch) -> Any:
        with batch.lock, batch.device.activate():
            return function(batch, *_move_to_device(arguments, batch.device))

    return bind_settings(run_task)


def _compute_statistics(batches: list[Batch], task: Callable[[Batch], Any]) -> list[Any]:
    return [move_off_gpu(task(batch)) for batch in batches]


def _compute_chunk(batch: Batch, task: Callable[[Batch], Any]) -> Array:
    return as_contiguous(get_device(batch.source).put(task(batch))).copy()


def _move_to_device(value: Any, device: Device) -> Any:
    """Move float arrays, and objects that can move. Integer arrays index on the host."""
    if device is HOST:
        return value
    if isinstance(value, np.ndarray):
        return device.put(value) if value.dtype.kind == "f" else value
    if type(value) is tuple:
        return tuple(_move_to_device(item, device) for item in value)
    if isinstance(value, functools.partial):
        return functools.partial(value.func, *_move_to_device(value.args, device))
    return value.move_to(device) if hasattr(value, "move_to") else value
