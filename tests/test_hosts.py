"""Compiled functions in threads, workers and distributed programs, and after an interrupt."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import loopfuse
from loopfuse.runtime import toolchain
from tests.harness import Target

CPP = Target("cpp")


def work(x):
    return (x.softmax(0).cumsum(1) @ x.T).sum(0)


def test_threads_call_at_once():
    """It keeps clear of the three faults of torch 2.11's that docs/usage.md lists for threads."""
    CPP.compile(torch.neg)(torch.ones(3))
    compiled, inputs = CPP.compile(work, fullgraph=False), [torch.randn(200, 300) for _ in range(6)]
    with loopfuse.record() as compilations, ThreadPoolExecutor(6) as pool:
        pool.submit(compiled, inputs[0]).result()
        results = list(pool.map(lambda x: [compiled(x) for _ in range(30)], inputs))
    assert [each.launch_count > 0 for each in compilations] == [True]
    for x, own in zip(inputs, results, strict=True):
        torch.testing.assert_close(own[0], work(x), rtol=1e-4, atol=1e-3)
        assert all(torch.equal(own[0], each) for each in own)


def test_the_number_of_threads_may_change():
    frozen = loopfuse.freeze(torch.nn.Linear(300, 500), torch.zeros(200, 300))
    compiled, x = CPP.compile(work), torch.randn(200, 300)
    first = frozen(x)
    for threads in (2, 1, 7, 3):
        torch.set_num_threads(threads)
        torch.testing.assert_close(compiled(x), work(x), rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(frozen(x), first)


def test_forked_workers_call_and_compile():
    known, unknown = CPP.compile(work), CPP.compile(lambda x: x.flip(0) * 3)
    data = torch.randn(4, 200, 300)
    known(data[0].clone())  # the parent's threads have started
    collate = lambda batch: (known(batch[0].clone()), unknown(batch[0].clone()))
    loader = DataLoader(
        data, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    for x, results in zip(data, list(loader), strict=True):
        torch.testing.assert_close(list(results), [work(x), x.flip(0) * 3], rtol=1e-4, atol=1e-3)


def test_an_interrupted_compile_breaks_nothing(monkeypatch, tmp_path):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    compiled, x = CPP.compile(lambda x: x * 1.2345 + 6), torch.randn(77)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(toolchain.subprocess, "run", interrupted)
        compiled(x)
    assert torch.equal(compiled(x), x * 1.2345 + 6)


def test_distributed_training_reaches_eagers_losses(tmp_path):
    script = Path(__file__).with_name("distributed_training.py")
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / "store"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [each.communicate(timeout=600)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [text.count("matches eager") for text in printed] == [4, 4]


def test_every_thread_rounds_as_the_caller_does():
    compiled, x = CPP.compile(lambda x: (x * 0.5).sin().sin()), torch.full((2_000_000,), 1e-38)
    assert compiled(x).all()
    assert torch.set_flush_denormal(True)
    try:
        results = [compiled(x) for _ in range(5)]
    finally:
        torch.set_flush_denormal(False)
    assert not any(each.any() for each in results)
    assert (x * 0.5).all() and compiled(x).all()


@torch.library.custom_op("hosts::start_copy", mutates_args=())
def start_copy(x: torch.Tensor) -> torch.Tensor:
    """As a collective does, it reads `x` until the wait."""
    pending_reads.append(x)
    return torch.empty_like(x)


@torch.library.custom_op("hosts::wait_for_copy", mutates_args=())
def wait_for_copy(result: torch.Tensor) -> torch.Tensor:
    return pending_reads.pop().clone()


pending_reads = []
start_copy.register_fake(torch.empty_like)
wait_for_copy.register_fake(torch.empty_like)


def test_a_write_to_a_collectives_input_follows_its_wait(target):
    def function(x, y):
        first = start_copy(x)
        second = start_copy(doubled := y * 2)
        results = wait_for_copy(second), wait_for_copy(first)
        x.copy_(doubled)
        return results

    target.check(function, torch.randn(500), torch.randn(500), aten=None, exact=True)
