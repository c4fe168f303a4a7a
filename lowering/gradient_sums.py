"""The gradients of several lookups in one tensor, scattered into one buffer.

Autograd gives each lookup zeros of its own, and adds the results: sixteen for a bicubic resize.
"""

import torch
from torch import fx

from loopfuse.lowering.nodes import name_of
from loopfuse.lowering.torch_internals import aten


def chain_scatters(backward: fx.GraphModule) -> None:
    graph = backward.graph
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        first, second = total.args
        if total.kwargs or not (_is_part_of(first, total) and _is_part_of(second, total)):
            continue
        if first is second or not (_starts_from_zeros(first) and _is_zeros(second.args[0])):
            continue
        zeros = second.args[0]
        total.prepend(second)
        second.update_arg(0, first)
        total.replace_all_uses_with(second)
        graph.erase_node(total)
        if not zeros.users:
            graph.erase_node(zeros)
    backward.recompile()


def _is_part_of(term: object, total: fx.Node) -> bool:
    """Whether it is a scatter that only `total` reads. Narrower types would round at each step."""
    if not (isinstance(term, fx.Node) and _scatters_a_sum(term) and len(term.users) == 1):
        return False
    traced = [node.meta["val"] for node in (term, total)]
    layouts = {str((x.dtype, x.device, x.shape, x.stride())) for x in traced}  # text adds no guard
    return len(layouts) == 1 and traced[0].dtype in (torch.float32, torch.float64)


def _scatters_a_sum(node: fx.Node) -> bool:
    if node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        return node.args[3:] == (True,)
    return node.target in (aten.index_add.default, aten.scatter_add.default)


def _is_zeros(node: object) -> bool:
    return isinstance(node, fx.Node) and name_of(node.target) in ("new_zeros", "zeros")


def _starts_from_zeros(node: fx.Node) -> bool:
    """Small terms that were added one by one to a large value would be lost."""
    while isinstance(base := node.args[0], fx.Node) and _scatters_a_sum(base):
        node = base
    return _is_zeros(base)
