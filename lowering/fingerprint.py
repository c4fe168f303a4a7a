"""Everything about a traced graph that lowering looks at, as a key for what it compiles to."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from loopfuse.compiler.graph import leaves_of
from loopfuse.lowering.nodes import attribute_of
from loopfuse.lowering.symbols import SYMBOLIC
from loopfuse.lowering.torch_internals import OpOverload, storage_identity

_LITERALS = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    OpOverload,
    fx.Node,
)


@dataclass(frozen=True)
class Fingerprint:
    key: list[object]
    objects: list[object]
    """The graph's operators and constants. Equal keys have their counterparts in the same order."""
    environment: Any
    """The `ShapeEnv` of its symbols, if it has any."""


def fingerprint(module: fx.GraphModule) -> Fingerprint | None:
    """None for a graph that holds something whose text does not say what it is."""
    storages: dict[int, int] = {}
    environments: list[Any] = []
    spell = functools.cache(str)

    def describe(traced: object) -> object:
        if isinstance(traced, SYMBOLIC):
            environments.append(traced.node.shape_env)
            return spell(traced.node.expr), traced.node.hint
        if isinstance(traced, list | tuple):
            return list(map(describe, traced))
        if not isinstance(traced, torch.Tensor):
            return traced if isinstance(traced, _LITERALS) else type(traced)
        facts = [traced.dtype, traced.device, traced.layout, traced.is_conj(), traced.is_neg()]
        if traced.layout is not torch.strided or traced.is_nested:
            return facts, describe(traced.shape)
        storage = storages.setdefault(storage_identity(traced), len(storages))
        return facts, storage, describe([traced.shape, traced.stride(), traced.storage_offset()])

    key: list[object] = [torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()]
    objects: list[object] = []
    for node in module.graph.nodes:
        arguments = list(leaves_of([node.args, node.kwargs]))
        target = attribute_of(node, module) if node.op == "get_attr" else node.target
        if isinstance(target, fx.GraphModule) or not all(
            isinstance(x, _LITERALS) for x in arguments
        ):
            return None
        if node.op in ("get_attr", "call_function"):
            objects += [target, *(x for x in arguments if isinstance(x, OpOverload))]
        name = getattr(node.target, "__module__", ""), getattr(node.target, "__name__", "")
        traced = describe(node.meta.get("val", target if node.op == "get_attr" else None))
        key.append(
            (
                node.op,
                node.name,
                name,
                node.args,
                node.kwargs,
                traced,
                node.meta.get("unbacked_bindings"),
            )
        )
    environment = environments[0] if environments else None
    if environment:
        key += [[spell(guard.expr) for guard in environment.guards], environment.frozen]
        key += [environment.var_to_range, sorted(map(spell, environment.divisible))]
    return Fingerprint(key, objects, environment)
