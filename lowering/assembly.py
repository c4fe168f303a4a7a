"""Operators that put a result together from pieces. Each piece is a masked load."""

from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.index import ZERO, Index, as_index
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, Scalar, lowers
from loopfuse.lowering.tensor import Position, Tensor, Unsupported, replaced
from loopfuse.lowering.torch_internals import aten, prims
from loopfuse.lowering.views import Size, from_start

MAX_PIECES = 16
"""Each element tests every piece, so past this many ATen's copies are faster."""


@lowers(aten.cat.default, prims.cat)
def _cat(b: Builder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [x for x in tensors if ZERO not in x.shape]
    if len(pieces) > MAX_PIECES:
        raise Unsupported(f"it joins more than {MAX_PIECES} tensors")
    dim = pieces[0].dim(dim)

    def body(at: Position) -> Node:
        start, choices = ZERO, []
        has_begun: Node = ir.TRUE
        for count, piece in enumerate(pieces, 1):
            stop = start + piece.shape[dim]
            has_not_ended = ir.TRUE if count == len(pieces) else ir.less(at[dim], stop)
            value = piece.read(replaced(at, dim, at[dim] - start), has_begun & has_not_ended)
            choices.append((has_not_ended, ir.cast(value, b.dtype)))
            start, has_begun = stop, ~has_not_ended
        result = choices[-1][1]
        for condition, value in reversed(choices[:-1]):
            result = ir.where(condition, value, result)
        return result

    return b.result(body)


@lowers(aten.constant_pad_nd.default)
def _pad(b: Builder, x: Tensor, padding: Sequence[Size], value: Scalar = 0) -> Tensor:
    def body(at: Position) -> Node:
        inside: Node = ir.TRUE
        for dim, before in zip(reversed(range(x.rank)), padding[::2], strict=False):
            at = replaced(at, dim, at[dim] - before)
            inside &= ir.within(at[dim], 0, x.shape[dim])
        return ir.where(inside, x.read(at, inside), b.read(value, (), b.dtype))

    return b.result(body)


def _embed(
    b: Builder, base: Tensor, piece: Tensor, at: Position, inner: Position, inside: Node
) -> Node:
    return ir.where(inside, ir.cast(piece.read(inner, inside), b.dtype), base.read(at))


@lowers(aten.slice_scatter.default)
def _slice_scatter(
    b: Builder,
    base: Tensor,
    piece: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: object = None,
    step: Size = 1,
) -> Tensor:
    dim = base.dim(dim)
    first, stride = from_start(b, start, base.shape[dim]), as_index(step)

    def body(at: Position) -> Node:
        offset: Index = at[dim] - first
        inside = ir.within(offset, 0, piece.shape[dim] * stride) & ir.less(offset % stride, 1)
        return _embed(b, base, piece, at, replaced(at, dim, offset // stride), inside)

    return b.result(body)


@lowers(aten.select_scatter.default)
def _select_scatter(b: Builder, base: Tensor, piece: Tensor, dim: int, index: Size) -> Tensor:
    dim = base.dim(dim)
    chosen = from_start(b, index, base.shape[dim])
    return b.result(
        lambda at: _embed(
            b, base, piece, at, (*at[:dim], *at[dim + 1 :]), ir.within(at[dim], chosen, chosen + 1)
        )
    )


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(
    b: Builder, base: Tensor, piece: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    first, second = base.dim(dim1), base.dim(dim2)

    def body(at: Position) -> Node:
        others = [index for dim, index in enumerate(at) if dim not in (first, second)]
        inside = ir.within(at[second] - at[first], offset, offset + 1)
        return _embed(b, base, piece, at, (*others, at[first] - max(-offset, 0)), inside)

    return b.result(body)


@lowers(aten.flip.default, prims.rev)
def _flip(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {x.dim(dim) for dim in dims}
    return b.result(
        lambda at: x.read([x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)])
    )


@lowers(aten.repeat.default)
def _repeat(b: Builder, x: Tensor, _: object) -> Tensor:
    return b.result(
        lambda at: x.read([i % n for i, n in zip(at[len(at) - x.rank :], x.shape, strict=True)])
    )
