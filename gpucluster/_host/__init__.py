"""Sequential algorithms on NumPy arrays, run as plain Python or compiled by Numba.

Numba is imported by the first compiled call, so a small job never imports it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpucluster._arrays.settings import settings

# Interpreted steps that take about as long as importing Numba, and as loading one cached function.
_IMPORT_MIN_STEPS = 300_000
_LOAD_MIN_STEPS = 20_000
_helpers: list[Callable[..., Any]] = []


def register_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let `compile_when_large` functions call `function`."""
    _helpers.append(function)
    return function


def check_signals(iteration: int, steps_per_iteration: int = 8) -> None:
    """Let Ctrl-C interrupt a compiled loop (see `signals`). In plain Python this is a no-op."""


def compile_when_large[Function: Callable[..., Any]](
    estimate_steps: Callable[..., float],
) -> Callable[[Function], Function]:
    """Compile a call if `estimate_steps(*arguments)` is large, or if the settings select Numba.

    Other calls run as plain Python. The sizes of earlier calls do not affect the choice.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def dispatch(*arguments: Any) -> Any:
            min_steps = _LOAD_MIN_STEPS if "numba" in sys.modules else _IMPORT_MIN_STEPS
            is_large = settings.uses_numba or estimate_steps(*arguments) > min_steps
            if is_large or settings.kernels == "tuned":
                return _call_compiled(function, arguments)
            with np.errstate(all="ignore"):
                return function(*arguments)

        return cast(Function, dispatch)

    return decorate


def _call_compiled(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return _get_compiled(function)(*arguments)
    except SystemError as error:
        # If a signal handler raises while Numba boxes the results, SystemError wraps its exception.
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        raise cause or error from None


@functools.cache
def _get_compiled(function: Callable[..., Any]) -> Any:
    import gpucluster._host.signals  # noqa: F401 (registers the compiled `check_signals`)
    from gpucluster._kernels.jit import compile_kernel, register_inline

    for helper in _helpers:
        register_inline(helper)
    return compile_kernel(function, allocates=True)
