"""Printed bodies as complete Triton modules, with the arguments of one launch at real sizes."""

import math
import textwrap
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Sizes
from loopfuse.compiler.triton.printer import Body
from loopfuse.compiler.triton.tiling import Card, Tiled
from loopfuse.compiler.writer import Lines, kernel_name

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
"""

OVERLAPPED_PROGRAMS = 4096
OVERLAPPED_TILE = 2048
"""With overlapped launches an H200 starts only 800 programs a microsecond: too few small ones."""

_FAST_FUNCTIONS = {
    "decay": ("tl.exp(x)", "ex2.approx.ftz.f32", "x * 1.4426950408889634"),
    "reciprocal": ("1 / x", "rcp.approx.ftz.f32", "x"),
}
"""Each one's portable form, and the PTX instruction and operand that skip subnormal handling."""

_TYPES = {DType.BOOL: "i1", DType.F16: "fp16", DType.F32: "fp32", DType.F64: "fp64"}


@dataclass(frozen=True)
class Variant:
    """Everything that determines a compiled binary."""

    name: str
    source: str
    types: tuple[str, ...]
    divisors: tuple[int, ...]
    """What each argument is a multiple of: a pointer in bytes, an integer as it is."""
    warps: int
    overlaps: bool
    """Whether it may start while the kernel before it drains, and waits for that itself."""


@dataclass(frozen=True)
class Program:
    variant: Variant
    count: int
    """The size of the grid."""
    operands: tuple[Buffer | ir.Param, ...]
    """The first arguments, which change from call to call."""
    integers: tuple[int, ...]


@dataclass(frozen=True)
class Argument:
    value: Buffer | ir.Param | int
    type: str
    divisor: int = 1


def arguments_of(
    tiled: Tiled, body: Body, sizes: Sizes, unaligned: Container[Buffer]
) -> list[Argument]:
    kernel, integer = tiled.kernel, "i64" if tiled.is_wide else "i32"
    arguments = [
        Argument(b, f"*{_TYPES.get(b.dtype.part, b.dtype.part)}", 1 if b in unaligned else 16)
        for b in kernel.buffers
    ]
    arguments += [Argument(p, _TYPES.get(p.dtype, str(p.dtype))) for p in kernel.params]
    for size in body.sizes:
        value = size.evaluate(sizes)
        divisor = math.gcd(value, tiled.lanes) if size in body.aligning else 1
        arguments.append(Argument(value, integer, divisor))
    return arguments


def print_function(name: str, parameters: Sequence[str], text: str) -> str:
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{textwrap.indent(text, '    ')}"


def fast_functions(source: str, has_ptx: bool) -> Iterator[str]:
    for name, (portable, instruction, operand) in _FAST_FUNCTIONS.items():
        if f" {name}(" in source:
            arguments = f'"{instruction} $0, $1;", "=r,r", [{operand}], tl.float32, True, 1'
            value = f"tl.inline_asm_elementwise({arguments})" if has_ptx else portable
            yield print_function(name, ["x"], f"return {value}\n")


def _program(
    tiled: Tiled,
    card: Card,
    helpers: Sequence[str],
    text: str,
    named: dict[str, Argument],
    count: int,
) -> Program:
    name = kernel_name(tiled.kernel)
    prologue = "program = tl.program_id(0)\n"
    is_coarse = count <= OVERLAPPED_PROGRAMS or math.prod(tiled.blocks) >= OVERLAPPED_TILE
    if overlaps := card.overlaps_launches and is_coarse:
        prologue += "cuda.gdc_wait()\ncuda.gdc_launch_dependents()\n"
    helpers = [*fast_functions(text + "".join(helpers), card.backend == "cuda"), *helpers]
    order = sorted(named, key=lambda parameter: isinstance(named[parameter].value, int))
    source = "\n\n".join([IMPORTS, *helpers, print_function(name, order, prologue + text)])
    arguments = [named[parameter] for parameter in order]
    types, divisors = tuple(a.type for a in arguments), tuple(a.divisor for a in arguments)
    return Program(
        Variant(name, source, types, divisors, tiled.warps, overlaps),
        count,
        tuple(a.value for a in arguments if not isinstance(a.value, int)),
        tuple(a.value for a in arguments if isinstance(a.value, int)),
    )


def single(
    tiled: Tiled, body: Body, card: Card, sizes: Sizes, unaligned: Container[Buffer]
) -> Program:
    named = dict(zip(body.names, arguments_of(tiled, body, sizes, unaligned), strict=True))
    return _program(tiled, card, body.helpers, body.text, named, tiled.programs(sizes))


def bundle(
    members: Sequence[tuple[Tiled, Body]], card: Card, sizes: Sizes, unaligned: Container[Buffer]
) -> Program:
    """Independent kernels in one grid. Those that print alike share one copy of the code."""
    families: dict[object, list[tuple[Tiled, Body, list[Argument]]]] = {}
    for tiled, body in members:
        arguments = arguments_of(tiled, body, sizes, unaligned)
        key = body.text, tuple((a.type, a.divisor) for a in arguments)
        families.setdefault(key, []).append((tiled, body, arguments))

    named: dict[str, Argument] = {}

    def declare(argument: Argument) -> str:
        named[name := f"a{len(named)}"] = argument
        return name

    helpers = list(dict.fromkeys(helper for _, body in members for helper in body.helpers))
    lines, total = Lines("    "), 0
    for at, family in enumerate(families.values()):
        body = family[0][1]
        helpers.append(print_function(f"body{at}", ["program", *body.names], body.text))
        choices = []
        for tiled, _, arguments in family:
            choices.append([declare(a) for a in (Argument(total, "i32"), *arguments)])
            total += tiled.programs(sizes)
        variables = [f"{name}_{at}" for name in ("first", *body.names)]
        with lines.block(f"{'elif' if at else 'if'} program < {declare(Argument(total, 'i32'))}:"):
            _bisect(lines, variables, choices)
            for variable, each in zip(variables[1:], family[0][2], strict=True):
                if isinstance(each.value, int) and each.divisor > 1:  # branches can hide this
                    lines.add(f"{variable} = {variable} // {each.divisor} * {each.divisor}")
            lines.add(f"body{at}(program - {', '.join(variables)})")
    return _program(members[0][0], card, helpers, str(lines), named, total)


def _bisect(lines: Lines, variables: Sequence[str], choices: Sequence[Sequence[str]]) -> None:
    """Assign the last of `choices` whose first program is not after this one."""
    if len(choices) == 1:
        for variable, value in zip(variables, choices[0], strict=True):
            lines.add(f"{variable} = {value}")
        return
    half = len(choices) // 2
    with lines.block(f"if program < {choices[half][0]}:"):
        _bisect(lines, variables, choices[:half])
    with lines.block("else:"):
        _bisect(lines, variables, choices[half:])
