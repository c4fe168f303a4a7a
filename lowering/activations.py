"""Activations whose reference definitions cost far more than their accuracy needs."""

import math

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import polynomial
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.pointwise import elementwise
from loopfuse.lowering.tensor import Tensor
from loopfuse.lowering.torch_internals import aten

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715

_NORMAL_TAIL_END = 6.0
_NORMAL_TAIL = (
    -8.71786995e-07,
    1.46958955e-05,
    -7.29153617e-05,
    -0.000218639922,
    0.00503888587,
    -0.0364715979,
    -0.318276614,
    -0.797887206,
)
"""P, highest degree first, such that the normal cdf at -x is exp(x P(x)) / 2 within 3e-8."""


def _logistic(x: Node) -> Node:
    """Within a few ULP of 1, which is what a product with it needs."""
    small = ir.apply("decay", -ir.apply("abs", x))
    return ir.apply("bounded_div", ir.where(x < 0, small, 1), small + 1)


def _normal_cdf(x: Node) -> Node:
    if x.dtype is DType.F64:
        return (ir.apply("erf", x * math.sqrt(0.5)) + 1) * 0.5
    distance = ir.apply("abs", x)
    tail = ir.apply("decay", polynomial(distance, _NORMAL_TAIL) * distance) * 0.5
    tail = ir.where(distance > _NORMAL_TAIL_END, 0, tail)
    return ir.where(x < 0, tail, ir.apply("sub", 1, tail))


def _gelu_gate(x: Node, approximate: str) -> Node:
    if approximate == "none":
        return _normal_cdf(x)
    # (1 + tanh(u)) / 2 is the logistic function of 2u.
    return _logistic(x * ir.apply("fma", x * x, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE))


@lowers(aten.sigmoid)
def _sigmoid(b: Builder, x: Tensor) -> Tensor:
    if b.dtype.is_half:
        return elementwise(b, _logistic, x)
    return elementwise(b, lambda x: ir.apply("approximate_div", 1, ir.apply("exp", -x) + 1), x)


@lowers(aten.silu)
def _silu(b: Builder, x: Tensor) -> Tensor:
    return elementwise(b, lambda x: x * _logistic(x), x)


@lowers(aten.silu_backward)
def _silu_backward(b: Builder, gradient: Tensor, x: Tensor) -> Tensor:
    def function(gradient: Node, x: Node) -> Node:
        gate = _logistic(x)
        return gradient * gate * ir.fma(x, 1 - gate, 1)

    return elementwise(b, function, gradient, x)


@lowers(aten.gelu)
def _gelu(b: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    return elementwise(b, lambda x: x * _gelu_gate(x, approximate), x)


@lowers(aten.gelu_backward)
def _gelu_backward(b: Builder, gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    def function(gradient: Node, x: Node) -> Node:
        gate = _gelu_gate(x, approximate)
        if approximate == "none":
            slope = ir.apply("decay", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        else:
            inner = ir.apply("fma", x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)
            slope = gate * ir.apply("sub", 1, gate) * inner
        return gradient * ir.apply("fma", x, slope, gate)

    return elementwise(b, function, gradient, x)
