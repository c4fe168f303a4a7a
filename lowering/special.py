"""Special functions, written without branches so that they vectorise on both targets."""

import functools
import math
from collections.abc import Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import copysign, is_finite, is_infinite, polynomial
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import loop
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.pointwise import elementwise, register
from loopfuse.lowering.tensor import Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B2, B4, and so on."""


def _polygamma_of_positive(x: Node, order: int) -> Node:
    """Step up by the recurrence to where the asymptotic series is accurate."""
    steps, terms = (6, 3) if x.dtype is DType.F32 else (12, 7)
    inverse = 1 / (x + steps)
    square = inverse * inverse
    if order:
        series = polynomial(square, _BERNOULLI[:terms][::-1])
        total = ir.fma(square, ir.fma(inverse, series, 0.5), inverse)
    else:
        scaled = [number / (2 * k) for k, number in enumerate(_BERNOULLI[:terms], 1)]
        total = inverse * ir.fma(inverse, polynomial(square, scaled[::-1]), 0.5)
    for step in reversed(range(steps)):
        term = 1 / (x + step)
        total = ir.fma(term, term, total) if order else total + term
    return total if order else ir.apply("log", x + steps) - total


def _digamma(x: Node) -> Node:
    angle = (x - ir.apply("nearbyint", x)) * math.pi
    value = _polygamma_of_positive(ir.where(x < 0, 1 - x, x), 0)
    reflected = value - math.pi * ir.apply("cos", angle) / ir.apply("sin", angle)
    value = ir.where(x < 0, ir.where(ir.equal(angle, 0), math.nan, reflected), value)
    return ir.where(ir.equal(x, 0), copysign(ir.const(math.inf, x.dtype), -x), value)


def _trigamma(x: Node) -> Node:
    sine = ir.apply("sin", x * math.pi)  # not reduced first, so finite at the poles as in eager
    value = _polygamma_of_positive(ir.where(x < 0.5, 1 - x, x), 1)
    return ir.where(x < 0.5, math.pi**2 / (sine * sine) - value, value)


register("digamma", _digamma)


@lowers(aten.polygamma.default)
def _polygamma(b: Builder, order: int, x: Tensor) -> Tensor:
    if order not in (0, 1):
        raise Unsupported("its order is above 1")
    return elementwise(b, _trigamma if order else _digamma, x)


_Fits = Sequence[tuple[float, float, Sequence[float]]]

# Chebyshev fits of erfinv(x) / x, as (start, centre, coefficients). The first of each type is in
# w = -log(1 - x^2), and the others are in sqrt(w).
# fmt: off
_ERFINV_F32: _Fits = (
    (0, 2.5, (
        -8.93192597e-09, 2.33359672e-08, 4.68131348e-07, -3.46398527e-06, -4.97241969e-06,
        0.000218349386, -0.00125272639, -0.00417739288, 0.246640279, 1.50140936,
    )),
    (2.2, 3.1, (
        0.000133349022, -0.000205132482, -0.00029225925, 0.00136739072, -0.00271799833,
        0.00410770058, -0.00569609986, 0.00746143024, 1.00335611, 2.93323165,
    )),
)
_ERFINV_F64: _Fits = (
    (0, 3.125, (
        3.240704459379902e-21, -1.113483769832702e-21, -3.4996044354754177e-19,
        1.150022252066253e-18, 1.557432024623325e-17, -1.3016928016796445e-16,
        -4.0282154327661744e-17, 6.596407712420834e-15, -4.001237735091896e-14,
        -8.118399443074353e-14, 2.6304834740560442e-12, -1.2976885526532075e-11,
        -5.414287198084716e-11, 1.0512181539804126e-09, -4.11266082002324e-09,
        -2.9070382262927266e-08, 4.234788173782339e-07, -1.3654691850603575e-06,
        -1.3882523394405316e-05, 0.00018673420802464837, -0.000740702534154477,
        -0.00603367087142785, 0.2401581824255883, 1.6536545626831027,
    )),
    (2.5, 3.25, (
        -1.5102695423335065e-08, 6.969241977629694e-10, 1.3104351499972014e-07,
        -2.713451105439456e-07, -2.7004219280868947e-08, 1.4987130784186127e-06,
        -3.986084395214756e-06, 2.9257291901789823e-06, 1.2465167157087251e-05,
        -4.731898412011245e-05, 6.828708654753377e-05, 2.4031257015092525e-05,
        -0.00035503780975963814, 0.0009532893637435638, -0.0016882755357337071,
        0.0024914420969817607, -0.003751208508215561, 0.00537091455357168, 1.0052589676941652,
        3.0838856104922208,
    )),
    (4, 5.0625, (
        2.4693196084563386e-11, 5.2539723352069946e-12, -3.6695811798665887e-10,
        1.1413797834714118e-09, -2.4618581103572143e-09, 5.206679409454597e-09,
        -1.035912973071095e-08, 2.0462406614365618e-08, -5.2303616601660486e-08,
        1.9554125428267044e-07, -8.872261362380853e-07, 4.115367347100737e-06,
        -1.806295196349879e-05, 7.010167345254419e-05, -0.00019677853804059186,
        -0.00017730336124786207, 1.0102806778035605, 4.913049587233785,
    )),
)
# fmt: on


def _erfinv(x: Node) -> Node:
    (_, centre, coefficients), *tails = _ERFINV_F32 if x.dtype is DType.F32 else _ERFINV_F64
    w = -ir.apply("log", (1 - x) * (1 + x))
    ratio, root = polynomial(w - centre, coefficients), ir.apply("sqrt", w)
    for start, centre, coefficients in tails:
        ratio = ir.where(root > start, polynomial(root - centre, coefficients), ratio)
    return x * ir.where(ir.equal(abs(x), 1), math.inf, ratio)


register("erfinv", _erfinv)


def _bessel_i(x: Node, order: int, is_scaled: bool) -> Node:
    """The power series near zero, and the asymptotic series beyond."""
    limit, terms = (9, 17) if x.dtype is DType.F32 else (19, 38)
    size = abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]
    near = polynomial(size * size * 0.25, powers[::-1])
    near = near * size * 0.5 if order else near
    inverse_powers = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, terms):
        inverse_powers.append(inverse_powers[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    far = polynomial(1 / size, inverse_powers[::-1])
    if is_scaled:
        near *= ir.apply("exp", -size)
    else:
        far *= ir.apply("exp", size)
    value = ir.where(size <= limit, near, far / ir.apply("sqrt", size))
    return copysign(value, x) if order else value


register("i0", functools.partial(_bessel_i, order=0, is_scaled=False))
register("special_i0e", functools.partial(_bessel_i, order=0, is_scaled=True))
register("special_i1", functools.partial(_bessel_i, order=1, is_scaled=False))
register("special_i1e", functools.partial(_bessel_i, order=1, is_scaled=True))

_LARGE_SHAPE = 1e4
"""From here the series would take hundreds of terms, and Temme's expansion is accurate."""


