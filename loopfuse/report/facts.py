"""What a report says about one compiled graph. The JSON form is these records as they are."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Line:
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class Step:
    """A kernel, or a call between kernels."""

    id: int
    kind: str
    """`kernel`, `library`, `fallback` or `host`."""
    name: str
    operators: tuple[str, ...]
    lines: tuple[Line, ...]
    bytes: int
    inputs: tuple[int, ...] = ()
    """The steps whose results it reads."""
    reason: str = ""
    loops: str = ""
    schedule: str = ""
    ir: str = ""
    code: str = ""
    language: str = ""
    label: str = ""
    """Its name in `torch.profiler`. Kernels that start together share one."""
    microseconds: float | None = None
    """Measured, if no other step has its label."""
    share_of_memory_speed: float | None = None
    label_microseconds: float | None = None
    """Measured, for all steps with its label together."""
    label_step_count: int = 1
    operands: str = ""
    """The dtypes and shapes of a call's tensors."""


@dataclass(frozen=True)
class Boundary:
    first: int
    second: int
    kind: str
    reason: str
    advice: str
    line: Line | None
    bytes: int
    """The traffic that one kernel for both would save."""


@dataclass(frozen=True)
class Repeat:
    """From `start`, the same `length` steps come `count` times."""

    start: int
    length: int
    count: int


@dataclass(frozen=True)
class GraphFacts:
    kind: str
    operators: int
    eager_bytes: int
    steps: tuple[Step, ...]
    boundaries: tuple[Boundary, ...]
    """The costliest first."""
    repeats: tuple[Repeat, ...]
