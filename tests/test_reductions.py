"""Reductions and scans, and the norms and losses built from them."""

import math

import pytest
import torch
import torch.nn.functional as F

DIMS = [0, 1, 2, (0, 2), (1, 2), None]


@pytest.mark.parametrize("dim", DIMS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_float_reductions(target, dtype, dim):
    def function(x):
        dims = () if dim is None else dim
        spread = x.var(dim), x.std(dim, correction=0, keepdim=True)
        return x.sum(dim), x.mean(dim, keepdim=True), x.amax(dims), x.amin(dims), *spread

    target.check(function, torch.randn(19, 3, 45, dtype=dtype) + 1)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
def test_integer_reductions(target, dtype, dim):
    def function(x):
        running = x.cumsum(dim), x.cumprod(dim)
        return x.sum(dim), x.prod(dim), x.any(dim), x.all(dim), *x.max(dim), *x.min(dim), *running

    target.check(function, torch.randint(-9, 99, (21, 35)).to(dtype), exact=True)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_nan_wins_and_the_first_of_equals_is_chosen(target, dim):
    x = torch.randint(3, (37, 70)).float()
    x[5, 40] = x[5, 9] = x[30, 9] = math.nan
    x[7], x[:, 11] = -math.inf, math.inf
    target.check(
        lambda x: (x.argmax(dim), x.argmin(dim), x.amax(() if dim is None else dim)),
        x,
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_softmax_family_with_infinities(target, dtype, dim):
    x = torch.randn(23, 50, dtype=dtype) * 5
    x[2], x[:, 3], x[4, ::2], x[6, 7], x[9, 9] = -math.inf, -math.inf, -math.inf, math.inf, math.nan
    half = {"rtol": 2e-3, "atol": 2e-3} if dtype is torch.float16 else {}  # eager rounds each step
    target.check(lambda x: (x.softmax(dim), x.log_softmax(dim), x.logsumexp(dim)), x, **half)


def test_sum_of_negative_zeros_is_positive(target):
    target.check(
        lambda x: (x.sum(0), x.sum(1), x[:, :3].sum(1)), torch.full((32, 64), -0.0), exact=True
    )


def test_no_dimensions_and_dimensions_of_one(target):
    def function(s, x):
        return s.sum(), s.softmax(0), s.cumsum(0), s.argmax(), x.var(1, correction=0), *x.max(1)

    target.check(function, torch.tensor(2.5), torch.randn(5, 1))


@pytest.mark.parametrize("shape", [(3_000_001,), (700_001, 3), (40_001, 40)], ids=str)
def test_long_sums_do_not_drift(target, shape):
    if target.name == "triton":
        shape = (shape[0] // 20, *shape[1:])
    x = torch.full(shape, 0.7, device=target.device)
    torch.testing.assert_close(target.compile(lambda x: x.mean(0))(x), x[0], rtol=2e-6, atol=0)
    square = lambda x: x.flatten().dot(x.flatten())
    torch.testing.assert_close(
        target.compile(square)(x), square(x.double()).float(), rtol=1e-5, atol=0
    )


def test_variance_of_data_far_from_zero(target):
    x = torch.randn(2, 70_000) + 1e4
    got = target.compile(lambda x: x.var(1))(x.to(target.device))
    torch.testing.assert_close(got.cpu().double(), x.double().var(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [(5, 70), (70, 5), (2, 40_001), (9001, 40)], ids=str)
def test_scans(target, shape):
    dim = shape.index(max(shape))
    target.check(lambda x: (x * 2).cumsum(dim) + x, torch.randint(9, shape).float(), exact=True)


NORMS = {
    "layer": lambda x, w: F.layer_norm(x.mT, (12,), w, w),
    "layer over two axes": lambda x, w: F.layer_norm(x, x.shape[1:]) * w[:, None],
    "rms": lambda x, w: F.rms_norm(x.mT.contiguous(), (12,), w, 1e-6),
    "group": lambda x, w: F.group_norm(x, 3, w, w),
    "instance": lambda x, w: F.instance_norm(x, weight=w),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "vector": lambda x, w: F.normalize(x, dim=1) + F.cosine_similarity(x, w[:, None])[:, None],
    "softmax": lambda x, w: (x * w[:, None]).softmax(1) + x.log_softmax(2),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients(target, name):
    x, w = torch.randn(5, 12, 21, requires_grad=True), torch.randn(12, requires_grad=True)
    target.check(NORMS[name], x, w, rtol=1e-5, atol=2e-5)


def test_batch_norm_updates_its_statistics(target):
    function = lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True)
    target.check(function, torch.randn(4, 6, 5, 5), torch.randn(6), torch.rand(6))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses_and_their_gradients(target, reduction):
    def function(x, labels, weight):
        return (
            F.cross_entropy(x, labels, ignore_index=3, reduction=reduction),
            F.cross_entropy(x, labels, weight, label_smoothing=0.1, reduction=reduction),
            F.mse_loss(x, x.detach().sin(), reduction=reduction),
            F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), reduction=reduction),
        )

    target.check(
        function, torch.randn(17, 9, requires_grad=True), torch.arange(17) % 9, torch.rand(9)
    )


CONSTANT_ROWS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x[:, None], 1),
    "batch": lambda x: F.batch_norm(x.T, None, None, training=True),
    "moments": lambda x: (torch.var_mean(x, 1)[1] - x[:, 0]).abs() + x.std(1) + x.T.var(0),
}


@pytest.mark.parametrize("name", CONSTANT_ROWS)
@pytest.mark.parametrize("length", [7, 768, 70_001])
@pytest.mark.many_cases
def test_constant_rows_have_no_deviation(target, name, length):
    x = torch.tensor([[100.1], [1234.567], [30000.1], [-99999.9]], device=target.device)
    assert not target.compile(CONSTANT_ROWS[name])(x.repeat(1, length)).any()


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e19, 1e30, 5e37])
def test_moments_of_extreme_values(target, scale):
    if target.name == "cuda":
        pytest.skip("eager sums them in float32")
    function = lambda x: (*torch.std_mean(x, 1), (x / 4096).std(), (x / 8).var(0), x.abs().std(1))
    target.check(function, torch.randn(40, 300).clamp(-4, 4).add(1) * scale, rtol=1e-5, atol=3e-45)
