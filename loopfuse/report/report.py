"""A report on some compiled graphs, and its forms."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from loopfuse.errors import UsageError
from loopfuse.recording import Compilation, Event
from loopfuse.report.facts import Boundary, GraphFacts, Step
from loopfuse.report.survey import graph_facts

SCHEMA_VERSION = 1
"""Fields may be added within a version. Removing one, or changing its meaning, makes a new one."""

_STAGES = {
    "lower": "lowering",
    "plan_launches": "scheduling",
    "print_host": "scheduling",
    "plan_memory": "scheduling",
    "link": "building",
    "build_triton": "building",
}
"""The pipeline's other steps count as fusion."""


@dataclass(frozen=True)
class Summary:
    operators: int
    kernels: int
    library_calls: int
    fallbacks: tuple[Event, ...]
    bytes: int
    eager_bytes: int
    graph_breaks: tuple[Event, ...]
    recompiles: tuple[Event, ...]
    compile_seconds: dict[str, float]


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    summary: Summary
    graphs: tuple[GraphFacts, ...]

    @staticmethod
    def of(
        compilations: Sequence[Compilation], name: str = "", breaks: Sequence[Event] = ()
    ) -> "Report":
        """For graphs that `loopfuse.record()` collected."""
        graphs = tuple(map(graph_facts, compilations))
        steps = [step for graph in graphs for step in graph.steps]
        origins = [each.provenance for each in compilations]
        seconds = {"tracing": sum(each.tracing_seconds for each in origins)}
        for step, taken in (pair for each in compilations for pair in each.seconds.items()):
            stage = _STAGES.get(step, "fusion")
            seconds[stage] = seconds.get(stage, 0) + taken
        fallbacks = (
            Event(f"{s.name}: {s.reason}", *((s.lines[0].file, s.lines[0].line) if s.lines else ()))
            for s in steps
            if s.kind == "fallback"
        )
        summary = Summary(
            sum(graph.operators for graph in graphs),
            sum(step.kind == "kernel" for step in steps),
            sum(step.kind == "library" for step in steps),
            tuple(fallbacks),
            sum(step.bytes for step in steps),
            sum(graph.eager_bytes for graph in graphs),
            tuple(dict.fromkeys([*(event for each in origins for event in each.breaks), *breaks])),
            tuple(event for each in origins for event in each.recompiles),
            seconds,
        )
        return Report(name, summary, graphs)

    def costliest_boundaries(self) -> Iterator[tuple[int, Boundary, int, int]]:
        """A graph's number, a boundary, how many are like it, and the bytes of them all."""
        firsts: dict[object, tuple[int, Boundary]] = {}
        counts: Counter[object] = Counter()
        totals: Counter[object] = Counter()
        for number, graph in enumerate(self.graphs):
            for each in sorted(graph.boundaries, key=lambda each: each.first):
                sides = (graph.steps[at].operators for at in (each.first, each.second))
                firsts.setdefault(key := (number, *sides, each.reason, each.line), (number, each))
                counts[key] += 1
                totals[key] += each.bytes
        return ((*firsts[key], counts[key], total) for key, total in totals.most_common())

    def to_json(self) -> str:
        return json.dumps({"schema_version": SCHEMA_VERSION, **asdict(self)}, indent=1)

    def to_html(self) -> str:
        from loopfuse.report.page import page

        return page(self)

    def to_text(self, code: bool = False) -> str:
        from loopfuse.report.terminal import plain_text

        return plain_text(self, code)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        from loopfuse.report.page import framed

        return framed(self)


def folded(graph: GraphFacts) -> list[tuple[Step, int]]:
    """The steps but for later copies of a layer, each with the number of times that it runs."""
    counts = dict.fromkeys(range(len(graph.steps)), 1)
    for each in graph.repeats:
        for offset in range(each.length * each.count):
            counts[each.start + offset] = each.count * (offset < each.length)
    return [(step, counts[step.id]) for step in graph.steps if counts[step.id]]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


_serial = itertools.count()


def write_report(compilation: Compilation, folder: str) -> None:
    name = f"graph-{os.getpid()}-{next(_serial)}-{compilation.provenance.kind}"
    report = Report.of([compilation], name)
    forms = {"txt": report.to_text(), "json": report.to_json(), "html": report.to_html()}
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for suffix, text in forms.items():
            Path(folder, f"{name}.{suffix}").write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"LOOPFUSE_REPORT is {folder}, which cannot be written: {error}"
        ) from error


def timing(step: Step) -> str:
    if step.label_microseconds is None:
        return ""
    if step.microseconds is None:
        return f"{step.label_microseconds:.1f} us for {step.label_step_count} kernels together"
    return f"{step.microseconds:.1f} us, {step.share_of_memory_speed:.0%} of a copy's speed"
