"""The compiled implementation of `check_signals`. Importing this module registers it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gpucluster._host import check_signals
from gpucluster._kernels.jit import HELPER_OPTIONS

# A check acquires the GIL, so it runs only about every 0.1 s.
_STEPS_BETWEEN_CHECKS = 2**24


@intrinsic  # type: ignore[untyped-decorator]
def _run_signal_handlers(typing_context: Any) -> Any:
    """Acquire the GIL, run Python's pending signal handlers, and propagate their exception."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python_api = context.get_python_api(builder)
        function_type = ir.FunctionType(ir.IntType(32), [])
        check = cgutils.get_or_insert_function(builder.module, function_type, "PyErr_CheckSignals")
        gil_state = python_api.gil_ensure()
        status = builder.call(check, [])
        python_api.gil_release(gil_state)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), generate_code


def _check_signals_periodically(iteration: int, steps_per_iteration: int = 8) -> None:
    if iteration % max(_STEPS_BETWEEN_CHECKS // max(steps_per_iteration, 1), 1) == 0:
        _run_signal_handlers()


overload(check_signals, jit_options=HELPER_OPTIONS, strict=False)(
    lambda iteration, steps_per_iteration=8: _check_signals_periodically
)
