"""Sums, extremes, moments and softmax."""

import math
from collections.abc import Callable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import as_bits, copysign, is_finite
from loopfuse.compiler.graph import HostExpression
from loopfuse.compiler.index import ZERO, Index, flatten, product
from loopfuse.compiler.ir import Node
from loopfuse.compiler.products import softmax_weight
from loopfuse.lowering.assertions import require_condition
from loopfuse.lowering.builder import Body, Builder, Scalar, lowers
from loopfuse.lowering.tensor import Position, Tensor
from loopfuse.lowering.torch_internals import aten, prims

Dims = int | Sequence[int] | None

_FLOAT32_EXPONENT_MASK = 0x7F800000


class _Rows:
    """A tensor whose dimensions `dims` are being reduced. None, or none at all, means all."""

    def __init__(self, b: Builder, x: Tensor, dims: Dims, dtype: DType | None = None) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self.b, self.x, self.dtype = b, x, dtype or x.dtype
        self.dims = sorted({x.dim(dim) for dim in listed}) if x.rank else []
        self.length: Index = product(x.shape[dim] for dim in self.dims)

    def element(self, at: Position) -> Node:
        return ir.cast(self.b.read(self.x, at, self.dtype), self.dtype.arithmetic)

    @property
    def count(self) -> Node:
        return ir.cast(ir.position(self.length), self.dtype.arithmetic)

    def reduce(self, kind: str, element: Body | None = None) -> Tensor:
        return self.b.reduce(kind, self.x.shape, self.dims, element or self.element)

    def result(
        self, finish: Callable[..., Node], *reduced: Tensor, which: int | None = None
    ) -> Tensor:
        """The operator's result, from values that there is one of for each row."""
        if len(self.b.shape) < self.x.rank:
            reduced = tuple(each.without(self.dims) for each in reduced)
        return self.b.result(lambda at: finish(*(each.read(at) for each in reduced)), which)

    def require_elements(self, exception: type[Exception] = IndexError) -> None:
        """Raise `exception` on the host, as eager does, if data leaves the rows empty."""
        if not (self.b.sizes.is_backed(self.length) or ZERO.is_below(self.length)):
            has_elements = HostExpression(f"{self.length} > 0")
            message = f"{self.b.origin.operator}(): the reduced dimensions have no elements"
            arguments = [has_elements, exception, message]
            self.b.call(require_condition, arguments, "it checks a size", is_barrier=True)

    def reduced(self, kind: str, which: int | None = None) -> Tensor:
        return self.result(lambda value: value, self.reduce(kind), which=which)


def _plain(kind: str) -> Callable[..., Tensor]:
    def lowering(b: Builder, x: Tensor, dim: Dims = None, *_: object, **__: object) -> Tensor:
        rows = _Rows(b, x, dim, b.dtype)
        if kind in ("max", "min"):
            rows.require_elements(RuntimeError if dim in (None, []) else IndexError)
        return rows.reduced(kind)

    return lowering


lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(_plain("sum"))
lowers(aten.prod.default, aten.prod.dim_int, prims.prod)(_plain("prod"))
lowers(aten.amax, aten.max.default, prims.amax)(_plain("max"))
lowers(aten.amin, aten.min.default, prims.amin)(_plain("min"))


def _truth(kind: str) -> Callable[..., Tensor]:
    def lowering(b: Builder, x: Tensor, dim: Dims = None, *_: object) -> Tensor:
        rows = _Rows(b, x, dim, DType.BOOL)
        if dim is not None and not isinstance(dim, int) and not dim:  # here, none means none
            return b.result(rows.element)
        return rows.result(lambda found: found > 0, rows.reduce(kind))  # also right for no elements

    return lowering


lowers(aten.any)(_truth("max"))
lowers(aten.all)(_truth("min"))


