"""HDBSCAN: span the samples by mutual reachability, condense that tree, select stable clusters."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from sklearn.base import ClusterMixin

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer, Real
from gpucluster._arrays.inputs import convert_like
from gpucluster._arrays.ops import take
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.parameters import (
    PYTHON_ONLY,
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    define_estimator,
)
from gpucluster._estimator.state import ArrayField, LinkageField, check_linkage, make_labels_field
from gpucluster._host.condensed_tree import (
    CondensedTree,
    condense_tree,
    find_selected_ancestors,
    select_excess_of_mass,
)
from gpucluster._host.dendrogram import build_linkage_matrix, cut_linkage
from gpucluster._kernels.selection import Cost
from gpucluster._search.centroids import compute_group_means, find_group_medoids
from gpucluster._search.density import compute_core_rdist
from gpucluster._search.spanning_tree import build_spanning_tree
from gpucluster.cluster._density._labels import relabel_by_first_index


@define_estimator
class HDBSCAN(ClusterMixin, MetricEstimator):  # type: ignore[misc]
    """Hierarchical density-based clustering, on the exact minimum spanning tree.

    Attributes
    ----------
    labels_, probabilities_, centroids_, medoids_
        As in scikit-learn. Clusters are numbered by their first sample.
    linkage_ : NumPy array
        The single-linkage tree of mutual reachability, as a SciPy linkage matrix.

    Examples
    --------
    >>> from gpucluster.cluster import HDBSCAN
    >>> X = [[0], [1], [2], [10], [11], [12], [50]]
    >>> HDBSCAN(min_cluster_size=3).fit_predict(X).tolist()
    [0, 0, 0, 1, 1, 1, -1]
    """

    min_cluster_size: Annotated[int, Integer(2), "Smaller groups are noise."] = 5
    min_samples: Annotated[
        int | None,
        Integer(1),
        "A sample's core distance is to its min_samples-th nearest neighbor, counting itself. "
        "None is min_cluster_size.",
    ] = None
    cluster_selection_epsilon: Annotated[
        float, Real(), "Clusters that split at a smaller distance are not split."
    ] = 0.0
    max_cluster_size: Annotated[int | None, Integer(1), "'eom' selects no larger cluster."] = None
    metric: MetricOrPrecomputed = "euclidean"
    metric_params: MetricParams = None
    alpha: Annotated[
        float, Real(exclude_min=True), "Distances, but not core distances, are divided by this."
    ] = 1.0
    algorithm: Ignored = "auto"
    leaf_size: Ignored = 40
    n_jobs: Ignored = None
    cluster_selection_method: Annotated[
        str, Choice("eom", "leaf"), "Select the clusters of most excess of mass, or the leaves."
    ] = "eom"
    allow_single_cluster: Annotated[bool, "Allow the root to be selected."] = False
    store_centers: Annotated[
        str | None,
        Choice("centroid", "medoid", "both"),
        PYTHON_ONLY,
        "Set centroids_ or medoids_, weighted by probabilities_.",
    ] = None
    copy: Ignored = True
    device: DeviceName = "auto"

    _supports_sparse = True
    _fields = MetricEstimator._fields | {
        "linkage_": LinkageField(),
        "labels_": make_labels_field("n_samples", min=-1),
        "probabilities_": ArrayField("n_samples", min=0, is_output=True),
        "centroids_": ArrayField("n_clusters n_features", is_output=True, is_optional=True),
        "medoids_": ArrayField(
            "n_clusters n_features", kinds="biuf", is_output=True, is_optional=True
        ),
    }

    def _check_parameters(self) -> None:
        if self.store_centers and self.metric == "precomputed":
            raise ValueError("store_centers requires samples; got metric='precomputed'.")

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_search_cost(samples, samples.shape[0], self.metric, n_rounds=6)

    def _fit(self, call: Call) -> None:
        min_samples = self.min_samples or self.min_cluster_size
        if (n_samples := call.samples.shape[0]) < max(min_samples, 2):
            raise ValueError(
                "HDBSCAN requires n_samples >= max(min_samples, 2); "
                f"got n_samples={n_samples}, min_samples={min_samples}."
            )
        index = self._build_index(call, use_fine_cells=True)
        # Multiplying the core distances by alpha orders edges as dividing the distances would.
        core_factor = 1.0 if self.alpha == 1 else self._metric.get_rdist_ratio(self.alpha)
        edges = build_spanning_tree(index, compute_core_rdist(index, min_samples) * core_factor)
        self.linkage_ = build_linkage_matrix(edges.lefts, edges.rights, edges.heights / self.alpha)
        self._select_clusters(CondensedTree(*condense_tree(self.linkage_, self.min_cluster_size)))
        if self.store_centers in ("centroid", "both"):
            self.centroids_ = self._compute_centers(call, compute_group_means)
        if self.store_centers in ("medoid", "both"):
            self.medoids_ = self._compute_centers(call, find_group_medoids)

    def _select_clusters(self, tree: CondensedTree) -> None:
        epsilon = self.cluster_selection_epsilon
        allows_root = bool(self.allow_single_cluster)
        n_nodes = len(tree.parents)
        is_allowed = np.append(allows_root, np.ones(n_nodes - 1, bool))
        if self.cluster_selection_method == "eom":
            is_allowed &= tree.sizes <= (self.max_cluster_size or math.inf)
            is_selected = select_excess_of_mass(tree.parents, tree.stabilities, is_allowed)
        else:
            is_selected = is_allowed & (np.bincount(tree.parents[1:], minlength=n_nodes) == 0)
        ancestors = find_selected_ancestors(
            tree.parents, tree.births, is_selected, epsilon, allows_root
        )
        clusters = ancestors[tree.sample_clusters]
        # Every sample is in the root, so only those that leave it last are its members.
        min_root_level = 1 / epsilon if epsilon else tree.deaths[0]
        clusters[(clusters == 0) & (tree.levels < min_root_level)] = -1
        deaths = tree.deaths[clusters]
        ratios = np.divide(tree.levels, deaths, np.ones(len(deaths)), where=tree.levels < deaths)
        self.labels_, _ = relabel_by_first_index(clusters, n_nodes)
        self.probabilities_ = np.where(clusters >= 0, ratios, 0.0)

    def _compute_centers(self, call: Call, compute: Callable[..., Array]) -> Array:
        if not len(members := np.flatnonzero(self.labels_ >= 0)):
            return np.empty((0, self.n_features_in_))
        samples = take(call.device_samples, call.device.put(members))
        weights = call.device.put(self.probabilities_[members])
        return compute(
            samples, self.labels_[members], int(self.labels_.max()) + 1, self._metric, weights
        )

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Any:
        """Return the clusters of DBSCAN's core samples at `eps=cut_distance`, without a new fit."""
        self._check_fitted()
        check_linkage(self.linkage_)
        labels = cut_linkage(
            self.linkage_, self.linkage_[:, 2] <= Real().check("cut_distance", cut_distance)
        )
        labels[np.bincount(labels)[labels] < min_cluster_size] = -1
        return convert_like(relabel_by_first_index(labels, len(labels))[0], self.labels_)
