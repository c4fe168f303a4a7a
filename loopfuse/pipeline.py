"""From an ATen graph to a callable. Each step takes and returns data that can be printed."""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from loopfuse.compiler import validate
from loopfuse.compiler.attention import with_attention
from loopfuse.compiler.cpp import schedule as cpp
from loopfuse.compiler.fuse import Fused, fuse
from loopfuse.compiler.graph import Graph, Stage
from loopfuse.compiler.host import HostProgram, plan_memory
from loopfuse.compiler.host_printer import print_host
from loopfuse.compiler.inline import inline
from loopfuse.compiler.layout import arrange
from loopfuse.compiler.row_totals import with_row_totals
from loopfuse.compiler.slice_updates import restrict_slice_updates
from loopfuse.compiler.triton import schedule as triton
from loopfuse.errors import InternalError, UsageError
from loopfuse.limits import check_limits
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.fingerprint import fingerprint
from loopfuse.lowering.lower import lower
from loopfuse.lowering.symbols import Names, Pin, record_lengths
from loopfuse.options import Options
from loopfuse.recording import Compilation, Provenance, is_recording, publish
from loopfuse.reproduction import write_script
from loopfuse.runtime import cuda_graphs, stored_graphs
from loopfuse.runtime.link import Program, build_triton, link, plan_launches
from loopfuse.template_choice import template_wins
from loopfuse.verification import with_checks


@dataclass(frozen=True)
class Pipeline:
    module: fx.GraphModule
    options: Options
    provenance: Provenance = field(default_factory=Provenance)
    seconds: dict[str, float] = field(default_factory=dict)
    is_trial: bool = False
    """A trial stays out of recordings and reports, and takes each template untimed."""
    is_standalone: bool = False
    """Whether its C++ must build without PyTorch."""

    def timed[**P, T](self, step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        start = time.perf_counter()
        result = step(*args, **kwargs)
        self.seconds[step.__name__] = time.perf_counter() - start
        return result

    def lower(self, pins: Sequence[Pin] = (), names: Names | None = None) -> Graph:
        def compile_branch(branch: fx.GraphModule) -> Run:
            return compile_graph(
                branch, replace(self.options, cuda_graphs=False), Provenance("branch")
            )

        check_limits(self.module)
        settings = replace(
            self.options.for_lowering,
            calls_torch_natively=not (self.is_standalone or self.options.verify),
            targets_gpu=self.is_standalone and self.options.target == "triton",
            template_wins=self._template_wins if self.options.autotune else None,
        )
        lowered = self.timed(lower, self.module, settings, compile_branch, pins, names or Names())
        validate.validate_graph(lowered)
        return lowered

    def _template_wins(self, operands: Sequence[torch.Tensor], saves_a_pass: bool) -> bool:
        def compile_template(module: fx.GraphModule) -> Run:
            trial = Pipeline(
                module, replace(self.options, cuda_graphs=False, verify=False), is_trial=True
            )
            return trial.build(trial.lower())

        return self.is_trial or template_wins(compile_template, operands, saves_a_pass)

    def optimise(self, lowered: Graph) -> tuple[Fused, HostProgram]:
        timed, is_forced = self.timed, self.options.target == "triton"
        devices = {step.buffer.device for step in lowered.steps if isinstance(step, Stage)}
        on_triton = frozenset(device for device in devices if device.kind == "cuda" or is_forced)
        prices = {device: (triton if device in on_triton else cpp).PRICES for device in devices}
        inlined = timed(restrict_slice_updates, timed(inline, lowered, prices))
        rewritten = timed(with_row_totals, timed(with_attention, inlined, on_triton))
        arranged = timed(arrange, rewritten)
        fused = timed(fuse, arranged, prices)
        validate.validate_fused(fused)
        fused = with_checks(fused, self.module) if self.options.verify else fused
        host = timed(plan_memory, fused, on_triton)
        validate.validate_host(host)
        return fused, host

    def build(self, lowered: Graph, stored: stored_graphs.Entry | None = None) -> Run:
        timed, options = self.timed, self.options
        fused, host = self.optimise(lowered)
        source = timed(print_host, host)
        program = Program(source, timed(plan_launches, host), not host.externs)
        launches, sources = timed(build_triton, host, options)
        run = timed(link, program, launches)

        if stored and not (host.on_triton or options.cuda_graphs or options.verify):
            stored.store(program)
        for name, plan in program.plans.items():
            sources[name] = "\n".join(dict.fromkeys(each.source for each in plan.functions))
        forms = self.module, lowered, fused, host, source.text, sources
        if not self.is_trial:
            publish(Compilation(self.provenance, *forms, dict(self.seconds)))
        if options.cuda_graphs and (device := cuda_graphs.find_capture_device(host)) is not None:
            return cuda_graphs.Replayer(run, host, device, self.provenance.saved_count)
        return run


def compile_graph(module: fx.GraphModule, options: Options, provenance: Provenance) -> Run:
    def compile_for(pins: Sequence[Pin]) -> Run:
        kind, graph = provenance.kind, fingerprint(module)
        stored = stored_graphs.Entry(graph, (options, kind, pins)) if graph else None
        if stored and not is_recording() and (program := stored.load()):
            return link(program, {})
        with _leaving_a_reproduction(module, options, kind):
            return _build_graph(Pipeline(module, options, provenance), pins, stored)

    pins = record_lengths(module)
    specialised = compile_for(pins)
    if not pins:
        return specialised
    general = functools.cache(lambda: compile_for(()))

    def run(args: list[Any]) -> Sequence[Any]:
        is_pinned = all(args[pin.input].size(-1) == pin.size for pin in pins)
        return (specialised if is_pinned else general())(args)

    return run


def compile_trial(module: fx.GraphModule, options: Options, kind: str) -> None:
    """Compile each form of `module` that a call could need, outside the cache and the reports."""
    for pins in dict.fromkeys([tuple(record_lengths(module)), ()]):
        _build_graph(Pipeline(module, options, Provenance(kind), is_trial=True), pins)


def _build_graph(
    pipeline: Pipeline, pins: Sequence[Pin], stored: stored_graphs.Entry | None = None
) -> Run:
    lowered, kind = pipeline.lower(pins), pipeline.provenance.kind
    if kind in ("branch", "backward"):  # no guard of Dynamo's has seen their inputs
        lowered = replace(lowered, trusts_inputs=False, owns_inputs=kind == "backward")
    return pipeline.build(lowered, stored)


@contextlib.contextmanager
def _leaving_a_reproduction(module: fx.GraphModule, options: Options, kind: str) -> Iterator[None]:
    def identify_error(error: Exception) -> object:
        return type(error), traceback.extract_tb(error.__traceback__)[-1][:2]

    def fails_alike(part: fx.GraphModule) -> bool:
        try:
            compile_trial(part, options, kind)
        except Exception as other:
            return identify_error(other) == first
        return False

    try:
        yield
    except (UsageError, InternalError, OSError, MemoryError):
        raise
    except Exception as error:
        first = identify_error(error)
        path, is_confirmed = write_script(module, options, kind, fails_alike)
        claim = "reproduces it" if is_confirmed else "holds its graph, but does not fail alike"
        raise InternalError(
            f"loopfuse failed to compile a graph: {type(error).__name__}: {error}\n"
            f"This script {claim}: {path}"
        ) from error
