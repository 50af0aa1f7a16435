"""Vectors of float32 for numba kernels.

numba vectorizes simple loops, but does not keep a tile of a matrix product in registers.
These values are LLVM vectors, which LLVM maps to the processor's SIMD registers. They
support + − × ÷ with each other and with numbers. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils, codegen
from numba.extending import models, overload, register_model

from wfl_gym.utils.arrays import FloatArray

LANES = 16
_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
# Only AVX-512 has the registers to hold a tile four vectors wide.
WIDE_REGISTERS = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)

_INT = ir.IntType(32)
# numba's own hints keep the first parameter, which callers of an intrinsic don't pass.
intrinsic: Any = extending.intrinsic


def pad_width(width: int) -> int:
    return -(-width // LANES) * LANES


def allocate_aligned(*shape: int) -> FloatArray:
    """Float32 zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size].reshape(shape)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(manager, value_type, ir.VectorType(ir.FloatType(), value_type.width))


def _splat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, width), None))


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, width: int) -> Any:
    if isinstance(value_type, Vector):
        return value
    return _splat(builder, context.cast(builder, value, value_type, types.float32), width)


def _get_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of args[1][args[2]], where the index is a number or a tuple."""
    value_type = signature.args[1]
    array = context.make_array(value_type)(context, builder, args[1])
    index = cgutils.unpack_tuple(builder, args[2]) if value_type.ndim > 1 else [args[2]]
    return cgutils.get_item_pointer(context, builder, value_type, array, index)


def _call_llvm(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, **options)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any) -> Any:
    """A vector of constant `width`. Other functions take one as `like`, for its width."""
    if not isinstance(width, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(width.literal_value)(width), generate_code


@intrinsic
def load(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """The consecutive values that start at array[index]."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, signature, args)
        return builder.load(builder.bitcast(address, args[0].type.as_pointer()), align=4)

    return like(like, array, index), generate_code


@intrinsic
def repeat(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """array[index] in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_get_address(context, builder, signature, args))
        return _splat(builder, value, like.width)

    return like(like, array, index), generate_code


@intrinsic
def store(typing: Any, vector: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, signature, args)
        builder.store(args[0], builder.bitcast(address, args[0].type.as_pointer()), align=4)

    return types.void(vector, array, index), generate_code


@intrinsic
def prefetch(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of array[index]."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, signature, args)
        address = builder.bitcast(address, cgutils.voidptr_t)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))

    return types.void(like, array, index), generate_code


@intrinsic
def view_submatrix(typing: Any, buffer: Any, preceding_width: Any, width: Any) -> Any:
    """The C-contiguous matrix of `width` columns that follows `preceding_width` columns of other
    matrices in the memory of `buffer`. All have `len(buffer)` rows."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(buffer)(context, builder, args[0])
        view = context.make_array(buffer)(context, builder)
        row_count = builder.extract_value(source.shape, 0)
        context.populate_array(
            view,
            data=builder.gep(source.data, [builder.mul(row_count, args[1])]),
            shape=[row_count, args[2]],
            strides=[builder.mul(args[2], source.itemsize), source.itemsize],
            itemsize=source.itemsize,
            meminfo=None,
        )
        return view._getvalue()

    return buffer(buffer, types.int64, types.int64), generate_code


def _define_lanewise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A function of two vectors, either of which may be a number."""

    @intrinsic
    def function(typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            return emit(builder, *(_to_vector(context, builder, *p, vector.width) for p in pairs))

        return vector(left, right), generate_code

    return function


def _define_operator(instruction: str, *operators: Any) -> None:
    # "contract" lets LLVM fuse a product and a sum, and enables no other fast-math option.
    function = _define_lanewise(lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"]))

    # numba requires the lambda's signature, without annotations.
    def select_overload(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: function(left, right)
        return None

    for python_operator in operators:
        overload(python_operator)(select_overload)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)

# Both propagate a NaN in their first argument, so a diverged model stays diverged.
clamp_below = _define_lanewise(
    lambda b, x, bound: b.select(b.fcmp_ordered("<", x, bound), bound, x)
)
clamp_above = _define_lanewise(
    lambda b, x, bound: b.select(b.fcmp_ordered(">", x, bound), bound, x)
)
zero_where_nonpositive = _define_lanewise(
    lambda b, x, condition: b.select(b.fcmp_ordered("<=", condition, x.type(None)), x.type(None), x)
)


def _emit_scale_by_power_of_two(builder: Any, x: Any, exponent: Any) -> Any:
    ints = ir.VectorType(_INT, x.type.count)
    biased = builder.add(builder.fptosi(exponent, ints), ints([127] * ints.count))
    return builder.fmul(x, builder.bitcast(builder.shl(biased, ints([23] * ints.count)), x.type))


scale_by_power_of_two = _define_lanewise(_emit_scale_by_power_of_two)


@intrinsic
def round_to_integer(typing: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, f"llvm.rint.v{vector.width}f32", args[0].type, args[0])

    return vector(vector), generate_code


@intrinsic
def keep_first_lanes(typing: Any, vector: Any, count: Any, fill_value: Any) -> Any:
    """The vector's first `count` lanes, and `fill_value` in the rest."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(_INT, vector.width)(list(range(vector.width)))
        limit = _splat(builder, builder.trunc(args[1], _INT), vector.width)
        rest = _to_vector(context, builder, args[2], fill_value, vector.width)
        return builder.select(builder.icmp_signed("<", lanes, limit), args[0], rest)

    return vector(vector, types.int64, fill_value), generate_code


def _define_reduction(name: str, flag: str, *start: Any) -> Any:
    @intrinsic
    def function(typing: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            full_name = f"llvm.vector.reduce.{name}.v{vector.width}f32"
            return _call_llvm(builder, full_name, ir.FloatType(), *start, args[0], fastmath=[flag])

        return types.float32(vector), generate_code

    return function


sum_lanes = _define_reduction("fadd", "reassoc", ir.FloatType()(-0.0))
max_lanes = _define_reduction("fmax", "nnan")


@intrinsic
def find_nonzero_lanes(typing: Any, vector: Any) -> Any:
    """An integer with bit i set where lane i is not zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], ir.Constant(args[0].type, None))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.width)), ir.IntType(64))

    return types.int64(vector), generate_code


@intrinsic
def find_lowest_set_bit(typing: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate_code
