"""The generated Python module: checks, host code, autograd, and what those need."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from loopfuse import input_checks
from loopfuse.compiler.graph import Extern, View
from loopfuse.compiler.host import Allocate, Conform, Free, HostProgram, Instruction, Launch
from loopfuse.compiler.host_printer import HostPrinter, as_tuple, layout_of
from loopfuse.compiler.triton.profile import NARROW_ELEMENTS
from loopfuse.compiler.writer import Lines
from loopfuse.errors import UsageError
from loopfuse.generator import cpp_library
from loopfuse.generator.comments import comment, source_lines
from loopfuse.generator.cpp_library import CppLibrary
from loopfuse.generator.signature import TensorSpec
from loopfuse.generator.tracing import Traced, collect_state, name_graphs, name_state
from loopfuse.generator.triton_kernels import TritonKernels
from loopfuse.lowering.assertions import require_condition
from loopfuse.lowering.random import draw_keys
from loopfuse.lowering.torch_internals import OpOverload
from loopfuse.runtime.operands import INPUT_CHECKS, conform
from loopfuse.runtime.process import connect_process, find_openmp_function
from loopfuse.size_one import SizeOneCases

FORMS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
FORMS.filters["repr"] = repr


def literal(value: Any) -> str:
    """Python for a constant."""
    if isinstance(value, float):
        return re.sub(r"-?(inf|nan)", r'float("\g<0>")', repr(value))
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list | tuple):
        items = list(map(literal, value))
        return f"[{', '.join(items)}]" if isinstance(value, list) else as_tuple(items)
    if isinstance(value, str | int | None | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    raise UsageError(
        f"generated code cannot hold {getattr(value, '__name__', type(value).__name__)}"
    )


class _Host(HostPrinter):
    """A host program over plain PyTorch calls."""

    def __init__(self, program: HostProgram, kernels: CppLibrary | TritonKernels) -> None:
        super().__init__(program)
        self.kernels = kernels

    def function(self, name: str) -> str:
        graph, add = self.program.graph, self.lines.add
        instructions = self.program.instructions
        last = max(
            (at for at, x in enumerate(instructions) if isinstance(x, Launch | Extern)), default=0
        )
        with self.lines.block(f"def {name}({', '.join(['device', *map(str, graph.inputs)])}):"):
            for symbol, source in graph.symbols.items():
                add(f"{symbol} = {source}")
            for value, constant in graph.constants.items():
                if not isinstance(constant, torch.Tensor):
                    raise UsageError("generated code cannot hold torch.cond or a loop")
                values = literal(constant.flatten().tolist())
                add(f"{value} = torch.tensor({values}, dtype={constant.dtype}, device=device)")
                layout = f"{tuple(constant.shape)}, {constant.stride()}, {constant.dtype}"
                add(f"{value} = _conform({value}.view({list(constant.shape)}), {layout})")
            for at, each in enumerate(instructions):
                if not isinstance(each, Free) or 0 < at < last:
                    self.instruction(each)
            add(f"return {self.spell(list(self.program.outputs))}")
        return str(self.lines)

    def spell(self, argument: object) -> str:
        return "_" * isinstance(argument, View) + super().spell(argument)

    def instruction(self, instruction: Instruction) -> None:
        add = self.lines.add
        match instruction:
            case Allocate(buffer, None):
                layout = layout_of(buffer, "dtype=torch.")
                add(f"{buffer} = torch.empty_strided({layout}, device=device)")
            case Conform(buffer):
                add(f"{buffer} = _conform({buffer}, {layout_of(buffer, 'torch.')})")
            case Launch() if isinstance(self.kernels, TritonKernels):
                for line in self.kernels.launch(instruction, self.program.graph.hints):
                    add(line)
            case Launch() if isinstance(self.kernels, CppLibrary):
                entry = self.kernels.entries[instruction]
                values = [f"{buffer}.data_ptr()" for buffer in entry.buffers]
                values += [
                    *map(str, instruction.symbols),
                    *(p.expression for p in instruction.params),
                ]
                add(f"_check_status(_kernels().{entry.name}({', '.join(values)}))")
            case Extern():
                for line in comment(source_lines(instruction.origins), "#").splitlines():
                    add(line)
                self.extern(instruction)
            case _:
                super().instruction(instruction)

    def bind(self, constant: object, stem: str) -> str:
        name = getattr(constant, "__name__", "")
        if isinstance(constant, torch.device):
            return "device"
        if isinstance(constant, OpOverload):
            return f"torch.ops.{constant}"
        if constant in (draw_keys, require_condition):
            return f"_{name}"
        if constant in (IndexError, RuntimeError):
            return name
        for home, prefix in ((torch, "torch"), (torch.Tensor, "torch.Tensor")):
            if name and getattr(home, name, None) is constant:
                return f"{prefix}.{name}"
        return literal(constant)


@dataclass(frozen=True)
class _Graph:
    """What the template needs to call one traced graph: the general one, or a variant."""

    suffix: str
    arguments: list[str]
    """An expression for each of its inputs, over those of the general graph."""
    mutated: list[int]
    mutated_arguments: list[int]
    """Those of `mutated` that are not state."""
    calls_aten: bool
    autograd: "_Autograd | None"
    result_count: int
    structure: str


def print_module(
    traced: Traced,
    size_one: SizeOneCases[Traced],
    kernels: CppLibrary | TritonKernels,
    about: Sequence[str],
) -> str:
    is_triton = isinstance(kernels, TritonKernels)
    graphs, functions = [], []
    for suffix, each in name_graphs(traced, size_one).items():
        hosts = {f"_forward{suffix}": each.forward, f"_backward{suffix}": each.backward}
        own = [_Host(host, kernels).function(name) for name, host in hosts.items() if host]
        cases = SizeOneCases[Traced]() if suffix else size_one
        functions += [*own, _checks(each, suffix, cases, is_triton)]
        graphs.append(_describe_graph(each, suffix, traced, "_view(" in "".join(own)))
    code = "\n\n".join(functions)
    source = kernels.source() if isinstance(kernels, TritonKernels) else ""
    parameters = list(zip(traced.parameters, traced.signature.inputs, strict=True))
    tensors = [name for name, (_, x) in parameters if isinstance(x, TensorSpec)]
    constants = {name: literal(x) for name, (_, x) in parameters if not isinstance(x, TensorSpec)}
    candidates = conform, *INPUT_CHECKS, draw_keys, require_condition
    helpers: list[Any] = [function for function in candidates if f"_{function.__name__}(" in code]
    if isinstance(kernels, CppLibrary) and kernels.entries:
        helpers += [find_openmp_function, connect_process]
    return FORMS.get_template("module.py.jinja").render(
        about=comment(about, "#"),
        name=traced.name,
        library=None if is_triton else kernels,
        flags=cpp_library.FLAGS,
        narrow_elements=NARROW_ELEMENTS,
        kernels=source,
        code=code,
        refuse=input_checks.REFUSE,
        helpers=_copy_private_sources(helpers),
        signature=", ".join(_signature(traced)),
        constants=constants,
        tensors=tensors,
        state=list(traced.state),
        has_saved_state=bool(collect_state(traced, size_one)),
        graphs=graphs,
    )


def _describe_graph(traced: Traced, suffix: str, general: Traced, has_views: bool) -> _Graph:
    exported, indices = traced.exported, {key: index for index, key in enumerate(general.state)}
    arguments = [
        f"inputs[{indices[key]}]" if key in indices else f"_saved_state(device)[{key!r}]"
        for key in name_state(traced, suffix, general)
    ]
    mutated = [index for index, each in enumerate(exported.tensors) if each.is_mutated]
    return _Graph(
        suffix,
        [*arguments, f"*inputs[{len(indices)}:]"],
        mutated,
        [index for index in mutated if exported.tensors[index].state is None],
        bool(traced.forward.externs) or has_views,
        _autograd(traced),
        traced.result_count,
        _structure(exported.program.call_spec.out_spec, iter(range(traced.result_count))),
    )


def _copy_private_sources(functions: Sequence[Callable[..., Any]]) -> list[str]:
    """Return their sources, under names that none of the user's can hide."""
    names = "|".join(function.__name__ for function in functions)
    return [re.sub(rf"\b({names})\(", r"_\1(", inspect.getsource(each)) for each in functions]


