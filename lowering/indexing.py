"""Gathers. Every index is checked, and a bad one never reaches memory."""

from collections.abc import Callable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import coordinates
from loopfuse.compiler.index import ONE, ZERO, Index, product, unflatten
from loopfuse.compiler.ir import Fault, Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.tensor import Position, Tensor, Unsupported, replaced
from loopfuse.lowering.torch_internals import aten

Indices = Sequence[Tensor | None]


def _in_range(value: Node, size: Index, fault: Fault, wraps: bool) -> Node:
    if not ZERO.is_below(size):
        raise Unsupported("it indexes a dimension that may be empty")
    value, limit = ir.cast(value, DType.I64), ir.position(size)
    if wraps:
        value = ir.where(value < 0, value + limit, value)
    is_valid = ir.apply("below", value, limit)
    return ir.require(ir.where(is_valid, value, 0), is_valid, fault)


def checked(value: Node, size: Index, fault: Fault, wraps: bool = False) -> Index:
    """`value` as an index into `size` elements. A bad one raises, and stands as 0 meanwhile."""
    return ir.lookup(_in_range(value, size, fault, wraps), size)


def checked_once(
    b: Builder, index: Tensor, at: Position, size: Index, fault: Fault, wraps: bool = False
) -> Index:
    """As a stage, indices may be checked and narrowed ahead: for many elements, or for a write."""
    if b.is_host_scalar(index):
        return checked(b.read(index, (), DType.I64), size, fault, wraps)
    value = _in_range(index.read(coordinates(index.shape)), size, fault, wraps)
    value = ir.cast(value, DType.I32) if size.is_below(2**31) else value
    if (key := (value, index.shape)) not in b.computed:
        b.computed[key] = b.temporary(index.shape, value).buffer
    return ir.lookup(Tensor.whole(b.computed[key]).read(at), size)


def with_checks(value: Node, looked_up: Sequence[Index], used: Sequence[Index]) -> Node:
    """A dimension of size 1 drops its index from those `used`. Its check must still happen."""
    kept = {atom for index in used for atom in index.all_atoms()}
    for atom in (atom for index in looked_up for atom in index.all_atoms() if atom not in kept):
        if isinstance(atom, ir.Lookup):
            value = ir.require(value, atom.node >= 0, ir.BAD_INDEX)
    return value


def _read_checked(x: Tensor, position: Position, looked_up: Sequence[Index]) -> Node:
    return with_checks(x.read(position), looked_up, x.locate(position))


@lowers(aten.embedding.default)
def _embedding(b: Builder, weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    def body(at: Position) -> Node:
        row = checked(indices.read(at[:-1]), weight.shape[0], ir.BAD_INDEX)
        return _read_checked(weight, (row, at[-1]), [row])

    return b.result(body)


def _along(b: Builder, x: Tensor, dim: int, choose: Callable[[Position, Index], Index]) -> Tensor:
    x = x.at_least_1d()

    def body(at: Position) -> Node:
        at = at or (ZERO,)
        chosen = choose(at, x.shape[dim])
        return _read_checked(x, replaced(at, x.dim(dim), chosen), [chosen])

    return b.result(body)


@lowers(aten.gather.default)
def _gather(b: Builder, x: Tensor, dim: int, index: Tensor, **_: object) -> Tensor:
    return _along(b, x, dim, lambda at, size: checked(index.read(at), size, ir.BAD_GATHER))


@lowers(aten.index_select.default)
def _index_select(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _along(
        b, x, dim, lambda at, size: checked_once(b, index, (at[dim],), size, ir.BAD_INDEX)
    )


class AdvancedIndex:
    """`x[indices]`. The indexed dimensions give way to the indices' broadcast shape."""

    def __init__(self, b: Builder, x: Tensor, indices: Indices) -> None:
        self.b, self.x = b, x
        self.given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if any(index.dtype.itemsize == 1 for index in self.given.values()):
            raise Unsupported("it indexes with a mask")
        self.rank = max(index.rank for index in self.given.values())
        first, last = min(self.given), max(self.given)
        self.start = first if last - first + 1 == len(self.given) else 0

    @property
    def shape(self) -> list[Index]:
        common = [ONE] * self.rank
        for index in self.given.values():
            for dim in range(-index.rank, 0):
                if common[dim] is ONE or not index.is_traced_as_one(dim):
                    common[dim] = index.shape[dim]
        others = [size for dim, size in enumerate(self.x.shape) if dim not in self.given]
        return [*others[: self.start], *common, *others[self.start :]]

    def locate(self, at: Position) -> Position:
        stop = self.start + self.rank
        common, others = at[self.start : stop], iter((*at[: self.start], *at[stop:]))
        return tuple(
            checked_once(self.b, self.given[dim], common, size, ir.BAD_INDEX, wraps=True)
            if dim in self.given
            else next(others)
            for dim, size in enumerate(self.x.shape)
        )


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, x: Tensor, indices: Indices) -> Tensor:
    advanced = AdvancedIndex(b, x, indices)
    return b.result(lambda at: _read_checked(x, position := advanced.locate(at), position))


@lowers(aten.take.default)
def _take(b: Builder, x: Tensor, index: Tensor) -> Tensor:
    def body(at: Position) -> Node:
        flat = checked(index.read(at), product(x.shape), ir.BAD_INDEX, wraps=True)
        return _read_checked(x, unflatten(flat, x.shape), [flat])

    return b.result(body)
