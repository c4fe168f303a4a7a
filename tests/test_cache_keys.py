"""Each cache's key holds all that its entries depend on."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

import loopfuse
from loopfuse import template_choice
from loopfuse.compiler.triton.plan import Planner
from loopfuse.runtime import autotune, cache, triton_build
from loopfuse.runtime.triton_build import H100
from tests.harness import Target


def test_graphs_are_keyed_by_the_default_dtype(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    compare, x = lambda x: x > 1_700_000_000.5, torch.arange(1_699_999_998, 1_700_000_004)
    try:
        for dtype in torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            torch.compiler.reset()
            assert torch.equal(Target("cpp").compile(compare)(x), compare(x))
    finally:
        torch.set_default_dtype(torch.float32)


def plan_row_sums():
    with loopfuse.record() as compilations:
        Target("triton").compile(lambda x: x.sum(1), dynamic=True)(torch.ones(9, 70))
    host = compilations[0].host
    return Planner(host.launches[0], H100), host.graph.hints


@pytest.mark.parametrize("setting", ["DISABLE_LLVM_OPT", "PTXAS_OPTIONS", "version", "ptxas"])
def test_binaries_are_keyed_by_the_toolchain(setting, monkeypatch):
    before = triton_build.describe_toolchain(H100)
    assert triton_build.describe_toolchain(H100) == before
    if setting == "version":
        monkeypatch.setattr(triton, "__version__", "0.0")
    elif setting == "ptxas":
        monkeypatch.setattr(
            type(triton.compiler.make_backend(triton_build._get_target(H100))),
            "hash",
            lambda _: "another version",
        )
    else:
        monkeypatch.setenv(setting, "1")
    assert triton_build.describe_toolchain(H100) != before


def test_tilings_are_keyed_by_the_reduction_length_and_the_card(monkeypatch):
    planner, hints = plan_row_sums()
    programs = planner.plan(planner.default(hints), hints).programs
    longer = {symbol: 1 << 20 if size == 70 else size for symbol, size in hints.items()}
    assert autotune._build_key(planner, programs, hints) != autotune._build_key(
        planner, programs, longer
    )
    setups = []
    for card in H100, replace(H100, processors=16):
        monkeypatch.setattr(
            autotune, "gpu", lambda _, card=card: SimpleNamespace(name="", card=card)
        )
        setups.append(autotune.describe_timing_setup(torch.device("cuda", 0)))
    assert setups[0] != setups[1] and cache.hash_own_source() in setups[0]


def test_matmul_choices_are_keyed_by_tf32():
    before = template_choice._describe_library()
    torch.set_float32_matmul_precision("high")
    try:
        assert template_choice._describe_library() != before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_kernels_build_for_a_gpu_under_triton_interpret(tmp_path):
    script = (
        "import torch; from tests.harness import Target\n"
        "Target('triton').check(lambda x: (x.softmax(1).cumsum(1), x.argmax(0)), torch.rand(9, 50))"
    )
    settings = {"TRITON_INTERPRET": "1", "LOOPFUSE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    assert list(tmp_path.rglob("*.cubin"))
