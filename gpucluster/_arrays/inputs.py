"""Reading and validating users' arrays, and converting results to the same kind of array."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import array_api_compat
import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.coordinates import check_coordinate_order
from gpucluster._arrays.devices import (
    HOST,
    Device,
    HostArrayLike,
    get_cuda_device,
    get_device,
    get_namespace,
    to_host,
)
from gpucluster._arrays.memory import map_blocks, map_rows
from gpucluster._arrays.ops import as_contiguous, find_nonzero, is_contiguous
from gpucluster._arrays.ranges import Range, measure_range
from gpucluster._arrays.sparse import as_canonical_csr, is_sparse, make_csr

# Sums of squares of larger values could overflow float64.
MAX_ABS_VALUE = 1e140


def as_array(data: Any, name: str) -> Array:
    """View `data` as an array, on the device that holds it."""
    if type(data) is np.ndarray:
        return data
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but this method requires dense data. Use .toarray().")
    if hasattr(data, "__dask_graph__"):
        raise TypeError(
            f"This method does not support a Dask collection as {name}. Pass {name}.compute() if "
            "it fits in memory. KMeans, MiniBatchKMeans, GaussianMixture and DBSCAN fit Dask "
            "arrays."
        )
    if array_api_compat.is_torch_array(data):
        return _convert_tensor(data)
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        return np.ma.filled(data.astype(np.float64), np.nan)
    if _is_device_array(data):
        return data
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from None


def _is_device_array(data: Any) -> bool:
    """Return whether `data` is a mutable array of a library other than NumPy, such as CuPy."""
    return (
        not isinstance(data, np.ndarray | np.generic)
        and array_api_compat.is_array_api_obj(data)
        and array_api_compat.is_writeable_array(data)
        and not is_dask_array(data)
    )


def _convert_tensor(tensor: Any) -> Array:
    import torch

    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if not tensor.is_cuda:
        return np.from_dlpack(tensor.cpu())
    with (device := get_cuda_device(tensor.device.index)).activate():
        return device.xp.from_dlpack(tensor)


def get_input_device(data: Any) -> Device:
    """Return the GPU that holds `data`, or `HOST` for anything else."""
    if type(data) is np.ndarray:
        return HOST
    if array_api_compat.is_torch_array(data):
        return get_cuda_device(data.device.index) if data.is_cuda else HOST
    values = getattr(data, "data", None) if is_sparse(data) else data
    return get_device(values) if array_api_compat.is_cupy_array(values) else HOST


def move_off_gpu(value: Any) -> Any:
    """Return `value` with any GPU array, alone or in a tuple or list, copied to the host."""
    if type(value) in (tuple, list):
        return type(value)(map(move_off_gpu, value))
    if get_input_device(value) is HOST:
        return value
    return to_host(value if is_sparse(value) else as_array(value, "value"))


def convert_like(result: Any, data: Any) -> Any:
    """Return `result` in the kind of array that `data` is, and on its device.

    Tuples and lists are converted item by item. Dask arrays and non-numeric arrays are unchanged.
    """
    if isinstance(result, tuple | list):
        return type(result)(convert_like(item, data) for item in result)
    if type(result) is np.ndarray:
        if type(data) is np.ndarray or result.dtype.kind not in "biuf":
            return result
    elif is_dask_array(result):
        return result
    if array_api_compat.is_torch_array(data):
        import torch

        return torch.from_dlpack(as_contiguous(result)).to(data.device)
    return (get_device(data) if _is_device_array(data) else get_input_device(data)).put(result)


def make_sparse_like(
    data: Any, values: Array, indices: Array, indptr: Array, n_columns: int
) -> Any:
    """Return a CSR matrix of the library that `data` belongs to."""
    values, indices, indptr = convert_like((values, indices, indptr), data)
    shape = (indptr.shape[0] - 1, n_columns)
    if array_api_compat.is_torch_array(data):
        import torch

        return torch.sparse_csr_tensor(indptr, indices, values, size=shape)
    if get_device(values).is_cuda:
        return make_csr(values, indices, indptr, shape)
    import scipy.sparse
    import sklearn

    is_array = sklearn.get_config().get("sparse_interface") == "sparray"
    matrix_type = scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix
    return matrix_type((to_host(values), to_host(indices), to_host(indptr)), shape=shape)


def is_dask_array(data: Any) -> bool:
    """Return whether `data` is of either of Dask's two array classes."""
    return type(data).__module__.startswith("dask.array")


