"""The worker process, which times one implementation of one benchmark per request."""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.benchmark import LIBRARY, to_cupy
from bench.cases import get_benchmarks

# The ways to run gpucluster: (device, whether the input is in GPU memory, the `kernels` setting).
VARIANTS = {
    LIBRARY: ("cpu", False, "auto"),
    f"{LIBRARY} GPU": ("cuda", True, "auto"),
    f"{LIBRARY} GPU from host": ("cuda", False, "auto"),
    f"{LIBRARY} GPU portable": ("cuda", True, "portable"),
}
MISSING_MODULE = "missing module"
_MAX_SMALL_JOB_SECONDS = 3
# The duration of each call to compiled sequential host code during the latest timed call.
_host_seconds = []


class Request(NamedTuple):
    suite: str
    scale: float
    case_index: int
    implementation: str
    data_path: Path | None  # If None, generate the data and run once without timing.


def _synchronize_gpu():
    if "cupy" in sys.modules:
        sys.modules["cupy"].cuda.runtime.deviceSynchronize()
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()


@functools.cache
def _instrument_host_calls():
    from gpucluster import _host

    get_compiled = _host._get_compiled

    def call_timed(function, *arguments):
        start = time.perf_counter()
        result = get_compiled(function)(*arguments)
        _host_seconds.append(time.perf_counter() - start)
        return result

    _host._get_compiled = lambda function: functools.partial(call_timed, function)


def _setup_job(benchmark, implementation, data):
    if implementation not in VARIANTS:
        return (benchmark.baselines | benchmark.gpu_baselines)[implementation](data)
    import gpucluster

    device, is_input_on_gpu, kernels = VARIANTS[implementation]
    gpucluster.config(kernels=kernels)
    if device == "cuda":
        _instrument_host_calls()
    if is_input_on_gpu:
        data = {
            key: to_cupy(value) if isinstance(value, np.ndarray) else value
            for key, value in data.items()
        }
    return benchmark.setup(data, device=device)


def _time_job(job):
    _host_seconds.clear()
    start = time.perf_counter()
    result = job()
    _synchronize_gpu()
    return time.perf_counter() - start, result


def time_implementation(benchmark, implementation, suite, data):
    """Time the first call, imports included. Then warm up, and take the median of more calls.

    A first call of over five seconds is the only one, unless it may include JIT compilation.
    """
    start = time.perf_counter()
    job = _setup_job(benchmark, implementation, data)
    first_seconds, result = _time_job(job)
    cold_seconds = time.perf_counter() - start
    if implementation == LIBRARY:
        # As in a process that has run a large job. Otherwise a small one stays portable.
        importlib.import_module("gpucluster._kernels.cpu")
        if first_seconds < _MAX_SMALL_JOB_SECONDS:
            job()
    is_baseline = implementation in benchmark.baselines
    is_precompiled = is_baseline and "numba" not in sys.modules
    is_precompiled |= suite == "gpu" and implementation in (LIBRARY, f"{LIBRARY} GPU portable")
    durations = [first_seconds] if first_seconds > 5 and is_precompiled else []
    # Stop after three calls and min_seconds, or after max_seconds with fewer calls.
    min_seconds = 1 if suite == "cpu" else 0.3
    max_seconds = min_seconds * (3 if is_baseline or suite == "gpu" else 12)
    while sum(durations) < (min_seconds if len(durations) >= 3 else max_seconds):
        del result
        seconds, result = _time_job(job)
        durations.append(seconds)
    measurement = {
        "seconds": statistics.median(durations),
        "cold": cold_seconds,
        "summary": benchmark.summarize(result, data),
    }
    return measurement | ({"bookkeeping": sum(_host_seconds)} if _host_seconds else {})


@functools.lru_cache(maxsize=1)
def _load_data(path):
    with path.open("rb") as file:
        return pickle.load(file)


def _release_gpu_memory():
    gc.collect()
    if "cupy" in sys.modules:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def _handle_request(request):
    benchmark = get_benchmarks(request.suite, request.scale)[request.case_index]
    try:
        if request.data_path is None:
            _setup_job(benchmark, request.implementation, benchmark.make_data())()
            return {}
        data = _load_data(request.data_path)
        return time_implementation(benchmark, request.implementation, request.suite, data)
    except ModuleNotFoundError as error:
        return {"problem": f"{MISSING_MODULE} {error.name}"}
    except Exception as error:
        return {"problem": f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"}


def serve_requests(connection):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would reserve 75% of GPU memory.
    for stream in (sys.stdout, sys.stderr):  # Some baselines print progress.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    with contextlib.suppress(EOFError):
        while True:
            response = _handle_request(connection.recv())
            _release_gpu_memory()
            connection.send(response)
