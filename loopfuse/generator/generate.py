"""`loopfuse.generate`."""

import inspect
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loopfuse import input_checks
from loopfuse.errors import UsageError
from loopfuse.generator import examples, sources
from loopfuse.generator.comments import MARK, comment, source_lines
from loopfuse.generator.cpp_library import CppLibrary, library_calls
from loopfuse.generator.files import write_files
from loopfuse.generator.python_module import FORMS, literal, print_module
from loopfuse.generator.signature import TensorSpec
from loopfuse.generator.sources import signature_for
from loopfuse.generator.tracing import Traced, collect_state, name_graphs, trace
from loopfuse.generator.triton_kernels import TritonKernels
from loopfuse.identifiers import identifiers
from loopfuse.size_one import SizeOneCases

MAX_LINES_IN_HEADER = 20


@dataclass(frozen=True)
class Generated:
    name: str
    files: dict[str, bytes]
    aten_calls: list[str]
    """The operators that the Python module leaves to PyTorch. With none, the C++ stands alone."""
    notes: list[str]


def generate(
    source: Any,
    inputs: Sequence[Any] = (),
    *,
    target: str = "cpp",
    output: str | os.PathLike[str] | None = None,
    backward: bool = False,
    arch: str | None = None,
    name: str | None = None,
    force: bool = False,
) -> Generated:
    """Source files for a function or module, which are also written to the folder `output`.

    `source` and each of `inputs` is the object itself, or text as for `loopfuse gen`.
    """
    if target not in ("cpp", "triton"):
        raise UsageError(f"the target must be 'cpp' or 'triton', not {target!r}")
    architecture = re.fullmatch(
        r"sm_?(80|86|87|89|90|100|103|120|121)a?", (arch or "sm_90").lower()
    )
    if not architecture or (arch and target != "triton"):
        raise UsageError(
            f"--arch {arch} needs the triton target, and an architecture from sm_80 on"
        )
    found = sources.resolve(source)
    signature = signature_for(found, inputs)
    (name,) = identifiers([name or found.name.strip("_")], ["state", "getattr", "all", "zip"])
    traced, size_one = trace(found, signature, name, target, backward)
    hosts = {
        suffix + part: host
        for suffix, each in name_graphs(traced, size_one).items()
        for part, host in (("", each.forward), ("_backward", each.backward))
        if host
    }
    calls = list(dict.fromkeys(call for host in hosts.values() for call in library_calls(host)))
    about, notes = [*_about(traced, calls), *_describe_size_one(traced, size_one)], []
    kernels: CppLibrary | TritonKernels = TritonKernels(int(architecture[1]))
    if target == "cpp":
        refusals = dict.fromkeys(("", "_backward"), _list_refused_sizes(traced, size_one))
        kernels = CppLibrary(name, hosts, refusals)
    texts = {
        f"{name}.py": print_module(traced, size_one, kernels, about),
        f"test_{name}.py": _test(traced, target),
    }
    if isinstance(kernels, CppLibrary):
        texts |= {f"{name}.cpp": kernels.source(about), f"{name}.h": kernels.header(about)}
        notes += [] if calls else [f"Build it without PyTorch: {kernels.command}"]
    notes += [f"It needs PyTorch for: {', '.join(calls)}"] * bool(calls)
    files = {file: text.encode() for file, text in texts.items()}
    if state := collect_state(traced, size_one):
        torch.save({key: x.detach().clone() for key, x in state.items()}, data := io.BytesIO())
        files[f"{name}.pt"] = data.getvalue()
    if not found.locator:
        torch.export.save(traced.exported.program, data := io.BytesIO())
        files[f"{name}_original.pt2"] = data.getvalue()
    for kernel, built, usage in (
        kernels.binaries() if arch and isinstance(kernels, TritonKernels) else ()
    ):
        files |= {f"{name}_{kernel}{suffix}": binary for suffix, binary in built.items()}
        notes.append(f"{kernel}: {usage}")
    if output is not None:
        write_files(Path(output), files, force)
    return Generated(name, files, calls, notes)


