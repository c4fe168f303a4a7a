"""Operators whose traced strides would differ from eager's, for operands in unusual layouts.

Copies put the operands, or the result, in the layout that eager gives. Inlining removes them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from loopfuse.lowering.torch_internals import (
    aten,
    compute_elementwise_output_strides,
    guard_or_false,
    suggest_memory_format,
)

Definition = Callable[..., Any]

ELEMENTWISE = """
    complex copysign div floor_divide heaviside logaddexp logaddexp2
    logical_and logical_or logical_xor special_xlog1py xlogy
"""
BROADCASTING = """
    add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor div.Tensor_mode floor_divide.default
    remainder.Tensor fmod.Tensor pow.Tensor_Tensor atan2 hypot nextafter gcd lcm copysign.Tensor
    maximum minimum fmax fmin clamp.Tensor clamp_min.Tensor clamp_max.Tensor where.self
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor logical_and logical_or logical_xor
    bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor
    bitwise_left_shift.Tensor bitwise_right_shift.Tensor
    addcdiv addcmul lerp complex polar heaviside logaddexp logaddexp2 xlogy.Tensor
    special_xlog1py.default
"""
CONTIGUOUS_ON_CPU = "log_sigmoid_forward nll_loss_forward nll_loss2d_forward"
EDGE_PADDINGS = "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional _batch_norm_no_update
"""


def elementwise(
    operator: Definition, definition: Definition | None, *args: Any, **kwargs: Any
) -> Any:
    """Eager lays these out as it does any product of the two operands."""
    traces_rightly = operator.__name__ in ("div.Tensor", "div.Scalar")
    if not _are_contiguous(args) and not traces_rightly:
        result = contiguous(operator, definition, *args, **kwargs)
        left, right = args[:2]
        if result.is_cpu and result.is_floating_point():  # eager casts first, which makes copies
            left, right = (x.to(result.dtype) if torch.is_tensor(x) else x for x in (left, right))
        return aten.copy(torch.empty_like(left * right, dtype=result.dtype), result)
    return definition(*args, **kwargs) if definition else NotImplemented


def outer_broadcast(
    operator: Definition, definition: Definition | None, *args: Any, **kwargs: Any
) -> Any:
    """Eager gives a missing dimension a stride of 0. Tracing does not, if its size is to be 1.

    That stride can break the tie between dimensions that no one operand has both of.
    """
    tensors = [x for x in args if isinstance(x, torch.Tensor) and x.dim()]
    rank = max((x.dim() for x in tensors), default=0)
    if rank > 2 and _ranks_decide_the_layout(tensors, rank):
        padded = [_with_rank(x, rank) for x in args]
        operands = padded[::-1] if operator is aten.rsub.Tensor else padded
        return _laid_out_by(operands, operator(*padded, **kwargs))
    return definition(*args, **kwargs) if definition else NotImplemented


def _ranks_decide_the_layout(tensors: Sequence[torch.Tensor], rank: int) -> bool:
    if all(x.dim() == rank for x in tensors):
        return False
    spans = [{d for d in range(-x.dim(), 0) if not guard_or_false(x.size(d) == 1)} for x in tensors]
    whole = set[int]().union(*spans)
    if any(x.dim() == rank and span == whole for x, span in zip(tensors, spans, strict=True)):
        return False
    return len(whole) > 1 and not whole.issuperset(range(-rank, -min(x.dim() for x in tensors)))


def _with_rank(x: Any, rank: int) -> Any:
    while isinstance(x, torch.Tensor) and 0 < x.dim() < rank:
        x = x.expand(2, *x.shape)[:1]
    return x


def in_one_step(_: Definition, definition: Definition, *args: Any, **kwargs: Any) -> Any:
    """Eager picks a layout from all three operands, where the definition sees two at a time."""
    result = definition(*args, **kwargs)
    return result if _are_contiguous(args) else _laid_out_by(args, result)


def _laid_out_by(operands: Sequence[Any], result: torch.Tensor) -> Any:
    tensors = (x for x in operands if isinstance(x, torch.Tensor))
    strides = compute_elementwise_output_strides(*(x.expand(result.shape) for x in tensors))
    if _has_strides(result, strides):
        return result
    return aten.copy(result.new_empty_strided(result.shape, strides), result)


def contiguous_on_cpu(_: Definition, definition: Definition, *args: Any, **kwargs: Any) -> Any:
    copies = [x.contiguous() if isinstance(x, torch.Tensor) and x.is_cpu else x for x in args]
    return definition(*copies, **kwargs)


def batch_norm(
    _: Definition, definition: Definition, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """On the CPU the result is channels-last or contiguous."""
    x = x.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu else x
    return definition(x, *args, **kwargs)


def like_its_input(
    _: Definition, definition: Definition, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """For a loss, unless it is reduced."""
    result = definition(x, *args, **kwargs)
    return aten.copy(torch.empty_like(x), result) if result.dim() > 1 else result


def dropout_backward(_: Definition, definition: Definition, *args: Any, **kwargs: Any) -> Any:
    """On the CPU it is a plain product of the gradient, the mask and the scale."""
    return args[0] * args[1] * args[2] if args[0].is_cpu else definition(*args, **kwargs)


def contiguous(operator: Definition, _: Definition | None, *args: Any, **kwargs: Any) -> Any:
    if _are_contiguous(args):
        return NotImplemented
    return operator(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def channels_last_on_cpu(
    operator: Definition, _: Definition | None, x: torch.Tensor, *args: Any
) -> Any:
    """Older releases trace a contiguous result."""
    layout = suggest_memory_format(x)
    if not x.is_cpu or layout is torch.contiguous_format or x.is_contiguous():
        return NotImplemented
    return operator(x.contiguous(), *args).contiguous(memory_format=layout)


def onto_a_copy(operator: Definition, _: Definition | None, x: torch.Tensor, *args: Any) -> Any:
    """Older releases trace a result that is broadcast like its base."""
    dims = zip(x.shape, x.stride(), strict=True)
    if not any(guard_or_false(stride == 0) and guard_or_false(size > 1) for size, stride in dims):
        return NotImplemented
    return operator(x.clone(), *args)


def onto_a_clone(operator: Definition, _: Definition | None, x: torch.Tensor, *args: Any) -> Any:
    """Eager keeps the order of the dimensions, which tracing does only if there are no gaps."""
    dense = x.clone()
    return NotImplemented if _has_strides(x, dense.stride()) else operator(dense, *args)


def _are_contiguous(operands: Sequence[Any]) -> bool:
    return all(x.is_contiguous() for x in operands if isinstance(x, torch.Tensor))


def _has_strides(x: torch.Tensor, strides: Sequence[int]) -> bool:
    return all(guard_or_false(a == b) for a, b in zip(x.stride(), strides, strict=True))


RULES: dict[str, Definition] = {
    CONTIGUOUS_ON_CPU: contiguous_on_cpu,
    BATCH_NORMS: batch_norm,
    "addcdiv addcmul": in_one_step,
    "binary_cross_entropy huber_loss": like_its_input,
    "native_dropout_backward": dropout_backward,
}
"""Each wraps its operators' definitions, where they have one."""

RULES_FOR_LOWERED: dict[str, Definition] = {
    ELEMENTWISE: elementwise,
    BROADCASTING: outer_broadcast,
    "normal": contiguous,
    EDGE_PADDINGS: channels_last_on_cpu,
    "diagonal_scatter select_scatter slice_scatter": onto_a_copy,
    "index_fill": onto_a_clone,
}
"""These also apply to the operators that have no definition."""
