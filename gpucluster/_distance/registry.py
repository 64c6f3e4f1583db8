"""Metrics by name. Every module of this package contributes its `METRICS`."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from gpucluster import _distance
from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice
from gpucluster._arrays.inputs import check_max_abs
from gpucluster._distance.base import PRECOMPUTED, Metric

_METRICS: dict[str, Metric] = {
    name: metric
    for module in pkgutil.iter_modules(_distance.__path__, f"{_distance.__name__}.")
    for metric in getattr(importlib.import_module(module.name), "METRICS", ())
    for name in (metric.name, *metric.aliases)
}
METRIC_NAMES = tuple(sorted(_METRICS))
_METRICS[PRECOMPUTED.name] = PRECOMPUTED
_VALID_NAMES = Choice(*_METRICS)


def get_metric(name: str) -> Metric:
    """Return the named metric, not yet configured."""
    return _METRICS[_VALID_NAMES.check("metric", name)]


def resolve_metric(name: str, parameters: Mapping[str, Any], *samples: Array) -> Metric:
    """Return the named metric. Parameters that are not given are estimated from `samples`."""
    metric = get_metric(name)
    if metric is not PRECOMPUTED and (unknown := set(parameters) - set(metric.parameter_names)):
        raise ValueError(f"metric={metric.name!r} has no parameter {min(unknown)!r}.")
    if name == "minkowski":  # supports sparse samples if p is 2
        metric = metric.configure(parameters)
    for rows in samples:
        metric.check_layout(rows)
    return metric.configure(parameters, *samples)


def fit_metric(name: str, parameters: Mapping[str, Any], samples: Array) -> Metric:
    """Validate `samples`, and return the named metric for them and for their range."""
    if name == PRECOMPUTED.name:
        return PRECOMPUTED
    max_abs = check_max_abs(samples)
    return resolve_metric(name, parameters, samples).adapt_to_range(max_abs, samples)
