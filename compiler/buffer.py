"""Named values that live in memory between kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, Index, as_index, dense_strides, dot, product


@dataclass(frozen=True)
class Device:
    kind: str
    ordinal: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Anything that the host program holds. Kernels can reach only the `Buffer` kind."""

    name: str
    may_alias: tuple[Value, ...] = ()
    """Values that a library call may have returned this one as a view of."""

    @property
    def storage(self) -> Value:
        """The value whose host variable holds this one."""
        return self

    @property
    def owners(self) -> frozenset[Value]:
        """The values whose memory this one may share."""
        found: set[Value] = set()
        waiting = [self]
        while waiting:
            if (storage := waiting.pop().storage) not in found:
                found.add(storage)
                waiting += storage.may_alias
        return frozenset(found)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Buffer(Value):
    """A strided tensor. It is defined once, and gets memory only if some kernel stores it."""

    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    device: Device
    overwrites: Buffer | None = None
    """The buffer whose memory this one takes over: a mutated input, or a scatter's base."""
    parts_of: Buffer | None = None
    """The buffer of a packed type whose memory this one is, as kernels see it."""
    is_panelled: bool = False
    """A frozen matrix that is already packed for products. Its strides only name its elements."""

    @staticmethod
    def dense(name: str, dtype: DType, shape: Sequence[Index], device: Device) -> Buffer:
        strides = dense_strides(shape)
        return Buffer(name, dtype=dtype, shape=tuple(shape), strides=strides, device=device)

    @property
    def storage(self) -> Buffer:
        buffer = self.parts_of or self
        while buffer.overwrites is not None:
            buffer = buffer.overwrites
        return buffer

    @cached_property
    def parts(self) -> Buffer:
        count = self.dtype.part_count
        return replace(
            self,
            dtype=self.dtype.part,
            shape=(*self.shape, as_index(count)),
            strides=(*(stride * count for stride in self.strides), ONE),
            parts_of=self,
        )

    @property
    def bytes(self) -> Index:
        return product(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> Index:
        """The number of elements from its first to its last, gaps included."""
        return self.address([size - 1 for size in self.shape]) + 1

    @property
    def layout(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.strides, self.device

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) > 2 and self.strides[1] is ONE and self.shape[1] is not ONE

    def address(self, position: Sequence[Index]) -> Index:
        return dot(position, self.strides)

    def describe(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"