def _gamma_series(a: Node, x: Node, is_wanted: Node, tolerance: float) -> Node:
    def step(total: Node, term: Node, shape: Node) -> tuple[Node, Sequence[Node]]:
        later = term * x / shape
        return is_wanted & (term > total * tolerance), [total + later, later, shape + 1]

    one = ir.const(1, a.dtype)
    return loop([one, one, a + 1], step, trips=20) / a


def _gamma_fraction(a: Node, x: Node, is_wanted: Node, tolerance: float) -> Node:
    """Legendre's continued fraction, by Steed's method."""

    def step(total: Node, term: Node, d: Node, k: Node) -> tuple[Node, Sequence[Node]]:
        numerator = k * (a - k)
        next_d = 1 / ir.fma(numerator, d, x - a + 2 * k + 1)
        later = -numerator * d * next_d * term
        return is_wanted & (abs(term) > total * tolerance), [total + later, later, next_d, k + 1]

    first = 1 / (x - a + 1)
    return loop([first, first, first, ir.const(1, a.dtype)], step, trips=20)


def _gamma_tail_of_large_shape(a: Node, x: Node) -> Node:
    """The lower function where x < a, else the upper one."""
    excess = (x - a) / a
    is_near = abs(excess) < 0.01
    series = excess * excess * polynomial(excess, [(-1) ** k / k for k in range(9, 1, -1)])
    exponent = ir.where(is_near, series, excess - ir.apply("log1p", excess))
    eta = copysign(ir.apply("sqrt", 2 * exponent), excess)
    first = ir.where(
        is_near, polynomial(eta, [1 / 864, -2 / 135, 1 / 12, -1 / 3]), 1 / excess - 1 / eta
    )
    second = polynomial(ir.where(abs(eta) < 1, eta, 0), [1 / 378, -1 / 288, -1 / 540])
    rest = (first + second / a) * ir.apply("exp", -a * exponent) / ir.apply("sqrt", 2 * math.pi * a)
    return ir.apply("erfc", ir.apply("sqrt", a * exponent)) * 0.5 + ir.where(x < a, -rest, rest)


def _incomplete_gamma(a: Node, x: Node, is_upper: bool) -> Node:
    """In float64, because the terms of the exponent cancel."""
    tolerance = 2.0**-26 if a.dtype is DType.F32 else 2.0**-53
    a, x = ir.cast(a, DType.F64), ir.cast(x, DType.F64)
    is_ordinary = (a > 0) & (x > 0) & is_finite(a) & is_finite(x)
    is_large = a > _LARGE_SHAPE
    finds_lower = x < ir.where(is_large, a, a + 1)
    sums = is_ordinary & ~is_large
    total = ir.where(
        finds_lower,
        _gamma_series(a, x, sums & finds_lower, tolerance),
        _gamma_fraction(a, x, sums & ~finds_lower, tolerance),
    )
    tail = total * ir.apply("exp", a * ir.apply("log", x) - x - ir.apply("lgamma", a))
    tail = ir.where(is_large, _gamma_tail_of_large_shape(a, x), tail)
    value = ir.where(finds_lower, *((1 - tail, tail) if is_upper else (tail, 1 - tail)))

    # The order of these limits is eager's, which decides where the other operand is NaN.
    nothing, everything = (1, 0) if is_upper else (0, 1)
    value = ir.where(is_infinite(x), everything, value)
    value = ir.where(
        is_infinite(a), ir.where(is_infinite(x), math.nan, ir.const(nothing, a.dtype)), value
    )
    value = ir.where(ir.equal(x, 0), nothing, value)
    value = ir.where(
        ir.equal(a, 0), ir.where(x > 0, ir.const(everything, a.dtype), math.nan), value
    )
    return ir.where((a < 0) | (x < 0), math.nan, value)


register("igamma", functools.partial(_incomplete_gamma, is_upper=False))
register("igammac", functools.partial(_incomplete_gamma, is_upper=True))
