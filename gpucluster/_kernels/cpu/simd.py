"""A SIMD vector type for Numba, lowered to LLVM's portable vectors.

Vectors support the arithmetic and comparison operators, which broadcast a scalar operand. A
vector may span several registers. An `offset` is a flat index into a C-contiguous array, and is
not bounds-checked. A `like` argument is a vector that supplies the lane count. A *tile* vector
has `TILE_BYTES` bytes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core import types as numba_types
from numba.extending import lower_builtin, models, register_model, type_callable

types: Any = numba_types  # its stubs lack the abstract types

_INT32 = ir.IntType(32)


def _select_tile_bytes() -> int:
    """Return a vector size at which four accumulators and one operand fit in registers."""
    cpu_features = numba.config.CPU_FEATURES
    if cpu_features is None:
        cpu_features = llvmlite.binding.get_host_cpu_features().flatten()
    return 256 if "+avx512f" in cpu_features.split(",") else 64


TILE_BYTES = _select_tile_bytes()


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, n_lanes: int) -> None:
        self.dtype = dtype
        self.n_lanes = n_lanes
        super().__init__(f"Vector({dtype}, {n_lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.n_lanes))


class _Emitter:
    """Emits the LLVM instructions for one call of an intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context = context
        self.builder = builder
        self.args = args
        self.arg_types = signature.args
        self.return_type = signature.return_type
        self.llvm_return_type = context.get_value_type(signature.return_type)

    def get_scalar(self, index: int, dtype: Any = types.intp) -> Any:
        """Return argument `index`, cast to `dtype`."""
        return self.context.cast(self.builder, self.args[index], self.arg_types[index], dtype)

    def get_vector(self, index: int, vector_type: Vector | None = None) -> Any:
        """Return argument `index`. A scalar is broadcast to `vector_type`, or the return type."""
        if isinstance(self.arg_types[index], Vector):
            return self.args[index]
        vector_type = vector_type or self.return_type
        return self.broadcast(self.get_scalar(index, vector_type.dtype), vector_type.n_lanes)

    def get_pointer(self, pointee: Any = None) -> Any:
        """Return a pointer into the array in argument 0, at the offset in argument 1."""
        array = self.context.make_array(self.arg_types[0])(self.context, self.builder, self.args[0])
        pointer = self.builder.gep(array.data, [self.get_scalar(1)])
        return pointer if pointee is None else self.builder.bitcast(pointer, pointee.as_pointer())

    def broadcast(self, value: Any, n_lanes: int) -> Any:
        zeros = ir.Constant(ir.VectorType(value.type, n_lanes), None)
        vector = self.builder.insert_element(zeros, value, _INT32(0))
        return self.shuffle(vector, zeros, [0] * n_lanes)

    def shuffle(self, left: Any, right: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))

    def compare_lane_indices(self, predicate: str, index: int, n_lanes: int) -> Any:
        """Compare each lane's index with argument `index`."""
        limit = self.builder.trunc(self.get_scalar(index), _INT32)
        lanes = ir.VectorType(_INT32, n_lanes)(list(range(n_lanes)))
        return self.builder.icmp_signed(predicate, lanes, self.broadcast(limit, n_lanes))

    def call_llvm(self, name: str, return_type: Any, *args: Any) -> Any:
        signature = ir.FunctionType(return_type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, args)


def _mangle_type(llvm_type: Any) -> str:
    return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"


def _define_intrinsic(infer_type: Callable[..., Any]) -> Callable[[Callable[[_Emitter], Any]], Any]:
    """Define a function for compiled code. The decorated function emits its instructions.

    `infer_type` maps the argument types to the return type, and so documents the parameters.
    """

    def register_intrinsic(emit: Callable[[_Emitter], Any]) -> Any:
        @functools.wraps(emit)
        def stub(*args: Any) -> Any:
            raise TypeError(f"{emit.__name__} can only be called from compiled code")

        type_callable(stub)(lambda _: infer_type)
        lower_builtin(stub, types.VarArg(types.Any))(lambda *call: emit(_Emitter(*call)))
        return stub

    return register_intrinsic


