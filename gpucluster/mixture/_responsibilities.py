"""A mixture's computations on one batch: responsibilities, moments and log-likelihoods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.memory import compute_block_size, map_ranges
from gpucluster._arrays.sampling import draw_keyed_uniforms
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.threads import limit_blas_threads, split_range
from gpucluster.cluster._centroid._lloyd import LloydContext, assign_labels
from gpucluster.mixture._gaussians import Form


def _compute_posterior(xp: Any, log_densities: Array) -> tuple[Array, Array]:
    """Return each sample's log-likelihood, and the (n_components, n_samples) responsibilities."""
    maxima = xp.max(log_densities, axis=0)
    # Clipping at -300 keeps subnormal numbers, which are slow, out of the matrix products.
    responsibilities = xp.exp(xp.maximum(log_densities - maxima, -300.0))
    totals = xp.sum(responsibilities, axis=0)
    responsibilities *= 1 / totals
    return maxima + xp.log(totals), responsibilities


def _map_column_blocks(
    batch: Batch, form: Form, task: Callable[[Array, int, int], Any], n_summed: int = 1
) -> list[Any]:
    """Call `task(columns, start, stop)` on each block, and sum every `n_summed` results."""
    min_size = 256 if form.model.is_full else 64
    block_size = max(compute_block_size(form.bytes_per_row, batch.device), min_size)
    rows = batch.rows  # loaded here, or each thread would load it

    def sum_blocks(start: int, stop: int) -> Any:
        blocks = [(start + i, start + j) for i, j in split_range(stop - start, block_size)]
        results = (task(form.make_columns(rows[i:j, :]), i, j) for i, j in blocks)
        return sum(results, next(results))

    with limit_blas_threads():
        return map_ranges(sum_blocks, split_range(len(batch), block_size * n_summed), batch.device)


@define_step
def compute_batch_moments(
    batch: Batch, form: Form, init: Callable[[Batch], Callable[[int, int], Array]] | None
) -> Array:
    """Run one EM pass on `batch`. Return the flattened moments, the log-likelihood, and `errors`.

    `errors` are the flattened bounds of `Gaussians.tolerates_errors`, which are 0 in float64.
    If `init` is not None, `init(batch)(start, stop)` replaces the E-step's responsibilities.
    """
    xp = batch.device.xp
    get_initial = init and init(batch)

    def compute_block_moments(columns: Array, start: int, stop: int) -> Array:
        if get_initial is None:
            log_likelihoods, responsibilities = _compute_posterior(
                xp, form.compute_log_densities(columns)
            )
        else:
            log_likelihoods = batch.device.zeros(1, xp.float64)
            responsibilities = get_initial(start, stop)
        moments = xp.reshape(form.compute_moments(columns, responsibilities), (-1,))
        return xp.concat([moments, xp.sum(log_likelihoods, keepdims=True)])

    totals = to_host(sum(_map_column_blocks(batch, form, compute_block_moments, n_summed=8)))
    return np.concatenate([totals, np.zeros(form.model.means.size + len(form.model.means))])


@dataclass
class _OneHotResponsibilities:
    """A fused step reads `labels` instead of calling this."""

    labels: Array
    n_components: int

    def __call__(self, start: int, stop: int) -> Array:
        device = get_device(self.labels)
        components = device.arange(self.n_components)[:, None]
        return device.xp.astype(self.labels[start:stop] == components, device.xp.float64)


def make_nearest_responsibilities(
    context: LloydContext, centers: Array, batch: Batch
) -> Callable[[int, int], Array]:
    """Return a function of (start, stop) that one-hot encodes each sample's nearest center."""
    return _OneHotResponsibilities(assign_labels(batch, context, centers), centers.shape[0])


def make_random_responsibilities(
    seed: int, n_components: int, batch: Batch
) -> Callable[[int, int], Array]:
    """Return a function of (start, stop) that draws responsibilities keyed by sample index."""

    def draw_responsibilities(start: int, stop: int) -> Array:
        draws = draw_keyed_uniforms(
            seed,
            (batch.start + start) * n_components,
            (batch.start + stop) * n_components,
            batch.device,
        )
        draws = batch.device.xp.reshape(draws, (-1, n_components)).T
        return draws / batch.device.xp.sum(draws, axis=0)

    return draw_responsibilities


@define_step
def evaluate_mixture(batch: Batch, form: Form, output_name: str) -> Array:
    """Return the samples' "labels", "probabilities" or "log_likelihoods"."""
    xp = batch.device.xp
    function = _OUTPUT_FUNCTIONS[output_name]
    results = _map_column_blocks(
        batch, form, lambda columns, *_: function(xp, form.compute_log_densities(columns))
    )
    return xp.concat(results)


def sum_log_likelihoods(batch: Batch, form: Form) -> float:
    return float(batch.device.xp.sum(evaluate_mixture(batch, form, "log_likelihoods")))


def _find_most_probable(xp: Any, log_densities: Array) -> Array:
    return xp.argmax(log_densities, axis=0)


def _compute_probabilities(xp: Any, log_densities: Array) -> Array:
    return xp.exp(log_densities - _compute_log_likelihoods(xp, log_densities)).T


def _compute_log_likelihoods(xp: Any, log_densities: Array) -> Array:
    return _compute_posterior(xp, log_densities)[0]


_OUTPUT_FUNCTIONS = {
    "labels": _find_most_probable,
    "probabilities": _compute_probabilities,
    "log_likelihoods": _compute_log_likelihoods,
}
