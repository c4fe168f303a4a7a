"""Matrix products, convolutions and attention as generated CPU kernels."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import Target

cpp = Target("cpp")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def whole_numbers(*shape, dtype=torch.float32, grad=False):
    """Their sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_(grad)


def kinds(compilations):
    kernels = [k for each in compilations for launch in each.host.launches for k in launch.kernels]
    return [getattr(node, "kind", None) for kernel in kernels for node in kernel.nodes]


SIZES = [2, 3, 5, 6, 7, 13, 16, 17, 33, 48, 64, 65, 100, 129, 257, 400, 700, 1100]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt", "strided"])
def test_every_route_at_ragged_sizes(dtype, layout):
    def operand(kind, rows, columns):
        if layout == "strided":
            return whole_numbers(rows, columns, 2, dtype=dtype)[..., 0]
        matrix = whole_numbers(rows, columns, dtype=dtype)
        return matrix.T.contiguous().T if kind == "t" else matrix

    draw = random.Random(layout)
    shapes = [
        (9, 11, 19),
        *(draw.sample(SIZES, 3) for _ in range(40)),
        (2, 3000, 1200),
        (20, 30, 9000),
    ]
    calls = [(operand(layout[0], m, k), operand(layout[1], k, n)) for m, n, k in shapes]
    compiled = cpp.compile(lambda x, y: (x @ y).relu(), dynamic=True)
    for threads, (x, y) in enumerate(calls):
        torch.set_num_threads(1 + threads % 4)
        assert torch.equal(compiled(x, y), (x.double() @ y.double()).relu().to(dtype))


@pytest.mark.parametrize(
    "m, n, k", [(1, 300, 70), (300, 1, 70), (1, 1, 500), (40, 50, 1), (3, 3, 3)]
)
def test_degenerate_sizes(m, n, k):
    x, y = whole_numbers(m, k, grad=True), whole_numbers(n, k, grad=True)
    cpp.check(lambda x, y: F.linear(x, y) + x @ y.T.contiguous(), x, y, **CLOSE)


@pytest.mark.parametrize("dynamic", [False, True])
def test_bias_activation_gate_and_residual_are_one_kernel(dynamic):
    def function(x, gate, up, bias, residual):
        return F.silu(F.linear(x, gate, bias)) * F.linear(x, up) + residual

    args = [torch.randn(shape) / 4 for shape in ((2, 19, 40), (72, 40), (72, 40), 72, (2, 19, 72))]
    cpp.check(function, *args, launches=1, dynamic=dynamic)


def test_epilogues_that_permute_gather_and_write_in_place():
    def function(x, w, table, chosen, total, crossed):
        heads = F.linear(x, w).view(2, 20, 3, 24).transpose(1, 2).contiguous()
        y = x[0] @ w.T[:, :50]
        total += y
        return heads, y * table[chosen] + crossed.T, (y > 0).long()

    args = [whole_numbers(*shape) for shape in ((2, 20, 30), (72, 30), (5, 50))]
    rest = torch.randint(5, (20,)), whole_numbers(20, 50), whole_numbers(50, 20)
    cpp.check(function, *args, *rest, exact=True)


def test_a_product_may_replace_its_own_operand():
    cpp.check(
        lambda x, w: x.copy_(x @ w), whole_numbers(300, 300), whole_numbers(300, 300), exact=True
    )


@pytest.mark.parametrize("beta, alpha", [(1, 1), (0, 2), (0.5, -1)])
def test_batches_broadcasts_and_factors(beta, alpha):
    def function(bias, x, y):
        return torch.baddbmm(bias, x, y.expand(5, -1, -1), beta=beta, alpha=alpha)

    bias = whole_numbers(1, 21) if beta else torch.full((21,), math.nan)
    cpp.check(
        function, bias, whole_numbers(5, 9, 33), whole_numbers(33, 21), exact=True, launches=1
    )


