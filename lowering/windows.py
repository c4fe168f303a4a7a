"""Windows along one dimension, and reductions over a window in each of several."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Index, as_index
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder
from loopfuse.lowering.tensor import Position, Tensor

UNROLLED_WINDOW = 16
"""Written out, a window of up to this many elements is pointwise work, and fuses as such."""


@dataclass(frozen=True)
class Sliding:
    """Windows of one length, at even steps along `size` elements."""

    size: Index
    outputs: Index
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    overhangs: bool = False
    """Whether the last one may reach past the padding."""

    @property
    def length(self) -> Index:
        return as_index(self.kernel)

    def element(self, output: Index, step: Index) -> tuple[Index, Node]:
        """Where a step of an output's window is, and whether there is anything there."""
        index = output * self.stride + step * self.dilation - self.padding
        return index, ir.within(index, 0, self.size) if self.padding or self.overhangs else ir.TRUE

    def count(self, output: Index, with_padding: bool) -> Node:
        start, margin = output * self.stride - self.padding, self.padding * with_padding
        count: Node = ir.const(self.kernel, DType.I32)
        if self.overhangs or self.padding > margin:
            for outside in (-start - margin, start + self.kernel - self.size - margin):
                if (is_cut := ~ir.less(outside, 1)) is not ir.FALSE:
                    count -= ir.where(is_cut, ir.position(outside, DType.I32), 0)
        return count

    @property
    def reverse(self) -> "Covering":
        return Covering(self)


@dataclass(frozen=True)
class Covering:
    """For each element, the sliding windows that hold it."""

    windows: Sliding

    @property
    def length(self) -> Index:
        return as_index(math.ceil(self.windows.kernel / self.windows.stride))

    def element(self, index: Index, step: Index) -> tuple[Index, Node]:
        w = self.windows
        output = (index + w.padding) // w.stride - step
        reaches = ir.less((index + w.padding) % w.stride + step * w.stride, w.kernel)
        return output, reaches & ir.within(output, 0, w.outputs)


@dataclass(frozen=True)
class Adaptive:
    """Windows that share `size` elements as evenly as they can."""

    size: Index
    outputs: Index

    def _ends(self, output: Index) -> tuple[Index, Index]:
        if (even := self.size.divided_exactly(self.outputs)) is not None:
            return output * even, (output + 1) * even
        last = (output * self.size + self.size - 1) // self.outputs
        return output * self.size // self.outputs, last + 1

    @property
    def length(self) -> Index:
        if (even := self.size.divided_exactly(self.outputs)) is not None:
            return even
        size, outputs = self.size.constant, self.outputs.constant
        if size is None or not outputs:
            return self.size // self.outputs + 2
        return as_index((size + outputs - math.gcd(size, outputs) - 1) // outputs + 1)

    def element(self, output: Index, step: Index) -> tuple[Index, Node]:
        start, stop = self._ends(output)
        return start + step, ir.less(start + step, stop)

    def count(self, output: Index, with_padding: bool) -> Node:
        start, stop = self._ends(output)
        return ir.position(stop - start, DType.I32)

    @property
    def reverse(self) -> "Adaptive":
        return Adaptive(self.outputs, self.size)


def over_windows(
    b: Builder,
    kind: str,
    windows: Mapping[int, Sliding | Covering | Adaptive],
    element: Callable[[Position, Position, Node], Node],
) -> Tensor:
    """For each position of the result, a reduction over its window in each of some dimensions.

    `element` takes that position, a position in the window, and whether the latter exists.
    """
    rank = len(b.shape)

    def in_window(at: Position) -> Node:
        inner, exists = list(at[:rank]), []
        for (dim, window), step in zip(windows.items(), at[rank:], strict=True):
            inner[dim], is_there = window.element(at[dim % rank], step)
            exists.append(is_there)
        return element(at[:rank], tuple(inner), functools.reduce(operator.and_, exists))

    shape = (*b.shape, *(window.length for window in windows.values()))
    dims = range(rank, len(shape))
    return b.reduce(kind, shape, dims, in_window, unrolled_up_to=UNROLLED_WINDOW).without(dims)
