"""Operators written in simpler ones, where PyTorch's definition is missing, slow or unlike eager.

A definition that returns `NotImplemented` leaves its operator in the graph.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse.lowering.embedding_bags import MAX, MEAN
from loopfuse.lowering.torch_internals import (
    aten,
    get_decompositions,
    guard_or_false,
    suggest_memory_format,
)

DEFINITIONS: dict[Any, Callable[..., Any]] = {}

SHORT_SET = 64
"""Up to this many, `isin` compares with every member. Beyond, it sorts them and bisects."""


def defines[Definition: Callable[..., Any]](*operators: Any) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(operators, definition))
        return definition

    return register


def _copied_view(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    result = view(*args, **kwargs)
    return copy(result) if isinstance(result, Tensor) else [copy(each) for each in result]


for _name in """
    alias as_strided detach diagonal expand narrow permute select slice split split_with_sizes
    squeeze t transpose unbind unfold unsqueeze view view_as_complex view_as_real
""".split():
    _packet = getattr(aten, f"{_name}_copy")
    for _overload in (name for name in _packet.overloads() if not name.endswith("out")):
        _is_reshape = (_name, _overload) == ("view", "default")
        _view = aten.reshape if _is_reshape else getattr(getattr(aten, _name), _overload)
        defines(getattr(_packet, _overload))(functools.partial(_copied_view, _view))


@defines(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """As in eager, by joining two pieces. PyTorch's definition gathers, and drops channels-last."""
    if len(shifts) != max(len(dims), 1) or (dims and not x.dim()):
        return NotImplemented  # eager refuses these
    if 0 in x.shape:
        return x.clone()
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    rolled = x if x.is_cpu else x.contiguous()
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % x.shape[dim]
        pieces = rolled.narrow(dim, start, x.shape[dim] - start), rolled.narrow(dim, 0, start)
        rolled = torch.cat(pieces, dim)
    return rolled


@defines(aten.ldexp.Tensor)
def _ldexp(x: Tensor, exponent: Tensor) -> Any:
    if x.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex()):
        return NotImplemented  # it has a lowering
    exponent = exponent.contiguous()  # as eager's power of two is
    if x.dtype is torch.float32 or not (x.is_floating_point() or x.is_complex()):
        return x * torch.pow(2.0, exponent)
    return x * x.new_full((), 2.0).pow(exponent)


def _sum_of_products(x: Tensor, y: Tensor, conjugates: bool = False) -> Any:
    """Eager rounds no product to half precision."""
    if x.dtype is not y.dtype or x.dtype is torch.bool or y.dim() != 1 or x.shape[-1] != y.shape[0]:
        return NotImplemented  # eager refuses these
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    x = x.conj() if conjugates else x
    return (x.to(dtype) * y.to(dtype)).sum(-1).to(x.dtype)


defines(aten.dot.default, aten.mv.default)(_sum_of_products)
defines(aten.vdot.default)(functools.partial(_sum_of_products, conjugates=True))


