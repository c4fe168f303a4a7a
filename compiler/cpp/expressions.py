"""Nodes, indices and memory accesses as C++. A value is one lane wide, or a whole vector."""

import math
import string
from collections.abc import Iterable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.jam import upcoming_rows
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.cpp.vectors import MAX_INLINED_LANE_LOADS, MAX_SHUFFLED_STRIDE, count_gathers
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, ZERO, Atom, Division, Index, Symbol
from loopfuse.compiler.kernel import Store
from loopfuse.compiler.ops import OPERATORS
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.compiler.writer import KernelWriter

_WITH_CONSTANT_BOUND = {"maximum": "at_least", "minimum": "at_most"}


def constant(node: ir.Const) -> str:
    value, lane = node.value, node.dtype.arithmetic
    if node.dtype is DType.BOOL:
        text = "-1" if value else "0"
    elif not lane.is_float:
        text = f"{value + 1}LL - 1" if value == lane.lowest else str(value)
    elif math.isfinite(value):
        text = repr(value)
    else:
        text = '__builtin_nan("")' if math.isnan(value) else "-" * (value < 0) + "lf::infinity"
    return f"lf::scalar<{lane}>({text})"


def _string(text: str) -> str:
    plain = (string.ascii_letters + string.digits + " .,:'()-").encode()
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'


def _narrowest(*indices: Index) -> DType:
    is_short = all(x.is_below(2**31) and (-x).is_below(2**31) for x in indices)
    return DType.I32 if is_short else DType.I64


def symbol_names(symbols: Sequence[Symbol], is_for_people: bool) -> dict[Atom, str]:
    names: dict[Atom, str] = {}
    for at, symbol in enumerate(symbols):
        is_kept = is_for_people and symbol.name.isidentifier() and symbol.name not in names.values()
        names[symbol] = symbol.name if is_kept else f"n{at}"
    return names


