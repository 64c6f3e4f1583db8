"""Removal of the all-zero columns of sparse input, which would enlarge the dense centers."""

from typing import Any, NamedTuple, Self

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device, to_host
from gpucluster._arrays.ops import take
from gpucluster._arrays.sparse import as_canonical_csr, is_sparse, make_csr
from gpucluster._kernels.interface import EXACT_LANES


class FeatureSubset(NamedTuple):
    """Maps column `sources[i]` to `targets[i]`, in the same summation lane of the exact rdist."""

    sources: Array
    targets: Array
    n_features: int

    @classmethod
    def from_nonzero_columns(cls, rows: Any, initial_centers: list[Array]) -> Self | None:
        """Return the columns nonzero in `rows` or `initial_centers`; None unless under half are."""
        if not is_sparse(rows) or rows.nnz == 0:
            return None
        is_used = np.zeros(rows.shape[1], bool)
        is_used[to_host(rows.indices)] = True
        for centers in initial_centers:
            is_used |= centers.any(axis=0)
        sources = np.flatnonzero(is_used)
        targets = np.empty_like(sources)
        for lane in range(EXACT_LANES):
            indices = np.flatnonzero(sources % EXACT_LANES == lane)
            targets[indices] = lane + EXACT_LANES * np.arange(len(indices))
        return cls(sources, targets, rows.shape[1]) if 2 * targets.max() < rows.shape[1] else None

    @property
    def n_kept(self) -> int:
        return int(self.targets.max()) + 1

    def compress(self, rows: Any) -> Any:
        """Drop the unused columns of sparse `rows`, or of dense centers on the host."""
        if not is_sparse(rows):
            centers = np.zeros((len(rows), self.n_kept), rows.dtype)
            centers[:, self.targets] = rows[:, self.sources]
            return centers
        mapping = np.zeros(self.n_features, rows.indices.dtype)
        mapping[self.sources] = self.targets
        columns = take(get_device(rows).put(mapping), rows.indices)
        shape = (rows.shape[0], self.n_kept)
        return as_canonical_csr(make_csr(rows.data, columns, rows.indptr, shape))

    def expand(self, centers: Array) -> Array:
        """Return `centers` on the host, with the dropped columns restored as zeros."""
        expanded = np.zeros((centers.shape[0], self.n_features), centers.dtype)
        expanded[:, self.sources] = to_host(centers)[:, self.targets]
        return expanded
