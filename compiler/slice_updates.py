"""Long chains of writes to slices, such as `output[step] = state` in a loop, as writes in place.

Inlining leaves such a chain as a few large stages. Each of those would copy the whole buffer, and
test each of its slices for every element.
"""

from dataclasses import replace

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.graph import Graph, Stage, Step
from loopfuse.compiler.index import Axis, as_index
from loopfuse.compiler.inline import MAX_INLINED_NODES
from loopfuse.compiler.substitution import ValueSubstitution
from loopfuse.compiler.traversal import Rewriter, loads, walk


def restrict_slice_updates(graph: Graph) -> Graph:
    """Return `graph` with each stage that changes only a slice of a large stage as a scatter."""
    last_readers = {value: step for step in graph.steps for value in step.reads}
    escaping, substitution = graph.escaping, ValueSubstitution()
    bases: set[Value] = set()
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(step, Stage) and not (step.swept or step.overwritten):
            candidates = (
                value
                for value in step.reads
                if isinstance(value, Buffer) and value in bases and last_readers[value] is step
            )
            base = next(candidates, None)
            update = base and _restrict_stage(step, base)
            if step.buffer not in escaping and (
                update or len(walk(step.roots)) > MAX_INLINED_NODES
            ):
                bases.add(step.buffer)
            if base and update:
                substitution.update_value(step.buffer, overwrites=substitution.map_value(base))
                step = update
        steps.append(step)
    return substitution.map_graph(replace(graph, steps=tuple(steps))) if bases else graph


def _restrict_stage(stage: Stage, base: Buffer) -> Stage | None:
    """Return `stage` over only the range of one axis outside which it copies `base`, if any."""
    copy = ir.load(base, stage.position)
    reads = [load for load in loads(stage.roots) if load.buffer is base]
    if base.layout != stage.buffer.layout or any(x.indices != stage.position for x in reads):
        return None
    tests = [node for node in walk(stage.roots) if isinstance(node, ir.Negative)]
    for axis in stage.axes:
        cuts: dict[ir.Node, int] = {
            test: -offset
            for test in tests
            if (offset := (test.index - axis.index).constant) is not None
        }
        if not cuts or axis.extent.constant is None:
            continue
        before, after = (Rewriter(replace=dict.fromkeys(cuts, x)) for x in (ir.TRUE, ir.FALSE))
        start = min(cuts.values()) if before(stage.body) is copy else 0
        stop = max(cuts.values()) if after(stage.body) is copy else axis.extent.constant
        if 1 < stop - start < axis.extent.constant:
            inner = Axis(axis.name, as_index(stop - start))
            shift = Rewriter({axis: inner.index + start})
            return replace(
                stage,
                axes=tuple(inner if each is axis else each for each in stage.axes),
                position=tuple(map(shift.index, stage.position)),
                body=shift(stage.body),
                is_scatter=True,
            )
    return None
