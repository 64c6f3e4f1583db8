"""Fixed-point sums of rows by label. Integer atomics make the order of additions irrelevant.

Rows are first grouped by label, so that a tile of them takes one atomic for each word of a sum. An
entry i adds row i, and an entry ~i subtracts it.
"""

import math
from typing import Any

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.sparse import is_sparse
from gpucluster._arrays.sums import FixedPoint
from gpucluster._kernels.cuda.kmeans.grouping import (
    TILE_SIZE,
    Grouping,
    add_entries,
    count_counters,
    count_tile_programs,
    load_tile,
    make_grouping,
    reset_counts,
    sort_entries,
)
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.reductions import reduce_any
from gpucluster._kernels.interface import WeightedRows

_BLOCK_SIZE = 512


def sum_by_label(
    X: Array,
    weights: Array | None,
    labels: Array,
    previous_labels: Array | None,
    fixed_point: FixedPoint,
    n_labels: int,
) -> Array:
    data = WeightedRows(X, weights, fixed_point)
    totals, counts = _allocate_totals(data, n_labels)
    _add_relabeled_rows(data, labels, previous_labels, None, totals, counts)
    return totals


def update_sums(labels: Array, data: WeightedRows, n_labels: int, cache: dict[str, Any]) -> Array:
    if is_sparse(data.rows):
        return None
    previous_labels, totals, counts = cache.pop("cuda_sums", (None, None, None))
    if totals is None or totals.shape[0] != n_labels:
        previous_labels = None
        totals, counts = _allocate_totals(data, n_labels)
    labels_copy = (
        get_device(labels).xp.empty_like(labels) if previous_labels is None else previous_labels
    )
    _add_relabeled_rows(data, labels, previous_labels, labels_copy, totals, counts)
    cache["cuda_sums"] = labels_copy, totals, counts
    return totals


def _allocate_totals(data: WeightedRows, n_labels: int) -> tuple[Array, Array]:
    """Return zeros for the sums and for a grouping's counts, which one launch fills."""
    device = get_device(data.rows)
    n_samples, n_features = data.rows.shape
    shape = (n_labels, data.fixed_point.n_words, n_features + 1)
    n_words = math.prod(shape)
    offset = n_words + n_words % 2  # keeps the counts aligned, which selects the compiled variant
    zeros = device.zeros(offset + count_counters(n_samples, n_labels) + 1, device.xp.int64)
    return zeros[:n_words].reshape(shape), zeros[offset:]


def _add_relabeled_rows(
    data: WeightedRows,
    labels: Array,
    previous_labels: Array | None,
    labels_copy: Array | None,
    totals: Array,
    counts: Array,
) -> None:
    X, weights, fixed_point = data
    n_samples, n_features = X.shape
    if n_samples == 0:
        return
    n_entries = n_samples * (1 if previous_labels is None else 2)
    grouping = make_grouping(get_device(X), n_entries, totals.shape[0], counts)
    # Consumer GPUs are 64 times slower in float64. Scaling by a power of two is exact in float32,
    # unless the value underflows, and then each of three words is 0 in either precision.
    is_scalable = fixed_point.n_words <= 3 and 2.0**-70 < fixed_point.scale < 2.0**120
    block_k = 4 if n_features <= 8 else 32 if n_features <= 96 else 128
    with launch_together():
        launch(
            _list_relabeled_rows,
            triton.cdiv(n_samples, _BLOCK_SIZE),
            labels_ptr=labels,
            previous_labels_ptr=previous_labels,
            labels_copy_ptr=labels_copy,
            n_samples=n_samples,
            grouping=grouping,
            BLOCK_M=_BLOCK_SIZE,
        )
        sort_entries(grouping)
        launch(
            _sum_tiles,
            count_tile_programs(grouping),
            num_warps=triton.cdiv(block_k, 32),
            x_ptr=X,
            weights_ptr=weights,
            n_features=n_features,
            fixed_point=fixed_point,
            grouping=grouping,
            totals_ptr=totals,
            USE_FLOAT32=X.itemsize == 4 and weights is None and is_scalable,
            N_WORDS=fixed_point.n_words,
            BLOCK_M=32 if block_k == 4 else 8,
            BLOCK_K=block_k,
        )


