"""Quotients, remainders and common divisors, rounded as eager rounds them."""

import functools
import math
from collections.abc import Callable

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import copysign, rounded_to
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import loop
from loopfuse.lowering.builder import Builder, Operand, lowers
from loopfuse.lowering.pointwise import both, elementwise, factors_unrounded
from loopfuse.lowering.tensor import Tensor
from loopfuse.lowering.torch_internals import aten, prims


def _exact_reciprocal(node: Node) -> float | None:
    if isinstance(node, ir.Const) and abs(math.frexp(node.value)[0]) == 0.5:
        return 1 / node.value if 2**-100 < abs(node.value) < 2**100 else None
    return None


def _divide_integers(x: Node, y: Node, raises: bool) -> tuple[Node, Node]:
    """The truncated quotient and its remainder."""
    is_zero, is_minus_one = ir.equal(y, 0), ir.equal(y, -1)
    if isinstance(y, ir.Const) and y.value not in (0, -1):
        return ir.apply("quotient", x, y), ir.apply("remainder", x, y)
    safe = ir.where(is_zero | is_minus_one, 1, y)  # the lowest integer over -1 traps on x86
    if raises:
        safe = ir.require(safe, ~is_zero, ir.ZERO_DIVISOR)
    return ir.where(is_minus_one, -x, ir.apply("quotient", x, safe)), ir.apply("remainder", x, safe)


def _has_other_sign(rest: Node, divisor: Node) -> Node:
    return ir.apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


def floor_of_integers(x: Node, y: Node, raises: bool = False) -> Node:
    quotient, rest = _divide_integers(x, y, raises)
    return quotient - ir.cast(_has_other_sign(rest, y), x.dtype)


def _floor_of_floats(x: Node, y: Node, over_y: Callable[[Node], Node], steps: DType) -> Node:
    """Python's x // y. Flooring x / y would be wrong where that rounds up to an integer.

    Each step is rounded to the type `steps`.
    """
    rest = ir.apply("fmod", x, y)
    quotient = rounded_to(over_y(rounded_to(x - rest, steps)), steps)
    quotient = ir.where(_has_other_sign(rest, y), rounded_to(quotient - 1, steps), quotient)
    whole = ir.apply("floor", quotient)
    whole = ir.where(quotient - whole > 0.5, whole + 1, whole)
    whole = ir.where(ir.equal(quotient, 0), copysign(ir.const(0, x.dtype), over_y(x)), whole)
    return ir.where(ir.equal(y, 0), over_y(x), whole)


@lowers(aten.div, aten.true_divide)
def _div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Tensor:
    by_reciprocal = b.is_cuda and b.is_host_scalar(y) and b.dtype.is_float  # as eager does
    unrounded = factors_unrounded(b, x, y)
    steps = b.dtype.arithmetic if unrounded[1] else b.dtype

    def function(x: Node, divisor: Node) -> Node:
        def over_y(x: Node) -> Node:
            if (inverse := _exact_reciprocal(divisor)) is not None:
                return x * inverse
            if by_reciprocal and isinstance(y, int | float) and y:
                return x * (1 / y)
            if by_reciprocal:
                return x * ir.cast(1 / b.read(y, (), DType.F64), x.dtype)
            return x / divisor

        if not rounding_mode:
            return over_y(x)
        if x.dtype.is_float and rounding_mode == "floor":
            return _floor_of_floats(x, divisor, over_y, steps)
        if x.dtype.is_float:
            return ir.apply("trunc", rounded_to(over_y(x), steps))
        if rounding_mode == "floor":
            return floor_of_integers(x, divisor, raises=not b.is_cuda)
        return _divide_integers(x, divisor, raises=not b.is_cuda)[0]

    return elementwise(b, function, x, y, unrounded=unrounded)


lowers(aten.floor_divide)(lambda b, x, y: _div(b, x, y, "floor"))
lowers(prims.div)(
    lambda b, x, y: _div(b, x, y, None if b.dtype.is_float or b.dtype.is_complex else "trunc")
)


def _modulo(b: Builder, x: Operand, y: Operand, follows_divisor: bool) -> Tensor:
    def function(x: Node, y: Node) -> Node:
        is_float = x.dtype.is_float
        rest = ir.apply("fmod", x, y) if is_float else _divide_integers(x, y, not b.is_cuda)[1]
        return ir.where(_has_other_sign(rest, y), rest + y, rest) if follows_divisor else rest

    return elementwise(b, function, x, y)


lowers(*both("fmod"))(functools.partial(_modulo, follows_divisor=False))
lowers(*both("remainder"))(functools.partial(_modulo, follows_divisor=True))


def _euclid(x: Node, y: Node, dtype: DType) -> Node:
    def step(larger: Node, smaller: Node) -> tuple[Node, list[Node]]:
        return ir.apply("ne", smaller, 0), [smaller, _divide_integers(larger, smaller, False)[1]]

    return loop([rounded_to(abs(y), dtype), rounded_to(abs(x), dtype)], step, trips=12)


@lowers(*both("gcd"))
def _gcd(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(b, functools.partial(_euclid, dtype=b.dtype), x, y)


@lowers(aten.lcm)
def _lcm(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(
        b, lambda x, y: abs(_divide_integers(x, _euclid(x, y, b.dtype), False)[0] * y), x, y
    )
