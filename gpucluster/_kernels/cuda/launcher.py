"""Compile a Triton kernel to a cubin, and launch it through CuPy on the current stream.

Triton's launcher requires PyTorch and a C compiler; this one requires neither.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpucluster._arrays.ops import as_contiguous, is_contiguous
from gpucluster._arrays.threads import map_parallel
from gpucluster._kernels.interface import KernelBuildError

jit: Callable[[Callable[..., Any]], Any] = triton.jit

_POINTER_TYPES: dict[Any, str] = {
    np.dtype(np.bool_): "*i1",
    np.dtype(np.int8): "*i8",
    np.dtype(np.int32): "*i32",
    np.dtype(np.int64): "*i64",
    np.dtype(np.float16): "*fp16",
    np.dtype(np.float32): "*fp32",
    np.dtype(np.float64): "*fp64",
}
# Triton's entry point ends with two pointers to scratch memory, which no kernel here uses.
_SCRATCH_POINTERS = (np.uint64(0), np.uint64(0))
_DEFAULT_SHARED_BYTES = 48 * 1024

# The index of a parameter and, if it is a named tuple, the index of a field.
type ArgumentPath = tuple[int, ...]


class Variant(NamedTuple):
    """A kernel with everything that its compiled code depends on."""

    kernel: Any
    signature: tuple[Any, ...]  # for each parameter, a type name or a named tuple of type names
    constants: tuple[tuple[ArgumentPath, Any], ...]
    aligned_paths: tuple[ArgumentPath, ...]  # the pointers that are divisible by 16
    num_warps: int
    num_stages: int  # of a loop's loads in flight, each of which takes shared memory


class Launch(NamedTuple):
    variant: Variant
    values: list[Any]  # the runtime arguments, with named tuples flattened
    n_programs: int


_deferred_launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)
# The CuPy function and its shared memory in bytes, by variant and GPU index.
_functions: dict[tuple[Variant, int], tuple[Any, int]] = {}


def launch(
    kernel: Any, n_programs: int, num_warps: int = 4, num_stages: int = 1, **arguments: Any
) -> None:
    """Launch `n_programs` instances of `kernel`.

    Each argument is an array, a number, None, or a flat named tuple of these. None, and the
    arguments with uppercase names, are compile-time constants. Arrays that the kernel writes
    must be C-contiguous; other arrays are copied if they are not.
    """
    if not n_programs:
        return
    pending = Launch(*_specialize_kernel(kernel, arguments, num_warps, num_stages), n_programs)
    if (deferred := _deferred_launches.get()) is None:
        run([pending])
    else:
        deferred.append(pending)


@contextmanager
def launch_together() -> Iterator[None]:
    """Defer the block's launches to its end, so that their kernels compile in parallel.

    Array operations in the block therefore precede all of its launches. If any kernel fails to
    build, none is launched.
    """
    if _deferred_launches.get() is not None:
        yield
        return
    launches: list[Launch] = []
    token = _deferred_launches.set(launches)
    try:
        yield
    finally:
        _deferred_launches.reset(token)
    run(launches)


def _specialize_kernel(
    kernel: Any, arguments: dict[str, Any], num_warps: int, num_stages: int
) -> tuple[Variant, list[Any]]:
    """Return the variant to compile, and its runtime arguments."""
    constants: list[tuple[ArgumentPath, Any]] = []
    aligned_paths: list[ArgumentPath] = []
    values: list[Any] = []

    def add_argument(path: ArgumentPath, value: Any, is_constant: bool) -> Any:
        """Record `value` as a constant or a runtime argument, and return its type name."""
        if isinstance(value, tuple):
            types = [add_argument((*path, i), item, is_constant) for i, item in enumerate(value)]
            return type(value)(*types)
        if is_constant or value is None:
            constants.append((path, value))
            return "constexpr"
        if isinstance(value, (int, np.integer)):
            values.append(np.int64(value))
            return "i64"
        if isinstance(value, (float, np.floating)):
            values.append(np.float64(value))
            return "fp64"
        values.append(value if is_contiguous(value) else as_contiguous(value))
        if get_address(values[-1]) % 16 == 0:
            aligned_paths.append(path)
        return _POINTER_TYPES[value.dtype]

    signature = tuple(
        add_argument((i,), arguments[name], name.isupper())
        for i, name in enumerate(kernel.arg_names)
    )
    variant = Variant(
        kernel, signature, tuple(constants), tuple(aligned_paths), num_warps, num_stages
    )
    return variant, values


def get_address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def compile_variant(variant: Variant, capability: int, max_registers: int | None = None) -> Any:
    source = ASTSource(
        variant.kernel,
        signature=dict(zip(variant.kernel.arg_names, variant.signature, strict=True)),
        constexprs=dict(variant.constants),
        attrs={path: [["tt.divisibility", 16]] for path in variant.aligned_paths},
    )
    options = {
        "num_warps": variant.num_warps,
        # Fused multiply-adds would change the exact rdist. Filters call `tl.fma` explicitly.
        "enable_fp_fusion": False,
        "num_stages": variant.num_stages,
        "maxnreg": max_registers,
    }
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def select_assembler(driver_version: int) -> None:
    """Use Triton's older ptxas if the newer is of a later CUDA major version than the driver.

    Triton 3.9 assembles sm_90 and later with ptxas 13, whose cubin a CUDA 12 driver cannot load.
    """
    tools = triton.knobs.nvidia
    if int(tools.ptxas_blackwell.version.partition(".")[0]) > driver_version // 1000:
        tools.ptxas_blackwell = tools.ptxas.path


def get_capability() -> int:
    """Return the current GPU's compute capability, such as 90."""
    import cupy

    return int(cupy.cuda.Device().compute_capability)


