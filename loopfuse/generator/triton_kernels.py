"""A traced function's launches as Triton functions that are right at every size."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.host import Launch
from loopfuse.compiler.index import Sizes, product, volume
from loopfuse.compiler.split import scratch_buffers
from loopfuse.compiler.triton import program
from loopfuse.compiler.triton.printer import print_body
from loopfuse.compiler.triton.schedule import Scheduler
from loopfuse.compiler.triton.tiling import Card, Tiled
from loopfuse.compiler.writer import kernel_name
from loopfuse.generator.comments import comment, source_lines

_SCALAR_TYPES = {"i32": "tl.int32", "i64": "tl.int64", "fp64": "tl.float64"}


@dataclass(frozen=True)
class _Function:
    name: str
    text: str
    types: tuple[str, ...]
    divisors: tuple[int, ...]
    warps: int


class TritonKernels:
    def __init__(self, architecture: int) -> None:
        self.card = Card("cuda", architecture, processors=132)
        self._scheduler = Scheduler(self.card, for_any_size=True)
        self._functions: dict[object, _Function] = {}
        self._helpers: dict[str, None] = {}
        self._scratch_numbers = itertools.count()

    def source(self) -> str:
        texts = [*self._helpers, *(function.text for function in self._functions.values())]
        return "\n\n".join([*program.fast_functions("".join(texts), has_ptx=False), *texts])

    def launch(self, launch: Launch, hints: Sizes) -> Iterator[str]:
        """Lines of Python."""
        for kernel in launch.kernels:
            parts = self._scheduler.default(kernel, hints)
            scratch: dict[Buffer, str] = {}
            for buffer in scratch_buffers([kernel], [part.kernel for part in parts]):
                scratch[buffer] = f"partial{next(self._scratch_numbers)}"
                options = f"dtype=torch.{buffer.dtype.value}, device=device"
                yield f"{scratch[buffer]} = torch.empty({buffer.span}, {options})"
            reach = [volume(kernel.axes), *(b.span * b.dtype.part_count for b in kernel.buffers)]
            varying = dict.fromkeys(str(each) for each in reach if each.constant is None)
            if varying and not all(part.is_wide for part in parts):
                yield f"_check_narrow({', '.join(varying)})"
            for part in parts:
                yield self._start(part, scratch, hints)

    def _start(self, tiled: Tiled, scratch: dict[Buffer, str], hints: Sizes) -> str:
        kernel, body = tiled.kernel, print_body(tiled, is_shared=False, is_for_people=True)
        if (key := (body.text, body.names, tiled.warps)) not in self._functions:
            name = kernel_name(kernel).replace("loopfuse", f"kernel{len(self._functions)}")
            arguments = program.arguments_of(tiled, body, hints, ())
            parameters = [
                f"{word}: tl.float64" if each.type == "fp64" else word
                for word, each in zip(body.names, arguments, strict=True)
            ]
            # Triton would make a constant of any argument that happens to be 1.
            casts = [
                f"{word} = tl.cast({word}, {_SCALAR_TYPES[each.type]})\n"
                for word, each in zip(body.names, arguments, strict=True)
                if each.type in _SCALAR_TYPES
            ]
            text = "".join([*casts, "program = tl.program_id(0)\n", body.text])
            text = comment(source_lines(kernel.origins), "#") + program.print_function(
                name, parameters, text
            )
            types, divisors = zip(*((a.type, a.divisor) for a in arguments), strict=True)
            self._functions[key] = _Function(name, text, types, divisors, tiled.warps)
            self._helpers |= dict.fromkeys(body.helpers)
        values = [scratch.get(buffer) or _pointer(buffer) for buffer in kernel.buffers]
        values += [*(param.expression for param in kernel.params), *map(str, body.sizes)]
        grid = product(extent.ceil_div(block) for extent, block in tiled.grid)
        call = f"{self._functions[key].name}[({grid},)]"
        return f"{call}({', '.join(values)}, num_warps={tiled.warps}, **_EXACT)"

    def binaries(self) -> Iterator[tuple[str, dict[str, bytes], str]]:
        """Each kernel's name, its PTX and cubin by suffix, and what it uses of the card."""
        from triton.backends.nvidia.compiler import get_ptxas

        from loopfuse.runtime.triton_build import compile_variant

        source = f"{program.IMPORTS}\n\n{self.source()}"
        for each in self._functions.values():
            variant = program.Variant(
                each.name, source, each.types, each.divisors, each.warps, False
            )
            built = compile_variant(variant, self.card).asm
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder) / "kernel.ptx").write_text(built["ptx"])
                (name,) = re.findall(r"^\.target (\w+)", built["ptx"], re.MULTILINE)
                assembler = get_ptxas(self.card.architecture).path
                command = [
                    assembler,
                    "-v",
                    f"--gpu-name={name}",
                    path,
                    "-o",
                    path.with_suffix(".o"),
                ]
                log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            registers = re.findall(r"Used (\d+) registers", log)[0]
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
            files = {".ptx": built["ptx"].encode(), ".cubin": built["cubin"]}
            yield each.name, files, f"{registers} registers, {spilled} bytes spilled"


def _pointer(buffer: Buffer) -> str:
    if buffer.dtype.is_complex:
        return f"torch.view_as_real({buffer})"
    return f"{buffer}.view(torch.uint8)" if buffer.dtype.is_packed else buffer.name
