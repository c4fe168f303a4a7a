"""Replacing values throughout a program. Values are immutable, so graphs may share them."""

from dataclasses import replace
from typing import Any, cast

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.graph import Extern, Graph, Stage, View
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.traversal import Rewriter


class ValueSubstitution:
    """A map from values to updated copies, and to copies of the values that refer to those.

    Update a value before mapping anything that refers to it: program order does.
    """

    def __init__(self) -> None:
        self._replacements: dict[Value, Value] = {}
        self._rewrite = Rewriter(then=self._map_load)

    def update_value(self, value: Value, **fields: Any) -> None:
        """Map `value` to a copy that has the given `fields`."""
        self._replacements[value] = replace(self.map_value(value), **fields)

    def map_value[T: Value](self, value: T) -> T:
        if isinstance(value, Buffer) and value.parts_of:
            return cast(T, self.map_value(value.parts_of).parts)
        if value not in self._replacements:
            fields: dict[str, Any] = {"may_alias": tuple(map(self.map_value, value.may_alias))}
            if isinstance(value, Buffer) and value.overwrites:
                fields["overwrites"] = self.map_value(value.overwrites)
            is_unchanged = all(getattr(value, name) == field for name, field in fields.items())
            self._replacements[value] = value if is_unchanged else replace(value, **fields)
        return cast(T, self._replacements[value])

    def map_arguments(self, arguments: Any) -> Any:
        """Return `arguments` with each value and view in its containers mapped."""
        match arguments:
            case Value():
                return self.map_value(arguments)
            case View():
                return replace(arguments, buffer=self.map_value(arguments.buffer))
            case dict():
                return {key: self.map_arguments(item) for key, item in arguments.items()}
            case list():
                return list(map(self.map_arguments, arguments))
            case tuple():
                return tuple(map(self.map_arguments, arguments))
        return arguments

    def map_extern(self, call: Extern) -> Extern:
        names = "args", "kwargs", "unpacked", "overwritten"
        return replace(call, **{name: self.map_arguments(getattr(call, name)) for name in names})

    def map_stage(self, stage: Stage) -> Stage:
        if all(self.map_value(value) is value for value in (*stage.reads, stage.buffer)):
            return stage
        body, position = self._rewrite(stage.body), tuple(map(self._rewrite.index, stage.position))
        return replace(stage, buffer=self.map_value(stage.buffer), body=body, position=position)

    def map_kernel(self, kernel: Kernel) -> Kernel:
        """Return `kernel`, which must not be scheduled yet, with its buffers mapped."""
        if all(self.map_value(buffer) is buffer for buffer, _ in kernel.accesses):
            return kernel
        stores = (
            replace(store.rewritten(self._rewrite), buffer=self.map_value(store.buffer))
            for store in kernel.stores
        )
        return replace(kernel, stores=tuple(stores))

    def map_graph(self, graph: Graph) -> Graph:
        return replace(
            graph,
            inputs=self.map_arguments(graph.inputs),
            constants={self.map_value(value): data for value, data in graph.constants.items()},
            steps=tuple(
                self.map_stage(step) if isinstance(step, Stage) else self.map_extern(step)
                for step in graph.steps
            ),
            outputs=self.map_arguments(graph.outputs),
            traced_as={self.map_value(value): name for value, name in graph.traced_as.items()},
        )

    def _map_load(self, node: ir.Node) -> ir.Node:
        if not isinstance(node, ir.Load):
            return node
        return ir.load(self.map_value(node.buffer), node.indices, node.mask)
