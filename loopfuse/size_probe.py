"""Whether an exported graph is right at given sizes: ATen runs it, beside its source."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from loopfuse.compiler.graph import leaves_of
from loopfuse.exporting import Exported
from loopfuse.lowering.nodes import is_random, name_of
from loopfuse.lowering.torch_internals import aten, pytree
from loopfuse.side_effects import undo_side_effects

Point = Mapping[sympy.Symbol, int]
"""A value for each size symbol of the inputs."""


@dataclass(frozen=True)
class Source:
    """The program that was exported."""

    owner: object
    """The module or function, whose state a probe must leave as it was."""
    call: Callable[[Sequence[torch.Tensor]], Any]
    """It takes the caller's tensors."""
    examples: Sequence[torch.Tensor]


def evaluate_size(size: Any, point: Point) -> Any:
    """Return the value of `size` at `point`, or None if it depends on data."""
    if not isinstance(size, torch.SymInt):
        return size
    value = size.node.expr.xreplace({symbol: sympy.Integer(n) for symbol, n in point.items()})
    return int(value) if value.is_number else None


class _CallRecorder(torch.overrides.TorchFunctionMode):
    """Lists the functions that the source calls, with the arguments that sizes cannot be."""

    def __init__(self) -> None:
        self.calls: list[object] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = leaves_of([args, kwargs or {}])
        self.calls.append((function, [x for x in leaves if isinstance(x, bool | str | None)]))
        return function(*args, **(kwargs or {}))


class _ShapeMismatch(Exception):
    pass


