"""Fixtures that parametrize a test over the backends.

portable, cpu   NumPy arrays, on the Array API and the Numba kernels
strict          array-api-strict's second device, which raises on implicit transfers
interpreted     the Triton kernels in Triton's interpreter, on NumPy arrays
gpu, gpu-portable   CuPy arrays; skipped without a GPU
"""

import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import gpucluster
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.devices import HOST, get_cuda_device, get_device, to_host
from gpucluster._kernels import selection

# Triton reads this once, on import, so a process either interprets or compiles.
if get_cuda_error():
    os.environ["TRITON_INTERPRET"] = "1"
IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
IS_SIMULATED = "simcard" in sys.modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (get_cuda_error() or IS_INTERPRETING):
        pytest.skip(get_cuda_error() or "TRITON_INTERPRET is set")


@dataclass
class Backend:
    name: str
    device: Any

    def put(self, array):
        return None if array is None else self.device.put(np.asarray(array))

    def get(self, array):
        """Assert that `array` is on the input device, and return it as a NumPy array."""
        assert get_device(array) == self.device
        return np.asarray(to_host(array))

    def call(self, function, X, *arguments, **options):
        """Call `function` with X on the device, and return its result as a NumPy array."""
        return self.get(function(self.put(X), *arguments, **options))

    def skip_if_interpreted(self, condition):
        if condition and self.name == "interpreted":
            pytest.skip("too slow in Triton's interpreter")

    def select_size(self, default, reduced):
        """Return `reduced` on the slow backends, else `default`."""
        # The portable backend runs the same array operations at any size.
        is_simulated = IS_SIMULATED and self.name == "gpu-portable"
        return reduced if is_simulated or self.name in ("interpreted", "strict") else default

    def reduce_if_simulated(self, n_samples, factor=20):
        """Divide n_samples by `factor` on the simulated GPU. Use only if the same kernels run."""
        return n_samples // factor if IS_SIMULATED and self.device.is_cuda else n_samples


@pytest.fixture
def interpreter(monkeypatch):
    """Select the CUDA backend as the host's tuned backend. Yield the list of launches."""
    if not IS_INTERPRETING or importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton, with TRITON_INTERPRET=1")
    from gpucluster._kernels import cuda
    from tests.support import interpreter

    monkeypatch.setattr(cuda.launcher, "run", interpreter.run)
    monkeypatch.setattr(cuda.launcher, "get_capability", lambda: 90)
    monkeypatch.setattr(selection, "get_tuned_backend", lambda device: cuda)
    interpreter.launched.clear()
    with gpucluster.config(kernels="tuned"):
        yield interpreter.launched


@pytest.fixture
def truncating_interpreter(interpreter, monkeypatch):
    """`interpreter`, with matrix products that truncate as tensor cores may."""
    from tests.support.interpreter import multiply_with_truncation

    target = "triton.runtime.interpreter.InterpreterBuilder.create_dot"
    monkeypatch.setattr(target, multiply_with_truncation)


@pytest.fixture
def gpu():
    """Yield the last GPU. GPU 0 stays current, so the package must activate the input's device."""
    from cupy.cuda import runtime

    yield get_cuda_device(runtime.getDeviceCount() - 1)
    assert runtime.getDevice() == 0


def make_backend(request):
    name = request.param
    device = HOST
    if name == "interpreted":
        request.getfixturevalue("interpreter")
    elif name == "strict":
        import array_api_strict as strict

        device = get_device(strict.zeros(1, device=strict.Device("device1")))
    elif name.startswith("gpu"):
        device = request.getfixturevalue("gpu")
    kernels = "portable" if name.endswith("portable") else "tuned"
    with gpucluster.config(kernels=kernels):
        yield Backend(name, device)


_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-portable")]
_INTERPRETED = pytest.param("interpreted", marks=pytest.mark.slow)


@pytest.fixture(params=["portable", "cpu", "strict", _INTERPRETED, *_ON_GPU])
def backend(request):
    yield from make_backend(request)


@pytest.fixture(params=["portable", "cpu", *_ON_GPU])
def fast_backend(request):
    """Yield each backend except "strict" and "interpreted", for large inputs."""
    yield from make_backend(request)


@pytest.fixture(params=["cpu", _ON_GPU[0]])
def tuned_backend(request):
    yield from make_backend(request)


@pytest.fixture(params=["interpreted", _ON_GPU[0]])
def cuda_backend(request):
    """Yield a backend with its device activated, for direct calls to the CUDA kernels."""
    for backend in make_backend(request):
        with backend.device.activate():
            yield backend


@pytest.fixture
def small_cells(monkeypatch):
    """Lower the index's thresholds so that a few dozen samples span several cells."""
    monkeypatch.setattr("gpucluster._search.cells._MIN_ROWS_PER_CELL", 16)
    monkeypatch.setattr("gpucluster._search.block_index._MIN_QUERIES_PER_CELL", 2)
    monkeypatch.setattr("gpucluster._search.block_index._MIN_EXTRA_QUERIES", 0)
