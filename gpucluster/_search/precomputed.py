"""Searches in a precomputed distance matrix, dense or sparse."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, get_namespace, to_host
from gpucluster._arrays.inputs import as_floats, check_max_abs, get_float_name, read_samples
from gpucluster._arrays.memory import compute_block_size
from gpucluster._arrays.ops import assign, clip_min, find_nonzero, take
from gpucluster._arrays.sparse import as_canonical_csr, get_sparse_module, is_sparse, replace_values
from gpucluster._arrays.threads import split_range
from gpucluster._distance.base import PRECOMPUTED, Metric
from gpucluster._kernels.interface import NO_KEY, Metadata, Queries, ScoreMode
from gpucluster._kernels.portable.reducers import (
    CountReducer,
    ListReducer,
    NearestReducer,
    Reducer,
    Tile,
    map_fields,
    take_metadata,
)
from gpucluster._search.index import Index, compute_min_rdist

# A negative distance this small, as `1 - cosine_similarity` can give, is treated as 0.
_NEGATIVE_TOLERANCE = {"float32": 1e-5, "float64": 1e-13}
_REDUCERS: dict[str, type[Reducer[Any]]] = {
    "find_k_nearest": NearestReducer,
    "count_within": CountReducer,
    "list_within": ListReducer,
}


def read_distances(data: Any, *, require_square: bool) -> Any:
    """Return a validated distance matrix. In a sparse one, a missing entry is infinite."""
    matrix = to_host(as_canonical_csr(data)) if is_sparse(data) else read_samples(data)
    values = matrix.data[:, None] if is_sparse(matrix) else matrix
    max_abs = check_max_abs(values) if values.size else 0.0
    if max_abs and (min_value := float(get_namespace(values).min(values))) < 0:
        if min_value < -_NEGATIVE_TOLERANCE[get_float_name(values)] * max(max_abs, 1):
            raise ValueError(
                "Negative values in data: with metric='precomputed', X must be non-negative; "
                f"got a minimum of {min_value:g}."
            )
        values = clip_min(values, 0)
        matrix = replace_values(matrix, values[:, 0]) if is_sparse(matrix) else values
    if require_square and matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"With metric='precomputed', X must be square; got shape {matrix.shape}.")
    return matrix if is_sparse(matrix) else as_floats(matrix, get_float_name(matrix))


def make_symmetric(matrix: Any) -> Any:
    """Check that a dense matrix is symmetric; store a sparse one's entries in both directions."""
    n_samples = matrix.shape[0]
    if is_sparse(matrix):
        coo = matrix.tocoo()
        rows = np.append(coo.row, coo.col)
        columns = np.append(coo.col, coo.row)
        _, kept = np.unique(rows.astype(np.int64) * n_samples + columns, return_index=True)
        values = np.tile(coo.data, 2)[kept]
        return get_sparse_module(values).csr_array(
            (values, (rows[kept], columns[kept])), shape=matrix.shape
        )
    xp = get_namespace(matrix)
    block_size = max(compute_block_size(16 * n_samples, get_device(matrix)), 64)
    for start, stop in split_range(n_samples, block_size):
        upper = matrix[start:stop, start:]
        lower = matrix[start:, start:stop].T
        asymmetric = find_nonzero(xp.abs(upper - lower) > 1e-4 * (upper + xp.mean(upper)))
        if asymmetric.shape[0]:
            i, j = (start + offset for offset in divmod(int(asymmetric[0]), upper.shape[1]))
            raise ValueError(
                f"Precomputed distances must be symmetric, but X[{i}, {j}] != X[{j}, {i}]."
            )
    return matrix


def take_matrix_columns(matrix: Any, columns: Array) -> Any:
    return (
        matrix[:, columns]
        if is_sparse(matrix)
        else get_namespace(matrix).take(matrix, columns, axis=1)
    )


@dataclass
class RowView:
    """The rows of `matrix` at `indices`, not yet copied."""

    matrix: Any
    indices: Array
    is_self_query: bool

    def __getitem__(self, key: Any) -> "RowView":
        return RowView(self.matrix, self.indices[key], self.is_self_query)