def test_a_long_sum_is_as_accurate_as_eagers():
    x, y = torch.rand(40, 50_000), torch.rand(50_000, 70)
    exact = x.double() @ y.double()
    error = lambda result: (result - exact).abs().max()
    assert error(cpp.compile(lambda x, y: x @ y)(x, y)) <= 2 * error(x @ y)


@pytest.mark.parametrize("rows", [1, 5, 16])
def test_bfloat16_with_few_rows(rows):
    args = [whole_numbers(*shape, dtype=torch.bfloat16) for shape in ((rows, 70), (90, 70), (90,))]
    cpp.check(lambda *args: F.linear(*args).relu(), *args, exact=True, launches=1)


@pytest.mark.parametrize("change", ["load_state_dict", "optimiser", "data"])
def test_a_changed_weight_is_seen_by_the_next_call(change):
    def network():
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, groups=16)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 20)).eval()

    model, x = network(), torch.randn(2, 3, 8, 8)
    compiled = cpp.compile(model)
    with torch.no_grad():
        before = compiled(x)
    if change == "load_state_dict":
        model.load_state_dict(network().state_dict())
    elif change == "optimiser":
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
    else:
        for parameter in model.parameters():
            parameter.data.mul_(2)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), **CLOSE)
        assert not torch.allclose(compiled(x), before)


