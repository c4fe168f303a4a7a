"""An operator that is not lowered, as a call that the host makes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from loopfuse.compiler.buffer import Value
from loopfuse.compiler.graph import CallKind, Extern, values_in
from loopfuse.lowering import control_flow
from loopfuse.lowering.builder import Builder
from loopfuse.lowering.libraries import DIRECT_BINDINGS, classify, is_native
from loopfuse.lowering.nodes import is_random, is_strided, mutated_arguments
from loopfuse.lowering.tensor import on_host
from loopfuse.lowering.torch_internals import schema_of, storage_identity


def call_aten(
    b: Builder,
    node: fx.Node,
    lowered: Callable[[Any], Any],
    reason: str,
    symbols: Mapping[str, str],
) -> Any:
    """Adds the call, and returns its results as lowerings see them.

    `lowered` replaces the nodes in some arguments. `symbols` are those that the call defines.
    """
    unpacked: list[tuple[Value, str]] = []

    def aliased_operands(result: object) -> Iterator[Value]:
        for source in node.all_input_nodes:
            if _may_share_memory(result, source.meta.get("val")):
                yield from values_in(on_host(lowered(source)))

    def unpack(traced: Any, path: str) -> Any:
        if isinstance(traced, list | tuple):
            return [unpack(item, f"{path}[{at}]") for at, item in enumerate(traced)]
        if isinstance(traced, dict):
            return {key: unpack(item, f"{path}[{key!r}]") for key, item in traced.items()}
        if traced is None or isinstance(traced, bool | int | float):
            return traced
        held = b.held(traced, may_alias=tuple(aliased_operands(traced)))
        if isinstance(value := on_host(held), Value):
            unpacked.append((value, path))
        return held

    results = unpack(b.traced, "")
    if b.traced is None and node.users:
        unpacked.append((results := Value(b.fresh("v")), ""))

    if mutated := on_host(lowered(mutated_arguments(node))):
        b.computed.clear()  # the same expression may now have another value
    schema = schema_of(node.target)
    is_aten = schema is not None and schema.name.startswith("aten::")
    function = DIRECT_BINDINGS.get(node.target, node.target)
    kind, reason = classify(node, reason)
    if node.target in control_flow.ON_HOST:
        function, kind = control_flow.ON_HOST[node.target], CallKind.HOST
        reason = "it chooses which compiled graph to run"
    call = Extern(
        function,
        on_host(lowered(node.args)),
        on_host(lowered(node.kwargs)),
        tuple(unpacked),
        (b.origin,),
        kind,
        reason,
        tuple(symbols.items()),
        overwritten=list(values_in(mutated)),
        is_ordered=is_random(node) or not is_aten,
        is_barrier=bool(symbols or mutated or not unpacked),
    )
    may_join = b.settings.cpu_is_cpp and b.settings.calls_torch_natively
    b.steps.append(replace(call, is_native=may_join and is_native(call, node.target)))
    return results


def _may_share_memory(first: object, second: object) -> bool:
    if is_strided(first) and is_strided(second):
        return storage_identity(first) == storage_identity(second)
    return True
