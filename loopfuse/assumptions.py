"""What tracing takes for granted, and Dynamo's guards do not check.

A call that breaks one of these runs the traced operators in eager, with a warning.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.nodes import counts_from_storage, is_strided
from loopfuse.lowering.random import with_keys
from loopfuse.runtime.operands import find_active_transform, find_overlap, find_unreadable_tensor

Check = Callable[[Sequence[Any]], str | None]
"""Says what is wrong with a call's arguments, if anything is."""


def checked_forward(
    compiled: Callable[..., Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    is_written: Sequence[bool],
) -> Callable[..., Any]:
    """`is_written` is for the inputs that AOTAutograd passes on. It merges those that overlap."""
    has_merged = len(is_written) < len(inputs)
    if len(is_written) != len(inputs):
        is_written = [any(is_written)] * len(inputs)
    written = {at for at, each in enumerate(is_written) if each}
    places = [at for at, x in enumerate(inputs) if is_strided(x) and not internals.is_wrapper(x)]
    checks: list[Check] = []
    if any(inputs[at]._is_zerotensor() for at in places):
        checks.append(lambda _: "an input is a tensor of zeros that has no memory")
    if not all(type(inputs[at]) in (torch.Tensor, torch.nn.Parameter) for at in places):
        checks.append(lambda args: find_unreadable_tensor(tuple(args[at] for at in places)))
    if not written.isdisjoint(places) and len(places) > 1:
        checks.append(_stay_apart(inputs, places, written))
        if has_merged:
            checks.append(_overlap_as_traced(module, inputs, places))
    if any(map(counts_from_storage, module.graph.nodes)):
        checks.append(_keep_their_offsets(inputs, places))
    awaits_fake_call = internals.is_first_call_fake()

    def call(*args: Any) -> Any:
        nonlocal awaits_fake_call
        if awaits_fake_call:  # AOTAutograd answers it without running the graph
            awaits_fake_call = False
            return compiled(*args)
        reason = find_active_transform(args)
        for check in checks:
            reason = reason or check(args)
        if reason:
            _warn(reason)
            return module(*args)
        return compiled(*args)

    return call


def checked_backward(
    run: Run, module: fx.GraphModule, compile_part: Callable[[fx.GraphModule], Run]
) -> Run:
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    places = [at for at, x in inputs if "tangents" in x.name and is_strided(x.meta.get("val"))]
    samples = [node for node in module.graph.nodes if node.target is with_keys]
    get_sampler = functools.cache(lambda: compile_part(_extract_producers(module, samples)))

    def call(args: list[Any]) -> Any:
        reason = find_active_transform(tuple(args))
        for at in places:
            if args[at] is not None and not internals.has_storage(args[at]):
                reason = "its gradients are batched by vmap"
        if not reason:
            return run(args)
        _warn(reason)
        # Only a kernel can sample the forward kernels' random numbers again.
        known = dict(zip(samples, get_sampler()(list(args)), strict=True)) if samples else {}
        return fx.Interpreter(module).run(*args, initial_env=known)

    return call


def _extract_producers(module: fx.GraphModule, results: Sequence[fx.Node]) -> fx.GraphModule:
    """Return a graph that takes the inputs of `module` and computes only `results`."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in results])
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)


def _warn(reason: str) -> None:
    warnings.warn(f"loopfuse runs this call of a graph in eager, because {reason}", stacklevel=2)


def _stay_apart(inputs: Sequence[Any], places: Sequence[int], written: set[int]) -> Check:
    firsts: dict[int, int] = {}
    storages = [internals.storage_identity(inputs[at]) for at in places]
    groups = [firsts.setdefault(storage, number) for number, storage in enumerate(storages)]
    numbers = {number for number, at in enumerate(places) if at in written}
    reason = "an input that it writes to overlaps another, and did not when it was traced"
    return lambda args: find_overlap([args[at] for at in places], numbers, groups) and reason


def _overlap_as_traced(
    module: fx.GraphModule, inputs: Sequence[Any], places: Sequence[int]
) -> Check:
    """Merged inputs are views of one block. Its size, and their places in it, may be constants."""
    traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    sharers = Counter(internals.storage_identity(inputs[at]) for at in places)
    expected = {
        at: [n if isinstance(n, int) else None for n in _place_in_block(traced[at])]
        for at in places
        if sharers[internals.storage_identity(inputs[at])] > 1
    }

    def check(args: Sequence[Any]) -> str | None:
        for at, numbers in expected.items():
            found = _place_in_block(args[at])
            if len(found) != len(numbers) or any(
                want not in (None, got) for want, got in zip(numbers, found, strict=True)
            ):
                return "its inputs overlap in another way than when it was traced"
        return None

    return check


def _place_in_block(x: torch.Tensor) -> tuple[Any, ...]:
    if (base := x._base) is None:
        return x.storage_offset(), x.untyped_storage().nbytes()
    return x.storage_offset(), base.storage_offset(), *base.shape, *base.stride()


def _keep_their_offsets(inputs: Sequence[Any], places: Sequence[int]) -> Check:
    offsets = [inputs[at].storage_offset() for at in places]
    reason = "it calls as_strided with an offset, and an input has moved within its storage"
    return lambda args: None if [args[at].storage_offset() for at in places] == offsets else reason
