"""Triton's matrix product, which `autotune` uses where it is faster than the library's."""

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from loopfuse import pipeline
from loopfuse.compiler.triton import products
from loopfuse.compiler.triton.plan import Planner
from loopfuse.runtime.triton_build import H100, binary, compile_variant
from tests.harness import assert_same, compiling_for_h100, observe
from tests.test_products import whole_numbers


def gated(x, gate, up, bias):
    return F.linear(x, gate, bias).relu() * F.linear(x, up)


def compiled(target, function, args, dynamic=False):
    with loopfuse.record() as compilations, compiling_for_h100():
        run = target.compile(function, dynamic, autotune=True)
        assert_same(
            observe(run, target.place(args)), observe(function, target.place(args)), False, {}
        )
    return compilations[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_epilogues_and_ragged_sizes(triton_target, dtype, dynamic, monkeypatch):
    monkeypatch.setattr(pipeline, "template_wins", lambda *_: True)
    args = [
        whole_numbers(*shape, dtype=dtype).sign()
        for shape in ((2, 37, 45), (70, 45), (70, 45), (70,))
    ]
    compilation = compiled(triton_target, gated, args, dynamic)
    assert compilation.launch_count == 1 and not compilation.aten_calls
    args = [whole_numbers(*shape, dtype=dtype) for shape in ((3, 1, 40), (3, 40, 33))]
    assert not compiled(triton_target, lambda x, y: (x @ y).mT + 1, args).aten_calls


def test_each_tiling_builds_with_tensor_cores(triton_target, monkeypatch):
    monkeypatch.setattr(pipeline, "template_wins", lambda *_: True)
    args = [whole_numbers(128, 128, dtype=torch.bfloat16) for _ in range(2)]
    (launch,) = compiled(triton_target, lambda x, w: F.linear(x, w).relu(), args).host.launches
    for choice in products.CHOICES:
        (program,) = Planner(launch, H100).plan(choice, {}).programs
        assert "mma" in compile_variant(program.variant, H100).asm["ptx"]


def test_the_choice_is_measured(triton_target):
    compilation = compiled(triton_target, lambda x: (x @ x).relu(), [whole_numbers(20, 20)])
    reasons = [reason for _, reason in compilation.aten_calls]
    assert all("measured" in reason for reason in reasons)
    assert reasons or triton_target.name == "cuda"  # the interpreter is never the faster


def test_sibling_matmuls_fit_in_shared_memory(triton_target, monkeypatch):
    monkeypatch.setattr(pipeline, "template_wins", lambda *_: True)
    args = [whole_numbers(64, 96) for _ in range(13)]
    compilation = compiled(triton_target, lambda x, *weights: [x @ w.T for w in weights], args)
    assert not compilation.aten_calls
    for launch in compilation.host.launches:
        (program,) = Planner(launch, H100).plan(products.CHOICES[0], {}).programs
        assert binary(program.variant, H100).shared_bytes <= 64 << 10


def test_deterministic_mode_makes_no_choice_by_timing(triton_target, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(pipeline, "template_wins", lambda *_: True)
    torch.use_deterministic_algorithms(True)
    try:
        compilation = compiled(triton_target, lambda x: (x @ x).relu(), [whole_numbers(20, 20)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in compilation.aten_calls[0][1]
