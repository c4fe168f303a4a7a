"""What a report says about one kernel or call."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.function import Function, print_function
from loopfuse.compiler.cpp.plan import calls_of
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.describe import describe_kernel, describe_loops
from loopfuse.compiler.graph import CallKind, Extern, Origin, View, leaves_of
from loopfuse.compiler.host import HostProgram, Launch
from loopfuse.compiler.index import ZERO, Sizes, product
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.products import DOT, products_in
from loopfuse.compiler.triton.plan import Planner
from loopfuse.compiler.writer import kernel_name
from loopfuse.report.eager import LOOKUP_OPERATORS
from loopfuse.report.facts import Line, Step
from loopfuse.runtime import toolchain


def count_read_bytes(work: Kernel | Extern, hints: Sizes) -> Counter[str]:
    """Return how many bytes `work` reads of each buffer, by the buffer's name."""
    counts: Counter[str] = Counter()
    if isinstance(work, Kernel):
        for (buffer, is_stored), count in work.count_touched_bytes(hints).items():
            counts[buffer.name] += 0 if is_stored else count
        return counts
    is_lookup = work.operator.lstrip("_").startswith(LOOKUP_OPERATORS)
    limit = max(_count_result_bytes(work, hints), 1) if is_lookup else math.inf
    for view in _list_views([work.args, work.kwargs]):
        count = product(view.shape).evaluate(hints) * view.buffer.dtype.itemsize
        total = min(counts[view.buffer.name] + count, view.buffer.bytes.evaluate(hints), limit)
        counts[view.buffer.name] = int(total)
    return counts


def _list_views(arguments: object) -> list[View]:
    leaves = (x for x in leaves_of(arguments) if isinstance(x, Buffer | View))
    return [x if isinstance(x, View) else View(x, x.shape, x.strides, ZERO) for x in leaves]


def _count_result_bytes(call: Extern, hints: Sizes) -> int:
    return sum(value.bytes.evaluate(hints) for value in call.results if isinstance(value, Buffer))


def lines_of(origins: Iterable[Origin]) -> tuple[Line, ...]:
    return tuple(sorted({Line(o.file, o.line, o.text) for o in origins if o.file}))


def call_step(call: Extern, hints: Sizes) -> Step:
    moved = count_read_bytes(call, hints).total() + _count_result_bytes(call, hints)
    name, kind, lines = call.operator, call.kind.name.lower(), lines_of(call.origins)
    views = _list_views([call.args, call.kwargs])
    operands = ", ".join(f"{view.buffer.dtype}{list(view.shape)}" for view in views)
    step = Step(0, kind, name, (name,), lines, moved * (call.kind is not CallKind.HOST))
    return replace(step, reason=call.reason, operands=operands)


def kernel_step(kernel: Kernel, host: HostProgram) -> Step:
    hints, name = host.graph.hints, kernel_name(kernel)
    operators = tuple(dict.fromkeys(origin.operator for origin in kernel.origins))
    step = Step(0, "kernel", name, operators, lines_of(kernel.origins), kernel.bytes_moved(hints))
    step = replace(step, loops=describe_loops(kernel), ir=describe_kernel(kernel))
    if kernel.device in host.on_triton:
        from loopfuse.runtime.triton_launch import executor_for

        planner = Planner(Launch(name, ((kernel,),)), executor_for(kernel.device).card)
        plan = planner.plan(choice := planner.default(hints), hints)
        schedule = (
            f"{choice.strategy.value}; {choice.rows} by {choice.width} for {choice.warps} warps"
        )
        code = "\n".join(program.variant.source for program in plan.programs)
        return replace(step, schedule=schedule, code=code, language="python", label=name)

    parts: list[Scheduled] = []
    sources: list[str] = []

    def printer(part: Scheduled, hints: Sizes) -> Function:
        parts.append(part)
        sources.append((function := print_function(part, hints)).source)
        return function

    calls_of(kernel, toolchain.processor(), hints, printer)
    schedule = "; then ".join(map(_cpu_schedule, parts))
    if found := products_in(kernel.nodes):
        template = (
            "a tiled matrix product"
            if found[-1].kind == DOT
            else "tiled attention with online softmax"
        )
        schedule = f"{template}, whose blocks this code finishes: {schedule}"
    return replace(step, schedule=schedule, code="\n".join(sources), language="cpp")


def _cpu_schedule(part: Scheduled) -> str:
    shared = [axis.name for axis in part.kernel.parallel if part.granule(axis)]
    notes: Mapping[str, object] = {
        f"{part.lanes} lanes along {part.vector}": part.vector,
        "scalar": not part.vector,
        f"tiles of {part.tile} rows": part.tile,
        f"transposed in registers across {part.crosswise}": part.crosswise,
        "the next row prefetched": part.fetches_rows,
        "results stored past the cache": part.streams_from is not None,
        f"threads share {', '.join(shared)}": shared,
    }
    return ", ".join(text for text, holds in notes.items() if holds)
