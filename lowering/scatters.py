"""Writes to places that data chooses. A bad index raises, and never reaches memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import Stage, axes_of, coordinates
from loopfuse.compiler.index import ONE, ZERO, Index, as_index, dot, product
from loopfuse.compiler.ir import Node
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.lowering.builder import Body, Builder, Operand, Scalar, lowers
from loopfuse.lowering.division import floor_of_integers
from loopfuse.lowering.indexing import AdvancedIndex, Indices, checked_once, with_checks
from loopfuse.lowering.tensor import Position, Tensor, Unsupported, replaced
from loopfuse.lowering.torch_internals import aten
from loopfuse.lowering.views import Size, position_in_memory

Target = Callable[[Position], Position]

_MERGES = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
"""The kinds of reduction that PyTorch has other names for."""


def _write(
    b: Builder,
    start: Buffer,
    shape: Sequence[Index],
    target: Target,
    body: Body,
    merges: str | None,
) -> Buffer:
    """What `start` becomes when `body` is written at `target`, for each point of `shape`."""
    if b.is_cuda and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic algorithms are on")
    buffer, at = replace(start, name=b.fresh(), overwrites=start), coordinates(shape)
    if start in b.traced_buffers:
        b.traced_buffers[buffer] = b.traced_buffers[start]
    looked_up = target(at)
    position = looked_up[: len(start.shape)]
    value = with_checks(ir.cast(body(at), start.dtype), looked_up, [start.address(position)])
    b.add(Stage(buffer, axes_of(at), position, value, (b.origin,), is_scatter=True, merges=merges))
    return buffer


def scatter(
    b: Builder,
    base: Tensor | None,
    shape: Sequence[Index],
    target: Target,
    source: Body,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """The result: `base`, or zeros, with `source` put or merged in at each point of `shape`."""
    initial: Body = base.read if base else lambda _: ir.number(0, b.dtype)
    if ZERO in shape:
        return b.result(initial)
    merges = "sum" if reduce == "mean" else reduce and _MERGES.get(reduce, reduce)
    if merges and b.dtype.is_packed and not (b.dtype.is_complex and reduce in ("add", "sum")):
        raise Unsupported(f"it merges elements of {b.dtype.value}")

    # Merges are atomic on a GPU, which takes 32 bits or more.
    dtype, everywhere = b.dtype.arithmetic if merges else b.dtype, coordinates(b.shape)
    if dtype is not b.dtype:
        buffer = b.temporary(b.shape, ir.cast(initial(everywhere), dtype)).buffer
    elif base and b.may_overwrite is base.buffer and b.slack(base.buffer) >= 0:
        buffer = base.buffer
    else:
        buffer = b.result(initial, is_private=True).buffer
    if merges and not include_self:
        neutral = ir.number(REDUCTIONS[merges].neutral(dtype)[0], dtype)
        buffer = _write(b, buffer, shape, target, lambda _: neutral, None)
    merged = Tensor.whole(_write(b, buffer, shape, target, source, merges), b.traced)
    if reduce != "mean":
        return merged if dtype is b.dtype else b.result(merged.read)

    counts = b.temporary(b.shape, ir.const(include_self, dtype)).buffer
    counts = _write(b, counts, shape, target, lambda _: ir.const(1, dtype), "sum")
    total = merged.read(everywhere)
    count = ir.apply("maximum", Tensor.whole(counts).read(everywhere), 1)
    if dtype.is_float:
        return b.result(lambda _: total / count)
    return b.result(lambda _: floor_of_integers(ir.cast(ir.cast(total, b.dtype), dtype), count))


def _reader(b: Builder, source: Operand) -> Body:
    return lambda at: b.read(source, at, b.dtype)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    b: Builder, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False
) -> Tensor:
    first, (mask, *others) = next(
        (dim, indices[dim:]) for dim, index in enumerate(indices) if index is not None
    )
    # Values that are the same for every place that a mask selects need no count of those places.
    spare = values.rank - (x.rank - first - mask.rank) if mask else 0
    is_uniform = product(values.shape[: max(spare, 0)]) is ONE
    if mask and mask.dtype is DType.BOOL and is_uniform and not any(others):

        def masked(at: Position) -> Node:
            old, new = x.read(at), b.read(values, (ZERO,) * values.rank + at, b.dtype)
            if accumulate:
                wide = b.dtype.arithmetic
                new = ir.cast(ir.cast(old, wide) + ir.cast(new, wide), b.dtype)
            return ir.where(mask.read(at[: first + mask.rank]), new, old)

        return b.result(masked)
    advanced = AdvancedIndex(b, x, indices)
    if values.rank > len(advanced.shape):
        raise Unsupported("its values have more dimensions than what they replace")
    reduce = "sum" if accumulate else None
    return scatter(b, x, advanced.shape, advanced.locate, _reader(b, values), reduce)


@lowers(aten.scatter, aten.scatter_reduce.two)
def _scatter_along(
    b: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    def target(at: Position) -> Position:
        chosen = checked_once(b, index, at, x.at_least_1d().shape[dim], ir.BAD_GATHER)
        return replaced(at, x.dim(dim), chosen)

    shape = index.at_least_1d().shape
    return scatter(b, x, shape, target, _reader(b, source), reduce, include_self)


lowers(aten.scatter_add.default)(functools.partial(_scatter_along, reduce="sum"))


def _scatter_slices(
    b: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
    alpha: Scalar = 1,
    wraps: bool = False,
) -> Tensor:
    """Whole slices along `dim`, one for each entry of `index`."""
    dim, sizes = x.dim(dim), x.at_least_1d().shape
    if isinstance(source, Tensor) and source.rank not in (0, len(sizes)):
        raise Unsupported("its operands differ in rank")

    def target(at: Position) -> Position:
        return replaced(
            at, dim, checked_once(b, index, (at[dim],), sizes[dim], ir.BAD_INDEX, wraps)
        )

    def scaled(at: Position) -> Node:
        value, factor = (
            ir.cast(b.read(v, at, b.dtype), b.dtype.arithmetic) for v in (source, alpha)
        )
        return value * factor

    shape = replaced(sizes, dim, index.at_least_1d().shape[0])
    body = _reader(b, source) if alpha == 1 else scaled
    return scatter(b, x, shape, target, body, reduce, include_self)


lowers(aten.index_copy.default, aten.index_reduce.default)(_scatter_slices)
lowers(aten.index_add.default)(functools.partial(_scatter_slices, reduce="sum"))
lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)(
    functools.partial(_scatter_slices, wraps=True)
)


@lowers(aten.as_strided_scatter.default)
def _as_strided_scatter(
    b: Builder,
    x: Tensor,
    piece: Tensor,
    _: object,
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Tensor:
    def target(at: Position) -> Position:
        address = dot(at, list(map(as_index, strides))) + (offset or 0)
        return position_in_memory(b, b.buffer_like(b.traced), address)

    assert x.traced is not None
    if x.traced.storage_offset() != 0 or x.traced.stride() != b.traced.stride():
        raise Unsupported("it counts from the start of its operand's memory")
    b.may_overwrite = None
    return scatter(b, x, piece.shape, target, _reader(b, piece))
