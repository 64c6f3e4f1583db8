"""Fixed-point sums of rows by label."""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.sums import FixedPoint
from gpucluster._arrays.threads import get_thread_count, map_parallel, split_range
from gpucluster._kernels.cpu import simd
from gpucluster._kernels.jit import (
    allocate_aligned,
    as_index,
    compile_inline,
    compile_kernel,
    make_readonly,
)


class _LabeledRows(NamedTuple):
    X: Array
    weights: Array  # empty if all weights are 1
    labels: Array
    previous_labels: Array  # empty if no row has been summed yet


def sum_by_label(
    X: Array,
    weights: Array | None,
    labels: Array,
    previous_labels: Array | None,
    fixed_point: FixedPoint,
    n_labels: int,
) -> Array:
    n_columns = X.shape[1] + 1
    rows = _LabeledRows(
        X=make_readonly(X),
        weights=make_readonly(np.empty(0) if weights is None else weights),
        labels=make_readonly(labels),
        previous_labels=make_readonly(labels[:0] if previous_labels is None else previous_labels),
    )

    def sum_chunk(start: int, stop: int) -> Array:
        # Padded to full vectors, because a load after a masked store is slow.
        sums = allocate_aligned((n_labels, fixed_point.n_words, -(-n_columns // 8) * 8), np.int64)
        sums.fill(0)
        _sum_changed_rows(rows=rows, start=start, stop=stop, fixed_point=fixed_point, sums=sums)
        return sums

    # Each chunk needs enough rows to amortize clearing and merging its sums. With previous_labels
    # it needs more, because few rows change label.
    min_chunk_size = max(2**19 // n_columns, 2**14 * bool(len(rows.previous_labels)), 64 * n_labels)
    chunk_size = max(-(-len(X) // get_thread_count()), min_chunk_size)
    sums, *partial_sums = map_parallel(sum_chunk, split_range(len(X), chunk_size))
    for partial_sum in partial_sums:
        sums += partial_sum
    return sums[:, :, :n_columns]


@compile_kernel
def _sum_changed_rows(
    rows: _LabeledRows, start: int, stop: int, fixed_point: FixedPoint, sums: Array
) -> None:
    """Update `sums` for each row in `start:stop` whose label differs from its previous label."""
    X, weights, labels, previous_labels = rows
    like = simd.broadcast_tile(labels, 0)
    for i in range(start, stop, simd.count_lanes(like)):
        n_rows = min(simd.count_lanes(like), stop - i)
        changed = simd.make_bitmask(n_rows)
        if len(previous_labels):
            current = simd.load_masked(labels, i, like, n_rows)
            changed = simd.movemask(current != simd.load_masked(previous_labels, i, like, n_rows))
        to_prefetch = changed
        while to_prefetch:  # request all of these scattered rows before reading the first
            simd.prefetch(X, (i + simd.count_trailing_zeros(to_prefetch)) * X.shape[1])
            to_prefetch &= to_prefetch - 1
        while changed:
            row = i + simd.count_trailing_zeros(changed)
            changed &= changed - 1
            weight = simd.load_scalar(weights, row) if len(weights) else 1.0
            previous = simd.load_scalar(previous_labels, row) if len(previous_labels) else -1
            _move_row(X, row, weight, simd.load_scalar(labels, row), previous, fixed_point, sums)


@compile_inline
def _move_row(
    X: Array,
    row: int,
    weight: float,
    label: int,
    previous_label: int,
    fixed_point: FixedPoint,
    sums: Array,
) -> None:
    """Add the row to `sums[label]`. Subtract it from `sums[previous_label]` unless that is -1."""
    stride = sums.shape[2]
    like = simd.broadcast_f64x8(0)
    for feature in range(0, stride, 8):
        n_values = X.shape[1] - feature
        x = simd.convert(
            simd.load_masked(X, row * X.shape[1] + feature, like, n_values), np.float64
        )
        x = simd.where(simd.make_lane_mask(like, n_values), fixed_point.weight_scale, x)
        x = x * weight * fixed_point.scale
        source = previous_label * fixed_point.n_words * stride + feature
        target = label * fixed_point.n_words * stride + feature
        # n_words is nearly always 2. Peel those iterations, as LLVM's unrolling slows a short loop.
        x = _move_word(x, source, target, as_index(0), fixed_point, sums)
        x = _move_word(x, source, target, stride, fixed_point, sums)
        for word in range(2, fixed_point.n_words):
            x = _move_word(x, source, target, word * stride, fixed_point, sums)


@compile_inline
def _move_word(
    x: Any, source: int, target: int, offset: int, fixed_point: FixedPoint, sums: Array
) -> Any:
    """Move `rint(x)` from `source + offset` to `target + offset`. Return the next word's `x`."""
    rounded = simd.rint(x)
    word = simd.convert(rounded, np.int64)
    simd.store(sums, target + offset, simd.load(sums, target + offset, word) + word)
    if source >= 0:  # negative if the row has no previous label
        simd.store(sums, source + offset, simd.load(sums, source + offset, word) - word)
    return (x - rounded) * fixed_point.radix
