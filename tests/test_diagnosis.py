"""Pinning down a fault: `verify`, reproduction scripts and stated limits."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from bench.demo import Block
from loopfuse import limits
from loopfuse.compiler.ops import OPERATORS
from loopfuse.errors import VerificationError
from loopfuse.lowering.lower import LOWERINGS  # which fills it
from tests.harness import Target, assert_same, observe
from tests.test_products import repeat_kv

CPP = Target("cpp")


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """A planted fault must not stay in the shared one."""
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("dynamic", [False, True])
def test_verify_passes_right_kernels(target, dynamic):
    block, norm = Block(32, 2).to(target.device), nn.BatchNorm1d(9).to(target.device)

    def function(x, total, index):
        total.index_add_(0, index, x.detach()[:, 0]).mul_(0.5)
        y = norm(block(x)).half().softmax(-1).float()
        return y.sort().values[..., ::2].cumsum(1), y.argmax(1), F.dropout(x).isfinite()

    args = torch.randn(3, 9, 32, requires_grad=True), torch.zeros(5, 32), torch.tensor([4, 0, 4])
    got, want = (
        observe(f, target.place(args))
        for f in (target.compile(function, dynamic, verify=True), function)
    )
    assert_same(got, want, False, {"rtol": 0, "atol": 2e-3})


def test_verify_checks_a_value_that_is_stored_before_it_is_widened(monkeypatch, own_cache):
    def function(x):
        wide = (x * 9).floor().tanh().sin().exp().half().float()
        return wide[:, None] * wide.flip(0)

    x = torch.randn(500)
    with loopfuse.record() as compilations:
        torch.testing.assert_close(CPP.compile(function, verify=True)(x), function(x))
    assert "_narrow" in str(compilations[0])
    torch.compiler.reset()
    planted = dataclasses.replace(OPERATORS["floor"], cpp="lf::ceil({0})")
    monkeypatch.setitem(OPERATORS, "floor", planted)
    with pytest.raises(VerificationError, match=r"(?s)of the 500 elements.*wide = "):
        CPP.compile(function, verify=True)(x + 1)


def test_verify_names_the_first_wrong_kernel_and_its_line(monkeypatch, own_cache):
    def function(x):
        right = x.exp().sum(0)
        wrong = right.flip(0).sort().values.floor()
        return wrong.sort().values.floor() + 1

    planted = dataclasses.replace(OPERATORS["floor"], cpp="lf::ceil({0})")
    monkeypatch.setitem(OPERATORS, "floor", planted)
    with pytest.raises(VerificationError, match=r"(?s)loopfuse_floor differs.*wrong = right"):
        CPP.compile(function, verify=True)(torch.randn(20, 30))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_internal_error_leaves_a_small_script(dynamic, monkeypatch, own_cache, tmp_path):
    def function(x):
        for _ in range(15):
            x = (x + 1).cos().T
        return (x.flip(0) * 2).exp().sum()

    monkeypatch.setitem(LOWERINGS, torch.ops.aten.flip.default, lambda *_: [][0])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(Exception, match="IndexError") as caught:
        CPP.compile(function, dynamic)(torch.randn(5, 7))
    path = re.search(r"reproduces it: (\S+)", str(caught.value))[1]
    assert Path(path).read_text().count("torch.ops.") == 1
    with pytest.raises(IndexError):
        runpy.run_path(path)


def test_the_script_keeps_what_derives_a_size(monkeypatch, own_cache, tmp_path):
    flip = LOWERINGS[torch.ops.aten.flip.default]
    faulty = lambda b, x, dims: flip(b, x, dims) if x.traced.shape[0].node.expr.is_Symbol else [][0]
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.flip.default, faulty)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(Exception, match="IndexError") as caught:
        CPP.compile(lambda x: torch.cat((x, x)).exp().flip(0), dynamic=True)(torch.randn(5, 7))
    with pytest.raises(IndexError):
        runpy.run_path(re.search(r"reproduces it: (\S+)", str(caught.value))[1])


def test_the_script_keeps_the_relations_between_sizes(monkeypatch, own_cache, tmp_path):
    def fail_for_groups(b, x, y):
        return [][0] if "//" in repr(y.buffer.shape) else multiply(b, x, y)

    def compute_scores(query, key):
        return query @ repeat_kv(key, query.shape[1] // key.shape[1]).mT

    multiply = LOWERINGS[torch.ops.aten.bmm.default]
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.bmm.default, fail_for_groups)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(Exception, match="IndexError") as caught:
        CPP.compile(compute_scores, True)(torch.randn(7, 8, 5, 16), torch.randn(7, 2, 31, 16))
    with pytest.raises(IndexError):
        runpy.run_path(re.search(r"reproduces it: (\S+)", str(caught.value))[1])


def test_limits_are_refused_by_name(monkeypatch):
    CPP.check(lambda x: x.sum(3) + 1, torch.ones([2, 1] * 8 + [1] * (limits.MAX_RANK - 16)))
    with pytest.raises(Exception, match="up to 32 dimensions"):
        CPP.compile(lambda x: x + 1)(torch.ones([1] * 33))
    monkeypatch.setattr(limits, "MAX_OPERATORS", 10)
    with pytest.raises(Exception, match="up to 10 operators"):
        CPP.compile(lambda x: sum(x + n for n in range(9)))(torch.ones(2))


def test_reshapes_that_never_cancel_compile_to_short_indices():
    def function(x):
        for _ in range(40):
            x = F.pad(x.view(14, 15), (1, 0)).view(-1)[3:213].repeat(2)[5:215]
        return x + 1

    (compilation,) = CPP.check(function, torch.randn(210), exact=True)
    assert sum(map(len, compilation.kernel_sources.values())) < 500_000


def test_deep_graphs_do_not_recurse():
    def function(x, table, index, flags):
        for step in range(300):
            x = x.flip(0)[None].T[:, 0] + step % 2
            index = table[index]
        for _ in range(300):
            x = x[None][0]
            flags = flags.t()  # a view in ATen, for this type
        return x + 1, index, flags.float() + 1

    args = torch.zeros(40), torch.randperm(9), torch.arange(9), torch.ones(4, 5, dtype=torch.uint16)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(350)
    try:
        compilations = CPP.check(function, *args, exact=True, aten={"_to_copy"})
        assert loopfuse.Report.of(compilations).summary.kernels
    finally:
        sys.setrecursionlimit(limit)
