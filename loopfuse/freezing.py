"""`loopfuse.freeze`: an inference snapshot of a module, which is called without Dynamo."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from loopfuse import input_checks
from loopfuse.compiler.constants import split_constants
from loopfuse.compiler.cpp.products import panel_width
from loopfuse.compiler.writer import Lines
from loopfuse.exporting import Exported, as_graphs, find_symbols
from loopfuse.identifiers import identifiers
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.nodes import is_strided
from loopfuse.lowering.symbols import Names
from loopfuse.lowering.torch_internals import disable_autocast, pytree, storage_identity
from loopfuse.options import Options
from loopfuse.pipeline import Pipeline
from loopfuse.runtime import operands, toolchain
from loopfuse.runtime.modules import execute
from loopfuse.size_one import DynamicDims, SizeOneCases, TracingError, find_size_one_cases
from loopfuse.size_probe import Source


def freeze(
    module: nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Callable[..., Any]:
    """`module` in eval mode, with a copy of its weights as they are now.

    `dynamic_shapes` is as for `torch.export.export`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {type(module).__name__}")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    # Export would take one tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, (args, dict(example_kwargs or {}))
    )
    leaves, structure = pytree.tree_flatten((args, kwargs))
    constants = _ConstantPool()

    def build_arguments(tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        return structure.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])

    def call_module(tensors: Sequence[torch.Tensor]) -> Any:
        own_args, own_kwargs = build_arguments(tensors)
        return module(*own_args, **own_kwargs)

    def freeze_variant(tensors: list[torch.Tensor], dynamic_dims: DynamicDims) -> _Variant:
        shapes = torch.export.ShapesCollection()
        for tensor, dims in zip(tensors, dynamic_dims, strict=True):
            shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
        try:
            program = torch.export.export(module, *build_arguments(tensors), dynamic_shapes=shapes)
        except Exception as error:
            raise TracingError from error
        variant = as_graphs(program, Options(), admits_size_one=False)
        return _Variant(variant, _caller(variant, _folded(variant, constants), SizeOneCases()))

    with _evaluating(module), torch.no_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        exported = as_graphs(program, Options())
        run = _folded(exported, constants)
        source = Source(module, call_module, list(filter(torch.is_tensor, leaves)))
        return _caller(exported, run, find_size_one_cases(exported, source, freeze_variant))


class _Variant(NamedTuple):
    exported: Exported
    call: Callable[..., Any]


