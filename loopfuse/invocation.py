"""A source with example inputs, to explain or to time from the command line."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from loopfuse import timing
from loopfuse.errors import UsageError
from loopfuse.generator.signature import Signature
from loopfuse.generator.sources import Source, resolve, signature_for
from loopfuse.lowering.torch_internals import BackendCompilerFailed, mark_dynamic, pytree
from loopfuse.report.explain import explain
from loopfuse.report.report import Report


@dataclass(frozen=True)
class Measurement:
    first_seconds: float
    microseconds: float
    difference: float
    """From eager, over the largest magnitude of each result."""


@dataclass(frozen=True)
class Invocation:
    source: Source
    signature: Signature
    device: str
    backward: bool

    @staticmethod
    def of(source: str, inputs: Sequence[str], device: str, backward: bool) -> "Invocation":
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError("PyTorch sees no GPU. `loopfuse doctor` may say why")
        found = resolve(source)
        signature = signature_for(found, inputs)
        found.try_eagerly(signature)
        return Invocation(found, signature, device, backward)

    def is_defined_in(self, path: Path) -> bool:
        return f"{self.source.locator}:".startswith(f"{path.resolve()}:")

    def _function(self) -> Callable[..., Any]:
        function = self.source.function
        return function.to(self.device) if isinstance(function, torch.nn.Module) else function

    def _tensors(self) -> list[torch.Tensor]:
        tensors = [
            x.to(self.device, copy=x is spec.given)
            for x, spec in zip(
                self.signature.examples(self.device), self.signature.specs, strict=True
            )
        ]
        return [x.requires_grad_(self.backward and x.is_floating_point()) for x in tensors]

    def explain(self, profile: bool, options: Mapping[str, object]) -> Report:
        tensors, function = self._tensors(), self._function()
        for tensor, spec in zip(tensors, self.signature.specs, strict=True):
            mark_dynamic(
                tensor, [at for at, size in enumerate(spec.shape) if isinstance(size, str)]
            )
        args, kwargs = self.signature.arguments(tensors)
        with torch.set_grad_enabled(self.backward):
            report = explain(_callable(function, kwargs), *args, profile=profile, options=options)
        return replace(report, name=self.source.name)

    def compare(self, warn: Callable[[str], object]) -> dict[str, Measurement]:
        """Inductor is left out, with a warning, if it cannot compile the source."""
        calls, firsts, results = {}, {}, {}
        with torch.set_grad_enabled(self.backward):
            for name in ("eager", "inductor", "loopfuse"):
                call = self._call(name)
                torch.manual_seed(0)
                start = time.perf_counter()
                try:
                    results[name] = [x.detach().clone() for x in call()]
                except BackendCompilerFailed as error:
                    if name != "inductor":
                        raise
                    warn(f"Inductor could not compile it: {error.inner_exception}")
                    continue
                calls[name], firsts[name] = call, time.perf_counter() - start
            times = timing.time_in_turn(calls, self.device)
        return {
            n: Measurement(firsts[n], times[n], _difference(results[n], results["eager"]))
            for n in calls
        }

    def _call(self, backend: str) -> Callable[[], list[torch.Tensor]]:
        function, tensors = self._function(), self._tensors()
        parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        leaves = [x for x in (*tensors, *parameters) if x.requires_grad]
        args, kwargs = self.signature.arguments(tensors)
        if backend != "eager":
            function = torch.compile(function, backend=backend, dynamic=False)

        def call() -> list[torch.Tensor]:
            returned = function(*args, **kwargs)
            results = [returned] if torch.is_tensor(returned) else pytree.tree_leaves(returned)
            results = [x for x in results if torch.is_tensor(x)]
            if self.backward and (roots := [x for x in results if x.requires_grad]):
                results = [
                    *results,
                    *torch.autograd.grad(
                        roots, leaves, [x.detach() for x in roots], materialize_grads=True
                    ),
                ]
            return results

        return call


def _callable(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Its keywords may have the names of `explain`'s own."""
    return functools.partial(function, **kwargs) if kwargs else function


def _difference(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    worst = 0.0
    for x, y in zip(got, want, strict=True):
        x, y = (each.to(torch.promote_types(each.dtype, torch.float64)) for each in (x, y))
        if y.numel():
            gap = torch.where((x == y) | (x.isnan() & y.isnan()), 0, (x - y).abs()).nan_to_num(
                torch.inf
            )
            worst = max(worst, float(gap.max() / y.abs().nan_to_num(0, 0).max().clamp(1e-300)))
    return worst
