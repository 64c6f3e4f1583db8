"""Gaussian mixtures, fitted by expectation-maximization."""

import functools
import math
import zlib
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.constraints import Choice, Integer, Predicate, Real
from gpucluster._arrays.devices import HOST
from gpucluster._arrays.inputs import as_array, convert_like, read_parameter_array
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._estimator.base import Estimator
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
from gpucluster._estimator.state import BOOLEAN, TEXT, ArrayField, Field, SizeField, ValueField
from gpucluster._kernels.selection import Cost
from gpucluster.cluster._centroid._lloyd import (
    LloydContext,
    compute_mean_variance,
    estimate_lloyd_cost,
    run_lloyd,
)
from gpucluster.cluster._centroid._seeding import init_kmeans_plus_plus, init_random_centers
from gpucluster.mixture._covariance_types import (
    COVARIANCE_TYPES,
    compress_components,
    count_free_parameters,
    has_matrices,
    read_components,
)
from gpucluster.mixture._em import EMState, run_em_step
from gpucluster.mixture._gaussians import (
    Gaussians,
    factor_covariances,
    factor_precisions,
    select_form,
)
from gpucluster.mixture._responsibilities import (
    evaluate_mixture,
    make_nearest_responsibilities,
    make_random_responsibilities,
    sum_log_likelihoods,
)

# Equivalent attributes, any of which users may set or edit. In order of precedence.
_COVARIANCE_ATTRIBUTES = ("precisions_cholesky_", "covariances_", "precisions_")


