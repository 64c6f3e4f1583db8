"""Process-level behavior: kernel caches, resource limits, threads and signals."""

import re
import shutil
from pathlib import Path

import psutil
import pytest

import gpucluster as gc
from gpucluster._arrays import host_memory
from tests.support.processes import run_python

COMPILED_CALL = """
    import numpy as np, gpucluster
    from gpucluster._host.dendrogram import build_linkage_matrix
    gpucluster.config(kernels="tuned")
    print(build_linkage_matrix(np.array([0, 1]), np.array([1, 2]), np.ones(2))[-1, 3])
"""


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_kernel_cache_is_replaced(tmp_path, pattern):
    run_python(COMPILED_CALL, NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(truncated := path.read_bytes()[:40])
    assert run_python(COMPILED_CALL, NUMBA_CACHE_DIR=str(tmp_path)) == "3.0"
    assert len(path.read_bytes()) > len(truncated)


def test_unwritable_kernel_cache_is_ignored(tmp_path):
    limit_file_size = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"""
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_python(limit_file_size + COMPILED_CALL, **environment) == "3.0"


def test_modified_callee_invalidates_kernel_cache(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(gc.__file__).parent, tmp_path / "gpucluster", ignore=ignore)
    code = f"""
    import sys
    sys.path.insert(0, {str(tmp_path)!r}){COMPILED_CALL}"""
    assert run_python(code, NUMBA_CACHE_DIR=None) == "3.0"
    callee = package / "_host/union_find.py"
    callee.write_text(callee.read_text().replace("    return member", "    return 0"))
    assert run_python(code, NUMBA_CACHE_DIR=None) == "4.0"


def test_keyboard_interrupt_stops_compiled_loop():
    """A timer raises KeyboardInterrupt, as SIGINT would, 0.1 s into a long-running loop."""
    statement = "gc.linkage(np.arange(float(n))[:, None] ** 2, 'centroid')"
    code = f"""
        import signal, numpy as np, gpucluster as gc
        from gpucluster.cluster._hierarchical import _reciprocal as reciprocal
        gc.config(kernels="tuned")
        n = 500
        {statement}
        def merge_with_timer(*arguments):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                return merge_by_means(*arguments)
            except KeyboardInterrupt:
                print("merges left:", (arguments[1] == 1).sum() > n // 2)
                raise SystemExit(0)
        merge_by_means, reciprocal.merge_by_means = reciprocal.merge_by_means, merge_with_timer
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        n = 150_000
        {statement}
    """
    assert run_python(code) == "merges left: True"


@pytest.mark.parametrize(("limit_name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_memory_budget_respects_resource_limits(limit_name, field):
    code = f"""
        import resource, psutil, numpy as np
        from gpucluster import pairwise_distances
        limit = psutil.Process().memory_info().{field} + 10**9
        resource.setrlimit(resource.{limit_name}, (limit, limit))
        try:
            pairwise_distances(np.ones((20_000, 1)))
        except MemoryError as error:
            print(error)
    """
    assert re.search(
        r"needs 3.2 GB, but the memory budget on cpu is (500|4\d\d) MB", run_python(code)
    )


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("4:memory:/job/step", "memory/job/memory.limit_in_bytes"), ("0::/job", "job/memory.max")],
)
def test_free_memory_respects_cgroup_limits(monkeypatch, tmp_path, membership, limit_file):
    (tmp_path / "membership").write_text(f"2:cpu:/other\n{membership}\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(
        host_memory, "_find_cgroup_limits", host_memory._find_cgroup_limits.__wrapped__
    )
    assert host_memory.get_free_host_bytes() == pytest.approx(10**8, rel=0.2)


def test_fit_completes_after_main_thread_exits():
    code = """
        import threading, numpy as np
        from gpucluster import KMeans, config
        def fit():
            threading.main_thread().join()
            X = np.arange(2_000_000.0)[:, None] % 2
            print(KMeans(2, init=X[:2]).fit(X).inertia_)
        config(threads=2)
        threading.Thread(target=fit).start()
    """
    assert run_python(code) == "0.0"


def test_threadpoolctl_limits_thread_count():
    code = """
        import threading, numpy as np, threadpoolctl, gpucluster
        with threadpoolctl.threadpool_limits(1):
            gpucluster.KMeans(2, max_iter=2).fit(np.arange(2_000_000.0)[:, None])
        print([thread.name for thread in threading.enumerate()])
    """
    assert run_python(code) == "['MainThread']"
