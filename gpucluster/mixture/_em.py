"""One step of expectation-maximization."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Dataset
from gpucluster.mixture._gaussians import Gaussians, factor_covariances, select_form
from gpucluster.mixture._responsibilities import compute_batch_moments

_MIN_COMPONENT_WEIGHT = 10 * np.finfo(float).eps


class EMState(NamedTuple):
    model: Gaussians
    covariances: Array
    # The mean log-likelihood before each step so far.
    lower_bounds: tuple[float, ...] = ()
    has_converged: bool = False


def run_em_step(
    data: Dataset,
    model: Gaussians,
    covariance_type: str,
    reg_covar: float,
    responsibilities: Any = None,
    allow_expanded: bool = True,
    allow_fixed_point: bool = True,
) -> EMState:
    """Return the next model, with the mean log-likelihood of `model` as its one lower bound.

    Initial `responsibilities`, if given, replace those that `model` implies.
    """
    form = select_form(model, data.device, allow_expanded, allow_fixed_point)
    totals = data.sum_batches(compute_batch_moments, form, responsibilities)
    totals, errors = np.split(totals, [-model.means.size - len(model.means)])
    errors = errors.reshape(len(model.means), -1)
    weights, first_moments, second_moments = form.unpack(totals[:-1].reshape(len(model.means), -1))
    weights = weights + _MIN_COMPONENT_WEIGHT
    shifts = first_moments / weights[:, None]
    if model.is_full:
        covariances = (
            second_moments / weights[:, None, None] - shifts[:, :, None] * shifts[:, None, :]
        )
        if covariance_type == "tied":
            covariances[:] = np.average(covariances, axis=0, weights=weights)
        covariances = (covariances + covariances.mT) / 2 + reg_covar * np.eye(data.n_features)
    else:
        covariances = np.maximum(second_moments / weights[:, None] - shifts**2, 0) + reg_covar
        if covariance_type == "spherical":
            covariances[:] = covariances.mean(axis=1, keepdims=True)
    factors = factor_covariances(covariances)
    new_model = Gaussians(weights / weights.sum(), form.pivots + shifts, factors)
    repeat_step = functools.partial(
        run_em_step, data, model, covariance_type, reg_covar, responsibilities
    )
    # Moments about one shared origin can cancel. If they may have, repeat about each mean.
    if form.pivots.ndim == 1 and (factors is None or not new_model.can_expand_about(form.pivots)):
        return repeat_step(allow_expanded=False)
    if errors.any() and not new_model.tolerates_errors(form.pivots, errors, data.n_samples):
        return repeat_step(allow_fixed_point=False)
    if factors is None:
        raise ValueError(
            "A component has collapsed onto too few distinct samples to have a covariance. "
            "Use a smaller n_components or a larger reg_covar."
        )
    return EMState(new_model, covariances, (float(totals[-1]) / data.n_samples,))
