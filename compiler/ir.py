"""The nodes that a stage's body is made of. They are immutable, typed and interned.

Build them through the functions at the end of this file, which check types and fold what is
known. No fold changes a result, for NaN, infinity and -0.0 either.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType, Number
from loopfuse.compiler.index import Atom, Axis, Index, as_index
from loopfuse.compiler.interning import Interned
from loopfuse.compiler.ops import OPERATORS


class Node(metaclass=Interned):
    dtype: DType
    operands: tuple[Node, ...]
    """Every node that this one needs, those that its indices look up included."""
    indices: tuple[Index, ...]
    axes: frozenset[Axis]
    """The axes along which the value changes."""
    in_loop: bool
    """Whether it depends on the state of a `Loop`, and so has a value only inside that."""

    def _link(
        self, dtype: DType, operands: tuple[Node, ...] = (), indices: tuple[Index, ...] = ()
    ) -> None:
        looked_up = [a.node for i in indices for a in i.all_atoms() if isinstance(a, Lookup)]
        self.dtype, self.operands, self.indices = dtype, (*operands, *looked_up), indices
        self.axes = frozenset().union(*(x.axes for x in operands), *(i.axes for i in indices))
        self.in_loop = any(x.in_loop for x in self.operands)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Node:
        return apply("add", other, self)

    def __rmul__(self, other: Number) -> Node:
        return apply("mul", other, self)

    def __rsub__(self, other: Number) -> Node:
        return apply("sub", other, self)

    def __rtruediv__(self, other: Number) -> Node:
        return apply("div", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lshift__(self, count: Operand) -> Node:
        return apply("shift_left", self, count)

    def __rshift__(self, count: Operand) -> Node:
        return apply("shift_right", self, count)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply("xor", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)


Operand = Node | Number


class Const(Node):
    """Interned by its text, which tells 0.0 from -0.0 and makes NaN equal to itself."""

    def __init__(self, text: str, dtype: DType) -> None:
        self._link(dtype)
        self.value: Number
        if dtype is DType.BOOL:
            self.value = text == "True"
        else:
            self.value = float(text) if dtype.is_float else int(text)


class Param(Node):
    """A number that the host computes at each call, by evaluating `expression`."""

    def __init__(self, expression: str, dtype: DType) -> None:
        self._link(dtype)
        self.expression = expression


class Position(Node):
    """An index, as an integer value."""

    def __init__(self, index: Index, dtype: DType) -> None:
        self._link(dtype, (), (index,))
        self.index = index


class Negative(Node):
    """Whether an index is below zero. Padding and concatenation branch on these."""

    def __init__(self, index: Index) -> None:
        self._link(DType.BOOL, (), (index,))
        self.index = index


class Load(Node):
    """An element of a buffer. Where `mask` is false, nothing is read and the value is arbitrary.

    In a stage, `indices` has one entry for each dimension. In a kernel it is one address.
    """

    def __init__(self, buffer: Buffer, indices: tuple[Index, ...], mask: Node) -> None:
        self._link(buffer.dtype, () if mask is TRUE else (mask,), indices)
        self.buffer, self.mask = buffer, mask

    @property
    def address(self) -> Index:
        (address,) = self.indices
        return address


class Op(Node):
    def __init__(self, name: str, operands: tuple[Node, ...], dtype: DType) -> None:
        self._link(dtype, operands)
        self.name = name


@dataclass(frozen=True)
class Fault:
    """An error that eager raises for bad data. The message may be the user's own text."""

    exception: str
    message: str


BAD_INDEX = Fault("IndexError", "index out of range")
BAD_GATHER = Fault("RuntimeError", "index out of bounds")
ZERO_DIVISOR = Fault("RuntimeError", "ZeroDivisionError")


class Require(Node):
    """`value`, with the side effect that the call fails unless `condition` holds."""

    def __init__(self, value: Node, condition: Node, fault: Fault) -> None:
        self._link(value.dtype, (value, condition))
        self.value, self.condition, self.fault = value, condition, fault


class Reduce(Node):
    """Field `part` of the state left by merging `operands` over some axes. See reductions.py."""

    def __init__(
        self, kind: str, operands: tuple[Node, ...], over: frozenset[Axis], part: int
    ) -> None:
        self._link(operands[part].dtype, operands)
        self.kind, self.over, self.part = kind, over, part
        self.axes -= over


