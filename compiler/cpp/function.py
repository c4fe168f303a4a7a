"""A scheduled kernel as a C++ function that the executor can call."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.printer import KernelPrinter
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.index import ONE, Index, Sizes, Symbol
from loopfuse.compiler.writer import kernel_name

HEADER = '#include "elementary.h"\n#include "loops.h"\n'

_NAME = "@name"


@dataclass(frozen=True)
class Function:
    """An `lf::Kernel`. Arguments are named by position, so equal kernels are equal functions."""

    name: str
    source: str
    is_library: bool = False
    """Whether its source is the same for every graph, and is built on its own."""


Operand = Buffer | ir.Param | Symbol | Index | int | Function


class Threading(IntEnum):
    """An `lf::Threading`."""

    BY_AXES = 0
    DIVIDES_ITSELF = 1
    STARTS_ITS_OWN = 2


@dataclass(frozen=True)
class Call:
    """An `lf::Step`."""

    function: Function
    work: Index
    """Its length in vector instructions, roughly, times `lanes`."""
    lanes: int
    operands: tuple[Operand, ...]
    threading: Threading
    axes: tuple[tuple[Index, int], ...] = ()
    """The extent and granule of each that threads share."""


Printer = Callable[[Scheduled, Sizes], Function]


def kernel_call(part: Scheduled, hints: Sizes, printer: Printer) -> Call:
    kernel = part.kernel
    # A windowed axis takes its bounds from the chunk, which must always run.
    windowed = kernel.window and kernel.window.axis
    axes = tuple((ONE if a is windowed else a.extent, part.granule(a)) for a in kernel.parallel)
    operands: tuple[Operand, ...] = *kernel.buffers, *kernel.symbols, *kernel.params
    return Call(printer(part, hints), part.work, part.lanes, operands, Threading.BY_AXES, axes)


def print_function(part: Scheduled, hints: Sizes, name: str | None = None) -> Function:
    """With a `name`, it is private to its file and written for people to read."""
    kernel, printer = part.kernel, KernelPrinter(part, hints, name is not None)
    operands = [
        (f"{'const ' * (b not in kernel.written)}{b.dtype.part}*", printer.pointers[b], "pointer")
        for b in kernel.buffers
    ]
    operands += [("i64", printer.atoms[symbol], "integer") for symbol in kernel.symbols]
    operands += [
        (str(p.dtype), word, "real" if p.dtype.is_float else "integer")
        for p, word in printer.params.items()
    ]
    parameters = [
        f"{kind}{' __restrict' * (field == 'pointer')} {word}" for kind, word, field in operands
    ]
    arguments = [f"({kind})words[{at}].{field}" for at, (kind, _, field) in enumerate(operands)]
    for at in range(len(kernel.parallel)):
        parameters.append(f"lf::Range box{at}")
        arguments.append(f"box[{at}]")

    lines = printer.lines
    # Inlined, it would lose what `__restrict` says.
    signature = f"void {_NAME}_loops({', '.join(parameters)}, lf::Fault& fault)"
    with lines.block(f"__attribute__((noinline)) static {signature} {{", "}"):
        printer.print()
    signature = f"void {_NAME}(const lf::Word* words, const lf::Range* box, lf::Fault& fault)"
    with lines.block(f"{'static' if name else 'LF_EXPORT'} {signature} {{", "}"):
        lines.add(f"{_NAME}_loops({', '.join(arguments)}, fault);")
    name = name or f"{kernel_name(kernel)}_{hashlib.sha256(str(lines).encode()).hexdigest()[:12]}"
    return Function(name, str(lines).replace(_NAME, name))
