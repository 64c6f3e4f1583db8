"""The interface of a metric, with defaults for one that needs no transform and no parameter."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace
from gpucluster._arrays.inputs import as_floats, check_max_abs, get_float_name
from gpucluster._arrays.memory import map_rows
from gpucluster._arrays.sparse import is_sparse
from gpucluster._distance.reductions import SUM_OF_SQUARES, Reduction, SumOfAbsolutes, SumOfPowers


@dataclass(frozen=True)
class Metric:
    """The distance is `apply_nonlinearity(factor * (sqrt(rdist) if root else rdist))`.

    Kernels fuse all of that but the nonlinearity.
    """

    name: str
    reduction: Reduction = SUM_OF_SQUARES
    root: bool = False
    factor: float = 1.0
    # The power of two by which `transform` multiplies tiny samples. `factor` cancels it.
    scale: float = 1.0
    # True if rdist depends only on the features' absolute differences, rises with each, and has a
    # power that obeys the triangle inequality. Otherwise searches use brute force.
    supports_pruning: bool = False
    supports_sparse: bool = False
    aliases: tuple[str, ...] = ()
    parameter_names: ClassVar[tuple[str, ...]] = ()
    allows_zero_norm: ClassVar[bool] = False

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> "Metric":
        """Return the metric with these parameters. Missing ones are estimated from `samples`."""
        return self

    def adapt_to_range(self, max_abs: float, *samples: Array) -> "Metric":
        """Return an equal metric whose rdist neither overflows nor underflows on `samples`."""
        return self

    def get_state(self) -> dict[str, Any]:
        """Return the metric's entry in a saved model."""
        return {"name": self.name}

    def restore(self, state: Mapping[str, Any], n_features: int) -> "Metric":
        """Return the metric that `state` describes. Raises `ValueError` if it is inconsistent."""
        return self.configure({}, np.empty((0, n_features)))

    def check_samples(self, samples: Array, name: str = "X", first_row: int = 0) -> float:
        """Raise if the metric is undefined on `samples`; return their largest magnitude."""
        self.check_layout(samples)
        return check_max_abs(samples, name, first_row)

    def check_layout(self, samples: Array) -> None:
        if is_sparse(samples) and not self.supports_sparse:
            raise ValueError(
                "For sparse X, metric must be one of 'euclidean', 'sqeuclidean', 'cosine'; "
                f"got {self.name!r}."
            )

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        """Return C-ordered float32 or float64 rows. `first_row` offsets indices in errors."""
        return as_floats(samples, "float64" if is_sparse(samples) else get_float_name(samples))

    def count_output_features(self, n_features: int) -> int:
        return n_features

    def bound_max_abs(self, max_abs: float) -> float | None:
        """Bound the transformed samples' magnitudes from the input's, or return None."""
        return max_abs * self.scale

    def compute_norms(self, samples: Array) -> Array:
        """Return the value by which `transform` divides each sample."""
        return get_device(samples).full(samples.shape[0], 1.0, get_namespace(samples).float64)

    @property
    def is_nonlinear(self) -> bool:
        return False

    def apply_nonlinearity(self, values: Array) -> Array:
        return values

    def convert_to_distance(self, rdist: Array) -> Array:
        values = get_namespace(rdist).sqrt(rdist) if self.root else rdist
        return self.apply_nonlinearity(values * self.factor)

    def convert_keeping_infinity(self, rdist: Array) -> Array:
        """On a sphere, `convert_to_distance` would map infinity to the antipode's distance."""
        xp = get_namespace(rdist)
        return xp.where(rdist < math.inf, self.convert_to_distance(rdist), math.inf)

    def convert_to_rdist(self, distance: float) -> float:
        """Return the largest rdist whose distance is at most `distance`."""
        # Non-negative floats order as their bits do, so search the bits, 256 at a time.
        low = 0
        high = int(np.float64(np.inf).view(np.int64)) + 1
        while high - low > 1:
            bits = np.arange(low, high, -(-(high - low) // 256))
            with np.errstate(over="ignore"):
                is_within = self.convert_to_distance(bits.view(np.float64)) <= distance
            n_within = max(int(np.sum(is_within)), 1)
            low = int(bits[n_within - 1])
            high = int(bits[n_within]) if n_within < len(bits) else high
        return float(np.int64(low).view(np.float64))

    def get_rdist_ratio(self, distance_ratio: float) -> float:
        """Return the factor on rdist that multiplies every distance by `distance_ratio`."""
        if self.root and self.is_nonlinear:
            raise ValueError(f"Distances on a sphere (metric={self.name!r}) cannot be rescaled.")
        is_power = self.root or isinstance(self.reduction, SumOfPowers)
        return float(distance_ratio ** (self.reduction.p if is_power else 1))


@dataclass(frozen=True)
class TransformedMetric(Metric):
    """A Euclidean distance after a float64 transform. Float32 would lose small distances."""

    supports_pruning: bool = True

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        xp = get_namespace(samples)

        def transform_block(block: Array) -> Array:
            return self._transform_block(xp.astype(block, xp.float64, copy=False))

        return map_rows(
            transform_block, samples, self.count_output_features(samples.shape[1]), xp.float64
        )

    @abstractmethod
    def _transform_block(self, block: Array) -> Array:
        """Transform float64 rows."""


class _PrecomputedMetric(Metric):
    """The samples are rows of distances, which `read_distances` has validated and converted."""

    def check_samples(self, samples: Array, name: str = "X", first_row: int = 0) -> float:
        return 0.0

    def check_layout(self, samples: Array) -> None:
        """Dense and sparse matrices are both valid."""


PRECOMPUTED: Metric = _PrecomputedMetric("precomputed", SumOfAbsolutes())
