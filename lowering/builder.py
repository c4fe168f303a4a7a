"""What a lowering works with: the traced result of its operator, and ways to add stages."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from loopfuse.compiler import ir, reductions
from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import (
    CallKind,
    Extern,
    HostExpression,
    Origin,
    Stage,
    Step,
    axes_of,
    coordinates,
)
from loopfuse.compiler.index import ONE, ZERO, Index, volume
from loopfuse.compiler.strides import strides_following
from loopfuse.compiler.traversal import loads, walk
from loopfuse.lowering import packed
from loopfuse.lowering.sizes import SizeConverter
from loopfuse.lowering.symbols import SYMBOLIC
from loopfuse.lowering.tensor import DTYPES, Position, Tensor, Unsupported, obstacle
from loopfuse.lowering.torch_internals import OpOverloadPacket, storage_identity

Scalar = bool | int | float | complex | Index | HostExpression
Operand = Tensor | Scalar
Body = Callable[[Position], ir.Node]

LOWERINGS: dict[object, Callable[..., Any]] = {}


def lowers[Lowering: Callable[..., Any]](*operators: Any) -> Callable[[Lowering], Lowering]:
    """Register a function that takes a `Builder`, then the operator's own arguments."""

    def register(function: Lowering) -> Lowering:
        for operator in operators:
            if isinstance(operator, OpOverloadPacket):
                overloads = [getattr(operator, name) for name in operator.overloads()]
                LOWERINGS.update(dict.fromkeys(overloads, function))
            else:
                LOWERINGS[operator] = function
        return function

    return register


@dataclass(frozen=True)
class Settings:
    eager_random: bool
    cpu_is_cpp: bool
    calls_torch_natively: bool = False
    """Whether a C++ launch may call PyTorch's matrix products itself."""
    targets_gpu: bool = False
    """Whether its CPU tensors only stand for a GPU's, as those of generated Triton code do."""
    template_wins: Callable[[Sequence[torch.Tensor], bool], bool] | None = None
    """Whether Triton multiplies two traced matrices faster, given whether it saves another pass."""


