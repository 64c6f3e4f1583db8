"""The host memory that this process can still allocate."""

import functools
from pathlib import Path, PurePosixPath

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_free_host_bytes() -> int:
    """Return the minimum of the bytes available in the system, the cgroups and the rlimits."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    free_bytes = [psutil.virtual_memory().available]
    for path in _find_cgroup_limits():
        if (limit := path.read_text().strip()).isdigit():
            free_bytes.append(int(limit) - usage.rss)
    if psutil.LINUX:
        for rlimit, n_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (soft_limit := process.rlimit(rlimit)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(soft_limit - n_bytes)
    return int(max(min(free_bytes), 0))


@functools.cache
def _find_cgroup_limits() -> list[Path]:
    """Return the limit files of the process's cgroups (v1 or v2) and of their ancestors."""
    paths = []
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for directory in (group, *group.parents):
            if not controllers:
                paths.append(_CGROUP_ROOT / directory / "memory.max")
            elif "memory" in controllers.split(","):
                paths.append(_CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes")
    return [path for path in paths if path.exists()]
