"""A mixture's parameters, and the sufficient statistics that one EM pass computes for them.

Parameters are float64 arrays on the host. Samples are processed in blocks, as columns, in one of
two forms. In the *expanded* form, the log-densities and the statistics are each one matrix product
with the monomials 1, x, x xᵀ about a common origin. That is fast, but suffers cancellation if a
component is narrow and far from the origin. The *direct* form subtracts each component's mean.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device
from gpucluster._arrays.ops import as_contiguous
from gpucluster._arrays.threads import split_range

# The maximum ratio of an expanded term to the sum of the terms, which leaves nine digits.
_MAX_CANCELLATION = 1e7
# A backend may use fixed-point arithmetic if its worst-case error is at most this: in a
# log-density, and in a mean or a covariance, in coordinates that make the covariance the identity.
FIXED_POINT_TOLERANCE = 1e-7


@dataclass
class Gaussians:
    weights: Array
    means: Array
    # If full, (n_components, n_features, n_features), with factor @ factor.T equal to the
    # precision. If diagonal, (n_components, n_features).
    factors: Array

    @property
    def is_full(self) -> bool:
        return bool(self.factors.ndim == 3)

    @property
    def precisions(self) -> Array:
        return self.factors @ self.factors.mT if self.is_full else self.factors**2

    @property
    def log_scales(self) -> Array:
        """The log of each component's weight times its density at its mean."""
        diagonals = np.diagonal(self.factors, axis1=1, axis2=2) if self.is_full else self.factors
        with np.errstate(divide="ignore"):
            scales = np.log(self.weights) + np.log(diagonals).sum(axis=1)
        return np.maximum(scales, -1e300) - self.means.shape[1] * math.log(2 * math.pi) / 2

    def can_expand_about(self, origin: Array) -> bool:
        """Return whether the expanded form about `origin` is both accurate and the faster one."""
        offsets = np.abs(self.means - origin)
        magnitudes = np.abs(self.precisions)
        if not self.is_full:
            return bool((offsets**2 * magnitudes).max() < _MAX_CANCELLATION)
        terms = np.einsum("ki,kij,kj->k", offsets, magnitudes, offsets)
        # With few components, forming every product of two features costs more than it saves.
        return bool(8 * len(self.means) > self.means.shape[1] and terms.max() < _MAX_CANCELLATION)

    def tolerates_errors(self, origin: Array, errors: Array, n_samples: int) -> bool:
        """Return whether moments about `origin` determine this model to `FIXED_POINT_TOLERANCE`.

        A component's moment of entries i and j of (1, x - origin) errs by at most
        `sqrt(e[i] * e[j])`, where e is its row of `errors`. To first order, its covariance then
        errs by at most `outer(bounds, bounds)` over its total weight.
        """
        roots = np.sqrt(errors)
        bounds = roots[:, 1:] + np.abs(self.means - origin) * roots[:, :1]
        magnitudes = np.abs(self.factors)
        whitened = (bounds[:, None] @ magnitudes)[:, 0] if self.is_full else bounds * magnitudes
        max_errors = (whitened.max(axis=1) + roots[:, 0]) ** 2
        return bool((max_errors <= FIXED_POINT_TOLERANCE * n_samples * self.weights).all())


class ExpandedForm:
    """Moments are each component's weighted sums of 1, x and x xᵀ (or x²) about one origin."""

    def __init__(self, model: Gaussians, origin: Array, device: Device, tolerance: float) -> None:
        self.model = model
        self.device = device
        self.pivots = origin
        self.tolerance = tolerance
        offsets = model.means - origin
        precisions = model.precisions
        if model.is_full:
            self.triu = np.triu_indices(len(origin))
            linear = np.einsum("kij,kj->ki", precisions, offsets)
            quadratic = -(precisions * (1 - np.eye(len(origin)) / 2))[:, *self.triu]
        else:
            linear = precisions * offsets
            quadratic = -precisions / 2
        constant = model.log_scales - (linear * offsets).sum(axis=1) / 2
        self.host_coefficients = np.column_stack([constant, linear, quadratic])
        self.bytes_per_row = 4 * sum(self.host_coefficients.shape)

    @functools.cached_property
    def coefficients(self) -> Array:
        return self.device.put(self.host_coefficients)

    @functools.cached_property
    def origin(self) -> Array:
        return self.device.put(self.pivots[:, None])

    @functools.cached_property
    def pairs(self) -> Array:
        """For each monomial, the indices of its two factors in (1, x - origin)."""
        indices = np.arange(len(self.pivots) + 1)
        quadratic = np.stack(self.triu) + 1 if self.model.is_full else np.tile(indices[1:], (2, 1))
        return np.hstack([np.stack([0 * indices, indices]), quadratic])

    def move_to(self, device: Device) -> "ExpandedForm":
        return ExpandedForm(self.model, self.pivots, device, self.tolerance)

    def make_columns(self, rows: Array) -> Array:
        """Return the monomials of `rows`, as (n_monomials, n_samples)."""
        n_samples, n_features = rows.shape
        monomials = self.device.empty(
            (self.coefficients.shape[1], n_samples), self.device.xp.float64
        )
        start = n_features + 1
        monomials[0, :] = 1.0
        monomials[1:start, :] = rows.T - self.origin
        x = monomials[1:start, :]
        if not self.model.is_full:
            monomials[start:, :] = x * x
            return monomials
        for feature in range(n_features):
            monomials[start : start + n_features - feature, :] = x[feature, :] * x[feature:, :]
            start += n_features - feature
        return monomials

    def compute_log_densities(self, columns: Array) -> Array:
        return self.coefficients @ columns

    def compute_moments(self, columns: Array, responsibilities: Array) -> Array:
        return responsibilities @ columns.T

    def unpack(self, moments: Array) -> tuple[Array, Array, Array]:
        """Split (n_components, n_monomials) `moments` into those of order 0, 1 and 2."""
        n_features = len(self.pivots)
        second_order = packed = moments[:, n_features + 1 :]
        if self.model.is_full:
            second_order = np.empty((len(moments), n_features, n_features))
            second_order[:, *self.triu] = second_order[:, *self.triu[::-1]] = packed
        return moments[:, 0], moments[:, 1 : n_features + 1], second_order