class Scan(Node):
    """The running reduction of a value along one axis, the current element included."""

    def __init__(self, kind: str, operand: Node, axis: Axis) -> None:
        self._link(operand.dtype, (operand,))
        self.kind, self.axis = kind, axis
        self.axes |= {axis}


class Carried(Node):
    """One field of a `Loop`'s state, at the start of a trip."""

    def __init__(self, name: str, dtype: DType, axes: frozenset[Axis]) -> None:
        self._link(dtype)
        self.name, self.axes, self.in_loop = name, axes, True


class Loop(Node):
    """Field `part` of `state`, once it has been `updated` for as long as `condition` holds.

    Lanes that have finished go on evaluating the body, so it must be harmless for them. Loops do
    not nest. `trips` is a guess, for costs. Build one with `traversal.loop`.
    """

    def __init__(
        self,
        state: tuple[Node, ...],
        initial: tuple[Node, ...],
        condition: Node,
        updated: tuple[Node, ...],
        trips: int,
        part: int,
    ) -> None:
        self._link(state[part].dtype, (*state, *initial, condition, *updated))
        self.state, self.initial, self.condition, self.updated = state, initial, condition, updated
        self.trips, self.part, self.in_loop = trips, part, False

    @property
    def results(self) -> list[Loop]:
        """One for each field. Running the loop once gives them all."""
        shared = self.state, self.initial, self.condition, self.updated, self.trips
        return [Loop(*shared, part) for part in range(len(self.state))]


class Variable(Node):
    """A value that the printer holds by name: an accumulator, or a finished reduction."""

    def __init__(self, name: str, dtype: DType, axes: frozenset[Axis]) -> None:
        self._link(dtype)
        self.name, self.axes = name, axes


class Lookup(Atom):
    """An integer node used as an index. Whoever builds it keeps it within [0, bound)."""

    _serial = itertools.count()

    def __init__(self, node: Node, bound: Index) -> None:
        self.node, self.bound = node, bound
        self.name = f"~{next(self._serial):012}"
        self.greatest, self.axes = bound - 1, node.axes


def const(value: Number, dtype: DType) -> Const:
    return Const(repr(dtype.round(value)), dtype)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def number(value: Number | complex, dtype: DType) -> Node:
    """A constant of any type, packed ones included."""
    if dtype.is_complex:
        return pack(dtype, const(value.real, dtype.part), const(value.imag, dtype.part))
    assert not isinstance(value, complex)
    if value is False and dtype.is_packed:
        return pack(dtype, const(0, dtype.part))
    return cast(const(value, DType.F32), dtype) if dtype.is_packed else const(value, dtype)


def pack(dtype: DType, *parts: Node) -> Node:
    return Op("pack", parts, dtype)


def unpack(value: Node) -> tuple[Node, ...]:
    """A complex number's real and imaginary part, or the bits of a float8."""
    if isinstance(value, Op) and value.name == "pack":
        return value.operands
    dtype = value.dtype
    return tuple(Op(f"part{at}", (value,), dtype.part) for at in range(dtype.part_count))


def position(index: Index, dtype: DType = DType.I64) -> Node:
    return Position(index, dtype) if index.constant is None else const(index.constant, dtype)


def exact_index(node: Node) -> Index | None:
    """The index that an int64 node equals, if it is one."""
    if node.dtype is not DType.I64:
        return None
    if isinstance(node, Const):
        return as_index(int(node.value))
    return node.index if isinstance(node, Position) else None


def lookup(node: Node, bound: Index) -> Index:
    index = exact_index(node)
    if isinstance(node, Position | Const) and node.dtype is DType.I32:  # within bound, so unwrapped
        index = node.index if isinstance(node, Position) else as_index(int(node.value))
    return Lookup(node, bound).index if index is None else index


def less(left: Index, right: Index | int) -> Node:
    difference = left - right
    if difference.is_nonnegative:
        return FALSE
    if difference.is_below(0):
        return TRUE
    # A test and its opposite share one node, so that deciding one decides both.
    leading = next((c for m, c in difference.terms if any(atom.varies for atom in m)), 1)
    return Negative(difference) if leading > 0 else ~Negative(-difference - 1)


def within(index: Index, start: Index | int, stop: Index | int) -> Node:
    return ~less(index, start) & less(index, stop)


def load(buffer: Buffer, indices: tuple[Index, ...], mask: Node = TRUE) -> Node:
    return number(False, buffer.dtype) if mask is FALSE else Load(buffer, indices, mask)


