"""The walk over an FX graph, which hands each operator to its lowering or else to ATen."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.graph import (
    Graph,
    coordinates,
    leaves_of,
    values_in,
)
from loopfuse.compiler.index import ZERO
from loopfuse.lowering import (  # noqa: F401  (importing a family registers its lowerings)
    activations,
    assembly,
    assertions,
    attention,
    complex_numbers,
    control_flow,
    convolution,
    division,
    embedding_bags,
    factories,
    float_bits,
    indexing,
    matmul,
    packed,
    padding,
    pointwise,
    pooling,
    random,
    reductions,
    scans,
    scatters,
    searching,
    special,
    views,
)
from loopfuse.lowering.builder import LOWERINGS, Builder, Settings
from loopfuse.lowering.dtype_rules import CHECKED_OPERATORS, find_dtype_problem
from loopfuse.lowering.externs import call_aten
from loopfuse.lowering.libraries import NO_LOWERING
from loopfuse.lowering.nodes import attribute_of, is_strided, mutated_arguments, name_of, restrides
from loopfuse.lowering.origins import origin_of
from loopfuse.lowering.sizes import SizeConverter
from loopfuse.lowering.symbols import SYMBOLIC, Names, Pin, defined_by, measurements
from loopfuse.lowering.tensor import DTYPES, Tensor, Unsupported, obstacle, on_host
from loopfuse.lowering.torch_internals import (
    aten,
    schema_of,
    storage_identity,
)

_LAZY_VIEWS: dict[object, Callable[[ir.Node], ir.Node]] = {
    aten._conj.default: complex_numbers.conjugate,
    aten._neg_view.default: lambda x: ir.cast(-ir.cast(x, x.dtype.arithmetic), x.dtype),
}
"""Views that only set a flag on a tensor, and what they mean for its elements."""

CompileBranch = Callable[[fx.GraphModule], control_flow.Run]


def lower(
    module: fx.GraphModule,
    settings: Settings,
    compile_branch: CompileBranch,
    pins: Sequence[Pin],
    names: Names,
) -> Graph:
    sizes = SizeConverter({pin.symbol: pin.size for pin in pins}, names.symbols)
    return _Walker(module, sizes, settings, compile_branch).run(names.inputs)


def _exposed_storages(nodes: Sequence[fx.Node]) -> Counter[int]:
    """The traced storages that a graph returns or mutates, and how many tensors share each."""

    def storages(sources: object) -> list[int]:
        traced = [node.meta.get("val") for node in leaves_of(sources) if isinstance(node, fx.Node)]
        return [storage_identity(x) for x in leaves_of(traced) if is_strided(x)]

    counts = Counter(storages([nodes[-1].all_input_nodes, *map(mutated_arguments, nodes)]))
    given = storages([node for node in nodes if node.op in ("placeholder", "get_attr")])
    counts.update(counts.keys() & given)
    return counts


class _Walker:
    def __init__(
        self,
        module: fx.GraphModule,
        sizes: SizeConverter,
        settings: Settings,
        compile_branch: CompileBranch,
    ) -> None:
        self.module, self.compile_branch = module, compile_branch
        self.nodes = list(module.graph.nodes)
        exact = any(map(restrides, self.nodes))
        self.builder = Builder(sizes, settings, exact, _exposed_storages(self.nodes))
        self.lowered: dict[fx.Node, Any] = {}
        self.known_symbols: set[str] = set()
        self.constants: dict[Value, object] = {}
        self.write_backs: list[tuple[Tensor, Tensor, fx.Node]] = []
        self.may_defer_writes = not any(
            mutated_arguments(node) and not self._is_write_back(node) for node in self.nodes
        )
        self.builder.calls_mutating_operators = not self.may_defer_writes

    def run(self, names: Sequence[str]) -> Graph:
        nodes = [node for node in self.nodes if node.op == "placeholder"]
        placeholders = dict(
            zip(names or map("arg{}".format, range(len(nodes))), nodes, strict=True)
        )
        symbols = self._declare_symbols(placeholders)
        inputs = [self._input(node, name) for name, node in placeholders.items()]
        for node in self.nodes:
            if node.op == "get_attr":
                self.lowered[node] = self._constant(node)
            elif node.op == "call_function":
                self.lowered[node] = self._call(node)
        traced_as: dict[Value, str] = {}
        for node, lowered in self.lowered.items():
            if isinstance(whole := on_host(lowered), Value):
                traced_as.setdefault(whole, node.name)
        for target, source, node in self.write_backs:
            self.builder.origin = origin_of(node)
            written = replace(target.buffer, name=self.builder.fresh(), overwrites=target.buffer)
            position, traced_as[written] = coordinates(target.shape), node.name
            self.builder.define(written, self.builder.read(source, position, target.dtype))
        outputs = on_host(self._arguments(self.nodes[-1].args[0]))
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        steps, hints = tuple(self.builder.steps), self.builder.sizes.hints
        graph = Graph(tuple(inputs), self.constants, symbols, steps, tuple(outputs), hints)
        return replace(graph, traced_as=traced_as)

    def _declare_symbols(self, placeholders: dict[str, fx.Node]) -> dict[str, str]:
        traced = {name: node.meta.get("val") for name, node in placeholders.items()}
        symbols: dict[str, str] = {}
        for name in sorted(traced, key=lambda name: isinstance(traced[name], torch.Tensor)):
            for size, source in measurements(traced[name], name):
                if symbol := self.builder.sizes.declare(size):
                    symbols.setdefault(symbol, source)
                    self.known_symbols.add(str(size.node.expr))
        return symbols

    def _input(self, node: fx.Node, name: str) -> Value:
        lowered = self.lowered[node] = self.builder.held(node.meta.get("val"), name)
        value = lowered.buffer if isinstance(lowered, Tensor) else lowered
        if isinstance(node.meta.get("val"), SYMBOLIC):
            value = Value(name)
        assert isinstance(value, Value)
        return value

    def _constant(self, node: fx.Node) -> Any:
        constant = attribute_of(node, self.module)
        lowered = self.builder.held(node.meta.get("val", constant))
        if isinstance(constant, fx.GraphModule):
            if all(user.target in control_flow.ON_HOST for user in node.users):
                constant = self.compile_branch(constant)
        self.constants[on_host(lowered)] = constant
        return lowered

    def _arguments(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, self.lowered.__getitem__)

    def _call(self, node: fx.Node) -> Any:
        builder, traced = self.builder, node.meta.get("val")
        if node.target is operator.getitem:
            container, key = self._arguments(node.args)
            if isinstance(container, list | tuple | dict):
                return container[key]
        if not (symbols := defined_by(node, self.known_symbols)):
            if isinstance(traced, SYMBOLIC):
                return builder.sizes.scalar(traced)
            if isinstance(traced, bool | int | float) and not node.is_impure():
                return traced
        builder.traced, builder.origin = traced, origin_of(node)
        first_step, known, seeds = len(builder.steps), len(builder.computed), dict(builder.seeds)
        self.known_symbols.update(symbols)
        try:
            if symbols:
                raise Unsupported("the size of its result depends on data")
            return self._with_traced(self._lowered(node), traced)
        except Unsupported as reason:
            del builder.steps[first_step:]
            while len(builder.computed) > known:
                builder.computed.popitem()
            builder.seeds = seeds
            return call_aten(builder, node, self._arguments, str(reason), symbols)

    def _lowered(self, node: fx.Node) -> Any:
        builder, inputs = self.builder, node.args
        target: Any = node.target
        builder.use_keys(None)
        if target is random.with_keys:
            builder.use_keys(self._arguments(inputs[0]))
            target, inputs = inputs[1], inputs[2:]
        is_write_back = self.may_defer_writes and self._is_write_back(node)
        if not is_write_back and (target not in LOWERINGS or mutated_arguments(node)):
            raise Unsupported(NO_LOWERING)
        if name_of(target) in CHECKED_OPERATORS:
            traced: Any = fx.node.map_arg((inputs, node.kwargs), lambda x: x.meta.get("val"))
            if problem := find_dtype_problem(target, *traced):
                raise Unsupported(problem)
        operands: Any = fx.node.map_arg((inputs, node.kwargs), self._operand)
        args, kwargs = operands
        results = self._checked_results(name_of(target), operands, schema_of(target))
        if results and all(ZERO in builder.sizes.indices(x.shape) for x in results):
            if builder.keeps_storage_exact and getattr(target, "is_view", False):
                raise Unsupported("it is an empty view")
            if is_write_back:
                return args[0]
            empties = [builder.empty(result) for result in results]
            return empties if isinstance(builder.traced, list | tuple) else empties[0]
        if is_write_back:
            return self._write_back(node, *args[:2])
        builder.may_overwrite = self._overwritable(node)
        builder.feeds_aten = any(u.op != "output" and u.target not in LOWERINGS for u in node.users)
        builder.used_results = {
            int(str(user.args[1]))
            for user in node.users
            if user.target is operator.getitem and user.users
        }
        return LOWERINGS[target](builder, *args, **kwargs)

    def _operand(self, source: fx.Node) -> Any:
        """A lazily conjugated or negated tensor is worked out for the lowerings that read it."""
        lowered, traced = self.lowered[source], source.meta.get("val")
        if type(lowered) is Value and is_strided(traced):
            base, meaning = None, _LAZY_VIEWS.get(source.target, complex_numbers.conjugate)
            if source.target in _LAZY_VIEWS:
                assert isinstance(source.args[0], fx.Node)
                base = self._operand(source.args[0])
            elif traced.is_conj() and not obstacle(traced.conj()):
                base = self.builder.held(traced.conj(), may_alias=(lowered,))
                self.builder.call(torch.conj, [lowered], "it clears a flag", base.buffer)
            if base:
                value = meaning(base.read(coordinates(base.shape)))
                return replace(self.builder.temporary(base.shape, value), traced=traced)
        if type(lowered) is Value:
            reason = obstacle(traced) if isinstance(traced, torch.Tensor) else None
            raise Unsupported(reason or "tracing says nothing of an operand")
        return lowered

    def _checked_results(self, name: str, arguments: object, schema: Any) -> list[torch.Tensor]:
        """The traced results, unless the operator's lowering cannot make them."""
        results = [x for x in leaves_of(self.builder.traced) if isinstance(x, torch.Tensor)]
        if reason := next(filter(None, map(obstacle, results)), None):
            raise Unsupported(reason)
        if self.builder.traced is None and schema.returns:
            raise Unsupported("tracing says nothing of its result")
        dtypes = {x.dtype for x in leaves_of(arguments) if isinstance(x, Tensor)}
        packed.check(name, dtypes | {DTYPES[result.dtype] for result in results})
        return results

    def _with_traced(self, lowered: Any, traced: Any) -> Any:
        if isinstance(lowered, list | tuple):
            return [self._with_traced(*pair) for pair in zip(lowered, traced, strict=True)]
        if not isinstance(lowered, Tensor) or lowered.traced is traced:
            return lowered
        strides = self.builder.sizes.indices(traced.stride())
        return replace(lowered, traced=traced, view_strides=strides)

    @staticmethod
    def _is_write_back(node: fx.Node) -> bool:
        """AOTAutograd ends a functional graph with a `copy_` into each mutated input."""
        return (
            node.target is aten.copy_.default
            and isinstance(target := node.args[0], fx.Node)
            and target.op == "placeholder"
            and all(user.op == "output" for user in node.users)
        )

    def _write_back(self, node: fx.Node, target: Tensor, source: Tensor) -> Tensor:
        if self.builder.slack(target.buffer) < 0 or source.device != target.device:
            raise Unsupported("it copies between devices, or into overlapping elements")
        if source.buffer.storage is not target.buffer or source.buffer is target.buffer:
            self.write_backs.append((target, source, node))
        return target

    def _overwritable(self, node: fx.Node) -> Buffer | None:
        """An input that the result is copied into, or a scatter's result that has no other use."""
        base = node.args[0] if node.args else None
        tensor = self.lowered[base] if isinstance(base, fx.Node) else None
        if not (isinstance(base, fx.Node) and isinstance(tensor, Tensor) and self.may_defer_writes):
            return None
        buffer, others = tensor.buffer, [user for user in base.users if user is not node]
        if others:
            is_copied_back = self._is_write_back(others[0]) and others[0].args[:2] == (base, node)
            if len(others) > 1 or not is_copied_back:
                return None
        elif tensor.view_strides is not None or not buffer.overwrites:
            return None
        operands = on_host(self._arguments(node.args[1:]))
        return None if buffer in values_in(operands) else buffer
