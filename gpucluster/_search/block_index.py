"""The index of dense rows: a tree or cells."""

import functools
import math
import operator
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import take_rows
from gpucluster._arrays.ops import compute_segment_ids, take
from gpucluster._arrays.sorting import argsort_labels
from gpucluster._arrays.steps import define_step
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels.interface import (
    EXACT_LANES,
    LEAF_SIZE,
    MAX_TREE_FEATURES,
    Cells,
    Metadata,
    Queries,
    ScoreMode,
    Targets,
    Tree,
)
from gpucluster._kernels.query_range import drop_overflowing_filter
from gpucluster._kernels.selection import get_backend
from gpucluster._search.assignment import find_euclidean_labels
from gpucluster._search.blocks import compute_block_keys, compute_block_labels, compute_block_minima
from gpucluster._search.cells import (
    RowRange,
    build_cells,
    count_cells,
    count_fine_cells,
    measure_rows,
)
from gpucluster._search.duplicates import Duplicates, drop_duplicates, find_duplicates
from gpucluster._search.index import Index, compute_min_rdist
from gpucluster._search.tree import build_tree, find_dense_nodes, sort_queries

# Building cells costs about as much as 1.5 brute-force queries per cell, and may prune nothing.
_MIN_QUERIES_PER_CELL = 6
# Its passes through memory cost as much as another quarter of this many brute-force queries.
_MIN_EXTRA_QUERIES = 600
# On tensor cores, the launches that build cells take as long as those queries on this many values.
_LAUNCH_BOUND_VALUES = 2**28
# With fewer features, comparing a product takes longer than computing it.
_MIN_TENSOR_CORE_FEATURES = 64
# Scanning this many rows costs no more per query than sorting the queries.
_MAX_ROWS_FOR_UNSORTED_QUERIES = 64


