"""Compiled, frozen and generated functions under transforms, tracers and tensor subclasses."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import loopfuse
from tests.harness import Target
from tests.test_generator import imported
from tests.test_size_one import FunctionModule, private_builds  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:loopfuse runs this call")


def double_sine(x):
    return x.sin() * 2


def compute_tangent(function, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        return forward_ad.unpack_dual(function(dual) + dual).tangent


def call_under_fake_mode(function, x):
    with FakeTensorMode():
        return torch.tensor(function(torch.ones(x.shape)).shape).shape


def call_without_memory(function, x):
    x.untyped_storage().resize_(0)
    return function(x)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack((x, x))),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "tangent": compute_tangent,
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x)(x + 1),
    "pre_dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x)(x + 1),
    "export": lambda f, x: torch.export.export(FunctionModule(f), (x,)).module()(x + 1),
    "fake_mode": call_under_fake_mode,
    "fake_tensor": lambda f, x: f(FakeTensorMode().from_tensor(x)).shape,
    "wrapper_subclass": lambda f, x: f(TwoTensor(x, x + 1)).b,
    "no_memory": call_without_memory,
}
if hasattr(torch.jit, "trace"):
    TRANSFORMS["jit"] = lambda f, x: torch.jit.trace(lambda x: f(x), x)(x + 1)


def test_exported_functions_refuse_what_kernels_cannot_serve(tmp_path, monkeypatch):
    loopfuse.generate(double_sine, ["f32[5000]"], output=tmp_path)
    monkeypatch.setitem(sys.modules, "double_sine", imported(tmp_path / "double_sine.py"))
    generated = sys.modules["double_sine"].double_sine
    for function in generated, loopfuse.freeze(FunctionModule(double_sine), torch.ones(5000)):
        for transform in TRANSFORMS.values():
            with pytest.raises(RuntimeError, match="compiled kernels cannot run this call"):
                transform(function, torch.ones(5000))
        with FlopCounterMode(display=False), torch.device("cpu"), forward_ad.dual_level():
            x = nn.Parameter(torch.ones(5000), requires_grad=False)
            torch.testing.assert_close(function(x), double_sine(x))
        compiled = torch.compile(lambda x, f=function: f(x + 1), backend="eager")
        torch.testing.assert_close(compiled(x), double_sine(x + 1))


@pytest.mark.parametrize("name", ["tangent", "fake_mode", "fake_tensor", "wrapper_subclass"])
@pytest.mark.parametrize("is_first_call", [False, True])
def test_compiled_functions_follow_eager(name, is_first_call):
    compiled, x = Target("cpp").compile(double_sine, fullgraph=False), torch.ones(5000)
    if not is_first_call:
        compiled(x)
    torch.testing.assert_close(*(TRANSFORMS[name](f, x) for f in (compiled, double_sine)))
    torch.testing.assert_close(compiled(x), double_sine(x))


def test_a_compiled_function_refuses_a_tensor_without_memory():
    compiled = Target("cpp").compile(double_sine)
    compiled(torch.ones(5000))
    with pytest.raises(RuntimeError, match="no memory"):
        call_without_memory(compiled, torch.ones(5000))


def test_a_gradient_with_a_tangent(target):
    def differentiate_twice(function):
        x = torch.linspace(0, 1, 50, device=target.device).requires_grad_()
        result = function(x)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(result, x, forward_ad.make_dual(x * 1, x * 3))
            return forward_ad.unpack_dual(gradient).tangent

    torch.testing.assert_close(
        *map(differentiate_twice, (target.compile(double_sine), double_sine))
    )


def test_batched_gradients_through_checkpointed_dropout(target):
    function = lambda x: checkpoint(lambda x: F.dropout(x.exp(), 0.5), x, use_reentrant=False) * 2
    x = torch.zeros(40, device=target.device, requires_grad=True)
    result, seeds = target.compile(function)(x), torch.eye(40, device=target.device)
    (jacobian,) = torch.autograd.grad(result, x, seeds, is_grads_batched=True)
    assert torch.equal(jacobian, result.diag()) and 0 < result.count_nonzero() < 40


JAGGED_PROGRAMS = {
    "pointwise": lambda x, w: x.sin() + 1,
    "linear": lambda x, w: F.layer_norm(F.gelu(F.linear(x, w)), (16,)) * x,
    "values": lambda x, w: (x.values() * 2).cumsum(0),
    "softmax": lambda x, w: x.softmax(-1),
}


@pytest.mark.parametrize("name", JAGGED_PROGRAMS)
def test_jagged_tensors(target, name):
    function, weight = JAGGED_PROGRAMS[name], torch.randn(16, 16, device=target.device)
    compiled = target.compile(function, dynamic=None)
    for lengths in (5, 17, 33), (9, 2, 4, 6):
        rows = [torch.randn(length, 16, device=target.device) for length in lengths]
        x, outcomes = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True), []
        for result in compiled(x, weight), function(x, weight):
            values = result.values() if result.is_nested else result
            outcomes.append((values, torch.autograd.grad(values.square().sum(), x)[0].values()))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)
