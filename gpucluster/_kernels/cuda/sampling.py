"""The highest priorities of priority sampling, with no sort on the device."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.sampling import HASH_MULTIPLIERS
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.lists import collect_on_host, reserve_slots

_MULTIPLIERS = tl.constexpr(HASH_MULTIPLIERS)
_BLOCK_SIZE = 512
_MAX_STRIDE = 256
# Copying this many draws to the host takes about as long as another synchronization and launch.
_MAX_UNFILTERED = 2**16


class _Draws(NamedTuple):
    length: Array  # (1,)
    capacity: int
    priorities: Array
    weights: Array
    indices: Array


def find_top_priorities(weights: Array, seed: int | None, k: int) -> list[Array]:
    device = get_device(weights)
    xp = device.xp

    def collect_draws(stride: int, threshold: float, capacity: int) -> list[Array]:
        def fill_draws(*fields: Array) -> None:
            launch(
                _list_priorities,
                triton.cdiv(weights.shape[0], stride * _BLOCK_SIZE),
                weights_ptr=weights,
                n_samples=weights.shape[0],
                stride=stride,
                seed=seed,
                threshold=threshold,
                draws=_Draws(*fields),
                BLOCK_M=_BLOCK_SIZE,
            )

        return collect_on_host(
            device, (xp.float64, xp.float64, xp.int64), capacity, fill_draws, capacity
        )

    draws: list[Array] = [np.empty(0)]
    stride = min(weights.shape[0] // (4 * k), _MAX_STRIDE)
    if stride > 1 and weights.shape[0] > _MAX_UNFILTERED:
        # A threshold from a subsample nearly always leaves a few more than k.
        subsample = np.sort(collect_draws(stride, 0.0, weights.shape[0] // stride + 1)[0])
        if (n_above := 5 * k // (4 * stride) + 16) < len(subsample):
            draws = collect_draws(1, subsample[-n_above], 2 * n_above * stride)
    if len(draws[0]) < k:
        draws = collect_draws(1, 0.0, weights.shape[0])
    order = np.argsort(draws[2])
    return [column[order] for column in draws]


@jit
def _list_priorities(
    weights_ptr: tl.tensor,
    n_samples: tl.tensor,
    stride: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    draws: _Draws,
    BLOCK_M: tl.constexpr,
) -> None:
    """List the samples whose weight, divided by `draw_keyed_uniforms`, is above `threshold`."""
    indices = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)) * stride
    weights = tl.load(weights_ptr + indices, indices < n_samples, 0)
    priorities = weights
    if seed is not None:
        state = (indices + seed).to(tl.uint64)
        for i in tl.static_range(3):
            state *= tl.full((), _MULTIPLIERS[i], tl.uint64)
            state ^= state >> 31
        priorities /= ((state >> 11).to(tl.int64) + 1).to(tl.float64) * 2.0**-53
    slots = reserve_slots(priorities > threshold, draws.length)
    mask = (priorities > threshold) & (slots < draws.capacity)
    tl.store(draws.priorities + slots, priorities, mask)
    tl.store(draws.weights + slots, weights, mask)
    tl.store(draws.indices + slots, indices, mask)