CONVOLUTIONS = {
    "3x3": ((2, 16, 9, 11), (24, 16, 3, 3), {"padding": 1}),
    "1x1": ((2, 20, 7, 7), (70, 20, 1, 1), {}),
    "strided 1x1": ((1, 16, 9, 8), (32, 16, 1, 1), {"stride": 2}),
    "stem": ((2, 3, 20, 21), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((1, 3, 16, 16), (40, 3, 4, 4), {"stride": 4}),
    "wide": ((1, 128, 5, 5), (20, 128, 3, 3), {"padding": (1, 2), "stride": (2, 1)}),
    "dilated": ((1, 8, 12, 12), (8, 8, 3, 2), {"padding": 2, "dilation": 2}),
    "grouped": ((2, 24, 6, 7), (36, 8, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((2, 20, 9, 9), (20, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 20}),
    "multiplier": ((1, 6, 12, 12), (12, 1, 9, 9), {"padding": 4, "groups": 6}),
    "1d": ((2, 10, 50), (18, 10, 3), {"padding": 1, "stride": 2}),
    "3d": ((1, 4, 5, 6, 7), (8, 4, 3, 2, 3), {"padding": 1}),
}


@pytest.mark.parametrize("variation", ["plain", "dynamic", "transposed", "channels last"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.many_cases
def test_convolution_and_its_gradients(name, variation):
    shape, kernel, settings = CONVOLUTIONS[name]
    operator, outputs = getattr(F, f"conv{len(shape) - 2}d"), kernel[0]
    x, weight = whole_numbers(*shape), nn.Parameter(whole_numbers(*kernel))
    if variation == "transposed":
        x, outputs = operator(x, weight.detach(), **settings).sign(), shape[1]
        operator = getattr(F, f"conv_transpose{len(shape) - 2}d")
    if variation == "channels last" and x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    args = x.requires_grad_(), weight, whole_numbers(outputs, grad=True)

    def function(x, weight, bias):
        torch._dynamo.mark_static(weight)
        return operator(x, weight, bias, **settings).relu()

    with torch._dynamo.config.patch(specialize_int=True):  # as a module's own settings are
        cpp.check(function, *args, dynamic=variation == "dynamic", **CLOSE)


@pytest.mark.parametrize("name", ["3x3", "stem", "grouped", "depthwise", "dilated", "1d"])
def test_a_weight_that_is_not_finite_reaches_only_the_gradients_that_it_does_in_eager(name):
    shape, kernel, settings = CONVOLUTIONS[name]
    weight = whole_numbers(*kernel)
    weight.view(-1)[[0, -1]] = torch.tensor([torch.nan, torch.inf])
    gradient = getattr(F, f"conv{len(shape) - 2}d")(
        torch.ones(shape), torch.ones(kernel), **settings
    )
    spread = getattr(torch.nn.grad, f"conv{len(shape) - 2}d_input")
    function = lambda weight, gradient: spread(shape, weight, gradient, **settings) * 2
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        cpp.check(function, weight, gradient, exact=True)


def test_a_convolutional_net_is_one_call_that_keeps_eagers_strides():
    def unit(*args, **settings):
        return nn.Sequential(
            nn.Conv2d(*args, **settings), nn.BatchNorm2d(args[1]), nn.ReLU6()
        ).eval()

    stem, expand, mix = unit(3, 16, 3, 2, 1), unit(16, 48, 1), unit(48, 16, 3, padding=1)
    depthwise = unit(48, 48, 3, padding=1, groups=48)

    def function(x):
        x = F.max_pool2d(stem(x), 3, 2, 1)
        y = x + mix(depthwise(expand(x)))
        return y, y.mean((2, 3)), x.flatten(1)

    with torch.no_grad():
        (compilation,) = cpp.check(function, torch.randn(2, 3, 40, 44), **CLOSE)
    assert len(compilation.host.launches) == 1


def heads(queries, keys, width=24, key_heads=4, dtype=torch.float32, grad=False):
    shapes = (2, queries, 4, width), *[(2, keys, key_heads, width)] * 2
    return [torch.randn(s).to(dtype).transpose(1, 2).requires_grad_(grad) for s in shapes]


@pytest.mark.parametrize("queries, keys", [(1, 77), (5, 5), (70, 130), (230, 1100), (130, 70)])
@pytest.mark.parametrize("form", ["plain", "causal", "mask", "grouped", "grouped causal"])
def test_attention_is_one_kernel(form, queries, keys):
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, 0, -1], mask[1, 0, 0, :600] = False, False
    settings = {"is_causal": "causal" in form, "enable_gqa": "grouped" in form}

    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask if form == "mask" else None, **settings)

    args = heads(queries, keys, key_heads=2 if "grouped" in form else 4)
    compilations = cpp.check(function, *args, mask, launches=1 + (form == "mask"))
    assert "safe_attention" in kinds(compilations)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_that_is_written_out_is_one_kernel(dynamic):
    def function(q, k, v, bias):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        scores = (q @ k.transpose(2, 3) / 30).tanh() * 30 + bias
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        weights = F.dropout(scores.masked_fill(future, -math.inf).softmax(-1), 0.1, False)
        return (weights @ v).transpose(1, 2).flatten(2)

    bias = torch.randn(4, 50, 600)
    bias[0, 3], bias[1, 2, 1], bias[2, 7, 0] = -math.inf, math.nan, math.inf
    args = *heads(50, 600, key_heads=2), bias
    assert "attention" in kinds(cpp.check(function, *args, launches=1, dynamic=dynamic))


def test_weights_that_are_returned_or_normalised_otherwise_are_not_taken_for_attention():
    def function(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights, weights @ v, (k @ q.mT).softmax(-2) @ v

    assert "attention" not in kinds(cpp.check(function, *heads(40, 40), **CLOSE))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_attention_in_other_types(dtype):
    args = heads(30, 90, dtype=dtype)
    got = cpp.compile(F.scaled_dot_product_attention)(*args)
    exact = F.scaled_dot_product_attention(*(x.double() for x in args))
    assert (got - exact).abs().max() <= 4 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("keys, aten", [(60, ()), (600, None)])
def test_attention_gradients(keys, aten):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) * 2

    cpp.check(function, *heads(50, keys, key_heads=2, grad=True), aten=aten, **CLOSE)


def test_attention_gradients_in_float64():
    q = torch.randn(1, 2, 30, 8, dtype=torch.float64, requires_grad=True)
    function = lambda q: F.scaled_dot_product_attention(q, q * 2, q + 1)
    name = "_scaled_dot_product_flash_attention_for_cpu"
    aten = {name, f"{name}_backward"} if torch.__version__ < (2, 12) else ()
    cpp.check(function, q, aten=aten, rtol=1e-11, atol=1e-11)


def test_a_matrix_unit_is_left_to_the_library(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    args = [whole_numbers(40, 40, dtype=torch.bfloat16) for _ in range(2)]
    (compilation,) = cpp.check(lambda x, y: (x @ y).relu(), *args, aten={"mm"}, exact=True)
    assert "matrix unit" in compilation.aten_calls[0][1]


def test_attention_and_convolution_under_checkpointing():
    def layer(q, k, v):
        return F.conv2d(F.scaled_dot_product_attention(q, k, v).tanh(), k[:, :, :3, :3]).sin()

    function = lambda *args: checkpoint(layer, *args, use_reentrant=False)
    cpp.check(function, *heads(20, 20, grad=True), aten=None, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.complex64], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_library_products_run_inside_the_one_native_call(dtype, dynamic, monkeypatch):
    def function(x, w, bias):
        y = torch.addmm(bias, x[0, 1:] + 1, w.T)
        return (y @ w[:, 2:]).flip(0), torch.bmm(x.mT, x)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    args = [whole_numbers(*shape, dtype=dtype) for shape in ((3, 30, 24), (40, 24), (40,))]
    (compilation,) = cpp.check(function, *args, aten={"addmm", "mm", "bmm"}, dynamic=dynamic)
    (launch,) = compilation.host.launches
    assert len(launch.calls) == len(compilation.aten_calls) == 3 and len(launch.temporaries) == 3


def test_bfloat16_windows_are_left_to_a_library_that_is_faster():
    args = [whole_numbers(*shape, dtype=torch.bfloat16) for shape in ((1, 8, 9, 9), (8, 8, 3, 3))]
    function = lambda x, w: F.conv2d(x, w).relu()
    (compilation,) = cpp.check(function, *args, aten={"convolution"}, exact=True)
    assert compilation.aten_calls or not torch.cpu.get_capabilities().get("avx512_bf16")


def repeat_kv(x, count):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, count, length, width).flatten(1, 2)


@pytest.mark.parametrize("repeat", [repeat_kv, lambda x, count: x.repeat_interleave(count, 1)])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_heads_that_repeat_a_symbolic_number_of_times(repeat, needs_gradients):
    def attend(query, key):
        repeated = repeat(key, query.shape[1] // key.shape[1])
        return (query @ repeated.mT).softmax(-1) @ repeated

    def make_inputs(*shapes):
        return [torch.randn(shape, requires_grad=needs_gradients) for shape in shapes]

    more = [make_inputs((6, 12, 9, 24), (6, 3, 40, 24))]
    cpp.check(attend, *make_inputs((7, 8, 5, 16), (7, 2, 31, 16)), more=more, dynamic=True, **CLOSE)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("groups", [1, 3, 4])
def test_a_shuffled_operand_is_copied_at_most_once(window, groups):
    def convolve(x, weight):
        shuffled = x.unflatten(1, (3, 16)).transpose(1, 2).flatten(1, 2)
        return F.conv2d(shuffled, weight, groups=groups)

    x, weight = whole_numbers(2, 48, 12, 12), whole_numbers(24, 48 // groups, window, window)
    (compilation,) = cpp.check(convolve, x, weight, exact=True)
    buffers = [buffer for launch in compilation.host.launches for buffer in launch.touched]
    assert max(buffer.bytes.constant for buffer in buffers) <= x.nbytes


def test_attention_with_two_keys_has_small_kernels():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=3.0, enable_gqa=True)

    shapes = (3, 6, 5, 16), (3, 3, 2, 16), (3, 3, 2, 16)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    for compilation in cpp.check(attend, *args, torch.rand(3, 1, 5, 1) < 0.7, aten=None):
        assert all(text.count("lf::gather") < 100 for text in compilation.kernel_sources.values())
