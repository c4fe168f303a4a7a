"""Frozen and generated functions at dynamic sizes of 1, which tracing takes to be at least 2."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import loopfuse
from loopfuse.runtime.triton_interpreter import interpreting
from tests.test_generator import imported

PROGRAMS = {
    "slice_from_the_end": lambda x: x[-2:].sum(0),
    "stepped_slice": lambda x: x[-2::2] * 2,
    "slices_of_both": lambda x: x[:2, -2:].sum() + x,
    "slice_of_a_product": lambda x: x.flatten()[-4:].sum() + x,
    "index": lambda x: x[-1] - x[-2],
    "reflect": lambda x: F.pad(x, (1, 1), "reflect"),
    "empty_maximum": lambda x: x[1:].amax(0),
    "empty_sum": lambda x: x.diff(dim=0).sum(0),
    "squeeze": lambda x: x.squeeze() * 2,
    "branch": lambda x: x * 2 if x.size(0) == 1 else x + 1,
    "window": lambda x: x.unfold(1, 2, 1).sum(-1),
    "chunks": lambda x: [part * 2 for part in x.chunk(2)][-1],
    "variance": lambda x: x.var(1) + x.roll(-1, 0).cumprod(1).sum(1),
    "aligned_resize": lambda x: F.interpolate(
        x[None], x.size(0), mode="linear", align_corners=True
    ),
    "batch_statistics": lambda x: F.batch_norm(x, None, None, training=True),
}
SHAPES = [(1, 7), (1, 3), (5, 1), (4, 1), (1, 1), (6, 7)]


class FunctionModule(nn.Module):
    def __init__(self, function, *parameter_shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in parameter_shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


@pytest.fixture(autouse=True)
def private_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def assert_follows_eager(compiled, function, shapes=SHAPES):
    for shape in shapes:
        x = torch.randn(3, *shape)[1]  # an access outside it would read other values
        try:
            expected = function(x)
        except (IndexError, RuntimeError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(x)
        else:
            torch.testing.assert_close(compiled(x), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", PROGRAMS)
def test_frozen_modules_follow_eager(name):
    module, shapes = FunctionModule(PROGRAMS[name]), ({0: Dim.AUTO, 1: Dim.AUTO},)
    assert_follows_eager(loopfuse.freeze(module, torch.ones(6, 7), dynamic_shapes=shapes), module)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.many_cases
def test_generated_functions_follow_eager(name, target, tmp_path):
    if target.name == "cuda":
        pytest.skip("the interpreter runs the same dispatch")
    function = PROGRAMS[name]
    loopfuse.generate(function, ["f32[M=6,N=7]"], target=target.name, output=tmp_path, name=name)
    module = imported(tmp_path / f"{name}.py")
    with interpreting(vars(module)):
        assert_follows_eager(getattr(module, name), function)


def test_a_graph_that_is_right_serves_size_one_itself():
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(0))
    with loopfuse.record() as compilations:
        frozen = loopfuse.freeze(module, torch.ones(4, 8), dynamic_shapes=({0: Dim("batch")},))
    assert_follows_eager(frozen, module, [(1, 8)])
    assert len(compilations) == 2  # one computes the constants


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x):
        return self.total.add_(self.linear(x)[-2:].sum(0)) * torch.tensor(
            2.0 if x.size(0) == 1 else 1.0
        )


def test_graphs_share_their_state_and_weights(tmp_path):
    module = Recurrence().requires_grad_(False)
    with loopfuse.record() as compilations:
        frozen = loopfuse.freeze(module, torch.ones(4, 64), dynamic_shapes=({0: Dim.AUTO},))
    loopfuse.generate(module, ["f32[B=4,64]"], output=tmp_path)
    generated = imported(tmp_path / "Recurrence.py").Recurrence
    assert not module.total.any()
    for x in (torch.randn(length, 64) for length in (1, 4, 1, 4)):
        expected = module(x)
        torch.testing.assert_close([frozen(x), generated(x)], [expected] * 2, rtol=1e-4, atol=1e-4)
    constants = [x for each in compilations for x in each.host.graph.constants.values()]
    assert len({x.data_ptr() for x in constants if x.numel() == 64 * 64}) == 1


def test_gradients_at_size_one(tmp_path):
    function = lambda x: x[-2:].sin().sum(0)
    loopfuse.generate(function, ["f32[B=4,5]"], output=tmp_path, name="tail", backward=True)
    tail, x = imported(tmp_path / "tail.py").tail, torch.randn(1, 5, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (tail, function)))


def test_the_c_function_refuses_what_it_cannot_take(tmp_path):
    loopfuse.generate(lambda x: x[-2:].sum(0), ["f32[B=4,5]"], output=tmp_path, name="tail")
    library, x = imported(tmp_path / "tail.py")._kernels(), torch.ones(2, 5)
    result = torch.zeros(5)
    assert library.tail(x[1].data_ptr(), result.data_ptr(), 1) == 3 and not result.any()
    assert ctypes.string_at(library.tail_error()) == b"it cannot take B == 1"
    assert library.tail(x.data_ptr(), result.data_ptr(), 2) == 0 and result.eq(2).all()


def test_a_frozen_condition_at_size_one():
    function = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))[-2:]
    frozen = loopfuse.freeze(
        FunctionModule(function), torch.ones(4, 3), dynamic_shapes=({0: Dim.AUTO},)
    )
    assert_follows_eager(frozen, function, [(1, 3), (5, 3)])
