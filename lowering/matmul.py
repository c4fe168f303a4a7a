"""Matrix products, and the choice between generating one and leaving it to the library."""

import itertools
from collections.abc import Callable, Sequence

import torch

from loopfuse.compiler import ir, products
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import axes_of, coordinates
from loopfuse.compiler.index import ZERO, Index, as_index, dense_strides, product, volume
from loopfuse.lowering.builder import Builder, Scalar, lowers
from loopfuse.lowering.libraries import NO_LOWERING
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

Factors = Callable[[Position, Position], tuple[ir.Node, ir.Node]]
"""The two elements to multiply, for a position of the result and a position in the sum."""

FEW_ROWS = 16
"""Up to this many, a product is bound by memory, and a matrix unit gains nothing."""

SHALLOW, TINY = 2, 256
"""Plain loops do a product of at most this depth, or of this many multiplications in a batch."""

THIN = 8
"""They also do one whose depth and shorter side are both at most this, such as points' rotation."""

UNROLLED_DEPTH = 49

_MATRIX_UNITS = {
    DType.BF16: ("amx_bf16", "bf16", "sve_bf16"),
    DType.F16: ("amx_fp16",),
}


def _check_template(b: Builder, x: Tensor, y: Tensor) -> None:
    """Triton's own product is used only where autotuning finds it faster."""
    wins, traced = b.settings.template_wins, [t for t in (x.traced, y.traced) if t is not None]
    is_plain = x.dtype is y.dtype is b.dtype and b.dtype in (DType.F16, DType.BF16, DType.F32)
    if not (wins and is_plain and len(traced) == 2) or ZERO in x.shape:
        raise Unsupported(NO_LOWERING)
    if torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic algorithms are on, and a choice by timing may not repeat")
    if not all(map(b.sizes.is_backed, (*x.shape, *y.shape))):
        raise Unsupported("its sizes depend on data, so it cannot be timed")
    if not wins(traced, not b.feeds_aten):
        raise Unsupported("it was measured to be the faster")


def check_generated(b: Builder, rows: Index, *operands: Tensor) -> None:
    """Leaves a product to the library where that is the faster, or the only way."""
    dtype = operands[0].dtype
    if not b.is_cpp or not dtype.is_float or dtype.is_packed:
        raise Unsupported(NO_LOWERING)
    if any(x.dtype is not b.dtype or ZERO in x.shape for x in operands):
        raise Unsupported("its operands are empty, or of several types")
    has = torch.cpu.get_capabilities()
    if b.hint(rows) > FEW_ROWS and any(map(has.get, _MATRIX_UNITS.get(dtype, ()))):
        raise Unsupported("only the library uses this processor's matrix unit")


def contract(
    b: Builder,
    shape: Sequence[Index],
    depth: Sequence[Index],
    factors: Factors,
    strides: Sequence[Index] | None = None,
    is_plain: bool = False,
) -> Tensor:
    """For each position in `shape`, a sum of products over `depth`, which is not rounded."""
    at, steps = coordinates(shape), coordinates(depth, "r")
    left, right = factors(at, steps)
    sides, terms = (volume(left.axes - right.axes), volume(right.axes - left.axes)), product(depth)
    is_plain |= terms.is_below(SHALLOW + 1) or (product(sides) * terms).is_below(TINY + 1)
    is_plain |= terms.is_below(THIN + 1) and any(side.is_below(THIN + 1) for side in sides)
    if not is_plain and left.axes != right.axes:
        body = products.dot(left, right, axes_of(steps))
        return b.temporary(shape, body, strides or dense_strides(shape))

    def term(at: Position) -> ir.Node:
        x, y = factors(at[: len(shape)], at[len(shape) :])
        return ir.cast(x, x.dtype.arithmetic) * ir.cast(y, y.dtype.arithmetic)

    dims = range(len(shape), len(shape) + len(depth))
    if (product(depth).constant or UNROLLED_DEPTH + 1) > UNROLLED_DEPTH:
        return b.reduce("sum", (*shape, *depth), dims, term).without(dims)
    total: ir.Node = ir.const(0, left.dtype.arithmetic)
    for step in itertools.product(*(map(as_index, range(n.constant or 0)) for n in depth)):
        x, y = (ir.cast(each, total.dtype) for each in factors(at, step))
        total = ir.fma(x, y, total)
    return b.temporary(shape, total)


def _matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if b.is_cpp:
        check_generated(b, min(b.shape[-2:], key=b.hint), x, y)
    else:
        _check_template(b, x, y)

    def factors(at: Position, step: Position) -> tuple[ir.Node, ir.Node]:
        return x.read((*at[:-1], *step)), y.read((*at[:-2], *step, at[-1]))

    return contract(b, b.shape, x.shape[-1:], factors)


@lowers(aten.mm.default, aten.bmm.default)
def _mm(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.result(_matmul(b, x, y).read)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    b: Builder, bias: Tensor, x: Tensor, y: Tensor, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float) and alpha):
        raise Unsupported("its factors are not plain numbers")
    total = _matmul(b, x, y)

    def body(at: Position) -> ir.Node:
        value = total.read(at) if alpha == 1 else total.read(at) * alpha
        addend = b.read(bias, at, total.dtype)
        return value + (addend if beta == 1 else addend * beta) if beta else value

    return b.result(body)
