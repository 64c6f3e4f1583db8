"""Selecting the arithmetic of a pass, and encoding the model for it."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.devices import Device, to_host
from gpucluster._kernels.cuda import launcher
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.mixture.expectation import (
    EXPONENTIAL_ERROR,
    POWERS_OF_TWO,
    Basis,
    Densities,
)
from gpucluster._kernels.cuda.mixture.products import (
    MAX_FACTOR,
    MAX_INTEGER,
    MAX_TERMS,
    PRODUCT_UNIT,
    TILE_SAMPLES,
    bound_product_error,
    encode_coefficients,
)
from gpucluster._kernels.cuda.tile_sizes import TileSize, get_tile_size

_FAST_FLOAT64_CAPABILITIES = (80, 90, 100)
# With more, small coefficients would gain nothing, and `unit` could underflow.
_MAX_FRACTION_BITS = 48
_MAX_RANGE_PROGRAMS = 512


class Expansion(Protocol):
    """A mixture whose log-densities are `host_coefficients` times monomials about `pivots`."""

    model: Any
    pivots: Array
    host_coefficients: Array  # (n_components, n_monomials)
    pairs: Array  # (2, n_monomials): the two entries of (1, x - pivots) in each monomial
    # The maximum error that fixed-point arithmetic may add to a log-density.
    tolerance: float


class Plan(NamedTuple):
    basis: Basis
    densities: Densities | None
    # (n_factors,) on the host: each factor's maximum magnitude. None to compute in float64.
    ranges: Array | None

    @property
    def uses_digits(self) -> bool:
        return self.ranges is not None


def decode_moments(sums: Array, ranges: Array, form: Expansion) -> Array:
    return sums * (ranges[form.pairs].prod(axis=0) * (PRODUCT_UNIT / MAX_INTEGER**2))


def bound_moment_errors(ranges: Array, counts: Array, n_samples: int) -> Array:
    """Return the `errors` of `tolerates_errors`, for components with the total weights `counts`."""
    # Each range of tiles truncates its own sum.
    errors = bound_product_error(n_samples, counts) + n_samples // TILE_SAMPLES.value
    return np.outer(errors * (PRODUCT_UNIT / MAX_INTEGER**2), ranges**2)


def select_tile(step_name: str, uses_digits: bool, n_components: int) -> TileSize:
    tile = get_tile_size(f"{step_name}, digits" if uses_digits else step_name)
    return tile._replace(block_n=16) if n_components <= 16 else tile


def make_plan(batch: Batch, form: Expansion, needs_densities: bool, needs_moments: bool) -> Plan:
    """Use digits for float32 samples where float64 is slow, if their error bounds are met."""
    capability = launcher.get_capability()
    if (
        capability >= 80  # an int8 dot does not compile for sm_75
        and capability not in _FAST_FLOAT64_CAPABILITIES
        and batch.rows.itemsize == 4
        and form.tolerance > 0
        and form.pairs.shape[1] <= MAX_TERMS
        and (plan := _make_digit_plan(batch, form, needs_densities, needs_moments))
    ):
        return plan
    ones = np.ones(len(form.pivots) + 1)
    basis = _make_basis(batch.device, form, ones, uses_digits=False)
    densities = None
    if needs_densities:
        densities = Densities(_upload_coefficients(batch.device, form.host_coefficients, basis))
    return Plan(basis, densities, None)


def _make_digit_plan(
    batch: Batch, form: Expansion, needs_densities: bool, needs_moments: bool
) -> Plan | None:
    ranges = np.abs(_find_feature_ranges(batch) - form.pivots).max(axis=0)
    ranges = np.concatenate([[1.0], np.maximum(ranges, 2.0**-150)])
    monomial_units = ranges[form.pairs].prod(axis=0) / MAX_INTEGER
    if needs_densities:
        coefficients = form.host_coefficients * monomial_units / math.log(2)
        max_integer = max(float(np.abs(coefficients).max()) * PRODUCT_UNIT, 2.0**-100)
        fraction_bits = min(math.frexp(MAX_INTEGER / max_integer)[1] - 1, _MAX_FRACTION_BITS)
        unit = math.ldexp(math.log(2), -fraction_bits)
        error = bound_product_error(len(monomial_units), len(monomial_units)) * unit
        if not (math.isfinite(max_integer) and error + EXPONENTIAL_ERROR <= form.tolerance):
            return None
        # The caller checks the next model. This avoids a pass that it would probably reject.
        errors = bound_moment_errors(ranges, form.model.weights * len(batch), len(batch))
        if needs_moments and not form.model.tolerates_errors(form.pivots, errors, len(batch)):
            return None
    device = batch.device
    basis = _make_basis(device, form, MAX_FACTOR / ranges, uses_digits=True)
    densities = None
    if needs_densities:
        words = encode_coefficients(coefficients * math.ldexp(PRODUCT_UNIT, fraction_bits))
        densities = Densities(
            _upload_coefficients(device, words, basis),
            device.put(POWERS_OF_TWO),
            fraction_bits,
            unit,
        )
    return Plan(basis, densities, ranges)


def _make_basis(device: Device, form: Expansion, scales: Array, uses_digits: bool) -> Basis:
    n_components, n_monomials = form.host_coefficients.shape
    block_k = select_tile("densities", uses_digits, n_components).block_k
    pairs = np.pad(form.pairs.astype(np.int32), ((0, 0), (0, -n_monomials % block_k)))
    transform = np.stack([np.concatenate([[-1.0], form.pivots]), scales])
    return Basis(
        device.put(transform), device.put(pairs), len(scales), pairs.shape[1], n_components
    )


def _upload_coefficients(device: Device, coefficients: Array, basis: Basis) -> Array:
    """Pad float64 `coefficients`, or their words, with zeros to whole tiles."""
    n_components, n_monomials = coefficients.shape
    block_n = select_tile("densities", coefficients.dtype.kind == "i", n_components).block_n
    padding = ((0, -n_components % block_n), (0, basis.n_padded_monomials - n_monomials))
    return device.put(np.ascontiguousarray(np.pad(coefficients, padding)))


def _find_feature_ranges(batch: Batch) -> Array:
    """Return each feature's minimum and maximum, as a (2, n_features) host array."""
    if (ranges := batch.cache.get("feature_ranges")) is not None:
        return ranges
    n_samples, n_features = batch.rows.shape
    n_feature_blocks = triton.cdiv(n_features, 16)
    n_ranges = min(triton.cdiv(n_samples, 512), triton.cdiv(_MAX_RANGE_PROGRAMS, n_feature_blocks))
    partial = batch.device.empty((n_ranges, 2, n_features), batch.rows.dtype)
    launch(
        _find_partial_ranges,
        n_ranges * n_feature_blocks,
        x_ptr=batch.rows,
        out_ptr=partial,
        n_samples=n_samples,
        n_features=n_features,
        n_ranges=n_ranges,
    )
    partial = to_host(partial)
    ranges = np.stack([partial[:, 0].min(axis=0), partial[:, 1].max(axis=0)])
    batch.cache["feature_ranges"] = ranges
    return ranges


@jit
def _find_partial_ranges(
    x_ptr: tl.tensor,  # (n_samples, n_features)
    out_ptr: tl.tensor,  # (n_ranges, 2, n_features)
    n_samples: tl.tensor,
    n_features: tl.tensor,
    n_ranges: tl.tensor,
) -> None:
    range_index = tl.program_id(0) % n_ranges
    features = tl.minimum(tl.program_id(0) // n_ranges * 16 + tl.arange(0, 16), n_features - 1)
    minima = tl.full((128, 16), float("inf"), tl.float32)
    maxima = -minima
    for start in range(range_index * 128, n_samples, n_ranges * 128):
        samples = tl.minimum(start + tl.arange(0, 128), n_samples - 1)
        values = tl.load(x_ptr + samples[:, None] * n_features + features[None, :])
        minima = tl.minimum(minima, values)
        maxima = tl.maximum(maxima, values)
    out_ptrs = out_ptr + range_index * 2 * n_features + features
    tl.store(out_ptrs, tl.min(minima, 0))
    tl.store(out_ptrs + n_features, tl.max(maxima, 0))
