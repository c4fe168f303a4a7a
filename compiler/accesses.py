"""Reads and writes of buffers, and the order in which they walk memory."""

from collections.abc import Sequence
from functools import cmp_to_key

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.index import ZERO, Axis, Index, Sizes, volume

Access = tuple[Buffer, Index]


def memory_order(axes: Sequence[Axis], accesses: Sequence[Access], hints: Sizes) -> list[Axis]:
    """`axes` from the slowest to the fastest in memory, by a vote weighted by bytes.

    The first access, which is a store, breaks a tie.
    """
    votes: list[tuple[dict[Axis, int], int]] = []
    for buffer, address in accesses:
        strides = {axis: abs((address.stride(axis) or ZERO).evaluate(hints)) for axis in axes}
        weight = volume(address.axes).evaluate(hints) * buffer.dtype.itemsize
        votes.append((strides, weight + (not votes)))

    def compare(a: Axis, b: Axis) -> int:
        return sum(
            weight * ((strides[a] < strides[b]) - (strides[a] > strides[b]))
            for strides, weight in votes
            if strides[a] and strides[b]
        )

    return sorted(axes, key=cmp_to_key(compare))
