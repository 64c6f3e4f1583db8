"""Small steps before and after a search, each in at most one launch."""

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.ops import is_contiguous
from gpucluster._distance.base import Metric
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.interface import Cells

_BLOCK_SIZE = tl.constexpr(1024)


def check_query_range(query_rows: Array, cells: Cells) -> Cells:
    """The float16 copy takes queries of any size, so the search checks them only without it."""
    return cells


def compute_segment_minima(values: Array, starts: Array) -> Array:
    return _reduce_segments(values, starts, is_labels=False)


def compute_segment_labels(labels: Array, starts: Array) -> Array:
    return _reduce_segments(labels, starts, is_labels=True)


def convert_rdists(rdists: Array, metric: Metric) -> Array | None:
    if metric.is_nonlinear or rdists.itemsize != 8 or not is_contiguous(rdists):
        return None
    launch(
        _convert_rdists,
        triton.cdiv(rdists.shape[0], _BLOCK_SIZE.value),
        rdists_ptr=rdists,
        n_rdists=rdists.shape[0],
        factor=float(metric.factor),
        ROOT=metric.root,
    )
    return rdists


def _reduce_segments(values: Array, starts: Array, is_labels: bool) -> Array:
    results = get_device(values).empty(starts.shape[0] - 1, values.dtype)
    launch(
        _fill_segment_minima,
        results.shape[0],
        values_ptr=values,
        starts_ptr=starts,
        results_ptr=results,
        is_labels=int(is_labels),
    )
    return results


@jit
def _fill_segment_minima(
    values_ptr: tl.tensor, starts_ptr: tl.tensor, results_ptr: tl.tensor, is_labels: tl.tensor
) -> None:
    """If `is_labels`, a segment with different values gets -1."""
    first = tl.load(starts_ptr + tl.program_id(0))
    stop = tl.load(starts_ptr + tl.program_id(0) + 1)
    first_value = tl.load(values_ptr + first)
    minima = tl.full((_BLOCK_SIZE,), first_value, first_value.dtype)
    for start in range(first, stop, _BLOCK_SIZE):
        values = tl.load(values_ptr + tl.minimum(start + tl.arange(0, _BLOCK_SIZE), stop - 1))
        minima = tl.minimum(
            minima, tl.where((is_labels != 0) & (values != first_value), -1, values)
        )
    tl.store(results_ptr + tl.program_id(0), tl.min(minima))


@jit
def _convert_rdists(
    rdists_ptr: tl.tensor, n_rdists: tl.tensor, factor: tl.tensor, ROOT: tl.constexpr
) -> None:
    indices = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    values = tl.load(rdists_ptr + indices, indices < n_rdists, 0)
    values = tl.sqrt(values) if ROOT else values  # correctly rounded in float64
    tl.store(rdists_ptr + indices, values * factor, indices < n_rdists)
