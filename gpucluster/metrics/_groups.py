"""Cluster labels as the scores take them."""

from typing import Annotated, Any

from gpucluster._arrays import Array
from gpucluster._arrays.ops import count_group_sizes
from gpucluster._arrays.sorting import encode_labels
from gpucluster._estimator.labels import read_labels

Labels = Annotated[
    Any, "The cluster of each sample. There must be from 2 to n_samples - 1 clusters."
]


def read_groups(labels: Any, n_samples: int) -> tuple[Array, Array]:
    """Return the samples' group indices, on the labels' device, and host group sizes."""
    unique_labels, groups = encode_labels(read_labels(labels, n_samples))
    if not 1 < len(unique_labels) < n_samples:
        raise ValueError(
            f"Number of labels is {len(unique_labels)}. Valid values are 2 to n_samples - 1 "
            "(inclusive)"
        )
    return groups, count_group_sizes(groups, len(unique_labels))
