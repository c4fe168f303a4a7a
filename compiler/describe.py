"""Stages and kernels as text, for people."""

from collections.abc import Iterable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.fuse import Fused
from loopfuse.compiler.graph import Extern, Graph, Stage
from loopfuse.compiler.index import Atom, Axis, Index
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.traversal import walk


class _Listing:
    def __init__(self, roots: Iterable[ir.Node]) -> None:
        self.names: dict[ir.Node, str] = {}
        self.lines: list[str] = []
        for node in walk(roots):
            if isinstance(node, ir.Const):
                self.names[node] = repr(node.value)
            else:
                self.names[node] = f"%{len(self.lines)}"
                self.lines.append(f"  {self.names[node]}: {node.dtype} = {self._definition(node)}")

    def indices(self, indices: Sequence[Index]) -> str:
        def spell(atom: Atom) -> str:
            return self.names[atom.node] if isinstance(atom, ir.Lookup) else atom.name

        return ", ".join(index.format(spell) for index in indices)

    def _definition(self, node: ir.Node) -> str:
        operands = ", ".join(self.names[operand] for operand in node.operands)
        match node:
            case ir.Load():
                mask = "" if node.mask is ir.TRUE else f" if {self.names[node.mask]}"
                return f"{node.buffer}[{self.indices(node.indices)}]{mask}"
            case ir.Op():
                return f"{node.name}({operands})"
            case ir.Reduce():
                return f"{node.kind}({operands})[{node.part}] over {sorted(node.over, key=repr)}"
            case ir.Scan():
                return f"running {node.kind}({operands}) along {node.axis}"
            case ir.Require():
                return f"require({operands})"
            case ir.Carried():
                return node.name
            case ir.Loop():
                return f"loop({operands})"
            case ir.Param():
                return node.expression
        return self.indices(node.indices) + (" < 0" if isinstance(node, ir.Negative) else "")


def _loops(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes) or "once"


def _describe_extern(call: Extern) -> str:
    return f"{call.results} = {call.operator}({call.reads})  # {call.reason}"


def _describe_stage(stage: Stage) -> str:
    listing = _Listing(stage.roots)
    target = f"{stage.buffer}[{listing.indices(stage.position)}]"
    store = f"  {target} {stage.merges or ''}= {listing.names[stage.body]}"
    header = f"stage {stage.buffer.describe()} for {_loops(stage.loop_axes)}"
    return "\n".join([header, *listing.lines, store])


def describe_graph(graph: Graph) -> str:
    steps = [
        _describe_stage(s) if isinstance(s, Stage) else _describe_extern(s) for s in graph.steps
    ]
    return "\n".join([*steps, f"return {list(graph.outputs)}"])


def describe_loops(kernel: Kernel) -> str:
    sweeps = f" sweeping {_loops(kernel.inner)}" if kernel.inner else ""
    return f"for {_loops(kernel.parallel)}{sweeps}"


def describe_kernel(kernel: Kernel) -> str:
    listing, header = _Listing(kernel.nodes), f"kernel {describe_loops(kernel)}"
    stores = [
        f"  {store.buffer}[{listing.indices([store.address])}] = {listing.names[store.value]}"
        for store in kernel.all_stores
    ]
    return "\n".join([header, *listing.lines, *stores])


def describe_fused(fused: Fused) -> str:
    steps = [
        _describe_extern(step)
        if isinstance(step, Extern)
        else "\n".join(map(describe_kernel, step))
        for step in fused.steps
    ]
    return "\n".join([*steps, *(f"# not fused: {refusal}" for refusal in fused.refusals)])
