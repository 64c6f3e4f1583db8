"""OPTICS: order the samples by reachability, then extract clusters from that order.

A step from p to q costs max(core(p), distance). The cheapest step out of any set of visited
samples is one of few edges: to a nearest neighbor of p, if the distance is below core(p); from a
nearest neighbor of q, if it is below core(q); and otherwise an edge of the spanning tree of mutual
reachability. So the ordering on those edges alone is exact, for any `max_eps`.
"""

import math
import sys
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from sklearn.base import ClusterMixin

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer, Predicate, Real
from gpucluster._arrays.devices import HOST, get_device, to_host
from gpucluster._arrays.memory import require_memory
from gpucluster._arrays.ops import as_contiguous, find_nonzero, take
from gpucluster._arrays.sorting import invert_permutation
from gpucluster._estimator.call import Call
from gpucluster._estimator.costs import estimate_search_cost
from gpucluster._estimator.metric_estimator import MetricEstimator
from gpucluster._estimator.parameters import (
    DeviceName,
    Ignored,
    MetricOrPrecomputed,
    MetricParams,
    MinkowskiPower,
    define_estimator,
)
from gpucluster._estimator.state import ArrayField, make_index_field, make_labels_field
from gpucluster._host.reachability import compute_ordering, extract_xi_clusters
from gpucluster._kernels.selection import Cost
from gpucluster._search.density import iterate_neighbors
from gpucluster._search.index import Index
from gpucluster._search.spanning_tree import build_spanning_forest

_BYTES_PER_NEIGHBOR = 100
_FRACTION = Predicate(
    lambda value: isinstance(value, float | np.floating) and bool(0 <= value <= 1),
    "a float from 0 to 1",
)


@define_estimator
class OPTICS(ClusterMixin, MetricEstimator):  # type: ignore[misc]
    """Ordering points to identify the clustering structure.

    Attributes
    ----------
    labels_, ordering_, reachability_, core_distances_, predecessor_, cluster_hierarchy_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.cluster import OPTICS
    >>> model = OPTICS(min_samples=2).fit([[0], [1], [2], [10], [11], [12]])
    >>> model.reachability_.tolist()
    [inf, 1.0, 1.0, 8.0, 1.0, 1.0]
    >>> model.labels_.tolist()
    [0, 0, 0, 1, 1, 1]
    """

    _: KW_ONLY
    min_samples: Annotated[
        float,
        Integer(2),
        _FRACTION,
        "A sample's core distance is to its min_samples-th nearest neighbor, counting itself. A "
        "float is a fraction of n_samples.",
    ] = 5
    max_eps: Annotated[float, Real(), "Samples that are farther apart are never neighbors."] = (
        math.inf
    )
    metric: MetricOrPrecomputed = "minkowski"
    p: MinkowskiPower = 2
    metric_params: MetricParams = None
    cluster_method: Annotated[
        str,
        Choice("xi", "dbscan"),
        "Extract the valleys of the reachability plot, or cut it at eps.",
    ] = "xi"
    eps: Annotated[float | None, Real(), "Where 'dbscan' cuts. None is max_eps."] = None
    xi: Annotated[
        float,
        Real(0, 1 - 1e-12),
        "The smallest relative change in reachability that bounds a valley.",
    ] = 0.05
    predecessor_correction: Annotated[
        bool, "Drop samples at a valley's end that were reached from outside it."
    ] = True
    min_cluster_size: Annotated[
        float | None, Integer(2), _FRACTION, "The minimum size of a valley. None is min_samples."
    ] = None
    algorithm: Ignored = "auto"
    leaf_size: Ignored = 30
    memory: Ignored = None
    n_jobs: Ignored = None
    device: DeviceName = "auto"

    _supports_sparse = True
    _fields = MetricEstimator._fields | {
        "ordering_": make_index_field("n_samples", "n_samples", is_output=True),
        "predecessor_": make_index_field("n_samples", "n_samples", min=-1, is_output=True),
        "labels_": make_labels_field("n_samples", min=-1),
        "core_distances_": ArrayField("n_samples", allows_infinity=True, is_output=True),
        "reachability_": ArrayField("n_samples", allows_infinity=True, is_output=True),
        "cluster_hierarchy_": make_index_field(
            "n_valleys 2", "n_samples", is_output=True, is_optional=True
        ),
    }

    def _check_parameters(self) -> None:
        Real(0, self.max_eps).check("eps", self.eps or 0)

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        return estimate_search_cost(samples, samples.shape[0], self.metric, n_rounds=6)

    def _fit(self, call: Call) -> None:
        n_samples = call.samples.shape[0]
        min_samples = _resolve_count("min_samples", self.min_samples, n_samples)
        min_size = _resolve_count(
            "min_cluster_size", self.min_cluster_size or min_samples, n_samples
        )
        require_memory(
            _BYTES_PER_NEIGHBOR * n_samples * min_samples,
            HOST,
            f"OPTICS of {n_samples:,} samples with min_samples={min_samples:,}",
            "Use HDBSCAN or a smaller min_samples",
        )
        index = self._build_index(call, use_fine_cells=True)
        self._order_samples(index, min_samples, self._metric.convert_to_rdist(self.max_eps))
        ranks = invert_permutation(self.ordering_)
        if self.cluster_method == "xi":
            labels = self._extract_xi(ranks, min_samples, min_size)
        else:
            labels = self._extract_dbscan(self.max_eps if self.eps is None else self.eps)
        self.labels_ = labels[ranks]

    def _order_samples(self, index: Index, min_samples: int, max_rdist: float) -> None:
        core_rdist, edges = _list_edges(index, min_samples, max_rdist)
        order = to_host(index.order)
        inverse = invert_permutation(order)
        ordering, reachability, predecessors = compute_ordering(core_rdist, order, inverse, *edges)
        self.ordering_ = order[ordering]
        self.core_distances_ = self._metric.convert_keeping_infinity(core_rdist[inverse])
        self.reachability_ = self._metric.convert_keeping_infinity(reachability[inverse])
        self.predecessor_ = np.where(predecessors >= 0, order[predecessors], -1)[inverse]

    def _extract_xi(self, ranks: Array, min_samples: int, min_size: int) -> Array:
        """Return labels in the order of `ordering_`."""
        self.cluster_hierarchy_, labels = extract_xi_clusters(
            np.append(self.reachability_[self.ordering_], np.inf),
            np.where(self.predecessor_ >= 0, ranks[self.predecessor_], -1)[self.ordering_],
            self.xi,
            min_samples,
            min_size,
            bool(self.predecessor_correction),
        )
        return labels

    def _extract_dbscan(self, eps: float) -> Array:
        """A sample that is not reachable within `eps` starts a cluster if it is a core sample."""
        eps = min(eps, sys.float_info.max)
        is_far = self.reachability_[self.ordering_] > eps
        is_core = self.core_distances_[self.ordering_] <= eps
        return np.where(is_far & ~is_core, -1, np.cumsum(is_far & is_core) - 1)