class _CheckingInterpreter(fx.Interpreter):
    """Raises if a node's real sizes are not those that its symbolic ones evaluate to."""

    def __init__(self, module: fx.GraphModule, point: Point) -> None:
        super().__init__(module)
        self.point = point

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if name_of(target) in ("slice", "slice_scatter"):  # lowering takes its start to be inside
            x, dim, start = args[0], *(*args[1 + (name_of(target) != "slice") :], 0, 0)[:2]
            if (start or 0) < -x.size(dim):
                raise _ShapeMismatch
        is_view = target in (aten.view.default, aten._unsafe_view.default)
        return (aten.reshape if is_view else target)(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function":
            for actual, traced in zip(
                leaves_of(result), leaves_of(node.meta.get("val")), strict=False
            ):
                if torch.is_tensor(actual) and torch.is_tensor(traced):
                    self._check_sizes(actual.shape, traced.shape)
                elif isinstance(traced, torch.SymInt):
                    self._check_sizes([actual], [traced])
        return result

    def _check_sizes(self, actual: Sequence[Any], traced: Sequence[Any]) -> None:
        expected = [evaluate_size(size, self.point) for size in traced]
        if len(actual) != len(expected) or any(
            size not in (None, other) for size, other in zip(expected, actual, strict=True)
        ):
            raise _ShapeMismatch


class Probe:
    def __init__(self, exported: Exported, source: Source) -> None:
        self._exported, self._source = exported, source
        self._given = [each.traced for each in exported.tensors if each.state is None]

    @functools.cached_property
    def _example_calls(self) -> list[object] | None:
        """None if the source has `torch.cond`, whose calls cannot be recorded, or runs on a GPU,
        where an index that is out of bounds makes every later call fail."""
        if not all(each.traced.is_cpu for each in self._exported.tensors):
            return None
        if any(isinstance(x, fx.GraphModule) for x in self._exported.forward.children()):
            return None
        with contextlib.suppress(Exception):
            return self._run_source([x.detach().clone() for x in self._source.examples])[1]
        return None

    def is_graph_right(self, point: Point) -> bool:
        """Return whether the graph agrees with the source at `point`, or raise its error."""
        if self._example_calls is None:
            return False
        outcomes: list[Any] = []
        for values in self._draw_values(point):
            try:
                expected, calls = self._run_source(self.build_inputs(point, values))
            except Exception as error:  # the values may be at fault, and not the sizes
                outcomes.append(error)
                continue
            outcomes.insert(0, (values, expected, calls))
            if not any(x.isnan().any() for x in expected if torch.is_tensor(x)):
                break
        if isinstance(outcomes[0], Exception):
            raise outcomes[-1]
        values, expected, calls = outcomes[0]
        try:
            actual = self._run_graphs(self.build_inputs(point, values), point)
        except Exception:  # ATen or `_CheckingInterpreter` rejects these sizes
            return False
        has_random_values = any(map(is_random, self._exported.forward.graph.nodes))
        return (
            calls == self._example_calls
            and len(actual) == len(expected)
            and all(map(functools.partial(_is_close, has_random_values), actual, expected))
        )

    def build_inputs(
        self, point: Point, values: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """Return the caller's tensors at `point`: the leading `values`, or examples, of each."""
        inputs = []
        for traced, source in zip(self._given, values or self._source.examples, strict=True):
            shape, strides = (
                [evaluate_size(n, point) for n in sizes]
                for sizes in (traced.shape, traced.stride())
            )
            tensor = torch.empty_strided(shape, strides, dtype=source.dtype, device=source.device)
            once = tuple(slice(n if step else 1) for n, step in zip(shape, strides, strict=True))
            tensor[once].copy_(source.detach()[once])
            inputs.append(tensor)
        return inputs

    def _draw_values(self, point: Point) -> Iterator[list[torch.Tensor]]:
        """Random values come first: equal ones would hide a difference. Zeros are valid indices."""
        examples, generator = self.build_inputs(point), torch.Generator().manual_seed(0)
        for sample in torch.randn, torch.rand:
            yield [
                sample(x.shape, generator=generator).to(x) if x.is_floating_point() else x
                for x in examples
            ]
        yield examples
        yield [x if x.is_floating_point() else torch.zeros_like(x) for x in examples]

    def _run_source(self, inputs: list[torch.Tensor]) -> tuple[list[Any], list[object]]:
        """Return the results, the inputs afterwards and their gradients; and the calls made."""
        pairs = zip(inputs, self._given, strict=True)
        leaves = [x.requires_grad_() for x, traced in pairs if traced.requires_grad]
        is_differentiable = self._exported.backward is not None
        with undo_side_effects(self._source.owner), torch.set_grad_enabled(is_differentiable):
            with _CallRecorder() as recorder:
                results = pytree.tree_leaves(self._source.call(inputs))
            roots = [x for x in results if getattr(x, "requires_grad", False)]
            gradients: Sequence[Any] = ()
            if roots and leaves:
                seeds = list(map(_build_gradient, roots))
                gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
            observed = [*results, *inputs, *gradients]
            return pytree.tree_map_only(torch.Tensor, torch.clone, observed), recorder.calls

    @torch.no_grad()
    def _run_graphs(self, inputs: list[torch.Tensor], point: Point) -> list[Any]:
        exported, given, count = self._exported, iter(inputs), len(self._exported.differentiable)
        arguments = [next(given) if x.state is None else x.state for x in exported.tensors]
        with undo_side_effects(None):
            results = _CheckingInterpreter(exported.forward, point).run(*arguments)
            observed = [*results[:count], *inputs]
            if exported.backward:
                returned: Any = exported.forward.graph.output_node().args[0]
                saved = {n.name: x for n, x in zip(returned[count:], results[count:], strict=True)}
                roots = itertools.compress(results, exported.differentiable)
                arguments = [
                    saved[node.name] if node.name in saved else _build_gradient(next(roots))
                    for node in exported.backward.graph.find_nodes(op="placeholder")
                ]
                gradients = _CheckingInterpreter(exported.backward, point).run(*arguments)
                observed += [
                    gradient
                    for gradient, each in zip(gradients, exported.tensors, strict=True)
                    if each.state is None and each.traced.requires_grad
                ]
            copies: list[Any] = pytree.tree_map_only(torch.Tensor, torch.clone, observed)
            return copies


def _build_gradient(result: torch.Tensor) -> torch.Tensor:
    return torch.arange(result.numel()).cos().view(result.shape).to(result)


def _is_close(has_random_values: bool, actual: Any, expected: Any) -> bool:
    """Half of the digits must agree. A false alarm only costs a graph for these sizes."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if has_random_values or not actual.numel():
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    precision = torch.finfo(expected.dtype).eps ** 0.5
    actual, expected = (
        x.to(torch.cdouble if x.is_complex() else torch.double) for x in (actual, expected)
    )
    tolerance = precision * max(expected.abs().nan_to_num(0, 0).max().item(), precision)
    return torch.allclose(actual, expected, 0, tolerance, equal_nan=True)
