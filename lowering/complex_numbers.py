"""Operators that build complex numbers, take them apart, or see their memory as another type."""

import functools
import math

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import as_bits
from loopfuse.compiler.index import ONE, ZERO
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.pointwise import elementwise
from loopfuse.lowering.tensor import Position, Tensor
from loopfuse.lowering.torch_internals import aten, prims
from loopfuse.lowering.views import reinterpreted


@lowers(aten.complex.default)
def _complex(b: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    return elementwise(
        b, lambda *parts: ir.pack(b.dtype, *parts), real, imaginary, common=real.dtype
    )


@lowers(aten.polar.default)
def _polar(b: Builder, radius: Tensor, angle: Tensor) -> Tensor:
    def function(radius: Node, angle: Node) -> Node:
        return ir.pack(b.dtype, radius * ir.apply("cos", angle), radius * ir.apply("sin", angle))

    return elementwise(b, function, radius, angle, common=radius.dtype)


def conjugate(x: Node) -> Node:
    if not x.dtype.is_complex:
        return x
    real, imaginary = ir.unpack(x)
    return ir.pack(x.dtype, real, -imaginary)


lowers(aten._conj_physical.default, aten.conj_physical.default, prims.conj_physical)(
    lambda b, x: elementwise(b, conjugate, x)
)


@functools.cache
def _negative_zero_has_an_angle() -> bool:
    """It has in newer releases of PyTorch."""
    return bool(torch.tensor(-0.0, dtype=torch.float32, device="cpu").angle())


@lowers(aten.angle.default)
def _angle(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return b.result(lambda at: ir.apply("atan2", *reversed(ir.unpack(x.read(at)))))

    def function(x: Node) -> Node:
        is_negative = as_bits(x) < 0 if _negative_zero_has_an_angle() else x < 0
        return ir.where(ir.is_nan(x), x, ir.where(is_negative, ir.const(math.pi, x.dtype), 0))

    return elementwise(b, function, x)


@lowers(aten.view_as_real.default)
def _view_as_real(b: Builder, x: Tensor) -> Tensor:
    def body(at: Position) -> Node:
        return ir.where(ir.less(at[-1], 1), *ir.unpack(x.read(at[:-1])))

    return reinterpreted(b, x, body)


@lowers(aten.view_as_complex.default)
def _view_as_complex(b: Builder, x: Tensor) -> Tensor:
    dtype: DType = b.dtype
    return reinterpreted(b, x, lambda at: ir.pack(dtype, x.read((*at, ZERO)), x.read((*at, ONE))))
