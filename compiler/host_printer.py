"""The host program as a Python function, `run(args)`, which takes over the list of inputs.

Besides `bindings`, the text refers to its launches by name and to these, which the runtime
supplies: `empty_cpu`, `empty_cuda`, `recycled`, `view`, `conform`, `execute`, `get_threads`,
`get_stream`, `enter_device`, `leave_device`, `profiler`, `math`, `torch`, and each dtype's name.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.graph import Extern, HostExpression, View
from loopfuse.compiler.host import Allocate, Conform, Free, HostProgram, Instruction, Launch
from loopfuse.compiler.index import Index
from loopfuse.compiler.writer import Lines

RECYCLED_BYTES = 256 << 10
"""From this size, the C library may give a freed tensor's pages back, to be faulted in again."""


@dataclass(frozen=True)
class HostSource:
    text: str
    bindings: dict[str, object]
    """The objects that the text refers to by name. Strings are among them, never quoted in it."""


def print_host(program: HostProgram) -> HostSource:
    return HostPrinter(program).print()


def as_tuple(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def layout_of(buffer: Buffer, dtype_prefix: str = "") -> str:
    """Its shape, strides and dtype, as arguments."""
    return (
        f"{as_tuple(buffer.shape)}, {as_tuple(buffer.strides)}, {dtype_prefix}{buffer.dtype.value}"
    )


class HostPrinter:
    def __init__(self, program: HostProgram) -> None:
        self.program, self.triton_devices = program, program.on_triton
        self.lines = Lines("    ")
        self.bindings: dict[str, object] = {v.name: c for v, c in program.graph.constants.items()}
        devices = dict.fromkeys(launch.device for launch in program.launches)
        self.gpus = [device for device in devices if device.kind == "cuda"]
        self.uses_threads = any(device not in program.on_triton for device in devices)

    def print(self) -> HostSource:
        graph, add = self.program.graph, self.lines.add
        with self.lines.block("def run(args):"):
            add(f"{as_tuple(graph.inputs)} = args")
            add("args.clear()")
            for symbol, source in graph.symbols.items():
                add(f"{symbol} = {source}")
            if self.uses_threads:
                add("threads = get_threads()")
            for gpu in self.gpus:
                add(f"stream{gpu.ordinal} = get_stream({gpu.ordinal})")
            if self.gpus:
                add(f"outer_device = enter_device({self.gpus[0].ordinal})")
                with self.lines.block("try:"):
                    self.body()
                with self.lines.block("finally:"):
                    add("leave_device(outer_device)")
            else:
                self.body()
        return HostSource(str(self.lines), self.bindings)

    def body(self) -> None:
        for instruction in self.program.instructions:
            self.instruction(instruction)
        self.lines.add(f"return {self.spell(list(self.program.outputs))}")

    def instruction(self, instruction: Instruction) -> None:
        add = self.lines.add
        match instruction:
            case Allocate(buffer, None):
                self.select(buffer.device)
                layout = layout_of(buffer)
                is_large = buffer.bytes.evaluate(self.program.graph.hints) >= RECYCLED_BYTES
                if is_large and buffer.device not in self.triton_devices:
                    add(f"{buffer} = recycled({buffer.span}, {layout})")
                else:
                    add(f"{buffer} = empty_{buffer.device.kind}({layout})")
            case Allocate(buffer, dead):
                add(f"{buffer} = {dead}; del {dead}")
            case Launch():
                self.select(instruction.device)
                add(self.launch(instruction))
            case Extern():
                self.extern(instruction)
            case Conform(buffer):
                tests = [  # those of `conform`, without the cost of calling it
                    f"{buffer}.stride() != {as_tuple(buffer.strides)}",
                    f"{buffer}.shape != {as_tuple(buffer.shape)}",
                    f"{buffer}.dtype is not {buffer.dtype.value}",
                    f"{buffer}.is_neg() or {buffer}._is_zerotensor()",
                    *[f"{buffer}.is_conj()"] * buffer.dtype.is_complex,
                ]
                with self.lines.block(f"if {' or '.join(tests)}:"):
                    add(f"{buffer} = conform({buffer}, {layout_of(buffer)})")
            case Free(values):
                add(f"del {', '.join(map(str, values))}")

    def select(self, device: Device) -> None:
        if len(self.gpus) > 1 and device.kind == "cuda":
            self.lines.add(f"enter_device({device.ordinal})")

    def launch(self, launch: Launch) -> str:
        params = [param.expression for param in launch.params]
        if launch.device in self.triton_devices:
            stream = f"stream{launch.device.ordinal}" if launch.device.kind == "cuda" else "0"
            groups = f"{as_tuple(launch.buffers)}, {as_tuple(launch.symbols)}, {as_tuple(params)}"
            return f"{launch.name}({stream}, {groups})"
        table = f"{launch.name}[{as_tuple(launch.symbols)}]" if launch.symbols else launch.name
        arguments = [table, "threads", *launch.buffers, *params]
        execute = f"(profiled_{launch.name} if profiler._is_profiler_enabled else execute)"
        return f"{execute}({', '.join(map(str, arguments))})"

    def extern(self, call: Extern) -> None:
        arguments = [self.spell(argument) for argument in call.args]
        if call.kwargs:
            arguments.append(f"**{self.spell(call.kwargs)}")
        function = self.bind(
            call.function, "call_" + re.sub(r"\W", "_", call.operator, flags=re.ASCII)
        )
        text = f"{function}({', '.join(arguments)})"
        targets = [(name, path.format("")) for name, path in call.symbols]
        targets += [(value.name, path) for value, path in call.unpacked]
        if len(targets) == 1:
            self.lines.add(f"{targets[0][0]} = {text}{targets[0][1]}")
        elif targets:
            unpacking = "; ".join(f"{name} = result{path}" for name, path in targets)
            self.lines.add(f"result = {text}; {unpacking}; del result")
        else:
            self.lines.add(text)

    def bind(self, constant: object, stem: str) -> str:
        name = f"{stem}_{len(self.bindings)}"
        self.bindings[name] = constant
        return name

    def spell(self, argument: object) -> str:
        match argument:
            case Value():
                return argument.storage.name
            case View(buffer, shape, strides, offset):
                return f"view({buffer.storage}, {as_tuple(shape)}, {as_tuple(strides)}, {offset})"
            case HostExpression(text):
                return text
            case Index() | None | bool() | int():
                return repr(argument)
            case float() if math.isfinite(argument):
                return repr(argument)
            case list():
                return f"[{', '.join(map(self.spell, argument))}]"
            case tuple():
                return as_tuple(map(self.spell, argument))
            case dict():
                pairs = (f"{self.spell(k)}: {self.spell(v)}" for k, v in argument.items())
                return f"{{{', '.join(pairs)}}}"
        return self.bind(argument, "constant")
