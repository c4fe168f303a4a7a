"""What lowering produces: stages and library calls in an order that can run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.index import ONE, ZERO, Atom, Axis, Index, Sizes
from loopfuse.compiler.traversal import loads, walk


@dataclass(frozen=True)
class Origin:
    """An operator of the traced program, and the user's line that called it."""

    operator: str
    file: str = ""
    line: int = 0
    text: str = ""


def coordinates(shape: Sequence[Index], prefix: str = "i") -> tuple[Index, ...]:
    """The position of a loop nest over `shape`. A dimension of size 1 needs no axis."""
    return tuple(
        ZERO if size is ONE else Axis(f"{prefix}{dim}", size).index
        for dim, size in enumerate(shape)
    )


def axes_of(position: Sequence[Index]) -> tuple[Axis, ...]:
    """The axes of some `coordinates`, in order."""
    return tuple(axis for index in position for axis in index.axes)


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[position] = body` for every point of `axes`.

    A `Reduce` or `Scan` can only be the whole body. A scatter's position is arbitrary, and the
    elements that it does not reach keep the values of `buffer.overwrites`.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    position: tuple[Index, ...]
    body: ir.Node
    origins: tuple[Origin, ...]
    is_scatter: bool = False
    merges: str | None = None
    """The kind of reduction by which a scatter joins the element, if it does not replace it."""
    is_check: bool = False
    """Whether it is there for the faults that it raises, though nothing reads it."""
    fixes_layout: bool = False
    """Whether it is there for its strides, so that it is neither inlined nor laid out anew."""

    def placed_at(self, position: Sequence[Index]) -> dict[Atom, Index]:
        """The values of its axes for the element at `position`."""
        pairs = zip(self.position, position, strict=True)
        return {axis: index for own, index in pairs for axis in own.axes}

    @property
    def roots(self) -> tuple[ir.Node, ...]:
        if self.is_scatter:
            return self.body, *(ir.position(index) for index in self.position)
        return (self.body,)

    @property
    def swept(self) -> tuple[Axis, ...]:
        """The axes that it reduces or scans."""
        if isinstance(self.body, ir.Reduce):
            return tuple(sorted(self.body.over, key=repr))
        return (self.body.axis,) if isinstance(self.body, ir.Scan) else ()

    @property
    def loop_axes(self) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys((*self.axes, *self.swept)))

    @property
    def reads(self) -> list[Value]:
        read: list[Value] = [load.buffer for load in loads(self.roots)]
        if self.is_scatter and self.buffer.overwrites:
            read.append(self.buffer.overwrites)
        return list(dict.fromkeys(read))

    @cached_property
    def can_raise(self) -> bool:
        """Whether bad data raises an error here. On a GPU it ends the process instead."""
        is_checked = any(isinstance(node, ir.Require) for node in walk(self.roots))
        return is_checked and self.buffer.device.kind == "cpu"

    @property
    def results(self) -> list[Value]:
        return [self.buffer]

    @property
    def overwritten(self) -> list[Value]:
        return [self.buffer.overwrites] if self.buffer.overwrites else []


@dataclass(frozen=True)
class View:
    """A strided window on a buffer's memory, for a library call or the caller."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index


@dataclass(frozen=True)
class HostExpression:
    """Python text over the size symbols. It never contains text of the user's."""

    text: str
    is_float: bool = False


class CallKind(Enum):
    LIBRARY = "work that a tuned library does better than a generated loop"
    FALLBACK = "arithmetic that loopfuse leaves to ATen"
    HOST = "bookkeeping: a view, a scalar, a check, a branch or a seed"


@dataclass(frozen=True, eq=False)
class Extern:
    """A call that the host makes between kernels.

    Its arguments are values, views, sizes, host expressions, constants, or containers of them.
    """

    function: object
    args: tuple[object, ...]
    kwargs: dict[str, object]
    unpacked: tuple[tuple[Value, str], ...]
    """Each result, and the subscripts that take it from what the call returns."""
    origins: tuple[Origin, ...]
    kind: CallKind
    reason: str
    """Why this is not generated code."""
    symbols: tuple[tuple[str, str], ...] = ()
    """Each data-dependent symbol, and the expression for it, with `{}` for the call's result."""
    overwritten: list[Value] = field(default_factory=list)
    is_ordered: bool = False
    """It has an effect, such as drawing random numbers, and keeps its order among such calls."""
    is_barrier: bool = False
    """What follows may rely on it without reading it: it checks or defines a size."""
    is_native: bool = False
    """Whether a C++ launch can make this call: a plain matrix product of CPU buffers."""

    @property
    def windows(self) -> list[View]:
        """Its results and then its arguments, those that are in buffers."""
        return [
            View(x, x.shape, x.strides, ZERO) if isinstance(x, Buffer) else x
            for x in (*self.results, *self.args)
            if isinstance(x, Buffer | View)
        ]

    @property
    def operator(self) -> str:
        function = getattr(self.function, "overloadpacket", self.function)
        return str(getattr(function, "__name__", "function"))

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(values_in((self.args, self.kwargs))))

    @property
    def results(self) -> list[Value]:
        return [value for value, _ in self.unpacked]


Step = Stage | Extern
Read = tuple[Stage, ir.Load]


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    constants: dict[Value, object]
    symbols: dict[str, str]
    """The Python expression over the inputs that gives each size symbol."""
    steps: tuple[Step, ...]
    outputs: tuple[object, ...]
    hints: Sizes
    trusts_inputs: bool = True
    """Whether the caller has checked that the inputs are laid out as they were traced."""
    owns_inputs: bool = False
    """Whether dropping an input may free it, as it may a backward pass's saved tensors."""
    traced_as: Mapping[Value, str] = field(default_factory=dict)
    """The name of the traced node that a value is the whole result of, where there is one."""

    @property
    def escaping(self) -> set[Value]:
        """The values that must exist in memory: the caller or a library sees them."""
        values = set(values_in(self.outputs))
        for step in self.steps:
            if isinstance(step, Extern):
                values.update(step.reads)
            elif step.buffer.overwrites:
                values.update((step.buffer, step.buffer.overwrites))
            elif step.is_check:
                values.add(step.buffer)
        return values


def leaves_of(argument: object) -> Iterator[object]:
    if isinstance(argument, list | tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from leaves_of(item)
    else:
        yield argument


def values_in(argument: object) -> Iterator[Value]:
    for leaf in leaves_of(argument):
        if isinstance(leaf, Value | View):
            yield leaf.buffer if isinstance(leaf, View) else leaf


def without_dead_steps(graph: Graph) -> Graph:
    live: set[Value] = set(values_in(graph.outputs))
    inputs = {*graph.inputs, *graph.constants}
    steps = []
    for step in reversed(graph.steps):
        has_effect = any(value.owners & inputs for value in step.overwritten)
        if isinstance(step, Extern):
            has_effect |= step.is_ordered or step.is_barrier
        else:
            has_effect |= step.is_check
        if has_effect or live.intersection(step.results):
            live.update(step.reads)
            steps.append(step)
    return replace(graph, steps=tuple(reversed(steps)))