class DirectForm:
    """Moments are each component's weighted sums of 1, x and x xᵀ (or x²) about its mean."""

    def __init__(self, model: Gaussians, device: Device) -> None:
        self.model = model
        self.device = device
        self.pivots = model.means
        self.means = device.put(model.means[:, :, None])
        self.log_scales = device.put(model.log_scales[:, None])
        factors = as_contiguous(model.factors.mT) if model.is_full else model.factors[:, :, None]
        self.factors = device.put(factors)
        self.bytes_per_row = 8 * sum(model.means.shape)

    def move_to(self, device: Device) -> "DirectForm":
        return DirectForm(self.model, device)

    def make_columns(self, rows: Array) -> Array:
        return as_contiguous(self.device.xp.astype(rows, self.device.xp.float64, copy=False).T)

    def _iterate_differences(self, columns: Array) -> Iterator[tuple[slice, Array]]:
        """Yield groups of components, with (n_components, n_features, n_samples) differences."""
        for start, stop in split_range(len(self.pivots), max(2**16 // columns.size, 1)):
            yield slice(start, stop), columns - self.means[start:stop, ...]

    def compute_log_densities(self, columns: Array) -> Array:
        xp = self.device.xp
        squared_distances = []
        for group, differences in self._iterate_differences(columns):
            factors = self.factors[group, ...]
            whitened = factors @ differences if self.model.is_full else factors * differences
            squared_distances.append(xp.sum(whitened * whitened, axis=1))
        return self.log_scales - xp.concat(squared_distances) / 2

    def compute_moments(self, columns: Array, responsibilities: Array) -> Array:
        xp = self.device.xp
        moments = []
        for group, differences in self._iterate_differences(columns):
            weighted = differences * responsibilities[group, None, :]
            if self.model.is_full:
                second_order = xp.reshape(weighted @ differences.mT, (weighted.shape[0], -1))
            else:
                second_order = xp.sum(weighted * differences, axis=2)
            counts = xp.sum(responsibilities[group, :], axis=1)[:, None]
            moments.append(xp.concat([counts, xp.sum(weighted, axis=2), second_order], axis=1))
        return xp.concat(moments)

    def unpack(self, moments: Array) -> tuple[Array, Array, Array]:
        """Split the result of `compute_moments` into the moments of order 0, 1 and 2."""
        n_features = self.pivots.shape[1]
        second_order = moments[:, n_features + 1 :].reshape(self.model.factors.shape)
        return moments[:, 0], moments[:, 1 : n_features + 1], second_order


Form = ExpandedForm | DirectForm


def select_form(
    model: Gaussians, device: Device, allow_expanded: bool = True, allow_fixed_point: bool = True
) -> Form:
    origin = model.weights @ model.means
    if allow_expanded and model.can_expand_about(origin):
        return ExpandedForm(model, origin, device, FIXED_POINT_TOLERANCE * allow_fixed_point)
    return DirectForm(model, device)


def factor_covariances(covariances: Array) -> Array:
    """Return upper-triangular factors of the inverses, or None unless all are positive definite."""
    if covariances.ndim == 2:
        return covariances**-0.5 if covariances.min() > 0 else None
    try:
        return np.triu(np.linalg.inv(np.linalg.cholesky(covariances).mT))
    except np.linalg.LinAlgError:
        return None


def factor_precisions(precisions: Array, name: str) -> Array:
    """Return upper-triangular factors of `precisions`, the value of the parameter `name`."""
    if precisions.ndim == 2 and precisions.min() > 0:
        return np.sqrt(precisions)
    if (
        precisions.ndim == 3
        and np.allclose(precisions, precisions.mT)
        and np.linalg.eigvalsh(precisions).min() > 0
    ):
        return np.linalg.cholesky(precisions[:, ::-1, ::-1])[:, ::-1, ::-1]
    raise ValueError(f"{name} must be symmetric and positive definite.")
