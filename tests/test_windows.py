"""Pooling, padding and resizing, on rows long enough to have edges and an interior."""

import pytest
import torch
import torch.nn.functional as F

FUNCTIONS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max, dilated": lambda x: F.max_pool2d(x, (2, 3), 1, 1, (1, 2), ceil_mode=True),
    "max, large": lambda x: F.max_pool2d(x, 5, 3, 2),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 11), return_indices=True),
    "average": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "average, overhanging": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (4, 9)),
    "unfold": lambda x: x.unfold(3, 5, 2) * 2,
    "patches": lambda x: F.unfold(x, (2, 3), (3, 2), (1, 2), (2, 3)),
    "overlapping patches": lambda x: F.unfold(x[0], 3, padding=1),
    "sum of patches": lambda x: F.fold(x.reshape(2, 6, 245), (8, 49), (2, 3), 1, 1, (2, 1)),
    "reflect": lambda x: F.pad(x, (3, 2, 1, -1), "reflect"),
    "replicate": lambda x: F.pad(x, (-2, 20, 2, 1), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 2, 1), "circular"),
    "roll": lambda x: x.roll((2, -5), (2, 3)),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.7),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, (4, 29), mode="bilinear", antialias=True),
    "antialiased cubic": lambda x: F.interpolate(
        x, (9, 40), mode="bicubic", antialias=True, align_corners=True
    ),
}


def _with_eager_on_the_cpu(function, x):
    return function(x) if torch.compiler.is_compiling() else function(x.cpu()).to(x.device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.many_cases
def test_forward_and_backward(target, name, layout):
    function = FUNCTIONS[name]
    if target.name == "cuda" and layout is torch.channels_last and name.startswith("average"):
        function = lambda x: _with_eager_on_the_cpu(FUNCTIONS[name], x)  # see docs/numerics.md
    x = torch.randn(2, 3, 7, 70).to(memory_format=layout).requires_grad_()
    target.check(function, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["max", "average", "adaptive average", "reflect"])
def test_dynamic_sizes(target, name):
    guards_on_parity = name == "max" and torch.__version__ < (2, 12)
    sizes = (7, 70), (11, 14) if guards_on_parity else (10, 13), (9, 24)
    x, *more = (torch.randn(2, 3, *size, requires_grad=True) for size in sizes)
    target.check(FUNCTIONS[name], x, more=[(each,) for each in more], dynamic=True)


def test_positions_of_ties_nans_and_infinities(target):
    x = torch.tensor([0.0, -0.0, 1.0, torch.nan, -torch.inf, -torch.inf])[
        torch.randint(6, (2, 9, 50))
    ]
    target.check(FUNCTIONS["max"], x, rtol=0, atol=0)


def test_pooling_fuses_with_its_neighbours(target):
    function = lambda x, scale: F.max_pool2d((x * scale).relu(), 2).tanh()
    target.check(function, torch.randn(2, 3, 8, 40), torch.randn(3, 1, 1), launches=1)
