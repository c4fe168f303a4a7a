"""Strides for the buffers that only kernels see."""

from dataclasses import replace

from loopfuse.compiler import ir, products
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.graph import Graph, Stage, Step, axes_of, coordinates
from loopfuse.compiler.index import Sizes, product
from loopfuse.compiler.strides import strides_following
from loopfuse.compiler.substitution import ValueSubstitution
from loopfuse.compiler.traversal import Rewriter, loads
from loopfuse.compiler.unify import singleton


def arrange(graph: Graph) -> Graph:
    steps: list[Step] = []
    graph = _assign_strides(graph)
    for step in graph.steps:
        if isinstance(step, Stage) and products.is_product(step.body):
            steps += _with_strided_operands(step, graph.hints)
        else:
            steps.append(step)
    return replace(graph, steps=tuple(steps))


def _assign_strides(graph: Graph) -> Graph:
    """Return `graph` with new strides for the buffers that do not escape.

    A buffer that is computed from a channels-last one takes its layout. Any other loses its gaps:
    a copy into a slice is traced with the strides of the whole.
    """
    stages = [step for step in graph.steps if isinstance(step, Stage)]
    propagates_layouts = any(stage.fixes_layout for stage in stages)
    escaping, substitution = graph.escaping, ValueSubstitution()
    channels_last = {
        value for value in graph.inputs if isinstance(value, Buffer) and value.is_channels_last
    }
    for stage in stages:
        buffer = stage.buffer
        if stage.fixes_layout or buffer in escaping:
            channels_last |= {buffer} if buffer.is_channels_last else set()
            continue
        if buffer.dtype.is_packed:
            continue
        address = None if buffer.span is product(buffer.shape) else buffer.address(stage.position)
        if propagates_layouts and not products.is_product(stage.body):
            reads = [load for load in loads(stage.roots) if load.axes >= set(stage.axes)]
            if source := next((load for load in reads if load.buffer in channels_last), None):
                address = substitution.map_value(source.buffer).address(source.indices)
                channels_last.add(buffer)
        if address is not None:
            strides = strides_following(buffer.shape, address, graph.hints)
            if strides != buffer.strides:
                substitution.update_value(buffer, strides=strides)
    return substitution.map_graph(graph)


def find_unstrided_operands(stage: Stage, hints: Sizes) -> list[ir.Load]:
    """Return the operands of the product `stage` that no strides describe, however it is split."""
    operands = dict.fromkeys(products.operands_of(stage.body))
    divided = [x for x in operands if not products.is_strided(x.buffer.address(x.indices))]
    if not divided:
        return []
    (member,) = singleton(stage, 0, hints).members
    return [load for load in divided if not products.is_strided(member.address_of(load))]


def _with_strided_operands(stage: Stage, hints: Sizes) -> list[Step]:
    """A product, after copies of any operands that no strides can describe."""
    copies: dict[ir.Node, ir.Node] = {}
    steps: list[Step] = []
    for load in find_unstrided_operands(stage, hints):
        axes = [axis for axis in stage.loop_axes if axis in load.axes]
        shape = tuple(axis.extent for axis in axes)
        name, at = f"{stage.buffer.name}_{len(copies)}", coordinates(shape)
        copy = Buffer.dense(name, load.dtype, shape, load.buffer.device)
        body = Rewriter(dict(zip(axes, at, strict=True)))(load)
        steps.append(Stage(copy, axes_of(at), at, body, stage.origins))
        copies[load] = ir.load(copy, tuple(axis.index for axis in axes))
    return [*steps, replace(stage, body=Rewriter(replace=copies)(stage.body))]