def _signature(traced: Traced) -> Iterator[str]:
    """Constants keep their places, and have their values as defaults where they can."""
    pairs = sorted(
        zip(traced.parameters, traced.signature.inputs, strict=True), key=lambda p: bool(p[1][0])
    )
    last = max(at for at, (_, (_, x)) in enumerate(pairs) if isinstance(x, TensorSpec))
    for at, (name, (_, value)) in enumerate(pairs):
        yield name if at <= last else f"{name}={literal(value)}"
    yield from ["*", "state=None"] * bool(traced.state)


def _checks(traced: Traced, suffix: str, size_one: SizeOneCases[Traced], is_triton: bool) -> str:
    lines, names, tensors = Lines("    "), traced.names, traced.exported.tensors
    own = zip(traced.parameters, traced.signature.inputs, strict=True)
    labels = [*traced.state, *(name for name, (_, x) in own if isinstance(x, TensorSpec))]
    inputs = [
        input_checks.Checked(*each) for each in zip(names.inputs, labels, tensors, strict=True)
    ]
    runners = {id(each): f"_run{name}" for name, each in name_graphs(traced, size_one).items()}
    with lines.block(f"def _check_inputs{suffix}({', '.join(['device', *names.inputs])}):"):
        device = "device" if is_triton else None
        input_checks.print_checks(lines, inputs, names, size_one, lambda x: runners[id(x)], device)
    return str(lines)


