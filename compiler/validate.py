"""The invariants of each form of the program. A failure here is a bug of loopfuse's."""

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Value
from loopfuse.compiler.fuse import Fused
from loopfuse.compiler.graph import Extern, Graph, Stage, values_in
from loopfuse.compiler.host import Allocate, Free, HostProgram, Launch
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.products import is_product
from loopfuse.compiler.traversal import walk


class InvalidProgram(Exception):
    pass


def _expect(condition: object, subject: object, complaint: str) -> None:
    if not condition:
        raise InvalidProgram(f"{subject}: {complaint}")


def validate_graph(graph: Graph) -> None:
    defined: set[Value] = {*graph.inputs, *graph.constants}
    for step in graph.steps:
        _expect(defined.issuperset(step.reads), step.results, "reads a value that is not defined")
        _expect(defined.isdisjoint(step.results), step.results, "is defined twice")
        defined.update(step.results)
        if isinstance(step, Stage):
            _validate_stage(step)
    _expect(defined.issuperset(values_in(graph.outputs)), "the graph", "returns an undefined value")


def _validate_stage(stage: Stage) -> None:
    name = stage.buffer.name
    _expect(stage.body.dtype is stage.buffer.dtype, name, "stores a value of another type")
    _expect(stage.body.axes <= set(stage.axes), name, "uses an axis that it does not loop over")
    for node in walk(stage.roots):
        if isinstance(node, ir.Reduce | ir.Scan):
            is_score = is_product(node) and is_product(stage.body)
            _expect(node is stage.body or is_score, name, "has a reduction or scan inside its body")
        elif isinstance(node, ir.Load):
            _expect(len(node.indices) == len(node.buffer.shape), name, "loads with the wrong rank")


def validate_fused(fused: Fused) -> None:
    for step in fused.steps:
        for kernel in () if isinstance(step, Extern) else step:
            _validate_kernel(kernel)


def _validate_kernel(kernel: Kernel) -> None:
    name, axes = kernel.written, set(kernel.axes)
    _expect(all(index.axes <= axes for index in kernel.indices), name, "uses a foreign axis")
    for store in kernel.stores:
        _expect(store.value.dtype is store.buffer.dtype, name, "stores a value of another type")
        _expect(store.value.axes <= store.axes, name, "stores several values to one element")


def validate_host(program: HostProgram) -> None:
    live: set[Value] = {*program.graph.inputs, *program.graph.constants}
    for instruction in program.instructions:
        used: list[Value] = []
        if isinstance(instruction, Launch):
            used += instruction.buffers
        elif isinstance(instruction, Extern):
            used += [value.storage for value in instruction.reads]
            live.update(instruction.results)
        _expect(live.issuperset(used), used, "is used while it has no memory")
        if isinstance(instruction, Allocate):
            live -= {instruction.reusing}
            live.add(instruction.buffer)
        elif isinstance(instruction, Free):
            live.difference_update(instruction.values)
    returned = {value.storage for value in values_in(program.outputs)}
    _expect(returned <= live, returned - live, "is returned after it was freed")