class VectorWriter(KernelWriter):
    def __init__(self, scheduled: Scheduled, is_for_people: bool) -> None:
        super().__init__(scheduled.kernel, "  ", is_for_people)
        self.scheduled, self.vector, self.lanes = scheduled, scheduled.vector, scheduled.lanes
        self.atoms.update(symbol_names(self.kernel.symbols, is_for_people))
        lane_loads = self.lanes * count_gathers(self.kernel, self.vector)
        self.inlines_gathers = lane_loads <= MAX_INLINED_LANE_LOADS
        self.wide: set[str] = set()
        """The names that hold a whole vector."""
        self.padded: set[Buffer] = set()
        """Those with room for a whole last vector. A load from a masked store would stall."""

    def assign(self, expression: str, is_wide: bool, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.lines.add(f"auto {name} = {expression};")
        return self.marked(name, is_wide)

    def marked(self, name: str, is_wide: bool) -> str:
        if is_wide:
            self.wide.add(name)
        return name

    def widened(self, name: str) -> str:
        return name if name in self.wide else f"lf::splat<{self.lanes}>({name})"

    def index(self, index: Index) -> str:
        """Its value in the vector's first lane."""

        def spell(atom: Atom) -> str:
            if isinstance(atom, ir.Lookup):
                return f"i64({self.names[atom.node]}[0])"
            return self.atoms[atom]

        return index.format(spell, "/")

    def stride(self, index: Index) -> Index | None:
        return index.stride(self.vector) if self.vector else ZERO

    def split(self, index: Index) -> tuple[str, str]:
        """An index as what all lanes share, and a vector of what each adds."""
        own = Index(tuple(t for t in index.terms if any(self.vector in atom.axes for atom in t[0])))
        divided = [atom.numerator for atom in own.all_atoms() if isinstance(atom, Division)]
        return self.index(index - own), self.lanewise(own, _narrowest(own, *divided))

    def lanewise(self, index: Index, dtype: DType) -> str:
        def factor(atom: Atom) -> str:
            if isinstance(atom, ir.Lookup):
                return f"lf::convert<{dtype}>({self.widened(self.names[atom.node])})"
            if isinstance(atom, Division):
                operands = ", ".join(
                    self.lanewise(x, dtype) for x in (atom.numerator, atom.divisor)
                )
                return f"lf::{'remainder' if atom.is_remainder else 'quotient'}({operands})"
            return f"(lf::iota<{dtype}, {self.lanes}>() + {dtype}({self.atoms[atom]}))"

        terms, shared = [], ZERO
        for monomial, coefficient in index.terms:
            scale = Index(((tuple(a for a in monomial if self.vector not in a.axes), coefficient),))
            if factors := [factor(atom) for atom in monomial if self.vector in atom.axes]:
                terms.append(
                    " * ".join(factors + [f"{dtype}({self.index(scale)})"] * (scale is not ONE))
                )
            else:
                shared += scale
        if shared is not ZERO or not terms:
            terms.append(f"lf::filled<lf::vec<{dtype}, {self.lanes}>>({self.index(shared)})")
        return " + ".join(terms)

    def position(self, index: Index, dtype: DType) -> str:
        stride = self.stride(index)
        if stride is None:
            shared, own = self.split(index)
            return f"lf::convert<{dtype}>({own}) + {dtype}({shared})"
        if stride is ZERO:
            return f"lf::scalar<{dtype}>({self.index(index)})"
        steps = f"lf::iota<{dtype}, {self.lanes}>()"
        steps += "" if stride is ONE else f" * {dtype}({self.index(stride)})"
        return f"{steps} + {dtype}({self.index(index)})"

    def is_negative(self, index: Index) -> str:
        stride = self.stride(index)
        if stride is None or stride is ZERO or abs(stride.constant or 2**31) > 2**20:
            dtype = DType.I64 if stride is ZERO else _narrowest(index)
            return f"lf::is_negative({self.position(index, dtype)})"
        # Saturating the first lane's value lets the comparison run in 32 bits.
        limit = f"i32(lf::most<i64>(lf::least<i64>({self.index(-index)}, 1 << 30), -(1 << 30)))"
        return f"lf::to_mask(lf::iota<i32, {self.lanes}>() * {stride} < {limit})"

    def count(self, buffer: Buffer) -> str:
        return "lf::Whole{}" if buffer in self.padded else "count"

    def load(self, node: ir.Load) -> str:
        pointer, stride = self.pointers[node.buffer.storage], self.stride(node.address)
        first = f"{pointer} + ({self.index(node.address)})"
        mask = "" if node.mask is ir.TRUE else f", {self.names[node.mask]}"
        if self.vector not in node.axes or self.lanes == 1:
            return f"lf::load<1>({first}, lf::Whole{{}}{mask})"
        if stride is ONE:
            return f"lf::load<{self.lanes}>({first}, {self.count(node.buffer)}{mask})"
        if stride and 0 < abs(stride.constant or 0) <= MAX_SHUFFLED_STRIDE:
            if not mask and (field := self.field(node, stride.constant or 0)) is not None:
                return f"lf::load_field<{self.lanes}, {stride}, {field}>({first}, count)"
            return f"lf::load_strided<{self.lanes}, {stride}>({first}, count{mask})"
        if stride is None:
            shared, own = self.split(node.address)
            if not mask and (size := self.table_size(node.address)) <= 4 * self.lanes:
                return f"lf::look_up<{size}>({pointer} + ({shared}), {own}, count)"
            mask = mask and f", {self.widened(self.names[node.mask])}"
            return f"lf::gather_at({pointer} + ({shared}), {own}, count{mask})"
        count = "count" if self.inlines_gathers else f"lf::number<{self.lanes}>(count)"
        return (
            f"lf::gather<{self.lanes}>({first}, lf::Stride{{{self.index(stride)}}}, {count}{mask})"
        )

    def table_size(self, address: Index) -> float:
        """How many neighbouring elements the lanes choose among, if one lookup chooses."""
        match [
            (part, step)
            for part, step in address.strides.items()
            if any(self.vector in a.axes for a in part)
        ]:
            case [((ir.Lookup() as chosen,), step)] if step is ONE:
                return chosen.bound.constant or math.inf
        return math.inf

    def field(self, node: ir.Load, stride: int) -> int | None:
        """Its place in records of `stride` elements, if the kernel reads both of their ends."""
        for field in range(stride):
            ends = node.address - field, node.address - field + (stride - 1)
            if all(ir.load(node.buffer, (end,)) in self.kernel.nodes for end in ends):
                return field
        return None

    def operation(self, node: ir.Op) -> str:
        operands = [self.names[operand] for operand in node.operands]
        is_wide = not self.wide.isdisjoint(operands)
        operands = [self.widened(name) if is_wide else name for name in operands]
        name, bound = node.name, node.operands[-1]
        if isinstance(bound, ir.Const) and not math.isnan(bound.value):
            name = _WITH_CONSTANT_BOUND.get(name, name)
        spelling = OPERATORS[node.name].cpp or f"lf::{name}({', '.join(operands)})"
        return self.assign(spelling.format(*operands, type=node.dtype), is_wide, self.prefix(node))

    def define(self, node: ir.Node) -> str:
        is_wide = self.vector in node.axes
        match node:
            case ir.Const():
                return self.assign(constant(node), False, "c")
            case ir.Param():
                return self.assign(f"lf::scalar({self.params[node]})", False)
            case ir.Position():
                return self.assign(self.position(node.index, node.dtype), is_wide)
            case ir.Negative():
                return self.assign(self.is_negative(node.index), is_wide)
            case ir.Load():
                return self.assign(self.load(node), is_wide, self.prefix(node))
            case ir.Op():
                return self.operation(node)
            case ir.Require():
                failing = f"~{self.names[node.condition]}"
                if self.names[node.condition] in self.wide:
                    failing += f" & lf::in_range<{self.lanes}>(count)"
                fault = f"lf::{node.fault.exception}, {_string(node.fault.message)}"
                self.lines.add(f"if (lf::any({failing})) fault.raise({fault});")
                value = self.names[node.value]
                return self.assign(self.widened(value), True) if is_wide else value
            case ir.Loop():
                return self.repeat(node)
        raise AssertionError(f"{type(node).__name__} is not in scope")

    def spanning(self, node: ir.Node, name: str) -> str:
        """A variable that holds `name`, and is a vector if `node` changes along the vector."""
        is_wide = self.vector in node.axes
        return self.assign(self.widened(name) if is_wide else name, is_wide)

    def repeat(self, loop: ir.Loop) -> str:
        pairs = zip(loop.state, loop.initial, strict=True)
        state = [self.spanning(field, self.names[first]) for field, first in pairs]
        with self.block("while (true) {", "}"):
            self.names.update(zip(loop.state, state, strict=True))
            going = self.value(loop.condition)
            lanes = f" & lf::in_range<{self.lanes}>(count)" * (going in self.wide)
            self.lines.add(f"if (!lf::any({going}{lanes})) break;")
            if not lanes:
                self.names[loop.condition] = self.value(ir.TRUE)
                for load in upcoming_rows(loop):
                    for operand in load.operands:
                        self.value(operand)
                    pointer = self.pointers[load.buffer.storage]
                    self.lines.add(f"__builtin_prefetch({pointer} + ({self.index(load.address)}));")
            pairs = zip(loop.state, loop.updated, strict=True)
            updated = [self.spanning(field, self.value(later)) for field, later in pairs]
            for name, value in zip(state, updated, strict=True):
                value = f"lf::where({going}, {value}, {name})" if lanes else value
                self.lines.add(f"{name} = {value};")
        self.names.update(zip(loop.results, state, strict=True))
        return state[loop.part]

    def stores(self, stores: Iterable[Store]) -> None:
        by_buffer: dict[object, list[tuple[Store, str]]] = {}
        for store in stores:
            by_buffer.setdefault(store.buffer, []).append((store, self.stored_value(store)))
        for group in by_buffer.values():
            if not self.store_interleaved(group):
                for store, value in group:
                    self.store(store, value)

    def store_interleaved(self, group: Sequence[tuple[Store, str]]) -> bool:
        anchor = group[0][0].address
        group = sorted(group, key=lambda pair: (pair[0].address - anchor).constant or 0)
        first = group[0][0]
        stride = self.stride(first.address)
        if len(group) < 2 or first.merges or stride is None or stride.constant != len(group):
            return False
        if any(
            (store.address - first.address).constant != at for at, (store, _) in enumerate(group)
        ):
            return False
        values = ", ".join(self.widened(value) for _, value in group)
        target = f"{self.pointers[first.buffer.storage]} + ({self.index(first.address)})"
        self.lines.add(f"lf::store_interleaved({target}, count, {values});")
        return True

    def store(self, store: Store, value: str) -> None:
        pointer = self.pointers[store.buffer.storage]
        lanes, count = 1, "lf::Whole{}"
        if self.vector in store.axes:
            lanes, count, value = self.lanes, self.count(store.buffer), self.widened(value)
        target = f"{pointer} + ({self.index(store.address)})"
        if lanes > 1 and (stride := self.stride(store.address)) is not ONE:
            if stride is None:
                shared, own = self.split(store.address)
                arguments = f"{pointer} + ({shared}), lf::Spilled({own}), {value}, count"
            else:
                arguments = f"{target}, lf::Stride{{{self.index(stride)}}}, {value}, count"
            with self.block(
                f"lf::scatter({arguments}, [&](auto old, auto value) LF_LAMBDA {{", "});"
            ):
                self.lines.add(f"return {self.merged(store, 'old', 'value')};")
            return
        if store.merges:
            old = self.assign(f"lf::load<{lanes}>({target}, {count})", lanes > 1)
            value = self.merged(store, old, self.assign(value, lanes > 1))
        is_result = store.buffer.storage in self.kernel.written and not store.is_in_place
        is_whole = is_result and not store.merges and store.address.axes == set(self.kernel.axes)
        if self.scheduled.streams_from is not None and is_whole:
            self.lines.add(f"lf::stream({target}, {value}, {count}, is_large);")
        else:
            self.lines.add(f"lf::store({target}, {value}, {count});")

    def merged(self, store: Store, old: str, value: str) -> str:
        if not store.merges:
            return value
        states = self.held([old], [store.value]), self.held([value], [store.value])
        return self.value(REDUCTIONS[store.merges].merge(*states)[0])
