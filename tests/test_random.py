"""Random operators: their seeds, their distributions, and masks shared with the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import loopfuse
from tests.harness import Target

COUNT = 40_000
NOISE = 5 / COUNT**0.5


def test_draws_follow_the_seed(target):
    compiled, x = target.compile(torch.rand_like), torch.empty(99, device=target.device)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)


def test_draws_are_uniform_normal_and_independent(target):
    draw = lambda x: (torch.rand_like(x), torch.rand_like(x), torch.randn_like(x))
    first, second, normal = target.compile(draw)(torch.empty(COUNT, device=target.device))
    assert 0 <= first.min() and first.max() < 1
    assert (first.histc(10, 0, 1) / COUNT - 0.1).abs().max() < NOISE / 3
    assert normal.mean().abs() < NOISE and (normal.std() - 1).abs() < NOISE
    series = torch.stack([first, second, normal, first.roll(1), first.roll(256)])
    assert series.corrcoef().fill_diagonal_(0).abs().max() < NOISE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_uses_one_mask_forward_and_backward(target, dtype):
    x = torch.ones(200, 200, device=target.device, dtype=dtype, requires_grad=True)
    y = target.compile(lambda x: F.dropout(x.T, 0.25))(x)
    y.sum().backward()
    assert torch.equal(x.grad.T, y)
    assert ((y == 0).float().mean() - 0.25).abs() < NOISE


def test_eager_random_gives_eagers_stream(target):
    function = lambda x: F.dropout(x, 0.5) + torch.rand_like(x)
    x = torch.ones(99, device=target.device)
    torch.manual_seed(3)
    got = target.compile(function, eager_random=True)(x)
    torch.manual_seed(3)
    assert torch.equal(got, function(x))


def test_checkpointing_recomputes_the_same_mask(target):
    block = lambda x: F.dropout(x * 2, 0.5) * x
    x = torch.ones(1000, device=target.device, requires_grad=True)
    with loopfuse.record() as compilations:
        y = target.compile(lambda x: checkpoint(block, x, use_reentrant=False))(x)
        y.sum().backward()
    assert [each.aten_calls for each in compilations] == [[], []]
    assert 0 < y.count_nonzero() < 1000
    assert torch.equal(x.grad, 2 * y)


DRAWS = {
    "uniform": lambda x: x.uniform_(-2, 5),
    "normal": lambda x: torch.normal(x + 3, x + 2),
    "exponential": lambda x: x.exponential_(0.5),
    "cauchy": lambda x: x.cauchy_(1, 3),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "geometric": lambda x: x.geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "few integers": lambda x: torch.randint_like(x, -3, 7),
    "many integers": lambda x: torch.randint(2**50, x.shape, device=x.device),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.many_cases
def test_distributions_are_eagers(target, name, dtype):
    zeros = lambda: torch.zeros(COUNT, dtype=dtype, device=target.device)
    with loopfuse.record() as compilations:
        ours, eager = (
            f(zeros()).sort().values
            for f in (target.compile(lambda x: DRAWS[name](x)), DRAWS[name])
        )
    assert [each.aten_calls for each in compilations] == [[]]
    below = [torch.searchsorted(sample, eager, right=True) / COUNT for sample in (ours, eager)]
    assert (below[0] - below[1]).abs().max() < NOISE * 0.7  # Kolmogorov and Smirnov's statistic


def test_bad_parameters_raise():
    for function in (torch.bernoulli, lambda x: torch.normal(x, -x)):
        with pytest.raises(RuntimeError, match="expects"):
            torch.compile(function, backend="loopfuse")(torch.full([9], 2.0))


@pytest.mark.parametrize("probability", [1e-10, torch.tensor(1e-10)], ids=["scalar", "tensor"])
def test_a_tiny_probability_almost_never_succeeds(probability):
    def count_events(x):
        dropped = F.dropout(x, 1e-10) == 0
        return torch.empty_like(x).bernoulli_(probability).sum() + dropped.sum()

    compiled, x = Target("cpp").compile(count_events), torch.ones(1).expand(1 << 24)
    assert sum(compiled(x) for _ in range(16)) <= 2  # 24-bit samples would give 32


@pytest.mark.parametrize("probability", [0.001, 0.0001, 0.9999])
def test_dropout_rates_below_the_resolution_of_bfloat16(target, probability):
    count, x = 1 << 19, torch.ones(1, dtype=torch.bfloat16, device=target.device)
    dropped = target.compile(lambda x: F.dropout(x, probability).eq(0).sum())(x.expand(count))
    assert abs(dropped - count * probability) < 5 * (count * probability * (1 - probability)) ** 0.5


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("eager_random", [False, True])
def test_a_memory_budget_keeps_the_dropout_mask(target, budget, eager_random):
    def function(x):
        hidden = checkpoint(lambda x: F.dropout(x.exp(), 0.2), x, use_reentrant=False)
        return F.dropout(hidden, 0.5) * torch.rand_like(x)

    x = torch.randn(40, 50, device=target.device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = target.compile(function, eager_random=eager_random)(x)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], result)