class _ConstantPool:
    """The tensors that a frozen module owns. Its graphs share state, and any equal constants."""

    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._computed: dict[object, list[torch.Tensor]] = defaultdict(list)

    def copy_state(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` in this pool's one copy of its storage, which is the module's."""
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages[storage] = storage.clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(self._storages[storage], *layout)

    def find_equal(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an earlier graph's constant with the bits of `tensor`, or else `tensor`."""

        def view_bytes(x: torch.Tensor) -> torch.Tensor:
            return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())

        candidates = self._computed[_describe_layout(tensor)]
        return next((x for x in candidates if view_bytes(x).equal(view_bytes(tensor))), tensor)

    def add_computed(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._computed[_describe_layout(tensor)].append(tensor)


def _describe_layout(x: torch.Tensor) -> object:
    return x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _folded(exported: Exported, pool: _ConstantPool) -> Run:
    pipeline = Pipeline(exported.forward, Options())
    graph = replace(pipeline.lower(), trusts_inputs=False)
    pairs = zip(graph.inputs, exported.tensors, strict=True)
    state = {value: each.state.detach() for value, each in pairs if each.state is not None}
    split = split_constants(graph, list(state), lambda t: panel_width(t, toolchain.processor()))
    results = pipeline.build(split.setup)(list(state.values()))

    originals = [*state.values(), *graph.constants.values()]
    module_storages = {storage_identity(x) for x in originals if is_strided(x)}

    def own_result(x: object) -> object:
        if not is_strided(x):
            return x.clone() if isinstance(x, torch.Tensor) else x
        is_state = storage_identity(x) in module_storages
        return pool.copy_state(x) if is_state else pool.find_equal(x)

    constants = dict(zip(split.kept, map(own_result, results), strict=True))
    pairs_kept = zip(results, constants.values(), strict=True)
    pool.add_computed(
        result for result, kept in pairs_kept if result is kept and is_strided(result)
    )
    return pipeline.build(replace(split.main, constants=constants))


def _caller(exported: Exported, run: Run, size_one: SizeOneCases[_Variant]) -> Callable[..., Any]:
    """Checks the arguments and flattens them, in code that is written out for this signature."""
    arguments, results = exported.program.call_spec.in_spec, exported.program.call_spec.out_spec
    given = {f"leaf{at}": x for at, x in enumerate(x for x in exported.inputs if x.state is None)}
    tensors = {name: each for name, each in given.items() if isinstance(each.traced, torch.Tensor)}
    leaves = f"[{', '.join(given)}]"
    symbols, labels = find_symbols(exported.given_tensors), [x.name for x in tensors.values()]
    size_names = identifiers(f"{labels[index]}_size{dim}" for index, dim in symbols.values())
    names = Names((), dict(zip(symbols, size_names, strict=True)))
    variants = {f"_variant{index}": each for index, each in enumerate(size_one.variants)}
    variant_names = {id(each): name for name, each in variants.items()}
    example_args, example_kwargs = pytree.tree_unflatten(
        [x.name for x in given.values()], arguments
    )

    def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        ordered = {key: kwargs[key] for key in example_kwargs if key in kwargs} | kwargs
        found, structure = pytree.tree_flatten((args, ordered))
        if structure != arguments:
            raise TypeError(
                f"the frozen module takes the arguments {example_args} and the keywords "
                f"{list(example_kwargs)}, but got {len(args)} arguments and {list(kwargs)}"
            )
        return found

    def check_constant(name: str, value: object) -> None:
        label, frozen = given[name].name, given[name].traced
        if type(value) is not type(frozen) or repr(value) != repr(frozen):  # NaN, and -0.0
            raise ValueError(f"{label} was frozen as {frozen!r}, but it is now {value!r}")

    lines = Lines("    ")
    with lines.block("def frozen(*args, **kwargs):"):
        if not example_kwargs and all(isinstance(each, str) for each in example_args):
            lines.add(
                f"{leaves} = flatten(args, kwargs) if kwargs or len(args) != {len(given)} else args"
            )
        else:
            lines.add(f"{leaves} = flatten(args, kwargs)")
        for name in given.keys() - tensors.keys():
            lines.add(f"check_constant({name!r}, {name})")
        inputs = [input_checks.Checked(name, x.name, x) for name, x in tensors.items()]
        format_call = lambda variant: f"{variant_names[id(variant)]}(*args, **kwargs)"
        input_checks.print_checks(lines, inputs, names, size_one, format_call)
        for name in (name for name, each in tensors.items() if each.is_mutated):
            lines.add(f"torch.autograd.graph.increment_version({name})")
        call = f"run([{', '.join(tensors)}])"
        lines.add(f"return {call}[0]" if results.is_leaf() else f"return unflatten({call})")
    scope = {"torch": torch, "math": math, "flatten": flatten, "check_constant": check_constant}
    scope |= {"run": _without_modes(run), "unflatten": results.unflatten}
    scope |= {f"_{function.__name__}": function for function in operands.INPUT_CHECKS}
    scope |= {name: variant.call for name, variant in variants.items()}
    frozen: Callable[..., Any] = execute(input_checks.REFUSE + str(lines), scope)["frozen"]
    return frozen


def _without_modes(run: Run) -> Run:
    """Calls to ATen would heed the caller's grad mode and autocast. Kernels do not."""
    if getattr(run, "calls_nothing", False):
        return run

    def plain(args: list[Any]) -> Sequence[Any]:
        with torch.no_grad(), disable_autocast():
            return run(args)

    return plain
