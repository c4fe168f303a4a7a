"""Average and maximum pooling in any number of dimensions, fixed and adaptive, and gradients."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import coordinates
from loopfuse.compiler.index import ZERO, Index, flatten, product, unflatten
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.indexing import checked
from loopfuse.lowering.scatters import scatter
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten
from loopfuse.lowering.windows import Adaptive, Sliding, over_windows

Windows = Mapping[int, Sliding | Adaptive]
Shape = Sequence[Index]


def _sliding(
    count: int,
    shape: Shape,
    pooled: Shape,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Windows:
    """Over the last `count` dimensions. One number in a list stands for each of them."""
    settings = [
        list(each) * (count // len(each)) for each in (kernel, stride or kernel, padding, dilation)
    ]
    return {
        dim: Sliding(shape[dim], pooled[dim], k, s, p, d, ceil_mode)
        for dim, k, s, p, d in zip(range(-count, 0), *settings, strict=True)
    }


def _adaptive(count: int, shape: Shape, pooled: Shape) -> Windows:
    if not all(ZERO.is_below(size) for size in (*shape[-count:], *pooled[-count:])):
        raise Unsupported("it pools a dimension that may be empty")
    return {dim: Adaptive(shape[dim], pooled[dim]) for dim in range(-count, 0)}


def _share(
    total: Node, windows: Windows, at: Position, with_padding: bool, divisor: int | None
) -> Node:
    counts = [window.count(at[dim], with_padding) for dim, window in windows.items()]
    factors = [ir.const(divisor, DType.I64)] if divisor else counts
    count = functools.reduce(operator.mul, (ir.cast(each, total.dtype) for each in factors))
    if total.dtype.is_float:
        return total / count
    if divisor == -1:
        return -total
    return ir.apply("quotient", total, count if divisor else ir.apply("maximum", count, 1))


def _average(
    b: Builder, x: Tensor, windows: Windows, with_padding: bool = True, divisor: int | None = None
) -> Tensor:
    total = over_windows(b, "sum", windows, lambda _, at, mask: _read_or(x, at, mask, 0))
    return b.result(lambda at: _share(total.read(at), windows, at, with_padding, divisor))


def _average_backward(
    b: Builder,
    gradient: Tensor,
    windows: Windows,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    at = coordinates(gradient.shape)
    share = _share(b.read(gradient, at, b.dtype.arithmetic), windows, at, with_padding, divisor)
    shares = b.temporary(gradient.shape, share)
    covering = {dim: window.reverse for dim, window in windows.items()}
    return b.result(
        over_windows(b, "sum", covering, lambda _, at, mask: _read_or(shares, at, mask, 0)).read
    )


def _read_or(x: Tensor, at: Position, mask: Node, otherwise: float) -> Node:
    return ir.where(mask, ir.cast(x.read(at, mask), x.dtype.arithmetic), otherwise)


def _maximum(b: Builder, x: Tensor, windows: Windows) -> list[Tensor]:
    """As in eager, the position is that of the last NaN, or else of the first of the greatest."""
    assert x.traced is not None
    count, lowest = len(windows), x.dtype.lowest
    integer = DType.I32 if b.sizes.fits_int32(math.prod(x.traced.shape[-count:])) else DType.I64
    peak = over_windows(b, "max", windows, lambda _, at, mask: _read_or(x, at, mask, lowest))

    def rank(output: Position, at: Position, mask: Node) -> Node:
        value = _read_or(x, at, mask, lowest)
        flat = ir.position(flatten(at[-count:], x.shape[-count:]), integer)
        as_peak = ir.where(mask & ir.equal(value, peak.read(output)), ~flat, integer.lowest)
        return ir.where(ir.is_nan(value), flat, as_peak)

    best = over_windows(b, "max", windows, rank)
    position = lambda at: ir.apply("maximum", best.read(at), ~best.read(at))
    return [b.result(peak.read, 0), b.result(position, 1)]


def _maximum_backward(count: int, b: Builder, gradient: Tensor, *arguments: Tensor) -> Tensor:
    positions, plane = arguments[-1], b.shape[-count:]

    def target(at: Position) -> Position:
        flat = checked(positions.read(at), product(plane), ir.BAD_GATHER)
        return (*at[:-count], *unflatten(flat, plane))

    return scatter(b, None, gradient.shape, target, gradient.read, "sum")


def _register(count: int) -> None:
    def named(pattern: str) -> object:
        return getattr(aten, pattern.format(f"pool{count}d")).default

    def average_arguments(
        shape: Shape,
        pooled: Shape,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        with_padding: bool = True,
        divisor: int | None = None,
    ) -> tuple[Windows, bool, int | None]:
        windows = _sliding(count, shape, pooled, kernel, stride, padding, (1,), ceil_mode)
        return windows, with_padding, divisor

    lowers(named("avg_{}"))(
        lambda b, x, *rest: _average(b, x, *average_arguments(x.shape, b.shape, *rest))
    )
    lowers(named("avg_{}_backward"))(
        lambda b, g, x, *rest: _average_backward(b, g, *average_arguments(x.shape, g.shape, *rest))
    )
    lowers(named("_adaptive_avg_{}"))(
        lambda b, x, _: _average(b, x, _adaptive(count, x.shape, b.shape))
    )
    lowers(named("_adaptive_avg_{}_backward"))(
        lambda b, g, x: _average_backward(b, g, _adaptive(count, x.shape, g.shape))
    )
    lowers(named("max_{}_with_indices"))(
        lambda b, x, *rest: _maximum(b, x, _sliding(count, x.shape, b.shape, *rest))
    )
    lowers(named("adaptive_max_{}"))(
        lambda b, x, _: _maximum(b, x, _adaptive(count, x.shape, b.shape))
    )
    lowers(named("max_{}_with_indices_backward"), named("adaptive_max_{}_backward"))(
        functools.partial(_maximum_backward, count)
    )


_register(2)
_register(3)


@lowers(aten.unfold_backward.default)
def _unfold_backward(
    b: Builder, gradient: Tensor, _: object, dim: int, size: int, step: int
) -> Tensor:
    if not b.shape:
        return b.result(lambda _: gradient.read([ZERO]))
    if not (isinstance(size, int) and isinstance(step, int)):
        raise Unsupported("its window is not constant")
    dim %= len(b.shape)

    def element(output: Position, at: Position, mask: Node) -> Node:
        return _read_or(gradient, (*at, output[dim] - at[dim] * step), mask, 0)

    covering = Sliding(b.shape[dim], gradient.shape[dim], size, step).reverse
    return b.result(over_windows(b, "sum", {dim: covering}, element).read)
