"""Tensors that are made from nothing: constants and ranges."""

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Index
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, Operand, Scalar, lowers
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten, prims


def _filled(b: Builder, value: Operand, pin_memory: bool | None = None, **_: object) -> Tensor:
    if pin_memory:
        raise Unsupported("it pins memory")
    return b.result(lambda _: b.read(value, (), b.dtype))


lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)(
    lambda b, *args, **options: _filled(b, args[-1], **options)
)
lowers(aten.ones, aten.ones_like, aten.new_ones)(lambda b, *_, **options: _filled(b, 1, **options))
lowers(aten.zero, aten._efficientzerotensor, aten.zeros, aten.zeros_like, aten.new_zeros)(
    lambda b, *_, **options: _filled(b, 0, **options)
)


@lowers(
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)
def _empty(b: Builder, *_: object, pin_memory: bool | None = None, **__: object) -> Tensor:
    if b.slack(b.buffer_like(b.traced)) and not pin_memory:
        return b.empty(b.traced)
    # Zeros are as good as any contents, and vanish into a kernel that overwrites them.
    return _filled(b, 0, pin_memory)


def _progression(b: Builder, start: Scalar, step: Scalar) -> Tensor:
    is_whole = isinstance(start, int | Index) and isinstance(step, int | Index)
    if not (is_whole or b.dtype.is_float):
        raise Unsupported("it makes integers from fractional steps")
    # Eager accumulates in float64 on the CPU, and in the arithmetic type on CUDA.
    dtype = DType.I64 if is_whole else b.dtype.arithmetic if b.is_cuda else DType.F64

    def body(at: Position) -> Node:
        count = ir.cast(ir.position(at[0]), dtype)
        return count * b.read(step, (), dtype) + b.read(start, (), dtype)

    return b.result(body)


lowers(aten.arange.default)(lambda b, end, **_: _progression(b, 0, 1))
lowers(aten.arange.start, aten.arange.start_step)(
    lambda b, start, end, step=1, **_: _progression(b, start, step)
)
lowers(prims.iota)(lambda b, length, *, start, step, **_: _progression(b, start, step))


def _evenly_spaced(b: Builder, start: Operand, end: Operand, at: Position, dtype: DType) -> Node:
    """As in eager, the ends are first rounded, and the second half counts back from the end."""
    first, last = (ir.cast(b.read(each, (), b.dtype), dtype) for each in (start, end))
    (steps,) = b.shape
    step = (last - first) / ir.cast(ir.position(steps - 1), dtype)
    is_early = ir.less(at[0] * 2 + 1, steps)
    count = ir.where(
        is_early, *(ir.cast(ir.position(i), dtype) for i in (at[0], at[0] + 1 - steps))
    )
    nearest = ir.where(is_early, first, last)
    value = ir.fma(step, count, nearest) if dtype.is_float else step * count + nearest
    return ir.where(ir.less(steps, 2), first, value)


@lowers(aten.linspace)
def _linspace(b: Builder, start: Operand, end: Operand, _: object, **__: object) -> Tensor:
    dtype = b.dtype.arithmetic
    if not (dtype.is_float or dtype.is_complex):
        dtype = DType.F32 if b.is_cuda else DType.F64
    return b.result(lambda at: _evenly_spaced(b, start, end, at, dtype))


@lowers(aten.logspace)
def _logspace(
    b: Builder, start: Operand, end: Operand, _: object, base: Scalar = 10.0, **__: object
) -> Tensor:
    dtype = DType.F32 if b.is_cuda and b.dtype is not DType.F64 else DType.F64
    return b.result(
        lambda at: ir.apply(
            "pow", b.read(base, (), dtype), _evenly_spaced(b, start, end, at, dtype)
        )
    )


@lowers(aten.eye.default, aten.eye.m)
def _eye(b: Builder, *_: object, **__: object) -> Tensor:
    return b.result(lambda at: ir.within(at[0], at[1], at[1] + 1))
