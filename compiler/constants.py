"""Splits off the work that depends only on frozen inputs, so that it runs once."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from loopfuse.compiler import ir, products
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import (
    Extern,
    Graph,
    HostExpression,
    Stage,
    Step,
    View,
    axes_of,
    coordinates,
    leaves_of,
    values_in,
    without_dead_steps,
)
from loopfuse.compiler.index import ZERO, Atom, Index, Sizes, Symbol, as_index
from loopfuse.compiler.traversal import Rewriter, guarded, walk

SMALL_BYTES = 1 << 20
"""A larger result is kept only if it is not much larger than what it is computed from."""


@dataclass(frozen=True)
class Split:
    setup: Graph
    """It takes the frozen inputs, and returns a tensor for each of `kept`."""
    kept: tuple[Value, ...]
    main: Graph
    """It takes the other inputs, and expects `kept` among its constants."""


def split_constants(graph: Graph, frozen: Sequence[Value], panel: Callable[[DType], int]) -> Split:
    graph = without_dead_steps(graph)
    varying = {owner for step in graph.steps for v in step.overwritten for owner in v.owners}
    varying.update(values_in(graph.outputs))
    known: set[Value] = {*frozen, *graph.constants} - varying
    early: list[Step] = []
    late: list[Step] = []
    packed: dict[Value, Value] = {}
    for step in graph.steps:
        if known.issuperset(step.reads) and varying.isdisjoint(step.results) and _folds(step):
            known.update(step.results)
            early.append(step)
        elif isinstance(step, Stage) and (found := _panelled(step, known, panel, graph.hints)):
            packing, nominal, step = found
            packed[nominal] = packing.buffer
            early.append(packing)
            late.append(step)
        else:
            late.append(step)

    read = dict.fromkeys([*(v for step in late for v in step.reads), *values_in(graph.outputs)])
    read |= dict.fromkeys(value for step in late for value in step.overwritten)
    given = {*frozen, *graph.constants}
    kept = tuple(value for value in read if value in known or value in packed or value in given)
    results = tuple(packed.get(value, value) for value in kept)
    inputs = tuple(value for value in graph.inputs if value not in given)
    setup = replace(graph, inputs=tuple(frozen), symbols={}, steps=tuple(early), outputs=results)
    return Split(setup, kept, replace(graph, inputs=inputs, constants={}, steps=tuple(late)))


def _folds(step: Step) -> bool:
    if step.overwritten or any(
        isinstance(a, Symbol) for i in _indices(step) for a in i.all_atoms()
    ):
        return False
    if isinstance(step, Extern):
        is_fixed = not any(
            isinstance(x, HostExpression) for x in leaves_of([step.args, step.kwargs])
        )
        return is_fixed and not (step.is_ordered or step.is_barrier)
    read = sum(value.bytes.constant or 0 for value in step.reads if isinstance(value, Buffer))
    is_compact = step.buffer.bytes.is_below(max(SMALL_BYTES, 4 * read + 1))
    return is_compact and not any(isinstance(node, ir.Param) for node in walk(step.roots))


def _indices(step: Step) -> Iterator[Index]:
    if isinstance(step, Stage):
        yield from (step.buffer.span, *(axis.extent for axis in step.loop_axes))
        yield from (index for node in walk(step.roots) for index in node.indices)
        return
    for leaf in leaves_of([step.args, step.kwargs]):
        if isinstance(leaf, View):
            yield from (*leaf.shape, *leaf.strides, leaf.offset)
        elif isinstance(leaf, Index):
            yield leaf


def _panelled(
    stage: Stage, known: Container[Value], panel: Callable[[DType], int], hints: Sizes
) -> tuple[Stage, Buffer, Stage] | None:
    """The packing of a dot's constant operand, the buffer that stands for it, and the new dot."""
    operands = sorted(products.operands_of(stage.body), key=lambda load: load.buffer in known)
    if len(operands) != 2 or operands[1].buffer not in known:
        return None
    other, weight = operands
    lines = [axis for axis in stage.axes if axis in weight.axes]
    if len(lines) != 1 or lines[0] in other.axes or weight.dtype.is_half:
        return None
    if weight.buffer.device.kind != "cpu" or any(
        axis.extent.constant is None for axis in (*lines, *stage.swept)
    ):
        return None
    (line,), width, address = lines, panel(weight.dtype), other.buffer.address(other.indices)
    depth = sorted(
        stage.swept, key=lambda axis: -abs((address.stride(axis) or ZERO).evaluate(hints))
    )

    def buffer(suffix: str, *shape: Index) -> Buffer:
        return Buffer.dense(stage.buffer.name + suffix, weight.dtype, shape, weight.buffer.device)

    extents = [axis.extent for axis in depth]
    panels = buffer("_packing", line.extent.ceil_div(width), *extents, as_index(width))
    at = coordinates(panels.shape)
    moves: dict[Atom, Index] = {
        line: at[0] * width + at[-1],
        **dict(zip(depth, at[1:], strict=False)),
    }
    exists = ir.less(moves[line], line.extent)
    value = ir.where(exists, guarded(Rewriter(moves)(weight), exists), 0)

    nominal = replace(buffer("_panels", *extents, line.extent), is_panelled=True)
    load = ir.load(nominal, tuple(axis.index for axis in (*depth, line)))
    product = replace(stage, body=Rewriter(replace={weight: load})(stage.body))
    return Stage(panels, axes_of(at), at, value, stage.origins), nominal, product
