"""Sixteen numbers as one value, for use inside kernels.

Arithmetic, comparisons and bit operations work lane by lane, and a plain number stands for itself in every lane. Each
lane gets the IEEE result of the scalar operation, so the bytes do not depend on the width of the processor's vectors.
Arrays are C-contiguous, are addressed by flat index, and are not checked for bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

Lanes = Any
Tile = Any

LANES = 16
TILE_LENGTH = 32
_INT, _FLOAT = ir.IntType(32), ir.FloatType()


class _LanesType(types.Type):
    def __init__(self, element: Any, scalar: Any) -> None:
        super().__init__(f"lanes_{element}")
        self.element, self.vector = element, ir.VectorType(scalar, LANES)


_FLOATS = _LanesType(types.float32, _FLOAT)
_INTS = _LanesType(types.int32, _INT)
_MASK = _LanesType(types.boolean, ir.IntType(1))
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call."""
    return njit(error_model="numpy", forceinline=True)(function)


def _primitive(typed: Callable[..., Any]) -> Any:
    """`typed` takes the arguments' types, and gives a signature and the function that emits the instructions."""
    return intrinsic(typed)


def _spread(context: Any, builder: Any, value: Any, kind: Any, wanted: _LanesType) -> Any:
    if kind == wanted:
        return value
    first = builder.insert_element(wanted.vector(None), context.cast(builder, value, kind, wanted.element), _INT(0))
    return builder.shuffle_vector(first, first, _INTS.vector(None))


