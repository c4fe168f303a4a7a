"""Loops that take in one row at each trip: several vectors of it at once, and fetched ahead."""

from collections import defaultdict
from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Atom, Axis, Index, as_index
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.traversal import Rewriter, loads, walk
from loopfuse.compiler.unroll import unrolled

MAX_VECTORS = 8
TRIPS_AHEAD = 16
LINE_BYTES = 64


def jammed(kernel: Kernel, vector: Axis, lanes: int) -> tuple[Kernel, Axis]:
    """The kernel and its vector axis, for loops whose trips are the same in every lane."""
    loops = [node for node in kernel.nodes if isinstance(node, ir.Loop)]
    if not loops or kernel.inner or any(vector in loop.condition.axes for loop in loops):
        return kernel, vector
    if width := vector.extent.constant:
        counts = [count for count in range(1, MAX_VECTORS + 1) if width % count == 0]
        count = min(counts, key=lambda count: -(-width // count // lanes) * (count + 4))
        copy, rest = Axis("copy", as_index(count)), Axis(vector.name, as_index(width // count))
        parallel = [*(axis for axis in kernel.parallel if axis is not vector), copy, rest]
        kernel = kernel.with_axes(parallel, (), {vector: copy.index * rest.extent + rest.index})
        kernel, vector = unrolled(kernel, copy, count), rest

    copies: dict[object, list[ir.Loop]] = defaultdict(list)
    for node in kernel.nodes:
        if isinstance(node, ir.Loop):
            copies[node.state, node.condition].append(node)
    joined = {old: new for group in copies.values() for old, new in _joined(group).items()}
    return kernel.rewritten(Rewriter(replace=joined)), vector


def _joined(loops: Sequence[ir.Loop]) -> dict[ir.Node, ir.Node]:
    """Copies of a loop as one. The fields that are the same in all of them stay single."""
    model = loops[0]
    fields = range(len(model.state))
    own = {at for at in fields if len({(x.initial[at], x.updated[at]) for x in loops}) > 1}
    shared = [at for at in fields if at not in own]
    shared_work = walk([model.condition, *(model.updated[at] for at in shared)])
    if any(model.state[at] in shared_work for at in own):
        return {}
    table = {(0, at): (model.state[at], model.initial[at], model.updated[at]) for at in shared}
    for copy, loop in enumerate(loops):
        old = [loop.state[at] for at in sorted(own)]
        rename = Rewriter(
            replace={x: ir.Carried(f"{copy}_{n}", x.dtype, x.axes) for n, x in enumerate(old)}
        )
        table |= {
            (copy, at): (rename(loop.state[at]), loop.initial[at], rename(loop.updated[at]))
            for at in own
        }
    state, initial, updated = zip(*table.values(), strict=True)
    results = dict(
        zip(
            table,
            ir.Loop(state, initial, model.condition, updated, model.trips, 0).results,
            strict=True,
        )
    )
    return {loop: results[copy * (loop.part in own), loop.part] for copy, loop in enumerate(loops)}


def upcoming_rows(loop: ir.Loop) -> list[ir.Load]:
    """A load in each cache line that a later trip will reach through an index that it loads."""
    counters = {
        x
        for x, later in zip(loop.state, loop.updated, strict=True)
        if x.dtype is DType.I64 and later is x + 1
    }
    inside = [load for load in loads(loop.updated) if load.in_loop]
    ahead: dict[Atom, Index] = {
        atom: ir.lookup(
            ir.apply("minimum", atom.node + TRIPS_AHEAD, ir.position(atom.bound - 1)), atom.bound
        )
        for load in inside
        for atom in load.address.all_atoms()
        if isinstance(atom, ir.Lookup) and atom.node in counters
    }

    def unchecked(node: ir.Node) -> ir.Node:
        return node.value if isinstance(node, ir.Require) else node

    later, lines = Rewriter(ahead, then=unchecked), {}
    for load in inside if ahead else ():
        if any(x.in_loop for x in loads(load.operands)):
            offset = load.address.offset
            line = (offset.constant or 0) * load.dtype.itemsize // LINE_BYTES
            rows = tuple(atom for atom in load.address.atoms if isinstance(atom, ir.Lookup))
            lines[load.buffer, rows, line] = ir.Load(
                load.buffer, (later.index(load.address),), ir.TRUE
            )
    return list(lines.values())
