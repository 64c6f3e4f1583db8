"""Random draws that depend on the seed and the samples, but not on batches, threads or device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch, Dataset
from gpucluster._arrays.devices import Device, get_device, get_namespace
from gpucluster._arrays.downloads import fetch_arrays
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import compute_prefix_sum, take
from gpucluster._arrays.sorting import find_largest
from gpucluster._arrays.steps import define_step

HASH_MULTIPLIERS = (0x5851F42D4C957F2D, 0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)


def draw_keyed_uniforms(seed: int, start: int, stop: int, device: Device) -> Array:
    """Return a value in (0, 1] for each index in `range(start, stop)`, by a multiply-shift hash."""
    xp = device.xp
    state = xp.astype(device.arange(start, stop), xp.uint64) + seed
    for multiplier in HASH_MULTIPLIERS:
        state *= multiplier
        state ^= state >> 31
    return (xp.astype(xp.astype(state >> 11, xp.int64), xp.float64) + 1.0) * 2.0**-53


def make_permutation(n_samples: int, device: Device) -> Array:
    """Return a fixed pseudorandom permutation of `range(n_samples)`, equal on every device."""
    xp = device.xp
    index_mask = (1 << (n_samples - 1).bit_length()) - 1
    # Storing the index in the low bits makes the keys unique, and avoids an argsort.
    keys = xp.astype(draw_keyed_uniforms(0, 0, n_samples, device) * 2.0**62, xp.int64)
    return xp.sort((keys & ~index_mask) | device.arange(n_samples), stable=False) & index_mask


def quantize_weights(weights: Array, max_weight: float) -> Array:
    """Scale `weights` in [0, max_weight] to integers, whose sum does not depend on the order."""
    xp = get_namespace(weights)
    return xp.astype((weights / max_weight) * 2.0 ** (62 - weights.shape[0].bit_length()), xp.int64)


def draw_weighted(weights: Array, n_draws: int, generator: np.random.Generator) -> Array | None:
    """Draw indices with replacement, in proportion to `weights`. Return None if all are 0."""
    device = get_device(weights)
    xp = device.xp
    if (max_weight := float(xp.max(weights))) == 0:
        return None
    cumulative_weights = compute_prefix_sum(quantize_weights(weights, max_weight))
    draws = device.put(generator.integers(int(cumulative_weights[-1]), size=n_draws))
    return xp.searchsorted(cumulative_weights, draws, side="right") - 1


def sample_rows(
    data: Dataset,
    n_draws: int,
    generator: np.random.Generator,
    importance: Callable[..., Array] | None = None,
    *arguments: Any,
) -> tuple[Array, Array]:
    """Draw up to `n_draws` rows without replacement, with weights that make their sums unbiased.

    A row's draw weight is its sample weight times `importance(batch, *arguments)`. The draw takes
    one pass, by priority sampling (Duffield, Lund and Thorup).
    """
    if importance is None and not data.is_weighted:
        n_draws = min(n_draws, data.n_samples)
        indices = np.sort(generator.choice(data.n_samples, n_draws, replace=False))
        rows, weights = data.take(indices)
        return rows, weights * (data.n_samples / n_draws)
    seed = int(generator.integers(2**62))
    results = data.map(_draw_from_batch, seed, n_draws + 1, importance, arguments)
    priorities, draw_weights, indices = map(np.concatenate, zip(*results, strict=True))
    order = find_largest(priorities, n_draws + 1)
    threshold = priorities[order[n_draws]] if len(order) > n_draws else 0.0
    selected = order[:n_draws][priorities[order[:n_draws]] > 0]
    selected = selected[np.argsort(indices[selected])]
    rows, weights = data.take(indices[selected])
    return rows, weights * data.device.put(np.maximum(threshold / draw_weights[selected], 1.0))


def _draw_from_batch(
    batch: Batch,
    seed: int,
    k: int,
    importance: Callable[..., Array] | None,
    arguments: tuple[Any, ...],
) -> tuple[Array, Array, Array]:
    weights = (
        batch.weights if importance is None else batch.apply_weights(importance(batch, *arguments))
    )
    priorities, draw_weights, indices = find_top_priorities(weights, seed + batch.start, k)
    return priorities, draw_weights, indices + batch.start


@define_step
def find_top_priorities(weights: Array, seed: int | None, k: int) -> list[Array]:
    """Return the priorities, weights and indices of some samples, on the host.

    They include the `k` highest positive priorities. Equal priorities are in order of index.
    Without a `seed`, the priorities are the weights.
    """
    device = get_device(weights)
    priorities = weights
    if seed is not None:
        priorities = device.empty(weights.shape[0], device.xp.float64)

        def fill_block(start: int, stop: int) -> None:
            uniforms = draw_keyed_uniforms(seed, start, stop, device)
            priorities[start:stop] = weights[start:stop] / uniforms

        map_blocks(fill_block, weights.shape[0], 40, device)
    top_k = find_largest(priorities, k)
    return fetch_arrays(take(priorities, top_k), take(weights, top_k), top_k)