def _find_vector_type(*operand_types: Any) -> Any:
    """Return the common type of the vector operands, or None if there is no such type."""
    vector_types = {operand for operand in operand_types if isinstance(operand, Vector)}
    return vector_types.pop() if len(vector_types) == 1 else None


# Construction.


def _define_broadcast(infer_type: Callable[..., Any]) -> Any:
    """Define an intrinsic that returns a vector filled with its last argument."""
    return _define_intrinsic(infer_type)(lambda emitter: emitter.get_vector(-1))


broadcast_tile = _define_broadcast(
    lambda array, value: Vector(array.dtype, TILE_BYTES * 8 // array.dtype.bitwidth)
)
broadcast_f64x8 = _define_broadcast(lambda value: Vector(types.float64, 8))
broadcast_f64x16 = _define_broadcast(lambda value: Vector(types.float64, 16))
full_like = _define_broadcast(lambda like, value: like)


@_define_intrinsic(lambda like, lane: Vector(types.boolean, like.n_lanes))
def make_lane_mask(emitter: _Emitter) -> Any:
    """Return a mask that is true only in `lane`."""
    return emitter.compare_lane_indices("==", 1, emitter.return_type.n_lanes)


@_define_intrinsic(lambda vector, dtype: Vector(dtype.dtype, vector.n_lanes))
def convert(emitter: _Emitter) -> Any:
    """Convert `vector` to `dtype`, which is a NumPy scalar type or an array's dtype."""
    builder = emitter.builder
    source = emitter.arg_types[0].dtype
    target = emitter.return_type.dtype
    if isinstance(source, types.Float) != isinstance(target, types.Float):
        cast = builder.fptosi if isinstance(source, types.Float) else builder.sitofp
    elif isinstance(source, types.Float):
        cast = builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc
    else:
        cast = builder.sext if target.bitwidth > source.bitwidth else builder.trunc
    return cast(emitter.args[0], emitter.llvm_return_type)  # llvmlite omits a no-op cast


# Memory access.


@_define_intrinsic(lambda array, offset: array.dtype)
def load_scalar(emitter: _Emitter) -> Any:
    """Load one element, without Numba's test for a negative index."""
    return emitter.builder.load(emitter.get_pointer())


@_define_intrinsic(lambda array, offset, value: types.none)
def store_scalar(emitter: _Emitter) -> None:
    emitter.builder.store(emitter.get_scalar(2, emitter.arg_types[0].dtype), emitter.get_pointer())


@_define_intrinsic(lambda array, offset: types.none)
def prefetch(emitter: _Emitter) -> None:
    pointer = emitter.get_pointer(ir.IntType(8))
    emitter.call_llvm("prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))


@_define_intrinsic(lambda array, offset, like: Vector(array.dtype, like.n_lanes))
def load(emitter: _Emitter) -> Any:
    return emitter.builder.load(emitter.get_pointer(emitter.llvm_return_type), align=1)


@_define_intrinsic(lambda array, offset, like, n_values: Vector(array.dtype, like.n_lanes))
def load_masked(emitter: _Emitter) -> Any:
    """Load at most `n_values` lanes, and set the remaining lanes to zero."""
    builder = emitter.builder
    llvm_type = emitter.llvm_return_type
    pointer = emitter.get_pointer(llvm_type)
    result = cgutils.alloca_once(builder, llvm_type)
    # Masked loads do not trigger the hardware prefetcher, so full vectors use a plain load.
    is_full = builder.icmp_signed(">=", emitter.get_scalar(3), cgutils.intp_t(llvm_type.count))
    with builder.if_else(is_full) as (if_full, if_partial):
        with if_full:
            builder.store(builder.load(pointer, align=1), result)
        with if_partial:
            mask = emitter.compare_lane_indices("<", 3, llvm_type.count)
            name = f"masked.load.{_mangle_type(llvm_type)}.p0"
            builder.store(
                emitter.call_llvm(name, llvm_type, pointer, _INT32(1), mask, llvm_type(None)),
                result,
            )
    return builder.load(result)


@_define_intrinsic(
    lambda array, offset, vector: types.none if vector.dtype == array.dtype else None
)
def store(emitter: _Emitter) -> None:
    emitter.builder.store(emitter.args[2], emitter.get_pointer(emitter.args[2].type), align=1)


@_define_intrinsic(
    lambda array, offset, vector, n_values: types.none if vector.dtype == array.dtype else None
)
def store_masked(emitter: _Emitter) -> None:
    """Store at most the first `n_values` lanes."""
    vector = emitter.args[2]
    pointer = emitter.get_pointer(vector.type)
    mask = emitter.compare_lane_indices("<", 3, vector.type.count)
    name = f"masked.store.{_mangle_type(vector.type)}.p0"
    emitter.call_llvm(name, ir.VoidType(), vector, pointer, _INT32(1), mask)


# Permutations.


@_define_intrinsic(lambda vectors: vectors)
def transpose(emitter: _Emitter) -> Any:
    """Transpose a tuple of n vectors of n lanes."""
    rows = cgutils.unpack_tuple(emitter.builder, emitter.args[0])
    n_lanes = len(rows)
    # Each stage swaps the off-diagonal blocks of side `step`.
    for step in (1 << stage for stage in range(n_lanes.bit_length() - 1)):
        low_lanes = [lane + (n_lanes - step if lane & step else 0) for lane in range(n_lanes)]
        high_lanes = [lane + step for lane in low_lanes]
        for i in (i for i in range(n_lanes) if not i & step):
            pair = rows[i], rows[i + step]
            rows[i] = emitter.shuffle(*pair, low_lanes)
            rows[i + step] = emitter.shuffle(*pair, high_lanes)
    return emitter.context.make_tuple(emitter.builder, emitter.return_type, rows)


@_define_intrinsic(lambda previous, vector: vector)
def shift_lanes(emitter: _Emitter) -> Any:
    """Shift the lanes of `vector` up by one, shifting in the last lane of `previous`."""
    n_lanes = emitter.return_type.n_lanes
    return emitter.shuffle(emitter.args[0], emitter.args[1], [*range(n_lanes - 1, 2 * n_lanes - 1)])


# Elementwise arithmetic.


def _define_operator(function: Any, float_opcode: str, int_opcode: str, *predicate: str) -> None:
    """Overload the operator `function` for vectors. Only comparisons have a `predicate`."""

    def infer_type(left: Any, right: Any) -> Any:
        vector = _find_vector_type(left, right)
        return Vector(types.boolean, vector.n_lanes) if vector and predicate else vector

    def emit(*call: Any) -> Any:
        emitter = _Emitter(*call)
        vector = _find_vector_type(*emitter.arg_types)
        opcode = float_opcode if isinstance(vector.dtype, types.Float) else int_opcode
        operands = emitter.get_vector(0, vector), emitter.get_vector(1, vector)
        return getattr(emitter.builder, opcode)(*predicate, *operands)

    type_callable(function)(lambda _: infer_type)
    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(emit)


for _function, _instruction in {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", "sdiv"),
    operator.and_: ("and_", "and_"),
    operator.or_: ("or_", "or_"),
    operator.lt: ("fcmp_ordered", "icmp_signed", "<"),
    operator.le: ("fcmp_ordered", "icmp_signed", "<="),
    operator.gt: ("fcmp_ordered", "icmp_signed", ">"),
    operator.ge: ("fcmp_ordered", "icmp_signed", ">="),
    operator.eq: ("fcmp_ordered", "icmp_signed", "=="),
    operator.ne: ("fcmp_ordered", "icmp_signed", "!="),
}.items():
    _define_operator(_function, *_instruction)


def _define_elementwise(name: str, infer_type: Callable[..., Any] = lambda vector: vector) -> Any:
    """Define an intrinsic that calls LLVM's function `name`, and broadcasts scalar operands."""

    def emit(emitter: _Emitter) -> Any:
        llvm_type = emitter.llvm_return_type
        operands = map(emitter.get_vector, range(len(emitter.args)))
        return emitter.call_llvm(f"{name}.{_mangle_type(llvm_type)}", llvm_type, *operands)

    return _define_intrinsic(infer_type)(emit)


absolute, sqrt, rint = map(_define_elementwise, ("fabs", "sqrt", "rint"))
power = _define_elementwise("pow", lambda base, exponent: base)
# `a * b + c`, fused if the processor supports it.
multiply_add = _define_elementwise("fmuladd", lambda a, b, c: _find_vector_type(a, b, c))


@_define_intrinsic(lambda mask, a, b: _find_vector_type(a, b))
def where(emitter: _Emitter) -> Any:
    return emitter.builder.select(emitter.args[0], emitter.get_vector(1), emitter.get_vector(2))


def _define_extremum(predicate: str) -> Any:
    def emit(emitter: _Emitter) -> Any:
        a, b = map(emitter.get_vector, range(2))
        is_float = isinstance(emitter.return_type.dtype, types.Float)
        compare = emitter.builder.fcmp_ordered if is_float else emitter.builder.icmp_signed
        return emitter.builder.select(compare(predicate, a, b), a, b)

    return _define_intrinsic(lambda a, b: _find_vector_type(a, b))(emit)


minimum = _define_extremum("<")
maximum = _define_extremum(">")


# Bitmasks and horizontal reductions.


@_define_intrinsic(lambda vector: types.intp)
def count_lanes(emitter: _Emitter) -> Any:
    return emitter.llvm_return_type(emitter.arg_types[0].n_lanes)


@_define_intrinsic(lambda mask: types.int64)
def movemask(emitter: _Emitter) -> Any:
    """Return a bitmask in which bit i is set if lane i of `mask` is true."""
    bits = emitter.builder.bitcast(emitter.args[0], ir.IntType(emitter.arg_types[0].n_lanes))
    return emitter.builder.zext(bits, emitter.llvm_return_type)


@_define_intrinsic(lambda n_bits: types.int64)
def make_bitmask(emitter: _Emitter) -> Any:
    """Set the lowest `n_bits` bits, to exclude the lanes past the end of the data."""
    n_bits = emitter.get_scalar(0)
    int64 = emitter.llvm_return_type
    bits = emitter.builder.not_(emitter.builder.shl(int64(-1), n_bits))
    return emitter.builder.select(
        emitter.builder.icmp_signed("<", n_bits, int64(64)), bits, int64(-1)
    )


@_define_intrinsic(lambda bits: types.int64)
def count_trailing_zeros(emitter: _Emitter) -> Any:
    """Return the index of the lowest set bit. `bits` must not be zero."""
    return emitter.builder.cttz(emitter.get_scalar(0, types.int64), ir.IntType(1)(1))


@_define_intrinsic(lambda bits: types.int64)
def popcount(emitter: _Emitter) -> Any:
    return emitter.builder.ctpop(emitter.get_scalar(0, types.int64))


@_define_intrinsic(lambda vector: vector.dtype)
def reduce_add(emitter: _Emitter) -> Any:
    """Sum the lanes sequentially, from first to last."""
    name = f"vector.reduce.fadd.{_mangle_type(emitter.args[0].type)}"
    scalar_type = emitter.llvm_return_type
    return emitter.call_llvm(name, scalar_type, scalar_type(-0.0), emitter.args[0])


def _define_reduce_extremum(predicate: str) -> Any:
    def emit(emitter: _Emitter) -> Any:
        vector = emitter.args[0]
        while (n_lanes := vector.type.count) > 1:
            low = emitter.shuffle(vector, vector, list(range(n_lanes // 2)))
            high = emitter.shuffle(vector, vector, list(range(n_lanes // 2, n_lanes)))
            vector = emitter.builder.select(
                emitter.builder.fcmp_ordered(predicate, low, high), low, high
            )
        return emitter.builder.extract_element(vector, _INT32(0))

    return _define_intrinsic(lambda vector: vector.dtype)(emit)


reduce_min = _define_reduce_extremum("<")
reduce_max = _define_reduce_extremum(">")
