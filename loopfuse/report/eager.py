"""What eager would do for a traced graph, which reports compare with."""

from collections import defaultdict

import torch
from torch import fx

from loopfuse.compiler.graph import leaves_of
from loopfuse.lowering.nodes import name_of
from loopfuse.lowering.sizes import hint_of

LOOKUP_OPERATORS = "embedding", "index", "gather"
"""Prefixes of the operators that read no more of an operand than their result holds."""


def eager_work(module: fx.GraphModule) -> tuple[int, int]:
    """How many operators eager would run, views aside, and the bytes that they read and write."""
    operators: dict[object, set[fx.Node]] = defaultdict(set)
    for node in module.graph.nodes:
        if node.op == "call_function" and _bytes(node) and not _is_view(node):
            names = [source.name for source in node.meta.get("from_node", ())]
            parent = str(node.meta.get("original_aten", "")), node.meta.get("seq_nr"), *names[:1]
            operators[parent if parent[0] else node].add(node)

    base: dict[fx.Node, fx.Node] = {}
    readers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    for node in module.graph.nodes:
        sources = [base[source] for source in node.all_input_nodes]
        base[node] = sources[0] if sources and _is_view(node) else node
        for source in () if _is_view(node) else sources:
            readers[source].add(node)

    total = 0
    for nodes in operators.values():
        read = {base[x]: _bytes(x) for node in nodes for x in node.all_input_nodes}
        made = [_bytes(node) for node in nodes if readers[node] - nodes]
        is_lookup = any(name_of(node.target).startswith(LOOKUP_OPERATORS) for node in nodes)
        most = max(made, default=0) if is_lookup else 1 << 62
        total += sum(made) + sum(
            min(size, _bytes(x), most) for x, size in read.items() if x not in nodes
        )
    return len(operators), total


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or name_of(node.target) in (
        "getitem",
        "_unsafe_view",
    )


def _bytes(node: fx.Node) -> int:
    tensors = [x for x in leaves_of(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    return sum((hint_of(x.numel()) or 0) * x.element_size() for x in tensors)
