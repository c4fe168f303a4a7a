"""Bisection in sorted rows. It probes as eager does, so unsorted rows and NaN agree too."""

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ZERO
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import loop
from loopfuse.lowering.builder import Builder, Operand, lowers
from loopfuse.lowering.indexing import checked
from loopfuse.lowering.pointwise import common_dtype
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

_BAD_SORTER = ir.Fault("RuntimeError", "torch.searchsorted(): sorter index out of range")


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    b: Builder,
    rows: Tensor,
    values: Operand,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: object,
) -> Tensor:
    assert rows.traced is not None
    if side not in (None, "left", "right") or (side == "left" and right) or not rows.rank:
        raise Unsupported("eager refuses these arguments")
    length, dtype = rows.shape[-1], common_dtype(rows, values)
    if length is ZERO:
        return b.result(lambda _: ir.const(0, b.dtype))
    if not ZERO.is_below(length):
        raise Unsupported("it searches rows that may be empty")
    counter = DType.I32 if b.sizes.fits_int32(rows.traced.shape[-1]) else DType.I64

    def body(at: Position) -> Node:
        value = ir.cast(b.read(values, at, dtype), dtype.arithmetic)

        def halve(low: Node, high: Node) -> tuple[Node, list[Node]]:
            middle = low + (high - low >> 1)
            probe = ir.lookup(ir.apply("minimum", middle, ir.position(length - 1, counter)), length)
            if sorter:
                probe = checked(sorter.read((*at[:-1], probe)), length, _BAD_SORTER)
            found = ir.cast(b.read(rows, (*at[:-1], probe), dtype), dtype.arithmetic)
            is_past = found > value if right or side == "right" else found >= value
            return low < high, [ir.where(is_past, low, middle + 1), ir.where(is_past, middle, high)]

        whole_row = [ir.const(0, counter), ir.position(length, counter)]
        return loop(whole_row, halve, trips=b.hint(length).bit_length())

    return b.result(body)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(
    b: Builder, values: Operand, boundaries: Tensor, right: bool = False, **_: object
) -> Tensor:
    if boundaries.rank != 1:
        raise Unsupported("eager refuses these arguments")
    return _searchsorted(b, boundaries, values, right)