def _about(traced: Traced, calls: Sequence[str]) -> Iterator[str]:
    returned: Any = traced.exported.forward.graph.output_node().args[0]
    values = [getattr(x, "meta", {}).get("val", x) for x in returned[: traced.result_count]]

    def describe(value: Any) -> str:
        return input_checks.describe(value, traced.names) if torch.is_tensor(value) else str(value)

    yield from (MARK, "")
    yield f"{traced.name}({', '.join(traced.parameters)}) -> {', '.join(map(describe, values))}"
    tensors = (each.traced for each in traced.exported.tensors if each.state is None)
    for name, (_, value) in zip(traced.parameters, traced.signature.inputs, strict=True):
        text = describe(next(tensors)) if isinstance(value, TensorSpec) else literal(value)
        yield f"    {name}: {text}"
    if conditions := input_checks.conditions([traced.exported.tensors[0].traced], traced.names):
        yield f"    where {', '.join(conditions)}"
    yield from ("", "It computes:")
    lines = source_lines(origin for step in traced.forward.graph.steps for origin in step.origins)
    yield from (f"    {line}" for line in lines[:MAX_LINES_IN_HEADER])
    if len(lines) > MAX_LINES_IN_HEADER:
        yield f"    and {len(lines) - MAX_LINES_IN_HEADER} more lines"
    yield ""
    yield "It is differentiable once." if traced.backward else "A backward pass through it raises."
    if traced.state:
        yield f"Its weights are in {traced.name}.pt, unless `state` gives others."
    if calls:
        yield f"Between its kernels, {traced.name}.py calls PyTorch for: {', '.join(calls)}."


def _describe_size_one(traced: Traced, size_one: SizeOneCases[Traced]) -> Iterator[str]:
    names = {id(each): traced.name + key for key, each in name_graphs(traced, size_one).items()}
    for case in size_one.cases:
        where = input_checks.format_size_one_case(size_one.symbols, case.unit_symbols, traced.names)
        variants = " or ".join(names[id(each)] for each in case.variants)
        yield f"Where {where}, " + (f"{variants} does the work." if variants else "it fails.")


def _list_refused_sizes(traced: Traced, size_one: SizeOneCases[Traced]) -> list[dict[str, bool]]:
    """Return, for each case that the general graph gets wrong, whether each named size is 1."""
    return [
        {traced.names.symbols[symbol]: symbol in case.unit_symbols for symbol in size_one.symbols}
        for case in size_one.cases
        if case.is_graph_wrong
    ]


def _test(traced: Traced, target: str) -> str:
    signature = traced.signature
    names = dict(zip(signature.sizes, identifiers(signature.sizes), strict=True))

    def tensor(spec: TensorSpec) -> str:
        shape = ", ".join(names[n] if isinstance(n, str) else str(n) for n in spec.shape)
        return ", ".join(
            [str(spec.dtype), f"[{shape}]", *(f"{k}={v}" for k, v in spec.layout.items())]
        )

    places = (f"tensors[{at}]" for at in range(len(signature.specs)))
    pairs = [
        (k, next(places) if isinstance(x, TensorSpec) else literal(x)) for k, x in signature.inputs
    ]
    arguments = [x for key, x in pairs if not key] + [f"{key}={x}" for key, x in pairs if key]
    locator = literal(traced.source.locator)
    helpers = "\n\n".join(
        [inspect.getsource(sources.load_original), inspect.getsource(examples.example)]
    )
    return FORMS.get_template("test.py.jinja").render(
        about=comment([MARK, "", f"Compares {traced.name}.py with its original."], "#"),
        name=traced.name,
        is_triton=target == "triton",
        trials=[signature.sizes, *_other_sizes(traced)],
        size_names=list(names.values()),
        tensors=list(map(tensor, signature.specs)),
        locator=locator
        if traced.source.locator
        else f"str(HERE / {f'{traced.name}_original.pt2'!r})",
        is_flat=not traced.source.locator,
        has_state=bool(traced.state),
        backward=traced.backward is not None,
        is_random=any(call.is_ordered and call.unpacked for call in traced.forward.externs),
        arguments=", ".join(arguments),
        helpers=helpers,
    )


def _other_sizes(traced: Traced) -> Iterator[dict[str, int]]:
    """Sizes other than the example's, if some simple ones meet the code's conditions."""
    given = traced.exported.given_tensors
    labels = {
        label: traced.names.symbols.get(size.node.expr)
        for tensor, spec in zip(given, traced.signature.specs, strict=True)
        for size, label in zip(tensor.shape, spec.shape, strict=True)
        if isinstance(size, torch.SymInt)
    }
    conditions = input_checks.conditions(given, traced.names)
    for extra in (3, 0):
        sizes = {
            k: max(n // 2 + extra, 2) if labels.get(k) else n
            for k, n in traced.signature.sizes.items()
        }
        scope = {labels[key]: size for key, size in sizes.items() if labels.get(key)}
        if scope and all(eval(each, {"math": math, "torch": torch}, scope) for each in conditions):  # type: ignore[arg-type]
            yield sizes
            return
