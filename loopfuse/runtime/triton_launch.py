"""A launch on the Triton target. Each new set of sizes gets its own plan, and keeps it."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from loopfuse.compiler.buffer import Buffer, Device
from loopfuse.compiler.host import Launch
from loopfuse.compiler.index import Sizes
from loopfuse.compiler.triton.plan import Plan, Planner
from loopfuse.compiler.triton.program import Program, Variant
from loopfuse.compiler.triton.tiling import Card
from loopfuse.lowering import torch_internals as internals
from loopfuse.runtime import autotune
from loopfuse.runtime.gpu import Start, gpu

MAX_PLANS = 4096
SCRATCH_ALIGNMENT = 256


class Executor(Protocol):
    card: Card

    def prepare(self, variants: Iterable[Variant]) -> None: ...

    def bind(self, program: Program, sizes: Sizes) -> Start: ...


def executor_for(device: Device) -> Executor:
    if device.kind == "cuda":
        return gpu(device.ordinal)
    from loopfuse.runtime.triton_interpreter import Interpreter

    return Interpreter()


_address = torch.Tensor.data_ptr


class Launcher:
    def __init__(self, launch: Launch, autotunes: bool) -> None:
        self.executor = executor_for(launch.device)
        self.planner = Planner(launch, self.executor.card)
        self._autotunes = autotunes and launch.device.kind == "cuda"
        self._starts: dict[object, Start] = {}

    def launch(
        self,
        stream: int,
        tensors: Sequence[torch.Tensor],
        sizes: tuple[int, ...],
        params: Sequence[Any],
    ) -> None:
        operands = [*map(_address, tensors)]
        key: object = sizes
        if functools.reduce(operator.or_, operands) & 15:
            key = sizes, *(address & 15 == 0 for address in operands)
        start = self._starts.get(key) or self._first_time(key, tensors, sizes, params)
        operands += params
        start(stream, operands)

    def _first_time(
        self,
        key: object,
        tensors: Sequence[torch.Tensor],
        values: tuple[int, ...],
        params: Sequence[Any],
    ) -> Start:
        sizes: Sizes = dict(zip(self.planner.launch.symbols, values, strict=True))
        unaligned = {
            b for b, t in zip(self.planner.launch.buffers, tensors, strict=True) if _address(t) & 15
        }
        choice = self.planner.default(sizes)
        is_tuned = self._autotunes and autotune.can_tune(self.planner.launch)
        if is_tuned and not torch.cuda.is_current_stream_capturing():
            choice = autotune.best_choice(self, sizes, unaligned, tensors, params)
        plan = self.planner.plan(choice, sizes, unaligned)
        if len(plan.programs) > 1:
            self.executor.prepare(program.variant for program in plan.programs)
        if len(self._starts) >= MAX_PLANS:
            self._starts.clear()
        start = self._starts[key] = self.bind(plan, sizes)
        return start

    def bind(self, plan: Plan, sizes: Sizes) -> Start:
        """A function of the stream and of the launch's operands."""
        given = [*self.planner.launch.buffers, *self.planner.launch.params]
        starts = [self.executor.bind(program, sizes) for program in plan.programs]
        if len(starts) == 1 and list(plan.programs[0].operands) == given:
            return starts[0]

        place = {operand: at for at, operand in enumerate([*given, *plan.scratch])}
        steps = [
            (start, _picker([place[operand] for operand in program.operands]))
            for start, program in zip(starts, plan.programs, strict=True)
        ]
        offsets, total = _lay_out(plan.scratch, sizes)
        is_cuda = self.planner.launch.device.kind == "cuda"
        empty = internals.empty_strided_cuda if is_cuda else internals.empty_strided_cpu

        def start_all(stream: int, operands: Sequence[Any]) -> None:
            if offsets:
                # The allocator hands this block only to later work on the same stream.
                scratch = empty((total,), (1,), torch.uint8)
                base = _address(scratch)
                operands = [*operands, *[base + offset for offset in offsets]]
            for start, pick in steps:
                start(stream, pick(operands))

        return start_all


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) == 1:
        return operator.itemgetter(slice(places[0], places[0] + 1))
    return operator.itemgetter(*places)


def _lay_out(buffers: Sequence[Buffer], sizes: Sizes) -> tuple[list[int], int]:
    offsets, total = [], 0
    for buffer in buffers:
        offsets.append(total)
        total += -(-buffer.bytes.evaluate(sizes) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    return offsets, total


def prepare(launchers: Mapping[str, Launcher], hints: Sizes) -> dict[str, str]:
    """Compile, side by side, what the sizes seen in tracing need. Returns each launch's source."""
    sources: dict[str, str] = {}
    needed: dict[Executor, list[Variant]] = {}
    for name, launcher in launchers.items():
        plan = launcher.planner.plan(launcher.planner.default(hints), hints)
        variants = [program.variant for program in plan.programs]
        needed.setdefault(launcher.executor, []).extend(variants)
        sources[name] = "\n".join(variant.source for variant in variants)
    for executor, variants in needed.items():
        executor.prepare(variants)
    return sources
