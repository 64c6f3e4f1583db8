"""Atomic file replacement: a failed write leaves the existing file intact."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: directory {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    with tempfile.TemporaryDirectory(prefix=".gpucluster-", dir=target.parent) as directory:
        temporary_path = Path(directory, Path(path).name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # A full disk may not be reported before this.
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
