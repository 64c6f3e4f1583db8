"""Euclidean distances after whitening by variances or by a covariance matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.covariance import compute_covariance, invert_covariance
from gpucluster._arrays.devices import HOST, get_device
from gpucluster._arrays.inputs import read_parameter_array
from gpucluster._arrays.sums import multiply_repeatably
from gpucluster._distance.base import Metric, TransformedMetric


def _find_origin(samples: Array) -> Array:
    return np.median(HOST.put(samples[:: -(-samples.shape[0] // 63), :], np.float64), axis=0)


@dataclass(frozen=True)
class _StandardizedMetric(TransformedMetric):
    root: bool = True
    origin: Array = field(default=None, compare=False)
    scales: Array = field(default=None, compare=False)
    parameter_names = ("V",)
    # The saved arrays, with their numbers of dimensions.
    _state_ndims: ClassVar = {"origin": 1, "scales": 1}

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> Metric:
        origin = _find_origin(samples[0])
        if (variances := parameters.get("V")) is None:
            variances = compute_covariance(samples, origin, is_full=False)
        variances = read_parameter_array(variances, "V", origin.shape)
        if (variances <= 0).any():
            raise ValueError(
                f"metric='seuclidean' requires positive variances, but that of column "
                f"{np.argmax(variances <= 0)} is {variances[variances <= 0][0]:g}."
            )
        return replace(self, origin=origin, scales=variances**-0.5)

    def get_state(self) -> dict[str, Any]:
        return {"name": self.name} | {key: getattr(self, key) for key in self._state_ndims}

    def restore(self, state: Mapping[str, Any], n_features: int) -> Metric:
        arrays = {
            key: read_parameter_array(state[key], key, (n_features,) * ndim)
            for key, ndim in self._state_ndims.items()
        }
        return replace(self, **arrays)

    def bound_max_abs(self, max_abs: float) -> float | None:
        return None

    def _transform_block(self, block: Array) -> Array:
        device = get_device(block)
        return (block - device.put(self.origin)) * device.put(self.scales)


@dataclass(frozen=True)
class _MahalanobisMetric(_StandardizedMetric):
    rotation: Array = field(default=None, compare=False)
    parameter_names = ("VI", "V")  # type: ignore[assignment]
    _state_ndims: ClassVar = {"origin": 1, "scales": 1, "rotation": 2}

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> Metric:
        origin = _find_origin(samples[0])
        shape = origin.shape * 2
        if len(parameters) > 1:
            raise ValueError("metric='mahalanobis' takes one of 'V' and 'VI'; got both.")
        if "V" in parameters:  # as scikit-learn's trees take it
            precision = invert_covariance(read_parameter_array(parameters["V"], "V", shape))
        elif (precision := parameters.get("VI")) is None:
            precision = invert_covariance(compute_covariance(samples, origin, is_full=True))
        precision = read_parameter_array(precision, "VI", shape)
        # Factoring with a unit diagonal keeps features of very different scales accurate.
        scales = np.sqrt(np.abs(np.diag(precision)))
        scales[scales == 0] = 1.0
        values, vectors = np.linalg.eigh((precision + precision.T) / 2 / np.outer(scales, scales))
        if values[0] < -1e-6 * values[-1]:
            raise ValueError("VI must be positive semi-definite: it is an inverse covariance.")
        rotation = vectors * np.sqrt(np.maximum(values, 0))
        return replace(self, origin=origin, scales=scales, rotation=rotation)

    def _transform_block(self, block: Array) -> Array:
        rotation = get_device(block).put(self.rotation)
        return multiply_repeatably(super()._transform_block(block), rotation)


METRICS = [_StandardizedMetric("seuclidean"), _MahalanobisMetric("mahalanobis")]
