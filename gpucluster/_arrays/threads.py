"""A thread pool for work that releases the GIL. Unlike OpenMP's, it is safe after `fork`."""

import contextvars
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController

from gpucluster._arrays.settings import settings

_BLAS_ENV_VARIABLES = {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"}

_thread_state = threading.local()
_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


def get_thread_count() -> int:
    if settings.threads is not None:
        return settings.threads
    # joblib and Dask set this variable in their workers to divide the cores among them.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    n_threads = int(limit) if limit.isdigit() and int(limit) > 0 else _get_core_count()
    return min([n_threads, *_get_threadpoolctl_limits()])


def _get_threadpoolctl_limits() -> Iterator[int]:
    """Yield OpenMP's limits, and a BLAS limit of 1 unless this module or a BLAS variable set it."""
    for library in _find_thread_pools("sklearn" in sys.modules).lib_controllers:
        if library.user_api == "openmp":
            yield library.num_threads
        elif (
            library.num_threads == 1
            and not _blas_limits
            and not any(map(os.getenv, _BLAS_ENV_VARIABLES))
        ):
            yield 1


@functools.cache
def _find_thread_pools(has_sklearn: bool) -> ThreadpoolController:
    """`has_sklearn` is a cache key: importing scikit-learn loads OpenMP, which needs a rescan."""
    return ThreadpoolController()


@functools.cache
def _get_core_count() -> int:
    return int(joblib.cpu_count())


@functools.cache
def _get_executor() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # raises after the main thread has exited

    return ThreadPoolExecutor(max(64, _get_core_count()), thread_name_prefix="gpucluster")


def submit[Result](task: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Start `task` on the pool, or run it inline if interpreter exit has shut the pool down."""
    try:
        return _get_executor().submit(contextvars.copy_context().run, task, *arguments)
    except RuntimeError:
        future: Future[Result] = Future()
    future.set_result(task(*arguments))
    return future


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


@functools.cache
def _find_blas() -> ThreadpoolController:
    return _find_thread_pools("sklearn" in sys.modules).select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, to avoid oversubscription when pool threads call it.

    The limit is process-wide, so the first caller to enter sets it and the last to exit resets it.
    """
    with _blas_lock:
        _blas_limits.append(_blas_limits[0] if _blas_limits else _find_blas().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


def split_range(n_items: int, step: int) -> list[tuple[int, int]]:
    """Split `range(n_items)` into (start, stop) ranges of length at most `step`."""
    return [(start, min(start + step, n_items)) for start in range(0, n_items, step)]


def map_parallel[Result](
    task: Callable[..., Result], jobs: Iterable[tuple[int, ...]]
) -> list[Result]:
    """Return `[task(*job) for job in jobs]`, computed by threads that share one queue."""
    pending = deque(enumerate(jobs))
    is_parallel = len(pending) > 1 and not getattr(_thread_state, "is_in_task", False)
    n_workers = min(get_thread_count(), len(pending)) - 1 if is_parallel else 0
    if n_workers == 0:
        return [task(*job) for _, job in pending]
    results: dict[int, Result] = {}

    def drain_queue() -> None:
        _thread_state.is_in_task = True  # all threads are busy, so nested calls run serially
        try:
            while True:
                try:
                    index, job = pending.popleft()
                except IndexError:
                    return
                results[index] = task(*job)
        finally:
            _thread_state.is_in_task = False
            pending.clear()  # after an error or Ctrl-C, the other threads stop too

    workers = [submit(drain_queue) for _ in range(n_workers)]
    try:
        drain_queue()
    finally:
        for worker in workers:
            if not worker.cancel():
                worker.result()
    return [results[index] for index in range(len(results))]