def _list_edges(index: Index, min_samples: int, max_rdist: float) -> tuple[Array, list[Array]]:
    """Return the core rdist, and the sources, targets and rdist of the edges that can be steps."""
    device = get_device(index.order)
    xp = device.xp
    _, *columns = zip(*iterate_neighbors(index, min_samples, max_rdist), strict=True)
    neighbor_rdist, neighbors = map(xp.concat, columns)
    core_rdist = as_contiguous(neighbor_rdist[:, -1])
    entries = find_nonzero(
        (neighbors >= 0) & (neighbors != device.arange(index.n_samples)[:, None])
    )
    sources = entries // min_samples
    targets = take(xp.reshape(neighbors, (-1,)), entries)
    rdist = take(xp.reshape(neighbor_rdist, (-1,)), entries)
    # Edges whose reverse may be missing from the target's own neighbors.
    unlisted = find_nonzero(rdist >= take(core_rdist, targets))
    lefts, rights, tree_rdist = map(to_host, build_spanning_forest(index, core_rdist, max_rdist))

    def concatenate(forward: Array, backward: Array, *tree_edges: Array) -> Array:
        return np.concatenate(
            [to_host(xp.concat([forward, take(backward, unlisted)])), *tree_edges]
        )

    return to_host(core_rdist), [
        concatenate(sources, targets, lefts, rights),
        concatenate(targets, sources, rights, lefts),
        concatenate(rdist, rdist, tree_rdist, tree_rdist),
    ]


def _resolve_count(name: str, value: float, n_samples: int) -> int:
    n_required = value if isinstance(value, int) else max(int(float(value) * n_samples), 2)
    if n_required > n_samples:
        raise ValueError(f"{name}={n_required} must be no greater than n_samples={n_samples}.")
    return n_required
