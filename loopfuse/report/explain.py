"""`loopfuse.explain`."""

import contextlib
import functools
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from loopfuse import timing
from loopfuse.backend import backend
from loopfuse.lowering.torch_internals import preserve_versions, pytree
from loopfuse.recording import record
from loopfuse.report.facts import Step
from loopfuse.report.report import Report
from loopfuse.tracing_events import new_breaks, new_recompiles

PROFILED_CALLS = 10


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    profile: bool = False,
    dynamic: bool | None = None,
    options: Mapping[str, object] | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles and calls `function`, with its backward pass if it has one, and reports on that.

    The tensors that it writes to, and the random state, are then put back. Like Dynamo's own
    `explain`, it resets Dynamo, so functions that were compiled before are traced again.
    """
    if not callable(function):
        raise TypeError(f"explain takes a function or a module, not {type(function).__name__}")
    function = getattr(function, "_orig_mod", function)
    keeper = _Keeper()

    def keeping_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = backend(module, inputs, options=options)

        def run(*tensors: Any) -> Any:
            keeper.keep(tensors)
            return compiled(*tensors)

        return run

    def call() -> None:
        results = [x for x in pytree.tree_leaves(compiled(*args, **kwargs)) if torch.is_tensor(x)]
        roots = [x for x in results if x.grad_fn and id(x) not in keeper.originals]
        leaves = [x for x, _ in keeper.originals.values() if x.requires_grad and x.is_leaf]
        if roots and leaves:
            torch.autograd.grad(roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True)

    def copied(x: torch.Tensor) -> torch.Tensor:
        """So that its backward pass stops here, and frees none of the caller's."""
        return x if x.is_leaf else x.detach().requires_grad_()

    args, kwargs = pytree.tree_map_only(torch.Tensor, copied, (args, kwargs))
    owner = getattr(function, "__self__", function)
    torch.compiler.reset()
    new_breaks(), new_recompiles()
    try:
        with keeper, _same_random_state():
            keeper.keep([args, kwargs])
            keeper.keep(
                [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
            )
            compiled = torch.compile(function, backend=keeping_backend, dynamic=dynamic)
            with record() as compilations:
                call()
            name = getattr(function, "__name__", type(function).__name__)
            report = Report.of(compilations, name, new_breaks())
            on_gpu = any(x.is_cuda for x, _ in keeper.originals.values())
            return _profiled(report, call, "cuda" if on_gpu else "cpu") if profile else report
    finally:
        torch.compiler.reset()


class _Keeper(contextlib.ExitStack):
    """Puts back the values, versions and gradients of the tensors that it was shown."""

    def __init__(self) -> None:
        super().__init__()
        self.originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(self, values: Any) -> None:
        for x in pytree.tree_leaves(values):
            if torch.is_tensor(x) and id(x) not in self.originals:
                self.originals[id(x)] = x, x.detach().clone()
                if not x.is_inference():
                    self.enter_context(preserve_versions(x))
                if x.is_leaf:
                    self.callback(setattr, x, "grad", x.grad)
                    self.keep(x.grad)
                self.callback(self._restore, *self.originals[id(x)])

    @staticmethod
    def _restore(x: torch.Tensor, original: torch.Tensor) -> None:
        if x.layout is torch.strided and x.shape == original.shape and not x.is_meta:
            repeated = [n > 1 and step == 0 for n, step in zip(x.shape, x.stride(), strict=True)]
            once = tuple(slice(1 if is_repeated else None) for is_repeated in repeated)
            with torch.inference_mode(x.is_inference()):
                x.detach()[once].copy_(original[once])


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    state = random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(state)


def _profiled(report: Report, call: Callable[[], None], device: str) -> Report:
    with torch.profiler.profile() as profiler:
        for _ in range(PROFILED_CALLS):
            call()
    spans: dict[str, list[float]] = defaultdict(list)
    for event in profiler.events() or ():
        spans[event.name].append(event.time_range.elapsed_us())
    sharing: dict[str, list[Step]] = defaultdict(list)
    for step in (step for graph in report.graphs for step in graph.steps):
        sharing[step.label].append(step)
    copy_time = functools.cache(lambda traffic: timing.copy_microseconds(traffic, device))

    def timed(step: Step) -> Step:
        if not (found := spans.get(step.label)):
            return step
        rounds = max(len(found) // PROFILED_CALLS, 1)
        total = statistics.median(sum(batch) for batch in itertools.batched(found, rounds))
        step_count = len(sharing[step.label])
        step = replace(step, label_microseconds=total, label_step_count=step_count)
        if step_count > 1:
            return step
        share = copy_time(step.bytes) / max(total, 1e-3)
        return replace(step, microseconds=total, share_of_memory_speed=share)

    graphs = (replace(graph, steps=tuple(map(timed, graph.steps))) for graph in report.graphs)
    return replace(report, graphs=tuple(graphs))
