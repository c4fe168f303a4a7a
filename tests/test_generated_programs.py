"""Generated programs against eager. `make fuzz` runs many more, from other seeds."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

from loopfuse.compiler import group, inline, pieces
from loopfuse.compiler.cpp import staging
from loopfuse.compiler.cpp.printer import KernelPrinter
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.lowering import views
from loopfuse.size_probe import Probe
from tests.exported_programs import check_exported, freeze_program, generate_program
from tests.harness import Target, assert_same, compiling_for_h100, observe
from tests.programs import programs

PROGRAMS_IN_A_SHARD = 250


def compare(program, target, compiled):
    tolerance = {"rtol": 1e-3, "atol": 1e-2} if program.has_gradients else {"rtol": 0, "atol": 0}
    for growth in (0, 2)[: 1 + program.is_dynamic]:
        args = program.arguments(growth)
        try:
            want = observe(program.function(), target.place(args))
        except (RuntimeError, IndexError):  # at other sizes, or for a gradient of what was mutated
            assume(growth)
            return
        assert_same(observe(compiled, target.place(args)), want, False, tolerance)


def as_if_large(program):
    """Half of the programs get the rewrites that would not pay at their size."""
    patches = ExitStack()
    if len(program.source) % 2:
        patches.enter_context(patch.multiple(staging, LEAST_ELEMENTS=1, LEAST_REUSE=1))
        patches.enter_context(patch.multiple(pieces, LEAST_RUN=1, LEAST_WORK=0))
        patches.enter_context(patch.object(inline, "SPARSE", 1))
    return patches


def check(program, target):
    torch.compiler.reset()
    try:
        with compiling_for_h100(), as_if_large(program):
            compare(program, target, target.compile(program.function(), program.is_dynamic))
    except Exception:
        torch.compiler.reset()
        plain = torch.compile(
            program.function(), backend="aot_eager", dynamic=program.is_dynamic, fullgraph=True
        )
        try:
            compare(program, target, plain)
        except Exception:
            assume(False)  # AOTAutograd alone differs from eager
        raise


def search(check_program, number, count, shrinks, mentioning="", is_exported=False):
    phases = [Phase.generate, *[Phase.shrink] * shrinks]
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}

    @seed(number)
    @settings(max_examples=count, phases=phases, report_multiple_bugs=False, **quiet)
    @given(programs(is_exported))
    def holds(program):
        if mentioning in program.source:
            check_program(program)

    holds()


def pytest_generate_tests(metafunc):
    if "shard" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("first_seed", "programs"))
        starts = enumerate(range(0, count, PROGRAMS_IN_A_SHARD), first)
        shards = {number: min(count - start, PROGRAMS_IN_A_SHARD) for number, start in starts}
        metafunc.parametrize("shard", shards.items(), ids=map(str, shards))


def test_generated_programs(target, shard, request):
    search(partial(check, target=target), *shard, request.config.getoption("shrink"))


@pytest.mark.parametrize("interface", [freeze_program, generate_program])
def test_exported_programs(interface, shard, request, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    number, count = shard
    count = count // 3 if request.config.getoption("quick") else count
    check_program = partial(check_exported, interface=interface, directory=tmp_path)
    search(check_program, number, count, request.config.getoption("shrink"), is_exported=True)


# Each gives the same wrong result every time, as Hypothesis requires.
FAULTS = {
    "fusing across elements": lambda patch: patch.setattr(group, "_check_dataflow", lambda _: None),
    "a slice that ignores its start": lambda patch: patch.setattr(
        views, "from_start", lambda *_: 0
    ),
    "argmax for argmin": lambda patch: patch.setitem(REDUCTIONS, "argmin", REDUCTIONS["argmax"]),
    "a scatter that does not add": lambda patch: patch.setattr(
        KernelPrinter, "merged", lambda self, store, old, value: value
    ),
}

# Compiling the programs that cannot show a fault would only take time.
MENTIONS = {"a slice that ignores its start": "::", "argmax for argmin": "argmin"}


def test_a_graph_that_is_reused_at_size_one_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(Probe, "is_graph_right", lambda *_: True)
    check_program = partial(check_exported, interface=freeze_program, directory=tmp_path)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        search(check_program, 0, 400, shrinks=False, mentioning="== 1 else", is_exported=True)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.many_cases
def test_planted_faults_are_caught(fault, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    FAULTS[fault](monkeypatch)
    with pytest.raises((AssertionError, torch._dynamo.exc.BackendCompilerFailed)):
        search(
            partial(check, target=Target("cpp")),
            0,
            400,
            shrinks=False,
            mentioning=MENTIONS.get(fault, ""),
        )
