"""The argument of the step that merges reciprocal nearest neighbors."""

from typing import NamedTuple

from gpucluster._arrays import Array


class ClusterState(NamedTuple):
    """The attributes of each cluster other than its mean."""

    sample_ids: Array  # int64: one of its samples
    sizes: Array  # float64
    penalties: Array  # float64: -1 / (2 * size) for Ward, and otherwise the variance
    neighbors: Array  # int64: its nearest cluster, or -1 if that is unknown
    min_scores: Array  # float64: the score of that cluster, or a lower bound
