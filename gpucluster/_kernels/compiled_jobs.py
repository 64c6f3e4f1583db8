"""A record of the kinds of job whose GPU kernels are in Triton's and CuPy's on-disk caches.

Which kernels a job needs is known only once it has run. So a job that completes on a GPU leaves
an empty marker file in both caches, and clearing either cache also clears the record.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
from collections.abc import Hashable
from pathlib import Path

from gpucluster._arrays.devices import Device

# The jobs that this process has run, with the name of the GPU.
_completed_jobs: set[tuple[Hashable, str]] = set()


def is_job_compiled(job: Hashable, gpu: Device | None = None) -> bool:
    """Return whether `job` has run on `gpu`, or on any GPU, which needs no import of CuPy."""
    if any(done == job and (gpu is None or name == gpu.name) for done, name in [*_completed_jobs]):
        return True
    capability = "*" if gpu is None else gpu.handle.compute_capability
    try:
        return all(any(path.glob(f"sm_{capability}")) for path in _list_marker_directories(job))
    except (OSError, RuntimeError):  # unreadable, or no home directory
        return False


def record_compiled_job(job: Hashable, gpu: Device) -> None:
    if (job, gpu.name) in _completed_jobs:
        return
    _completed_jobs.add((job, gpu.name))
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        return
    with contextlib.suppress(OSError, RuntimeError):
        for directory in _list_marker_directories(job):
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"sm_{gpu.handle.compute_capability}").touch()


def _list_marker_directories(job: Hashable) -> list[Path]:
    triton_home = os.environ.get("TRITON_HOME") or "~"
    caches = (
        os.environ.get("TRITON_CACHE_DIR") or f"{triton_home}/.triton/cache",
        os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache",
    )
    digest = hashlib.sha256(f"{_hash_compiler_inputs()} {job!r}".encode()).hexdigest()[:32]
    return [Path(cache).expanduser() / "gpucluster-jobs" / digest for cache in caches]


@functools.cache
def _hash_compiler_inputs() -> str:
    """Hash the kernels' sources, and the files that hold CuPy's and Triton's versions."""
    paths = sorted((Path(__file__).parent / "cuda").rglob("*.py"))
    for package, file_name in (("cupy", "_version.py"), ("triton", "__init__.py")):
        with contextlib.suppress(ValueError):  # raised for a module without a `__spec__`
            if (spec := importlib.util.find_spec(package)) and spec.origin:
                paths.append(Path(spec.origin).with_name(file_name))
    return hashlib.sha256(b"".join(p.read_bytes() for p in paths if p.is_file())).hexdigest()
