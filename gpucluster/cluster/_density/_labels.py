"""Canonical numbering of cluster labels."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.ops import count_true, scatter, take
from gpucluster._arrays.sorting import invert_permutation
from gpucluster._arrays.steps import define_step


@define_step
def relabel_by_first_index(labels: Array, n_labels: int) -> tuple[Array, int]:
    """Renumber `labels` in order of first occurrence, and return them with the cluster count.

    `labels` must be less than `n_labels`. The noise label -1 is unchanged.
    """
    device = get_device(labels)
    xp = device.xp
    n_samples = labels.shape[0]
    # Labels and indices are offset by 1, so that noise can sort first.
    first_indices = device.full(n_labels + 1, n_samples + 1, xp.int64)
    scatter("minimum", first_indices, labels + 1, device.arange(1, n_samples + 1))
    first_indices[0] = 0
    new_labels = invert_permutation(xp.argsort(first_indices, stable=True)) - 1
    return take(new_labels, labels + 1), count_true(first_indices <= n_samples) - 1
