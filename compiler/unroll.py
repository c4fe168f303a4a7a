"""Writing out a short axis, so that a longer one can be the vector."""

from dataclasses import replace

from loopfuse.compiler import ir, reductions
from loopfuse.compiler.index import Atom, Axis, Index, as_index
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.traversal import Rewriter


def unrolled(kernel: Kernel, axis: Axis, count: int) -> Kernel:
    """One copy of each store for each step of `axis`, and each reduction's merges along it.

    If its extent is symbolic, the result is right only where that equals `count`.
    """
    fixed = Axis(axis.name, as_index(count))
    known: dict[Atom, Index] = {axis: fixed.index}
    known |= {symbol: fixed.extent for symbol in kernel.symbols if symbol.index is axis.extent}

    def written_out(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Reduce) and fixed in node.over:
            return reductions.unrolled(node, fixed)
        return node

    kernel = kernel.rewritten(Rewriter(known, then=written_out))
    steps = [Rewriter({fixed: as_index(step)}) for step in range(count)]
    stores = [
        store.rewritten(at_step)
        for store in kernel.stores
        for at_step in (steps if fixed in store.axes else steps[:1])
    ]
    return replace(
        kernel,
        parallel=tuple(other for other in kernel.parallel if other is not axis),
        inner=tuple(other for other in kernel.inner if other is not axis),
        stores=tuple(stores),
    )
