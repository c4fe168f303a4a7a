"""Rewrites of a row's sweeps for the CPU: keeping costly values, and cutting loops at branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.index import ZERO, Axis, Index, Sizes, flatten, volume
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.sweeps import Sweep
from loopfuse.compiler.traversal import Rewriter, cost, walk

WORTH_KEEPING = 5
"""The cost above which storing a value and loading it again beats recomputing it."""

MAX_PIECES = 16
MAX_REPEATED_NODES = 600
"""How much code cutting one loop may add, by repeating what its pieces have in common."""

BRANCH_GROWTH = 1.25
"""How much more code two specialised loops may have than the one that does both sides."""


def keep_values(kernel: Kernel, sweeps: Sequence[Sweep]) -> tuple[list[Sweep], list[Buffer]]:
    """Sweeps that pass costly values on through buffers of one row, and those buffers."""
    inner = frozenset(kernel.inner)
    address = flatten([axis.index for axis in kernel.inner], [axis.extent for axis in kernel.inner])
    first_sweep: dict[ir.Node, int] = {}
    kept: dict[ir.Node, Buffer] = {}
    for at, sweep in enumerate(sweeps):
        fresh = walk(sweep.roots, first_sweep)
        needed = [*sweep.roots, *(operand for node in fresh for operand in node.operands)]
        for node in dict.fromkeys(
            node for node in needed if node in first_sweep and not node.in_loop
        ):
            if cost(each for each in walk([node], kept) if each.axes & inner) >= WORTH_KEEPING:
                name, shape = f"row{len(kept)}", [volume(kernel.inner)]
                kept[node] = Buffer.dense(name, node.dtype, shape, kernel.device)
        first_sweep.update(dict.fromkeys(fresh, at))

    rewritten = []
    for at, sweep in enumerate(sweeps):
        stores = [
            Store(b, address, node, inner) for node, b in kept.items() if first_sweep[node] == at
        ]
        loads = {node: ir.load(b, (address,)) for node, b in kept.items() if first_sweep[node] < at}
        sweep = replace(sweep, stores=(*stores, *sweep.stores))
        rewritten.append(sweep.rewritten(Rewriter(replace=loads)))
    return rewritten, list(kept.values())


@dataclass(frozen=True)
class Piece:
    """What a loop does from `start` to `stop`. None stands for the loop's own end."""

    start: Index | None
    stop: Index | None
    sweep: Sweep


def pieces(sweep: Sweep, axis: Axis, lanes: int, hints: Sizes) -> list[Piece]:
    """Cut a vector loop where a concatenation changes source, so that no lane does both sides."""
    nodes = walk(sweep.roots)
    cuts: dict[Index, ir.Node] = {
        -node.index.offset: node
        for node in nodes
        if isinstance(node, ir.Negative) and node.index - node.index.offset is axis.index
    }
    chain: list[Index] = []
    for cut in sorted(cuts, key=lambda cut: cut.evaluate(hints)):
        before, after = cut - (chain[-1] if chain else ZERO), axis.extent - cut
        is_long = min(before.evaluate(hints), after.evaluate(hints)) >= lanes
        if is_long and (not chain or before.is_nonnegative) and len(chain) + 1 < MAX_PIECES:
            chain.append(cut)
    if not chain or any(isinstance(node, ir.Scan) for node in nodes):
        return [Piece(None, None, sweep)]
    ends: list[Index | None] = [None, *chain, None]
    found = []
    for at in range(len(chain) + 1):
        known: dict[ir.Node, ir.Node] = {
            cuts[cut]: ir.TRUE if at <= number else ir.FALSE for number, cut in enumerate(chain)
        }
        found.append(Piece(ends[at], ends[at + 1], sweep.rewritten(Rewriter(replace=known))))
    repeated_count = sum(len(walk(piece.sweep.roots)) for piece in found) - len(nodes)
    return found if repeated_count <= MAX_REPEATED_NODES else [Piece(None, None, sweep)]


@dataclass(frozen=True)
class Interior:
    """Where a vector loop is clear of the edges of paddings and windows, and its work there."""

    starts: list[Index]
    stops: list[Index]
    sweep: Sweep


def interior(piece: Piece, axis: Axis, lanes: int, hints: Sizes) -> Interior | None:
    sweep = piece.sweep
    low = piece.start.evaluate(hints) if piece.start else 0
    high = (piece.stop or axis.extent).evaluate(hints)
    starts, stops = [], []
    known: dict[ir.Node, ir.Node] = {}
    nodes = walk(sweep.roots)
    for node in nodes:
        if not isinstance(node, ir.Negative) or node.axes != {axis}:
            continue
        step = (node.index.stride(axis) or ZERO).constant
        if not step or step < 0 or node.index - node.index.offset is not axis.index * step:
            continue
        cut = (-node.index.offset).ceil_div(step)  # the first step at which it is false
        if cut.evaluate(hints) <= low + lanes and (step == 1 or cut.constant is not None):
            starts.append(cut)
            known[node] = ir.FALSE
        elif cut.evaluate(hints) >= high - lanes and (
            step == 1 or (-node.index.offset).is_nonnegative
        ):
            stops.append(cut)
            known[node] = ir.TRUE
    if not known or high - low < 3 * lanes or any(isinstance(node, ir.Scan) for node in nodes):
        return None
    return Interior(starts, stops, sweep.rewritten(Rewriter(replace=known)))


def branches(sweep: Sweep, axis: Axis) -> tuple[ir.Node, Sweep, Sweep] | None:
    """A test that holds for a whole vector loop and parts its work, and the loop for each side."""

    def work(each: Sweep) -> int:
        return cost(node for node in walk(each.roots) if axis in node.axes)

    nodes = walk(sweep.roots)
    tests = [
        n for n in nodes if isinstance(n, ir.Negative) and axis not in n.axes and not n.in_loop
    ]
    if len(tests) > MAX_PIECES or any(isinstance(node, ir.Scan) for node in nodes):
        return None
    for test in tests:
        yes, no = (sweep.rewritten(Rewriter(replace={test: x})) for x in (ir.TRUE, ir.FALSE))
        if work(yes) + work(no) <= BRANCH_GROWTH * work(sweep):
            return test, yes, no
    return None
