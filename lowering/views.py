"""Views, as maps between positions. Only one that changes the dtype adds a stage."""

from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import coordinates
from loopfuse.compiler.index import ONE, ZERO, Index, as_index, dot, flatten, product, unflatten
from loopfuse.lowering.builder import Body, Builder, lowers
from loopfuse.lowering.tensor import Position, Tensor, Unsupported, replaced
from loopfuse.lowering.torch_internals import aten, prims, storage_identity

Size = int | Index


@lowers(aten.alias, aten.detach, aten.lift_fresh, aten.expand, prims.view_of)
def _broadcast(b: Builder, x: Tensor, *_: object, **__: object) -> Tensor:
    return x.viewed(b.shape, coordinates(b.shape))


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(b: Builder, x: Tensor, _: object, dims: Sequence[int]) -> Tensor:
    at = coordinates(b.shape)
    return x.viewed(b.shape, [at[dim] for dim in dims])


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias,
    aten.squeeze,
    aten.unsqueeze,
    prims.squeeze,
    prims.split_dim,
    prims.collapse_view,
)
def _reshape(b: Builder, x: Tensor, *_: object) -> Tensor:
    """Only the dimensions that are split or joined with each other meet in one index."""
    shape, at = b.shape, coordinates(b.shape)
    position: list[Index] = []
    old = new = 0  # where the open run of dimensions starts
    for stop in range(1, x.rank + 1):
        elements = product(x.shape[old:stop])
        ends = [end for end in range(new, len(shape) + 1) if product(shape[new:end]) is elements]
        if ends or stop == x.rank:
            end = ends[0] if ends else len(shape)
            position += unflatten(flatten(at[new:end], shape[new:end]), x.shape[old:stop])
            old, new = stop, end
    return x.viewed(shape, position)


@lowers(aten.permute, prims.transpose)
def _permute(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    order, at = [x.dim(dim) for dim in dims], coordinates(b.shape)
    return x.viewed(b.shape, [at[order.index(dim)] for dim in range(x.rank)])


@lowers(aten.transpose.int, aten.t)
def _transpose(b: Builder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return _permute(b, x, [swap.get(dim, dim) for dim in range(x.rank)])


def from_start(b: Builder, index: Size | None, size: Index) -> Index:
    """A slice's start or an element's index, counted from the start of its dimension."""
    start = as_index(index or 0)
    if not isinstance(index, Index) or b.sizes.is_backed(index):
        # Tracing has guarded on each of these comparisons.
        start = start + size if b.hint(start) < 0 else start
        if b.sizes.is_backed(size):
            return ZERO if b.hint(start) < 0 else start
    if not start.is_nonnegative:
        raise Unsupported("the sign of an index depends on data")
    return start


@lowers(aten.slice.Tensor)
def _slice(
    b: Builder, x: Tensor, dim: int = 0, start: Size | None = None, _: object = None, step: Size = 1
) -> Tensor:
    dim, at = x.dim(dim), coordinates(b.shape)
    index = from_start(b, start, x.shape[dim]) + at[dim] * step
    return x.viewed(b.shape, replaced(at, dim, index))


@lowers(aten.select.int)
def _select(b: Builder, x: Tensor, dim: int, index: Size) -> Tensor:
    dim, at = x.dim(dim), coordinates(b.shape)
    return x.viewed(b.shape, (*at[:dim], from_start(b, index, x.shape[dim]), *at[dim:]))


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def _split(b: Builder, x: Tensor, _: object, dim: int = 0) -> list[Tensor]:
    dim, start, pieces = x.dim(dim), ZERO, []
    for traced in b.traced:
        shape = b.sizes.indices(traced.shape)
        at = coordinates(shape)
        pieces.append(x.viewed(shape, replaced(at, dim, at[dim] + start)))
        start += shape[dim]
    return pieces


@lowers(aten.unbind.int)
def _unbind(b: Builder, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(b, x, dim, index) for index in range(len(b.traced))]


@lowers(aten.diagonal.default)
def _diagonal(b: Builder, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    *others, along = coordinates(b.shape)
    moved = {x.dim(dim1): along + max(-offset, 0), x.dim(dim2): along + max(offset, 0)}
    rest = iter(others)
    return x.viewed(b.shape, [moved[d] if d in moved else next(rest) for d in range(x.rank)])


@lowers(aten.unfold)
def _unfold(b: Builder, x: Tensor, dim: int, _: Size, step: Size) -> Tensor:
    *at, within = coordinates(b.shape)
    dim = x.dim(dim)
    return x.viewed(b.shape, replaced(at, dim, at[dim] * step + within) if at else ())


def position_in_memory(b: Builder, buffer: Buffer, address: Index) -> Position:
    """The element of a buffer with no gaps that lies `address` elements from its first."""
    if b.slack(buffer) or not (address.is_nonnegative and address.is_below(product(buffer.shape))):
        raise Unsupported("it may reach memory outside its operand")
    order = sorted(range(len(buffer.shape)), key=lambda dim: -b.hint(buffer.strides[dim]))
    order = [dim for dim in order if buffer.shape[dim] is not ONE]
    digits = dict(zip(order, unflatten(address, [buffer.shape[d] for d in order]), strict=True))
    return tuple(digits.get(dim, ZERO) for dim in range(len(buffer.shape)))


@lowers(aten.as_strided.default, prims.as_strided)
def _as_strided(b: Builder, x: Tensor, *_: object) -> Tensor:
    base = b.traced_buffers[x.buffer]
    address = dot(coordinates(b.shape), b.sizes.indices(b.traced.stride()))
    address += b.sizes.index(b.traced.storage_offset()) - b.sizes.index(base.storage_offset())
    return Tensor(x.buffer, b.shape, position_in_memory(b, x.buffer, address))


def reinterpreted(b: Builder, x: Tensor, body: Body) -> Tensor:
    """A view as another dtype. As a copy it fuses, so it is one where nobody can tell."""
    is_shared = b.exposed[storage_identity(b.traced)] > 1 or b.calls_mutating_operators
    if is_shared or b.keeps_storage_exact or b.feeds_aten:
        raise Unsupported("it is a view of memory as another dtype")
    return b.result(body)


@lowers(aten.view.dtype)
def _view_as_dtype(b: Builder, x: Tensor, _: object) -> Tensor:
    pair = {x.dtype, b.dtype}
    if pair in ({DType.I32, DType.F32}, {DType.I64, DType.F64}):
        return reinterpreted(b, x, lambda at: ir.bitcast(x.read(at), b.dtype))
    if x.dtype.is_packed and b.dtype is DType.U8 is x.dtype.part:
        return reinterpreted(b, x, lambda at: ir.unpack(x.read(at))[0])
    if b.dtype.is_packed and x.dtype is DType.U8 is b.dtype.part:
        return reinterpreted(b, x, lambda at: ir.pack(b.dtype, x.read(at)))
    raise Unsupported("it is a view of memory as another dtype")
