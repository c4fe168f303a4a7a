"""A look at what was compiled: `with loopfuse.record() as compilations: ...`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from loopfuse.compiler.fuse import Fused
    from loopfuse.compiler.graph import Graph
    from loopfuse.compiler.host import HostProgram

_recordings: list[list[Compilation]] = []


@dataclass(frozen=True)
class Event:
    """A graph break or a recompile."""

    cause: str
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Provenance:
    """How a graph came to be compiled."""

    kind: str = "inference"
    breaks: tuple[Event, ...] = ()
    recompiles: tuple[Event, ...] = ()
    tracing_seconds: float = 0
    saved_count: int = 0
    """How many of its last outputs are saved for the backward pass, and not returned."""


@dataclass(frozen=True)
class Compilation:
    """One graph at each step of the pipeline."""

    provenance: Provenance
    traced: GraphModule
    lowered: Graph
    fused: Fused
    host: HostProgram
    host_source: str
    kernel_sources: dict[str, str]
    """The code of each launch. For Triton, that of the sizes first seen."""
    seconds: dict[str, float]

    @property
    def launch_count(self) -> int:
        """A bundle of independent kernels counts once."""
        return sum(len(launch.rounds) - len(launch.calls) for launch in self.host.launches)

    @property
    def aten_calls(self) -> list[tuple[str, str]]:
        """Each operator that computes something and is not generated code, and why."""
        return self._calls("LIBRARY", "FALLBACK")

    @property
    def fallbacks(self) -> list[tuple[str, str]]:
        """The `aten_calls` other than those that are left to libraries by design."""
        return self._calls("FALLBACK")

    def _calls(self, *kinds: str) -> list[tuple[str, str]]:
        return [(c.operator, c.reason) for c in self.host.externs if c.kind.name in kinds]

    def __str__(self) -> str:
        from loopfuse.compiler.describe import describe_fused

        return describe_fused(self.fused)


@contextmanager
def record() -> Iterator[list[Compilation]]:
    """Collects the graphs that any thread compiles meanwhile, backward graphs included."""
    compilations: list[Compilation] = []
    _recordings.append(compilations)
    try:
        yield compilations
    finally:
        _recordings[:] = [each for each in _recordings if each is not compilations]


def is_recording() -> bool:
    return bool(_recordings or os.environ.get("LOOPFUSE_REPORT"))


def publish(compilation: Compilation) -> None:
    for compilations in _recordings:
        compilations.append(compilation)
    if folder := os.environ.get("LOOPFUSE_REPORT"):
        from loopfuse.report.report import write_report

        write_report(compilation, folder)
