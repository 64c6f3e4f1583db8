"""Sums of rows by label."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import find_nonzero, scatter, take
from gpucluster._arrays.sums import FixedPoint
from gpucluster._arrays.threads import split_range


def find_relabeled(labels: Array, previous_labels: Array | None) -> Array:
    """Return the indices whose label changed: all of them, if `previous_labels` is None."""
    if previous_labels is None:
        return get_device(labels).arange(labels.shape[0])
    return find_nonzero(labels != previous_labels)


def sum_by_label(
    X: Array,
    weights: Array | None,
    labels: Array,
    previous_labels: Array | None,
    fixed_point: FixedPoint,
    n_labels: int,
) -> Array:
    """Return the change in the (n_labels, n_words, n_features + 1) sums of weighted rows.

    Each row whose label changed is subtracted from the fixed-point sum of its previous label and
    added to that of its new one. If `previous_labels` is None, every row is added.
    """
    device = get_device(X)
    xp = device.xp
    n_columns = X.shape[1] + 1
    label_stride = fixed_point.n_words * n_columns
    deltas = device.zeros(n_labels * label_stride, xp.int64)
    changed = find_relabeled(labels, previous_labels)
    offsets = device.arange(label_stride)
    for start, stop in split_range(changed.shape[0], compute_block_size(32 * label_stride, device)):
        indices = changed[start:stop]
        values = device.full((stop - start, n_columns), fixed_point.weight_scale, xp.float64)
        values[:, :-1] = take(X, indices)
        if weights is not None:
            values *= take(weights, indices)[:, None]
        words = xp.reshape(xp.concat(fixed_point.encode(values), axis=1), (-1,))
        block_labels = take(labels, indices)
        if previous_labels is not None:
            block_labels = xp.concat([block_labels, take(previous_labels, indices)])
            words = xp.concat([words, -words])
        entries = xp.astype(block_labels, xp.int64)[:, None] * label_stride + offsets
        scatter("add", deltas, xp.reshape(entries, (-1,)), words)
    return xp.reshape(deltas, (n_labels, fixed_point.n_words, n_columns))
