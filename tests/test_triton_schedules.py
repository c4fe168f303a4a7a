"""Every Triton schedule, forced at small ragged sizes."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from loopfuse.compiler.triton import profile
from loopfuse.compiler.triton.plan import Planner
from loopfuse.compiler.triton.tiling import Choice, Strategy
from loopfuse.runtime.triton_build import H100, compile_variant


def forced(choice):
    return patch.object(Planner, "default", lambda *_: choice)


def name_of(choice):
    return f"{choice.strategy.name}-{choice.rows}x{choice.width}"


ROW_CHOICES = [
    Choice(Strategy.PERSISTENT, 1, 256, 2),
    Choice(Strategy.PERSISTENT, 4, 256, 8),
    Choice(Strategy.LOOPED, 1, 32, 1),
    Choice(Strategy.LOOPED, 2, 16, 4, stages=3),
    Choice(Strategy.SPLIT, 1, 16, 1, chunks=4),
    Choice(Strategy.SPLIT, 4, 32, 2, chunks=8),
]

ROW_PROGRAMS = {
    "softmax": lambda x, dim: (x * 3).softmax(dim),
    "norm": lambda x, dim: (x - x.mean(dim, True)) / x.std(dim, keepdim=True),
    "extremes": lambda x, dim: (*x.floor().max(dim), x.amin(dim)),
    "scan": lambda x, dim: x.floor().cumsum(dim) / x.abs().sum(dim, True),
    "in place": lambda x, dim: x.div_(x.abs().amax(dim, True)),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ROW_PROGRAMS)
@pytest.mark.parametrize("choice", ROW_CHOICES, ids=name_of)
@pytest.mark.many_cases
def test_rows(triton_target, choice, name, dim):
    x = torch.randn(7, 133)
    with forced(choice):
        triton_target.check(ROW_PROGRAMS[name], x if dim else x.T.contiguous(), dim, launches=1)


@pytest.mark.parametrize("choice", ROW_CHOICES[2:], ids=name_of)
def test_online_softmax_with_infinities(triton_target, choice):
    x = torch.randn(6, 133)
    x[0], x[1, :100], x[2, 50], x[3, 70], x[4, 40:] = (
        -math.inf,
        -math.inf,
        math.inf,
        math.nan,
        -math.inf,
    )
    with forced(choice):
        triton_target.check(lambda x: (x.softmax(1), x.logsumexp(1), x.amax(1), x.var(1)), x)


@pytest.mark.parametrize("choice", ROW_CHOICES[2::2], ids=name_of)
def test_rows_of_any_length_from_one_compile(triton_target, choice):
    calls = [(torch.randn(3, width).bfloat16(),) for width in (133, 64, 70, 2, 35)]
    function = lambda x: x.float().log_softmax(1)
    with forced(choice):
        triton_target.check(function, *calls[0], more=calls[1:], dynamic=True)


@pytest.mark.parametrize(
    "choice",
    [
        Choice(Strategy.TOTALS, 1, 64, 1, chunks=5),
        Choice(Strategy.TOTALS, 4, 64, 4, chunks=3, stages=3),
        Choice(Strategy.SEPARATE),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_row_and_column_sums(triton_target, choice, dynamic):
    def norm_backward(gradient, x, weight):
        scaled = gradient * weight
        return scaled - x * (scaled * x).mean(1, True), (gradient * x).sum(0), gradient.sum(0) * 2

    args = torch.randn(37, 50), torch.randn(37, 50), torch.randn(50)
    with forced(choice):
        triton_target.check(norm_backward, *args, dynamic=dynamic, launches=1, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "choice",
    [
        Choice(Strategy.FLAT, 1, 64, 1),
        Choice(Strategy.ROWS, 1, 16, 1),
        Choice(Strategy.ROWS, 4, 16, 2),
        Choice(Strategy.TRANSPOSE, 8, 16, 4),
    ],
    ids=name_of,
)
def test_pointwise(triton_target, choice):
    function = lambda x, y, row, column: x * row + y.mT / column
    args = torch.randn(3, 11, 45), torch.randn(3, 45, 11), torch.randn(45), torch.randn(11, 1)
    with forced(choice):
        triton_target.check(function, *args, exact=True, launches=1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["crosswise", "inner"])
def test_short_axis_is_written_out(triton_target, name, dynamic):
    function = {"crosswise": lambda x: (x.T * 2).contiguous(), "inner": lambda x: x.softmax(1)}[
        name
    ]
    more = [(torch.randn(70, width),) for width in (2, 4, 9)] * dynamic
    with patch.object(profile, "UNROLLED_ELEMENTS", 0):
        (compilation,) = triton_target.check(
            function, torch.randn(77, 3), more=more, dynamic=dynamic
        )
    assert not any("tl.reduce" in s or "None]" in s for s in compilation.kernel_sources.values())


def test_64_bit_indices(triton_target):
    def function(table, ids):
        rows = F.pad(F.embedding(ids, table), (1, 2))
        return rows.softmax(-1), rows.argmax(1), rows.sum((0, 1))

    with patch.object(profile, "needs_64_bits", lambda *_: True):
        triton_target.check(function, torch.randn(9, 2100), torch.randint(9, (2, 3)))


def test_independent_kernels_share_a_launch(triton_target):
    def function(xs, count):
        count += 1
        return [x * 2 + 1 for x in xs], xs[0].half().exp()

    xs = [torch.randn(size) for size in (5, 4096, 1, 3000, 77, 2051)] + [torch.randn(99)[1:]]
    triton_target.check(function, xs, torch.tensor(3), launches=1)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_totals_of_many_tensors_take_two_programs(triton_target, dynamic):
    def function(*xs):
        return [x.norm() for x in xs], xs[1].argmax(), xs[2].bfloat16().amin(), xs[3].var()

    def tensors(*lengths):
        return [torch.randn(n + 1)[at % 2 :][:n] for at, n in enumerate(lengths)]

    more = [tensors(9001, 5, 4100, 77, 2)] * dynamic
    (compilation,) = triton_target.check(
        function, *tensors(13, 20_000, 4096, 50, 9001), more=more, dynamic=dynamic, launches=2
    )
    bundled = max(compilation.host.launches, key=lambda launch: len(launch.kernels))
    planner, hints = Planner(bundled, H100), compilation.host.graph.hints
    programs = planner.plan(planner.default(hints), hints).programs
    assert len(bundled.kernels) == 4 and len(programs) == 2
    assert "ld.global.v4" in compile_variant(programs[0].variant, H100).asm["ptx"]
