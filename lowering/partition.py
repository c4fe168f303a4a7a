"""Splitting a training graph into forward and backward."""

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from loopfuse.lowering.builder import LOWERINGS, Settings
from loopfuse.lowering.gradient_sums import chain_scatters
from loopfuse.lowering.nodes import is_random
from loopfuse.lowering.random import draw_keys, with_keys
from loopfuse.lowering.symbols import SYMBOLIC
from loopfuse.lowering.torch_internals import (
    aten,
    min_cut_rematerialization_partition,
    must_recompute,
)


def partition(joint: fx.GraphModule, *args: Any, settings: Settings, **kwargs: Any) -> Any:
    if not settings.eager_random:
        _key_recomputed_draws(joint)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    _save_repeated_samples(forward, backward, kwargs["num_fwd_outputs"])
    chain_scatters(backward)
    if settings.cpu_is_cpp:
        _save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def _save_repeated_samples(
    forward: fx.GraphModule, backward: fx.GraphModule, result_count: int
) -> None:
    """Save each random value that both graphs would sample, as they do under a memory budget.

    The saved tensors follow the first `result_count` outputs of `forward`, and the saved sizes
    among the inputs of `backward`.
    """
    sampled = {node.name: node for node in forward.graph.nodes if is_random(node)}
    repeated = [node for node in backward.graph.nodes if is_random(node) and node.name in sampled]
    if not repeated:
        return
    output, inputs = forward.graph.output_node(), backward.graph.find_nodes(op="placeholder")
    first_tensor = next(node for node in inputs if not isinstance(node.meta["val"], SYMBOLIC))
    saved = []
    for node in repeated:
        is_tuple = isinstance(node.meta["val"], tuple | list)
        for value in list(node.users) if is_tuple else [node]:
            source = sampled[node.name]
            if is_tuple:
                with forward.graph.inserting_before(output):
                    source = forward.graph.node_copy(value, {node: source}.__getitem__)
            with backward.graph.inserting_before(first_tensor):
                placeholder = backward.graph.placeholder(f"saved_{value.name}")
            placeholder.meta = dict(source.meta)
            source.name = placeholder.name  # the graphs are matched by name
            value.replace_all_uses_with(placeholder)
            backward.graph.erase_node(value)
            saved.append(source)
        if is_tuple:
            backward.graph.erase_node(node)
    results: Any = output.args[0]
    output.args = ((*results[:result_count], *saved, *results[result_count:]),)
    backward.graph.eliminate_dead_code()
    forward.recompile()
    backward.recompile()


def _save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """What follows a generated convolution is computed channels-last, so it is saved that way.

    Each graph goes on with a copy in the traced layout, which inlining removes.
    """
    convolved: set[fx.Node] = set()
    for node in forward.graph.nodes:
        traced = node.meta.get("val")
        if node.target is aten.convolution.default:
            convolved |= {node} if traced.is_cpu and traced.dtype.itemsize >= 4 else set()
        elif not convolved.isdisjoint(node.all_input_nodes):
            convolved.add(node)
    output = forward.graph.output_node()
    returned: Any = list(output.args[0])  # type: ignore[arg-type]
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for at, node in list(enumerate(returned))[results:]:
        traced = node.meta.get("val") if node in convolved and node.name in placeholders else None
        if not (isinstance(traced, torch.Tensor) and traced.dim() == 4 and traced.is_contiguous()):
            continue
        if node in returned[:results] or traced.is_contiguous(memory_format=torch.channels_last):
            continue
        saved = returned[at] = _copy_after(node, node, torch.channels_last)
        restored = _copy_after(saved, saved, torch.contiguous_format)
        node.replace_all_uses_with(restored, lambda user: user not in (saved, output))  # noqa: B023

        placeholder, last = placeholders[node.name], list(placeholders.values())[-1]
        placeholder.meta["val"] = saved.meta["val"]
        restored = _copy_after(last, placeholder, torch.contiguous_format)
        placeholder.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        node.name, saved.name = saved.name, node.name  # the graphs are matched by name
    if convolved:
        output.args = (tuple(returned),)
        forward.recompile()
        backward.recompile()


def _copy_after(place: fx.Node, source: fx.Node, layout: torch.memory_format) -> fx.Node:
    traced = source.meta["val"]
    with place.graph.inserting_after(place), traced.fake_mode:
        copy = place.graph.call_function(aten.clone.default, (source,), {"memory_format": layout})
        copy.meta = source.meta | {"val": traced.clone(memory_format=layout)}
    return copy


def _key_recomputed_draws(joint: fx.GraphModule) -> None:
    """Under checkpointing, save two words for each draw, from which kernels repeat it.

    PyTorch would save the generator's state, and run the operator in ATen both times.
    """
    for node in list(joint.graph.nodes):
        if not (is_random(node) and must_recompute(node) and node.target in LOWERINGS):
            continue
        if node.kwargs.get("generator") is None and isinstance(node.meta["val"], torch.Tensor):
            traced = node.meta["val"]
            with joint.graph.inserting_before(node), traced.fake_mode:  # type: ignore[attr-defined]
                keys = joint.graph.call_function(
                    torch.ops.aten.randint.low,
                    (-(2**31), 2**31, [2]),
                    {"dtype": torch.int32, "device": traced.device},
                )
                keys.meta = node.meta | {
                    "val": draw_keys(traced.device),
                    "recompute": CheckpointPolicy.MUST_SAVE,
                }
            node.args, node.target = (keys, node.target, *node.args), with_keys
    joint.recompile()
