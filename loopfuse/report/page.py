"""A report as one HTML file that needs no network."""

import html
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from loopfuse.report.facts import GraphFacts, Step
from loopfuse.report.report import Report, folded, size, timing

CONTEXT_LINES = 3
ROW_HEIGHT = 64
"""In pixels, as in page.css."""

_FORMS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _highlighted(code: str, language: str) -> Markup:
    lexer = get_lexer_by_name(language or "text", stripnl=False)
    return Markup(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)).rstrip("\n"))


@dataclass(frozen=True)
class _Drawing:
    steps: list[tuple[Step, int]]
    shown_as: dict[int, int]
    """For each step, itself or its counterpart in the first copy of its layer."""
    edges: list[tuple[int, int, str]]
    """Two steps, and the SVG path between them."""
    layers: list[tuple[int, int, int]]
    """The top, height and count of each folded layer."""


def _drawing(graph: GraphFacts) -> _Drawing:
    steps, shown_as = folded(graph), {step.id: step.id for step in graph.steps}
    for each in graph.repeats:
        shown_as |= {
            each.start + at: each.start + at % each.length for at in range(each.length * each.count)
        }
    row = {step.id: at for at, (step, _) in enumerate(steps)}
    edges = []
    for source, target in sorted(
        {(shown_as[i], step.id) for step, _ in steps for i in step.inputs}
    ):
        top, bottom = ((row[at] + 0.5) * ROW_HEIGHT for at in (source, target))
        reach = 68 - min(14 + 11 * (abs(row[target] - row[source]) - 1) ** 0.7, 85)
        edges.append(
            (
                source,
                target,
                f"M68 {top + 8} C{reach:.0f} {top + 8} {reach:.0f} {bottom - 8} 68 {bottom - 8}",
            )
        )
    layers = [(row[x.start] * ROW_HEIGHT, x.length * ROW_HEIGHT, x.count) for x in graph.repeats]
    return _Drawing(steps, shown_as, edges, layers)


def _listing(report: Report) -> Iterator[tuple[str, list[tuple[int, Markup, str]]]]:
    """Each file's lines near those that were compiled: number, text, and the steps that have it."""
    users: dict[str, dict[int, list[str]]] = {}
    for number, graph in enumerate(report.graphs):
        for step, _ in folded(graph):
            for line in step.lines:
                users.setdefault(line.file, {}).setdefault(line.line, []).append(
                    f"s{number}-{step.id}"
                )
    for file, steps in users.items():
        text = _highlighted("".join(linecache.getlines(file)), "python").split("\n")
        near = {n + d for n in steps for d in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
        shown = sorted(n for n in near if 1 <= n <= len(text))
        yield file, [(n, Markup(text[n - 1]), " ".join(steps.get(n, ()))) for n in shown]


def page(report: Report) -> str:
    return _FORMS.get_template("page.html.jinja").render(
        report=report,
        drawings=list(map(_drawing, report.graphs)),
        files=list(_listing(report)),
        row_height=ROW_HEIGHT,
        colours=Markup("\n".join(HtmlFormatter(style="friendly").get_token_style_defs("pre"))),
        highlighted=_highlighted,
        size=size,
        timing=timing,
        short=lambda path: PurePath(path).name,
    )


def framed(report: Report) -> str:
    """For a notebook, whose styles and scripts it must not meet."""
    style = "width:100%;height:820px;border:1px solid #ccc"
    document = html.escape(page(report))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{document}"></iframe>'
