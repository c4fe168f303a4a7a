"""Padding that reflects or repeats a tensor's edges, and its gradient."""

import functools
from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ZERO, Index
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.scatters import scatter
from loopfuse.lowering.tensor import Position, Tensor
from loopfuse.lowering.torch_internals import aten
from loopfuse.lowering.views import Size


def _source(
    at: Position, shape: Sequence[Index], padding: Sequence[Size], reflects: bool
) -> Position:
    """The element that a padded tensor has at `at`."""
    position = list(at)
    for dim, before in zip(reversed(range(len(shape))), padding[::2], strict=False):
        index, last = ir.position(at[dim] - before), ir.position(shape[dim] - 1, DType.I64)
        if reflects:
            index = last - abs(last - abs(index))
        clamped = ir.apply("maximum", ir.apply("minimum", index, last), 0)
        position[dim] = ir.lookup(clamped, shape[dim])
    return tuple(position)


def _pad(b: Builder, x: Tensor, padding: Sequence[Size], reflects: bool) -> Tensor:
    def body(at: Position) -> Node:
        # Along a row there are three pieces, none of which is a gather.
        outer, column = _source(at, x.shape, padding, reflects)[:-1], at[-1] - padding[0]
        last = x.shape[-1] - 1
        is_before, is_after = ir.less(column, 0), ir.less(last, column)
        if reflects:
            before, after = (
                x.read((*outer, -column), is_before),
                x.read((*outer, 2 * last - column), is_after),
            )
        else:
            before, after = x.read((*outer, ZERO)), x.read((*outer, last))
        inside = x.read((*outer, column), ~is_before & ~is_after)
        return ir.where(is_before, before, ir.where(is_after, after, inside))

    return b.result(body)


def _pad_backward(
    b: Builder, gradient: Tensor, x: Tensor, padding: Sequence[Size], reflects: bool
) -> Tensor:
    target = functools.partial(_source, shape=x.shape, padding=padding, reflects=reflects)
    return scatter(b, None, gradient.shape, target, gradient.read, "sum")


for _mode in ("reflection", "replication"):
    for _suffix, _lowering in (("", _pad), ("_backward", _pad_backward)):
        _operators = [getattr(aten, f"{_mode}_pad{n}d{_suffix}").default for n in (1, 2, 3)]
        lowers(*_operators)(functools.partial(_lowering, reflects=_mode == "reflection"))
