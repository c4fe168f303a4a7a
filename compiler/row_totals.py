"""A total over rows that each have a statistic, as a total for each row and then a small one.

The first of the two can share the kernel that computes the statistic. So the mean of a function
of a softmax, as in a distillation loss, reads the logits once and stores nothing of their size.
"""

from dataclasses import replace

from loopfuse.compiler import ir, products
from loopfuse.compiler.accesses import memory_order
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.graph import Graph, Stage, Step, axes_of, coordinates
from loopfuse.compiler.index import Axis, Index, Sizes, volume
from loopfuse.compiler.traversal import Rewriter, loads


def with_row_totals(graph: Graph) -> Graph:
    statistics: dict[Buffer, Index] = {}
    """What there is one of for each row, and how many elements all of the rows have."""
    row_dims: dict[Buffer, list[int]] = {}
    """What is computed from the rows and their statistics, and the dimensions of one row."""
    steps: list[Step] = []
    for step in graph.steps:
        steps.append(step)
        if not isinstance(step, Stage) or step.is_scatter or products.is_product(step.body):
            continue
        elements = volume(step.loop_axes)
        row: frozenset[Axis] = frozenset()
        for load in loads(step.roots):
            if statistics.get(load.buffer) is elements:
                row = row or frozenset(step.loop_axes) - load.axes
            elif load.buffer in row_dims and volume(load.axes) is elements:
                row = row or frozenset(axes_of([load.indices[d] for d in row_dims[load.buffer]]))
            elif load.buffer in statistics and volume(load.axes) is elements:
                statistics[step.buffer] = statistics[load.buffer]
        if isinstance(step.body, ir.Reduce):
            statistics[step.buffer] = elements
            is_total = row < step.body.over and step.body.kind in ("sum", "max", "min")
            # Rows that lie across memory would each be walked twice, and in strides.
            if row and is_total and _fastest_axis(step, graph.hints) in row:
                steps[-1:] = _row_by_row(step, step.body, row)
        elif row:
            row_dims[step.buffer] = [d for d, at in enumerate(step.position) if at.axes & row]
    return replace(graph, steps=tuple(steps))


def _fastest_axis(stage: Stage, hints: Sizes) -> Axis:
    reads = [(load.buffer, load.buffer.address(load.indices)) for load in loads(stage.roots)]
    return memory_order(stage.loop_axes, reads, hints)[-1]


def _row_by_row(stage: Stage, total: ir.Reduce, row: frozenset[Axis]) -> list[Stage]:
    rows = [axis for axis in stage.loop_axes if axis not in row]
    shape = [axis.extent for axis in rows]
    totals = Buffer.dense(f"{stage.buffer.name}_rows", total.dtype, shape, stage.buffer.device)
    at = coordinates(shape)
    body = Rewriter(dict(zip(rows, at, strict=True)))(ir.Reduce(total.kind, total.operands, row, 0))
    element = ir.load(totals, tuple(axis.index for axis in rows))
    return [
        Stage(totals, axes_of(at), at, body, stage.origins),
        replace(stage, body=ir.Reduce(total.kind, (element,), total.over - row, 0)),
    ]
