"""Small pieces of floating-point arithmetic that several families of operators share."""

import math
from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.ir import Node


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The coefficients run from the highest degree down."""
    total: Node = ir.const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = ir.fma(total, x, coefficient)
    return total


def as_bits(x: Node) -> Node:
    integer = DType.I32 if x.dtype.itemsize == 4 else DType.I64
    return ir.bitcast(x, integer) if x.dtype.is_float else x


def copysign(x: Node, sign: Node) -> Node:
    bits = as_bits(abs(x))
    return ir.bitcast(bits | (as_bits(sign) & bits.dtype.lowest), x.dtype)


def is_infinite(x: Node) -> Node:
    if x.dtype.is_complex:
        real, imaginary = ir.unpack(x)
        return is_infinite(real) | is_infinite(imaginary)
    return ir.equal(abs(x), math.inf) if x.dtype.is_float else ir.FALSE


def is_finite(x: Node) -> Node:
    return abs(x) < math.inf


def rounded_to(x: Node, dtype: DType) -> Node:
    """`x` with the value that `dtype` would hold, in its own type."""
    return ir.cast(ir.cast(x, dtype), x.dtype)


def clamped(x: Node, limit: int) -> Node:
    return ir.apply("maximum", ir.apply("minimum", x, limit), -limit)


def fraction_and_bias(dtype: DType) -> tuple[int, int]:
    return (23, 127) if dtype is DType.F32 else (52, 1023)


def split_exponent(x: Node, least: float) -> tuple[Node, Node]:
    """A mantissa from `least` up to twice that in size, and its exponent. `x` is finite, not 0."""
    fraction, bias = fraction_and_bias(x.dtype)
    is_subnormal = abs(x) < 2.0 ** (1 - bias)
    normal = ir.where(is_subnormal, x * 2.0**64, x)
    exponent = as_bits(abs(normal)) - as_bits(ir.const(least, x.dtype)) >> fraction
    mantissa = ir.bitcast(as_bits(normal) - (exponent << fraction), x.dtype)
    return mantissa, ir.where(is_subnormal, exponent - 64, exponent)


def times_power_of_two(mantissa: Node, exponent: Node) -> Node:
    """In two steps, as the power itself may be out of range. Only the second product rounds."""
    fraction, bias = fraction_and_bias(mantissa.dtype)
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        mantissa *= ir.bitcast(half + bias << fraction, mantissa.dtype)
    return mantissa
