"""Scatters, searches, scans and bags, on inputs large enough for vectors and threads."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

quantized = torch.ops.quantized


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce_with_duplicates(target, reduce, dtype):
    def function(x, index, y):
        rows = x.scatter_reduce(1, index, y, reduce, include_self=False)
        return rows, x.scatter_reduce(0, index % 5, y, reduce)

    x, y = (randn(2, 5, 40) * 2).to(dtype)
    target.check(function, x, randint(30, (5, 40)), y)


def test_threads_never_share_an_element():
    def function(x):
        rows, columns = (torch.arange(n) for n in x.shape)
        return x.new_zeros(sum(x.shape)).index_put((rows[:, None] + columns,), x, accumulate=True)

    x, compiled = randint(9, (3000, 500)), torch.compile(function, backend="loopfuse")
    assert all(torch.equal(compiled(x), function(x)) for _ in range(5))


def test_successive_scatters_share_one_buffer(target):
    function = lambda x, i, y: (
        x.index_add(0, i, y).index_add(0, i.flip(0), y).index_fill(0, i[:1], 0)
    )
    target.check(function, randn(9, 20), randint(9, (30,)), randn(30, 20), launches=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float64], ids=str)
def test_gathers_from_near_and_far(target, dtype):
    near = torch.arange(200) * 3 // 2
    stray = near.index_fill(0, torch.tensor([21, 70]), 299)
    calls = [
        ((randn(300) * 50).to(dtype), i) for i in (near, near.flip(0), stray, randint(300, (200,)))
    ]
    target.check(lambda x, i: x[i], *calls[0], more=calls[1:], exact=True)


def test_searches_fuse(target):
    x = randn(7, 50).round(decimals=1).index_fill(1, torch.tensor(3), torch.nan)
    function = lambda x, edges: (
        torch.bucketize(x * 2, edges) + torch.searchsorted(edges, x, right=True)
    )
    target.check(function, x, randn(37).round(decimals=1).sort().values, launches=1)


@pytest.mark.parametrize("count", [5, 300])
def test_isin(target, count):
    x, members = (
        randint(400, (n,)).float().index_fill(0, torch.arange(3), torch.nan) for n in (99, count)
    )
    target.check(lambda x, m: torch.isin(x, m, invert=True), x, members, aten={"sort"})


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(3, 20_000), (300, 41)], ids=str)
@pytest.mark.many_cases
def test_long_scans(target, shape, dim):
    x = randn(shape).round(decimals=1)
    x[-1, -9] = torch.nan
    target.check(lambda x: (x.cummax(dim), x.cummin(dim), x.logcumsumexp(dim)), x)


def test_integer_loops(target):
    x, y = randint(-(2**40), 2**40, (2, 99)) * randint(1, 999, (99,))
    target.check(lambda x, y: (x.gcd(y), x.int().lcm(y.int()), (x % 7 - 3) ** (y % 50 - 5)), x, y)


@pytest.mark.parametrize("width", [7, 64, 100])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(target, mode, width):
    def function(table, indices, offsets, weights):
        weights = weights if mode == "sum" else None
        return F.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=3
        )

    table, weights = randn(9, width, requires_grad=True), randn(60, requires_grad=True)
    target.check(function, table, randint(9, (60,)), torch.tensor([0, 0, 1, 30, 30, 41]), weights)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bits", ["byte", "4bit"])
def test_quantised_embedding_bag(target, bits, dynamic):
    bag = getattr(quantized, f"embedding_bag_{bits}_rowwise_offsets")

    def function(table, indices, offsets, weights):
        weighted = bag(table, indices, offsets, per_sample_weights=weights)
        return weighted.relu(), bag(table, indices, offsets, include_last_offset=True)

    table = getattr(quantized, f"embedding_bag_{bits}_prepack")(randn(9, 48))
    args = table, randint(9, (30,)), torch.tensor([0, 0, 4, 21, 30]), randn(30)
    target.check(function, *args, dynamic=dynamic)


def test_repeat_interleave_with_a_known_size(target):
    function = lambda x, counts: x.repeat_interleave(counts, 0, output_size=6)
    target.check(function, randn(5, 3), torch.tensor([0, 2, 0, 4, 0]))
