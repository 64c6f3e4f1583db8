"""Exact searches over a fixed set of rows.

An index reorders its rows. A row's *position* is its index in the new order, and
`order[position]` is its *original index*. Per-row arguments and results are indexed by position
unless documented otherwise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

from gpucluster._arrays import Array
from gpucluster._arrays.devices import Device, get_device, get_namespace
from gpucluster._arrays.ops import assign, count_true, find_nonzero, take
from gpucluster._arrays.settings import settings
from gpucluster._arrays.steps import define_step
from gpucluster._arrays.threads import split_range
from gpucluster._distance.base import Metric
from gpucluster._distance.spherical import ZERO_NORM_RDIST, has_zero_norm
from gpucluster._kernels.interface import Metadata, Queries, ScoreMode, Targets
from gpucluster._search.blocks import compute_block_labels

_HOST_BATCH_BYTES = 2**26
_CUDA_BATCH_BYTES = 2**31


class Index(ABC):
    """The searches that algorithms need. A score is an rdist, combined with any penalties."""

    metric: Metric
    order: Array
    rows: Any
    # Each row's minimum rdist to any other row, or None if all are zero.
    min_rdist: Array | None = None
    # The largest k for which `find_nearest` costs little more than for k = 1.
    max_cheap_k = 8
    _row_bytes = 0
    _assigned_cells: Array | None = None

    @property
    def n_samples(self) -> int:
        return int(self.order.shape[0])

    def restore_order(self, values: Array) -> Array:
        """Permute per-row `values` from the index's order to the original order."""
        restored = get_namespace(values).empty_like(values)
        assign(restored, self.order, values)
        return restored

    def apply_min_rdist(self, penalties: Array | None) -> Array | None:
        """Return the elementwise maximum of `penalties` and `min_rdist`, ignoring None."""
        if penalties is None or self.min_rdist is None:
            return self.min_rdist if penalties is None else penalties
        return get_namespace(penalties).maximum(penalties, self.min_rdist)

    def split_queries(self, subset: Array | None, k: int = 1) -> Iterator[Array]:
        """Split `subset`, or all positions, into batches whose `k` results fit the budget."""
        device = get_device(self.order)
        max_bytes = _CUDA_BATCH_BYTES if device.is_cuda else _HOST_BATCH_BYTES
        batch_bytes = min(max_bytes, (settings.memory or 2**40) // 4)
        batch_size = max(batch_bytes // (64 + self._row_bytes + 16 * k), 1024)
        n_queries = self.n_samples if subset is None else subset.shape[0]
        for start, stop in split_range(n_queries, batch_size):
            yield device.arange(start, stop) if subset is None else subset[start:stop]

    def make_self_queries(
        self, subset: Array | None = None, limits: Any = math.inf, targets: Any = None
    ) -> Queries:
        """Return the indexed rows as queries, with their labels and penalties from `targets`.

        `subset` must ascend, and results are in its order. `limits` is a float or one per query.
        """
        metadata = Metadata(None, None, self.min_rdist) if targets is None else targets.row_metadata
        fields = self.rows, limits, metadata.labels, metadata.penalties, self._assigned_cells
        if subset is not None:
            return select_queries(subset, *fields)
        return _complete_queries(get_device(self.order), self.n_samples, *fields)

    @abstractmethod
    def make_queries(self, rows: Array, limits: float = math.inf) -> Queries:
        """Return other transformed `rows` as queries. Results are in their order."""

    @abstractmethod
    def make_targets(
        self,
        labels: Array | None = None,
        penalties: Array | None = None,
        score_mode: ScoreMode = ScoreMode.MAXIMUM,
        by_position: bool = False,
    ) -> Any:
        """Return the indexed rows as targets, whose keys are original indices or positions."""

    def relabel_targets(self, targets: Any, labels: Array) -> Any:
        """Return `targets` with other `labels`, reusing their keys and penalties."""
        row_metadata = targets.row_metadata._replace(labels=labels)
        if not isinstance(targets, Targets):
            return SimpleNamespace(**vars(targets) | {"row_metadata": row_metadata})
        block_labels = compute_block_labels(targets.blocks, labels)
        block_metadata = targets.block_metadata._replace(labels=block_labels)
        return targets._replace(row_metadata=row_metadata, block_metadata=block_metadata)

    def find_dense_blocks(self, limit: float, min_block_size: int) -> Array | None:
        """Find blocks of at least `min_block_size` rows that are all within `limit` of each other.

        Returns the first position of each row's block, or -1; or None if no block is dense.
        """
        return None

    def needs_rebuild(self, n_queries: float) -> bool:
        """Return whether an index built for `n_queries` queries would prune more."""
        return False

    def find_nearest(self, queries: Queries, k: int, targets: Any = None) -> tuple[Array, Array]:
        """See `portable.find_k_nearest`."""
        return cast(tuple[Array, Array], self._run_search("find_k_nearest", queries, targets, k))

    def count_within(
        self, queries: Queries, cumulative_weights: Array | None = None, max_count: int = 2**52
    ) -> Array:
        """See `portable.count_within`."""
        return self._run_search("count_within", queries, None, cumulative_weights, max_count)

    def list_within(self, queries: Queries, offsets: Array, is_sorted: bool) -> tuple[Array, Array]:
        """See `portable.list_within`."""
        return cast(
            tuple[Array, Array], self._run_search("list_within", queries, None, offsets, is_sorted)
        )

    def _run_search(self, primitive: str, queries: Queries, targets: Any, *arguments: Any) -> Any:
        targets = targets or self.make_targets()
        # Scores need penalties on both sides or on neither.
        if queries.penalties is None and targets.row_metadata.penalties is not None:
            queries = queries._replace(
                penalties=get_namespace(queries.limits).zeros_like(queries.limits)
            )
        elif queries.penalties is not None and targets.row_metadata.penalties is None:
            device = get_device(self.order)
            targets = self.make_targets(penalties=device.zeros(self.n_samples, device.xp.float64))
        return self._call_primitive(primitive, queries, targets, *arguments)

    @abstractmethod
    def _call_primitive(
        self, primitive: str, queries: Queries, targets: Any, *arguments: Any
    ) -> Any:
        """Run the search that `primitive` names, with the `Backend` method's arguments."""


@define_step
def list_positions(mask: Array, count: int | None) -> Array:
    """Return the positions where `mask` is true. Their `count`, if known, saves a GPU a wait."""
    return find_nonzero(mask)


@define_step
def select_queries(
    subset: Array,
    rows: Any,
    limits: Any,
    labels: Array | None,
    penalties: Array | None,
    assigned_cells: Array | None,
) -> Queries:
    """Return the ascending positions `subset` as queries. `limits` is a float or one per query."""
    n_queries = subset.shape[0]
    # Consecutive rows need no gather.
    start = int(subset[0])
    is_consecutive = int(subset[-1]) - start + 1 == n_queries

    def select_rows(values: Any) -> Any:
        if values is None or is_consecutive:
            return None if values is None else values[start : start + n_queries, ...]
        return take(values, subset)

    rows, *fields = map(select_rows, (rows, labels, penalties, assigned_cells))
    return _complete_queries(get_device(subset), n_queries, rows, limits, *fields)


def _complete_queries(
    device: Device, n_queries: int, rows: Any, limits: Any, *fields: Array | None
) -> Queries:
    if isinstance(limits, float):
        limits = device.full(n_queries, limits, device.xp.float64)
    labels, penalties, assigned_cells = fields
    return Queries(rows, limits, labels, penalties, assigned_cells, device.arange(n_queries))


def compute_min_rdist(rows: Array, metric: Metric) -> Array | None:
    """Return each row's min_rdist: 2.0 (orthogonal) if its norm is zero, else 0; None if all 0.

    A zero-norm row stays at the origin, which would otherwise be too near to every unit row.
    """
    if metric.allows_zero_norm and count_true(is_zero := has_zero_norm(rows)):
        return get_namespace(rows).astype(is_zero, get_namespace(rows).float64) * ZERO_NORM_RDIST
    return None
