"""Letting a CPU kernel write its result over an operand that nothing reads afterwards."""

from collections.abc import Container

from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.fuse import Fused
from loopfuse.compiler.graph import CallKind, Extern, values_in
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.products import products_in
from loopfuse.compiler.substitution import ValueSubstitution


def overwrite_dead(
    fused: Fused, on_triton: Container[Device]
) -> tuple[list[Extern | tuple[Kernel, ...]], tuple[object, ...]]:
    """Return the steps and the outputs of `fused`, in which some buffers overwrite dead ones."""
    graph = fused.graph
    held: set[Value] = {
        v.storage for v in (*graph.inputs, *graph.constants, *values_in(graph.outputs))
    }
    last_use: dict[Value, object] = {}
    for step in fused.steps:
        if isinstance(step, Extern):
            last_use.update(dict.fromkeys((value.storage for value in step.reads), step))
            if step.kind is not CallKind.LIBRARY or any(v.may_alias for v in step.results):
                held.update(value.storage for value in (*step.reads, *step.results))
        else:
            for kernel in step:
                last_use.update(dict.fromkeys(kernel.buffers, step if len(step) > 1 else kernel))

    dying_at: dict[object, list[Buffer]] = {}
    for value, user in last_use.items():
        if isinstance(value, Buffer) and value not in held:
            dying_at.setdefault(user, []).append(value)

    substitution = ValueSubstitution()
    steps: list[Extern | tuple[Kernel, ...]] = []
    for step in fused.steps:
        if isinstance(step, Extern):
            steps.append(substitution.map_extern(step))
            continue
        for kernel in () if step[0].device in on_triton else step:
            dying = [b for b in dying_at.get(kernel, ()) if b not in kernel.written]
            for buffer, store in {store.buffer: store for store in kernel.stores}.items():
                if dead := next((b for b in dying if _can_overwrite(kernel, store, b)), None):
                    substitution.update_value(buffer, overwrites=substitution.map_value(dead))
                    dying.remove(dead)
        steps.append(tuple(map(substitution.map_kernel, step)))
    return steps, substitution.map_arguments(graph.outputs)


def _can_overwrite(kernel: Kernel, store: Store, dead: Buffer) -> bool:
    """Only by the iteration that reads the same element, and reads no other."""
    if store.is_in_place or store.buffer.parts_of or store.buffer.layout != dead.layout:
        return False
    addresses = {address for buffer, address in kernel.accesses if buffer.storage is dead.storage}
    everywhere = kernel.parallel if products_in(kernel.nodes) else kernel.axes
    return store.axes == set(everywhere) and addresses == {store.address}