def read_dask_array(data: Any) -> Any:
    """Return a graph-backed Dask array with known chunk sizes, without changing `data`.

    Under `array.query-planning`, arrays lack `blocks` and `to_delayed`.
    """
    from dask.array.core import Array as GraphArray

    if not isinstance(data, GraphArray):
        data = GraphArray(data.__dask_graph__(), data.name, data.chunks, meta=data._meta)
    return data.copy().compute_chunk_sizes() if np.isnan(data.size) else data


def read_samples(
    data: Any,
    name: str = "X",
    *,
    metric: Any = None,
    sparse: bool = False,
    dask: bool = False,
    first_row: int = 0,
) -> Array:
    """Return `data` as a 2-D array of real numbers, keeping its dtype and layout."""
    if metric in ("geo", "haversine"):
        check_coordinate_order(data, name, metric)
    if dask and is_dask_array(data):
        samples = read_dask_array(data)
        if samples.ndim == 2 and samples.numblocks[1] > 1:
            samples = samples.rechunk({1: -1})
    else:
        samples = as_canonical_csr(data) if sparse and is_sparse(data) else as_array(data, name)
    if isinstance(samples, np.ndarray) and samples.dtype.kind in "OSUT" and samples.size:
        is_text = samples.size == len(samples) and isinstance(samples.flat[0], str | bytes)
        if is_text and metric == "hamming_count":
            samples = _encode_characters(data, name, first_row)
        else:
            samples = _parse_numbers(samples, data, name, first_row)
    if samples.ndim != 2:
        raise ValueError(
            f"{name} must be a 2D array of shape (n_samples, n_features); got shape "
            f"{samples.shape}. Reshape your data with .reshape(-1, 1) for one feature, or "
            ".reshape(1, -1) for one sample."
        )
    if 0 in samples.shape:
        raise ValueError(
            f"{name} is empty: it has 0 {'feature' if samples.shape[0] else 'sample'}(s) "
            f"(shape={samples.shape}) while a minimum of 1 is required."
        )
    if (kind := get_dtype_kind(samples)) not in "biuf":
        cause = "Complex data not supported" if kind == "c" else "Only numbers are supported"
        raise ValueError(f"{cause}: {name} has dtype {samples.dtype}.")
    return samples


def get_dtype_kind(array: Array) -> str:
    """Return NumPy's character for the kind of dtype; "c" or "f" for another library's dtype."""
    if isinstance(array.dtype, np.dtype):
        return array.dtype.kind
    return "c" if get_namespace(array).isdtype(array.dtype, "complex floating") else "f"