class Builder:
    def __init__(
        self,
        sizes: SizeConverter,
        settings: Settings,
        keeps_storage_exact: bool,
        exposed: Counter[int],
    ) -> None:
        self.settings = settings
        self.keeps_storage_exact = keeps_storage_exact
        """Whether the graph may look at memory that lies between a result's elements."""
        self.exposed = exposed
        """The traced storages that it returns or mutates, and how many tensors share each."""
        self.calls_mutating_operators = False
        self.sizes = sizes
        self.steps: list[Step] = []
        self.traced_buffers: dict[Buffer, torch.Tensor] = {}
        self.seeds: dict[Device, Tensor] = {}
        self.computed: dict[object, Buffer] = {}
        self._serial, self._streams = itertools.count(), itertools.count()

        # Of the operator that is being lowered:
        self.traced: Any = None
        self.origin = Origin("")
        self.may_overwrite: Buffer | None = None
        """Its first operand's buffer, if the result may take over that memory."""
        self.used_results: set[int] = set()
        """Of several results, those that anything reads."""
        self.feeds_aten = False
        """Whether an operator with no lowering reads its result."""
        self.use_keys(None)

    @property
    def first_result(self) -> torch.Tensor:
        traced = self.traced
        results = traced if isinstance(traced, tuple | list) else [traced]
        result: torch.Tensor = next(each for each in results if each is not None)
        return result

    @property
    def dtype(self) -> DType:
        return DTYPES[self.first_result.dtype]

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.sizes.indices(self.first_result.shape)

    @property
    def device(self) -> Device:
        return _device_of(self.first_result)

    @property
    def is_cuda(self) -> bool:
        return self.device.kind == "cuda"

    @property
    def is_cpp(self) -> bool:
        return self.device.kind == "cpu" and self.settings.cpu_is_cpp

    def fresh(self, prefix: str = "b") -> str:
        return f"{prefix}{next(self._serial)}"

    def next_stream(self) -> int:
        return next(self._own_streams if self.keys else self._streams)

    def use_keys(self, keys: Tensor | None) -> None:
        """The seed of a random operator that must draw the same numbers in two graphs."""
        self.keys, self._own_streams = keys, itertools.count()

    def hint(self, index: Index) -> int:
        return index.evaluate(self.sizes.hints)

    def buffer_like(
        self, traced: torch.Tensor, name: str = "", may_alias: tuple[Value, ...] = ()
    ) -> Buffer:
        buffer = Buffer(
            name or self.fresh(),
            may_alias,
            dtype=DTYPES[traced.dtype],
            shape=self.sizes.indices(traced.shape),
            strides=self.sizes.indices(traced.stride()),
            device=_device_of(traced),
        )
        self.traced_buffers[buffer] = traced
        return buffer

    def held(self, traced: object, name: str = "", may_alias: tuple[Value, ...] = ()) -> Any:
        """How lowerings see something that the host holds."""
        if isinstance(traced, SYMBOLIC):
            return self.sizes.scalar(traced)
        if isinstance(traced, torch.Tensor) and not obstacle(traced):
            return Tensor.whole(self.buffer_like(traced, name, may_alias), traced)
        return Value(name or self.fresh("v"), may_alias)

    def slack(self, buffer: Buffer) -> int:
        """Negative if elements may overlap, positive if there are gaps, else zero."""
        dims = zip(map(self.hint, buffer.strides), map(self.hint, buffer.shape), strict=True)
        span, has_gaps = 1, False
        for stride, size in sorted(dim for dim in dims if dim[1] > 1):
            if stride < span:
                return -1
            has_gaps |= stride > span
            span += stride * (size - 1)
        return int(has_gaps)

    def result(self, body: Body, which: int | None = None, is_private: bool = False) -> Tensor:
        """The operator's result, or one of several: `body` rounded to the traced dtype.

        Equal results share a buffer, unless one `is_private`, as it must be to be overwritten.
        """
        traced = self.traced if which is None else self.traced[which]
        if ZERO in self.sizes.indices(traced.shape):
            return self.empty(traced)
        buffer = self.buffer_like(traced)
        slack = self.slack(buffer)
        if slack < 0 or (self.keeps_storage_exact and (slack or traced.storage_offset() != 0)):
            raise Unsupported("the result has an irregular layout")
        value = ir.cast(body(coordinates(buffer.shape)), buffer.dtype)
        if not is_private and storage_identity(traced) not in self.exposed:
            twin = self.computed.setdefault((value, buffer.layout), buffer)
            if twin is not buffer:
                return Tensor.whole(twin, traced)
        self.define(buffer, value)
        return Tensor.whole(buffer, traced)

    def empty(self, traced: torch.Tensor) -> Tensor:
        """A result that is only allocated."""
        buffer = self.buffer_like(traced)
        options = {"dtype": traced.dtype, "device": traced.device}
        layout = [buffer.shape, buffer.strides]
        self.call(torch.empty_strided, layout, "it only allocates", buffer, options=options)
        return Tensor.whole(buffer, traced)

    def temporary(
        self, shape: Sequence[Index], value: ir.Node, strides: Sequence[Index] | None = None
    ) -> Tensor:
        """`value`, which is written over `coordinates(shape)`, laid out like what it reads.

        With `strides` it is certain to be stored, and with those.
        """
        reads = [load.buffer.address(load.indices) for load in loads([value])]
        model = max(reads, key=lambda address: len(address.axes), default=ZERO)
        buffer = Buffer(
            self.fresh(),
            dtype=value.dtype,
            shape=tuple(shape),
            strides=tuple(strides or strides_following(shape, model, self.sizes.hints)),
            device=self.device,
        )
        self.define(buffer, value, fixes_layout=strides is not None)
        return Tensor.whole(buffer)

    def define(self, buffer: Buffer, value: ir.Node, **flags: bool) -> None:
        at = coordinates(buffer.shape)
        self.add(Stage(buffer, axes_of(at), at, value, (self.origin,), **flags))  # type: ignore[arg-type]

    def add(self, stage: Stage) -> None:
        nodes = walk(stage.roots)
        if any(isinstance(n, ir.Load) and n.buffer.device != stage.buffer.device for n in nodes):
            raise Unsupported("its tensors are on different devices")
        if any(node.dtype.is_packed for node in nodes):
            stage = replace(stage, body=packed.expanded(stage.body))
        self.steps.append(stage)

    def reduce(
        self,
        kind: str,
        shape: Sequence[Index],
        dims: Sequence[int],
        element: Callable[[Position], ir.Node | tuple[ir.Node, ...]],
        part: int = 0,
        unrolled_up_to: int = 1,
    ) -> Tensor:
        """`element` merged over `dims`, which remain with size 1."""
        kept = [ONE if dim in dims else size for dim, size in enumerate(shape)]
        swept, free = coordinates(shape, "r"), coordinates(kept)
        position = tuple((swept if dim in dims else free)[dim] for dim in range(len(shape)))
        fields = element(position)
        state = fields if isinstance(fields, tuple) else (fields,)
        over = frozenset(axes_of([swept[dim] for dim in dims]))

        def merged(kind: str, state: tuple[ir.Node, ...], part: int) -> Tensor:
            node, count = ir.Reduce(kind, state, over, part), volume(over).constant
            if count == 0:
                return self.temporary(kept, reductions.REDUCTIONS[kind].initial(state)[part])
            is_unrolled = count is not None and count <= unrolled_up_to
            return self.temporary(kept, reductions.unrolled(node) if is_unrolled else node)

        if not state[0].dtype.is_complex:
            return merged(kind, state, part)
        parts = ir.unpack(state[0])
        halves = [
            merged("complex_prod", parts, at) if kind == "prod" else merged(kind, (half,), 0)
            for at, half in enumerate(parts)
        ]
        return self.temporary(kept, ir.pack(state[0].dtype, *(half.read(free) for half in halves)))

    def is_host_scalar(self, operand: Operand) -> bool:
        return not isinstance(operand, Tensor) or (
            not operand.shape and operand.device.kind == "cpu" and self.is_cuda
        )

    def read(self, operand: Operand, position: Position, dtype: DType) -> ir.Node:
        """An element of a tensor, or a scalar, as `dtype`."""
        if isinstance(operand, Tensor):
            if not self.is_host_scalar(operand):
                return ir.cast(operand.read(position), dtype)
            if operand.dtype.is_complex:
                raise Unsupported("it takes a complex scalar from another device")
            name = self.fresh("item")
            self.call(torch.Tensor.item, [operand.on_host], "it reads a scalar", symbol=name)
            operand = HostExpression(name, operand.dtype.is_float)
        if isinstance(operand, HostExpression):
            return ir.cast(
                ir.Param(operand.text, DType.F64 if operand.is_float else DType.I64), dtype
            )
        if isinstance(operand, Index):
            return ir.cast(ir.position(operand), dtype)
        if isinstance(operand, complex) and not dtype.is_complex:
            raise Unsupported("it takes a complex number as a real one")
        return ir.number(operand, dtype)

    def call(
        self,
        function: object,
        arguments: Sequence[object],
        reason: str,
        result: Value | None = None,
        symbol: str | None = None,
        is_ordered: bool = False,
        is_barrier: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        """A host call that a lowering needs for itself."""
        self.steps.append(
            Extern(
                function,
                tuple(arguments),
                options or {},
                ((result, ""),) if result else (),
                (self.origin,),
                CallKind.HOST,
                reason,
                symbols=((symbol, "{}"),) if symbol else (),
                is_ordered=is_ordered,
                is_barrier=is_barrier or symbol is not None,
            )
        )


def _device_of(tensor: torch.Tensor) -> Device:
    return Device(tensor.device.type, tensor.device.index or 0)
