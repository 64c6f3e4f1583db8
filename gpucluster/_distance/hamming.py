"""The number, or the fraction, of features that differ."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpucluster._arrays import Array
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import MismatchCount


@dataclass(frozen=True)
class _HammingMetric(Metric):
    n_features: int = 1
    is_nonlinear = True  # a division, as a product with `factor` would round differently

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> Metric:
        return replace(self, n_features=samples[0].shape[1])

    def apply_nonlinearity(self, values: Array) -> Array:
        return values / self.n_features


METRICS = [
    _HammingMetric("hamming", MismatchCount(), supports_pruning=True),
    Metric("hamming_count", MismatchCount(), supports_pruning=True),
]
