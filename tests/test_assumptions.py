"""Calls that differ from the traced one in ways that no guard of Dynamo's sees."""

import pytest
import torch
from torch import nn

import loopfuse
from tests.test_generator import imported


def compare(target, scenario):
    """`scenario` takes a function that compiles, or that leaves its argument as it is."""
    outcomes = []
    with loopfuse.record() as compilations:
        for wrap in (target.compile, lambda function, *_: function):
            torch.manual_seed(0)
            with torch.device(target.device):
                outcomes.append(scenario(wrap))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert all(each.launch_count for each in compilations) and compilations


@pytest.mark.parametrize("pack", [torch.Tensor.contiguous, lambda x: x.mT.contiguous().mT])
def test_a_hook_changes_the_layout_of_saved_tensors(target, pack):
    def scenario(wrap):
        x, kernel = torch.randn(2, 8, 8, 8), torch.randn(16, 8, 3, 3, requires_grad=True)
        scale = torch.randn(6).expand(2, 16, 6, 6)
        function = wrap(lambda x, kernel, scale: (torch.conv2d(x, kernel).relu() * scale).sin())
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            result = function(x, kernel, scale)
        return torch.autograd.grad(result.sum(), kernel)

    compare(target, scenario)


def test_a_weight_changes_layout_before_the_backward_pass(target):
    def scenario(wrap):
        result = wrap(lambda x: x.sin())(weight := torch.randn(7, 7, requires_grad=True))
        weight.data = weight.data.T.contiguous().T
        return torch.autograd.grad(result.sum(), weight)

    compare(target, scenario)


def test_a_gradient_of_zeros_has_no_memory(target):
    def scenario(wrap):
        x = torch.randn(50, requires_grad=True)
        return torch.autograd.grad(wrap(lambda x: x.sin())(x).sgn().sum(), x)[0] + 0

    compare(target, scenario)


def test_an_input_of_zeros_has_no_memory(target):
    with pytest.warns(UserWarning, match="has no memory"):
        compare(target, lambda wrap: wrap(lambda x: x + 1)(torch._efficientzerotensor(50)))


def test_gradients_are_batched(target):
    jacobian = lambda f: torch.autograd.functional.jacobian(f, torch.randn(4), vectorize=True)
    with pytest.warns(UserWarning, match="batched by vmap"):
        compare(target, lambda wrap: jacobian(wrap(lambda x: x.sin() * 2)))


def write_then_read(a, b):
    a.copy_(b.flip(0) * 2)
    return b + 1


@pytest.mark.parametrize("shift", [0, 1, 39])
def test_inputs_overlap_in_a_later_call(target, shift):
    def scenario(wrap):
        function, x = wrap(write_then_read), torch.arange(80.0)
        function(torch.ones(40), torch.ones(40))
        return function(x[:40], x[shift : shift + 40]), x

    with pytest.warns(UserWarning, match="overlaps another"):
        compare(target, scenario)


@pytest.mark.filterwarnings("ignore:loopfuse")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, torch.detach], ids=["views", "detached"])
def test_inputs_overlap_in_another_way(target, dynamic, view):
    if dynamic and view is torch.detach and (2, 12) <= torch.__version__ < (2, 16):
        pytest.skip("AOTAutograd recurses without end here, with any backend")
    compiled = target.compile(write_then_read, dynamic)
    for size, first, second in (20, 2, 4), (20, 3, 4), (20, 5, 2), (30, 2, 4), (13, 2, 4):
        outcomes = []
        for function in compiled, write_then_read:
            x = torch.arange(float(size), device=target.device)
            outcomes.append((function(view(x[first:][:8]), view(x[second:][:8])), x))
        torch.testing.assert_close(*outcomes)


@pytest.mark.filterwarnings("error:loopfuse")
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_overlap_as_traced_stay_compiled(target, dynamic):
    def scenario(wrap):
        function = wrap(write_then_read, dynamic)
        blocks = [torch.randn(size) for size in (20, 30 if dynamic else 20)]
        return [function(x[2:10], x[4:12]) for x in blocks], blocks

    compare(target, scenario)


@pytest.mark.filterwarnings("error:loopfuse")
def test_inputs_that_only_share_a_storage_or_are_only_read_stay_compiled(target):
    def scenario(wrap):
        function, x = wrap(lambda a, b, c: a.add_(b * c)), torch.arange(90.0)
        function(*(torch.ones(40) for _ in range(3)))
        return function(x[:40], x[40:80], x[45:85]), x

    compare(target, scenario)


def test_an_input_moves_under_as_strided(target):
    def scenario(wrap):
        function, x = wrap(lambda x: x.as_strided((3,), (1,), 2) + 1), torch.arange(20.0)
        return function(x[:10]), function(x[1:11])

    with pytest.warns(UserWarning, match="moved within its storage"):
        compare(target, scenario)


class WriteThenRead(nn.Module):
    forward = staticmethod(write_then_read)


def test_exported_code_refuses_inputs_that_overlap(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    loopfuse.generate(write_then_read, ["f32[40]"] * 2, output=tmp_path)
    frozen = loopfuse.freeze(WriteThenRead(), (torch.ones(40), torch.ones(40)))
    for function in (imported(tmp_path / "write_then_read.py").write_then_read, frozen):
        x = torch.arange(80.0)
        with pytest.raises(ValueError, match="a and b overlap"):
            function(x[:40], x[39:79])
        assert torch.equal(function(x[:40], x[40:]), torch.arange(41.0, 81.0))


@pytest.mark.parametrize("name", ["half", "narrow"])
def test_an_operator_that_is_not_as_its_fake_kernel_says(target, name):
    @torch.library.custom_op(f"assumptions::{name}_{target.name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return x.half() if name == "half" else x[:3].clone()

    operator.register_fake(lambda x: torch.empty_like(x))
    with pytest.raises(RuntimeError, match=r"traced as torch.float32\[80\], but it is"):
        target.compile(lambda x: operator(x) + 1)(torch.ones(80, device=target.device))


def test_a_gradient_that_is_not_needed_may_be_missing(target):
    x = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    target.check(lambda x: torch.linalg.eigvals(x).abs().sum(), x, aten=None)