@jit
def _list_relabeled_rows(
    labels_ptr: tl.tensor,  # (n_samples,)
    previous_labels_ptr: tl.tensor,  # (n_samples,), or None
    labels_copy_ptr: tl.tensor,  # (n_samples,), or None; may be previous_labels_ptr
    n_samples: tl.tensor,
    grouping: Grouping,
    BLOCK_M: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = rows < n_samples
    labels = tl.load(labels_ptr + rows, mask, 0).to(tl.int32)
    if previous_labels_ptr is not None:
        previous_labels = tl.load(previous_labels_ptr + rows, mask, 0).to(tl.int32)
        mask &= labels != previous_labels
    if reduce_any(mask):
        add_entries(rows, labels, mask, grouping)
        if previous_labels_ptr is not None:
            add_entries(~rows, previous_labels, mask, grouping)
        if labels_copy_ptr is not None:
            tl.debug_barrier()  # every thread must have read the previous labels
            tl.store(labels_copy_ptr + rows, labels, mask)


@jit
def _round_to_word(values: tl.tensor) -> tl.tensor:
    """Round values of at most 2**51 to nearest even. Return them as floats and as int64.

    Adding the bias leaves no fraction bits.
    """
    if values.dtype == tl.float64:
        bias = tl.full((), 1.5 * 2.0**52, tl.float64)
        biased = values + bias
        rounded = biased - bias
        words = biased.to(tl.int64, bitcast=True) - bias.to(tl.int64, bitcast=True)
    else:
        bias = tl.where(tl.abs(values) < 2.0**23, tl.where(values < 0, -(2.0**23), 2.0**23), 0.0)
        rounded = (values + bias) - bias
        words = rounded.to(tl.int64)
    return rounded, words


@jit
def _add_words(sums: tl.tensor, values: tl.tensor, fixed_point: FixedPoint) -> tl.tensor:
    """Add the words of `values`, summed along axis 0, to the tuple `sums`."""
    values *= tl.cast(fixed_point.scale, values.dtype)
    new_sums = ()
    for word in tl.static_range(len(sums)):
        rounded, words = _round_to_word(values)
        values = (values - rounded) * tl.cast(fixed_point.radix, values.dtype)
        new_sums += (sums[word] + tl.sum(words, 0),)
    return new_sums


@jit
def _apply_weights(
    values: tl.tensor, entries: tl.tensor, mask: tl.tensor, weights_ptr: tl.tensor
) -> tl.tensor:
    """Return `values` times each entry's weight, negated if the entry subtracts its row."""
    if weights_ptr is not None:
        values *= tl.load(weights_ptr + tl.maximum(entries, ~entries), mask, 0)
    return tl.where(entries < 0, -values, values)


@jit
def _sum_tiles(
    x_ptr: tl.tensor,  # (n_samples, n_features)
    weights_ptr: tl.tensor,  # (n_samples,), or None
    n_features: tl.tensor,
    fixed_point: FixedPoint,
    grouping: Grouping,
    totals_ptr: tl.tensor,  # (n_labels, N_WORDS, n_features + 1)
    USE_FLOAT32: tl.constexpr,
    N_WORDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = tl.float32 if USE_FLOAT32 else tl.float64
    n_features = n_features.to(tl.int32)
    for tile in range(tl.program_id(0), reset_counts(grouping), tl.num_programs(0)):
        label, entries, mask = load_tile(tile, grouping)
        label_ptr = totals_ptr + label * (N_WORDS * (n_features + 1))
        weights = tl.where(mask, tl.cast(fixed_point.weight_scale, DTYPE), 0)
        weights = _apply_weights(weights, entries, mask, weights_ptr)
        weight_sums = _add_words((tl.zeros((), tl.int64),) * N_WORDS, weights, fixed_point)
        for word in tl.static_range(N_WORDS):
            weight_ptr = label_ptr + word * (n_features + 1) + n_features
            tl.atomic_add(weight_ptr, weight_sums[word], sem="relaxed")

        n_entries = tl.load(grouping.tile_sizes + tile)
        entries_ptr = grouping.tile_entries + tl.cast(tile, tl.int64) * TILE_SIZE
        for first_feature in range(0, n_features, BLOCK_K):
            features = first_feature + tl.arange(0, BLOCK_K)
            is_feature = features < n_features
            sums = (tl.zeros((BLOCK_K,), tl.int64),) * N_WORDS
            for start in range(0, n_entries, BLOCK_M):
                offsets = start + tl.arange(0, BLOCK_M)[:, None]
                is_entry = offsets < n_entries
                block = tl.load(entries_ptr + offsets, is_entry, 0)
                row_ptrs = x_ptr + tl.maximum(block, ~block).to(tl.int64) * n_features
                values = tl.load(row_ptrs + features[None, :], is_entry & is_feature[None, :], 0)
                values = _apply_weights(values.to(DTYPE), block, is_entry, weights_ptr)
                sums = _add_words(sums, values, fixed_point)
            for word in tl.static_range(N_WORDS):
                ptrs = label_ptr + word * (n_features + 1) + features
                tl.atomic_add(ptrs, sums[word], is_feature & (sums[word] != 0), sem="relaxed")