class MatrixIndex(Index):
    """A query is a row of distances to the indexed rows. No distance is computed."""

    metric: Metric = PRECOMPUTED

    def __init__(self, matrix: Any) -> None:
        self.order = get_device(matrix).arange(matrix.shape[1])
        self.rows = RowView(matrix, self.order, is_self_query=True)

    def make_queries(self, rows: Array, limits: float = math.inf) -> Queries:
        device = get_device(rows)
        indices = device.arange(rows.shape[0])
        return Queries(
            rows=RowView(rows, indices, is_self_query=False),
            limits=device.full(rows.shape[0], limits, device.xp.float64),
            labels=None,
            penalties=compute_min_rdist(rows, self.metric),
            assigned_cells=None,
            output_indices=indices,
        )

    def make_targets(
        self,
        labels: Array | None = None,
        penalties: Array | None = None,
        score_mode: ScoreMode = ScoreMode.MAXIMUM,
        by_position: bool = False,
    ) -> Any:
        return SimpleNamespace(
            row_metadata=Metadata(self.order, labels, self.apply_min_rdist(penalties)),
            score_mode=score_mode,
        )

    def _call_primitive(
        self, primitive: str, queries: Queries, targets: Any, *arguments: Any
    ) -> Any:
        matrix = queries.rows.matrix
        # A dense tile spans all columns, so that each tile of queries is reduced once.
        tile_size = 128 if is_sparse(matrix) else max(2**17 // matrix.shape[1], 8)
        visit_targets = functools.partial(self._scan_targets, targets)
        return _REDUCERS[primitive].run_search(
            queries, visit_targets, *arguments, tile_size=tile_size
        )

    def _scan_targets(self, targets: Any, reducer: Reducer[Any]) -> None:
        view = reducer.queries.rows
        rows = take(view.matrix, view.indices)
        device = get_device(view.indices)
        xp = device.xp
        metadata = map_fields(device.put, targets.row_metadata)
        if not is_sparse(rows):
            flat = xp.reshape(xp.astype(rows, xp.float64, copy=False), (-1,))
            if view.is_self_query:
                assign(flat, device.arange(0, flat.size, rows.shape[1]) + view.indices, 0.0)
            rows = xp.reshape(flat, rows.shape)
            tile = Tile(rows, rows, None, device.arange(rows.shape[1]), metadata)
            reducer.push_candidates(tile, targets.score_mode)
            return
        tile_columns = max(compute_block_size(24 * reducer.n_queries, device), 256)
        for start, stop in split_range(int(np.diff(rows.indptr).max()) + 1, tile_columns):
            distances, positions = _pad_rows(rows, view, start, stop)
            entry_metadata = take_metadata(metadata, positions)
            # Padding has an infinite distance and NO_KEY, so it is never a candidate.
            keys = xp.where(distances < xp.inf, entry_metadata.keys, NO_KEY)
            tile = Tile(distances, distances, None, positions, entry_metadata._replace(keys=keys))
            reducer.push_candidates(tile, targets.score_mode)


def _pad_rows(rows: Any, view: RowView, start: int, stop: int) -> tuple[Array, Array]:
    """Return the values and columns of each CSR row's stored entries from `start` to `stop`.

    Short rows are padded with infinity. In a self query, a diagonal 0 follows the stored entries.
    """
    entries = rows.indptr[:-1, None] + np.arange(start, stop)
    is_stored = entries < rows.indptr[1:, None]
    distances = np.full(entries.shape, np.inf)
    positions = np.zeros(entries.shape, np.int64)
    distances[is_stored] = rows.data[entries[is_stored]]
    positions[is_stored] = rows.indices[entries[is_stored]]
    if view.is_self_query:
        distances[positions == view.indices[:, None]] = np.inf
        is_diagonal = entries == rows.indptr[1:, None]
        distances[is_diagonal] = 0
        positions[is_diagonal] = view.indices[is_diagonal.any(axis=1)]
    return distances, positions
