"""64-bit integer arithmetic in 32 bits, of which a vector has twice as many.

`arange(n) == target` and `arange(n) < length` compare in 64 bits for every element. With the data
clamped once for each row, they become index conditions, which both targets evaluate in 32.
"""

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Axis


def narrowed(node: ir.Node, fastest: Axis) -> ir.Node:
    if not (isinstance(node, ir.Op) and node.name in ("lt", "le", "eq", "ne")):
        return node
    for side in (0, 1):
        counter, data = node.operands[side], node.operands[1 - side]
        if not isinstance(counter, ir.Position) or counter.dtype is not DType.I64:
            continue
        if fastest in counter.axes - data.axes and (bounds := counter.index.bounds):
            low, high = bounds[0] - 1, bounds[1] + 1
            clamped = ir.apply(
                "minimum", ir.apply("maximum", data, ir.position(low)), ir.position(high)
            )
            index = ir.lookup(clamped - ir.position(low), high - low + 1) + low
            operands = counter, ir.position(index)
            return ir.apply(node.name, *(operands[::-1] if side else operands))
    return node


def in_32_bits(node: ir.Node) -> ir.Node:
    """Moves the widening of int32 operands past an operator whose result is sure to fit."""
    if isinstance(node, ir.Require) and (value := _short(node.value)) and value.axes:
        return ir.cast(ir.require(value, node.condition, node.fault), DType.I64)
    if not (isinstance(node, ir.Op) and node.name in _NARROWED and node.axes):
        return node
    is_choice = node.name == "where"
    left, right = map(_short, node.operands[is_choice:])
    if left is None or right is None:
        return node
    short = (
        ir.where(node.operands[0], left, right) if is_choice else ir.apply(node.name, left, right)
    )
    if node.name in ("add", "sub") and _range(short) == _ANY:
        return node
    return ir.cast(short, node.dtype)


_NARROWED = "add sub minimum maximum where lt le eq ne below".split()
_ANY = -(2**31), 2**31 - 1


def _short(node: ir.Node) -> ir.Node | None:
    """The int32 that an int64 node equals, if that is known."""
    if node.dtype is not DType.I64:
        return None
    if isinstance(node, ir.Const):
        return ir.const(node.value, DType.I32) if _ANY[0] <= node.value <= _ANY[1] else None
    is_widened = isinstance(node, ir.Op) and node.name == "cast"
    return node.operands[0] if is_widened and node.operands[0].dtype is DType.I32 else None


def _range(node: ir.Node, depth: int = 6) -> tuple[int, int]:
    """Of an int32 node. A sum that may wrap has any value."""
    if isinstance(node, ir.Const):
        return int(node.value), int(node.value)
    if not (depth and isinstance(node, ir.Op) and node.name in _NARROWED[:5]):
        return _ANY
    (a, b), (c, d) = (_range(operand, depth - 1) for operand in node.operands[-2:])
    low, high = {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "minimum": (min(a, c), min(b, d)),
        "maximum": (max(a, c), max(b, d)),
        "where": (min(a, c), max(b, d)),
    }[node.name]
    return (low, high) if _ANY[0] <= low and high <= _ANY[1] else _ANY
