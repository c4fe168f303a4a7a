"""The whole layers that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference.

Only on the CPU, where products are generated. On a GPU, ATen's versions are fused kernels.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfuse.lowering.definitions import defines
from loopfuse.lowering.torch_internals import aten, guard_or_false

_PAIRS_OF_POSITIONS, _KEYS_OF_BATCHES = 0, 1
"""What a mask of two dimensions is over."""


def _is_plain(x: Tensor, heads: int, mask: Tensor | None, mask_type: int | None) -> bool:
    """ATen gets the other calls, among them those that it refuses."""
    if not x.is_cpu or x.dim() != 3 or guard_or_false(x.numel() == 0):
        return False
    if mask is None:
        return True
    batch, length, _ = x.shape
    shapes = {_PAIRS_OF_POSITIONS: (length, length), _KEYS_OF_BATCHES: (batch, length)}
    if mask.dim() == 4 and mask_type is not None:
        return mask.shape == (batch, heads, length, length)
    return mask_type in shapes and mask.shape == shapes[mask_type]


@defines(aten._native_multi_head_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    returns_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if not (_is_plain(query, heads, mask, mask_type) and query.shape == key.shape == value.shape):
        return NotImplemented
    wide = torch.promote_types(query.dtype, torch.float32)
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (F.linear(x, w).to(wide) + b.to(wide) for x, w, b in parts)
    q, k, v = (
        x.to(query.dtype).unflatten(2, (heads, width // heads)).transpose(1, 2)
        for x in (q * (1 / math.sqrt(width // heads)), k, v)
    )
    scores = q @ k.mT
    if mask is None:
        weights = scores.softmax(-1)
    else:  # any number but zero hides its key
        is_for_keys = mask.dim() == 2 and mask_type == _KEYS_OF_BATCHES
        is_hidden = (mask[:, None, None] if is_for_keys else mask) != 0
        weights = scores.masked_fill(is_hidden, -math.inf).softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), output_weight, output_bias)
    if not returns_weights:
        return result, result.new_empty(0)
    return result, weights.sum(1) / heads if averages_weights else weights


@defines(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    if not _is_plain(x, heads, mask, mask_type):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        layers = weight, bias, output_weight, output_bias
        result: Tensor = _attention(x, x, x, width, heads, *layers, mask, False, False, mask_type)[
            0
        ]
        return result

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    halves = (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)
    for step, gain, shift in halves:
        norm = functools.partial(
            F.layer_norm, normalized_shape=[width], weight=gain, bias=shift, eps=eps
        )
        x = step(norm(x)) + x if norms_first else norm(step(x) + x)
    return x
