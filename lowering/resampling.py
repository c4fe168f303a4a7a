"""Antialiased resizing, as a weighted sum of neighbours along one dimension at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse.lowering.definitions import defines
from loopfuse.lowering.torch_internals import aten, suggest_memory_format


def _taps(
    like: Tensor, radius: int, size: int, outputs: int, aligns: bool, factor: float | None
) -> tuple[Tensor, Tensor]:
    """For each output, the elements that it takes in and their weights."""
    scale = (
        (size - 1) / max(outputs - 1, 1) * (outputs > 1)
        if aligns
        else 1 / (factor or outputs / size)
    )
    stretch = max(scale, 1.0)
    count = functools.partial(torch.arange, dtype=like.dtype, device=like.device)
    centres = (count(outputs).unsqueeze(1) + 0.5) * scale
    places = (centres - radius * stretch + 0.5).floor().clamp(min=0) + count(
        math.ceil(2 * radius * stretch)
    )
    x = ((places - centres + 0.5) / stretch).abs()
    if radius == 1:
        weights = 1 - x
    else:  # Keys' cubic, with a = -1/2
        weights = torch.where(
            x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
        )
    weights = torch.where((x < radius) & (places < size), weights, 0)
    return places.long().clamp(max=size - 1), weights / weights.sum(1, keepdim=True)


def _resize(
    radius: int,
    sizes: Sequence[int],
    x: Tensor,
    outputs: Sequence[int],
    aligns: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Any:
    """Given the `sizes` that were resized from, it is the transposed map: the gradient."""
    inputs = (sizes or x.shape)[-2:]
    is_static = all(type(size) is int for size in (*inputs, *outputs))
    if not is_static or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    layout = suggest_memory_format(x)
    for dim, factor in ((-2, scales_h), (-1, scales_w)):
        if inputs[dim] == outputs[dim] and x.is_cpu and not sizes:
            continue
        places, weights = _taps(x, radius, inputs[dim], outputs[dim], aligns, factor)
        weights = weights.view(*weights.shape, *[1] * (-1 - dim))
        if sizes:
            shape = list(x.shape)
            shape[dim] = inputs[dim]
            shares = (x.unsqueeze(dim) * weights).flatten(dim - 1, dim)
            x = x.new_zeros(shape).index_add(dim, places.flatten(), shares)
        else:
            taken = x.index_select(dim, places.flatten()).unflatten(dim, places.shape)
            x = torch.where(weights == 0, 0, taken * weights).sum(dim)
    return x.clone(memory_format=layout)


def _resize_backward(
    radius: int, gradient: Tensor, outputs: Sequence[int], sizes: Sequence[int], *args: Any
) -> Any:
    return _resize(radius, sizes, gradient, outputs, *args)


for _radius, _name in ((1, "_upsample_bilinear2d_aa"), (2, "_upsample_bicubic2d_aa")):
    defines(getattr(aten, _name).default)(functools.partial(_resize, _radius, ()))
    defines(getattr(aten, f"{_name}_backward").default)(
        functools.partial(_resize_backward, _radius)
    )
