"""Settings: process-wide defaults, and overrides that belong to one thread or task."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, Self

from gpucluster._arrays.constraints import Choice, Integer

_PUBLIC_NAMES = ("kernels", "memory", "threads")
_MAX_LAYERS = 64
_lock = threading.Lock()
# Process-wide changes, oldest first. `config` cannot know that a `with` block follows, so it
# adds a layer here, and entering the block moves that layer to `_overrides`.
_layers: list[dict[str, Any]] = [
    {"kernels": "auto", "memory": None, "threads": None, "uses_numba": False, "allows_gpu": True}
]
_defaults = dict(_layers[0])
_overrides: ContextVar[tuple[Mapping[str, Any], ...]] = ContextVar("overrides", default=())


class _Settings:
    """The values in effect in the current context. None means automatic."""

    kernels: str
    memory: int | None
    threads: int | None
    # Whether the current call runs host kernels on Numba when `kernels` is "auto".
    uses_numba: bool
    # False while a call that ran out of GPU memory is repeated.
    allows_gpu: bool

    def __getattr__(self, name: str) -> Any:
        if name not in _defaults:
            raise AttributeError(name)
        for layer in _overrides.get():
            if name in layer:
                return layer[name]
        return _defaults[name]


settings = _Settings()


@contextmanager
def override_settings(values: Mapping[str, Any]) -> Iterator[None]:
    token = _overrides.set((values, *_overrides.get()))
    try:
        yield
    finally:
        _overrides.reset(token)


def bind_settings[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Return a function that runs under the current settings, in whichever process calls it."""
    return functools.partial(
        _run_with_settings, {name: getattr(settings, name) for name in _defaults}, function
    )


def _run_with_settings(
    values: Mapping[str, Any], function: Callable[..., Any], *arguments: Any
) -> Any:
    with override_settings(values):
        return function(*arguments)


def _update_defaults(added: list[dict[str, Any]], removed: dict[str, Any] | None) -> None:
    with _lock:
        _layers[:] = [layer for layer in _layers if layer is not removed] + added
        if len(_layers) > _MAX_LAYERS:
            _layers[:2] = [_layers[0] | _layers[1]]
        _defaults.update({name: value for layer in _layers for name, value in layer.items()})


class config:
    """Change settings for the process or, in a `with` block, for that block only.

    A block's settings apply to its own thread, and to the threads and Dask tasks that gpucluster
    starts from it. They take precedence over the process's.

    Parameters
    ----------
    kernels : {"auto", "portable", "tuned"}
        "auto" runs small jobs on the portable Array API backend, which needs no compilation, and
        other jobs on the Numba or Triton backend.
    memory : int, str or "auto"
        The budget for working memory, in bytes or as text such as "2GB" or "512MiB". "auto" is
        half of the device's free memory.
    threads : int or "auto"
        The number of CPU threads. "auto" follows `OMP_NUM_THREADS`, or uses all available cores.

    Examples
    --------
    >>> import gpucluster
    >>> with gpucluster.config(memory="2GB", threads=4) as settings:
    ...     print(settings)
    config(kernels='auto', memory=2000000000, threads=4)
    """

    def __init__(
        self,
        *,
        kernels: str | None = None,
        memory: float | str | None = None,
        threads: int | str | None = None,
    ) -> None:
        self._values: dict[str, Any] = {}
        if kernels is not None:
            self._values["kernels"] = Choice("auto", "portable", "tuned").check("kernels", kernels)
        if memory is not None:
            self._values["memory"] = None if memory == "auto" else _parse_bytes(memory)
        if threads is not None:
            is_auto = threads == "auto"
            self._values["threads"] = None if is_auto else Integer(1).check("threads", threads)
        _update_defaults([self._values], None)

    def __enter__(self) -> Self:
        _update_defaults([], self._values)
        _overrides.set((self._values, *_overrides.get()))
        return self

    def __exit__(self, *_: object) -> None:
        # Not a token, as blocks in generators can exit out of order.
        _overrides.set(tuple(layer for layer in _overrides.get() if layer is not self._values))

    def __repr__(self) -> str:
        items = (f"{name}={getattr(settings, name) or 'auto'!r}" for name in _PUBLIC_NAMES)
        return f"config({', '.join(items)})"


def _parse_bytes(memory: float | str) -> int:
    n_bytes = float(memory) if isinstance(memory, Real) else 0.0
    pattern = r"(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.strip().upper())):
        n_bytes = float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    if not 1 <= n_bytes < float("inf"):
        raise ValueError(f"memory must be a number of bytes or a size like '2GB'; got {memory!r}.")
    return int(n_bytes)
