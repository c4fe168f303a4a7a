"""`torch.nn`'s attention layers, each of which is one ATen operator in inference."""

import pytest
import torch
from torch import nn

from tests.harness import Target

CPP = Target("cpp")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}

PADDING = torch.arange(11) >= torch.tensor([[11], [4], [0]])
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "causal": (nn.Transformer.generate_square_subsequent_mask(11), None),
    "both": (torch.ones(12, 11, 11, dtype=torch.bool).triu(2), PADDING),
    "additive": (torch.randn(11, 11).triu(1), None),
}


def for_inference(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("name", MASKS)
def test_encoder_layer(name):
    is_modern = name in ("padding", "causal")
    activation = "gelu" if is_modern else "relu"
    layer = nn.TransformerEncoderLayer(32, 4, 50, 0, activation, 1e-3, True, is_modern)
    CPP.check(for_inference(layer), torch.randn(3, 11, 32), *MASKS[name], **CLOSE)


@pytest.mark.parametrize("name", ["none", "both"])
@pytest.mark.parametrize("weights", ["none", "each head", "averaged"])
def test_multihead_attention(weights, name):
    layer = for_inference(nn.MultiheadAttention(32, 4, batch_first=True))

    x, flags = torch.randn(3, 11, 32), (weights != "none", weights == "averaged")
    mask, mask_type = layer.merge_masks(*MASKS[name], x)

    def function(x, keys):
        results = torch._native_multi_head_attention(
            x, keys, keys, 32, 4, *layer.parameters(), mask, *flags, mask_type
        )
        return results[: 1 + flags[0]]

    CPP.check(function, x, torch.randn_like(x), **CLOSE)


def test_dynamic_sizes():
    operator = torch.ops.aten._transformer_encoder_layer_fwd.default
    if not operator.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        pytest.skip("this torch cannot trace it with dynamic sizes, for any backend")
    layer = for_inference(nn.TransformerEncoderLayer(32, 4, 50, batch_first=True))
    more = [(torch.randn(5, 40, 32),)]
    CPP.check(layer, torch.randn(3, 11, 32), more=more, dynamic=True, **CLOSE)
