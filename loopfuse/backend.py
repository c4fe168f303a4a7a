"""The `torch.compile` backend: trace with AOTAutograd, then compile each graph that it gives."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from loopfuse.assumptions import checked_backward, checked_forward
from loopfuse.limits import check_limits
from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.decompositions import decompositions
from loopfuse.lowering.partition import partition
from loopfuse.lowering.rewrites import rewrite_calls
from loopfuse.options import parse_options
from loopfuse.pipeline import compile_graph
from loopfuse.recording import Provenance
from loopfuse.streams import compile_by_stream, uses_streams
from loopfuse.tracing_events import new_breaks, new_recompiles


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    check_limits(module)
    if uses_streams(module):
        return compile_by_stream(module, functools.partial(backend, mode=mode, options=options))
    rewrite_calls(module)
    start, breaks, recompiles = time.perf_counter(), new_breaks(), new_recompiles()
    direct: list[Callable[..., Any]] = []
    is_written: list[bool] = []

    def compile_aten(graph: fx.GraphModule, provenance: Provenance) -> Run:
        # The graph is traced under a fake mode, which must not see the compiler's own tensors.
        with internals.unset_fake_temporarily():
            return compile_graph(graph, settings, provenance)

    def compile_boxed(graph: fx.GraphModule, provenance: Provenance) -> Any:
        run: Any = compile_aten(graph, provenance)
        if provenance.kind == "backward":
            run = checked_backward(run, graph, lambda part: compile_aten(part, provenance))
        run._boxed_call = True
        return run

    def compile_forward(graph: fx.GraphModule, _: Sequence[Any], kind: str = "forward") -> Any:
        is_written.extend(internals.mutated_inputs())
        outputs: Any = graph.graph.output_node().args[0]
        saved_count = len(outputs) - internals.count_forward_results() if kind == "forward" else 0
        seconds = time.perf_counter() - start
        return compile_boxed(graph, Provenance(kind, breaks, recompiles, seconds, saved_count))

    def compile_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        run = compile_forward(graph, inputs, "inference")
        mutated = internals.mutations_if_unwrapped(module, graph)
        if mutated is not None and getattr(run, "calls_nothing", False):
            direct.append(_unwrapped(run, mutated))
        return run

    def compile_backward(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        return internals.disable_dynamo(compile_boxed(graph, Provenance("backward")))

    def trace(flat: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        internals.count_aot_autograd()
        return internals.aot_module_simplified(
            flat,
            inputs,
            fw_compiler=compile_forward,  # type: ignore[arg-type]
            inference_compiler=compile_inference,  # type: ignore[arg-type]
            bw_compiler=internals.disable_dynamo(compile_backward),
            partition_fn=functools.partial(partition, settings=settings.for_lowering),
            decompositions=decompositions(settings.eager_random),
            keep_inference_input_mutations=True,
        )

    compiled: Callable[..., Any]
    if any(isinstance(each, list | tuple | dict) for each in example_inputs):
        compiled = internals.flatten_graph_inputs(module, example_inputs, trace)
        return compiled
    compiled = trace(module, example_inputs)
    return checked_forward(direct[0] if direct else compiled, module, example_inputs, is_written)


def _unwrapped(run: Run, mutated: Sequence[int]) -> Callable[..., Any]:
    """A graph of kernels alone heeds no grad mode or autocast, so it needs no wrapper for them."""

    def mutating(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[at] for at in mutated])
        return run([*args])

    return mutating if mutated else lambda *args: run([*args])
