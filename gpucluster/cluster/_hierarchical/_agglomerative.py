"""Agglomerative clustering: merge the two nearest clusters until one is left."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Real
from gpucluster._arrays.inputs import as_array, convert_like, get_dtype_kind
from gpucluster._arrays.sparse import is_sparse
from gpucluster._estimator.call import Call, define_function
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._estimator.parameters import (
    PYTHON_ONLY,
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    define_estimator,
)
from gpucluster._host.agglomeration import METHODS
from gpucluster._host.dendrogram import Merges
from gpucluster._kernels.selection import Cost
from gpucluster._search.spanning_tree import build_spanning_tree
from gpucluster.cluster._hierarchical._base import HierarchyEstimator, LeafClusterCount
from gpucluster.cluster._hierarchical._reciprocal import merge_distances, merge_means

_EUCLIDEAN_METRICS = ("euclidean", "l2", "seuclidean", "mahalanobis")
_MEDIAN_BETA = -0.25

_Method = Annotated[
    str,
    Choice(*METHODS),
    "The distance between clusters: as in SciPy, or for 'rms' the root of the mean squared "
    "distance. 'ward', 'centroid' and 'median' require Euclidean distances. 'complete', 'average' "
    "and 'weighted' store all n(n-1)/2 distances.",
]
_Beta = Annotated[
    float,
    Real(_MEDIAN_BETA, 0),
    "For 'median': after p and q merge, the squared distance from k is D²(k, p) / 2 + "
    "D²(k, q) / 2 + beta D²(p, q).",
]


@define_estimator
class AgglomerativeClustering(HierarchyEstimator):
    """Bottom-up hierarchical clustering.

    Attributes
    ----------
    labels_, n_clusters_, n_leaves_, children_, distances_
        As in scikit-learn. Clusters are numbered by their first sample.
    linkage_ : NumPy array
        The tree, as a SciPy linkage matrix.

    Examples
    --------
    >>> from gpucluster.cluster import AgglomerativeClustering
    >>> model = AgglomerativeClustering(2, linkage="single").fit([[1], [2], [5], [7], [9], [10]])
    >>> model.labels_.tolist()
    [0, 0, 1, 1, 1, 1]
    >>> model.cut(height=1).tolist()
    [0, 0, 1, 2, 3, 3]
    """

    n_clusters: LeafClusterCount = 2
    _: KW_ONLY
    metric: MetricOrPrecomputed = "euclidean"
    linkage: _Method = "ward"
    distance_threshold: Annotated[
        float | None, Real(), "Clusters at this distance or more are not merged in labels_."
    ] = None
    beta: _Beta = _MEDIAN_BETA
    metric_params: MetricParams = None
    connectivity: Annotated[
        Any, Choice(None), PYTHON_ONLY, "Connectivity constraints are not supported."
    ] = None
    memory: Ignored = None
    compute_full_tree: Ignored = "auto"
    compute_distances: Ignored = False
    device: DeviceName = "auto"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.linkage in ("centroid", "median", "ward"):
            Choice(*_EUCLIDEAN_METRICS, "precomputed").check(
                f"For {self.linkage} linkage, metric", self.metric
            )

    @property
    def _uses_means(self) -> bool:
        """Whether the clusters' means, sizes and variances determine their distances."""
        has_formula = self.linkage in ("centroid", "ward", "rms") or (
            self.linkage == "median" and self.beta == _MEDIAN_BETA
        )
        return has_formula and self.metric in _EUCLIDEAN_METRICS

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        if self._uses_means or (self.linkage == "single" and samples.ndim == 2):
            return estimate_search_cost(samples, samples.shape[0], self.metric, n_rounds=6)
        return self._estimate_matrix_cost(samples)

    def _build_tree(self, call: Call, n_samples: int) -> Merges:
        method = METHODS.index(self.linkage)
        if self.linkage == "single" and call.samples.ndim == 2:
            return build_spanning_tree(self._build_index(call))
        if self._uses_means:
            merges = merge_means(self._fit_metric(call), method)
            return merges._replace(heights=merges.heights / self._metric.scale)
        name = f"{self.linkage.capitalize()} linkage"
        advice = "Use single, ward or rms linkage of Euclidean samples, which take linear memory"
        distances, order = self._compute_condensed(call, n_samples, name, advice, may_sort=True)
        return merge_distances(distances, order, method, self.beta)


@define_function
def linkage(
    X: Annotated[
        Any, "Samples, a 1-D condensed distance matrix or, with metric='precomputed', a square one."
    ] = None,
    method: _Method = "single",
    metric: MetricOrPrecomputed = "euclidean",
    optimal_ordering: Annotated[
        bool, Choice(False), "Not supported. Use SciPy's optimal_leaf_ordering on the result."
    ] = False,
    *,
    y: Annotated[Any, "SciPy's name for X."] = None,
    beta: _Beta = _MEDIAN_BETA,
    device: DeviceName = "auto",
    **params: Annotated[Any, "The metric's parameters."],
) -> Any:
    """Return SciPy's (n_samples - 1, 4) linkage matrix, in the same kind of array as `X`.

    Examples
    --------
    >>> from gpucluster.cluster import linkage
    >>> linkage([[1], [2], [5]], "complete").tolist()
    [[0.0, 1.0, 1.0, 2.0], [2.0, 3.0, 4.0, 3.0]]
    """
    if (X is None) == (y is None):
        raise TypeError("linkage takes its input as exactly one of X and y.")
    X = y if X is None else X
    if (
        not is_sparse(X)
        and (array := as_array(X, "X")).ndim == 1
        and get_dtype_kind(array) in "biuf"
    ):
        metric = "precomputed"
    model = AgglomerativeClustering(
        1, metric=metric, linkage=method, beta=beta, metric_params=params, device=device
    )
    return convert_like(model.fit(X).linkage_, X)