class BlockIndex(Index):
    """Transformed rows, sorted into blocks so that a search can prune most of them.

    The rows form one cell, which is searched by brute force, if `metric` does not support
    pruning, or if there are many features and `n_queries` is too small to amortize the sort.
    """

    def __init__(
        self,
        rows: Array,
        metric: Metric,
        n_queries: float = math.inf,
        use_fine_cells: bool = False,
        row_range: RowRange | None = None,
    ) -> None:
        device = get_device(rows)
        n_samples, n_features = rows.shape
        self.metric = metric
        self.blocks: Tree | Cells
        self._duplicates: Duplicates | None = None
        self._deduplicated: tuple[Metadata, int, Targets] | None = None
        self._keys: dict[bool, tuple[Array, Array]] = {}
        needs_tree = metric.supports_pruning and n_features <= MAX_TREE_FEATURES
        if not needs_tree:
            n_cells = self._count_cells(rows, n_queries)
            if use_fine_cells and metric.supports_pruning:
                n_cells = max(n_cells, count_fine_cells(n_samples, n_features))
            self.is_sorted = n_cells > 1
            backend = get_backend(device, metric.reduction)
            row_range = row_range or measure_rows(rows)
            self.blocks, self.order = build_cells(
                rows, metric.reduction, n_cells, backend, row_range
            )
            # Unlike balls, boxes still bound the other features if one is dominant. A tree sums
            # features sequentially, which gives the exact rdist for up to EXACT_LANES of them.
            needs_tree = self.blocks.affine is None and n_features <= EXACT_LANES
            if not needs_tree:
                self._duplicates = find_duplicates(self.blocks, n_cells, backend)
        if needs_tree:
            self.is_sorted = True
            self.blocks, self.order = build_tree(rows)
            self.max_cheap_k = 1
        self.row_range = row_range  # None unless cells were tried
        self.rows = self.blocks.rows
        self._row_bytes = 8 * n_features
        self.min_rdist = compute_min_rdist(self.rows, metric)

    @functools.cached_property
    def _assigned_cells(self) -> Array | None:  # type: ignore[override]
        device = get_device(self.order)
        if isinstance(self.blocks, Tree):
            return None if self.blocks.curve is None else device.arange(self.n_samples) // LEAF_SIZE
        if not self.is_sorted:
            return device.zeros(self.n_samples, device.xp.int64)
        return compute_segment_ids(self.blocks.starts, self.n_samples)

    def _count_cells(self, rows: Array, n_queries: float) -> int:
        n_samples, n_features = rows.shape
        n_cells = count_cells(n_samples)
        n_extra_queries = float(_MIN_EXTRA_QUERIES)
        if uses_tensor_cores(rows, self.metric):
            n_values = max(n_samples, 1) * max(n_features, _MIN_TENSOR_CORE_FEATURES)
            n_extra_queries *= max(_LAUNCH_BOUND_VALUES / n_values, 1)
        is_amortized = n_queries >= _MIN_QUERIES_PER_CELL * n_cells + n_extra_queries
        return n_cells if self.metric.supports_pruning and is_amortized else 1

    def needs_rebuild(self, n_queries: float) -> bool:
        return not self.is_sorted and self._count_cells(self.rows, n_queries) > 1

    def make_queries(self, rows: Array, limits: float = math.inf) -> Queries:
        device = get_device(rows)
        xp = device.xp
        n_queries = rows.shape[0]
        if self.rows.dtype == xp.float64:
            rows = xp.astype(rows, xp.float64, copy=False)
        if self.n_samples <= _MAX_ROWS_FOR_UNSORTED_QUERIES or not self.is_sorted:
            order = device.arange(n_queries)
            assigned_cells = device.zeros(n_queries, xp.int64)
        elif isinstance(self.blocks, Tree):
            rows, order, assigned_cells = sort_queries(rows, self.blocks)
        else:
            labels = find_euclidean_labels(
                rows, xp.astype(self.blocks.centers, rows.dtype, copy=False)
            )
            order = argsort_labels(labels, self.blocks.centers.shape[0])
            rows = take_rows(rows, order)
            assigned_cells = xp.astype(take(labels, order), xp.int64)
        return Queries(
            rows=rows,
            limits=device.full(n_queries, limits, xp.float64),
            labels=None,
            penalties=compute_min_rdist(rows, self.metric),
            assigned_cells=assigned_cells,
            output_indices=order,
        )

    def make_targets(
        self,
        labels: Array | None = None,
        penalties: Array | None = None,
        score_mode: ScoreMode = ScoreMode.MAXIMUM,
        by_position: bool = False,
    ) -> Targets:
        if by_position not in self._keys:
            keys = get_device(self.order).arange(self.n_samples) if by_position else self.order
            self._keys[by_position] = keys, compute_block_keys(self.blocks, keys)
        keys, block_keys = self._keys[by_position]
        penalties = self.min_rdist if penalties is None else penalties
        block_metadata = Metadata(
            keys=block_keys,
            labels=None if labels is None else compute_block_labels(self.blocks, labels),
            penalties=None if penalties is None else compute_block_minima(self.blocks, penalties),
        )
        return Targets(
            blocks=self.blocks,
            reduction=self.metric.reduction,
            score_mode=ScoreMode.NONE if penalties is None else score_mode,
            row_metadata=Metadata(keys, labels, penalties),
            block_metadata=block_metadata,
            keys_ascend=by_position,
        )

    def find_dense_blocks(self, limit: float, min_block_size: int) -> Array | None:
        if not isinstance(self.blocks, Tree) or self.min_rdist is not None:
            return None
        return find_dense_nodes(self.blocks, self.metric.reduction, limit, min_block_size)

    def _drop_duplicates(self, targets: Targets, duplicates: Duplicates, k: int) -> Targets:
        """Caches the last result, because consecutive batches have the same metadata."""
        metadata = targets.row_metadata
        cached = self._deduplicated
        if cached is None or cached[1] != k or any(map(operator.is_not, cached[0], metadata)):
            cached = self._deduplicated = metadata, k, drop_duplicates(targets, duplicates, k)
        return targets._replace(blocks=cached[2].blocks, row_metadata=cached[2].row_metadata)

    def _call_primitive(
        self, primitive: str, queries: Queries, targets: Any, *arguments: Any
    ) -> Any:
        if primitive == "find_k_nearest" and self._duplicates is not None:
            targets = self._drop_duplicates(targets, self._duplicates, arguments[0])
        if isinstance(targets.blocks, Cells):
            targets = targets._replace(blocks=check_query_range(queries.rows, targets.blocks))
        backend = get_backend(get_device(self.rows), self.metric.reduction)
        return getattr(backend, primitive)(queries, targets, *arguments)


def uses_tensor_cores(rows: Array, metric: Metric) -> bool:
    is_cuda = get_backend(get_device(rows), metric.reduction).NAME == "cuda"
    return is_cuda and metric.reduction == SUM_OF_SQUARES


@define_step
def check_query_range(query_rows: Array, cells: Cells) -> Cells:
    """Return the cells as the backend can search them for these queries."""
    return drop_overflowing_filter(cells, query_rows)
