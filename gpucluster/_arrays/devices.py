"""Devices: an Array API namespace together with the memory that holds its arrays."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import array_api_compat
import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.sparse import is_sparse, make_csr
from gpucluster._arrays.transfers import download_array, is_large_transfer, upload_array


class HostArrayLike:
    """The base of our own types that `numpy.asarray` converts."""


_HOST_TYPES = (np.ndarray, np.generic, list, HostArrayLike)


@dataclass(frozen=True)
class Device:
    name: str
    xp: Any = field(compare=False)
    handle: Any = field(compare=False)

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has its own handle for the device."""
        return _restore_device, (self.is_cuda,)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """CuPy allocates and launches on the current GPU, whatever `device=` says."""
        return type(self.handle)(self.handle.id) if self.is_cuda else contextlib.nullcontext()

    def put(self, array: Array, dtype: Any = None) -> Array:
        """Return `array` on this device, copied only if necessary."""
        if is_sparse(array):
            if get_device(array) == self and dtype in (None, array.dtype):
                return array
            if self is not HOST and array.dtype.kind != "f":  # CuPy's matrices hold only floats
                dtype = dtype or self.xp.float64
            with self.activate():
                values = self.put(array.data, dtype)
                return make_csr(
                    values, self.put(array.indices), self.put(array.indptr), array.shape
                )
        if self is HOST:
            return np.asarray(to_host(array), dtype=dtype)
        if get_device(array) != self:
            array = np.asarray(to_host(array))
            with self.activate():
                if self.is_cuda and is_large_transfer(array):
                    array = upload_array(array)
                else:
                    array = self.xp.asarray(np.asarray(array, order="C"), device=self.handle)
        return array if dtype is None else self.xp.astype(array, dtype, copy=False)

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.handle)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.handle)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: Any) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.handle)

    def arange(self, *limits: int) -> Array:
        return self.xp.arange(*limits, dtype=self.xp.int64, device=self.handle)


HOST = Device("cpu", np, "cpu")


def get_device(array: Array) -> Device:
    if isinstance(array, _HOST_TYPES):
        return HOST
    if array_api_compat.is_cupy_array(array):
        return _make_cuda_device(array.device.id)
    if is_sparse(array):
        return get_device(array.data)
    return Device(str(array.device), array.__array_namespace__(), array.device)


def get_namespace(array: Array) -> Any:
    return np if type(array) is np.ndarray else get_device(array).xp


def to_host(array: Array) -> Array:
    if isinstance(array, _HOST_TYPES):
        return array
    if is_sparse(array):
        return HOST.put(array)
    if array_api_compat.is_cupy_array(array):
        is_chunked = is_large_transfer(array) and array.flags.c_contiguous
        return download_array(array) if is_chunked else array.get()
    return np.from_dlpack(array, device="cpu")


def get_cuda_device(index: int | None = None) -> Device:
    """Return the GPU with that `index`, or CuPy's current one."""
    if (error := get_cuda_error(index)) is not None:
        raise RuntimeError(
            f"No GPU can be used: {error}. A GPU requires an NVIDIA driver and gpucluster's "
            "'cuda12' or 'cuda13' extra, matching the CUDA version that nvidia-smi shows."
        )
    import cupy

    return _make_cuda_device(cupy.cuda.runtime.getDevice() if index is None else index)


def _restore_device(is_cuda: bool) -> Device:
    return get_cuda_device() if is_cuda else HOST


@functools.cache
def _make_cuda_device(index: int) -> Device:
    import array_api_compat.cupy
    import cupy

    return Device(f"cuda:{index}", array_api_compat.cupy, cupy.cuda.Device(index))
