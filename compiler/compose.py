"""A group's stages as one kernel, in which each reads the others' values from registers."""

from collections.abc import Container

from loopfuse.compiler import ir
from loopfuse.compiler.accesses import Access
from loopfuse.compiler.axes import normalised
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import Origin
from loopfuse.compiler.group import Group
from loopfuse.compiler.index import Axis, Index, Sizes, Symbol
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.narrow import in_32_bits, narrowed
from loopfuse.compiler.pieces import side_by_side
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.products import operands_of
from loopfuse.compiler.traversal import Rewriter


def build_kernel(
    group: Group,
    stored: Container[Value],
    origins: tuple[Origin, ...],
    hints: Sizes,
    prices: Prices,
) -> Kernel:
    """Compose the members' bodies. Only the buffers in `stored` reach memory."""
    values: dict[Buffer, ir.Node] = {}

    def resolve(node: ir.Node) -> ir.Node:
        if not isinstance(node, ir.Load):
            return node
        if node.buffer in values:
            return values[node.buffer]
        address = node.buffer.address(node.indices)
        is_safe = node.mask is ir.TRUE or _is_always_inside(address, node.buffer)
        mask = ir.TRUE if is_safe else node.mask
        loaded = [ir.load(buffer, (at,), mask) for buffer, at in _places(node.buffer, address)]
        return ir.pack(node.dtype, *loaded) if node.dtype.is_packed else loaded[0]

    stores: list[Store] = []
    for member in group.members:
        stage = member.stage
        # Substituted index by index, an operand's digits may no longer join into strides.
        operands: dict[ir.Node, ir.Node] = {
            load: ir.load(load.buffer, (member.address_of(load),))
            for load in operands_of(stage.body)
        }
        place = Rewriter(member.placement, operands, resolve)
        value = values[stage.buffer] = place(stage.body)
        if stage.buffer in stored:
            address = stage.buffer.address([place.index(index) for index in stage.position])
            parts = ir.unpack(value) if value.dtype.is_packed else (value,)
            stores += [
                Store(buffer, at, part, member.free, stage.merges, stage.is_scatter)
                for (buffer, at), part in zip(_places(stage.buffer, address), parts, strict=True)
            ]
    parallel = tuple(axis for axis in group.axes if axis not in group.inner)
    inner = tuple(axis for axis in group.axes if axis in group.inner)
    kernel = normalised(Kernel(parallel, inner, tuple(stores), origins), hints)
    kernel = side_by_side(kernel, hints, prices)
    if any(isinstance(n, ir.Op) and (n.name, n.dtype) == ("cast", DType.I64) for n in kernel.nodes):
        kernel = kernel.rewritten(Rewriter(then=in_32_bits))
    if kernel.axes and any(isinstance(node, ir.Position) for node in kernel.nodes):
        return kernel.rewritten(Rewriter(then=lambda node: narrowed(node, kernel.axes[-1])))
    return kernel


def _places(buffer: Buffer, address: Index) -> list[Access]:
    """Where an element is, or each of its parts."""
    if not buffer.dtype.is_packed:
        return [(buffer, address)]
    count = buffer.dtype.part_count
    return [(buffer.parts, address * count + at) for at in range(count)]


def _is_always_inside(address: Index, buffer: Buffer) -> bool:
    """If so, a load needs no mask, which would keep it from being a vector load on a GPU."""
    is_plain = all(isinstance(atom, Axis | Symbol) for atom in address.atoms)
    return is_plain and address.is_nonnegative and address.is_below(buffer.span)
