"""Why two pieces of work did not share a kernel."""

from dataclasses import dataclass
from enum import Enum

from loopfuse.compiler.graph import Origin
from loopfuse.compiler.index import Index


class Reason(Enum):
    CYCLE = "other work must run between them"
    SHAPES = "their loops do not cover the same elements"
    REDUCTION_AXES = "they reduce over different axes"
    OTHER_ELEMENT = "a value is read at another index than the one that computes it"
    UNFINISHED = "a reduction across rows is needed before every row has been visited"
    OVERWRITE = "an in-place write would race with a read at another index"
    FAULT = "a check for bad data must pass before an input is overwritten"
    SCATTER = "a scatter must finish before its result is read"
    SIZE = "the kernel would be too large"
    BAG = "inside a reduction, a bag would be walked again for each piece of its rows"
    PRODUCT = "a matrix product takes in only elementwise work on its result"
    OPERAND = "a matrix product needs the whole of its operand first"
    LAYOUT = "they walk memory in different orders"


@dataclass(frozen=True)
class Refusal:
    reason: Reason
    indices: tuple[Index, Index] | None = None
    """The two addresses that disagree, where that is the reason."""
    buffer: str = ""
    """The value that both sides use."""
    first: tuple[Origin, ...] = ()
    second: tuple[Origin, ...] = ()
    stages: tuple[str, str] = ("", "")
    """The names of the buffers that the two sides define."""

    def __str__(self) -> str:
        sides = " | ".join(
            " ".join(dict.fromkeys(origin.operator for origin in side))
            for side in (self.first, self.second)
        )
        detail = f" ({self.indices[0]} against {self.indices[1]})" if self.indices else ""
        return f"{sides}: at {self.buffer}, {self.reason.value}{detail}"
