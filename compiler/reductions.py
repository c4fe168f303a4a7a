"""Each kind of reduction, as an initial state and a merge of two states.

Both are written in scalar operators, so the printers need no code for any one kind. An element
enters as a state of its own: `(x,)` for a sum, `(x, position)` for argmax, `(x, 1)` for the
softmax pair and `(x, 0, 1)` for Welford's triple.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType, Number
from loopfuse.compiler.index import Atom, Axis, as_index, volume
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import Rewriter

State = tuple[Node, ...]

SHORT = 8
"""A reduction of up to this many elements can be written out as pointwise arithmetic."""

_FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Reduction:
    neutral: Callable[[DType], Sequence[Number]]
    merge: Callable[[State, State], State]
    accumulates_error: bool = False
    """Whether a long run of floating-point merges must be blocked to stay accurate."""

    ignored: Callable[[DType], Number] | None = None
    """A value whose merge changes nothing, where that is not the first field of `neutral`."""
    counts: bool = False
    """Whether every element changes the state, whatever its value."""

    def masked(self, element: State, mask: Node) -> State | None:
        """An element that has no effect where `mask` is false, if there is such a thing."""
        dtype = element[0].dtype
        ignored = self.ignored(dtype) if self.ignored else self.neutral(dtype)[0]
        return None if self.counts else (ir.where(mask, element[0], ignored), *element[1:])

    def initial(self, like: State) -> State:
        values = self.neutral(like[0].dtype)
        return tuple(ir.const(v, field.dtype) for v, field in zip(values, like, strict=True))


def _by(operator: str) -> Callable[[State, State], State]:
    return lambda a, b: (ir.apply(operator, a[0], b[0]),)


def _arg_extreme(is_max: bool) -> Callable[[State, State], State]:
    """NaN beats every number, and the first of equals wins."""

    def merge(a: State, b: State) -> State:
        (best, best_at), (value, at) = a, b
        no_better = value <= best if is_max else value >= best
        take = ~no_better & ~ir.is_nan(best)
        arrives_in_order = isinstance(at, ir.Position) and [
            axis.index for axis in at.index.axes
        ] == [at.index]
        if not arrives_in_order:
            tie = ir.apply("eq", value, best) | (ir.is_nan(value) & ir.is_nan(best))
            take |= tie & (at < best_at)
        return ir.where(take, value, best), ir.where(take, at, best_at)

    return merge


def _latest_extreme(is_max: bool) -> Callable[[State, State], State]:
    """For scans. Of two zeros, the later one wins."""

    def merge(a: State, b: State) -> State:
        takes = (b[0] >= a[0] if is_max else b[0] <= a[0]) | ir.is_nan(b[0])
        return (ir.where(takes, b[0], a[0]),)

    return merge


def _merge_logarithms(a: State, b: State) -> State:
    high, low = ir.apply("maximum", a[0], b[0]), ir.apply("minimum", a[0], b[0])
    gain = ir.apply("log1p", ir.apply("exp", low - high))
    return (ir.where(abs(high) < math.inf, high + gain, high),)


def _merge_complex_product(a: State, b: State) -> State:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _merge_softmax(a: State, b: State) -> State:
    """The state is (peak, sum of exp(x - peak)). Only the lower side needs rescaling."""
    (peak, total), (other_peak, other_total) = a, b
    scale = ir.apply("decay", -ir.apply("abs", peak - other_peak))
    rises = peak < other_peak
    lower, higher = ir.where(rises, total, other_total), ir.where(rises, other_total, total)
    return ir.apply("maximum", peak, other_peak), ir.apply("fma", lower, scale, higher)


def _lowest_finite(dtype: DType) -> float:
    """Starting from this rather than -inf keeps `-inf - peak` from being NaN."""
    return -_FLOAT32_MAX if dtype is DType.F32 else -sys.float_info.max


def _merge_welford(a: State, b: State) -> State:
    """The state is (mean, sum of squared deviations, count)."""
    (mean, squares, count), (other_mean, other_squares, other_count) = a, b
    delta, total = other_mean - mean, count + other_count
    if other_count is ir.const(1, count.dtype):
        mean += ir.apply("bounded_div", delta, total)
        return mean, ir.apply("fma", delta, other_mean - mean, squares), total
    step = delta * ir.apply("bounded_div", other_count, ir.apply("maximum", total, 1))
    return mean + step, ir.apply("fma", step, delta * count, squares + other_squares), total


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(lambda _: [0], _by("add"), accumulates_error=True),
    "prod": Reduction(lambda _: [1], _by("mul")),
    "max": Reduction(lambda dtype: [dtype.lowest], _by("maximum")),
    "min": Reduction(lambda dtype: [dtype.highest], _by("minimum")),
    "argmax": Reduction(lambda dtype: [dtype.lowest, 0], _arg_extreme(is_max=True)),
    "argmin": Reduction(lambda dtype: [dtype.highest, 0], _arg_extreme(is_max=False)),
    "cummax": Reduction(lambda dtype: [dtype.lowest], _latest_extreme(is_max=True)),
    "cummin": Reduction(lambda dtype: [dtype.highest], _latest_extreme(is_max=False)),
    "logaddexp": Reduction(lambda dtype: [dtype.lowest], _merge_logarithms),
    "complex_prod": Reduction(lambda _: [1, 0], _merge_complex_product, counts=True),
    "softmax": Reduction(
        lambda dtype: [_lowest_finite(dtype), 0],
        _merge_softmax,
        accumulates_error=True,
        ignored=lambda dtype: dtype.lowest,
    ),
    "welford": Reduction(lambda _: [0, 0, 0], _merge_welford, accumulates_error=True, counts=True),
}


def is_short(node: Node) -> bool:
    return isinstance(node, ir.Reduce) and 0 < (volume(node.over).constant or 0) <= SHORT


def unrolled(node: ir.Reduce, only: Axis | None = None) -> Node:
    """A short reduction as a chain of merges. With `only`, its other axes are still reduced."""
    reduction, short = REDUCTIONS[node.kind], [only] if only else sorted(node.over, key=repr)
    axes: list[Atom] = [*short]
    extents = [axis.extent.constant or 0 for axis in short]
    elements = []
    for point in itertools.product(*map(range, extents)):
        at_point = Rewriter(dict(zip(axes, map(as_index, point), strict=True)))
        elements.append(tuple(map(at_point, node.operands)))
    if others := node.over.difference(short):
        return ir.Reduce(node.kind, functools.reduce(reduction.merge, elements), others, node.part)
    if reduction.accumulates_error:  # so that a sum of negative zeros is +0.0, as in eager
        elements.insert(0, reduction.initial(node.operands))
    return functools.reduce(reduction.merge, elements)[node.part]


def one_hot_sum(node: Node) -> Node | None:
    """The value of sum(where(position == chosen, x, 0)), which has at most one term, as a
    classification loss's gradient does."""
    if not (isinstance(node, ir.Reduce) and node.kind == "sum" and len(node.over) == 1):
        return None
    (axis,) = node.over
    match node.operands[0]:
        case ir.Op(name="where", operands=(ir.Op(name="eq", operands=sides), x, ir.Const(value=0))):
            others = [side for side in sides if side is not ir.position(axis.index)]
            if len(others) == 1 and axis not in others[0].axes | x.axes:
                is_hit = (others[0] >= 0) & (others[0] < ir.position(axis.extent))
                return ir.where(is_hit, x + 0, 0)
    return None
