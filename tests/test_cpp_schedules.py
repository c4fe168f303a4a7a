"""The CPU's rewrites that only kernels of some size get."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import Target

CPP = Target("cpp")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def channels_last(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def code_of(compilations):
    return "\n".join(source for each in compilations for source in each.kernel_sources.values())


@pytest.mark.parametrize("dynamic", [False, True])
def test_small_operands_are_not_gathered(dynamic):
    def function(x, centres, is_used):
        return torch.where(is_used, x[:, None] - centres, 0).square().sum(-1)

    calls = [
        (torch.randn(rows, 11), torch.randn(count, 11).half(), torch.rand(count, 11) > 0.3)
        for rows, count in ((300, 48), (2, 3), (5, 130))
    ]
    more = calls[1:] if dynamic else ()
    code = code_of(CPP.check(function, *calls[0], more=more, dynamic=dynamic))
    assert "gather" not in code and "load_transposed" in code


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("groups", [4, 10])
def test_group_norm_of_channels_last_data(groups, dynamic):
    def function(x, gain, shift):
        return F.silu(F.group_norm(x, groups, gain, shift))

    affine = [torch.randn(40, requires_grad=True) for _ in range(2)]
    x, *more = (channels_last(n, 40, h, w).requires_grad_() for n, h, w in ((2, 30, 33), (3, 2, 5)))
    more = [(each, *affine) for each in more if dynamic]
    CPP.check(function, x, *affine, more=more, dynamic=dynamic, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_rows_that_interleave(dtype):
    def function(x, total):
        peak = x.amax((0, 2), keepdim=True)
        total += (x - peak).sum((0, 2))
        x.sub_(peak)
        return x.transpose(0, 1).flatten(1).argmin(1)

    x = torch.randint(-50, 50, (700, 7, 9)).to(dtype)
    CPP.check(function, x, torch.ones(7, dtype=dtype), exact=True)


def test_group_norm_between_convolutions():
    def function(x, first, gain, second):
        hidden = F.group_norm(F.conv2d(x, first, padding=1), 6, gain)
        return F.conv2d(F.silu(hidden), second, padding=1)

    shapes = (2, 9, 24, 25), (24, 9, 3, 3), (24,), (10, 24, 3, 3)
    args = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]
    CPP.check(function, *args, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_over_many_short_runs_stay_accurate(dynamic):
    compiled = CPP.compile(lambda x: x[..., 1:].sum((1, 2)), dynamic)
    for runs, length in (9000, 37), (3, 70_000):
        x = torch.rand(2, runs, length) + 1
        torch.testing.assert_close(compiled(x), x[..., 1:].double().sum((1, 2)).float())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("channels, stride", [(3, 1), (20, 2), (128, 1)])
def test_large_depthwise_windows(channels, stride, layout):
    function = lambda x, weight: F.conv2d(x, weight, None, stride, (2, 3), groups=channels)
    x = torch.randn(2, channels, 9, 19).to(memory_format=layout).requires_grad_()
    CPP.check(function, x, torch.randn(channels, 1, 5, 7, requires_grad=True), **CLOSE)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.uint8], ids=str
)
def test_short_rows_are_transposed_once(dtype):
    def function(*tables):
        return [(x.argmax(1), (x == x.amin(1, True)).sum(1, dtype=torch.int32)) for x in tables]

    tables = [torch.randint(99, (83, length + 2)).to(dtype)[:, 2:] for length in (9, 16, 19, 37)]
    assert "load_transposed" in code_of(CPP.check(function, *tables, exact=True))


@pytest.mark.parametrize("width", [3, 8])
def test_thin_products_are_plain_loops(width):
    function = lambda points, turn: ((points.exp() @ turn.T).relu(), turn @ points.T)
    compilations = CPP.check(function, torch.randn(999, width), torch.randn(width, width))
    assert "products.h" not in code_of(compilations)


@pytest.mark.parametrize("size", [2, 3])
def test_small_matrices_are_shuffled(size):
    function = lambda x, scales: (y := x * scales[:, None]) @ y.mT
    compilations = CPP.check(function, torch.randn(333, size, size), torch.randn(333, size))
    assert "store_interleaved" in code_of(compilations) and "gather" not in code_of(compilations)
