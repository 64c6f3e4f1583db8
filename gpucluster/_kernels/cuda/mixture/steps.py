"""The launches of an EM pass and of a query, over blocks of samples that bound the scratch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.devices import Device, to_host
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.threads import split_range
from gpucluster._kernels.cuda.launcher import launch, launch_together
from gpucluster._kernels.cuda.mixture.expectation import (
    Outputs,
    Scratch,
    compute_responsibilities,
    copy_responsibilities,
)
from gpucluster._kernels.cuda.mixture.moments import add_partial_sums, sum_moments
from gpucluster._kernels.cuda.mixture.plans import (
    Expansion,
    Plan,
    bound_moment_errors,
    decode_moments,
    make_plan,
    select_tile,
)
from gpucluster._kernels.cuda.mixture.products import MAX_TERMS, TILE_SAMPLES

_TILE_SAMPLES = TILE_SAMPLES.value
# Enough programs to fill a GPU several times, unless each would store more than it loads.
_TARGET_PROGRAMS = 2048
_MIN_TILES_PER_RANGE = 4
_MOMENTS_PER_PROGRAM = 32


def compute_batch_moments(
    batch: Batch, form: Expansion, init: Callable[[Batch], Any] | None
) -> Array | None:
    if not hasattr(form, "pairs"):  # the direct form
        return None
    get_initial = init and init(batch)
    plan = make_plan(batch, form, needs_densities=get_initial is None, needs_moments=True)
    device = batch.device
    basis = plan.basis
    blocks, scratch = _allocate_scratch(batch, plan)
    totals = device.empty(basis.n_components * basis.n_padded_monomials + 1, device.xp.float64)
    for start, stop in blocks:
        rows = batch.rows[start:stop]
        n_tiles = triton.cdiv(stop - start, _TILE_SAMPLES)
        log_likelihoods = device.empty(n_tiles, device.xp.float64)
        with launch_together():
            if get_initial is None:
                _launch_expectation(rows, plan, scratch, Outputs(log_likelihoods))
            else:
                labels = getattr(get_initial, "labels", None)
                launch(
                    copy_responsibilities,
                    n_tiles,
                    x_ptr=rows,
                    initial_ptr=get_initial(start, stop) if labels is None else labels[start:stop],
                    n_samples=stop - start,
                    basis=basis,
                    scratch=scratch,
                    USE_DIGITS=plan.uses_digits,
                )
            partial_sums = _launch_moments(device, plan, scratch, n_tiles)
            launch(
                add_partial_sums,
                1 + triton.cdiv(totals.size - 1, _MOMENTS_PER_PROGRAM),
                moments_ptr=partial_sums,
                log_likelihoods_ptr=log_likelihoods,
                totals_ptr=totals,
                n_ranges=partial_sums.shape[0],
                n_moments=totals.size - 1,
                n_log_likelihoods=n_tiles if get_initial is None else 0,
                n_initialized=totals.size if start else 0,
                BLOCK=_MOMENTS_PER_PROGRAM,
            )
    totals = to_host(totals)
    moments = totals[:-1].reshape(basis.n_components, -1)[:, : form.pairs.shape[1]]
    errors = np.zeros((basis.n_components, basis.n_factors))
    if plan.ranges is not None:
        moments = decode_moments(moments, plan.ranges, form)
        errors = bound_moment_errors(plan.ranges, np.abs(moments[:, 0]), len(batch))
    return np.concatenate([moments.ravel(), totals[-1:], errors.ravel()])


def evaluate_mixture(batch: Batch, form: Expansion, output_name: str) -> Array | None:
    if not hasattr(form, "pairs"):
        return None
    plan = make_plan(batch, form, needs_densities=True, needs_moments=False)
    xp = batch.device.xp
    shape = (len(batch), plan.basis.n_components) if output_name == "probabilities" else len(batch)
    out = batch.device.empty(shape, xp.int64 if output_name == "labels" else xp.float64)
    blocks, scratch = _allocate_scratch(batch, plan)
    for start, stop in blocks:
        outputs = Outputs(**{output_name: out[start:stop]})
        _launch_expectation(batch.rows[start:stop], plan, scratch, outputs)
    return out


def _allocate_scratch(batch: Batch, plan: Plan) -> tuple[list[tuple[int, int]], Scratch]:
    """Return the blocks of samples, and scratch arrays for the largest."""
    device = batch.device
    basis = plan.basis
    tile_bytes = 8 * _TILE_SAMPLES * (basis.n_factors + basis.n_components + 1)
    n_tiles = min(compute_block_size(tile_bytes, device), triton.cdiv(len(batch), _TILE_SAMPLES))
    dtype = device.xp.int64 if plan.uses_digits else device.xp.float64
    scratch = Scratch(
        device.empty((n_tiles, basis.n_factors, _TILE_SAMPLES), device.xp.float64),
        device.empty((n_tiles, basis.n_components, _TILE_SAMPLES), dtype),
        device.empty(n_tiles * _TILE_SAMPLES, device.xp.float64),
    )
    return split_range(len(batch), n_tiles * _TILE_SAMPLES), scratch


def _get_tile_arguments(step_name: str, plan: Plan) -> dict[str, Any]:
    tile = select_tile(step_name, plan.uses_digits, plan.basis.n_components)
    return {
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
        "USE_DIGITS": plan.uses_digits,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
    }


def _launch_expectation(rows: Array, plan: Plan, scratch: Scratch, outputs: Outputs) -> None:
    launch(
        compute_responsibilities,
        triton.cdiv(rows.shape[0], _TILE_SAMPLES),
        x_ptr=rows,
        n_samples=rows.shape[0],
        basis=plan.basis,
        densities=plan.densities,
        scratch=scratch,
        outputs=outputs,
        **_get_tile_arguments("densities", plan),
    )


def _launch_moments(device: Device, plan: Plan, scratch: Scratch, n_tiles: int) -> Array:
    """Return the moments of each range of tiles."""
    basis = plan.basis
    tile = _get_tile_arguments("moments", plan)
    n_blocks = triton.cdiv(basis.n_padded_monomials, tile["BLOCK_M"])
    n_blocks *= triton.cdiv(basis.n_components, tile["BLOCK_N"])
    tiles_per_range = max(triton.cdiv(n_tiles * n_blocks, _TARGET_PROGRAMS), _MIN_TILES_PER_RANGE)
    if plan.uses_digits:
        tiles_per_range = min(tiles_per_range, MAX_TERMS // _TILE_SAMPLES)
    n_ranges = triton.cdiv(n_tiles, tiles_per_range)
    out = device.empty((n_ranges, basis.n_components, basis.n_padded_monomials), device.xp.float64)
    launch(
        sum_moments,
        n_ranges * n_blocks,
        basis=basis,
        scratch=scratch,
        out_ptr=out,
        n_tiles=n_tiles,
        tiles_per_range=tiles_per_range,
        **tile,
    )
    return out
