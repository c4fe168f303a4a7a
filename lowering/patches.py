"""An image's patches as columns, and their sum back into one: `F.unfold` and `F.fold`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse.lowering.definitions import defines
from loopfuse.lowering.torch_internals import aten

Pair = Sequence[int]


def _spans(kernel: Pair, dilation: Pair) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]


def _is_accepted(x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> bool:
    is_numeric = x.is_floating_point() or x.is_complex()
    return is_numeric and min(*kernel, *dilation, *stride) > 0 and min(padding) >= 0


@defines(aten.im2col.default)
def _patches(x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Any:
    """As views of the padded image. PyTorch's definition gathers each element."""
    if not _is_accepted(x, kernel, dilation, padding, stride):
        return NotImplemented
    x = torch.constant_pad_nd(x, [padding[1], padding[1], padding[0], padding[0]])
    for span, step in zip(_spans(kernel, dilation), stride, strict=True):
        x = x.unfold(-2, span, step)
    taps = x[..., :: dilation[0], :: dilation[1]].movedim((-2, -1), (-4, -3))
    return taps.clone(memory_format=torch.contiguous_format).flatten(-5, -3).flatten(-2)


@defines(aten.col2im.default)
def _sum_of_patches(
    x: Tensor, sizes: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Any:
    """Eager rounds after each addition, so half precision is left to it."""
    is_wide = x.dtype in (torch.float32, torch.float64)
    if not (is_wide and _is_accepted(x, kernel, dilation, padding, stride)):
        return NotImplemented
    padded = [size + 2 * margin for size, margin in zip(sizes, padding, strict=True)]
    spans = _spans(kernel, dilation)
    counts = [(n - span) // step + 1 for n, span, step in zip(padded, spans, stride, strict=True)]
    channels = x.shape[-2] // math.prod(kernel)
    x = x.unflatten(-1, counts).unflatten(-3, (channels, *kernel)).movedim((-4, -3), (-2, -1))
    for d in 1, 0:
        shape = list(x.shape[:-1])
        if dilation[d] > 1:
            x = x.new_zeros(*shape, spans[d]).slice_scatter(x, -1, step=dilation[d])
        shape[-2] = padded[d]
        x = aten.unfold_backward(x, shape, len(shape) - 2, spans[d], stride[d])
    inner = x.narrow(-2, padding[0], sizes[0]).narrow(-1, padding[1], sizes[1])
    return inner.clone(memory_format=torch.contiguous_format)
