"""Explicit SIMD for Numba, whose own vectoriser keeps no tile of a product in registers.

A Vector is a run of neighbouring elements of a matrix row, two AVX registers wide. It takes
+, −, * and /. Nothing here checks bounds: rows are padded to a whole number of Vectors.
A Triangle is indexed as a matrix is, but its rows end with the Vector that holds the diagonal.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 128 if "+avx512f" in _FEATURES else 64

SQUARE = 8
FLUSH_DENORMALS = 0x8040

_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Triangle(types.Array):
    """Packed as table.row_start says. Its transpose has the layout "F"."""

    def __init__(self, dtype: types.Float, layout: str = "C") -> None:
        super().__init__(dtype, 2, layout, name=f"Triangle({dtype}, {layout})")

    def copy(self, layout: str | None = None, **_: Any) -> "Triangle":
        return Triangle(self.dtype, layout or self.layout)


register_model(Triangle)(models.ArrayModel)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
    lower_builtin(symbol, Vector, Vector)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    if not isinstance(kind, Triangle):
        return cgutils.get_item_pointer(context, builder, kind, array, args[1:3])
    row, column = args[1:3] if kind.layout == "C" else args[2:0:-1]
    step = Vector(kind.dtype).lanes
    top = builder.and_(row, row.type(-step))
    length, mean_row = builder.add(top, row.type(step)), builder.lshr(top, row.type(1))
    start = builder.mul(length, builder.sub(row, mean_row))
    return builder.gep(builder.gep(array.data, [start]), [column])


def _item_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pairs = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    return _element_pointer(context, builder, signature, [args[0], *index])


@lower_builtin(operator.getitem, Triangle, types.BaseTuple)
def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_item_pointer(context, builder, signature, args))


@lower_builtin(operator.setitem, Triangle, types.BaseTuple, types.Any)
def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> None:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, _item_pointer(context, builder, signature, args))


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, _INT32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INT32, lanes), None))


def _llvm_function(name: str) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, kind = signature.return_type, args[0].type
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(kind, [kind] * len(args)),
            f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}",
        )
        return builder.call(function, args)

    return generate


def _generate_matrix(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, shape = context.make_array(signature.return_type)(context, builder), (args[2], args[-1])
    size = context.get_constant(types.intp, signature.args[1].bitwidth // 8)
    data = builder.inttoptr(args[0], array.data.type)
    populate_array(array, data, shape, [builder.mul(shape[1], size), size], size, None)
    return array._getvalue()


@intrinsic
def matrix_at(_: Any, address: Any, like: Any, rows: Any, columns: Any) -> Any:
    """The row-major matrix at an address, with elements of the type of the scalar `like`."""
    return types.Array(like, 2, "C")(types.int64, like, types.intp, types.intp), _generate_matrix


@intrinsic
def triangle_at(_: Any, address: Any, like: Any, rows: Any) -> Any:
    return Triangle(like)(types.int64, like, types.intp), _generate_matrix


@intrinsic
def is_packed(_: Any, matrix: Any) -> Any:
    answer = isinstance(matrix, Triangle)
    return types.boolean(matrix), lambda context, *_: context.get_constant(types.boolean, answer)


@intrinsic
def lanes(_: Any, matrix: Any) -> Any:
    """How many of this matrix's elements make a Vector."""
    count = Vector(matrix.dtype).lanes
    return types.intp(matrix), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def is_column_major(_: Any, matrix: Any) -> Any:
    """Known when the code is compiled, unlike a comparison of strides."""
    answer = matrix.layout == "F"
    return types.boolean(matrix), lambda context, *_: context.get_constant(types.boolean, answer)


def _generate_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    stored, vector = signature.args[0].dtype, signature.return_type
    pointer = _element_pointer(context, builder, signature, args)
    kind = ir.VectorType(context.get_value_type(stored), vector.lanes)
    value = builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4, typ=kind)
    convert = builder.fptrunc if stored.bitwidth > vector.dtype.bitwidth else builder.fpext
    return value if stored == vector.dtype else convert(value, context.get_value_type(vector))


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    return Vector(matrix.dtype)(matrix, types.intp, types.intp), _generate_load


