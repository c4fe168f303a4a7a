"""Computing the equal pieces of a concatenation side by side.

A plain loop would compute every piece at each step and then choose one. Written out, each piece
does only its own work, and shares what it has in common with the others.
"""

from collections.abc import Mapping, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.axes import normalised
from loopfuse.compiler.buffer import Buffer, Device
from loopfuse.compiler.graph import Graph, Read, Stage
from loopfuse.compiler.index import ONE, Axis, Sizes, as_index, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.products import is_product
from loopfuse.compiler.reductions import is_short
from loopfuse.compiler.split import column_stores
from loopfuse.compiler.sweeps import depths
from loopfuse.compiler.traversal import cost, loads, walk
from loopfuse.compiler.unroll import unrolled

LEAST_RUN = 16
"""Shorter runs of the fastest axis would not fill vectors."""

LEAST_WORK = 8
"""Up to this, computing every piece costs less than stores that skip elements."""


def side_by_side(kernel: Kernel, hints: Sizes, prices: Prices) -> Kernel:
    """With one store for each piece, if that saves work or loads.

    Such kernels stack coordinates or colours, take the gradient of `chunk`, or rotate embeddings.
    """
    for axis in kernel.axes:
        count = _piece_count(kernel.nodes, axis, axis is kernel.axes[-1], hints, prices)
        if count == 1 or volume(kernel.axes).constant == count or not _can_write_out(kernel):
            continue
        length = axis.extent // count
        piece, step = Axis("piece", as_index(count)), Axis(axis.name, length)
        halves = [piece] if length.constant == 1 else [piece, step]
        parallel, inner = (
            [new for old in nest for new in (halves if old is axis else [old])]
            for nest in (kernel.parallel, kernel.inner)
        )
        position = piece.index * length + (step.index if step in halves else 0)
        together = unrolled(kernel.with_axes(parallel, inner, {axis: position}), piece, count)
        work = _work(kernel)
        saves_work = work > LEAST_WORK and 3 * _work(together) <= 2 * count * work
        if saves_work or (step in halves and not inner and _shares_loads(together, count)):
            return normalised(together, hints)
    return kernel


def foreseen_pieces(
    graph: Graph, readers: Mapping[Buffer, list[Read]], prices: Mapping[Device, Prices]
) -> dict[Axis, int]:
    """For inlining: the axes whose pieces can be written out, whatever their stage fuses with."""
    hindered: set[Buffer] = set()
    counts: dict[Axis, int] = {}
    for step in reversed(graph.steps):
        if not isinstance(step, Stage):
            continue
        reads = [] if step.swept else readers[step.buffer]
        if (
            step.is_scatter
            or (_is_long_sweep(step) and not _is_plain_sweep(step.body))
            or (len(reads) > 1 and any(_is_long_sweep(reader) for reader, _ in reads))
            or any(r.buffer in hindered or any(i.divisions for i in x.indices) for r, x in reads)
        ):
            hindered.add(step.buffer)
        elif not step.swept and any(load.mask is not ir.TRUE for load in loads(step.roots)):
            nodes, address = walk(step.roots), step.buffer.address(step.position)
            for axis in step.axes:
                is_fastest, price = address.stride(axis) is ONE, prices[step.buffer.device]
                counts[axis] = _piece_count(nodes, axis, is_fastest, graph.hints, price)
    return counts


def shares_of(load: ir.Load, pieces: Mapping[Axis, int]) -> int:
    """By how much writing out its reader's pieces divides the number of times `load` is needed."""
    moving = {axis for index in load.indices for axis in index.axes}
    counts = ((axis, pieces.get(axis, 1)) for axis in load.mask.axes)
    return max((n for a, n in counts if a not in moving or a.extent.constant != n), default=1)


def _piece_count(
    nodes: Sequence[ir.Node], axis: Axis, is_fastest: bool, hints: Sizes, prices: Prices
) -> int:
    """Into how many equal pieces `nodes` cut `axis`. Else each step of a short one is one."""
    tests = (node.index for node in nodes if isinstance(node, ir.Negative))
    cuts = {-test.offset for test in tests if test - test.offset is axis.index}
    count, steps = len(cuts) + 1, axis.extent.constant or 1
    length = axis.extent.divided_exactly(as_index(count))
    if length is not None and cuts == {length * at for at in range(1, count)}:
        is_long = not is_fastest or length.evaluate(hints) >= LEAST_RUN
        if count == 1 or (is_long and count <= prices.pieces):
            return count
    return steps if steps <= prices.pieces else 1


def _is_long_sweep(stage: Stage) -> bool:
    return bool(stage.swept) and not (is_product(stage.body) or is_short(stage.body))


def _is_plain_sweep(node: ir.Node) -> bool:
    """Whether the pieces can be merged first, and their result reduced in their stead."""
    return isinstance(node, ir.Reduce) and len(node.operands) == 1


def _can_write_out(kernel: Kernel) -> bool:
    """A row that is swept twice keeps its form, by which softmax and variance are recognised."""
    sweeps = [node for node in kernel.nodes if isinstance(node, ir.Reduce | ir.Scan)]
    if (
        kernel.stores[0].is_scatter
        or column_stores(kernel)
        or not all(map(_is_plain_sweep, sweeps))
    ):
        return False
    return all(map(is_short, sweeps)) or max(depths(kernel.nodes).values()) == 1


def _work(kernel: Kernel) -> int:
    """What it computes, apart from choosing between pieces."""
    choosing: set[ir.Node] = set()
    for node in kernel.nodes:
        is_logic = isinstance(node, ir.Op) and choosing.issuperset(node.operands)
        if is_logic or isinstance(node, ir.Negative):
            choosing.add(node)
    ops = (node for node in kernel.nodes if isinstance(node, ir.Op | ir.Loop))
    return cost(node for node in ops if node.operands[0] not in choosing)


def _shares_loads(kernel: Kernel, count: int) -> bool:
    """Of the elements that differ along every axis. Piece `at` has every `count`th store."""
    everything = frozenset(kernel.axes)
    read = [
        load
        for at in range(count)
        for load in loads(store.value for store in kernel.stores[at::count])
        if load.axes == everything
    ]
    return len(set(read)) < len(read)
