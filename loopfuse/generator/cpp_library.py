"""A traced function's launches as a C++ file and a C header."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.arena import lay_out
from loopfuse.compiler.cpp.expressions import symbol_names
from loopfuse.compiler.cpp.function import Call, Function, Operand, Threading, print_function
from loopfuse.compiler.cpp.plan import calls_of
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.graph import CallKind, values_in
from loopfuse.compiler.host import HostProgram, Launch
from loopfuse.compiler.index import Index, Sizes, Symbol, as_index, dense_strides
from loopfuse.compiler.writer import Lines, kernel_name
from loopfuse.generator.comments import comment, source_lines
from loopfuse.generator.prelude import prelude_for
from loopfuse.runtime import toolchain

FLAGS = [
    *(flag for flag in toolchain.FLAGS if not flag.startswith("-fvisibility")),
    *"-march=native -fopenmp -shared".split(),
]

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}


UnitSizes = Mapping[str, bool]
"""Whether each named size is 1."""


@dataclass(frozen=True)
class Entry:
    """A launch's C function."""

    name: str
    buffers: list[Buffer]
    launch: Launch

    @property
    def argument_types(self) -> list[str]:
        """Their names in ctypes."""
        scalars = [
            "c_double" if param.dtype.is_float else "c_int64" for param in self.launch.params
        ]
        return ["c_void_p"] * len(self.buffers) + ["c_int64"] * len(self.launch.symbols) + scalars


def library_calls(host: HostProgram) -> list[str]:
    return list(dict.fromkeys(c.operator for c in host.externs if c.kind is not CallKind.HOST))


