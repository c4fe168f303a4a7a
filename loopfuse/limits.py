"""The largest programs that loopfuse accepts. Real models are far below both."""

import torch
from torch import fx

from loopfuse.errors import UsageError

MAX_OPERATORS = 200_000
MAX_RANK = 32


def check_limits(module: fx.GraphModule) -> None:
    nodes = module.graph.nodes
    if len(nodes) > MAX_OPERATORS:
        raise UsageError(
            f"loopfuse compiles graphs of up to {MAX_OPERATORS} operators, and this one has "
            f"{len(nodes)}. Compile the body of its loop instead"
        )
    for node in nodes:
        traced = node.meta.get("val", node.meta.get("example_value"))
        if isinstance(traced, torch.Tensor) and traced.dim() > MAX_RANK:
            raise UsageError(
                f"loopfuse compiles tensors of up to {MAX_RANK} dimensions, and {node.name} has "
                f"{traced.dim()}"
            )
