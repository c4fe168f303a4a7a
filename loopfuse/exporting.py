"""A program from `torch.export` as ATen graphs that need no wrapper to run."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.decompositions import decompositions
from loopfuse.lowering.nodes import counts_from_storage, is_strided, name_of, restrides
from loopfuse.lowering.partition import partition
from loopfuse.lowering.rewrites import rewrite_calls
from loopfuse.lowering.symbols import SYMBOLIC, measurements
from loopfuse.options import Options

_OWN_LAYOUT = ("addmm", "bmm", "contiguous", "embedding", "linear", "matmul", "mm")
"""The operators whose results are not laid out after their operands."""


@dataclass(frozen=True)
class Input:
    name: str
    traced: Any
    """A fake tensor, or else the value that the graph was specialised to."""
    state: torch.Tensor | None
    """The module's own tensor, if the caller does not pass this one."""
    is_mutated: bool = False
    is_restrided: bool = False
    """Whether the program calls `as_strided` on its memory, or on a result laid out like it."""
    needs_its_offset: bool = False


@dataclass(frozen=True)
class Exported:
    inputs: tuple[Input, ...]
    """The state, then the leaves of the caller's arguments. `forward` takes the tensors."""
    forward: fx.GraphModule
    backward: fx.GraphModule | None
    program: ExportedProgram
    differentiable: tuple[bool, ...]
    """For each leaf of the result. `forward` returns those, then what `backward` needs."""

    @property
    def tensors(self) -> list[Input]:
        return [each for each in self.inputs if isinstance(each.traced, torch.Tensor)]

    @property
    def given_tensors(self) -> list[Any]:
        """The traced tensors that the caller passes."""
        return [each.traced for each in self.tensors if each.state is None]

    @property
    def environment(self) -> Any:
        return self.tensors[0].traced.fake_mode.shape_env


def as_graphs(
    program: ExportedProgram,
    options: Options,
    differentiable: bool = False,
    admits_size_one: bool = True,
) -> Exported:
    """With `admits_size_one`, kernels allow sizes of 1. size_one.py decides when they may."""
    rewrite_calls(module := _copy_graphs(program.graph_module))
    state = {**program.state_dict, **program.constants}
    inputs, tensors = [], []
    placeholders = module.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    buffers = {
        node: state[str(spec.target)]
        for node, spec in specs.items()
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    }
    bases = _merge_aliased_buffers(module.graph, buffers)
    for node in module.graph.find_nodes(op="placeholder"):
        spec = specs[node]
        traced, is_given = node.meta.get("val"), spec.kind is InputKind.USER_INPUT
        if isinstance(traced, torch.Tensor):
            wanted = spec.kind is InputKind.PARAMETER or is_given
            wanted &= differentiable and (traced.is_floating_point() or traced.is_complex())
            with traced.fake_mode:  # type: ignore[attr-defined]
                tensors.append(traced := traced.detach().requires_grad_(wanted))
        elif node.users:
            raise ValueError(f"the input {node.name} is neither a tensor nor a constant")
        else:
            module.graph.erase_node(node)
            traced = getattr(spec.arg, "value", None)
        name = spec.target or node.name
        inputs.append(Input(name, traced, None if is_given else bases.get(node, state[name])))
    if not tensors:
        raise ValueError("the program takes no tensor")
    module.recompile()

    graphs: list[fx.GraphModule] = []
    mutated: list[Any] = []
    wanted_results: list[bool] = []

    def split(*args: Any, **kwargs: Any) -> Any:
        graphs.extend(halves := partition(*args, settings=options.for_lowering, **kwargs))
        return halves

    def keep(graph: fx.GraphModule, _: object) -> Any:
        graphs[:1] = [graph]
        if internals.needs_epilogue():
            raise ValueError("the program changes an input's shape, or one that needs a gradient")
        wanted_results.extend(internals.differentiable_results())
        mutated.extend(itertools.compress(tensors, internals.mutated_inputs()))
        return lambda args: None

    mode = tensors[0].fake_mode  # type: ignore[attr-defined]
    with torch.set_grad_enabled(differentiable), internals.tracing_context(mode):
        internals.aot_module_simplified(
            module,
            tensors,
            fw_compiler=keep,  # type: ignore[arg-type]
            bw_compiler=lambda *_: lambda args: None,
            partition_fn=split,
            decompositions=decompositions(options.eager_random),
            keep_inference_input_mutations=True,
        )
    if admits_size_one:
        _admit_size_one(mode.shape_env, program)
    restriding = list(filter(restrides, program.graph.nodes))
    sources = _layout_sources([node.all_input_nodes[0] for node in restriding])
    marked = [_with_uses(each, mutated, restriding, sources) for each in inputs]
    forward, *backward = graphs
    if backward:
        _save_size_symbols(forward, *backward)
    return Exported(
        tuple(marked), forward, next(iter(backward), None), program, tuple(wanted_results)
    )


