"""A source and its inputs as lowered graphs, under the user's own names."""

import contextlib
import functools
import io
import itertools
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.fx.traceback
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopfuse import size_probe
from loopfuse.compiler.graph import Graph, values_in
from loopfuse.compiler.host import HostProgram
from loopfuse.compiler.substitution import ValueSubstitution
from loopfuse.errors import UsageError, summary
from loopfuse.exporting import Exported, Input, as_graphs, find_symbols
from loopfuse.generator.signature import Signature, TensorSpec
from loopfuse.generator.sources import Source
from loopfuse.identifiers import identifiers
from loopfuse.lowering.symbols import Names
from loopfuse.lowering.torch_internals import pytree, require
from loopfuse.options import Options
from loopfuse.pipeline import Pipeline
from loopfuse.size_one import DynamicDims, SizeOneCases, TracingError, find_size_one_cases


@dataclass(frozen=True)
class Traced:
    name: str
    source: Source
    signature: Signature
    parameters: list[str]
    """The user's name for each of the signature's inputs."""
    exported: Exported
    names: Names
    """Of the forward graph's inputs, which are the state and then the user's tensors."""
    forward: HostProgram
    backward: HostProgram | None

    @property
    def state(self) -> dict[str, Input]:
        """By its name in the module."""
        tensors = self.exported.tensors
        return {x.name.removeprefix("target."): x for x in tensors if x.state is not None}

    @property
    def result_count(self) -> int:
        return len(self.exported.differentiable)


class _NotingLines(torch.overrides.TorchFunctionMode):
    """Export keeps only the frames of methods named `forward`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = itertools.takewhile(
            lambda pair: pair[0].f_code is not _Flat.call_target.__code__,
            traceback.walk_stack(sys._getframe(1)),
        )
        lines = [
            f'  File "{f.f_code.co_filename}", line {n}, in {f.f_code.co_name}\n' for f, n in frames
        ]
        torch.fx.traceback.set_stack_trace(lines[::-1])
        return function(*args, **(kwargs or {}))


class _Flat(nn.Module):
    """Takes the tensors alone, and tells tracing which of their sizes are the same."""

    def __init__(self, source: Source, signature: Signature, copies_results: bool) -> None:
        super().__init__()
        self.target, self.signature, self.copies_results = (
            source.function,
            signature,
            copies_results,
        )

    def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
        sizes: dict[str, int] = {}
        for tensor, spec in zip(tensors, self.signature.specs, strict=True):
            for size, name in zip(tensor.shape, spec.shape, strict=True):
                if isinstance(name, str):
                    require(size == sizes.setdefault(name, size))
            for step, stated in zip(tensor.stride(), spec.layout.get("strides", ()), strict=False):
                require(step == stated)
        with torch.fx.traceback.preserve_node_meta(), _NotingLines():
            results = self.call_target(tensors)
        if self.copies_results:  # AOTAutograd differentiates views outside its graphs
            return pytree.tree_map_only(torch.Tensor, torch.clone, results)
        return results

    def call_target(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self.signature.arguments(tensors)
        return self.target(*args, **kwargs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints its partial graph."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def trace(
    source: Source, signature: Signature, name: str, target: str, backward: bool
) -> tuple[Traced, SizeOneCases[Traced]]:
    """Return the graph for the general sizes, and those for the sizes of 1 that it cannot serve."""
    if not signature.specs:
        raise UsageError(f"{source.name} needs a tensor among its inputs. Give each with -i")
    source.try_eagerly(signature)
    flat, examples = _Flat(source, signature, backward), signature.examples()
    dynamic_dims = [
        [dim for dim, size in enumerate(spec.shape) if isinstance(size, str)]
        for spec in signature.specs
    ]
    trace_at = functools.partial(_trace_at, source, flat, name, target)
    traced = trace_at(examples, dynamic_dims, admits_size_one=True)
    original = size_probe.Source(flat.target, flat.call_target, examples)
    with _select_attention(target):
        return traced, find_size_one_cases(traced.exported, original, trace_at)


def name_graphs(traced: Traced, size_one: SizeOneCases[Traced]) -> dict[str, Traced]:
    """Return `traced` and its variants, by the suffix of their functions' names."""
    return {"": traced} | {f"_variant{n}": each for n, each in enumerate(size_one.variants, 1)}


