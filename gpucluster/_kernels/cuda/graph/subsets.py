"""List or rank the rows that a mask selects, and gather them as queries."""

from typing import Any

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.interface import Queries

# The rows of one program, in the kernels of this package that have a thread for each.
BLOCK = tl.constexpr(128)
_SCAN_BLOCK = tl.constexpr(1024)
# A program counts one chunk of a mask. It later sums the counts of the chunks before it.
_MAX_CHUNKS = tl.constexpr(1024)


def count_programs(n_rows: int) -> int:
    return int(triton.cdiv(n_rows, BLOCK.value))


def list_positions(mask: Array, count: int | None) -> Array:
    chunk_counts = _count_chunks(mask)
    if count is None:
        count = int(to_host(chunk_counts).sum())
    device = get_device(mask)
    positions = device.empty(count, device.xp.int64)
    if count:
        _launch_scan(mask, chunk_counts, positions, writes_ranks=False)
    return positions


def compute_ranks(mask: Array) -> tuple[Array, Array]:
    """Return the number of true entries before each entry, and counts whose sum is their total."""
    device = get_device(mask)
    ranks = device.empty(mask.shape[0], device.xp.int64)
    chunk_counts = _count_chunks(mask)
    _launch_scan(mask, chunk_counts, ranks, writes_ranks=True)
    return ranks, chunk_counts


def _get_chunk_size(n_rows: int) -> int:
    block = _SCAN_BLOCK.value
    return int(block * max(triton.cdiv(n_rows, block * _MAX_CHUNKS.value), 1))


def _count_chunks(mask: Array) -> Array:
    device = get_device(mask)
    chunk_size = _get_chunk_size(mask.shape[0])
    counts = device.empty(triton.cdiv(mask.shape[0], chunk_size), device.xp.int64)
    launch(
        _count_true,
        counts.shape[0],
        mask_ptr=mask,
        counts_ptr=counts,
        n_rows=mask.shape[0],
        chunk_size=chunk_size,
    )
    return counts


def _launch_scan(mask: Array, chunk_counts: Array, out: Array, writes_ranks: bool) -> None:
    launch(
        _scan_mask,
        chunk_counts.shape[0],
        mask_ptr=mask,
        counts_ptr=chunk_counts,
        out_ptr=out,
        n_rows=mask.shape[0],
        chunk_size=_get_chunk_size(mask.shape[0]),
        writes_ranks=int(writes_ranks),
    )


def select_queries(
    subset: Array,
    rows: Any,
    limits: Any,
    labels: Array | None,
    penalties: Array | None,
    assigned_cells: Array | None,
) -> Queries | None:
    device = get_device(subset)
    if not isinstance(rows, type(subset)):  # rows of a sparse or a precomputed matrix
        return None
    n_queries = subset.shape[0]
    n_features = rows.shape[1]
    xp = device.xp
    # Every field is an array, so that one variant serves every search. Absent ones are dropped.
    queries = Queries(
        rows=device.empty((n_queries, n_features), rows.dtype),
        limits=device.empty(n_queries, xp.float64),
        labels=device.empty(n_queries, xp.int64),
        penalties=device.empty(n_queries, xp.float64),
        assigned_cells=device.empty(n_queries, xp.int64),
        output_indices=device.empty(n_queries, xp.int64),
    )
    fields = {"labels": labels, "penalties": penalties, "assigned_cells": assigned_cells}
    present = {name: values for name, values in fields.items() if values is not None}
    has_limit = isinstance(limits, float)
    block_k = min(triton.next_power_of_2(n_features), 32)
    launch(
        _gather_queries,
        count_programs(n_queries),
        subset_ptr=subset,
        source_ptrs=queries._replace(rows=rows, **present),
        query_ptrs=queries,
        n_queries=n_queries,
        n_features=n_features,
        limit=limits if has_limit else 0.0,
        has_labels=int(labels is not None),
        has_penalties=int(penalties is not None),
        has_cells=int(assigned_cells is not None),
        BLOCK_K=block_k,
    )
    absent = dict.fromkeys(fields.keys() - present.keys())
    return queries._replace(limits=queries.limits if has_limit else limits, **absent)


@jit
def get_rows(n_rows: tl.tensor) -> tl.tensor:
    """Return this program's rows, clamped to the last, and the mask of those that exist."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return tl.minimum(rows, n_rows - 1), rows < n_rows


@jit
def _count_true(
    mask_ptr: tl.tensor, counts_ptr: tl.tensor, n_rows: tl.tensor, chunk_size: tl.tensor
) -> None:
    first_row = tl.program_id(0) * chunk_size
    counts = tl.zeros((_SCAN_BLOCK,), tl.int32)
    for start in range(first_row, tl.minimum(first_row + chunk_size, n_rows), _SCAN_BLOCK):
        rows = start + tl.arange(0, _SCAN_BLOCK).to(tl.int64)
        counts += tl.load(mask_ptr + rows, rows < n_rows, 0).to(tl.int32)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(counts))


@jit
def _scan_mask(
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,  # receives each row's rank if `writes_ranks`, or else each rank's row
    n_rows: tl.tensor,
    chunk_size: tl.tensor,
    writes_ranks: tl.tensor,
) -> None:
    chunks = tl.arange(0, _MAX_CHUNKS)
    first_rank = tl.sum(tl.load(counts_ptr + chunks, chunks < tl.program_id(0), 0))
    first_row = tl.program_id(0) * chunk_size
    for start in range(first_row, tl.minimum(first_row + chunk_size, n_rows), _SCAN_BLOCK):
        rows = start + tl.arange(0, _SCAN_BLOCK).to(tl.int64)
        flags = tl.load(mask_ptr + rows, rows < n_rows, 0).to(tl.int32)
        ranks = first_rank + (tl.cumsum(flags) - flags)
        if writes_ranks != 0:
            tl.store(out_ptr + rows, ranks, rows < n_rows)
        else:
            tl.store(out_ptr + ranks, rows, flags != 0)
        first_rank += tl.sum(flags)


@jit
def _gather_field(
    source_ptr: tl.tensor, rows: tl.tensor, out_ptrs: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(out_ptrs, tl.load(source_ptr + rows, mask, 0), mask)


@jit
def _gather_queries(
    subset_ptr: tl.tensor,
    source_ptrs: Queries,
    query_ptrs: Queries,
    n_queries: tl.tensor,
    n_features: tl.tensor,
    limit: tl.tensor,
    has_labels: tl.tensor,
    has_penalties: tl.tensor,
    has_cells: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> None:
    i, mask = get_rows(n_queries)
    rows = tl.load(subset_ptr + i)
    tl.store(query_ptrs.limits + i, limit, mask)
    tl.store(query_ptrs.output_indices + i, i, mask)
    if has_labels != 0:
        _gather_field(source_ptrs.labels, rows, query_ptrs.labels + i, mask)
    if has_penalties != 0:
        _gather_field(source_ptrs.penalties, rows, query_ptrs.penalties + i, mask)
    if has_cells != 0:
        _gather_field(source_ptrs.assigned_cells, rows, query_ptrs.assigned_cells + i, mask)
    for start in range(0, n_features, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        _gather_field(
            source_ptrs.rows,
            rows[:, None] * n_features + columns,
            query_ptrs.rows + i[:, None] * n_features + columns,
            mask[:, None] & (columns < n_features),
        )