def _define(functions: list[Any], emit: Callable[[Any, _LanesType, Any, Any], Any], gives_mask: bool = False) -> None:
    """Gives binary operators their meaning for lanes."""

    def lanes_among(kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, _LanesType)), None)

    def generic(_: Any, kinds: Any, __: Any) -> Any:
        lanes = lanes_among(kinds)
        return None if lanes is None else (_MASK if gives_mask else lanes)(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes, pairs = lanes_among(signature.args), zip(values, signature.args, strict=True)
        return emit(builder, lanes, *(_spread(context, builder, value, kind, lanes) for value, kind in pairs))

    for function in functions:
        infer_global(function)(type("LanesOperator", (AbstractTemplate,), {"generic": generic}))
        for pair in (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType):
            lower_builtin(function, *pair)(lower)


def _instruction(name: str, for_floats: str, for_ints: str) -> None:
    functions = [getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")]
    _define(functions, lambda builder, kind, a, b: getattr(builder, for_floats if kind == _FLOATS else for_ints)(a, b))


def _comparison(function: Any, sign: str) -> None:
    def emit(builder: Any, kind: _LanesType, a: Any, b: Any) -> Any:
        for_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return (for_floats if kind == _FLOATS else builder.icmp_signed)(sign, a, b)

    _define([function], emit, gives_mask=True)


for _name in "add", "sub", "mul":
    _instruction(_name, f"f{_name}", _name)
for _name, _for_ints in ("and", "and_"), ("or", "or_"), ("lshift", "shl"), ("rshift", "ashr"):
    _instruction(_name, "", _for_ints)
_instruction("truediv", "fdiv", "")
for _name, _sign in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!="):
    _comparison(getattr(operator, _name), _sign)


def _unary(result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def typed(_: Any, lanes: Any) -> Any:
        return result(lanes), lambda _, builder, __, values: emit(builder, values[0])

    return _primitive(typed)


def _llvm(name: str, result: Any) -> Callable[[Any, Any], Any]:
    def emit(builder: Any, value: Any) -> Any:
        signature = ir.FunctionType(result, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), [value])

    return emit


def _folded(sign: str) -> Callable[[Any, Any], Any]:
    def emit(builder: Any, value: Any) -> Any:
        for distance in 8, 4, 2, 1:
            other = builder.shuffle_vector(value, value, _INTS.vector([lane ^ distance for lane in range(LANES)]))
            value = builder.select(builder.fcmp_ordered(sign, value, other), value, other)
        return builder.extract_element(value, _INT(0))

    return emit


magnitude = _unary(_FLOATS, _llvm("fabs.v16f32", _FLOATS.vector))
square_root = _unary(_FLOATS, _llvm("sqrt.v16f32", _FLOATS.vector))
rounded = _unary(_FLOATS, _llvm("rint.v16f32", _FLOATS.vector))
as_floats = _unary(_FLOATS, lambda builder, ints: builder.sitofp(ints, _FLOATS.vector))
truncated = _unary(_INTS, lambda builder, floats: builder.fptosi(floats, _INTS.vector))  # which must be in range
bits_of = _unary(_INTS, lambda builder, floats: builder.bitcast(floats, _INTS.vector))
from_bits = _unary(_FLOATS, lambda builder, ints: builder.bitcast(ints, _FLOATS.vector))
largest = _unary(types.float32, _folded(">"))
smallest = _unary(types.float32, _folded("<"))
any_lane = _unary(types.boolean, _llvm("vector.reduce.or.v16i1", ir.IntType(1)))


@_primitive
def filled(_: Any, number: Any) -> Any:
    """As floats."""
    return _FLOATS(number), lambda context, builder, _, values: _spread(context, builder, values[0], number, _FLOATS)


@_primitive
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    kind = _INTS if _INTS in (chosen, otherwise) else _FLOATS

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first, second = (_spread(context, builder, values[n], of, kind) for n, of in ((1, chosen), (2, otherwise)))
        return builder.select(values[0], first, second)

    return kind(mask, chosen, otherwise), emit


@_primitive
def new_tile(_: Any) -> Any:
    """Room on the stack for `TILE_LENGTH` lanes of floats."""
    return types.CPointer(_FLOATS)(), lambda _, builder, *__: cgutils.alloca_once(builder, _FLOATS.vector, TILE_LENGTH)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    assert signature.args[0].layout == "C"
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _as_stored(builder: Any, array: Any, kind: _LanesType, lanes: Any) -> Any:
    if array.dtype == types.float32:
        return lanes
    ints = builder.fptosi(lanes, _INTS.vector) if kind == _FLOATS else lanes
    return builder.trunc(ints, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))


@_primitive
def load(_: Any, array: Any, start: Any) -> Any:
    """Neighbouring elements: floats, or integers widened to 32 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(array.dtype), LANES)
        found = builder.load(
            builder.bitcast(_address(context, builder, signature, values), vector.as_pointer()), align=1
        )
        if array.dtype == types.float32:
            return found
        return (builder.sext if array.dtype.signed else builder.zext)(found, _INTS.vector)

    return (_FLOATS if array.dtype == types.float32 else _INTS)(array, types.intp), emit


@_primitive
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, address = _as_stored(builder, array, lanes, values[2]), _address(context, builder, signature, values)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)

    return types.void(array, types.intp, lanes), emit


@_primitive
def gather(_: Any, floats: Any, start: Any, step: Any) -> Any:
    """Elements that lie `step` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, found = _address(context, builder, signature, values), _FLOATS.vector(None)
        for lane in range(LANES):
            found = builder.insert_element(found, builder.load(address), _INT(lane))
            address = builder.gep(address, [values[2]])
        return found

    return _FLOATS(floats, types.intp, types.intp), emit


@_primitive
def scatter(_: Any, array: Any, start: Any, step: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, address = _as_stored(builder, array, lanes, values[3]), _address(context, builder, signature, values)
        for lane in range(LANES):
            builder.store(builder.extract_element(vector, _INT(lane)), address)
            address = builder.gep(address, [values[2]])

    return types.void(array, types.intp, types.intp, lanes), emit


@helper
def larger(first: Lanes, second: Lanes) -> Lanes:
    """`second` on a tie, and if either is NaN."""
    return where(first > second, first, second)


@helper
def smaller(first: Lanes, second: Lanes) -> Lanes:
    return where(first < second, first, second)


@helper
def clamped(lanes: Lanes, low: float, high: float) -> Lanes:
    return smaller(larger(lanes, low), high)
