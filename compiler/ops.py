"""The scalar operators: each one's operand types, cost and spelling on both targets.

Arithmetic happens in 32 and 64 bits only. Narrower types are loaded, stored, selected and cast.
Lowering rewrites each operator on a packed type into operators on its parts.
"""

from dataclasses import dataclass

from loopfuse.compiler.dtypes import DType

FLOATS = frozenset([DType.F32, DType.F64])
INTEGERS = frozenset([DType.I32, DType.I64])
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
ANY = frozenset(DType)


@dataclass(frozen=True)
class Operator:
    accepts: frozenset[DType]
    cost: int
    """Roughly, in vector additions."""
    triton: str
    cpp: str | None = None
    """None calls the prelude's function of the same name."""
    triton_f64: str | None = None
    """The spelling for float64, where it differs."""
    is_predicate: bool = False


def _infix(symbol: str, accepts: frozenset[DType]) -> Operator:
    return Operator(accepts, 1, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}")


def _comparison(symbol: str) -> Operator:
    return Operator(NUMBERS, 1, f"{{0}} {symbol} {{1}}", is_predicate=True)


def _library(name: str, cost: int, arity: int = 1) -> Operator:
    return Operator(FLOATS, cost, f"libdevice.{name}({', '.join(['{}'] * arity)})")


_NAN_AWARE = "({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"

OPERATORS: dict[str, Operator] = {
    "add": _infix("+", NUMBERS),
    "sub": _infix("-", NUMBERS),
    "mul": _infix("*", NUMBERS),
    "div": Operator(FLOATS, 8, "tl.div_rn({0}, {1})", "{0} / {1}", "{0} / {1}"),
    "fma": Operator(FLOATS, 1, "tl.fma({0}, {1}, {2})"),
    # Triton negates by subtracting from zero, which loses the sign of a zero.
    "neg": Operator(NUMBERS, 1, "{0} * -1", "-{0}"),
    "abs": Operator(NUMBERS, 1, "tl.abs({0})"),
    "sqrt": Operator(FLOATS, 8, "tl.sqrt_rn({0})", None, "tl.sqrt({0})"),
    "rsqrt": _library("rsqrt", 12),
    "maximum": Operator(NUMBERS, 2, "tl.maximum" + _NAN_AWARE),
    "minimum": Operator(NUMBERS, 2, "tl.minimum" + _NAN_AWARE),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    # Whether 0 <= x < y, for a y that is not negative.
    "below": Operator(INTEGERS, 1, "({0} >= 0) & ({0} < {1})", is_predicate=True),
    "and": _infix("&", BITS),
    "or": _infix("|", BITS),
    "xor": _infix("^", BITS),
    "not": Operator(BITS, 1, "~{0}", "~{0}"),
    "where": Operator(ANY, 1, "tl.where({0}, {1}, {2})"),
    # These four need a count within the type's width, or a divisor other than 0 and -1.
    "shift_left": _infix("<<", INTEGERS),
    "shift_right": _infix(">>", INTEGERS),
    "quotient": Operator(INTEGERS, 16, "{0} // {1}"),
    "remainder": Operator(INTEGERS, 18, "{0} % {1}"),
    # The result type of these two is the node's own.
    "cast": Operator(ANY, 1, "{0}.to({type})", "lf::cast<{type}>({0})"),
    "bitcast": Operator(NUMBERS, 0, "{0}.to({type}, bitcast=True)", "lf::bitcast<{type}>({0})"),
    # A packed value, and its parts. None of these is left in a kernel.
    **{name: Operator(ANY, 0, "") for name in ("pack", "part0", "part1")},
    # For use inside composites, which are held to the error of their largest term.
    # The quotients are within 2 ULP; `bounded_div` takes divisors from 1 to 2^126. `decay` is
    # exp(x) for x <= 0, and may flush subnormal results.
    "approximate_div": Operator(FLOATS, 5, "{0} / {1}", "{0} / {1}"),
    "bounded_div": Operator(FLOATS, 5, "{0} * reciprocal({1})", "{0} / {1}", "{0} / {1}"),
    "decay": Operator(FLOATS, 9, "decay({0})", None, "libdevice.exp({0})"),
    **{name: _library(name, 2) for name in ("floor", "ceil", "trunc", "nearbyint")},
    **{
        name: _library(name, 20)
        for name in "exp exp2 expm1 log log1p log2 log10 tanh erf sin cos sinh cosh".split()
    },
    **{name: _library(name, 35) for name in "tan asin acos atan asinh acosh atanh erfc".split()},
    **{name: _library(name, 50, 2) for name in ("pow", "fmod", "atan2", "hypot")},
    "lgamma": _library("lgamma", 150),
}
