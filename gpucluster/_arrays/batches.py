"""Samples as a sequence of batches, so that one loop serves input of any size.

Samples that fit on the device are one batch, which stays there. Otherwise each pass loads them a
batch at a time.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, Device, get_device, to_host
from gpucluster._arrays.inputs import check_max_abs, check_range, find_min_abs, get_float_name
from gpucluster._arrays.memory import fits_in_budget, fits_on_gpu, get_memory_budget
from gpucluster._arrays.ops import as_contiguous, fetch_scalars, is_contiguous, take
from gpucluster._arrays.sparse import as_dense, get_sparse_module, is_sparse, slice_rows
from gpucluster._arrays.sums import FixedPoint
from gpucluster._arrays.threads import split_range
from gpucluster._arrays.uploads import upload_batches

MIN_BATCH_SIZE = 256
# Labels, bounds, distances and their temporaries.
_WORKING_BYTES_PER_SAMPLE = 48
_CACHED_BYTES_PER_SAMPLE = 16
# The float16 copy from which a GPU filters, and the norms of each of its rows.
_HALF_BYTES_PER_VALUE = 2
_HALF_BYTES_PER_SAMPLE = 12
_MAX_PREVIEW_SAMPLES = 63
_COPIED_BATCH_BYTES = 2**23


class Transformer(Protocol):
    """What a batch needs of a metric."""

    def check_samples(self, samples: Array, name: str = ..., first_row: int = ...) -> float: ...

    def transform(self, samples: Array, first_row: int = ...) -> Array: ...


@dataclass
class Batch:
    source: Array
    source_weights: Array | None
    start: int
    device: Device
    transformer: Transformer | None
    n_total_samples: int = 0
    # Entries can be evicted at any time, so they may only save work.
    cache: dict[str, Any] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.source, self.source_weights, self.start, self.device, self.transformer)

    def __sizeof__(self) -> int:
        """For Dask's memory accounting."""
        return int(self.source.nbytes)

    def __len__(self) -> int:
        return int(self.source.shape[0])

    @functools.cached_property
    def raw(self) -> Array:
        """The samples on the device, neither validated nor transformed."""
        return self.device.put(self.source)

    @functools.cached_property
    def raw_max_abs(self) -> float:
        """Reading this validates the samples."""
        check = check_max_abs if self.transformer is None else self.transformer.check_samples
        return check(self.raw, "X", self.start)

    @functools.cached_property
    def rows(self) -> Array:
        """The samples on the device, validated and transformed."""
        _ = self.raw_max_abs
        return self.transform(self.raw)

    @functools.cached_property
    def weights(self) -> Array | None:
        if self.source_weights is None:
            return None
        return as_contiguous(self.device.put(self.source_weights))

    def transform(self, rows: Array) -> Array:
        return rows if self.transformer is None else self.transformer.transform(rows, self.start)

    def apply_weights(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def unload(self) -> None:
        for name in ("raw", "rows", "weights"):
            vars(self).pop(name, None)


def compute_batch_size(
    source: Array, bytes_per_sample: float, device: Device, is_query: bool
) -> int:
    """Return `n_samples` if all fit the budget, or else a size that takes a quarter of it."""
    batch_size = int(source.shape[0])
    if batch_size <= MIN_BATCH_SIZE:
        return batch_size
    bytes_per_sample += _WORKING_BYTES_PER_SAMPLE
    if not fits_in_budget(bytes_per_sample * batch_size, device):
        batch_size = int(get_memory_budget(device) // (4 * bytes_per_sample))
    # Queries are read once or twice, so an array that is not C-ordered needs no full copy.
    if is_query and device is HOST and isinstance(source, np.ndarray) and not is_contiguous(source):
        batch_size = min(batch_size, _COPIED_BATCH_BYTES // int(source[:1].nbytes))
    return max(batch_size, MIN_BATCH_SIZE)


def _can_stay_on_gpu(source: Array, head: Batch, device: Device, is_query: bool) -> bool:
    """Return whether every copy of `source` fits on the GPU `device`. `head` has its first rows."""
    if not device.is_cuda or is_sparse(source):
        return False
    is_uploaded = head.device != device
    raw = as_contiguous(head.raw) if is_uploaded else head.raw
    rows = head.transform(raw)
    bytes_per_sample = _WORKING_BYTES_PER_SAMPLE + is_uploaded * raw[:1].nbytes
    if rows is not raw:
        bytes_per_sample += rows[:1].nbytes
    if not is_query:
        bytes_per_sample += _HALF_BYTES_PER_SAMPLE + _HALF_BYTES_PER_VALUE * max(rows.shape[1], 16)
    return fits_on_gpu(bytes_per_sample * source.shape[0], device)


class Batches:
    """The loop over samples with optional weights."""

    def __init__(
        self,
        source: Array,
        weights: Array | None,
        device: Device,
        transformer: Transformer | None,
        batch_size: int,
    ) -> None:
        self.device = device
        self.n_samples = int(source.shape[0])
        self._batches = [
            Batch(
                source if stop - start == self.n_samples else slice_rows(source, start, stop),
                None if weights is None else weights[start:stop],
                start,
                device,
                transformer,
                self.n_samples,
            )
            for start, stop in split_range(self.n_samples, batch_size)
        ]

    def iterate(self, prefetch: bool = True) -> Iterator[Batch]:
        """Yield each batch. With `prefetch`, the next one is uploaded meanwhile."""
        if len(self._batches) == 1:
            yield self._batches[0]
            return
        # Later samples' bounds would not fit beside a batch, so each pass recomputes them.
        n_cached = self._max_cached_samples
        uploads = upload_batches([batch.source for batch in self._batches], self.device)
        for batch in self._batches:
            if prefetch:
                batch.raw = next(uploads)
            yield batch
            batch.unload()
            if batch.start + len(batch) > n_cached:
                batch.cache.clear()

    @functools.cached_property
    def _max_cached_samples(self) -> int:
        return get_memory_budget(self.device) // (2 * _CACHED_BYTES_PER_SAMPLE)

    def map[Result](
        self, function: Callable[..., Result], *arguments: Any, prefetch: bool = True
    ) -> list[Result]:
        """Return `function(batch, *arguments)` for each batch, in order."""
        return [function(batch, *arguments) for batch in self.iterate(prefetch)]

    def sum_batches(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """Return the sum of the arrays that `function` returns for the batches."""
        return functools.reduce(operator.add, (function(b, *arguments) for b in self.iterate()))

    def map_samples(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Concatenate results that have a row for each sample: arrays, or sequences of arrays."""
        if len(self._batches) == 1:
            return function(self._batches[0], *arguments)
        outputs: list[Array] = []
        for batch in self.iterate():
            result = function(batch, *arguments)
            is_sequence = isinstance(result, tuple | list)
            arrays = list(map(to_host, result if is_sequence else [result]))
            outputs = outputs or [np.empty((self.n_samples, *a.shape[1:]), a.dtype) for a in arrays]
            for output, array in zip(outputs, arrays, strict=True):
                output[batch.start : batch.start + len(batch)] = array
        return type(result)(outputs) if is_sequence else outputs[0]


class Dataset(Batches):
    """Batches for several passes. A first pass validates them and finds their range."""

    def __init__(
        self,
        source: Array,
        weights: Array | None,
        device: Device,
        transformer: Transformer | None,
        is_query: bool = False,
    ) -> None:
        batch_size = source.shape[0]
        head = Batch(
            slice_rows(source, 0, min(batch_size, 2)), None, 0, get_device(source), transformer
        )
        if transformer is not None:
            if not is_sparse(source):  # the first pass validates it, which saves a synchronization
                with np.errstate(all="ignore"):
                    head.rows = head.transform(head.raw)
            # A transfer and a float64 transform can each hold a copy.
            is_copied = head.device != device or head.rows is not head.raw
            bytes_per_sample = is_copied * 12 * source.size / batch_size
            batch_size = compute_batch_size(source, bytes_per_sample, device, is_query)
            if batch_size < source.shape[0] and _can_stay_on_gpu(source, head, device, is_query):
                batch_size = source.shape[0]
        super().__init__(source, weights, device, transformer, batch_size)
        if transformer is None:
            self._summarize(source, source, is_query, is_transformed=False)
        else:
            self._summarize(source, head.rows, is_query, head.rows is not head.raw)

    @classmethod
    def from_array(cls, rows: Array, weights: Array | None) -> "Dataset":
        """Return one batch of transformed `rows` on their own device, whatever the budget."""
        return cls(rows, weights, get_device(rows), None)

    def _summarize(
        self, source: Array, transformed: Array, is_query: bool, is_transformed: bool = True
    ) -> None:
        self.is_sparse = is_sparse(source)
        self.n_features = int(source.shape[1])
        self.float_name = get_float_name(source)
        self.dtype = getattr(self.device.xp, get_float_name(transformed))
        summaries = _Summary(
            *zip(*self.map(_summarize_batch, is_query, is_transformed), strict=True)
        )
        self.max_abs: float = max(summaries.max_abs)
        self.min_abs: float = min(summaries.min_abs)
        self.min_weight: float = min(summaries.min_weight)
        self.max_weight: float = max(summaries.max_weight)
        self.is_weighted = any(summaries.is_weighted)
        self.device_name: str = summaries.device_name[0]

    def make_fixed_point(self) -> FixedPoint:
        """Sums of unweighted float32 samples are exact; other terms keep at least 44 bits."""
        is_exact = self.dtype == self.device.xp.float32 and not self.is_weighted
        # Each sample also adds its weight, as a value of about `max_abs`.
        min_term = min(self.min_abs, self.max_abs or 1.0) * self.min_weight
        precision = 24 if is_exact else 44
        return FixedPoint.for_range(
            self.n_samples, self.max_abs, self.max_weight, min_term, precision
        )

    def take(self, indices: Array) -> tuple[Array, Array]:
        """Return the transformed samples at ascending host `indices`, and their weights.

        Both may be views.
        """
        results = filter(None, self.map(_take_from_batch, indices, prefetch=False))
        rows, weights = zip(*(map(self.device.put, result) for result in results), strict=True)
        if len(rows) == 1:
            return rows[0], weights[0]
        concat = self.device.xp.concat
        stacked = (
            get_sparse_module(weights[0]).vstack(rows, "csr") if self.is_sparse else concat(rows)
        )
        return stacked, concat(weights)

    @functools.cached_property
    def preview(self) -> Array:
        """A few evenly spaced samples, on the host."""
        stride = -(-self.n_samples // min(_MAX_PREVIEW_SAMPLES, max(2**20 // self.n_features, 3)))
        return HOST.put(as_dense(self.take(np.arange(0, self.n_samples, stride))[0]), np.float64)


class _Summary(NamedTuple):
    """Of one batch or, with a tuple in each field, of all. Minima exclude zeros."""

    device_name: Any
    max_abs: Any
    min_abs: Any
    max_weight: Any = 1.0
    min_weight: Any = 1.0
    is_weighted: Any = False


def _summarize_batch(batch: Batch, is_query: bool, is_transformed: bool) -> _Summary:
    # Only fixed-point sums need `min_abs`, and queries are never summed.
    rows = batch.rows if is_transformed else batch.raw
    max_abs, min_abs = check_range(rows, "X", batch.start, needs_min_abs=not is_query)
    if not is_transformed:
        batch.raw_max_abs = max_abs  # that pass also validated the samples
    summary = _Summary(batch.device.name, max_abs, math.inf if is_query else min_abs)
    if batch.weights is None:
        return summary
    xp = batch.device.xp
    min_weight, max_weight = fetch_scalars(xp.min(batch.weights), xp.max(batch.weights))
    return summary._replace(
        max_weight=max_weight,
        min_weight=min_weight or find_min_abs(batch.weights[:, None]),
        is_weighted=not min_weight == max_weight == 1,
    )


def _take_from_batch(batch: Batch, indices: Array) -> tuple[Array, Array] | None:
    start, stop = np.searchsorted(indices, [batch.start, batch.start + len(batch)])
    if start == stop:
        return None
    device = batch.device
    offsets = indices[start:stop] - batch.start

    def gather(array: Array) -> Array:
        is_all = len(offsets) == len(batch)
        return device.put(array if is_all else take(array, get_device(array).put(offsets)))

    rows = batch.transform(gather(batch.source))
    if batch.source_weights is None:
        return rows, device.full(len(offsets), 1.0, device.xp.float64)
    return rows, as_contiguous(gather(batch.source_weights))
