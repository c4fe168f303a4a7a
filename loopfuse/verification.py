"""`options={"verify": True}`: each kernel beside the operators that it replaced, on real data.

The operators start from the values that the kernel really read, so an earlier kernel's rounding
is not held against a later one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from loopfuse.compiler.buffer import Value
from loopfuse.compiler.fuse import Fused
from loopfuse.compiler.graph import CallKind, Extern
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.writer import kernel_name
from loopfuse.errors import VerificationError
from loopfuse.lowering.nodes import is_random, mutated_arguments
from loopfuse.lowering.origins import origin_of
from loopfuse.lowering.torch_internals import aten, pytree

ULPS, LEAST_TOLERANCE = 8, 2e-5
"""Of a result's largest magnitude. Beyond both, float64 decides which side is off."""

_RANDOM = object()
"""Stands for whatever is computed from numbers that a kernel drew."""


def with_checks(fused: Fused, module: fx.GraphModule) -> Fused:
    graph, nodes = fused.graph, {node.name: node for node in module.graph.nodes}
    reference, inputs = Value("reference"), module.graph.find_nodes(op="placeholder")

    def call(function: Any, *args: object, result: Value | None = None) -> Extern:
        unpacked = ((result, ""),) if result else ()
        return Extern(
            function, args, {}, unpacked, (), CallKind.HOST, "it verifies", is_ordered=True
        )

    def after(values: Sequence[Value], kernel: str) -> list[Extern]:
        known = {nodes[graph.traced_as[v]]: v for v in values if v in graph.traced_as}
        return [call(_Reference.meet, reference, kernel, known)] * bool(known)

    given = dict(zip(inputs, graph.inputs, strict=True))
    steps: list[Extern | tuple[Kernel, ...]] = [call(_Reference, module, given, result=reference)]
    for step in fused.steps:
        steps.append(step)
        if isinstance(step, Extern):
            steps += after(step.results, "")
        for kernel in () if isinstance(step, Extern) else step:
            stored = [store.buffer.parts_of or store.buffer for store in kernel.stores]
            steps += after(stored, kernel_name(kernel))
    return replace(fused, steps=tuple(steps))


class _Reference:
    """The traced graph, run by ATen as far as it is asked to."""

    def __init__(self, module: fx.GraphModule, inputs: dict[fx.Node, Any]) -> None:
        self.interpreter = fx.Interpreter(module)
        self.values = {node: _copy(value) for node, value in inputs.items()}

    def meet(self, kernel: str, results: dict[fx.Node, Any]) -> None:
        """Checks a kernel's results, or takes a library's as they are."""
        if kernel:  # it may have stored a value as it was before being widened
            results = {node: got.to(node.meta["val"].dtype) for node, got in results.items()}
        for node, got in results.items() if kernel else ():
            want = self.evaluate(node, widens=False)
            if want is not _RANDOM and (wrong := _mismatches(got, want)).any():
                if got.is_floating_point() and self._is_as_close(got, want, node, wrong):
                    continue
                at, origin = tuple(wrong.nonzero()[0].tolist()), origin_of(node)
                raise VerificationError(
                    f"the kernel {kernel} differs from eager in {int(wrong.sum())} of the "
                    f"{wrong.numel()} elements of {origin.operator}'s result. At {list(at)} it "
                    f"gives {got[at].item()} for {want[at].item()}.\n"
                    f"  at {origin.file}, line {origin.line}: {origin.text}"
                )
        self.values |= {node: _copy(value) for node, value in results.items()}

    def _is_as_close(self, got: Any, want: Any, node: fx.Node, wrong: torch.Tensor) -> bool:
        exact = self.evaluate(node, widens=True)
        ours, eagers = ((x.double() - exact).abs() for x in (got, want))
        return bool((ours[wrong] <= 2 * eagers.nan_to_num(0, 0).max()).all())

    def evaluate(self, root: fx.Node, widens: bool) -> Any:
        def widened(x: Any) -> Any:
            dtype = getattr(x, "dtype", x)
            if not (widens and isinstance(dtype, torch.dtype) and dtype.is_floating_point):
                return x
            return torch.float64 if x is dtype else x.double()

        found: dict[fx.Node, Any] = {}
        waiting = [root]
        while waiting:
            node = waiting[-1]
            if node in self.values and node is not root:
                found[waiting.pop()] = widened(self.values[node])
            elif missing := [each for each in node.all_input_nodes if each not in found]:
                waiting += missing
            elif waiting.pop() not in found:
                written = pytree.tree_leaves(mutated_arguments(node))
                operands = {
                    n: _copy(found[n]) if n in written else found[n] for n in node.all_input_nodes
                }
                arguments = fx.node.map_arg((node.args, node.kwargs), operands.__getitem__)
                found[node] = self._run(
                    node, *pytree.tree_map_only(torch.dtype, widened, arguments)
                )
        return found[root]

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        draws = is_random(node)
        draws |= getattr(node.target, "__name__", "") in ("with_keys", "empty.memory_format")
        if draws or any(x is _RANDOM for x in pytree.tree_leaves((args, kwargs))):
            return _RANDOM
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        return getattr(self.interpreter, node.op)(
            aten.reshape if is_view else node.target, args, kwargs
        )


def _copy(value: Any) -> Any:
    """Later kernels may overwrite it."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _mismatches(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not (want.is_floating_point() or want.is_complex()) or not want.numel():
        return got != want
    relative = max(
        ULPS * torch.finfo(want.dtype).eps,
        LEAST_TOLERANCE * (want.dtype.to_real().itemsize < 8),
        1e-13,
    )
    got, want = (x.to(torch.cdouble if x.is_complex() else torch.double) for x in (got, want))
    room = relative * want.abs().nan_to_num(0, 0).max().item()
    return ~torch.isclose(got, want, 0, room, equal_nan=True)
