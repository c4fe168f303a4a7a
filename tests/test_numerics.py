"""The numerical contract's bounds, against float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench import accuracy


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementary_functions_over_their_whole_domain(target, dtype):
    count = 1 << (11 if target.name == "triton" else 18)
    x = accuracy.spread_over_all_floats(count, dtype).to(target.device)
    slack = dtype is torch.float64  # the reference then has an error of its own
    errors = accuracy.errors(target.compile, x)
    assert {name: e for name, e in errors.items() if e > 3.5 + slack} == {}


def test_pow_over_its_whole_domain(target):
    count = 1 << (12 if target.name == "triton" else 16)
    assert accuracy.power_error(target.compile, count, target.device) <= 3.5


def test_powers_that_a_float_holds_are_exact(target):
    function = lambda x, y: (x**y, 2 ** (x * 10 + y), 10 ** y[3])
    args = torch.arange(-12.0, 13)[:, None], torch.arange(7.0)
    if target.name != "cuda":  # whose eager powers need not be exact
        target.check(function, *args, exact=True)
    got = target.compile(function)(*target.place(args))
    torch.testing.assert_close(got, function(*args), rtol=0, atol=0, check_device=False)


COMPOSITES = {
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_are_as_close_as_eager(target, name):
    function = COMPOSITES[name]
    scales = torch.logspace(-3, 1.5, 40)[:, None]
    x = (torch.randn(40, 300) * scales).to(target.device)
    exact = function(x.double())
    ours, eager = ((f(x) - exact).abs().amax(1) for f in (target.compile(function), function))
    ulp = exact.abs().amax(1) * 2**-23
    assert (ours <= torch.maximum(2 * eager, 4 * ulp)).all()


SPECIAL = {
    "digamma": lambda: [torch.linspace(-9.3, 60, 999)],
    "i0": lambda: [torch.linspace(-80, 80, 999)],
    "igamma": lambda: [
        a := torch.logspace(-2, 6, 40)[:, None],
        a + a.sqrt() * torch.linspace(-0.09, 5, 30),
    ],
    "igammac": lambda: [
        a := torch.logspace(1, 6, 40)[:, None],
        a + a.sqrt() * torch.linspace(-3, 3, 30),
    ],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_far_from_zero(target, name, dtype):
    function, args = getattr(torch, name), [x.to(target.device, dtype) for x in SPECIAL[name]()]
    torch.testing.assert_close(
        target.compile(function)(*args), function(*(x.double() for x in args)).to(dtype)
    )


def test_limits_of_the_incomplete_gamma_function(target):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, -1, 2.5])
    target.check(lambda a, x: (a.igamma(x), a.igammac(x)), values[:, None], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fmod_is_exact(target, dtype):
    x = accuracy.spread_over_all_floats(60, dtype)
    got = target.compile(torch.fmod)(x[:, None].to(target.device), x.to(target.device))
    with np.errstate(invalid="ignore"):
        exact = torch.from_numpy(np.fmod(x[:, None].numpy(), x.numpy()))
    torch.testing.assert_close(got.cpu(), exact, rtol=0, atol=0, equal_nan=True)
