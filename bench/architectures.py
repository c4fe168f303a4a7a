"""Real architectures with random weights, which take the same time as trained ones.

Each function takes a batch size, and returns a module and its arguments.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Calling(nn.Module):
    """A module whose forward pass is `function(model, *tensors)`."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function
        self.train(model.training)

    def forward(self, *tensors):
        return self.function(self.model, *tensors)


def built(kind, configuration, **settings):
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, configuration)(**settings))
    return model.eval()


def tokens(batch, length):
    return torch.randint(1000, 8000, (batch, length))


def encoder(batch, length, **settings):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    model = built("BertModel", "BertConfig", **settings)
    return Calling(model, lambda m, ids, mask: m(ids, mask)[0]), (tokens(batch, length), mask)


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def prompt(model, batch, length):
    function = lambda m, ids: m(ids, use_cache=False, logits_to_keep=1).logits
    return Calling(model, function), (tokens(batch, length),)


def gpt2_token(batch):
    """One more token after 64. It returns the longer cache too."""
    import transformers

    def function(model, ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        logits = model(ids, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = [torch.randn(batch, 12, 64, 64) for _ in range(24)]
    return Calling(built("GPT2LMHeadModel", "GPT2Config"), function), (tokens(batch, 1), *past)


def llama(batch):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return prompt(built("LlamaForCausalLM", "LlamaConfig", **sizes, **heads), batch, 96)


def whisper_encoder(batch):
    model = built("WhisperModel", "WhisperConfig").encoder  # the defaults are whisper-tiny's
    return Calling(model, lambda m, x: m(x)[0]), (torch.randn(batch, 80, 3000),)


def vit(batch):
    model = built("ViTForImageClassification", "ViTConfig", num_labels=1000)
    return Calling(model, lambda m, x: m(x).logits), (torch.randn(batch, 3, 224, 224),)


def classifier(name, batch):
    import torchvision

    model, images = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224)
    with torch.no_grad():  # statistics that keep the activations in range
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        model(torch.randn(4, 3, 224, 224))
    return model.eval(), (images,)


def perceptron(*widths):
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


class Recommender(nn.Module):
    """In the manner of DLRM: bags of embeddings, their pairwise products, and two perceptrons."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(50_000, 64, mode="mean") for _ in range(8))
        self.bottom, self.top = perceptron(13, 512, 256, 64), perceptron(64 + 81, 512, 256, 1)

    def forward(self, dense, sparse):
        dense = self.bottom(dense)
        bags = [table(ids) for table, ids in zip(self.tables, sparse.unbind(), strict=True)]
        features = torch.stack([dense, *bags], 1)
        return self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1)).sigmoid()


def recommender(batch):
    return Recommender().eval(), (torch.randn(batch, 13), torch.randint(50_000, (8, batch, 20)))


def transformer_training(batch):
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_embd": 384, "n_layer": 4, "n_head": 6, "vocab_size": 8192}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    model = built("GPT2LMHeadModel", "GPT2Config", **sizes, **quiet).train()
    function = lambda m, ids: m(ids, labels=ids, use_cache=False).loss
    return Calling(model, function), (tokens(batch, 128),)


def resnet18_training(batch):
    model, (images,) = classifier("resnet18", batch)
    function = lambda m, images, labels: F.cross_entropy(m(images), labels)
    return Calling(model.train(), function), (images, torch.randint(1000, (batch,)))


MODELS = {
    "all-MiniLM-L6-v2": (lambda batch: encoder(batch, 32, **MINILM), (1, 16)),
    "bert-base-uncased": (lambda batch: encoder(batch, 128), (1, 4)),
    "gpt2 prompt": (
        lambda batch: prompt(built("GPT2LMHeadModel", "GPT2Config"), batch, 64),
        (1, 4),
    ),
    "gpt2 token": (gpt2_token, (1, 8)),
    "Llama-style decoder": (llama, (1, 4)),
    "whisper-tiny encoder": (whisper_encoder, (1, 2)),
    "vit-base-patch16-224": (vit, (1, 4)),
    "resnet50": (lambda batch: classifier("resnet50", batch), (1, 8)),
    "mobilenet_v2": (lambda batch: classifier("mobilenet_v2", batch), (1, 8)),
    "recommender": (recommender, (1, 256)),
    "MLP": (lambda batch: (perceptron(256, 512, 512, 10), (torch.randn(batch, 256),)), (1, 256)),
    "transformer training": (transformer_training, (8,)),
    "resnet18 training": (resnet18_training, (8,)),
}
TRAINED = [name for name in MODELS if "training" in name]
