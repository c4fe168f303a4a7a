"""The float32 functions whose form in libdevice is more than 3.5 ULP off.

A *pair* is a float and the small rest that it could not hold. Pairs stand in for float64, which
most GPUs run at a small fraction of their speed.
"""

import math
from collections.abc import Callable

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import (
    clamped,
    copysign,
    is_finite,
    is_infinite,
    polynomial,
    split_exponent,
    times_power_of_two,
)
from loopfuse.compiler.ir import Node, fma

type Pair = tuple[Node, Node]

_LN2 = 45426 / 2**16
"""So short that its product with any exponent is exact."""
_LN2_REST = math.log(2) - _LN2

_TWO_THIRDS = 11184811 / 2**24
_FAR = 110
"""The exponential of this overflows, and that of its negative is zero."""


def _sum(larger: Node, smaller: Node) -> Pair:
    total = larger + smaller
    return total, larger - total + smaller


def _product(x: Node, y: ir.Operand) -> Pair:
    product = x * y
    return product, fma(x, y, -product)


def _log(x: Node) -> Pair:
    """Of a positive, finite x, to about 34 bits."""
    mantissa, shift = split_exponent(x, math.sqrt(0.5))
    excess, exponent = mantissa - 1, ir.cast(shift, DType.F32)

    # log(1 + excess) = 2s + 2s^3/3 + 2s^5/5 + ..., for s = excess / (excess + 2)
    inverse = ir.apply("bounded_div", 1, excess + 2)
    s = excess * inverse
    s_rest = fma(-s, excess, fma(s, -2, excess)) * inverse
    square, square_rest = _product(s, s)
    cube, cube_rest = _product(square, s)
    cubic, rest = _product(cube, _TWO_THIRDS)
    rest = fma(fma(square_rest, s, cube_rest), _TWO_THIRDS, rest)
    rest = fma(s_rest, fma(square, 2, 2), rest)
    series = polynomial(square, [*(2 / n for n in (13, 11, 9, 7, 5)), 2 / 3 - _TWO_THIRDS])
    fraction, fraction_rest = _sum(s * 2, cubic)
    whole, whole_rest = _sum(exponent * _LN2, fraction)
    return _sum(
        whole, fma(exponent, _LN2_REST, fma(cube, series, rest) + fraction_rest + whole_rest)
    )


def _exp(x: Node, rest: Node) -> Node:
    rest = ir.where(abs(x) < _FAR, rest, 0)
    x = clamped(x, _FAR)
    doublings = ir.apply("nearbyint", x * (1 / math.log(2)))
    r, rest = _sum(fma(doublings, -_LN2, x), fma(doublings, -_LN2_REST, rest))
    line, line_rest = _sum(ir.const(1, DType.F32), r)
    curve = r * r * polynomial(r, [1 / math.factorial(n) for n in range(8, 1, -1)])
    result = line + fma(rest, line + curve, curve + line_rest)
    return times_power_of_two(result, ir.cast(doublings, DType.I32))


def _pow(x: Node, y: Node) -> Node:
    base = abs(x)
    log, log_rest = _log(base)
    log = ir.where(ir.equal(base, 0), -math.inf, ir.where(is_finite(base), log, base))
    exponent, rest = _product(log, y)
    size = _exp(exponent, fma(log_rest, y, rest))
    is_one = ir.equal(y, 0) | ir.equal(x, 1) | (ir.equal(base, 1) & is_infinite(y))
    size = ir.where(is_one, 1, size)
    is_whole, is_even = (ir.equal(ir.apply("trunc", y * (1 / n)) * n, y) for n in (1, 2))
    signed = ir.where(is_even, size, copysign(size, x))
    return ir.where(is_whole, signed, ir.where((x < 0) & is_finite(x), math.nan, size))


def _erfc(x: Node) -> Node:
    return ir.cast(ir.apply("erfc", ir.cast(x, DType.F64)), DType.F32)


FLOAT32_FUNCTIONS: dict[str, Callable[..., Node]] = {"pow": _pow, "erfc": _erfc}
