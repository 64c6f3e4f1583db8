"""The base of estimators that build a whole tree: reading distances, and cutting the tree."""

import math
from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from sklearn.base import ClusterMixin

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer, Real
from gpucluster._arrays.devices import HOST
from gpucluster._arrays.inputs import as_array, convert_like
from gpucluster._arrays.memory import require_memory
from gpucluster._arrays.ops import take
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.base import PRECOMPUTED
from gpucluster._estimator.call import Call, warn_caller
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.state import (
    ArrayField,
    LinkageField,
    SizeField,
    ValueField,
    check_linkage,
    make_index_field,
    make_labels_field,
)
from gpucluster._host.dendrogram import Merges, build_linkage_matrix, cut_linkage
from gpucluster._kernels.interface import LEAF_SIZE, MAX_TREE_FEATURES
from gpucluster._kernels.selection import Cost
from gpucluster._search.block_index import BlockIndex
from gpucluster._search.condensed import (
    compute_condensed_distances,
    count_condensed_samples,
)
from gpucluster._search.ordering import sort_by_kd_tree
from gpucluster._search.precomputed import make_symmetric, read_distances

LeafClusterCount = Annotated[
    int | None, Integer(1), "The number of clusters in labels_. None uses distance_threshold."
]


class HierarchyEstimator(ClusterMixin, MetricEstimator):  # type: ignore[misc]
    _fields = MetricEstimator._fields | {
        "linkage_": LinkageField(),
        "n_leaves_": SizeField("n_samples"),
        "children_": make_index_field("n_merges 2", "n_nodes"),
        "distances_": ArrayField("n_merges", allows_infinity=True),
        "n_clusters_": SizeField("n_clusters"),
        "labels_": make_labels_field("n_clusters"),
        "n_connected_components_": ValueField(Integer(1)),
    }
    n_clusters: int | None
    distance_threshold: float | None

    @abstractmethod
    def _build_tree(self, call: Call, n_samples: int) -> Merges:
        """Return the n_samples - 1 merges, in the order of the linkage matrix."""

    def _check_parameters(self) -> None:
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError("Exactly one of n_clusters and distance_threshold must be None.")

    def _read_input(self, X: Any, is_fit: bool = False, is_lazy: bool = False) -> Array:
        """Return samples, a square distance matrix or a 1-D condensed one."""
        if (
            self.metric == "precomputed"
            and not is_sparse(X)
            and (array := as_array(X, "X")).ndim == 1
        ):
            self.n_features_in_ = count_condensed_samples(array.shape[0])
            return read_distances(array[:, None], require_square=False)[:, 0]
        samples = super()._read_input(X, is_fit)
        if self.metric != "precomputed" and _is_distance_matrix(samples):
            from scipy.cluster.hierarchy import ClusterWarning

            message = "X looks like a distance matrix, but is read as samples"
            warn_caller(f"{message}. Pass metric='precomputed'.", ClusterWarning)
        return samples

    def _estimate_matrix_cost(self, samples: Array) -> Cost:
        """The cost of a method that stores every distance."""
        if self.metric == "precomputed":
            return Cost(0, 8 * samples.size, is_host_only=is_sparse(samples))
        n_pairs = samples.shape[0] ** 2
        return Cost(n_pairs * samples.shape[1] / 4, n_pairs * (samples.shape[1] + 8))

    def _fit(self, call: Call) -> None:
        n_samples = call.samples.shape[0] if call.samples.ndim == 2 else self.n_features_in_
        if n_samples < 2:
            raise ValueError(f"A tree requires n_samples >= 2; got n_samples={n_samples}.")
        _check_n_clusters(self.n_clusters or 1, n_samples)
        self.linkage_ = build_linkage_matrix(*self._build_tree(call, n_samples))
        self.children_ = self.linkage_[:, :2].astype(np.int64)
        self.distances_ = self.linkage_[:, 2].copy()
        self.n_leaves_ = n_samples
        self.n_connected_components_ = 1
        # As in scikit-learn, a merge at exactly the threshold is not applied.
        self.labels_ = self._cut_tree(
            self.n_clusters, math.nextafter(self.distance_threshold or 0, -1)
        )
        self.n_clusters_ = int(self.labels_.max()) + 1

    def _compute_condensed(
        self, call: Call, n_samples: int, method: str, advice: str, may_sort: bool = False
    ) -> tuple[Array, Array]:
        """Return a condensed matrix that the caller may overwrite, and the order of its samples."""
        if is_sparse(call.samples):
            raise ValueError(
                f"{method} requires every distance, but X is sparse. Use single linkage."
            )
        description = f"{method} with n_samples={n_samples:,} stores all pairwise distances, and"
        require_memory(8 * math.comb(n_samples, 2), HOST, description, advice)
        order = np.arange(n_samples)
        if call.samples.ndim == 1:
            self._metric = PRECOMPUTED
            return HOST.put(call.samples, np.float64) + 0.0, order
        rows = self._fit_metric(call)
        if self._metric is PRECOMPUTED:
            rows = make_symmetric(rows)
        elif may_sort:
            # On the host, as the order breaks ties and each device sorts differently.
            if rows.shape[1] <= MAX_TREE_FEATURES:
                order = sort_by_kd_tree(HOST.put(rows), LEAF_SIZE)[1]
            else:
                order = BlockIndex(HOST.put(rows), self._metric).order
            rows = take(rows, call.device.put(order))
        return compute_condensed_distances(rows, self._metric), order

    def _cut_tree(self, n_clusters: int | None, max_height: float) -> Array:
        n_merges = len(self.linkage_)
        if n_clusters is not None:
            return cut_linkage(self.linkage_, np.arange(n_merges) <= n_merges - n_clusters)
        from scipy.cluster.hierarchy import maxdists

        return cut_linkage(self.linkage_, maxdists(self.linkage_) <= max_height)

    def cut(self, n_clusters: int | None = None, height: float | None = None) -> Any:
        """Return labels from the fitted tree, numbered by first sample.

        Pass either `n_clusters`, which is met exactly, or `height`, which applies every merge whose
        whole subtree is at or below it.
        """
        self._check_fitted()
        check_linkage(self.linkage_)
        if (n_clusters is None) == (height is None):
            raise ValueError("Pass exactly one of n_clusters and height.")
        if n_clusters is not None:
            n_clusters = _check_n_clusters(n_clusters, len(self.linkage_) + 1)
        labels = self._cut_tree(n_clusters, Real().check("height", height or 0))
        return convert_like(labels, self.labels_)


def _is_distance_matrix(samples: Array) -> bool:
    if samples.shape[0] != samples.shape[1]:
        return False
    matrix = HOST.put(samples)
    return bool(
        np.allclose(matrix.diagonal(), 0) and matrix.min() >= 0 and np.allclose(matrix, matrix.T)
    )


def _check_n_clusters(n_clusters: int, n_samples: int) -> int:
    if Integer(1).check("n_clusters", n_clusters) > n_samples:
        raise ValueError(f"n_samples={n_samples} should be >= n_clusters={n_clusters}.")
    return int(n_clusters)