def run(launches: list[Launch]) -> None:
    """Run `launches` in order on the current GPU, after loading any kernel that it lacks."""
    import cupy

    gpu_index = cupy.cuda.runtime.getDevice()
    keys = [(pending.variant, gpu_index) for pending in launches]
    if missing := [key for key in keys if key not in _functions]:
        _load_functions(list(dict.fromkeys(missing)))
    for key, (variant, values, n_programs) in zip(keys, launches, strict=True):
        function, shared_bytes = _functions[key]
        arguments = (*values, *_SCRATCH_POINTERS)
        function((n_programs,), (32 * variant.num_warps,), arguments, shared_mem=shared_bytes)


def _load_functions(keys: list[tuple[Variant, int]]) -> None:
    """Compile in parallel: ptxas is a subprocess, and Triton's passes release the GIL."""
    import cupy

    capability = get_capability()
    try:
        select_assembler(cupy.cuda.runtime.driverGetVersion())
        binaries = map_parallel(
            lambda i: compile_variant(keys[i][0], capability), [(i,) for i in range(len(keys))]
        )
        for key, binary in zip(keys, binaries, strict=True):
            function = _load_binary(binary)
            # ptxas spills a few values to reach the next level of occupancy, unless given a limit.
            max_registers = function.num_regs
            hardware_limit = min(2048 // key[0].num_warps, 255)
            while function.local_size_bytes and max_registers < hardware_limit:
                max_registers = min(max_registers + 32, hardware_limit)
                function = _load_binary(compile_variant(key[0], capability, max_registers))
            _functions[key] = function, binary.metadata.shared
    except Exception as error:
        names = " or ".join(variant.kernel.__name__ for variant, _ in keys)
        cause = " ".join(repr(error).split())[-400:]
        raise KernelBuildError(f"{names} failed to build ({cause})") from error


def _load_binary(binary: Any) -> Any:
    import cupy

    path = binary.metadata_group[f"{binary.name}.cubin"]
    function = cupy.RawModule(path=str(path)).get_function(binary.name)
    if binary.metadata.shared > _DEFAULT_SHARED_BYTES:
        function.max_dynamic_shared_size_bytes = binary.metadata.shared
    return function