def _save_size_symbols(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """Pass `backward` each symbol that it only has within other sizes, such as `n` in `n + 1`."""
    sizes = [
        size.node.expr
        for node in backward.graph.find_nodes(op="placeholder")
        for size, _ in measurements(node.meta["val"], "")
        if isinstance(size, SYMBOLIC)
    ]
    missing = {symbol for size in sizes for symbol in size.free_symbols}.difference(sizes)
    inputs, output = forward.graph.find_nodes(op="placeholder"), forward.graph.output_node()
    for symbol, (index, dim) in find_symbols(node.meta["val"] for node in inputs).items():
        if symbol in missing:
            with forward.graph.inserting_before(output):
                saved = forward.graph.create_node(
                    "call_function",
                    internals.aten.sym_size.int,
                    (inputs[index], dim),
                    {},
                    f"size{index}_{dim}",
                )
            with backward.graph.inserting_before(None):
                received = backward.graph.placeholder(saved.name)
            saved.meta["val"] = received.meta["val"] = inputs[index].meta["val"].shape[dim]
            returned: Any = output.args[0]
            output.args = ((*returned, saved),)
    forward.recompile()
    backward.recompile()


def _copy_graphs(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `module` and its subgraphs, which shares their tensors."""
    result = copy.copy(module)
    result.graph = copy.deepcopy(module.graph)
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(result, name, _copy_graphs(child))
    return result


def _merge_aliased_buffers(
    graph: fx.Graph, buffers: Mapping[fx.Node, torch.Tensor]
) -> dict[fx.Node, torch.Tensor]:
    """Leave one placeholder of `graph` for each storage of `buffers`, so that a write through one
    name is seen through the others. Return those that now stand for a whole storage, with it."""
    groups: dict[object, list[fx.Node]] = defaultdict(list)
    for node, tensor in buffers.items():
        if is_strided(tensor) and tensor.numel():
            groups[internals.storage_identity(tensor), tensor.dtype].append(node)
    bases, last = {}, graph.find_nodes(op="placeholder")[-1]
    for first, *others in (group for group in groups.values() if len(group) > 1):
        tensors = [buffers[node] for node in (first, *others)]
        layouts = [(list(x.shape), list(x.stride()), x.storage_offset()) for x in tensors]
        replacements = dict.fromkeys(others, first)
        if any(layout != layouts[0] for layout in layouts):
            base = bases[first] = tensors[0].new_empty(0).set_(tensors[0].untyped_storage())
            with graph.inserting_before(last.next):
                views = [
                    graph.call_function(internals.aten.as_strided.default, (first, *layout))
                    for layout in layouts
                ]
            first.replace_all_uses_with(views[0], lambda user: user not in views)  # noqa: B023
            with first.meta["val"].fake_mode:
                first.meta = first.meta | {"val": first.meta["val"].new_empty(base.shape)}
            replacements = dict(zip(others, views[1:], strict=True))
        for node, replacement in replacements.items():
            node.replace_all_uses_with(replacement)
    for node in (node for group in groups.values() for node in group[1:]):
        graph.erase_node(node)
    return bases


def _layout_sources(nodes: Sequence[fx.Node]) -> set[object]:
    """The storages of the tensors whose order of dimensions can reach these nodes."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        if name_of((node := waiting.pop()).target) not in _OWN_LAYOUT:
            waiting += (new := set(node.all_input_nodes) - found)
            found |= new
    traced = (node.meta.get("val") for node in found)
    return {internals.storage_identity(x) for x in traced if is_strided(x) and x.dim() > 1}


def _with_uses(
    given: Input, mutated: Sequence[Any], restriding: Sequence[fx.Node], sources: set[object]
) -> Input:
    if not is_strided(given.traced):
        return given
    storage = internals.storage_identity(given.traced)
    own = [
        node
        for node in restriding
        if internals.storage_identity(node.all_input_nodes[0].meta["val"]) == storage
    ]
    return replace(
        given,
        is_mutated=any(given.traced is each for each in mutated),
        is_restrided=bool(own) or (given.traced.dim() > 1 and storage in sources),
        needs_its_offset=any(map(counts_from_storage, own)),
    )


def _admit_size_one(environment: Any, program: ExportedProgram) -> None:
    """Tracing takes every size to be at least 2."""
    for symbol, bounds in list(environment.var_to_range.items()):
        declared = program.range_constraints.get(symbol)
        is_given = declared is not None and not environment.is_unbacked_symint(symbol)
        if is_given and symbol.is_integer and bounds.lower <= 2:
            environment.var_to_range[symbol] = internals.ValueRanges(1, bounds.upper)


def find_symbols(traced: Iterable[torch.Tensor]) -> dict[Any, tuple[int, int]]:
    """Each size symbol, and the first input and dimension that has it."""
    found: dict[Any, tuple[int, int]] = {}
    every: set[Any] = set()
    for at, tensor in enumerate(traced):
        for dim, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt):
                every |= size.node.expr.free_symbols
                if size.node.expr.is_Symbol:
                    found.setdefault(size.node.expr, (at, dim))
    if every - found.keys():
        raise ValueError("each dynamic size must be a whole dimension of some input")
    return found


def list_guards(environment: Any, symbols: Collection[Any]) -> list[Any]:
    """Return the conditions that tracing and lowering have put on `symbols`, besides ranges."""
    asserts = (x.expr for group in environment.deferred_runtime_asserts.values() for x in group)
    guards = map(environment.replace, (*(guard.expr for guard in environment.guards), *asserts))
    return [guard for guard in guards if guard.free_symbols and guard.free_symbols <= set(symbols)]
