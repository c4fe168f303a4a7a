"""Running sums, products and extremes along one dimension."""

import functools

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import axes_of, coordinates
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.tensor import Tensor
from loopfuse.lowering.torch_internals import aten


def _running(b: Builder, kind: str, x: Tensor, dim: int, value: Node) -> Node:
    """The scan of `value`, which like the result is written over the coordinates of `x`."""
    at = coordinates(x.shape)
    if value.dtype.is_complex:
        return ir.pack(value.dtype, *(_running(b, kind, x, dim, p) for p in ir.unpack(value)))
    for axis in axes_of(at[x.dim(dim) :][:1]):
        value = b.temporary(x.shape, ir.Scan(kind, value, axis)).read(at)
    return value


def _accumulated(b: Builder, x: Tensor, dim: int, kind: str, **_: object) -> Tensor:
    dtype = b.dtype.arithmetic
    if b.dtype.part is DType.F32 and not b.is_cuda:  # as eager accumulates
        dtype = DType.C128 if dtype.is_complex else DType.F64
    return b.result(lambda at: _running(b, kind, x, dim, ir.cast(b.read(x, at, b.dtype), dtype)))


lowers(aten.cumsum.default)(functools.partial(_accumulated, kind="sum"))
lowers(aten.cumprod.default)(functools.partial(_accumulated, kind="prod"))
lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)(
    functools.partial(_accumulated, kind="logaddexp")
)


def _extreme(b: Builder, x: Tensor, dim: int, kind: str) -> list[Tensor]:
    assert x.traced is not None
    at = coordinates(x.shape)
    value = b.read(x, at, x.dtype.arithmetic)
    best = _running(b, kind, x, dim, value)
    is_short = not x.rank or b.sizes.fits_int32(x.traced.shape[dim])
    here = ir.position(
        coordinates(x.at_least_1d().shape)[dim], DType.I32 if is_short else DType.I64
    )
    found = _running(b, "max", x, dim, ir.where(ir.equal(value, best) | ir.is_nan(value), here, 0))
    return [b.result(lambda _: best, 0), b.result(lambda _: found, 1)]


lowers(aten.cummax.default)(functools.partial(_extreme, kind="cummax"))
lowers(aten.cummin.default)(functools.partial(_extreme, kind="cummin"))
