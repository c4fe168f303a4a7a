"""What the Triton schedule decides, as data for the printer."""

import math
from dataclasses import dataclass
from enum import Enum

from loopfuse.compiler.index import Index, Sizes, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.sweeps import order_sweeps
from loopfuse.compiler.traversal import loads


@dataclass(frozen=True)
class Card:
    """The facts about a GPU that steer the schedule."""

    backend: str
    architecture: int | str
    processors: int
    warp_size: int = 32

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a loop's loads in flight may take."""
        return {80: 144, 90: 208, 100: 208}.get(self.architecture, 48) << 10  # type: ignore[arg-type]

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be started while the one before it drains."""
        return isinstance(self.architecture, int) and self.architecture >= 90


class Strategy(Enum):
    FLAT = "every axis joined into one"
    ROWS = "a tile of rows and columns"
    TRANSPOSE = "a tile over the two axes along which its tensors are contiguous"
    UNROLLED = "a short crosswise axis written out"
    PERSISTENT = "whole rows held in registers"
    LOOPED = "rows walked block by block"
    SPLIT = "each row shared among programs"
    TOTALS = "column sums gathered while the rows are computed"
    SEPARATE = "column sums in a kernel of their own"
    PRODUCT = "a tiled matrix product"

    @property
    def holds_rows(self) -> bool:
        """Whether its tile must be as wide as a whole row."""
        return self in (Strategy.PERSISTENT, Strategy.TOTALS)


@dataclass(frozen=True)
class Choice:
    """One way to run a kernel. A tile has `rows` by `width` elements."""

    strategy: Strategy
    rows: int = 1
    width: int = 1
    warps: int = 4
    chunks: int = 1
    stages: int = 1
    """How many iterations' loads a loop keeps in flight."""
    depth: int = 1
    """Of one step of a product."""


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    blocks: tuple[int, ...]
    """A power of two for each of the kernel's axes."""
    warps: int
    lanes: int
    """The elements in a 128-bit access of its narrowest stream."""
    loops: bool = False
    """Whether the inner axis is walked block by block."""
    is_exact: bool = False
    """Whether the inner axis is exactly one block long, and needs no mask."""
    stages: int = 1
    preloads: bool = False
    """Whether to load everything before the first reduction, rather than when it is needed."""
    peeled: Index | None = None
    """A row's address, if rows are cut into a body that is aligned there and two short edges."""
    is_wide: bool = False
    """Whether indices need 64 bits."""

    @property
    def grid(self) -> list[tuple[Index, int]]:
        """The extent and the block of each axis that is divided among programs."""
        windowed = self.kernel.window and self.kernel.window.axis
        pairs = zip(self.kernel.parallel, self.blocks, strict=False)
        return [(axis.extent, block) for axis, block in pairs if axis is not windowed]

    def programs(self, sizes: Sizes) -> int:
        return math.prod(-(-extent.evaluate(sizes) // block) for extent, block in self.grid)

    def bytes_moved(self, sizes: Sizes) -> int:
        """A looped row counts once for each sweep that reads it, though a cache may hold it."""
        total = self.kernel.bytes_moved(sizes)
        if self.loops:
            everything = set(self.kernel.axes)
            read = [load for sweep in order_sweeps(self.kernel)[0] for load in loads(sweep.roots)]
            read = [load for load in read if load.axes >= everything]
            again = sum(x.dtype.itemsize for x in read) - sum(x.dtype.itemsize for x in set(read))
            total += again * volume(self.kernel.axes).evaluate(sizes)
        return total
