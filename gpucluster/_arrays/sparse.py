"""Sparse input: SciPy's CSR arrays on the host, and CuPy's CSR matrices on a GPU."""

import contextlib
import functools
from typing import Any

from gpucluster._arrays import Array


def is_sparse(data: Any) -> bool:
    data_type: Any = type(data)
    return _is_sparse_type(data_type)


@functools.cache
def _is_sparse_type(data_type: Any) -> bool:
    return str(data_type.__module__).startswith(("scipy.sparse", "cupyx.scipy.sparse"))


def _enter_device(array: Array) -> contextlib.AbstractContextManager[Any]:
    """If the dense or sparse `array` is on a GPU, make that GPU the current device."""
    if not type(array).__module__.startswith("cupy"):
        return contextlib.nullcontext()
    device = (array.data if is_sparse(array) else array).device
    return type(device)(device.id)  # type: ignore[no-any-return]


def get_sparse_module(values: Array) -> Any:
    """Return `cupyx.scipy.sparse` if `values` is a CuPy array, else `scipy.sparse`."""
    if type(values).__module__.startswith("cupy"):
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse
    import scipy.sparse

    return scipy.sparse


def make_csr(values: Array, columns: Array, offsets: Array, shape: tuple[int, int]) -> Any:
    with _enter_device(values):
        return get_sparse_module(values).csr_matrix((values, columns, offsets), shape=shape)


def as_canonical_csr(matrix: Any) -> Any:
    """Return `matrix` as CSR with sorted, unique column indices, without modifying the input."""
    with _enter_device(matrix):
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    return matrix


def replace_values(matrix: Any, values: Array) -> Any:
    """Return a matrix with the sparsity pattern of `matrix` and the stored `values`."""
    return make_csr(values, matrix.indices, matrix.indptr, matrix.shape)


def slice_rows(rows: Any, start: int, stop: int) -> Any:
    """Return `rows[start:stop]`, dense or sparse. SciPy's slicing makes a slow copy."""
    if not is_sparse(rows):
        return rows[start:stop, :]
    offsets = rows.indptr[start : stop + 1]
    stored = slice(int(offsets[0]), int(offsets[-1]))
    with _enter_device(offsets):
        offsets = offsets - offsets[0]
    return make_csr(rows.data[stored], rows.indices[stored], offsets, (stop - start, rows.shape[1]))


def as_dense(rows: Any) -> Array:
    if not is_sparse(rows):
        return rows
    with _enter_device(rows):
        return rows.toarray()


def as_sparse(rows: Any) -> Any:
    with _enter_device(rows):
        return rows if is_sparse(rows) else get_sparse_module(rows).csr_matrix(rows)