@lowers(aten.aminmax.default)
def _aminmax(b: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> list[Tensor]:
    rows = _Rows(b, x, dim)
    rows.require_elements(RuntimeError if dim is None else IndexError)
    return [rows.reduced("min", 0), rows.reduced("max", 1)]


@lowers(aten.mean.default, aten.mean.dim)
def _mean(b: Builder, x: Tensor, dim: Dims = None, *_: object, **__: object) -> Tensor:
    rows = _Rows(b, x, dim, b.dtype.arithmetic)
    return rows.result(lambda total: total / rows.count, rows.reduce("sum"))


def _position_of(kind: str, rows: _Rows, which: int | None = None) -> Tensor:
    b, x = rows.b, rows.x
    assert x.traced is not None
    rows.require_elements()
    is_short = b.sizes.fits_int32(math.prod(x.traced.shape[dim] for dim in rows.dims))

    def element(at: Position) -> tuple[Node, Node]:
        flat = flatten([at[dim] for dim in rows.dims], [x.shape[dim] for dim in rows.dims])
        return rows.element(at), ir.position(flat, DType.I32 if is_short else DType.I64)

    found = b.reduce(kind, x.shape, rows.dims, element, part=1)
    return rows.result(lambda position: position, found, which=which)


def _extreme(kind: str) -> Callable[..., list[Tensor]]:
    def lowering(b: Builder, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        rows = _Rows(b, x, dim)
        return [rows.reduced(kind, 0), _position_of(f"arg{kind}", rows, 1)]

    return lowering


lowers(aten.argmax)(lambda b, x, dim=None, keepdim=False: _position_of("argmax", _Rows(b, x, dim)))
lowers(aten.argmin)(lambda b, x, dim=None, keepdim=False: _position_of("argmin", _Rows(b, x, dim)))
lowers(aten.max.dim)(_extreme("max"))
lowers(aten.min.dim)(_extreme("min"))


def _moments(takes_root: bool, gives_mean: bool) -> Callable[..., Tensor | list[Tensor]]:
    """The mean of the deviations from a first mean corrects that mean's rounding error."""

    def lowering(
        b: Builder, x: Tensor, dim: Dims = None, correction: Scalar | None = None, **_: object
    ) -> Tensor | list[Tensor]:
        rows = _Rows(b, x, dim)
        statistics = [rows.reduce("sum")]
        if _needs_scaling(rows):
            statistics.append(rows.reduce("max", lambda at: as_bits(abs(rows.element(at)))))

        def compute_deviation(at: Position) -> Node:
            center, unit = _choose_center_and_unit(rows, *(each.read(at) for each in statistics))
            if unit is None:
                return rows.element(at) - center
            return ir.fma(rows.element(at), 1 / unit, -(center * (1 / unit)))

        def finish_spread(squares: Node, excess: Node, *row: Node) -> Node:
            lost = b.read(1 if correction is None else correction, (), squares.dtype)
            count = ir.cast(ir.position(rows.length), squares.dtype)
            bias = _sum_products(excess, excess / rows.count)
            squares = ir.where(is_finite(squares), ir.apply("maximum", squares - bias, 0), squares)
            variance = squares / ir.apply("maximum", count - lost, 0)
            spread = ir.apply("sqrt", variance) if takes_root else variance
            if (unit := _choose_center_and_unit(rows, *row)[1]) is None:
                return spread
            return spread * unit if takes_root else spread * unit * unit

        def finish_mean(excess: Node, *row: Node) -> Node:
            center, unit = _choose_center_and_unit(rows, *row)
            shift = excess / rows.count if unit is None else excess / rows.count * unit
            return ir.where(ir.is_nan(shift), row[0] / rows.count, center + shift)

        squares = rows.reduce("sum", lambda at: _sum_products(*[compute_deviation(at)] * 2))
        excess = rows.reduce("sum", compute_deviation)
        if not gives_mean:
            return rows.result(finish_spread, squares, excess, *statistics)
        mean = rows.result(finish_mean, excess, *statistics, which=1)
        return [rows.result(finish_spread, squares, excess, *statistics, which=0), mean]

    return lowering


def _needs_scaling(rows: _Rows) -> bool:
    """Eager's CPU kernels sum float32 moments in float64, except in layer norm and group norm."""
    is_row_norm = rows.b.origin.operator.endswith(("layer_norm", "group_norm"))
    is_cpu = rows.b.device.kind == "cpu" and not rows.b.settings.targets_gpu
    return is_cpu and rows.dtype is DType.F32 and not is_row_norm


def _choose_center_and_unit(
    rows: _Rows, total: Node, largest_bits: Node | None = None
) -> tuple[Node, Node | None]:
    """Return the value that a row's deviations are measured from, and their unit, if not 1.

    The unit is the power of two below the row's largest magnitude, whose bits are `largest_bits`.
    In that unit no square overflows or underflows. That magnitude replaces a mean that overflowed.
    """
    mean = total / rows.count
    if largest_bits is None:
        return mean, None
    largest = ir.bitcast(largest_bits, DType.F32)
    normal = ir.apply("maximum", ir.apply("minimum", largest, 2.0**126), 2.0**-126)
    unit = ir.bitcast(as_bits(normal) & _FLOAT32_EXPONENT_MASK, DType.F32)
    return ir.where(is_finite(mean), mean, copysign(largest, mean)), unit


def _sum_products(left: Node, right: Node) -> Node:
    """Return `left * right`, or for complex numbers the sum of the products of their parts."""
    if not left.dtype.is_complex:
        return left * right
    real, imaginary = (x * y for x, y in zip(ir.unpack(left), ir.unpack(right), strict=True))
    return real + imaginary


lowers(aten.var.correction, prims.var)(_moments(takes_root=False, gives_mean=False))
lowers(aten.std.correction)(_moments(takes_root=True, gives_mean=False))
lowers(aten.var_mean.correction)(_moments(takes_root=False, gives_mean=True))
lowers(aten.std_mean.correction)(_moments(takes_root=True, gives_mean=True))


def _exponentials(rows: _Rows) -> tuple[Tensor, Body, Tensor]:
    """Each row's peak, exp(x - peak), and its sum."""
    peak = rows.reduce("max")

    def exponential(at: Position) -> Node:
        return ir.apply("decay", rows.element(at) - peak.read(at))

    return peak, exponential, rows.reduce("sum", exponential)


def _softmax(b: Builder, x: Tensor, dim: int, dtype: DType, zeroes_masked_rows: bool) -> Tensor:
    peak, exponential, total = _exponentials(_Rows(b, x, dim, dtype))

    def body(at: Position) -> Node:
        return softmax_weight(exponential(at), peak.read(at), total.read(at), zeroes_masked_rows)

    return b.result(body)


lowers(aten._softmax.default)(lambda b, x, dim, _: _softmax(b, x, dim, x.dtype, False))
lowers(aten._safe_softmax)(lambda b, x, dim, dtype=None: _softmax(b, x, dim, b.dtype, True))


@lowers(aten.logsumexp.default)
def _logsumexp(b: Builder, x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    rows = _Rows(b, x, dim, b.dtype)
    peak, _, total = _exponentials(rows)

    def finish(peak: Node, total: Node) -> Node:
        is_infinite = ir.apply("eq", ir.apply("abs", peak), math.inf)
        return ir.where(is_infinite, peak, ir.apply("log", total) + peak)

    return rows.result(finish, peak, total)
