"""Arithmetic, comparison, logic and casts, with PyTorch's promotion and rounding made explicit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import as_bits, copysign, is_infinite
from loopfuse.compiler.graph import HostExpression
from loopfuse.compiler.index import Index
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import loop
from loopfuse.lowering.builder import Builder, Operand, lowers
from loopfuse.lowering.tensor import DTYPES, Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten, prims, promoted_dtype

Function = Callable[..., Node]


def elementwise(
    b: Builder,
    function: Function,
    *operands: Operand,
    common: DType | None = None,
    unrounded: Sequence[bool] = (),
) -> Tensor:
    """Convert the operands to their common type, widen them, apply `function`, and round.

    An `unrounded` operand is converted straight to the wider type.
    """
    dtype = common or b.dtype
    wide = dtype.arithmetic
    routes = [wide if skips and dtype.is_float else dtype for skips in unrounded]
    routes += [dtype] * (len(operands) - len(routes))

    def body(at: Position) -> Node:
        pairs = zip(operands, routes, strict=True)
        return function(*(ir.cast(b.read(x, at, route), wide) for x, route in pairs))

    return b.result(body)


def common_dtype(*operands: Operand) -> DType:
    def example(operand: Operand) -> object:
        if isinstance(operand, HostExpression):
            return 0.0 if operand.is_float else 0
        if isinstance(operand, Tensor):
            return operand.traced
        return 0 if isinstance(operand, Index) else operand

    return DTYPES[promoted_dtype(*map(example, operands))]


def both(name: str) -> list[Any]:
    """The ATen operator and the primitive of this name."""
    return [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]


def register(name: str, function: Function) -> None:
    lowers(*both(name))(lambda b, *operands: elementwise(b, function, *operands))


def _rounding(name: str) -> Function:
    return lambda x: ir.apply(name, x) if x.dtype.is_float else x


def _sign(x: Node) -> Node:
    if not x.dtype.is_complex:
        return ir.cast(x > 0, x.dtype) - ir.cast(x < 0, x.dtype)
    length = ir.unpack(abs(x))[0]
    return ir.where(ir.equal(length, 0), 0, ir.pack(x.dtype, *(p / length for p in ir.unpack(x))))


for _name in (
    "neg sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh "
    "tanh asinh acosh atanh erf erfc lgamma atan2 hypot maximum minimum"
).split():
    register(_name, functools.partial(ir.apply, _name))
for _name in ("floor", "ceil", "trunc"):
    register(_name, _rounding(_name))
for _name in ("and", "or", "xor"):
    register(f"bitwise_{_name}", functools.partial(ir.apply, _name))
register("fma", lambda x, y, z: ir.apply("fma", x, y, z) if x.dtype.is_float else x * y + z)
register("reciprocal", lambda x: ir.apply("div", 1, x))
register("sign", _sign)
register("sgn", _sign)
lowers(*both("abs"))(lambda b, x: elementwise(b, abs, x, common=x.dtype))
register("fmax", lambda x, y: ir.where((x < y) | ir.is_nan(x), y, x))
register("fmin", lambda x, y: ir.where((x > y) | ir.is_nan(x), y, x))
lowers(aten.round.default, prims.round)(lambda b, x: elementwise(b, _rounding("nearbyint"), x))
lowers(aten.max.other)(lambda b, x, y: elementwise(b, functools.partial(ir.apply, "maximum"), x, y))
lowers(aten.min.other)(lambda b, x, y: elementwise(b, functools.partial(ir.apply, "minimum"), x, y))


@lowers(aten.round.decimals)
def _round_to_decimals(b: Builder, x: Tensor, decimals: int) -> Tensor:
    if not (x.dtype.is_float and isinstance(decimals, int) and abs(decimals) <= 308):
        raise Unsupported("eager decides what such a number of decimals means")
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return elementwise(b, lambda x: ir.apply("nearbyint", x / power) * power, x)
    return elementwise(b, lambda x: ir.apply("nearbyint", x * power) / power, x)


@lowers(*both("bitwise_not"))
def _bitwise_not(b: Builder, x: Tensor) -> Tensor:
    return b.result(
        lambda at: ~b.read(x, at, b.dtype if b.dtype is DType.BOOL else b.dtype.arithmetic)
    )


def _add_scaled(b: Builder, x: Operand, y: Operand, alpha: Operand, subtracts: bool) -> Tensor:
    # On the CPU a scalar is first rounded to the tensor's type. On CUDA it stays in float32.
    unrounded = [b.is_cuda and b.is_host_scalar(operand) for operand in (x, y, alpha)]

    def function(x: Node, y: Node, alpha: Node) -> Node:
        if alpha is ir.const(1, alpha.dtype.part):
            return x - y if subtracts else x + y
        alpha = -alpha if subtracts else alpha
        return ir.apply("fma", y, alpha, x) if x.dtype.is_float else x + y * alpha

    return elementwise(b, function, x, y, alpha, unrounded=unrounded)


lowers(*both("add"))(lambda b, x, y, alpha=1: _add_scaled(b, x, y, alpha, False))
lowers(*both("sub"))(lambda b, x, y, alpha=1: _add_scaled(b, x, y, alpha, True))
lowers(aten.rsub)(lambda b, x, y, alpha=1: _add_scaled(b, y, x, alpha, True))


def factors_unrounded(b: Builder, x: Operand, y: Operand) -> list[bool]:
    """Eager keeps a scalar factor in float32; on the CPU, only as the second operand."""
    if b.is_cuda:
        return [b.is_host_scalar(x), b.is_host_scalar(y)]
    return [False, not isinstance(y, Tensor) or all(size.constant == 1 for size in y.shape)]


@lowers(*both("mul"))
def _mul(b: Builder, x: Operand, y: Operand) -> Tensor:
    return elementwise(b, lambda x, y: x * y, x, y, unrounded=factors_unrounded(b, x, y))


def _shift(b: Builder, x: Operand, count: Operand, name: str) -> Tensor:
    width = 8 * b.dtype.itemsize

    def function(x: Node, count: Node) -> Node:
        is_valid = (count >= 0) & (count < width)
        overshifted = ir.where(x < 0, ir.const(-1, x.dtype), 0) if name == "shift_right" else 0
        return ir.where(is_valid, ir.apply(name, x, count & (width - 1)), overshifted)

    return elementwise(b, function, x, count)


lowers(aten.bitwise_left_shift, aten.__lshift__)(functools.partial(_shift, name="shift_left"))
lowers(aten.bitwise_right_shift, aten.__rshift__)(functools.partial(_shift, name="shift_right"))

_POWERS: dict[float, Function] = {
    0: lambda x: ir.number(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: ir.apply("sqrt", x),
    -0.5: lambda x: ir.apply("rsqrt", x),
    -1: lambda x: ir.apply("div", 1, x),
    -2: lambda x: ir.apply("div", 1, x * x),
}
"""The exponents that eager also treats specially."""


def _by_squaring(x: Node, exponent: int) -> Node:
    power = x if exponent else ir.const(1, x.dtype)
    for bit in bin(exponent)[3:]:
        power = power * power * x if bit == "1" else power * power
    return power


def _integer_power(x: Node, exponent: Node) -> Node:
    def step(power: Node, base: Node, left: Node) -> tuple[Node, list[Node]]:
        return left > 0, [ir.where(left & 1 > 0, power * base, power), base * base, left >> 1]

    power = loop([ir.const(1, x.dtype), x, exponent], step, trips=4)
    inverse = ir.where(ir.equal(abs(x), 1), ir.where(exponent & 1 > 0, x, 1), 0)
    return ir.where(exponent < 0, inverse, power)


@lowers(*both("pow"))
def _pow(b: Builder, x: Operand, exponent: Operand) -> Tensor:
    is_integer = not (b.dtype.is_float or b.dtype.is_complex)
    if isinstance(exponent, int | float) and exponent in _POWERS and not is_integer:
        return elementwise(b, _POWERS[exponent], x)
    if b.dtype.is_complex:  # an error in the logarithm grows with the exponent
        return elementwise(
            b, lambda *xs: ir.apply("pow", *(ir.cast(x, DType.C128) for x in xs)), x, exponent
        )
    if not is_integer:
        return elementwise(b, functools.partial(ir.apply, "pow"), x, exponent)
    if isinstance(exponent, int) and exponent >= 0:
        return elementwise(b, lambda x: _by_squaring(x, exponent), x)
    if not (
        isinstance(exponent, Tensor) or (isinstance(exponent, Index) and exponent.is_nonnegative)
    ):
        raise Unsupported("it raises integers to a scalar power that may be negative")
    return elementwise(b, _integer_power, x, exponent)


def _comparison(name: str, is_mirrored: bool = False) -> Callable[..., Tensor]:
    def lowering(b: Builder, x: Operand, y: Operand) -> Tensor:
        operands = (y, x) if is_mirrored else (x, y)
        common = common_dtype(x, y)
        return elementwise(b, functools.partial(ir.apply, name), *operands, common=common)

    return lowering


for _name in ("lt", "le", "eq", "ne"):
    lowers(*both(_name))(_comparison(_name))
lowers(*both("gt"))(_comparison("lt", is_mirrored=True))
lowers(*both("ge"))(_comparison("le", is_mirrored=True))


def _logic(name: str) -> Callable[..., Tensor]:
    return lambda b, *xs: b.result(
        lambda at: ir.apply(name, *(b.read(x, at, DType.BOOL) for x in xs))
    )


for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"logical_{_name}"))(_logic(_name))


def _test(function: Function) -> Callable[..., Tensor]:
    return lambda b, x: elementwise(b, function, x, common=x.dtype)


lowers(aten.isnan)(_test(ir.is_nan))
lowers(aten.isinf)(_test(is_infinite))
lowers(*both("signbit"))(_test(lambda x: as_bits(x) < 0))
register("copysign", copysign)


@lowers(aten.where.self, prims.where)
def _where(b: Builder, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return b.result(
        lambda at: ir.where(
            b.read(condition, at, DType.BOOL), b.read(x, at, b.dtype), b.read(y, at, b.dtype)
        )
    )


lowers(aten.masked_fill)(lambda b, x, mask, value: _where(b, mask, value, x))


@lowers(aten.clamp, aten.clamp_min)
def _clamp(b: Builder, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    limits = {name: v for name, v in (("maximum", min), ("minimum", max)) if v is not None}

    def function(x: Node, *bounds: Node) -> Node:
        for name, bound in zip(limits, bounds, strict=True):
            x = ir.apply(name, x, bound)
        return x

    return elementwise(b, function, x, *limits.values())


lowers(aten.clamp_max)(lambda b, x, max: _clamp(b, x, None, max))
lowers(aten.relu)(lambda b, x: _clamp(b, x, 0))


@lowers(
    aten.clone,
    aten._to_copy,
    aten.lift_fresh_copy,
    prims.clone,
    prims.convert_element_type,
)
def _copy(
    b: Builder, x: Tensor, *_: object, pin_memory: bool | None = None, **__: object
) -> Tensor:
    if x.device != b.device or pin_memory:
        raise Unsupported("it moves data between devices")
    return b.result(x.read)


lowers(aten.copy.default)(lambda b, _, source, non_blocking=False: _copy(b, source))
