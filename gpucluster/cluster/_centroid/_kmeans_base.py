"""What k-means and mini-batch k-means share: their parameters and their initialization."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Dataset
from gpucluster._arrays.constraints import Choice, Integer, Real
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.inputs import as_array, check_max_abs, read_samples
from gpucluster._estimator.call import Call
from gpucluster._estimator.parameters import ARRAY, CALLABLE
from gpucluster.cluster._centroid._base import CenterEstimator
from gpucluster.cluster._centroid._feature_subset import FeatureSubset
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    compute_label_means,
    compute_mean_variance,
)
from gpucluster.cluster._centroid._seeding import init_kmeans_plus_plus, init_random_centers

ClusterCount = Annotated[int, Integer(1), "The number of clusters."]
Init = Annotated[
    Any,
    Choice("k-means++", "random"),
    ARRAY,
    CALLABLE,
    "The initialization: a method, centers of shape (n_clusters, n_features), a label for each "
    "sample, or a function of (X, n_clusters, random_state) that returns centers.",
]
Tolerance = Annotated[
    float,
    Real(),
    "Stop once the centers' squared shifts sum to at most this fraction of the mean variance.",
]
CenterMetric = Annotated[
    str,
    Choice("euclidean", "cosine"),
    "With 'cosine', centers are unit vectors and the inertia sums cosine distances.",
]


class KMeansBase(CenterEstimator):
    _supports_sparse = _supports_dask = True
    # What n_init="auto" means for a random initialization.
    _n_random_inits: ClassVar[int]
    n_clusters: int
    init: Any
    n_init: Any
    tol: float

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the samples `X`, each of which counts `sample_weight` times."""
        return self._run_fit(X, sample_weight=sample_weight)

    def _count_inits(self) -> int:
        is_random = callable(self.init) or (isinstance(self.init, str) and self.init == "random")
        if self.n_init == "auto":
            return self._n_random_inits if is_random else 1
        return int(self.n_init) if is_random or isinstance(self.init, str) else 1

    def _prepare_fit(
        self,
        call: Call,
        sample_weight: Any,
        generator: np.random.Generator,
        may_compress: bool = True,
    ) -> tuple[Dataset, LloydContext, list[Array | None], FeatureSubset | None]:
        """Return the data, its context, each run's explicit `init`, and any features kept."""
        inits = [self._read_init(call, generator) for _ in range(self._count_inits())]
        initial_centers = [init for init in inits if init is not None and init.ndim == 2]
        max_abs = max((check_max_abs(centers, "init") for centers in initial_centers), default=0.0)
        subset = (
            FeatureSubset.from_nonzero_columns(call.samples, initial_centers)
            if may_compress
            else None
        )
        if subset is not None:
            check_max_abs(call.samples)  # so that an error names the original column
            call = replace(call, samples=subset.compress(call.samples))
            inits = [i if i is None or i.ndim == 1 else subset.compress(i) for i in inits]
        data = self._open_dataset(call, self.n_clusters, sample_weight)
        return data, self._make_context(data, max_abs), inits, subset

    def _read_init(self, call: Call, generator: np.random.Generator) -> Array | None:
        """Return the centers or labels that `init` gives, on the host; None for a method."""
        if isinstance(init := self.init, str):
            return None
        n_samples, n_features = call.samples.shape
        if callable(init):
            random_state = np.random.RandomState(int(generator.integers(2**32)))
            init = init(
                call.convert_output(call.samples), self.n_clusters, random_state=random_state
            )
        init = to_host(as_array(init, "init"))
        if init.shape == (n_samples,) and init.dtype.kind in "iu":
            if init.min() < 0 or init.max() >= self.n_clusters:
                raise ValueError(f"The labels in init must be from 0 to {self.n_clusters - 1}.")
            return init
        if init.shape != (self.n_clusters, n_features):
            raise ValueError(
                f"init must be centers of shape {(self.n_clusters, n_features)}, or an integer "
                f"label for each of the {n_samples} samples; got shape {init.shape}."
            )
        return read_samples(init, "init")

    def _init_centers(
        self,
        data: Dataset,
        context: LloydContext,
        init: Array | None,
        generator: np.random.Generator,
        breathing_steps: int = 0,
    ) -> Array:
        if init is None and self.init == "random":
            return init_random_centers(data, self.n_clusters, generator)
        if init is None:
            return init_kmeans_plus_plus(data, context, self.n_clusters, generator, breathing_steps)
        if init.ndim == 1:
            return compute_label_means(data, context, init, self.n_clusters)
        return data.device.put(np.array(self._metric.transform(init)), data.dtype)

    def _compute_tolerance(self, data: Dataset, context: LloydContext) -> float:
        """Features that were left out count, with a variance of zero."""
        kept_fraction = data.n_features / self.n_features_in_
        return self.tol and self.tol * compute_mean_variance(data, context) * kept_fraction

    def _iterate_centers(
        self, subset: FeatureSubset | None, step: Any, state: Any, max_iter: int
    ) -> Any:
        """Run the iterations as tasks whose callbacks can predict with the current centers."""

        def describe(state: Any) -> dict[str, Any]:
            return {
                "cluster_centers_": state.centers
                if subset is None
                else subset.expand(state.centers)
            }

        return self._tasks.iterate(step, state, max_iter, describe)
