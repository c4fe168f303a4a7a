"""Each scalar operator on complex numbers, in operators on their real and imaginary parts."""

import math
from collections.abc import Callable

from loopfuse.compiler import ir
from loopfuse.compiler.floats import copysign, is_finite, is_infinite
from loopfuse.compiler.ir import Node

Pair = tuple[Node, Node]


def _divide(a: Node, b: Node, c: Node, d: Node) -> Pair:
    """Smith's method, which squares nothing and so does not overflow."""
    is_flat = abs(c) >= abs(d)
    large, small = ir.where(is_flat, c, d), ir.where(is_flat, d, c)
    first, second = ir.where(is_flat, a, b), ir.where(is_flat, b, a)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real, imaginary = (first + second * ratio) * scale, (second - first * ratio) * scale
    imaginary = ir.where(is_flat, imaginary, -imaginary)
    is_zero = is_flat & ir.equal(c, 0)
    return ir.where(is_zero, a * math.inf, real), ir.where(is_zero, b * math.inf, imaginary)


def _exp(x: Node, y: Node) -> Pair:
    is_large = x > 80  # then exp(x) may overflow where its product with a cosine does not
    first = ir.apply("exp", ir.where(is_large, x * 0.5, x))
    second = ir.where(is_large, first, 1)
    real, imaginary = (first * ir.apply(name, y) * second for name in ("cos", "sin"))
    is_limit = is_infinite(x) & ~is_finite(y)
    imaginary = ir.where(is_limit & (x < 0), 0, imaginary)
    return ir.where(is_limit, first, real), ir.where(ir.equal(y, 0), y, imaginary)


def _log(x: Node, y: Node) -> Pair:
    high, low = ir.apply("maximum", abs(x), abs(y)), ir.apply("minimum", abs(x), abs(y))
    is_near_one = (high > 0.5) & (high < 2)
    ratio = ir.where(low < high, low / high, 1)
    excess = ir.where(is_near_one, ir.fma(low, low, (high - 1) * (high + 1)), ratio * ratio)
    real = ir.where(is_near_one, 0, ir.apply("log", high)) + ir.apply("log1p", excess) * 0.5
    return ir.where(is_infinite(x) | is_infinite(y), math.inf, real), ir.apply("atan2", y, x)


def _sqrt(x: Node, y: Node) -> Pair:
    is_large = (abs(x) > 1) | (abs(y) > 1)
    factor = ir.where(is_large, ir.const(0.125, x.dtype), 2.0**49)  # keeps clear of both ends
    twice = abs(x) * factor + ir.apply("hypot", x * factor, y * factor)
    large = ir.apply("sqrt", twice) * ir.where(is_large, ir.const(2, x.dtype), 2.0**-25)
    small = ir.where(ir.equal(large, 0), 0, abs(y) / large * 0.5)
    large, small = (ir.where(is_infinite(y), math.inf, part) for part in (large, small))
    return ir.where(x < 0, small, large), copysign(ir.where(x < 0, large, small), y)


def _times(hyperbolic: Node, circular: Node) -> Node:
    """A product in which an exact zero wins, and infinity absorbs an undefined angle."""
    is_zero = ir.equal(hyperbolic, 0) | ir.equal(circular, 0)
    product = hyperbolic * circular
    return ir.where(is_zero & ir.is_nan(product), 0, product)


def _hyperbolic(first: str, second: str) -> Callable[[Node, Node], Pair]:
    def rule(x: Node, y: Node) -> Pair:
        real = _times(ir.apply(first, x), ir.apply("cos", y))
        real = ir.where(is_infinite(x) & ~is_finite(y), math.inf, real)
        return real, _times(ir.apply(second, x), ir.apply("sin", y))

    return rule


_sinh, _cosh = _hyperbolic("sinh", "cosh"), _hyperbolic("cosh", "sinh")


def _tanh(x: Node, y: Node) -> Pair:
    bounded = ir.apply("maximum", ir.apply("minimum", x, 40), -40)  # beyond, the result is 1
    sinh, cosine = ir.apply("sinh", bounded), ir.apply("cos", y)
    divisor = ir.fma(sinh, sinh, cosine * cosine)
    real, imaginary = sinh * ir.apply("cosh", bounded), ir.apply("sin", y) * cosine
    real = ir.where(is_infinite(x), bounded / 40, real / divisor)
    return real, ir.where(
        is_infinite(x) | ir.equal(y, 0), copysign(ir.const(0, y.dtype), y), imaginary / divisor
    )


def _expm1(x: Node, y: Node) -> Pair:
    half = ir.apply("sin", y * 0.5)
    real = ir.apply("expm1", x) * ir.apply("cos", y) - 2 * half * half
    return real, ir.apply("exp", x) * ir.apply("sin", y)


def _log1p(x: Node, y: Node) -> Pair:
    real, imaginary = _log(1 + x, y)
    small = ir.apply("log1p", ir.fma(x, x + 2, y * y)) * 0.5
    return ir.where((abs(x) < 0.5) & (abs(y) < 0.5), small, real), imaginary


# These three are Kahan's forms, which keep to the branch cuts and lose nothing near them.
def _asin(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return ir.apply("atan2", x, a * c - b * d), ir.apply("asinh", a * d - b * c)


def _acos(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return 2 * ir.apply("atan2", a, c), ir.apply("asinh", b * c - a * d)


def _acosh(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(x - 1, y), _sqrt(x + 1, y)
    return ir.apply("asinh", a * c + b * d), 2 * ir.apply("atan2", b, c)


def _atanh(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _log1p(x, y), _log1p(-x, -y)
    return (a - c) * 0.5, (b - d) * 0.5


def _mirrored(rule: Callable[[Node, Node], Pair]) -> Callable[[Node, Node], Pair]:
    """-i f(iz) for an odd function f, which makes sin of sinh, and so on."""
    return lambda x, y: rule(y, x)[::-1]


def _multiply(a: Node, b: Node, c: Node, d: Node) -> Pair:
    return a * c - b * d, a * d + b * c


def _scaled(z: Pair, factor: float) -> Pair:
    return z[0] * factor, z[1] * factor


RULES: dict[str, Callable[..., Pair | Node]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "sub": lambda a, b, c, d: (a - c, b - d),
    "mul": _multiply,
    "div": _divide,
    "approximate_div": _divide,
    "neg": lambda x, y: (-x, -y),
    "abs": lambda x, y: (ir.apply("hypot", x, y), ir.const(0, x.dtype)),
    "eq": lambda a, b, c, d: ir.equal(a, c) & ir.equal(b, d),
    "ne": lambda a, b, c, d: ir.apply("ne", a, c) | ir.apply("ne", b, d),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "rsqrt": lambda x, y: _divide(ir.const(1, x.dtype), ir.const(0, x.dtype), *_sqrt(x, y)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "exp2": lambda x, y: _exp(*_scaled((x, y), math.log(2))),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x, y: _scaled(_log(x, y), 1 / math.log(2)),
    "log10": lambda x, y: _scaled(_log(x, y), 1 / math.log(10)),
    "pow": lambda a, b, c, d: _exp(*_multiply(*_log(a, b), c, d)),
    "asin": _asin,
    "acos": _acos,
    "acosh": _acosh,
    "atanh": _atanh,
    "asinh": _mirrored(_asin),
    "atan": _mirrored(_atanh),
    "tan": _mirrored(_tanh),
    "sin": _mirrored(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
}
"""Each takes the parts of its operands in turn."""
