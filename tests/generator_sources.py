"""Functions for the generator's tests, which name them as a user would."""

import torch
import torch.nn.functional as F
from torch import nn


def rms_norm(x, weight, eps=1e-6):
    variance = x.float().pow(2).mean(-1, keepdim=True)
    return (x * torch.rsqrt(variance + eps)).to(x.dtype) * weight


def masked_softmax(scores, keep):
    return scores.masked_fill(~keep, -1e4).softmax(-1)


def statistics(x):
    return {"columns": x.var(0), "best": x.argmax(1), "total": [x.sum(), x.cumsum(1)]}


def pooled_rows(table, index):
    return table[index].tanh().mean(1)


def momentum_step(parameter, velocity, gradient, *, rate):
    velocity.mul_(0.9).add_(gradient)
    parameter.sub_(velocity, alpha=rate)
    return parameter.norm()


def rotate(x, angle):
    return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(angle), angle))


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def top_half(x):
    return (x.atan() * torch.tensor([1.0, 2.0, 3.0]).sum()).sort(-1).values[:, ::2] + 1


def noisy(x):
    return F.dropout(x, 0.5)


class Net(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        super().__init__(*layers, nn.Flatten(), nn.Linear(16, 40))


def branches(x):
    if x.sum() > 0:
        return x + 1
    return x


def fails(x):
    raise KeyError("no such layer")
