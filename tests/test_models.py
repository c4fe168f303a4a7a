"""Pretrained models, loaded by name. They are downloaded, so these run with `make test-models`."""

import pytest
import torch

import loopfuse

pytestmark = pytest.mark.models


def check(function, calls, dynamic=False):
    compiled = torch.compile(function, backend="loopfuse", dynamic=dynamic, fullgraph=True)
    with torch.no_grad(), loopfuse.record() as compilations:
        for args in calls:
            want = function(*args)
            torch.testing.assert_close(
                compiled(*args), want, rtol=0, atol=2e-5 * want.abs().max().item()
            )
    (compilation,) = compilations
    assert compilation.launch_count
    assert compilation.aten_calls == []


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"]
)
def test_text_model(name, dynamic):
    import transformers

    is_causal = "gpt2" in name
    loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = loader.from_pretrained(name).eval()
    model.config.use_cache = False

    def batch(rows, length):
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, -3:] = 0
        return torch.randint(1000, 20000, (rows, length)), mask

    shapes = [(2, 24), (3, 41), (5, 9)] if dynamic else [(2, 24)]
    check(
        lambda ids, mask: model(ids, attention_mask=mask)[0], [batch(*s) for s in shapes], dynamic
    )


def test_resnet():
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    check(model, [(torch.randn(2, 3, 224, 224),)])