@dataclass(frozen=True)
class _Autograd:
    saved_tensors: list[int]
    """Places among the forward function's results."""
    saved_sizes: list[int]
    constant_results: list[int]
    arguments: list[str]


def _autograd(traced: Traced) -> _Autograd | None:
    exported, count = traced.exported, traced.result_count
    if exported.backward is None:
        return None
    returned: Any = exported.forward.graph.output_node().args[0]
    places = {node.name: at for at, node in enumerate(returned) if at >= count}
    gradients = (f"gradients[{at}]" for at, wanted in enumerate(exported.differentiable) if wanted)
    saved: dict[str, list[int]] = {"tensors": [], "ctx.sizes": []}
    arguments = []
    for node in exported.backward.graph.find_nodes(op="placeholder"):
        if node.name in places:
            kind = "tensors" if isinstance(node.meta["val"], torch.Tensor) else "ctx.sizes"
            arguments.append(f"{kind}[{len(saved[kind])}]")
            saved[kind].append(places[node.name])
        else:
            arguments.append(next(gradients))
    constant = [
        at
        for at, wanted in enumerate(exported.differentiable)
        if not wanted and isinstance(getattr(returned[at], "meta", {}).get("val"), torch.Tensor)
    ]
    return _Autograd(saved["tensors"], saved["ctx.sizes"], constant, arguments)


def _structure(spec: Any, places: Iterator[int]) -> str:
    """The result's containers. Any other class of mapping or sequence becomes a dict or a tuple."""
    if spec.is_leaf():
        return f"results[{next(places)}]"
    items = [_structure(spec.child(at), places) for at in range(spec.num_children)]
    if issubclass(spec.type, Mapping):
        pairs = (f"{literal(key)}: {item}" for key, item in zip(spec.context, items, strict=True))
        return f"{{{', '.join(pairs)}}}"
    return f"[{', '.join(items)}]" if spec.type is list else as_tuple(items)
