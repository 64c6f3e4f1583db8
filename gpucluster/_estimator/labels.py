"""Reading class and cluster labels. Classes are kept on the host, where they may be strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device, to_host
from gpucluster._arrays.inputs import as_array
from gpucluster._arrays.ops import take

# NumPy pads every string of an array to the longest.
_MAX_PADDED_LENGTH = 32


def make_label_array(labels: Sequence[Any]) -> Array:
    """Return `labels` as an array, of objects if they are long strings."""
    is_text = len(labels) and isinstance(labels[0], str) and set(map(type, labels)) == {str}
    if is_text and max(map(len, labels)) > _MAX_PADDED_LENGTH:
        return np.array(labels, object)
    return as_array(labels, "y")


def read_labels(y: Any, n_samples: int, *, multi_output: bool = False) -> Array:
    """Return a label for each sample or, with `multi_output`, perhaps a column for each output.

    A vector of integer values stays on its device. Anything else moves to the host.
    """
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    labels = make_label_array(y) if isinstance(y, list | tuple) else as_array(y, "y")
    if (device := get_device(labels)) is not HOST and labels.shape == (n_samples,):
        xp = device.xp
        with device.activate():
            is_float = xp.isdtype(labels.dtype, "real floating")
            if (
                xp.all(labels % 1 == 0)
                if is_float
                else xp.isdtype(labels.dtype, ("bool", "integral"))
            ):
                return labels
    labels = to_host(labels)
    if not (multi_output and labels.ndim == 2 and labels.shape[1] > 1):
        labels = column_or_1d(labels, warn=True)
    if len(labels) != n_samples:
        raise ValueError(f"X has {n_samples} samples, but y has {len(labels)} labels.")
    if labels.dtype.kind == "O":
        if set(map(type, labels.flat)) == {str}:
            return labels
        if (is_missing := np.vectorize(_is_missing)(labels)).any():
            raise ValueError(f"y has no label in row {np.argwhere(is_missing)[0, 0]}.")
    elif labels.dtype.kind == "f" and not (is_finite := np.isfinite(labels)).all():
        raise ValueError(
            f"y contains NaN or infinity, first in row {np.argwhere(~is_finite)[0, 0]}."
        )
    if labels.dtype.kind not in "biuSU":
        check_classification_targets(labels)
    return labels


def _is_missing(label: Any) -> bool:
    return not isinstance(label, str) and repr(label) in ("None", "nan", "<NA>", "np.float64(nan)")


def decode_labels(classes: Array, codes: Array) -> Array:
    """Return `classes[codes]`: on the device of `codes` for numbers, and otherwise on the host."""
    if classes.dtype.kind not in "biuf":
        return classes[to_host(codes)]
    return take(get_device(codes).put(classes), codes)
