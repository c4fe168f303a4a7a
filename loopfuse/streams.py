"""Graphs that use several streams. The work between two stream operations is a graph of its own.

Autograd then runs each backward graph on the stream of its forward graph, as it does in eager.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.nodes import attribute_of, extract_subgraph


class _Segment(NamedTuple):
    stream_index: int | None
    """Among Dynamo's external objects. None stands for the caller's stream."""
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    run: Callable[..., Any]


def uses_streams(module: fx.GraphModule) -> bool:
    """Return whether Dynamo's graph `module` enters a stream, or operates on streams or events."""
    nodes = module.graph.nodes
    return any(_get_stream_index(node) is not None or _is_stream_operation(node) for node in nodes)


def compile_by_stream(module: fx.GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `module`, with each segment compiled by `backend`."""
    graph = module.graph
    # Dynamo never traces code that was generated while it compiled, so the first call splits it.
    get_segments = functools.cache(lambda: list(_split_segments(module, backend)))
    attributes = {n: attribute_of(n, module) for n in graph.find_nodes(op="get_attr", sort=False)}
    placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]

    def run_segments(*args: Any) -> Any:
        # Values live until the end: another stream may still be reading them.
        values: dict[fx.Node, Any] = attributes | dict(zip(placeholders, args, strict=True))
        objects = internals.get_external_objects()
        for stream_index, inputs, outputs, run in get_segments():
            with _enter_stream(None if stream_index is None else objects[stream_index]):
                values.update(zip(outputs, run(*(values[node] for node in inputs)), strict=True))
            internals.set_external_objects(objects)  # a nested graph replaces them
        return fx.node.map_arg(results, values.__getitem__)

    return run_segments


def _split_segments(module: fx.GraphModule, backend: Callable[..., Any]) -> Iterator[_Segment]:
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    for (stream_index, is_eager), nodes in itertools.groupby(
        calls, lambda node: (_get_stream_index(node), _must_run_eagerly(node))
    ):
        subgraph, inputs, outputs = extract_subgraph(list(nodes), module)
        for node in subgraph.graph.nodes:
            node.meta.pop("custom", None)
        run = subgraph.forward if is_eager else torch.compile(subgraph, backend=backend)
        yield _Segment(stream_index, inputs, outputs, run)


def _enter_stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """It enters a copy of `stream`, which the caller may have entered already."""
    if stream is None:
        return contextlib.nullcontext()
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


def _get_stream_index(node: fx.Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def _is_stream_operation(node: fx.Node) -> bool:
    values = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Stream | torch.Event) for value in values) or (
        node.op == "call_function" and str(node.target).startswith("streams.")
    )


def _must_run_eagerly(node: fx.Node) -> bool:
    """Changes of grad mode and autocast have no traced value, and may span several segments."""
    is_untraced = node.op == "call_function" and node.meta.get("example_value") is None
    return _is_stream_operation(node) or (is_untraced and "setitem" not in node.name)
