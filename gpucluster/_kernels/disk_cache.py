"""Numba's on-disk cache, extended to detect modified callees and to tolerate corrupt files."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

# Every file that defines a compiled function, or a constant that one reads.
_SOURCE_PATTERNS = (
    "_distance/*.py",
    "_arrays/sums.py",
    "_host/*.py",
    "_kernels/*.py",
    "_kernels/cpu/*.py",
)


@functools.cache
def _hash_sources() -> str:
    package = Path(__file__).parent.parent
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _DiskCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Numba's own stamp covers only the file that defines `function`.
        self._cache_file._source_stamp = self._cache_file._source_stamp, _hash_sources()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a corrupt file can raise any exception
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a corrupt index that is read-only
            super().save_overload(signature, result)


def enable_disk_cache(dispatcher: Any) -> Any:
    """Attach the cache to a Numba `dispatcher`, and return the dispatcher."""
    with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
        dispatcher._cache = _DiskCache(dispatcher.py_func)
    return dispatcher
