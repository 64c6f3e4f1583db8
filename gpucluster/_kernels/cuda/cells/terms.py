"""Each row's float32 terms in the bounds on its scores, and the products that complete them.

With the notation of `half`, the computed product of two rows errs by at most
(2 * RESIDUAL_RATIO + dot_error) * g * g', and g * g' <= (g² + g'²) / 2. So each row has a slack

    s = (2 * RESIDUAL_RATIO + dot_error + norm_error) * g² + _MIN_SLACK,

and terms lower = (|p|² - s) / 2 and upper = (|p|² + s) / 2, such that

    lower + lower' - h·h'  <  rdist * unit  <  upper + upper' - h·h'.

The unit is (affine.scale * factor)² / 2. Penalties and limits are in that unit too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.half import (
    MIN_CLIPPED_SQUARED_NORM,
    RESIDUAL_RATIO,
    HalfRows,
    HalfTransform,
    bound_dot_error,
    bound_norm_error,
)
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.reducers import NO_KEY, NO_PENALTY, QUOTIENT
from gpucluster._kernels.cuda.reductions import INF
from gpucluster._kernels.interface import Metadata, ScoreMode

# Targets form words of this many consecutive rows, which a bit mask selects from.
WORD_SIZE = tl.constexpr(32)
# Terms are padded to a multiple of this, which every tile size divides.
_BLOCK_SIZE = tl.constexpr(256)
# Exceeds what underflows in float32, or in the exact rdist: the unit is below 2**990.
_MIN_SLACK = tl.constexpr(2.0**-60)
# Larger penalties are clipped to this, and limits of over half of it become infinite.
_MAX_PENALTY = tl.constexpr(2.0**100)


class Terms(NamedTuple):
    """Rows as the filter reads them. The padding has infinite terms, and so is never a result."""

    rows: Array  # `HalfRows.rows`, which has no padding rows
    n_rows: tl.tensor
    n_features: tl.tensor
    lower: Array
    upper: Array
    penalties: Array | None
    labels: Array | None  # int32, which suffices because labels number the rows or their groups
    limits: Array | None  # of queries: above the score of every result
    n_entries: Array | None  # of queries: int32, the number of words that have a candidate
    word_keys: Array | None  # of targets, if scores can tie by MAXIMUM: each word's minimum key


class TileConfig(NamedTuple):
    BLOCK_M: int  # queries
    BLOCK_N: int  # targets
    BLOCK_K: int
    IS_WIDE: bool  # whether rows have over BLOCK_K features
    SCORE_MODE: int


def compute_terms(
    half: HalfRows,
    transform: HalfTransform,
    metadata: Metadata,
    limits: Array | None,
    score_mode: ScoreMode,
) -> Terms:
    """Return the terms of queries with `limits`, or else of targets."""
    device = get_device(half.rows)
    xp = device.xp
    n_rows, n_features = half.rows.shape
    n_programs = triton.cdiv(n_rows, _BLOCK_SIZE.value)
    size = n_programs * _BLOCK_SIZE.value
    has_keys = limits is None and score_mode == ScoreMode.MAXIMUM
    terms = Terms(
        rows=half.rows,
        n_rows=n_rows,
        n_features=n_features,
        lower=device.empty(size, xp.float32),
        upper=device.empty(size, xp.float32),
        penalties=device.empty(size, xp.float32) if score_mode else None,
        labels=None if metadata.labels is None else device.empty(size, xp.int32),
        limits=None if limits is None else device.empty(size, xp.float32),
        n_entries=None if limits is None else device.empty(size, xp.int32),
        word_keys=device.empty(size // WORD_SIZE.value, xp.int64) if has_keys else None,
    )
    launch(
        _fill_terms,
        n_programs,
        half_ptrs=half,
        transform=transform,
        metadata_ptrs=metadata,
        limits_ptr=limits,
        terms=terms,
        SCORE_MODE=int(score_mode),
    )
    return terms


@jit
def load_unit(transform: HalfTransform) -> tl.tensor:
    scale = transform.scale * tl.load(transform.factor).to(tl.float64)
    return scale * scale * 0.5


@jit
def round_up_limit(limit: tl.tensor) -> tl.tensor:
    """Add a margin for the few float32 operations, approximate division included, of a score."""
    return tl.where(limit < _MAX_PENALTY / 2, limit * (1 + 2.0**-18) + _MIN_SLACK, INF)


@jit
def are_results_tied(queries: Terms, indices: tl.tensor) -> tl.tensor:
    """Return whether the limit is about the query's penalty, which MAXIMUM gives every result."""
    return tl.load(queries.limits + indices) < tl.load(queries.penalties + indices) * (1 + 2.0**-16)