@define_estimator
class GaussianMixture(DensityMixin, Estimator):  # type: ignore[misc]
    """A mixture of Gaussians. A fit stores no responsibilities.

    It computes in float64. On a GPU with slow float64, float32 samples use 48-bit fixed-point
    products instead, wherever their worst-case error is below 1e-7.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_ : float64 arrays
        As in scikit-learn. They may be set or edited by hand.
    converged_, n_iter_, lower_bound_, lower_bounds_
        As in scikit-learn.

    Examples
    --------
    >>> from gpucluster.mixture import GaussianMixture
    >>> model = GaussianMixture(2, means_init=[[0], [10]], random_state=0)
    >>> model.fit([[0], [2], [10], [12]]).means_.round(3).tolist()
    [[1.0], [11.0]]
    >>> model.predict([[3], [9]]).tolist()
    [0, 1]
    """

    n_components: Annotated[int, Integer(1), "The number of Gaussians."] = 1
    _: KW_ONLY
    covariance_type: Annotated[
        str,
        Choice(*COVARIANCE_TYPES),
        "A matrix for each component or one for all; a variance for each feature or one for all.",
    ] = "full"
    tol: Annotated[float, Real(), "Stop once the mean log-likelihood changes by less."] = 1e-3
    reg_covar: Annotated[float, Real(), "Added to every variance."] = 1e-6
    max_iter: Annotated[int, Integer(0), "The maximum iterations of a run."] = 100
    n_init: Annotated[int, Integer(1), "The number of runs, of which the most likely is kept."] = 1
    init_params: Annotated[
        str,
        Choice("kmeans", "k-means++", "random", "random_from_data"),
        "How the initial responsibilities are made.",
    ] = "kmeans"
    weights_init: Annotated[Any, PYTHON_ONLY, "Initial weights, in the shape of weights_."] = None
    means_init: Annotated[Any, PYTHON_ONLY, "Initial means, in the shape of means_."] = None
    precisions_init: Annotated[
        Any, PYTHON_ONLY, "Initial precisions, in the shape of precisions_."
    ] = None
    random_state: RandomState = None
    warm_start: Annotated[bool, PYTHON_ONLY, "Continue from the previous fit."] = False
    verbose: Verbose = 0
    verbose_interval: Ignored = 10
    device: DeviceName = "auto"

    _supports_dask = True
    # A mixture that is built by hand has only weights, means and one covariance attribute.
    _fields = Estimator._fields | {
        "n_features_in_": SizeField("n_features", is_optional=True),
        "device_": ValueField(TEXT, is_optional=True),
        "means_": ArrayField("n_components n_features", kinds="iuf", is_output=True),
        "weights_": ArrayField("n_components", kinds="iuf", min=0, is_output=True),
        **dict.fromkeys(
            _COVARIANCE_ATTRIBUTES,
            ArrayField(None, kinds="iuf", allows_infinity=True, is_output=True, is_optional=True),
        ),
        "converged_": ValueField(BOOLEAN, is_optional=True),
        "n_iter_": ValueField(Integer(0), is_optional=True),
        "lower_bound_": ValueField(Real(-math.inf), is_optional=True),
        "lower_bounds_": ValueField(
            Predicate(lambda v: isinstance(v, list), "a list"), is_optional=True
        ),
        "_covariance_type": ValueField(
            Choice(*COVARIANCE_TYPES), key="covariance_type", is_optional=True
        ),
        "_checksums": ValueField(
            Predicate(lambda v: isinstance(v, dict), "a dict"), key="checksums", is_optional=True
        ),
        "_random_state": Field(key="random_state", is_optional=True),
    }

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the samples `X`."""
        return self._run_fit(
            X, is_incremental=bool(self.warm_start) and hasattr(self, "converged_")
        )

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit, and return each sample's most probable component."""
        return self.fit(X).predict(X)

    def _check_state(self) -> None:
        self._read_model()
        if hasattr(self, "converged_") and not hasattr(self, "_checksums"):  # early format 1
            self._checksums = {
                n: _compute_checksum(getattr(self, n)) for n in _COVARIANCE_ATTRIBUTES
            }

    def _count_runs(self) -> int:
        return 1 if hasattr(self, "converged_") else self.n_init

    def _estimate_fit_cost(self, samples: Array) -> Cost:
        terms = samples.shape[1] if has_matrices(self.covariance_type) else 4
        init_cost = estimate_lloyd_cost(samples, self.n_components, 20)
        return init_cost._replace(operations=80 * samples.size * self.n_components * terms)

    def _estimate_query_cost(self, samples: Array) -> Cost:
        covariance_type = getattr(self, "_covariance_type", self.covariance_type)
        terms = samples.shape[1] if has_matrices(covariance_type) else 4
        return Cost(4 * samples.size * as_array(self.means_, "means_").shape[0] * terms)

    def _fit(self, call: Call) -> None:
        if (n_samples := call.samples.shape[0]) < max(self.n_components, 2):
            raise ValueError(
                "GaussianMixture requires n_samples >= max(n_components, 2); "
                f"got n_samples={n_samples}, n_components={self.n_components}."
            )
        data = call.open_dataset(EUCLIDEAN)
        if hasattr(self, "converged_"):
            best = self._run_em(data, self._read_warm_model(), self.lower_bound_)
        else:
            generator = make_generator(self.random_state)
            runs = (
                self._run_em(data, self._init_model(data, generator), -math.inf)
                for _ in range(self.n_init)
            )
            best = max(runs, key=lambda state: state.lower_bounds[-1:])
        self.__dict__.update(self._describe(best))
        self._random_state = self.random_state
        self.lower_bounds_ = list(best.lower_bounds)
        self.lower_bound_: float = best.lower_bounds[-1] if best.lower_bounds else -math.inf
        self.converged_ = best.has_converged
        self.n_iter_ = len(best.lower_bounds)
        self.device_ = data.device_name
        if self.max_iter and not self.converged_:
            warn_caller(
                "The mixture did not converge. Increase max_iter or tol.", ConvergenceWarning
            )

    def _describe(self, state: EMState) -> dict[str, Any]:
        """Return the fitted attributes that define the model of `state`."""
        model = state.model
        arrays = (
            compress_components(a, self.covariance_type)
            for a in (model.factors, state.covariances, model.precisions)
        )
        attributes = dict(zip(_COVARIANCE_ATTRIBUTES, arrays, strict=True))
        return attributes | {
            "weights_": model.weights,
            "means_": model.means,
            "_covariance_type": self.covariance_type,
            "_checksums": {name: _compute_checksum(array) for name, array in attributes.items()},
        }

    def _run_em(self, data: Dataset, model: Gaussians, initial_bound: float) -> EMState:
        def step(state: EMState) -> EMState:
            result = run_em_step(data, state.model, self.covariance_type, self.reg_covar)
            bounds = (initial_bound, *state.lower_bounds, *result.lower_bounds)
            return result._replace(
                lower_bounds=bounds[1:], has_converged=abs(bounds[-1] - bounds[-2]) < self.tol
            )

        covariances = np.linalg.inv(model.precisions) if model.is_full else 1 / model.precisions
        return self._tasks.iterate(step, EMState(model, covariances), self.max_iter, self._describe)

    def _init_model(self, data: Dataset, generator: np.random.Generator) -> Gaussians:
        shape = (self.n_components, data.n_features)
        initial = {}
        if self.weights_init is not None:
            weights = initial["weights"] = read_parameter_array(
                self.weights_init, "weights_init", shape[:1]
            )
            if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
                raise ValueError("weights_init must be non-negative and sum to 1.")
        if self.means_init is not None:
            initial["means"] = read_parameter_array(self.means_init, "means_init", shape)
        if self.precisions_init is not None:
            precisions = read_components(
                self.precisions_init, "precisions_init", self.covariance_type, *shape
            )
            initial["factors"] = factor_precisions(precisions, "precisions_init")
        if len(initial) == 3:
            return Gaussians(**initial)
        centers, responsibilities = self._init_responsibilities(data, generator)
        identity = (
            np.tile(np.eye(shape[1]), (shape[0], 1, 1))
            if has_matrices(self.covariance_type)
            else np.ones(shape)
        )
        model = Gaussians(np.full(shape[0], 1 / shape[0]), centers, identity)
        state = run_em_step(data, model, self.covariance_type, self.reg_covar, responsibilities)
        return replace(state.model, **initial)

    def _init_responsibilities(
        self, data: Dataset, generator: np.random.Generator
    ) -> tuple[Array, Any]:
        """Return host centers, and a function that gives a batch's initial responsibilities."""
        k = self.n_components
        if self.init_params == "random":
            centers = np.tile(np.median(data.preview, axis=0), (k, 1))
            return centers, functools.partial(
                make_random_responsibilities, int(generator.integers(2**62)), k
            )
        context = LloydContext.from_dataset(data)
        if self.init_params == "random_from_data":
            centers = init_random_centers(data, k, generator)
        elif self.init_params == "k-means++":
            centers = init_kmeans_plus_plus(data, context, k, generator)
        else:
            centers = init_kmeans_plus_plus(data, context, k, generator, 300)
            centers = run_lloyd(
                data, context, centers, 300, 1e-4 * compute_mean_variance(data, context)
            ).centers
        return HOST.put(centers, np.float64), functools.partial(
            make_nearest_responsibilities, context, centers
        )

    def __sklearn_is_fitted__(self) -> bool:
        has_covariances = any(hasattr(self, name) for name in _COVARIANCE_ATTRIBUTES)
        return has_covariances and hasattr(self, "weights_") and hasattr(self, "means_")

    def _read_covariance_attribute(self) -> tuple[str, str]:
        """Return the attribute that defines the covariances, and their type.

        One that was set or edited by hand takes precedence, and has the current `covariance_type`.
        """
        checksums = getattr(self, "_checksums", {})
        names = [name for name in _COVARIANCE_ATTRIBUTES if hasattr(self, name)]
        for name in names:
            if _compute_checksum(getattr(self, name)) != checksums.get(name):
                return name, self.covariance_type
        return names[0], self._covariance_type

    def _read_means(self) -> Array:
        if (means := HOST.put(as_array(self.means_, "means_"), np.float64)).ndim != 2:
            raise ValueError(
                f"means_ must have shape (n_components, n_features); got {means.shape}."
            )
        return means

    def _read_model(self) -> Gaussians:
        """Return the model that the public attributes define."""
        self._check_fitted()
        means = self._read_means()
        name, covariance_type = self._read_covariance_attribute()
        factors = read_components(getattr(self, name), name, covariance_type, *means.shape)
        if name == "precisions_":
            factors = factor_precisions(factors, name)
        elif name == "covariances_" and (factors := factor_covariances(factors)) is None:
            raise ValueError("covariances_ must be positive definite.")
        self.n_features_in_ = means.shape[1]
        return Gaussians(
            read_parameter_array(self.weights_, "weights_", means.shape[:1]), means, factors
        )

    def _read_warm_model(self) -> Gaussians:
        model = self._read_model()
        fitted = (len(model.means), self._read_covariance_attribute()[1])
        if fitted != (self.n_components, self.covariance_type):
            raise ValueError(
                f"warm_start cannot continue a fit of (n_components, covariance_type) = {fitted} "
                f"with {(self.n_components, self.covariance_type)}."
            )
        return model

    def predict(self, X: Any) -> Any:
        """Return each sample's most probable component."""
        return self._map_queries(self._map_batch, X, self._read_model(), "labels")

    def predict_proba(self, X: Any) -> Any:
        """Return each component's probability for each sample."""
        return self._map_queries(self._map_batch, X, self._read_model(), "probabilities")

    def score_samples(self, X: Any) -> Any:
        """Return each sample's log-likelihood."""
        return self._map_queries(self._map_batch, X, self._read_model(), "log_likelihoods")

    def _map_batch(self, batch: Batch, model: Gaussians, output_name: str) -> Array:
        return evaluate_mixture(batch, select_form(model, batch.device), output_name)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood of the samples."""
        log_likelihood, n_samples = self._sum_log_likelihoods(X)
        return log_likelihood / n_samples

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        log_likelihood, n_samples = self._sum_log_likelihoods(X)
        return self._count_parameters() * math.log(n_samples) - 2 * log_likelihood

    def aic(self, X: Any) -> float:
        """Return the Akaike information criterion. Lower is better."""
        return -2 * self._sum_log_likelihoods(X)[0] + 2 * self._count_parameters()

    def _sum_log_likelihoods(self, X: Any) -> tuple[float, int]:
        model = self._read_model()

        def compute(call: Call) -> tuple[float, int]:
            data = call.open_dataset(EUCLIDEAN, is_query=True)
            return math.fsum(
                data.map(sum_log_likelihoods, select_form(model, data.device))
            ), data.n_samples

        return self._run_query(compute, X)

    def _count_parameters(self) -> int:
        return count_free_parameters(
            self._read_covariance_attribute()[1], *self._read_means().shape
        )

    def sample(self, n_samples: int = 1) -> tuple[Any, Any]:
        """Return random samples of the mixture and their components, ordered by component."""
        model = self._read_model()
        generator = make_generator(getattr(self, "_random_state", self.random_state))
        sizes = generator.multinomial(Integer(1).check("n_samples", n_samples), model.weights)
        blocks = []
        for size, mean, factor in zip(sizes, model.means, model.factors, strict=True):
            noise = generator.standard_normal((size, len(mean)))
            blocks.append(
                mean + (noise @ np.linalg.inv(factor) if model.is_full else noise / factor)
            )
        components = np.repeat(np.arange(len(sizes)), sizes)
        return convert_like(np.vstack(blocks), self.means_), convert_like(components, self.means_)


def _compute_checksum(values: Any) -> int:
    return zlib.crc32(HOST.put(as_array(values, "A covariance attribute"), np.float64).tobytes())
