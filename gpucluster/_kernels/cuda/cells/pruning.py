"""List the tiles of targets that overlap a cell which a tile of queries cannot prune."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._kernels.cuda.cells.filtering import TileLists
from gpucluster._kernels.cuda.cells.terms import (
    WORD_SIZE,
    Terms,
    TileConfig,
    are_results_tied,
    load_optional,
    load_tile,
    load_unit,
    multiply_tiles,
)
from gpucluster._kernels.cuda.half import HalfTransform
from gpucluster._kernels.cuda.launcher import jit, launch
from gpucluster._kernels.cuda.reducers import NO_KEY, compute_scores
from gpucluster._kernels.cuda.reductions import reduce_any

_BLOCK_SIZE = tl.constexpr(1024)


class Balls(NamedTuple):
    """The bounding balls of cells."""

    centers: Terms
    radii: Array
    transform: HalfTransform
    # For each tile of targets, one more than the cells of its first row and of its last.
    cell_ranges: Array  # (n_tiles, 2)


class Truncation(NamedTuple):
    """Shortens the lists of a search that is complete once it has found enough results."""

    max_length: int
    # None for a count. For the k nearest, only tiles of queries with tied results are truncated.
    word_keys: Array | None


def list_tiles(
    queries: Terms, balls: Balls, config: TileConfig, n_warps: int, truncation: Truncation | None
) -> TileLists:
    device = get_device(queries.rows)
    int32 = device.xp.int32
    n_query_tiles = triton.cdiv(queries.n_rows, config.BLOCK_M)
    n_cells = balls.centers.n_rows
    n_tiles = balls.cell_ranges.shape[0]
    flags = device.empty((n_query_tiles, n_cells), int32)
    lists = TileLists(
        tiles=device.empty((n_query_tiles, n_tiles), int32),
        lengths=device.empty(n_query_tiles, int32),
        n_tiles=n_tiles,
        skipped_keys=None if truncation is None else device.empty(n_query_tiles, device.xp.int64),
    )
    block_n = min(config.BLOCK_N, 32)
    launch(
        _flag_cells,
        n_query_tiles * triton.cdiv(n_cells, block_n),
        num_warps=n_warps,
        queries=queries,
        centers=balls.centers,
        radii_ptr=balls.radii,
        transform=balls.transform,
        flags_ptr=flags,
        TILE=config._replace(BLOCK_N=block_n),
    )
    launch(
        _list_flagged_tiles,
        n_query_tiles,
        flags_ptr=flags,
        n_cells=n_cells,
        cell_ranges_ptr=balls.cell_ranges,
        lists=lists,
        queries=queries,
        truncation=truncation or Truncation(n_tiles, None),
        TILE=config,
    )
    return lists


@jit
def _flag_cells(
    queries: Terms,
    centers: Terms,
    radii_ptr: tl.tensor,
    transform: HalfTransform,
    flags_ptr: tl.tensor,  # (n_query_tiles, n_cells)
    TILE: TileConfig,
) -> None:
    n_cell_tiles = tl.cdiv(centers.n_rows.to(tl.int32), TILE.BLOCK_N)
    query_tile = tl.program_id(0) // n_cell_tiles
    first_query = query_tile * TILE.BLOCK_M
    first_cell = tl.program_id(0) % n_cell_tiles * TILE.BLOCK_N
    indices = first_query + tl.arange(0, TILE.BLOCK_M)
    cells = first_cell + tl.arange(0, TILE.BLOCK_N)
    mask = cells < centers.n_rows
    query_values = load_tile(queries, first_query, 0, TILE.BLOCK_M, TILE)
    products = multiply_tiles(queries, first_query, query_values, centers, first_cell, TILE)
    terms = tl.load(queries.lower + indices)[:, None] + tl.load(centers.lower + cells)[None, :]
    radii = (tl.load(radii_ptr + cells, mask, 0) * tl.sqrt(load_unit(transform))).to(tl.float32)
    # By the triangle inequality. The factor covers the approximate root and the radius' rounding.
    distances = tl.maximum(tl.sqrt(tl.maximum(terms - products, 0)) * 0.9999 - radii[None, :], 0)
    scores = compute_scores(
        distances * distances,
        load_optional(queries.penalties, indices)[:, None],
        load_optional(centers.penalties, cells)[None, :],
        TILE.SCORE_MODE,
    )
    is_candidate = scores < tl.load(queries.limits + indices)[:, None]
    if queries.labels is not None:
        labels = tl.load(centers.labels + cells)[None, :]
        is_candidate &= (tl.load(queries.labels + indices)[:, None] != labels) | (labels < 0)
    flags = tl.max(is_candidate.to(tl.int32), 0)
    tl.store(flags_ptr + query_tile * centers.n_rows + cells, flags, mask)


@jit
def _list_flagged_tiles(
    flags_ptr: tl.tensor,
    n_cells: tl.tensor,
    cell_ranges_ptr: tl.tensor,
    lists: TileLists,
    queries: Terms,
    truncation: Truncation,
    TILE: TileConfig,
) -> None:
    """Replace a row of flags with its running sums, which show whether a range has any flag."""
    flags_ptr += tl.program_id(0) * n_cells
    total = 0
    for start in range(0, n_cells, _BLOCK_SIZE):
        cells = start + tl.arange(0, _BLOCK_SIZE)
        flags = tl.load(flags_ptr + cells, cells < n_cells, 0)
        tl.store(flags_ptr + cells, total + tl.cumsum(flags, 0), cells < n_cells)
        total += tl.sum(flags)
    tl.debug_barrier()
    max_length = truncation.max_length
    if truncation.word_keys is not None:
        indices = tl.program_id(0) * TILE.BLOCK_M + tl.arange(0, TILE.BLOCK_M)
        is_untied = (indices < queries.n_rows) & ~are_results_tied(queries, indices)
        max_length = tl.where(reduce_any(is_untied), lists.n_tiles, max_length)
    skipped_keys = tl.full((_BLOCK_SIZE,), NO_KEY, tl.int64)
    length = 0
    for start in range(0, lists.n_tiles, _BLOCK_SIZE):
        tiles = start + tl.arange(0, _BLOCK_SIZE)
        mask = tiles < lists.n_tiles
        first = tl.load(cell_ranges_ptr + 2 * tiles, mask, 1) - 1
        last = tl.load(cell_ranges_ptr + 2 * tiles + 1, mask, 1) - 1
        n_before = tl.load(flags_ptr + first - 1, first > 0, 0)
        is_listed = mask & (tl.load(flags_ptr + tl.minimum(last, n_cells - 1)) > n_before)
        slots = length + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        tl.store(lists.tiles + tl.program_id(0) * lists.n_tiles + slots, tiles, is_listed)
        length += tl.sum(is_listed.to(tl.int32))
        if lists.skipped_keys is not None:
            is_skipped = is_listed & (slots >= max_length)
            if truncation.word_keys is None:
                skipped_keys = tl.where(is_skipped, 0, skipped_keys)
            else:
                N_WORDS: tl.constexpr = TILE.BLOCK_N // WORD_SIZE
                for word in tl.static_range(N_WORDS):
                    key_ptrs = truncation.word_keys + tiles * N_WORDS + word
                    skipped_keys = tl.minimum(skipped_keys, tl.load(key_ptrs, is_skipped, NO_KEY))
    tl.store(lists.lengths + tl.program_id(0), tl.minimum(length, max_length))
    if lists.skipped_keys is not None:
        tl.store(lists.skipped_keys + tl.program_id(0), tl.min(skipped_keys))