@jit
def load_optional(values_ptr: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return placeholders if `values_ptr` is None."""
    return indices if values_ptr is None else tl.load(values_ptr + indices)


@jit
def load_tile(
    terms: Terms, first_row: tl.tensor, start: tl.tensor, N_ROWS: tl.constexpr, TILE: TileConfig
) -> tl.tensor:
    """Return BLOCK_K features from `start` on, of the N_ROWS rows from `first_row` on."""
    n_features = TILE.BLOCK_K
    if TILE.IS_WIDE:
        n_features = terms.n_features.to(tl.int32) // TILE.BLOCK_K * TILE.BLOCK_K  # for alignment
    rows = tl.arange(0, N_ROWS)[:, None]
    offsets = rows * n_features + tl.arange(0, TILE.BLOCK_K)[None, :]
    tile_ptr = terms.rows + first_row.to(tl.int64) * n_features + start
    return tl.load(tile_ptr + offsets, rows < terms.n_rows.to(tl.int32) - first_row, 0)


@jit
def multiply_tiles(
    queries: Terms,
    first_query: tl.tensor,
    query_values: tl.tensor,  # their first BLOCK_K features
    targets: Terms,
    first_target: tl.tensor,
    TILE: TileConfig,
) -> tl.tensor:
    """Return the (BLOCK_M, BLOCK_N) products h·h'."""
    if TILE.IS_WIDE:
        products = tl.zeros((TILE.BLOCK_M, TILE.BLOCK_N), tl.float32)
        for start in range(0, targets.n_features.to(tl.int32), TILE.BLOCK_K):
            values = load_tile(queries, first_query, start, TILE.BLOCK_M, TILE)
            target_values = load_tile(targets, first_target, start, TILE.BLOCK_N, TILE)
            products = tl.dot(values, tl.trans(target_values), products)
    else:
        target_values = load_tile(targets, first_target, 0, TILE.BLOCK_N, TILE)
        products = tl.dot(query_values, tl.trans(target_values))
    return products


@jit
def _fill_terms(
    half_ptrs: HalfRows,
    transform: HalfTransform,
    metadata_ptrs: Metadata,
    limits_ptr: tl.tensor,
    terms: Terms,
    SCORE_MODE: tl.constexpr,
) -> None:
    indices = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    mask = indices < terms.n_rows
    squared_norms = tl.load(half_ptrs.squared_norms + indices, mask, INF)
    magnitudes = tl.load(half_ptrs.magnitudes + indices, mask, 0)
    error = bound_dot_error(terms.n_features) + bound_norm_error(terms.n_features)
    slack = (error + 2 * RESIDUAL_RATIO) * magnitudes * magnitudes + _MIN_SLACK
    upper = tl.where(squared_norms < MIN_CLIPPED_SQUARED_NORM, squared_norms + slack, INF)
    tl.store(terms.lower + indices, (squared_norms - slack) * 0.5)
    tl.store(terms.upper + indices, upper * 0.5)
    unit = load_unit(transform)
    if SCORE_MODE == QUOTIENT:
        penalties = tl.load(metadata_ptrs.penalties + indices, mask, -1)
        tl.store(terms.penalties + indices, penalties.to(tl.float32))
    elif SCORE_MODE != NO_PENALTY:
        penalties = tl.load(metadata_ptrs.penalties + indices, mask, 0) * unit
        tl.store(terms.penalties + indices, tl.minimum(penalties.to(tl.float32), _MAX_PENALTY))
    if terms.labels is not None:
        labels = tl.load(metadata_ptrs.labels + indices, mask, 0)
        tl.store(terms.labels + indices, labels.to(tl.int32))
    if limits_ptr is not None:
        limits = (tl.load(limits_ptr + indices, mask, -INF) * unit).to(tl.float32)
        tl.store(terms.limits + indices, round_up_limit(limits))
        tl.store(terms.n_entries + indices, 0)
    if terms.word_keys is not None:
        N_WORDS: tl.constexpr = _BLOCK_SIZE // WORD_SIZE
        keys = tl.reshape(tl.load(metadata_ptrs.keys + indices, mask, NO_KEY), (N_WORDS, WORD_SIZE))
        words = tl.program_id(0) * N_WORDS + tl.arange(0, N_WORDS)
        tl.store(terms.word_keys + words, tl.min(keys, 1))
