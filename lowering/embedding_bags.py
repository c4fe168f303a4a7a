"""Bags of table rows: plain, or quantised by row to 8 or 4 bits. A loop walks each bag."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, ZERO, Index, product, unflatten
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import Rewriter, guarded, loop
from loopfuse.lowering import minifloats
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.indexing import checked, with_checks
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten, has_meta_kernel

SUM, MEAN, MAX = range(3)

_BAD_OFFSETS = ir.Fault(
    "RuntimeError", "embedding_bag: offsets must start at 0, never fall, and end within the input"
)
_BAD_ROW = ir.Fault("RuntimeError", "embedding_bag: an index is out of range")


@dataclass(frozen=True)
class _Bags:
    b: Builder
    rows: Index
    indices: Tensor
    offsets: Tensor | None
    """Without them, each row of `indices` is a bag."""

    def entry(self, values: Tensor, at: Index) -> Node:
        return values.read(unflatten(at, values.shape))

    def ends(self, bag: Index) -> tuple[Node, Node]:
        if self.offsets is None:
            length = self.indices.shape[1]
            return ir.position(bag * length), ir.position(bag * length + length)
        total = ir.position(product(self.indices.shape))
        has_next = ir.less(bag + 1, self.offsets.shape[0])
        start = ir.cast(self.offsets.read([bag]), DType.I64)
        stop = ir.where(has_next, ir.cast(self.offsets.read([bag + 1], has_next), DType.I64), total)
        begins_well = ir.where(ir.less(bag, 1), ir.equal(start, 0), start >= 0)
        is_valid = begins_well & (start <= stop) & (stop <= total)
        return start, ir.require(ir.where(is_valid, stop, start), is_valid, _BAD_OFFSETS)

    def fold(
        self,
        bag: Index,
        initial: Sequence[Node],
        take: Callable[..., Sequence[Node]],
        skipped: int = -1,
        part: int = 0,
    ) -> Node:
        """One field of a state, after `take(entry, row, *state)` for each of a bag's rows."""
        (start, stop), total = self.ends(bag), product(self.indices.shape)
        if total is ZERO:
            return initial[part]

        def step(*fields: Node) -> tuple[Node, list[Node]]:
            *state, at = fields
            entry = ir.lookup(at, total)
            index = self.entry(self.indices, entry)
            row = checked(index, self.rows, _BAD_ROW)
            first, *others = take(entry, row, *state)
            updated = [first if ONE.is_below(self.rows) else with_checks(first, [row], []), *others]
            if skipped >= 0:
                pairs = zip(state, updated, strict=True)
                updated = [ir.where(ir.equal(index, skipped), old, new) for old, new in pairs]
            guard = Rewriter(then=lambda node: guarded(node, at < stop) if node.in_loop else node)
            return at < stop, [*map(guard, updated), at + 1]

        trips = self.b.hint(total) // max(self.b.hint(self.b.shape[0]), 1)
        return loop([*initial, start], step, max(trips, 1), part)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    b: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor | None]:
    if not b.used_results <= ({0, 3} if mode == MAX else {0}):
        raise Unsupported("ATen's own backward needs its bookkeeping")
    if indices.rank != 1 or (weights and weights.dtype is not table.dtype):
        raise Unsupported("eager decides what these arguments mean")
    bags, dtype = _Bags(b, table.shape[0], indices, offsets), table.dtype.arithmetic
    zero = ir.const(0, dtype)

    def total(at: Position) -> Node:
        def add(entry: Index, row: Index, total: Node) -> list[Node]:
            value = b.read(table, (row, at[1]), dtype)
            return [
                ir.fma(value, b.read(weights, (entry,), dtype), total) if weights else total + value
            ]

        total = bags.fold(at[0], [zero], add, padding_idx)
        if mode == SUM:
            return total
        start, stop = bags.ends(at[0])
        count = ir.cast(stop - start, dtype)
        if padding_idx >= 0:
            count = bags.fold(at[0], [zero], lambda _, __, count: [count + 1], padding_idx)
        return total / ir.apply("maximum", count, 1)

    def greatest(at: Position, part: int) -> Node:
        def take(_: Index, row: Index, best: Node, best_row: Node) -> list[Node]:
            value = b.read(table, (row, at[1]), dtype)
            wins = (best_row < 0) | (value > best)
            return [
                ir.where(wins, value, best),
                ir.where(wins, ir.position(row, integer), best_row),
            ]

        integer = DType.I32 if table.shape[0].is_below(2**31) else DType.I64
        return bags.fold(at[0], [zero, ir.const(-1, integer)], take, padding_idx, part)

    if mode != MAX:
        return [b.result(total, 0), None, None, None]
    rows = b.result(lambda at: ir.apply("maximum", greatest(at, 1), 0), 3)
    return [b.result(lambda at: greatest(at, 0), 0), None, None, rows]


def _quantised_bag(
    bits: int,
    b: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """A row ends in its scale and its bias: float32 after bytes, and float16 after nibbles."""
    weights = per_sample_weights
    if (
        pruned_weights
        or mode != SUM
        or indices.rank != 1 + (offsets is None)
        or table.dtype is not DType.U8
    ):
        raise Unsupported("its table is pruned, or eager decides what its arguments mean")
    bags, width = _Bags(b, table.shape[0], indices, offsets), bits // 2

    def trailer(row: Index, start: Index) -> Node:
        octets = [b.read(table, (row, start + at), DType.I32) << 8 * at for at in range(width)]
        word = functools.reduce(Node.__or__, octets)
        return ir.bitcast(word, DType.F32) if bits == 8 else minifloats.decode(word, DType.F16)

    def body(at: Position) -> Node:
        def add(entry: Index, row: Index, total: Node) -> list[Node]:
            code = b.read(table, (row, at[1] // (8 // bits)), DType.I32)
            if bits == 4:
                code = ir.where(ir.less(at[1] % 2, 1), code & 15, code >> 4)
            scale, bias = (trailer(row, table.shape[1] - back * width) for back in (2, 1))
            if weights:
                weight = ir.cast(bags.entry(weights, entry), DType.F32)
                scale, bias = scale * weight, bias * weight
            return [ir.fma(scale, ir.cast(code, DType.F32), total + bias)]

        return bags.fold(at[0], [ir.const(0, DType.F32)], add)

    return b.result(body)


_BYTE_BAG = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
_NIBBLE_BAG = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default
lowers(_BYTE_BAG)(functools.partial(_quantised_bag, 8))
lowers(_NIBBLE_BAG)(functools.partial(_quantised_bag, 4))


def _nibble_bag_shape(table: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    """Without this, PyTorch cannot trace the operator with symbolic sizes."""
    result: torch.Tensor = _BYTE_BAG(
        table.new_empty(table.shape[0], 2 * table.shape[1]), *args, **kwargs
    )
    return result


if not has_meta_kernel(_NIBBLE_BAG):
    torch.library.impl(_NIBBLE_BAG.name(), "Meta", _nibble_bag_shape)
