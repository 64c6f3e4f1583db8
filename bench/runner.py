"""Run implementations in worker processes, which isolate crashes and enforce timeouts."""

import math
import multiprocessing
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.benchmark import LIBRARY
from bench.worker import MISSING_MODULE, VARIANTS, Request, serve_requests

ROOT = Path(__file__).parent.parent
# The entry of a record's "contenders" that holds the error if `make_data` fails.
DATA_ERROR_KEY = "its data"
_H100_BYTES_PER_SECOND = 3e12
_H100_OPERATIONS_PER_SECOND = 8e14
_GRACE_SECONDS = 10
# Large enough to select the same kernels as the full-size cases.
_COMPILE_SCALE = 0.01


def _is_failure(response):
    return "problem" in response and not response["problem"].startswith(MISSING_MODULE)


class Worker:
    """A process that serves requests. It starts on demand, and is killed after a failure."""

    def __init__(self):
        self._process = None

    def run_request(self, request, timeout):
        if timeout < 1:
            return {"problem": "deadline exceeded"}
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, child_connection = context.Pipe()
            self._process = context.Process(target=serve_requests, args=[child_connection])
            self._process.start()
            child_connection.close()
        try:
            self._connection.send(request)
            if self._connection.poll(None if timeout == math.inf else timeout):
                response = self._connection.recv()
            else:
                response = {"problem": f"timed out after {timeout:.0f} s"}
        except (EOFError, ConnectionError):
            self._process.join()
            response = {"problem": f"FAILED: exit code {self._process.exitcode}"}
        if _is_failure(response):
            self.stop(grace_seconds=0)
        return response

    def stop(self, grace_seconds=_GRACE_SECONDS):
        if self._process is not None:
            self._connection.close()
            self._process.join(grace_seconds)
            self._process.kill()
            self._process.join()
            self._process = None


def list_implementations(benchmark, pattern, has_gpu):
    """Return the names that match `pattern`, by priority, as the deadline may skip the last."""
    cpu, gpu, gpu_from_host, gpu_portable = VARIANTS
    names = [cpu, *benchmark.baselines]
    if has_gpu:
        names = [gpu, *benchmark.gpu_baselines, gpu_from_host, *names, gpu_portable]
    return [name for name in names if re.search(pattern, name)]


def compile_benchmarks(benchmarks, options, deadline):
    """Fill the on-disk kernel caches by running each implementation on a small input, in parallel.

    `benchmarks` maps indices in the suite to benchmarks. Returns a message for each failure.
    """
    scale = min(options.scale, _COMPILE_SCALE)
    requests = [
        Request(options.suite, scale, index, name, data_path=None)
        for index, benchmark in benchmarks.items()
        for name in list_implementations(benchmark, options.implementations, has_gpu=True)
        if not name.endswith("from host")
    ]
    workers = [Worker() for _ in range(options.jobs)]
    idle_workers = queue.SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_request(request):
        worker = idle_workers.get()
        response = worker.run_request(request, deadline - time.monotonic())
        idle_workers.put(worker)
        return response

    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            responses = list(pool.map(run_request, requests))
        finally:
            for worker in workers:
                worker.stop(grace_seconds=0)
    return [
        f"{benchmarks[request.case_index].name}, {request.implementation}: {response['problem']}"
        for request, response in zip(requests, responses, strict=True)
        if _is_failure(response)
    ]


def _list_numba_cache():
    return set(Path(os.environ.get("NUMBA_CACHE_DIR", ROOT / "gpucluster")).rglob("*.nbc"))


def _run_implementation(request, workers, timeout):
    if request.suite == "gpu":
        # Reuse one process per library: starting it takes longer than most GPU cases.
        library = LIBRARY if request.implementation in VARIANTS else request.implementation
        return workers.setdefault(library, Worker()).run_request(request, timeout)
    cached_files = _list_numba_cache()
    worker = Worker()
    try:
        response = worker.run_request(request, timeout)
    finally:
        worker.stop()
    if request.suite == "sweep" and _list_numba_cache() != cached_files:
        return _run_implementation(request, workers, timeout)  # Cold times exclude compilation.
    return response


def run_benchmark(case_index, benchmark, options, has_gpu, workers, deadline):
    """Yield the benchmark's record at the start, and again after each implementation."""
    measurements = {}
    record = {"name": benchmark.name, "target": benchmark.target, "contenders": measurements}
    if benchmark.target_seconds:
        record["target_seconds"] = benchmark.target_seconds
    if has_gpu and benchmark.work:
        n_bytes, n_operations = benchmark.work
        memory_seconds = n_bytes / _H100_BYTES_PER_SECOND
        record["floor"] = max(memory_seconds, n_operations / _H100_OPERATIONS_PER_SECOND)
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "data")
        try:
            if deadline - time.monotonic() < 1:
                raise TimeoutError("deadline exceeded")
            with data_path.open("wb") as file:
                pickle.dump(benchmark.make_data(), file, protocol=5)
        except (ImportError, MemoryError, OSError) as error:
            measurements[DATA_ERROR_KEY] = {"problem": f"FAILED: {error!r}"}
            yield record
            return
        # The summary from the first variant of gpucluster that succeeds.
        reference = None
        yield record
        for name in list_implementations(benchmark, options.implementations, has_gpu):
            request = Request(options.suite, options.scale, case_index, name, data_path)
            timeout = min(options.timeout, deadline - time.monotonic())
            measurement = measurements[name] = _run_implementation(request, workers, timeout)
            if (summary := measurement.pop("summary", None)) is not None:
                measurement |= {"on_gpu": name in benchmark.gpu_baselines, "remark": ""}
                if reference is not None:
                    agrees, note = benchmark.compare(reference, summary)
                    measurement |= {"agrees": agrees, "remark": note}
                elif name in VARIANTS:
                    reference = summary
            yield record


def run_gpu_tests(timeout, n_jobs):
    """Return pytest's failures and summary line. After `timeout` seconds, interrupt it."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(n_jobs), "--tb=no"]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        # A pytest worker that is blocked in a kernel does not handle SIGINT.
        for seconds, signal_number in ((timeout, signal.SIGINT), (_GRACE_SECONDS, signal.SIGKILL)):
            try:
                process.communicate(timeout=seconds)
                break
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal_number)
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        lines = process.communicate()[0].splitlines()
    return [line for line in lines if line.startswith(("FAILED", "ERROR", "!!!"))] + lines[-1:]
