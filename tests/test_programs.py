"""What real programs mix with arithmetic: libraries, data-dependent sizes, modes and optimisers."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import loopfuse
from tests.harness import assert_same, observe


def test_other_operators_run_in_aten(target):
    def function(x):
        spectrum = torch.fft.rfft(x * 2)
        values, places = (spectrum * 1j).abs().sort(1)
        return values + places, torch.linalg.inv(x @ x.T + 9).sin(), x.view(torch.int32) + 1

    (compilation,) = target.check(function, torch.randn(4, 16), aten=None)
    assert dict(compilation.aten_calls)["sort"] == "it is a sort or a selection, a library call"
    assert compilation.launch_count and not compilation.fallbacks


def test_sizes_that_depend_on_data(target):
    def function(x, count):
        chosen = x[x[:, 0] > 0]
        return (chosen * 2).sum(0), chosen.exp(), x + count.item(), x * x.max().item()

    calls = [
        (x, torch.tensor(3)) for x in (torch.randn(30, 9), -torch.rand(30, 9), torch.rand(30, 9))
    ]
    compilations = target.check(function, *calls[0], more=calls[1:], aten=None)
    assert [each.launch_count > 0 for each in compilations] == [True]


def test_changing_python_scalars(target):
    calls = [(torch.randn(9), scale, shift) for scale, shift in ((0.5, 2), (0.3, 7), (1.5, 9))]
    target.check(lambda x, a, b: x * a + b, *calls[0], more=calls[1:], dynamic=True)


@torch.library.custom_op("loopfuse_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor, note: str) -> None:
    assert note == "'); raise \"{0}\n"
    x.mul_(2)


def test_mutating_custom_operator_and_its_text_argument(target):
    def function(x):
        y = x + 1
        before = y.sin()
        double_(y, "'); raise \"{0}\n")
        return before + y

    target.check(function, torch.randn(9), aten=None, launches=2)


def test_lengths_read_from_a_tensor(target):
    function = lambda x, cuts: [piece * 2 for piece in x.tensor_split(cuts.cpu())]
    target.check(function, torch.randn(9), torch.tensor([2, 5]), aten={"_to_copy"})


@pytest.mark.parametrize("dynamic", [False, True])
def test_branches_are_compiled(target, dynamic):
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos() + x, (x * 2,)) + 1

    compiled = target.compile(function, dynamic)
    with loopfuse.record() as compilations:
        for x in (torch.rand(4, 5), -torch.rand(4, 5), torch.rand(6, 3).requires_grad_()):
            got, want = (observe(f, target.place([x])) for f in (compiled, function))
            assert_same(got, want, False, {})
    assert all(each.launch_count and not each.aten_calls for each in compilations[:3])


def test_while_loop_is_compiled(target):
    def function(x):
        return torch.while_loop(
            lambda y, n: y.sum() < 99, lambda y, n: (y * 2, n + 1), (x, x.new_zeros(()))
        )

    compiled, x = target.compile(function), torch.ones(5, device=target.device)
    with loopfuse.record() as compilations:
        torch.testing.assert_close(compiled(x), (x * 32, x[0] * 5))
        torch.testing.assert_close(compiled(x * 50), (x * 50, x[0] * 0))
    assert [each.launch_count > 0 and not each.aten_calls for each in compilations] == [True] * 3


def test_assertions_keep_their_text(target):
    message = 'not "positive"\\n {0} %s é ??/'

    def function(x):
        torch._assert_async((x > 0).all(), message)
        return x + 1

    target.check(function, torch.rand(40) + 1)
    if target.name != "cuda":  # there it would end the process, as in eager
        with pytest.raises(RuntimeError) as raised:
            target.compile(function)(-torch.rand(40))
        assert str(raised.value) == message


def test_printing_keeps_its_order(target, capfd):
    def function(x):
        torch.ops.aten._print("first")
        torch.ops.aten._print("second")
        return x + 1

    target.compile(function)(torch.ones(3, device=target.device))
    assert capfd.readouterr().out.split() == ["first", "second"]


def test_autocast(target):
    def function(x, w):
        with torch.autocast(target.device, torch.bfloat16):
            return F.layer_norm(F.linear(x, w).relu(), [8]), x.float().sum()

    x, w = torch.randn(5, 8), torch.randn(8, 8)
    target.check(function, x, w, aten={"mm"})
    with torch.autocast(target.device, torch.bfloat16):
        target.check(lambda x, w: (x @ w).sin() + x, x, w, aten={"mm"})


def test_inference_mode(target):
    with torch.inference_mode():
        target.check(lambda x: (x.add_(1)[1:].softmax(0), x.T), torch.randn(5, 8))


def test_tensors_on_another_device(target):
    function = lambda x: (x.sin(), x.to("meta") + 1, x.cpu() * 2)
    got = target.compile(function)(torch.ones(5, device=target.device))
    assert [each.device.type for each in got] == [target.device, "meta", "cpu"]
    assert got[2].tolist() == [2] * 5


def test_sparse_quantised_and_subclass_tensors(target):
    x = torch.randn(4, 6, device=target.device)
    for function in (
        lambda x: (x.relu().to_sparse() * 2).to_dense() + 1,
        lambda x: torch.quantize_per_tensor(x * 2, 0.1, 3, torch.qint8).dequantize() + 1,
    ):
        torch.testing.assert_close(target.compile(function, fullgraph=False)(x), function(x))
    pair = target.compile(lambda x: x.sin() + 1)(TwoTensor(x, x * 2))
    torch.testing.assert_close((pair.a, pair.b), (x.sin() + 1, (x * 2).sin() + 1))


def test_foreach_operators(target):
    def function(*xs):
        norms = torch._foreach_norm(xs, 2)
        scaled = torch._foreach_div(xs, torch.stack(norms).norm())
        return norms, torch._foreach_addcmul(scaled, xs, torch._foreach_cos(xs), [1.0, 2.0, 3.0])

    target.check(function, torch.randn(5), torch.randn(3, 40), torch.randn(()))


def test_library_result_with_other_strides_than_traced():
    @torch.library.custom_op("loopfuse_tests::transposed", mutates_args=[])
    def transposed(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    transposed.register_fake(torch.empty_like)
    x = torch.randn(3, 5)
    assert torch.equal(torch.compile(lambda x: transposed(x) + 1, backend="loopfuse")(x), x + 1)


@pytest.mark.parametrize("foreach", [False, True])
def test_compiled_optimiser(target, foreach):
    def trained(compile):
        torch.manual_seed(0)
        weights = [
            torch.randn(n, device=target.device, requires_grad=True) for n in range(5, 300, 25)
        ]
        optimiser = torch.optim.AdamW(weights, 0.1, foreach=foreach)
        step = compile(optimiser.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    with loopfuse.record() as compilations:
        got = trained(lambda step: target.compile(step, fullgraph=False))
    torch.testing.assert_close(got, trained(lambda step: step), rtol=1e-5, atol=1e-5)
    assert not any(each.aten_calls for each in compilations)
    assert 0 < sum(each.launch_count for each in compilations) <= 4