def require(value: Node, condition: Node, fault: Fault) -> Node:
    return value if condition is TRUE else Require(value, condition, fault)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    yes, no = _same_type("where", (if_true, if_false))
    if isinstance(condition, Const) or yes is no:
        return no if condition is FALSE else yes
    if yes.dtype is DType.BOOL:
        # LLVM simplifies logic further than a select, and ptxas (12.8 to 13.3) has been seen to
        # drop a negation from the redundant predicates that a select leaves.
        return (condition & yes) | (~condition & no)
    return Op("where", (condition, yes, no), yes.dtype)


def equal(left: Operand, right: Operand) -> Node:
    return apply("eq", left, right)


def fma(x: Operand, y: Operand, z: Operand) -> Node:
    return apply("fma", x, y, z)


def is_nan(value: Node) -> Node:
    return apply("ne", value, value) if value.dtype.is_float or value.dtype.is_complex else FALSE


def cast(value: Node, dtype: DType) -> Node:
    """Convert as ATen does: narrow types are entered and left through their arithmetic type."""
    source = value.dtype
    if source is dtype:
        return value
    if source.is_packed or dtype.is_packed:
        return Op("cast", (value,), dtype)
    if isinstance(value, Const):
        return const(value.value, dtype)
    if source is DType.BOOL:
        return where(value, const(1, dtype), const(0, dtype))
    if source.arithmetic not in (source, dtype):
        return cast(cast(value, source.arithmetic), dtype)
    if dtype is DType.BOOL:
        return apply("ne", value, 0)
    if dtype.arithmetic not in (source, dtype):
        return cast(cast(value, dtype.arithmetic), dtype)
    if isinstance(value, Position) and source is DType.I64:
        # 32-bit lanes are twice as many, and x86 has no vector int64 conversion before AVX-512.
        fits = value.index.is_below(2**31) and (-value.index).is_below(2**31)
        if fits or dtype is DType.I32:
            return cast(Position(value.index, DType.I32), dtype)
    if isinstance(value, Op) and value.name == "cast" and value.operands[0].dtype is dtype:
        if dtype.arithmetic is source or (dtype, source) == (DType.I32, DType.I64):
            return value.operands[0]  # widened and narrowed again
    return Op("cast", (value,), dtype)


def bitcast(value: Node, dtype: DType) -> Node:
    return Op("bitcast", (value,), dtype)


def apply(name: str, *arguments: Operand) -> Node:
    """The operator `name` of ops.py. Python numbers take the type of the nodes beside them."""
    operands = _same_type(name, arguments)
    dtype = DType.BOOL if OPERATORS[name].is_predicate else operands[0].dtype
    if operands[0].dtype is DType.BOOL:
        folded = _fold_logic(name, operands)
    else:
        folded = _fold_positions(name, operands)
    return Op(name, operands, dtype) if folded is None else folded


def _same_type(name: str, arguments: tuple[Operand, ...]) -> tuple[Node, ...]:
    dtype, *others = {x.dtype for x in arguments if isinstance(x, Node)}
    if others or not (dtype in OPERATORS[name].accepts or dtype.is_complex):
        raise TypeError(f"{name} cannot take {', '.join(map(str, (dtype, *others)))}")
    return tuple(x if isinstance(x, Node) else number(x, dtype) for x in arguments)


def _fold_logic(name: str, operands: tuple[Node, ...]) -> Node | None:
    first, last = operands[0], operands[-1]
    if name == "not":
        if isinstance(first, Const):
            return const(not first.value, DType.BOOL)
        return first.operands[0] if isinstance(first, Op) and first.name == "not" else None
    if name in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
        if absorbing in operands:
            return absorbing
        if first is neutral or first is last:
            return last
        if last is neutral:
            return first
    return None


def _fold_positions(name: str, operands: tuple[Node, ...]) -> Node | None:
    """Keep arithmetic on positions in index form, where its range is known."""
    if len(operands) != 2:
        return None
    left, right = map(exact_index, operands)
    if left is None or right is None:
        return None
    if name in ("lt", "le"):
        return less(left, right + int(name == "le"))
    if name == "below":
        return within(left, 0, right)
    if name in ("eq", "ne"):
        is_equal = within(left, right, right + 1)
        return is_equal if name == "eq" else ~is_equal
    if name in ("add", "sub", "mul"):
        result = left * right if name == "mul" else left + (right if name == "add" else -right)
        # Keeps clear of int64 overflow, which an index does not model, and of term blow-up.
        if len(result.terms) <= 8 and all(abs(c) < 2**20 and len(m) < 3 for m, c in result.terms):
            return position(result)
    return None
