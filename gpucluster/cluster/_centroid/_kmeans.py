"""K-means: initialize the centers, run Lloyd's algorithm, and keep the best of several runs."""

import functools
from dataclasses import KW_ONLY
from typing import Annotated, Any

from sklearn.exceptions import ConvergenceWarning

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer
from gpucluster._estimator.call import Call, warn_caller
from gpucluster._estimator.parameters import (
    PYTHON_ONLY,
    DeviceName,
    Ignored,
    RandomState,
    Verbose,
    define_estimator,
    make_generator,
)
from gpucluster._kernels.selection import Cost
from gpucluster.cluster._centroid._kmeans_base import (
    CenterMetric,
    ClusterCount,
    Init,
    KMeansBase,
    Tolerance,
)
from gpucluster.cluster._centroid._lloyd import (
    LloydState,
    assign_labels,
    compute_inertia,
    estimate_lloyd_cost,
    run_lloyd,
)

# About how many full passes a run costs, once bounds skip most samples.
_TYPICAL_PASSES = 20


@define_estimator
class KMeans(KMeansBase):
    """K-means clustering, with exact assignments.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_
        As in scikit-learn. Arrays are of the same kind as the input.
    device_, kernels_ : str
        The device and the backend that the fit used.

    Examples
    --------
    >>> from gpucluster.cluster import KMeans
    >>> X = [[5, 3], [-1, 1], [1, -2], [-3, -2]]
    >>> model = KMeans(2, init=[[2, 2], [-1, -2]]).fit(X)
    >>> model.labels_.tolist()
    [0, 1, 1, 1]
    >>> model.cluster_centers_.tolist()
    [[5.0, 3.0], [-1.0, -1.0]]
    """

    n_clusters: ClusterCount = 8
    _: KW_ONLY
    init: Init = "k-means++"
    n_init: Annotated[
        int | str,
        Integer(1),
        Choice("auto"),
        "The number of runs, of which the one of lowest inertia is kept. 'auto' is 10 if init is "
        "'random' or a function, and otherwise 1.",
    ] = "auto"
    max_iter: Annotated[
        int, Integer(1), "The maximum Lloyd iterations of a run, and of the breathing before it."
    ] = 300
    tol: Tolerance = 1e-4
    metric: CenterMetric = "euclidean"
    breathing: Annotated[
        bool,
        "After 'k-means++', move centers from where they are least useful to where the error is "
        "largest, which escapes most local minima.",
    ] = True
    verbose: Verbose = 0
    random_state: RandomState = None
    copy_x: Ignored = True
    algorithm: Annotated[
        str,
        Choice("lloyd", "elkan"),
        PYTHON_ONLY,
        "Accepted for compatibility with scikit-learn. No effect.",
    ] = "lloyd"
    device: DeviceName = "auto"

    _n_random_inits = 10

    def _count_runs(self) -> int:
        return self._count_inits()

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        n_passes: float = min(self.max_iter, _TYPICAL_PASSES)
        if self.breathing and isinstance(self.init, str):  # on a subsample, which may be all of X
            n_passes += min(self.n_clusters, 10) * 8 * min(4096 / samples.shape[0], 1)
        return estimate_lloyd_cost(samples, self.n_clusters, self._count_inits() * n_passes)

    def _fit(self, call: Call, sample_weight: Any = None) -> None:
        generator = make_generator(self.random_state)
        data, context, inits, subset = self._prepare_fit(call, sample_weight, generator)
        tolerance = self._compute_tolerance(data, context)
        breathing_steps = self.max_iter if self.breathing else 0
        iterate = functools.partial(self._iterate_centers, subset)

        def run(init: Array | None) -> tuple[float, LloydState]:
            centers = self._init_centers(data, context, init, generator, breathing_steps)
            state = run_lloyd(data, context, centers, self.max_iter, tolerance, iterate)
            return compute_inertia(data, context, state.centers), state

        self.inertia_, best = min(map(run, inits), key=lambda result: result[0])
        centers = self._store_centers(data, context, best.centers, subset)
        self.labels_ = data.map_samples(assign_labels, context, centers)
        self.n_iter_ = best.n_iter
        if (n_distinct := self.n_clusters - best.n_empty_clusters) < self.n_clusters:
            warn_caller(
                f"Number of distinct clusters ({n_distinct}) found smaller than n_clusters "
                f"({self.n_clusters}): X has only {n_distinct} distinct samples.",
                ConvergenceWarning,
            )