@intrinsic
def load_as(_: Any, matrix: Any, row: Any, column: Any, like: Any) -> Any:
    """As `load`, rounded or widened to the type of the matrix `like`."""
    return Vector(like.dtype)(matrix, types.intp, types.intp, like), _generate_load


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _element_pointer(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(pointer, args[3].type.as_pointer()), align=4)

    return types.void(matrix, types.intp, types.intp, Vector(matrix.dtype)), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start an element's cache line on its way to L2. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element = _element_pointer(context, builder, signature, args)
        pointer = builder.bitcast(element, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(matrix, types.intp, types.intp), generate


@intrinsic
def spread(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """One element, in every lane."""
    vector = Vector(matrix.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = builder.load(_element_pointer(context, builder, signature, args))
        return _broadcast(builder, element, vector.lanes)

    return vector(matrix, types.intp, types.intp), generate


@intrinsic
def transpose_square(_: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """target[column + j, row + i] = source[row + i, column + j], for i and j below SQUARE."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(context.get_value_type(source.dtype), SQUARE)

        def line(matrix: Any, i: Any, j: Any, below: int) -> Any:
            place = matrix, builder.add(i, i.type(below)), j
            return builder.bitcast(
                _element_pointer(context, builder, signature, place), kind.as_pointer()
            )

        lines = [
            builder.load(line(args[0], args[1], args[2], i), align=4, typ=kind)
            for i in range(SQUARE)
        ]
        for bit in 1, 2, 4:
            # Swap the blocks of this size that lie off the diagonal.
            low = [j if not j & bit else SQUARE + j - bit for j in range(SQUARE)]
            picks = (ir.VectorType(_INT32, SQUARE)([j + shift for j in low]) for shift in (0, bit))
            keep_low, keep_high = picks
            lines = [
                builder.shuffle_vector(
                    lines[i & ~bit], lines[i | bit], keep_high if i & bit else keep_low
                )
                for i in range(SQUARE)
            ]
        for j, values in enumerate(lines):
            builder.store(values, line(args[3], args[2], args[1], j), align=4)

    return types.void(source, types.intp, types.intp, source), generate


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """A number in every lane, in the type of the matrix or Vector `like`."""
    vector = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, args[1], vector.lanes)

    return vector(like, like.dtype), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c"""
    return a(a, a, a), _llvm_function("fmuladd")


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return a(a), _llvm_function("sqrt")


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return a(a), _llvm_function("fabs")


@intrinsic
def nearest_integer(_: Any, a: Any) -> Any:
    return a(a), _llvm_function("rint")


@intrinsic
def at_most(_: Any, a: Any, limit: Any) -> Any:
    """The smaller of the two in each lane. NaN in `a` stays NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), args[1], args[0])

    return a(a, a), generate


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2 to the power of whole numbers within the type's normal range."""
    mantissa_bits, bias = (52, 1023) if exponent.dtype == types.float64 else (23, 127)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = args[0].type
        integers = ir.VectorType(ir.IntType(exponent.dtype.bitwidth), exponent.lanes)
        # The sum leaves the biased exponent in the low bits of the mantissa.
        low = builder.fadd(args[0], floats([2.0**mantissa_bits + bias] * exponent.lanes))
        shift = integers([mantissa_bits] * exponent.lanes)
        return builder.bitcast(builder.shl(builder.bitcast(low, integers), shift), floats)

    return exponent(exponent), generate


def _keep_lanes(comparison: str) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = signature.return_type.lanes
        positions = ir.VectorType(_INT32, count)(list(range(count)))
        keep = builder.icmp_signed(comparison, positions, _broadcast(builder, args[1], count))
        return builder.select(keep, args[0], args[0].type(None))

    return generate


@intrinsic
def first_lanes(_: Any, a: Any, count: Any) -> Any:
    """Zero in all lanes from `count` on, whatever they held."""
    return a(a, types.int32), _keep_lanes("<")


@intrinsic
def lanes_from(_: Any, a: Any, first: Any) -> Any:
    """Zero in all lanes before `first`, whatever they held."""
    return a(a, types.int32), _keep_lanes(">=")


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (half := value.type.count // 2) > 0:
            picks = (ir.VectorType(_INT32, half)(list(range(i, i + half))) for i in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, pick) for pick in picks))
        return builder.extract_element(value, _INT32(0))

    return a.dtype(a), generate


@intrinsic
def swap_denormal_mode(_: Any, mode: Any) -> Any:
    """Set this thread's denormal flags on x86, and return the old ones.

    Narrow kernels give many tiny values, on which x86 can be a hundred times slower.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not binding.get_process_triple().startswith("x86_64"):
            return args[0]
        slot = cgutils.alloca_once(builder, _INT32)
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type])
        read, write = (
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
            for name in ("stmxcsr", "ldmxcsr")
        )
        builder.call(read, [pointer])
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, _INT32(~FLUSH_DENORMALS)), args[0]), slot)
        builder.call(write, [pointer])
        return builder.and_(old, _INT32(FLUSH_DENORMALS))

    return types.int32(types.int32), generate
