"""Questions about a traced graph's nodes and their values."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx

from loopfuse.lowering.torch_internals import schema_of


def name_of(operator: object) -> str:
    return str(getattr(getattr(operator, "overloadpacket", operator), "__name__", operator))


def is_random(node: fx.Node) -> bool:
    """Attention has the tag of a random operator, but only samples values for its dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bind_arguments(node.target, node.args, node.kwargs).get("dropout_p") != 0


def bind_arguments(
    operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the value of each parameter in the schema of `operator`, by name."""
    parameters = schema_of(operator).arguments
    defaults = {each.name: each.default_value for each in parameters}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def restrides(node: fx.Node) -> bool:
    """Whether it addresses its operand's storage, and not its elements."""
    return name_of(node.target).startswith("as_strided")


def counts_from_storage(node: fx.Node) -> bool:
    """Whether it also gives an offset, which does not move with its operand's."""
    if not restrides(node):
        return False
    later = node.args[3 + name_of(node.target).endswith("scatter") :]
    return (later[0] if later else node.kwargs.get("storage_offset")) is not None


def attribute_of(node: fx.Node, module: fx.GraphModule) -> object:
    """What a `get_attr` node stands for."""
    return functools.reduce(getattr, str(node.target).split("."), module)


def is_strided(traced: object) -> TypeGuard[torch.Tensor]:
    return isinstance(traced, torch.Tensor) and traced.layout is torch.strided


def mutated_arguments(node: fx.Node) -> list[Any]:
    return select_mutated_arguments(node.target, node.args, node.kwargs)


def select_mutated_arguments(
    operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    schema = schema_of(operator)
    if schema is None or not schema.is_mutable:
        return []
    values = bind_arguments(operator, args, kwargs)
    return [
        values[argument.name]
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]


def extract_subgraph(
    nodes: Sequence[fx.Node], root: fx.GraphModule | None = None
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """Return `nodes` as a module, the nodes that it takes, and those that it returns.

    It keeps the attributes of `root` that they read. Without `root`, those are inputs too.
    """
    graph, inside = fx.Graph(), set(nodes)
    sources = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs = [source for source in sources if root is None or source.op != "get_attr"]
    copies = {source: graph.placeholder(source.name.lstrip("_")) for source in inputs}
    for source, copy in copies.items():
        copy.meta = dict(source.meta)
    for node in (*(source for source in sources if source not in copies), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule({} if root is None else root, graph), inputs, outputs
