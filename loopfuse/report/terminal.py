"""A report as text."""

import io
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from loopfuse.recording import Event
from loopfuse.report.facts import Line, Step
from loopfuse.report.report import Report, folded, size, timing

MAX_BOUNDARIES = 20


def plain_text(report: Report, code: bool) -> str:
    console = Console(
        file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False
    )
    show(report, console, code)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def show(report: Report, console: Console, code: bool) -> None:
    for part in _parts(report, code):
        console.print(part)


def _text(text: str, style: str = "") -> Text:
    """It holds no markup, and no character that steers a terminal."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in text), style)


def _rows(rows: dict[str, str]) -> Padding:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=9)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(label, _text(value))
    return Padding(table, (0, 0, 1, 2))


def _line(line: Line | None) -> str:
    return f"{PurePath(line.file).name}:{line.line}: {line.text}" if line else ""


def _events(events: tuple[Event, ...]) -> str:
    return (
        "\n".join(
            f"{PurePath(e.file).name}:{e.line}: " * bool(e.file)
            + e.cause
            + f" ({n} times)" * (n > 1)
            for e, n in Counter(events).items()
        )
        or "none"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _parts(report: Report, code: bool) -> Iterator[RenderableType]:
    s = report.summary
    headline = f"{_counted(s.operators, 'operator')} in, {_counted(s.kernels, 'kernel')} out"
    headline += f", and {_counted(s.library_calls, 'library call')}" * bool(s.library_calls)
    yield _text(f"{report.name}: {headline}".removeprefix(": "), "bold")
    yield _rows(
        {
            "bytes moved": f"{size(s.bytes)}, against {size(s.eager_bytes)} in eager",
            "ATen fallbacks": _events(s.fallbacks),
            "graph breaks": _events(s.graph_breaks),
            "recompiles": _events(s.recompiles),
            "compile time": ", ".join(
                f"{stage} {x:.2f} s" for stage, x in s.compile_seconds.items()
            ),
        }
    )

    boundaries = list(report.costliest_boundaries())
    if boundaries:
        yield _text("Not fused, the costliest first\n", "bold")
    for number, each, count, total in boundaries[:MAX_BOUNDARIES]:
        first, second = (
            _title(report, number, report.graphs[number].steps[at])
            for at in (each.first, each.second)
        )
        yield _text(
            f"{size(total)}{f' in {count} places' * (count > 1)}: {first} | {second}", "yellow"
        )
        yield _rows({"where": _line(each.line), "why": each.reason, "to change": each.advice})
    if len(boundaries) > MAX_BOUNDARIES:
        yield _text(f"The JSON and HTML forms list {len(boundaries) - MAX_BOUNDARIES} more.\n")

    for number, graph in enumerate(report.graphs):
        yield _text(f"Graph {number}, {graph.kind}\n", "bold")
        for step, count in folded(graph):
            yield _text(_title(report, number, step) + f", {count} times" * (count > 1), "cyan")
            yield _rows(
                {
                    "source": "\n".join(map(_line, step.lines)),
                    "operators": ", ".join(step.operators) * (step.kind == "kernel"),
                    "why": step.reason,
                    "operands": step.operands,
                    "loops": step.loops,
                    "schedule": step.schedule,
                    "bytes": size(step.bytes),
                    "time": timing(step),
                }
            )
            if code and step.code:
                yield Padding(
                    Syntax(step.code, step.language, word_wrap=True, background_color="default"),
                    (0, 0, 1, 2),
                )


def _title(report: Report, number: int, step: Step) -> str:
    place = f"{number}." * (len(report.graphs) > 1) + str(step.id)
    noun = "kernel" if step.kind == "kernel" else "call"
    return f"{noun} {place} ({step.name.removeprefix('loopfuse_')})"
