"""Norms of the difference of two samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Real
from gpucluster._arrays.devices import get_namespace
from gpucluster._arrays.inputs import (
    MAX_ABS_VALUE,
    as_floats,
    check_max_abs,
    find_min_abs,
    get_float_name,
)
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import MaxAbsolute, ScaledNorm, SumOfAbsolutes, SumOfPowers

# Differences of smaller values can underflow when squared.
MIN_SQUARABLE = 1e-120
# Kernels multiply out whole and half powers up to this, which is faster than `ScaledNorm`.
_MAX_MULTIPLIED_POWER = 16


def get_scale_for_squares(max_abs: float) -> float:
    """Return 1, or a power of two that makes values of at most `max_abs` safe to square."""
    return 2.0 ** (-300 - math.frexp(max_abs)[1]) if 0 < max_abs < MIN_SQUARABLE else 1.0


def _check_range(metric: Metric, samples: Array) -> None:
    limit = min(MAX_ABS_VALUE, 1e300 ** (1 / max(metric.reduction.p, 1))) / metric.scale
    if (max_abs := check_max_abs(samples)) > limit:
        raise ValueError(
            f"X has a magnitude of {max_abs:g}, but at the scale of the fitted samples, "
            f"metric={metric.name!r} takes at most {limit:g}."
        )


@dataclass(frozen=True)
class _EuclideanMetric(Metric):
    supports_pruning: bool = True
    supports_sparse: bool = True

    def adapt_to_range(self, max_abs: float, *samples: Array) -> Metric:
        return self._rescale(get_scale_for_squares(max_abs))

    def _rescale(self, scale: float) -> Metric:
        if scale == 1:
            return self
        return replace(self, scale=scale, factor=1 / scale / (1 if self.root else scale))

    def get_state(self) -> dict[str, Any]:
        return {"name": self.name, "scale": self.scale}

    def restore(self, state: Mapping[str, Any], n_features: int) -> Metric:
        return self._rescale(Real(1, 1e300).check("scale", state["scale"]))

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        if self.scale == 1:
            return super().transform(samples)
        _check_range(self, samples)
        return as_floats(samples, "float64") * self.scale


@dataclass(frozen=True)
class _MinkowskiMetric(Metric):
    supports_pruning: bool = True
    parameter_names = ("p",)

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> Metric:
        p = Real(exclude_min=True).check("p", parameters.get("p", 2))
        return _SPECIAL_CASES.get(p) or replace(self, reduction=SumOfPowers(p))

    def adapt_to_range(self, max_abs: float, *samples: Array) -> Metric:
        if (p := self.reduction.p) <= 1:
            return self
        min_abs = min(find_min_abs(as_floats(rows, get_float_name(rows))) for rows in samples)
        is_in_range = max_abs < 1e280 ** (1 / p) and min_abs * 2.0**-53 > 1e-290 ** (1 / p)
        if is_in_range and p <= _MAX_MULTIPLIED_POWER:
            return self
        return replace(self, reduction=ScaledNorm(-p))

    def get_state(self) -> dict[str, Any]:
        return {"name": self.name, "p": abs(self.reduction.p), "is_scaled": not self.is_nonlinear}

    def restore(self, state: Mapping[str, Any], n_features: int) -> Metric:
        p = Real(max=1e300, exclude_min=True).check("p", state["p"])
        return replace(self, reduction=ScaledNorm(-p) if state["is_scaled"] else SumOfPowers(p))

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        if 0 < self.reduction.p <= _MAX_MULTIPLIED_POWER:
            _check_range(self, samples)
        return super().transform(samples)

    @property
    def is_nonlinear(self) -> bool:
        return isinstance(self.reduction, SumOfPowers)

    def apply_nonlinearity(self, values: Array) -> Array:
        if not self.is_nonlinear:
            return values
        xp = get_namespace(values)
        roots = values ** (1 / self.reduction.p)
        # 1 / p is rounded, so the cube root of 1000 would not be exactly 10.
        integers = xp.round(roots)
        return xp.where(integers**self.reduction.p == values, integers, roots)


EUCLIDEAN = _EuclideanMetric("euclidean", root=True, aliases=("l2",))
_SPECIAL_CASES = {
    1: Metric("manhattan", SumOfAbsolutes(), supports_pruning=True, aliases=("cityblock", "l1")),
    2: EUCLIDEAN,
    math.inf: Metric("chebyshev", MaxAbsolute(), supports_pruning=True),
}
METRICS = [*_SPECIAL_CASES.values(), _EuclideanMetric("sqeuclidean"), _MinkowskiMetric("minkowski")]