class CppLibrary:
    def __init__(
        self, name: str, hosts: dict[str, HostProgram], refusals: Mapping[str, Sequence[UnitSizes]]
    ) -> None:
        """`hosts`, and the sizes that they must refuse, are by the suffix of their C function."""
        self.stem = name
        self.name = name + "_kernel" * hasattr(ctypes.CDLL(None), name)  # such as `tanh`
        self.entries: dict[Launch, Entry] = {}
        self._functions: dict[str, Function] = {}
        self._definitions: list[str] = []
        self._declarations: list[str] = []
        for suffix, host in hosts.items():
            is_whole = len(host.launches) == 1 and not library_calls(host)
            order = [*host.graph.inputs, *(v.storage for v in values_in(host.outputs))]
            for at, launch in enumerate(host.launches):
                buffers = sorted(launch.buffers, key=lambda b: order.index(b) if b in order else -1)
                entry = Entry(self.name + suffix + f"_step{at}" * (not is_whole), buffers, launch)
                self.entries[launch] = entry
                self._add(entry, host.graph.hints, refusals.get(suffix, ()))

    @property
    def command(self) -> str:
        return f"c++ {' '.join(FLAGS)} {self.stem}.cpp -o lib{self.stem}.so -ldl"

    def header(self, about: Sequence[str]) -> str:
        notes = [
            "",
            f"Build: {self.command}",
            "",
            "Pointers are to the first element, and results may not overlap other arguments.",
            "A function returns 0, or 1 for a bad index, 2 for no memory, 3 for another fault.",
        ]
        return (
            comment([*about, *notes], "//")
            + "#pragma once\n#include <stdbool.h>\n#include <stdint.h>\n\n"
            + '#ifdef __cplusplus\nextern "C" {\n#endif\n\n'
            + "\n".join(self._declarations)
            + "\n// The message of this thread's last fault.\n"
            + f"const char* {self.name}_error(void);\n"
            + "\n#ifdef __cplusplus\n}\n#endif\n"
        )

    def source(self, about: Sequence[str]) -> str:
        kernels = "\n".join(function.source for function in self._functions.values())
        error = f"const char* {self.name}_error(void) {{ return last_error; }}\n"
        code = "\n".join(
            [
                kernels,
                'static thread_local const char* last_error = "";\n',
                *self._definitions,
                error,
            ]
        )
        return (
            comment(
                [*about, "", "The vector helpers that it needs come first, then the kernels."], "//"
            )
            + f'#include "{self.stem}.h"\n{prelude_for(code)}\n{code}'
        )

    def _function(self, part: Scheduled, hints: Sizes) -> Function:
        key = print_function(part, hints, "same").source
        if key not in self._functions:
            name = kernel_name(part.kernel).replace("loopfuse", f"kernel{len(self._functions)}")
            source = print_function(part, hints, name).source
            self._functions[key] = Function(
                name, comment(source_lines(part.kernel.origins), "//") + source
            )
        return self._functions[key]

    def _add(self, entry: Entry, hints: Sizes, refusals: Sequence[UnitSizes]) -> None:
        launch, lines = entry.launch, Lines("  ")
        names = symbol_names(launch.symbols, is_for_people=True)
        params = {param: f"p{at}" for at, param in enumerate(launch.params)}
        written = {buffer for kernel in launch.kernels for buffer in kernel.written}
        cpu = toolchain.processor()
        calls = [
            c for kernel in launch.kernels for c in calls_of(kernel, cpu, hints, self._function)
        ]

        def size(index: Index | int) -> str:
            return as_index(index).format(names.__getitem__, "/")

        parameters = [
            f"{'const ' * (b not in written)}{_c_type(b)}* {b.name}" for b in entry.buffers
        ]
        parameters += [f"int64_t {name}" for name in names.values()]
        parameters += [
            f"{'double' if p.dtype.is_float else 'int64_t'} {n}" for p, n in params.items()
        ]
        signature = f"int {entry.name}({', '.join(parameters)})"
        notes = [f"{b.name}: {_layout(b)}" for b in entry.buffers]
        notes += [f"{name} = {symbol}" for symbol, name in names.items() if name != symbol.name]
        notes += [f"{name} = {param.expression}" for param, name in params.items()]
        self._declarations.append(f"{comment(notes, '//')}{signature};\n")

        places: dict[object, str] = {b: b.name for b in entry.buffers}
        places.update(params.items())

        def spell(operand: Operand) -> str:
            if isinstance(operand, Function):
                return operand.name
            if isinstance(operand, Buffer | ir.Param):
                return places[operand]
            return size(operand.index if isinstance(operand, Symbol) else operand)

        with lines.block(f"{signature} {{", "}"):
            lines.add("lf::Fault fault;")
            for symbol in (each for each in launch.symbols if each.least is not None):
                message = f'"{names[symbol]} must be at least {symbol.least}"'
                lines.add(
                    f"if ({names[symbol]} < {symbol.least}) "
                    f"fault.raise(lf::RuntimeError, {message});"
                )
            for test in _format_refusals(refusals, {s.name: name for s, name in names.items()}):
                lines.add(f'if ({test}) fault.raise(lf::RuntimeError, "it cannot take {test}");')
            rounds = [[call] for call in calls]
            if (arena := lay_out(rounds, entry.buffers, hints, size, "lf::most<i64>")).offsets:
                for assignment in arena.assignments:
                    lines.add(f"const i64 {assignment};")
                places |= {b: f"(char*)arena.start() + {at}" for b, at in arena.offsets.items()}
                lines.add(f"lf::Arena arena({arena.size});")
                lines.add(
                    'if (!arena.start()) fault.raise(lf::MemoryError, "no memory for temporaries");'
                )
            for buffer in (each for each in entry.buffers if each in written):
                lines.add(f"lf::prefer_huge_pages({buffer.name}, {size(buffer.bytes)});")
            for call in calls:
                axes = ", ".join(f"{{{size(n)}, {granule}}}" for n, granule in call.axes)
                is_shared = call.axes or call.threading is Threading.DIVIDES_ITSELF
                work = "0" if not is_shared else f"({size(call.work)}) / {call.lanes}"
                words = [_callee(call), f"{{{', '.join(map(spell, call.operands))}}}"]
                lines.add(
                    f"lf::run({', '.join([*words, *[f'{{{axes}}}'] * bool(axes), work])}, fault);"
                )
            lines.add("if (fault.exception) last_error = fault.message;")
            lines.add("return fault.exception;")
        self._definitions.append(str(lines))


def _format_refusals(refusals: Sequence[UnitSizes], names: Mapping[str, str]) -> Iterator[str]:
    """Yield tests over the sizes in `names` that imply one of `refusals`, whatever the others."""
    visible = Counter(tuple((n, is_one) for n, is_one in r.items() if n in names) for r in refusals)
    for sizes, count in visible.items():
        if count == 2 ** (len(refusals[0]) - len(sizes)):
            yield " && ".join(f"{names[n]} {'==' if is_one else '>'} 1" for n, is_one in sizes)


def _callee(call: Call) -> str:
    if call.function.is_library:
        return re.sub(r"loopfuse_(\w+)_(\w+)", r"lf::\1<\2>", call.function.name)
    return call.function.name


def _c_type(buffer: Buffer) -> str:
    part = buffer.dtype.part
    return "uint16_t" if part.is_half else _C_TYPES.get(part.value, f"{part.value}_t")


def _layout(buffer: Buffer) -> str:
    is_plain = buffer.strides == dense_strides(buffer.shape)
    return f"{buffer.dtype.value}{list(buffer.shape)}" + (
        "" if is_plain else f", strides {list(buffer.strides)}"
    )
