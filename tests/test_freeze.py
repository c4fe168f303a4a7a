"""`loopfuse.freeze`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import loopfuse
from bench.demo import Block
from tests.test_size_one import FunctionModule

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def network():
    layers = nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.Dropout()
    layers += nn.Conv2d(20, 20, 3, groups=20), nn.Conv2d(20, 70, 3, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(70 * 9, 130), nn.GELU(), nn.Linear(130, 5))


def test_it_is_a_snapshot_in_eval_mode_with_folded_and_packed_weights():
    model, x = network(), torch.randn(2, 3, 10, 10)
    with loopfuse.record() as compilations:
        frozen = loopfuse.freeze(model, (x,))
    assert model.training
    want = model.eval()(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(frozen(x), want, **CLOSE)
    assert not frozen(x.requires_grad_()).requires_grad
    graph = compilations[-1].host.graph
    assert sum(value.is_panelled for value in graph.constants) == 4
    assert "sqrt" not in str(compilations[-1]) and not compilations[-1].aten_calls


def test_dynamic_sizes_down_to_one_and_other_layouts():
    model = nn.Sequential(Block(64, 4), Block(64, 4)).eval()
    shapes = ({0: Dim("batch"), 1: Dim("length", max=700)},)
    frozen = loopfuse.freeze(model, torch.randn(2, 9, 64), dynamic_shapes=shapes)
    for x in (
        torch.randn(1, 1, 64),
        torch.randn(1, 600, 64),
        torch.randn(64, 33, 5).permute(2, 1, 0),
    ):
        torch.testing.assert_close(frozen(x), model(x), **CLOSE)
    with pytest.raises(ValueError, match=r"<= 700 must hold, but .* is 701"):
        frozen(torch.randn(1, 701, 64))


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(30, 40)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, pair, total, *, scale):
        self.calls += 1
        y = self.linear(pair[0]) * scale + pair[1]
        total += y
        return {"sorted": y.sort().values, "calls": self.calls * 1, "zeros": torch.zeros(3)}


def test_containers_keywords_state_and_mutation():
    model, pair = Structured(), [torch.randn(8, 30), torch.randn(8, 40)]
    frozen = loopfuse.freeze(model, (pair, pair[1]), {"scale": 2.0})
    ours, eager = torch.zeros(8, 40), torch.zeros(8, 40)
    for _ in range(2):
        with torch.no_grad():
            want = model(pair, eager, scale=2.0)
        torch.testing.assert_close(got := frozen(pair, ours, scale=2.0), want, **CLOSE)
        got["zeros"] += 1
    torch.testing.assert_close(ours, eager, **CLOSE)
    with pytest.raises(ValueError, match=r"scale was frozen as 2\.0"):
        frozen(pair, ours, scale=3.0)
    with pytest.raises(ValueError, match="total is written in place"):
        frozen(pair, torch.zeros(40, 8).T, scale=2.0)


@pytest.mark.parametrize("offset", [None, 9])
def test_as_strided_sees_the_callers_own_memory(offset):
    class Window(nn.Module):
        def forward(self, x, y):
            return x.as_strided((2, 2), (4, 1), offset) + y

    memory, model = torch.arange(40.0), Window()
    first, later, y = memory[:16].view(4, 4), memory[5:21].view(4, 4), torch.randn(2, 2)
    frozen = loopfuse.freeze(model, (first, y))
    assert torch.equal(frozen(first, y.T), model(first, y.T))
    for x in first.T, memory.view(4, 10)[:, :4]:
        with pytest.raises(ValueError, match=r"x is read by as_strided.* strides \[4, 1\]"):
            frozen(x, y)
    if offset:
        with pytest.raises(ValueError, match="storage offset 0"):
            frozen(later, y)
    else:
        assert torch.equal(frozen(later, y), model(later, y))


def test_as_strided_sees_the_layout_that_a_result_takes_from_an_input():
    class Window(nn.Module):
        def forward(self, x, y, row):
            return (x * row + y @ y).as_strided((2, 2), (4, 1))

    model, x, y = Window(), torch.arange(16.0).view(4, 4), torch.arange(16.0).view(4, 4)
    frozen = loopfuse.freeze(model, (x, y, x[0]))
    assert torch.equal(frozen(x, y.T, x[:, 1]), model(x, y.T, x[:, 1]))
    with pytest.raises(ValueError, match=r"x is read by as_strided.* strides \[4, 1\]"):
        frozen(x.T, y, x[0])


@pytest.mark.parametrize(
    "args, error, message",
    [
        (
            (torch.randn(4, 31),),
            ValueError,
            r"must be float32\[4, 30\] on cpu, but it is float32\[4, 31\]",
        ),
        ((torch.randn(4, 30).double(),), ValueError, "but it is float64"),
        ((torch.randn(30),), ValueError, r"but it is float32\[30\]"),
        ((torch.randn(4, 30, device="meta"),), ValueError, "on meta"),
        ((torch.randn(4, 30).to_sparse(),), ValueError, "plain strided"),
        (([1.0],), TypeError, "must be a tensor"),
        ((), TypeError, "got 0 arguments"),
    ],
)
def test_wrong_inputs_are_refused(args, error, message):
    frozen = loopfuse.freeze(nn.Linear(30, 40), (torch.randn(4, 30),))
    with pytest.raises(error, match=message):
        frozen(*args)


def test_a_folded_constant_keeps_its_own_memory():
    module = FunctionModule(lambda x, w: x + nn.functional.layer_norm(w @ w, (64,)), (64, 64))
    x = torch.randn(64, 64)
    torch.testing.assert_close(loopfuse.freeze(module, x)(x), module(x), rtol=1e-4, atol=1e-4)


class AliasedCache(nn.Module):
    def __init__(self, select_alias):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 4), persistent=False)
        self.register_buffer("alias", select_alias(self.keys), persistent=False)

    def forward(self, x):
        return self.keys.add_(x) * self.alias.mul_(2)


@pytest.mark.parametrize("select_alias", [lambda x: x, lambda x: x[1]], ids=["same", "view"])
def test_a_buffer_with_two_names(select_alias):
    module, x = AliasedCache(select_alias), torch.arange(4.0)
    frozen = loopfuse.freeze(module, x)
    for _ in range(3):
        torch.testing.assert_close(frozen(x), module(x))


@pytest.mark.parametrize(("value", "other"), [(torch.nan, 0.0), (0.0, -0.0)])
def test_a_fixed_float_is_compared_exactly(value, other):
    class Fill(nn.Module):
        def forward(self, x, value):
            return x.masked_fill(x > 0, value)

    x = torch.randn(9)
    frozen = loopfuse.freeze(Fill(), (x, value))
    torch.testing.assert_close(frozen(x, float(value)), Fill()(x, value), equal_nan=True)
    with pytest.raises(ValueError, match="was frozen as"):
        frozen(x, other)
