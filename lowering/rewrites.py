"""Rewrites of the user's graph, for calls that AOTAutograd would trace differently from eager.

They run before AOTAutograd, which decomposes or drops these calls before any backend sees them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from loopfuse.compiler.graph import leaves_of
from loopfuse.lowering import interpolation
from loopfuse.lowering.assertions import DEFAULT_ASSERTION_MESSAGE
from loopfuse.lowering.nodes import is_strided, name_of
from loopfuse.lowering.torch_internals import (
    aten,
    guard_or_false,
    is_wrapper,
    storage_identity,
)

Replacement = Callable[..., Any]
"""It takes the original function, and then the call's arguments."""


def rewrite_calls(module: fx.GraphModule) -> None:
    """Replace those calls in `module` and in its subgraphs."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        replacements = {n: found for n in each.graph.nodes if (found := _find_replacement(n))}
        for node, replacement in replacements.items():
            node.op, node.target = "call_function", _bind_function(replacement, _get_function(node))
        if replacements:
            each.recompile()


def _get_function(node: fx.Node) -> Any:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target


def _bind_function(replacement: Replacement, function: Any) -> Callable[..., Any]:
    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(function, *args, **kwargs)

    return call_replacement


def _get_traced_value(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _find_replacement(node: fx.Node) -> Replacement | None:
    if node.op not in ("call_function", "call_method"):
        return None
    name = name_of(node.target)
    if name.startswith("_foreach_") and name.endswith("_"):
        return _call_foreach_in_order if _reads_earlier_target(node) else None
    replacement = _REPLACEMENTS.get(_get_function(node))
    operands = map(_get_traced_value, node.all_input_nodes) if replacement else ()
    return None if any(map(is_wrapper, operands)) else replacement


def _reads_earlier_target(node: fx.Node) -> bool:
    """Return whether the in-place `_foreach_` call `node` uses a tensor after it has written it."""
    arguments = [*node.args, *node.kwargs.values()]
    lists = [each for each in arguments if isinstance(each, list | tuple)]
    written: set[int] = set()
    for index in range(len(lists[0]) if lists else 0):
        operands = _select_operands(arguments, index)
        traced = (_get_traced_value(x) for x in leaves_of(operands) if isinstance(x, fx.Node))
        storages = [storage_identity(x) for x in traced if is_strided(x) and not is_wrapper(x)]
        if written.intersection(storages):
            return True
        written.update(storages[:1])
    return False


def _select_operands(arguments: Sequence[Any], index: int) -> list[Any]:
    return [x[index : index + 1] if isinstance(x, list | tuple) else x for x in arguments]


def _call_foreach_in_order(function: Any, *args: Any, **kwargs: Any) -> Any:
    targets = next(x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple))
    for index in range(len(targets)):
        keywords = zip(kwargs, _select_operands(list(kwargs.values()), index), strict=True)
        function(*_select_operands(args, index), **dict(keywords))
    return targets


def _assert_with_message(
    _: Any, input: Tensor, assert_msg: str = DEFAULT_ASSERTION_MESSAGE
) -> None:
    """Tracing drops the overload that has no message as dead code."""
    aten._assert_async.msg(input, assert_msg)


def _scan_contiguous(function: Any, combine: Any, leaves: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager interleaves contiguous results, and tracing gives them the strides of `leaves`."""
    copies = [x if guard_or_false(x.size(0) < 2) else x.contiguous() for x in leaves]
    return function(combine, type(leaves)(copies), *args, **kwargs)


def _scan_without_aliases(function: Any, combine: Any, *args: Any, **kwargs: Any) -> Any:
    """A result of `combine` that the backward pass saves would be returned twice, and rejected."""
    if not torch.is_grad_enabled():
        return function(combine, *args, **kwargs)

    def combine_and_clone(*operands: Any) -> list[Any]:
        return [x.clone() if isinstance(x, Tensor) else x for x in combine(*operands)]

    return function(combine_and_clone, *args, **kwargs)


def _pool_contiguous(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Without a gradient, the CPU's `max_pool1d` has its own kernel, whose result is contiguous."""
    result = function(input, *args, **kwargs)
    needs_gradient = input.requires_grad and torch.is_grad_enabled()
    has_own_kernel = input.is_cpu and not needs_gradient and isinstance(result, Tensor)
    return result.contiguous() if has_own_kernel else result


def _check_classes(function: Any, tensor: Tensor, num_classes: int = -1) -> Any:
    if not guard_or_false(num_classes == -1):
        is_valid = ((tensor >= 0) & (tensor < num_classes)).all()
        aten._assert_async.msg(is_valid, "Class values must be non-negative and below num_classes.")
    return function(tensor, num_classes)


def _fill_by_mask(
    function: Any, input: Tensor, dim: int, index: Tensor, value: Any, *, in_place: bool = False
) -> Any:
    """The gradient of a tensor `value` needs the distinct indices, which are traced as one."""
    if not (isinstance(value, Tensor) and value.requires_grad and input.dim()):
        return function(input, dim, index, value)
    mask = input.new_zeros(input.size(dim), dtype=torch.bool).index_fill(0, index, True)
    mask = mask.view(-1, *[1] * (input.dim() - 1 - dim % input.dim()))
    return (input if in_place else input.clone()).masked_fill_(mask, value)


def _register_replacements() -> dict[Any, Replacement]:
    higher_order = torch.ops.higher_order
    rules: list[tuple[Replacement, list[Any]]] = [
        (
            _assert_with_message,
            [torch._assert_async, aten._assert_async, aten._assert_async.default],
        ),
        (_scan_contiguous, [higher_order.associative_scan]),
        (_scan_without_aliases, [higher_order.scan]),
        (_pool_contiguous, [F.max_pool1d, torch.max_pool1d, aten.max_pool1d.default]),
        *interpolation.list_upsample_rules(),
    ]
    if torch.__version__ < "2.12":
        rules += [
            (_check_classes, [F.one_hot, aten.one_hot.default]),
            (_fill_by_mask, [torch.index_fill, Tensor.index_fill, aten.index_fill.int_Tensor]),
            (
                functools.partial(_fill_by_mask, in_place=True),
                [Tensor.index_fill_, aten.index_fill_.int_Tensor],
            ),
        ]
    return {function: replacement for replacement, functions in rules for function in functions}


_REPLACEMENTS = _register_replacements()
