"""Calling a workload, checking it, and describing the machine."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from loopfuse.timing import Call, copy_microseconds


def as_call(function: Callable[..., Any], args: tuple[Any, ...]) -> Call:
    """One call, which also computes gradients if an input wants them."""
    leaves = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not leaves:
        return lambda: function(*args)
    seeds: list[torch.Tensor] = []

    def forward_and_backward() -> Any:
        output = function(*args)
        if not seeds:
            steps = torch.arange(output.numel(), device=output.device) % 251
            seeds.append(steps.float().cos().to(output.dtype).view_as(output))
        return output, torch.autograd.grad(output, leaves, seeds)

    return forward_and_backward


def relative_error(function: Callable[..., Any], reference: Callable[..., Any], args: Any) -> float:
    """The worst difference in any result or mutated input, over that tensor's largest magnitude."""

    def outcome(each: Callable[..., Any]) -> list[torch.Tensor]:
        own = copy.deepcopy(args)
        leaves = tree_leaves((as_call(each, own)(), own))
        tensors = [x.detach() for x in leaves if isinstance(x, torch.Tensor)]
        return [torch.view_as_real(x) if x.is_complex() else x for x in tensors]

    worst = 0.0
    for got, want in zip(outcome(function), outcome(reference), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        scale = want.float().abs().max().clamp(1e-30)
        difference = (got.float() - want.float()).abs().max() / scale
        worst = max(worst, difference.nan_to_num(torch.inf).item())
    return worst


def tolerance(args: Any) -> float:
    """Two roundings of the narrowest float among the inputs, and room for long float32 sums."""
    dtypes = tree_leaves(tree_map_only(torch.Tensor, lambda x: x.dtype, args))
    return 2**-6 if torch.bfloat16 in dtypes else 2e-5


def copy_bandwidth(device: str) -> float:
    """GB/s, read plus written, of copying a tensor that no cache holds."""
    traffic = 1 << (31 if device == "cuda" else 29)
    return traffic / copy_microseconds(traffic, device) / 1e3


def hardware(device: str) -> str:
    versions = f"torch {torch.__version__}"
    if device == "cuda":
        import triton

        return f"{torch.cuda.get_device_name()}, {versions}, triton {triton.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    unit = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({unit}), {torch.get_num_threads()} threads, {versions}"