def name_state(traced: Traced, suffix: str, general: Traced) -> dict[str, torch.Tensor]:
    """Return the state of `traced`. A tensor that `general` lacks has `suffix` after its name."""
    state = {}
    for key, each in traced.state.items():
        assert each.state is not None
        known = general.state[key].state if key in general.state else None
        is_shared = known is not None and known.is_set_to(each.state)
        state[key if is_shared or not suffix else key + suffix] = each.state
    return state


def collect_state(traced: Traced, size_one: SizeOneCases[Traced]) -> dict[str, torch.Tensor]:
    graphs = name_graphs(traced, size_one).items()
    return {k: x for suffix, each in graphs for k, x in name_state(each, suffix, traced).items()}


def _select_attention(target: str) -> contextlib.AbstractContextManager[Any]:
    """Triton code is traced on the CPU, whose own attention operator no GPU has."""
    return sdpa_kernel(SDPBackend.MATH) if target == "triton" else contextlib.nullcontext()


def _trace_at(
    source: Source,
    flat: _Flat,
    name: str,
    target: str,
    examples: list[torch.Tensor],
    dynamic_dims: DynamicDims,
    admits_size_one: bool = False,
) -> Traced:
    signature, backward = flat.signature, flat.copies_results
    parameters = source.parameter_names(signature)
    dynamic = [dict.fromkeys(dims, Dim.AUTO) for dims in dynamic_dims]
    options = Options(target="triton" if target == "triton" else "auto")
    try:
        with _quietly(), _select_attention(target):
            program = torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,))
            exported = as_graphs(program, options, backward, admits_size_one)
    except Exception as error:
        raise TracingError(
            f"{source.name} is not one graph (a graph break): {summary(error)}"
        ) from error
    if backward and exported.backward is None:
        raise UsageError(f"no result of {source.name} has a gradient")

    find_symbols(given := exported.given_tensors)
    named = {
        size.node.expr: label
        for tensor, spec in zip(given, signature.specs, strict=True)
        for size, label in zip(tensor.shape, spec.shape, strict=True)
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
    labels = [x.name.removeprefix("target.") for x in exported.tensors if x.state is not None]
    labels += [
        p
        for p, (_, x) in zip(parameters, signature.inputs, strict=True)
        if isinstance(x, TensorSpec)
    ]
    safe = identifiers([*labels, *map(str, named.values())], [name])
    names = Names(safe[: len(labels)], dict(zip(named, safe[len(labels) :], strict=True)))

    def planned(module: torch.fx.GraphModule, names: Names, results: Sequence[str]) -> HostProgram:
        pipeline = Pipeline(module, options, is_standalone=True)
        graph = replace(pipeline.lower(names=names), trusts_inputs=False)
        return pipeline.optimise(_with_telling_names(graph, results, [name, *safe]))[1]

    count = len(exported.differentiable)
    outputs = ["output"] if count == 1 else [f"output{at}" for at in range(count)]
    forward, gradients = planned(exported.forward, names, outputs), None
    if exported.backward:
        own = dict(zip(_input_names(exported.forward), names.inputs, strict=True))
        wanted = [
            own.get(n) or n.replace("tangents", "gradient") for n in _input_names(exported.backward)
        ]
        inputs = identifiers(wanted, [name, *names.symbols.values()])
        outputs = [f"{each}_gradient" for each in names.inputs]
        gradients = planned(exported.backward, Names(inputs, names.symbols), outputs)
    return Traced(name, source, signature, parameters, exported, names, forward, gradients)


def _input_names(module: torch.fx.GraphModule) -> list[str]:
    return [node.name for node in module.graph.find_nodes(op="placeholder")]


def _with_telling_names(graph: Graph, results: Sequence[str], taken: Sequence[str]) -> Graph:
    wanted: Mapping[Any, str] = {
        **dict.fromkeys(graph.constants, "table"),
        **{
            value: f"{step.origins[-1].operator.strip('_')}_result"
            for step in graph.steps
            for value in step.results
        },
        **{v: name for x, name in zip(graph.outputs, results, strict=False) for v in values_in(x)},
    }
    renamed = [value for value in wanted if value not in graph.inputs]
    taken = [*taken, *(value.name for value in graph.inputs)]
    escaping = graph.escaping
    renamed.sort(key=lambda value: value not in escaping)
    names = dict(zip(renamed, identifiers(map(wanted.__getitem__, renamed), taken), strict=True))
    substitution = ValueSubstitution()
    for value in (*graph.constants, *(value for step in graph.steps for value in step.results)):
        substitution.update_value(value, name=names[value])
    return substitution.map_graph(graph)