class LazyDataFrame(HostArrayLike):
    """A dataframe as samples that are converted only when a slice of them is used."""

    def __init__(self, dataframe: Any, read: Callable[..., Array]) -> None:
        self._dataframe = dataframe
        self._read = read
        self._start = 0
        head = read(getattr(dataframe, "iloc", dataframe)[:1])
        self.dtype = head.dtype
        self.shape = (dataframe.shape[0], head.shape[1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, key: tuple[slice, slice]) -> Self:
        result = copy.copy(self)
        result._start += key[0].start
        result.shape = (key[0].stop - key[0].start, self.shape[1])
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        rows = getattr(self._dataframe, "iloc", self._dataframe)
        samples = self._read(rows[self._start : self._start + self.shape[0]], first_row=self._start)
        if samples.shape != self.shape:
            raise ValueError(f"Row {self._start} of X differs in length from row 0.")
        return np.asarray(samples, dtype)


def _parse_numbers(cells: Array, data: Any, name: str, first_row: int) -> Array:
    try:
        return cells.astype(np.float64)
    except (TypeError, ValueError):
        for index, cell in np.ndenumerate(cells):
            try:
                float(cell)
            except (TypeError, ValueError) as error:
                location = f"row {first_row + index[0]}" if index else "its only cell"
                if len(index) == 2:
                    columns = list(getattr(data, "columns", range(cells.shape[1])))
                    location += f", column {columns[index[1]]!r}"
                error_type = ValueError if repr(cell) == "<NA>" else type(error)  # pandas.NA
                raise error_type(f"{name} has {cell!r} in {location}: {error}") from None
        raise


def _encode_characters(data: Any, name: str, first_row: int) -> Array:
    strings = np.asarray(data, object).ravel().tolist()
    for row, string in enumerate(strings, first_row):
        if not isinstance(string, str | bytes):
            raise ValueError(f"{name} must hold only strings, but has {string!r} in row {row}.")
    text = np.array(strings, dtype=str)
    lengths = np.strings.str_len(text)
    if (unequal := np.flatnonzero(lengths != lengths[0])).size:
        raise ValueError(
            f"The strings of {name} must be equally long, but row {first_row} has {lengths[0]} "
            f"characters and row {first_row + unequal[0]} has {lengths[unequal[0]]}."
        )
    return text.view(np.uint32).reshape(len(text), -1)


def get_float_name(*arrays: Array) -> str:
    """Name the dtype to compute in: float32 if every array is float16 or float32."""
    return "float32" if all(_fits_float32(array.dtype) for array in arrays) else "float64"


@functools.lru_cache(typed=True)
def _fits_float32(dtype: Any) -> bool:
    return str(dtype).endswith(("float16", "float32", "f4"))


def as_floats(rows: Array, dtype_name: str) -> Array:
    """Return `rows` C-ordered and in the named dtype, copied only if necessary."""
    dtype = getattr(get_namespace(rows), dtype_name)
    if is_sparse(rows):
        return get_device(rows).put(rows, dtype)
    if rows.dtype == dtype and is_contiguous(rows):
        return rows
    return map_rows(lambda block: block, rows, rows.shape[1], dtype)


def check_max_abs(rows: Array, name: str = "X", first_row: int = 0) -> float:
    """Return the largest magnitude in `rows`. Raise for NaN, or one above `MAX_ABS_VALUE`."""
    return check_range(rows, name, first_row, needs_min_abs=False).max_abs


def check_range(
    rows: Array, name: str = "X", first_row: int = 0, needs_min_abs: bool = True
) -> Range:
    """Return the range of `rows`, and raise as `check_max_abs` does."""
    values = rows.data[:, None] if is_sparse(rows) else rows
    with get_device(rows).activate():
        value_range = measure_range(values, needs_min_abs)
        if not value_range.max_abs <= MAX_ABS_VALUE:
            raise ValueError(f"{name} contains {_describe_invalid_value(rows, values, first_row)}.")
    return value_range


def _describe_invalid_value(rows: Array, values: Array, first_row: int) -> str:
    device = get_device(rows)
    xp = device.xp

    def find_in_block(start: int, stop: int) -> int:
        magnitudes = xp.abs(xp.astype(values[start:stop, :], xp.float64))
        invalid = find_nonzero(~(magnitudes <= MAX_ABS_VALUE))
        return start * values.shape[1] + int(invalid[0]) if invalid.shape[0] else int(values.size)

    flat_index = min(map_blocks(find_in_block, values.shape[0], 24 * values.shape[1], device))
    row, column = divmod(flat_index, values.shape[1])
    value = float(values[row, column])
    if is_sparse(rows):
        row = int(xp.count_nonzero(rows.indptr <= flat_index)) - 1
        column = int(rows.indices[flat_index])
    cause = "NaN" if math.isnan(value) else "infinity"
    if math.isfinite(value):
        cause = f"a value too large to square ({value:g}; the limit is {MAX_ABS_VALUE:g})"
    return f"{cause}, first in row {first_row + row}, column {column}"


def find_min_abs(rows: Array) -> float:
    """Return the smallest nonzero magnitude in float `rows`, or infinity if all are zero."""
    return check_range(rows).min_abs


def read_weights(sample_weight: Any, n_samples: int) -> Array | None:
    """Return a finite, non-negative float64 weight for each sample, or None for equal weights."""
    if sample_weight is None:
        return None
    weights = as_array(sample_weight, "sample_weight")
    if weights.ndim == 0:
        weights = np.full(n_samples, to_host(weights))
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have shape ({n_samples},); got {weights.shape}.")
    with get_device(weights).activate():
        column = as_floats(read_samples(weights[:, None], "sample_weight"), "float64")
        if check_max_abs(column, "sample_weight") == 0:
            raise ValueError("sample_weight must have at least one non-zero weight.")
        if (negative := find_nonzero(column < 0)).shape[0]:
            raise ValueError(f"sample_weight is negative, first in row {int(negative[0])}.")
        return column[:, 0]


def read_parameter_array(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Return `values` as a finite float64 host array of that `shape`."""
    array = HOST.put(as_array(values, name), np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(
            f"{name} must be a finite array of shape {shape}; got shape {array.shape}."
        )
    return array
