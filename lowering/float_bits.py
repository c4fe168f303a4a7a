"""Operators on a float's exponent and last place."""

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import (
    as_bits,
    clamped,
    copysign,
    fraction_and_bias,
    is_finite,
    is_infinite,
    split_exponent,
    times_power_of_two,
)
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.pointwise import both, elementwise
from loopfuse.lowering.tensor import Position, Tensor
from loopfuse.lowering.torch_internals import aten


def _mantissa_and_exponent(x: Node) -> tuple[Node, Node]:
    mantissa, exponent = split_exponent(x, 0.5)
    is_ordinary = is_finite(x) & (abs(x) > 0)
    return ir.where(is_ordinary, mantissa, x), ir.where(is_ordinary, exponent, 0)


@lowers(aten.frexp.Tensor)
def _frexp(b: Builder, x: Tensor) -> list[Tensor]:
    def result(which: int) -> Tensor:
        return b.result(
            lambda at: _mantissa_and_exponent(b.read(x, at, x.dtype.arithmetic))[which], which
        )

    return [result(0), result(1)]


@lowers(*both("nextafter"))
def _nextafter(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    own = torch.finfo(b.first_result.dtype)
    wide = torch.finfo(getattr(torch, b.dtype.arithmetic.value))
    last_place, tiny = int(own.eps / wide.eps), own.smallest_normal * own.eps

    def function(x: Node, y: Node) -> Node:
        grows = (y > x) ^ (x < 0)
        bits = as_bits(x)
        stepped = ir.bitcast(ir.where(grows, bits + last_place, bits - last_place), x.dtype)
        if b.dtype is DType.F16:  # whose subnormals and infinity lie elsewhere in a float32
            evenly = copysign(ir.where(grows, abs(x) + tiny, abs(x) - tiny), x)
            stepped = ir.where(abs(x) <= own.smallest_normal, evenly, stepped)
            stepped = ir.where(is_infinite(x), copysign(ir.const(own.max, x.dtype), x), stepped)
        stepped = ir.where(ir.equal(x, 0), copysign(ir.const(tiny, x.dtype), y), stepped)
        return ir.where(ir.is_nan(x) | ir.is_nan(y), x + y, ir.where(ir.equal(x, y), y, stepped))

    return elementwise(b, function, x, y)


@lowers(aten.ldexp.Tensor)
def _ldexp(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    """For integer exponents, whose power of two may itself be out of range."""
    dtype = b.dtype.arithmetic
    fraction, bias = fraction_and_bias(dtype)

    def body(at: Position) -> Node:
        mantissa, own = _mantissa_and_exponent(b.read(x, at, dtype))
        added = clamped(b.read(exponent, at, DType.I64), 4 * bias)
        total = clamped(own + ir.cast(added, own.dtype), bias + 2 * fraction)
        return times_power_of_two(mantissa, total)

    return b.result(body)
