"""The order of work within a row: which pass over the inner axes does what."""

from collections.abc import Sequence
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.reductions import REDUCTIONS, Reduction, State
from loopfuse.compiler.traversal import Rewriter


@dataclass(frozen=True)
class Accumulation:
    """Merges `element` over the inner axes. Afterwards the state is known as `result`."""

    kind: str
    element: State
    result: tuple[ir.Variable, ...]

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.kind]


@dataclass(frozen=True)
class Sweep:
    """One pass over the inner axes. It evaluates everything before it stores anything."""

    accumulations: tuple[Accumulation, ...] = ()
    stores: tuple[Store, ...] = ()
    totals: tuple[Store, ...] = ()

    @property
    def roots(self) -> list[ir.Node]:
        roots = [node for each in self.accumulations for node in each.element]
        return roots + [root for store in (*self.stores, *self.totals) for root in store.roots]

    def rewritten(self, rewrite: Rewriter) -> "Sweep":
        return Sweep(
            tuple(
                Accumulation(each.kind, tuple(map(rewrite, each.element)), each.result)
                for each in self.accumulations
            ),
            tuple(store.rewritten(rewrite) for store in self.stores),
            tuple(store.rewritten(rewrite) for store in self.totals),
        )


def depths(
    nodes: Sequence[ir.Node], counted: tuple[type, ...] = (ir.Reduce,)
) -> dict[ir.Node, int]:
    """How many passes must have finished before each node is known."""
    depth: dict[ir.Node, int] = {}
    for node in nodes:
        below = max((depth[operand] for operand in node.operands), default=0)
        depth[node] = below + isinstance(node, counted)
    return depth


def order_sweeps(kernel: Kernel) -> tuple[list[Sweep], Sweep]:
    """The sweeps, and the stores made once a row after them. No `Reduce` node remains."""
    depth = depths(kernel.nodes)
    found: dict[tuple[str, State], tuple[int, tuple[ir.Variable, ...]]] = {}
    results: dict[ir.Node, ir.Node] = {}
    for node in kernel.nodes:
        if isinstance(node, ir.Reduce):
            fields = tuple(
                ir.Variable(
                    f"{node.kind}{len(found)}_{at}", field.dtype, frozenset(kernel.parallel)
                )
                for at, field in enumerate(node.operands)
            )
            _, fields = found.setdefault((node.kind, node.operands), (depth[node] - 1, fields))
            results[node] = fields[node.part]

    inner = frozenset(kernel.inner)
    swept = [store for store in kernel.stores if store.axes & inner]
    passes = [at for at, _ in found.values()] + [depth[store.value] for store in swept]
    last = max(passes, default=0 if kernel.totals else -1)
    rewrite = Rewriter(replace=results)
    sweeps = [
        Sweep(
            tuple(
                Accumulation(kind, element, result)
                for (kind, element), (when, result) in found.items()
                if when == at
            ),
            # Later sweeps may read the old values again, so in-place stores wait for the last.
            tuple(s for s in swept if (last if s.is_in_place else depth[s.value]) == at),
            kernel.totals if at == last else (),
        ).rewritten(rewrite)
        for at in range(last + 1)
    ]
    per_row = tuple(store for store in kernel.stores if not store.axes & inner)
    return sweeps, Sweep(stores=per_row).rewritten(rewrite)
