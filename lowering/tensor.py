"""A traced tensor during lowering: a buffer, seen through a map between positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Device
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import View, coordinates
from loopfuse.compiler.index import ONE, ZERO, Atom, Index
from loopfuse.lowering.sizes import hint_of

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}

Position = tuple[Index, ...]


class Unsupported(Exception):
    """This call runs in ATen. The message says why."""


@dataclass(frozen=True, eq=False)
class Tensor:
    buffer: Buffer
    shape: tuple[Index, ...]
    indices: Position
    """The position in the buffer of the element at `coordinates(shape)`."""
    traced: torch.Tensor | None = None
    """The fake tensor that it stands for. A lowering's own intermediate values have none."""
    view_strides: tuple[Index, ...] | None = None
    """The traced strides, if this is a view and not the buffer itself."""

    @staticmethod
    def whole(buffer: Buffer, traced: torch.Tensor | None = None) -> Tensor:
        return Tensor(buffer, buffer.shape, coordinates(buffer.shape), traced)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def device(self) -> Device:
        return self.buffer.device

    @property
    def rank(self) -> int:
        return len(self.shape)

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def is_traced_as_one(self, dim: int) -> bool:
        """An expression such as `n - 2` can be 1, and broadcast, without being the constant."""
        return self.traced is not None and hint_of(self.traced.shape[dim]) == 1

    def locate(self, position: Sequence[Index]) -> Position:
        """Where an element is in the buffer. `position` broadcasts, as PyTorch's shapes do."""
        trailing = list(position[len(position) - self.rank :])
        for dim, size in enumerate(self.shape):
            if size.constant is None and self.is_traced_as_one(dim):
                trailing[dim] %= size  # right whether or not this dimension broadcasts
        moves: dict[Atom, Index] = {
            axis: index
            for own, index in zip(coordinates(self.shape), trailing, strict=True)
            for axis in own.axes
        }
        return tuple(index.substitute(moves) for index in self.indices)

    def read(self, position: Sequence[Index], mask: ir.Node = ir.TRUE) -> ir.Node:
        if ZERO in self.shape:
            return ir.number(False, self.dtype)  # no position is inside it
        return ir.load(self.buffer, self.locate(position), mask)

    def viewed(self, shape: Sequence[Index], position: Sequence[Index]) -> Tensor:
        """A tensor whose element at `coordinates(shape)` is this one's at `position`."""
        return Tensor(self.buffer, tuple(shape), self.locate(position))

    def at_least_1d(self) -> Tensor:
        return self if self.rank else self.viewed([ONE], ())

    def without(self, dims: Sequence[int]) -> Tensor:
        """A view that lacks `dims`, which have size 1."""
        assert all(self.shape[dim] is ONE for dim in dims)
        shape = [size for dim, size in enumerate(self.shape) if dim not in dims]
        kept = iter(coordinates(shape))
        return self.viewed(shape, [ZERO if d in dims else next(kept) for d in range(self.rank)])

    @property
    def on_host(self) -> Buffer | View:
        if self.view_strides is None:
            return self.buffer
        offset = self.buffer.address(self.locate([ZERO] * self.rank))
        return View(self.buffer, self.shape, self.view_strides, offset)


def on_host(argument: Any) -> Any:
    """Arguments or results, with each tensor as the host program holds it."""
    if isinstance(argument, dict):
        return {key: on_host(item) for key, item in argument.items()}
    if isinstance(argument, list | tuple):
        items = [on_host(item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    return argument.on_host if isinstance(argument, Tensor) else argument


def replaced(position: Sequence[Index], dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why no kernel can read or write this tensor, if none can."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "the tensor is not strided"
    if tensor.dtype not in DTYPES:
        return f"{tensor.dtype} is not compiled"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"the device {tensor.device.type} is not compiled"
    if tensor.is_neg() or tensor.is_conj():
        return "the tensor is lazily negated or conjugated"
    return None
