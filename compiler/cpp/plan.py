"""A launch as the table that templates/executor.h runs, with its temporaries in one arena."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from loopfuse.compiler.cpp.arena import lay_out
from loopfuse.compiler.cpp.function import (
    Call,
    Function,
    Operand,
    Printer,
    kernel_call,
    print_function,
)
from loopfuse.compiler.cpp.library import library_call
from loopfuse.compiler.cpp.products import product_call
from loopfuse.compiler.cpp.schedule import Processor, schedule
from loopfuse.compiler.cpp.staging import with_short_axis_joined
from loopfuse.compiler.graph import Extern
from loopfuse.compiler.host import Launch
from loopfuse.compiler.index import Atom, Index, Sizes, as_index
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.products import products_in
from loopfuse.compiler.writer import Lines, kernel_name

_INTEGER, _REAL, _NON_EMPTY_TENSOR = -1, -2, -3
_ZERO, _ARENA, _FIRST_ARGUMENT = range(3)

STEP_WORK = 200
"""What starting a kernel costs, in vector instructions."""


@dataclass(frozen=True)
class Plan:
    functions: tuple[Function, ...]
    source: str
    """Python that defines `table` of the launch's symbols. It names each function's address."""
    is_static: bool
    labels: tuple[str, ...]
    """One for each round."""


def calls_of(
    kernel: Kernel, cpu: Processor, hints: Sizes, printer: Printer = print_function
) -> list[Call]:
    if products_in(kernel.nodes):
        *copies, kernel = with_short_axis_joined(kernel, hints)
        before = [call for copy in copies for call in calls_of(copy, cpu, hints, printer)]
        return [*before, product_call(kernel, cpu, hints, printer)]
    return [kernel_call(part, hints, printer) for part in schedule(kernel, cpu, hints)]


def plan(launch: Launch, cpu: Processor, hints: Sizes) -> Plan:
    rounds: list[list[Call]] = []
    labels: list[str] = []
    for kernels in launch.rounds:
        if isinstance(kernels, Extern):
            rounds.append([library_call(kernels)])
            labels.append(f"loopfuse_library_{kernels.operator}")
            continue
        parts = [calls_of(kernel, cpu, hints) for kernel in kernels]
        for depth in range(max(map(len, parts))):
            rounds.append([each[depth] for each in parts if depth < len(each)])
            labels.append(label_of(kernels))
    names: dict[Atom, str] = {symbol: f"n{at}" for at, symbol in enumerate(launch.symbols)}

    def spell(index: Index) -> str:
        return index.format(names.__getitem__)

    arguments: list[object] = [*launch.buffers, *launch.params]
    places = {each: f"{at}, 0" for at, each in enumerate(arguments, _FIRST_ARGUMENT)}
    places |= {symbol: f"{_ZERO}, {name}" for symbol, name in names.items()}

    def place(operand: Operand) -> str:
        if isinstance(operand, Function):
            functions[operand] = None
            return f"{_ZERO}, {operand.name}"
        if isinstance(operand, Index | int):
            return f"{_ZERO}, {spell(as_index(operand))}"
        return places[operand]

    arena = lay_out(rounds, set(launch.buffers), hints, spell, "max")
    places |= {buffer: f"{_ARENA}, {offset}" for buffer, offset in arena.offsets.items()}
    stores = [store for kernel in launch.kernels for store in kernel.stores]
    fresh = {store.buffer.storage for store in stores if not store.is_in_place}

    functions: dict[Function, None] = {}
    lines = Lines("    ")
    with lines.block(f"def table({', '.join(names.values())}):"):
        for assignment in arena.assignments:
            lines.add(assignment)
        with lines.block("return [", "]"):
            kinds = [
                spell(b.bytes) if b in fresh else f"{_NON_EMPTY_TENSOR} * bool({spell(b.bytes)})"
                for b in launch.buffers
            ]
            kinds += [str(_REAL if param.dtype.is_float else _INTEGER) for param in launch.params]
            lines.add(", ".join([arena.size, str(len(rounds)), *kinds, ""]))
            for steps in rounds:
                lines.add(f"{len(steps)},")
                for call in steps:
                    functions[call.function] = None
                    work = f"({spell(call.work)}) // {call.lanes} + {STEP_WORK}"
                    header = len(call.axes), call.threading.value, len(call.operands)
                    words = [call.function.name, work, *map(str, header)]
                    words += [f"{spell(extent)}, {granule}" for extent, granule in call.axes]
                    lines.add(", ".join([*words, *map(place, call.operands), ""]))
    return Plan(tuple(functions), str(lines), not names, tuple(labels))


def label_of(kernels: Sequence[Kernel]) -> str:
    """What a profiler calls a round. A digest of its buffers tells it from its like."""
    buffers = [buffer.describe() for buffer, _ in kernels[0].accesses]
    return f"{kernel_name(kernels[0])}_{zlib.crc32(repr(buffers).encode()):08x}"