@defines(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def _isin(x: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    dtypes = [getattr(each, "dtype", torch.float32) for each in (x, members)]
    if any(dtype is torch.bool or dtype.is_complex for dtype in dtypes):
        return NotImplemented  # eager refuses these
    if not isinstance(members, Tensor):
        found = (x == members).contiguous()
    elif not isinstance(x, Tensor):
        found = (members == x).any()
    else:
        dtype = torch.result_type(x, members)
        x, members = x.to(dtype).contiguous(), members.to(dtype).flatten()
        if guard_or_false(members.numel() <= SHORT_SET):
            found = (x.unsqueeze(-1) == members).any(-1)
        else:
            ordered = members.sort().values
            keys = (
                torch.where(ordered != ordered, math.inf, ordered)
                if dtype.is_floating_point
                else ordered
            )
            found = ordered.take(torch.searchsorted(keys, x).clamp(max=ordered.numel() - 1)) == x
    return ~found if invert else found


@defines(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    ends = repeats.cumsum(0)
    aten._assert_async((repeats >= 0).all(), "repeats can not be negative")
    aten._assert_async(repeats.sum() == output_size, "allocated size does not match required size")
    return _run_numbers(ends, output_size).to(repeats.dtype)


def _run_numbers(ends: Tensor, length: int) -> Tensor:
    """For each of `length` places, how many of `ends` are not after it."""
    marks = ends.new_zeros(length + 1).index_add(0, ends.clamp(0, length), torch.ones_like(ends))
    return marks[:length].cumsum(0)


def _differences(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.contiguous()
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return x.index_select(0, first) - x.index_select(0, second), first, second


@defines(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Any:
    """PyTorch's definition expands the square, which loses the distance of close points."""
    if x.dtype not in (torch.float32, torch.float64) or 0 in x.shape:
        return NotImplemented
    return torch.linalg.vector_norm(_differences(x)[0], p, 1)


@defines(aten._pdist_backward.default)
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    difference, first, second = _differences(x)
    size, distance = difference.abs(), distance.unsqueeze(1)
    if p == 0:
        return x.new_zeros(x.shape)
    if p == math.inf:
        slope = difference.sign() * (1 - (size - distance).abs().ceil().clamp(max=1))
    else:
        is_flat = (distance == 0) | ((size == 0) & (p < 1))
        slope = torch.where(is_flat, 0, difference.sign() * (size / distance) ** (p - 1))
    if p == 1 and x.is_cpu:  # there, eager's sign keeps a NaN
        slope = torch.where(difference.isnan(), difference, slope)
    slope = slope * gradient.unsqueeze(1)
    return x.new_zeros(x.shape).index_add(0, first, slope).index_add(0, second, -slope)


@defines(aten.nll_loss_backward.default)
def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    dim: int = -1,
) -> Tensor:
    """PyTorch's definition scatters into zeros. A comparison fuses into its readers."""
    target = target.long()
    is_counted = target != ignore_index
    is_mean = reduction == 1
    gradient = -(gradient / total_weight if is_mean else gradient)
    if weight is not None:
        gradient = gradient * weight[torch.where(is_counted, target, 0)]
    gradient = torch.where(is_counted, gradient, 0).unsqueeze(dim)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (-1 - dim))
    return torch.where(classes == target.unsqueeze(dim), gradient, 0).reshape(x.shape).contiguous()


defines(aten.nll_loss2d_backward.default)(functools.partial(_nll_loss_backward, dim=-3))


@defines(aten.embedding_renorm.default)
def _embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    factor = (max_norm / (norms.double() + 1e-7)).to(
        torch.promote_types(table.dtype, torch.float32)
    )
    return table.index_put(
        (indices,), torch.where(norms > max_norm, rows * factor, rows).to(table.dtype)
    )


@defines(aten.smooth_l1_loss_backward.default)
def _smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """PyTorch's definition loses a NaN."""
    wide = torch.promote_types(x.dtype, torch.float32)
    error = x.to(wide) - target.to(wide)
    slope = torch.where(error.abs() >= beta, error.sign(), error / beta)
    return (slope * gradient.to(wide) / (x.numel() if reduction == 1 else 1)).to(x.dtype)


def _bag_of_each(
    gradient: Tensor, indices: Tensor, offsets: Tensor, padding: int
) -> tuple[Tensor, Tensor]:
    """Each index's bag, and whether it counts."""
    bags = _run_numbers(offsets[1:], indices.shape[0])
    return bags.clamp(max=gradient.shape[0] - 1), (bags < gradient.shape[0]) & (indices != padding)


@defines(aten._embedding_bag_backward.default)
def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _offset2bag: Tensor,
    _bag_size: Tensor,
    chosen: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or scale_grad_by_freq or 0 in gradient.shape:
        return NotImplemented
    bags, is_counted = _bag_of_each(gradient, indices, offsets, padding)
    sizes = bags.new_zeros(gradient.shape[0]).index_add(0, bags, is_counted.long()).unsqueeze(1)
    zeros = gradient.new_zeros(rows, gradient.shape[1])
    if mode == MAX:
        return zeros.scatter_add(0, chosen.long(), torch.where(sizes > 0, gradient, 0))
    shares = (gradient / sizes if mode == MEAN else gradient).index_select(0, bags)
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    return zeros.index_add(0, indices, torch.where(is_counted.unsqueeze(1), shares, 0))


@defines(aten._embedding_bag_per_sample_weights_backward.default)
def _embedding_bag_weights_backward(
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding: int = -1,
) -> Any:
    if 0 in gradient.shape:
        return NotImplemented
    bags, is_counted = _bag_of_each(gradient, indices, offsets, padding)
    wide = torch.promote_types(gradient.dtype, torch.float32)
    products = gradient.index_select(0, bags).to(wide) * table.index_select(0, indices).to(wide)
    return torch.where(is_counted, products.sum(1), 0).to(gradient.dtype)


@defines(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Eager's two devices group the terms differently, which matters for infinities."""
    wide = torch.promote_types(result.dtype, torch.float32)
    gradient, result = gradient.to(wide), result.to(wide)
    mean = (products := gradient * result).sum(dim, keepdim=True)
    slope = result * (gradient - mean) if result.is_cpu else products - result * mean
    return slope.to(dtype).contiguous()


@defines(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> Any:
    """On the CPU, one factor and one addend for each channel, as in eager."""
    if not x.is_cpu:
        return aten._native_batch_norm_legit(x, weight, bias, mean, variance, False, momentum, eps)
    wide, channels = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.dim() - 2))
    factor = 1 / (variance.to(wide) + eps).sqrt()
    factor = factor if weight is None else factor * weight.to(wide)
    addend = (0 if bias is None else bias.to(wide)) - mean.to(wide) * factor
    result = x.to(wide) * factor.view(channels) + addend.view(channels)
    return result.to(x.dtype), mean.new_empty(0), mean.new_empty(0)


@defines(aten.mvlgamma.default)
def _mvlgamma(x: Tensor, p: int) -> Any:
    """Eager rounds each step to the result's type."""
    if p < 1 or x.dtype is torch.bool or x.is_complex():
        return NotImplemented  # eager refuses these
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    shifts = (torch.arange(1 - p, 1, device=x.device) / 2).to(dtype)
    return (shifts + x.unsqueeze(-1)).lgamma().sum(-1) + p * (p - 1) * math.log(math.pi) / 4


@defines(aten.logit_backward.default)
def _logit_backward(gradient: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    """On the CPU, eager rounds the bounds to the input's type."""
    wide = torch.promote_types(x.dtype, torch.float32)
    low = x.new_full((), max(eps or 0, 0), dtype=x.dtype if x.is_cpu else wide)
    is_outside = (x.to(wide) < low) | (x.to(wide) > 1 - low)
    slope = gradient.to(wide) / (x.to(wide) * (1 - x.to(wide)))
    return torch.where(is_outside, math.nan if eps is None or eps < 0 else 0, slope).to(x.dtype)


def _pixels_moved(definition: Callable[..., Tensor], x: Tensor, factor: int) -> Tensor:
    """Only the CPU's kernels keep channels-last."""
    return definition(x, factor) if x.is_cpu else definition(x, factor).contiguous()


for _operator in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default):
    defines(_operator)(functools.partial(_pixels_moved, get_decompositions([_operator])[_operator]))


@defines(aten.channel_shuffle.default)
def _channel_shuffle(x: Tensor, groups: int) -> Any:
    """PyTorch's definition drops channels-last."""
    if x.dim() < 3 or groups < 1 or x.shape[1] % groups or 0 in x.shape:
        return NotImplemented
    shuffled = x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return shuffled.clone(memory_format=suggest_memory_format(x))
