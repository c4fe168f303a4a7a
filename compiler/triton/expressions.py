"""Nodes, indices and memory accesses as Triton source, for a tile whose axes are open."""

import math
from collections.abc import Callable, Iterable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, ZERO, Atom, Axis, Division, Index
from loopfuse.compiler.kernel import Store
from loopfuse.compiler.ops import OPERATORS
from loopfuse.compiler.reductions import REDUCTIONS, Reduction
from loopfuse.compiler.triton.elementary import FLOAT32_FUNCTIONS
from loopfuse.compiler.triton.tiling import Tiled
from loopfuse.compiler.writer import KernelWriter, Lines


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype.value}"


def constant(node: ir.Const, shape: str = "[]") -> str:
    value, dtype = node.value, node.dtype
    if dtype.is_half:
        return f"{constant(ir.const(value, DType.F32), shape)}.to({type_name(dtype)})"
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:  # Triton would drop the sign
        bits = DType.I32 if dtype is DType.F32 else DType.I64
        sign = constant(ir.const(bits.lowest, bits), shape)
        return f"{sign}.to({type_name(dtype)}, bitcast=True)"
    text = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def _variables(stem: str, dtypes: Iterable[DType]) -> tuple[ir.Variable, ...]:
    return tuple(ir.Variable(f"{stem}{at}", dtype, frozenset()) for at, dtype in enumerate(dtypes))


class TileWriter(KernelWriter):
    def __init__(self, tiled: Tiled, is_for_people: bool = False) -> None:
        super().__init__(tiled.kernel, "    ", is_for_people)
        self.tiled = tiled
        self.blocks = dict(zip(tiled.kernel.axes, tiled.blocks, strict=True))
        self.dims = [a for a, block in self.blocks.items() if block > 1 or a in self.kernel.inner]
        """The axes that are dimensions of the tile. The others are scalars in each program."""
        self.masks: dict[Axis, str] = {}
        self.integer = "tl.int64" if tiled.is_wide else "tl.int32"
        self.sizes: dict[Index, str] = {}
        """Each size that is an argument. Whole sizes, not symbols, are known to be aligned."""
        self.aligning: set[Index] = set()
        """The sizes whose divisibility decides whether accesses can be vectors."""
        self.aligned_row: str | None = None
        """In the body of a peeled row, the addresses of the streams that it is aligned for."""
        self.eviction = ""
        self.helpers: dict[str, str] = {}

    def assign(self, expression: str, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.lines.add(f"{name} = {expression}")
        return name

    def shape(self, axes: Iterable[Axis]) -> str:
        spanned = set(axes)
        return str([self.blocks[axis] if axis in spanned else 1 for axis in self.dims])

    def arange(self, axis: Axis, count: int | None = None) -> str:
        if axis not in self.dims:
            return "0"
        text = f"tl.arange(0, {count or self.blocks[axis]})" + ".to(tl.int64)" * self.tiled.is_wide
        subscripts = ", ".join(":" if dim is axis else "None" for dim in self.dims)
        return f"{text}[{subscripts}]" if len(self.dims) > 1 else text

    def size(self, size: Index, aligns: bool = False) -> str:
        if size.constant is not None and size not in self.sizes:
            return str(size.constant)
        if aligns:
            self.aligning.add(size)
        is_named = self.is_for_people and str(size).isidentifier()
        return self.sizes.setdefault(size, str(size) if is_named else f"n{len(self.sizes)}")

    def index(self, index: Index, aligns: bool = False) -> str:
        terms = []
        for part, stride in index.strides.items():
            factors = [self._atom(atom, aligns) for atom in part]
            if stride is not ONE or not factors:
                factors.insert(0, self.size(stride, aligns))
            terms.append("*".join(factors))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def _atom(self, atom: Atom, aligns: bool) -> str:
        if isinstance(atom, ir.Lookup):
            return f"{self.names[atom.node]}.to({self.integer})"
        if isinstance(atom, Division):
            numerator = self.index(atom.numerator, aligns)
            numerator = numerator if numerator.isidentifier() else f"({numerator})"
            operator = "%" if atom.is_remainder else "//"
            return f"({numerator} {operator} {self.size(atom.divisor, aligns)})"
        return self.atoms[atom]

    def _operands(
        self, buffer_name: str, address: Index, axes: frozenset[Axis], mask: ir.Node
    ) -> tuple[str, str]:
        """The pointers of an access that happens at each point of `axes`, and its mask argument."""
        last = self.kernel.axes[-1] if self.kernel.axes else None
        if self.aligned_row and last and address - last.index is self.tiled.peeled:
            pointers = f"{buffer_name} + {self.aligned_row}"
        else:
            pointers = f"{buffer_name} + ({self.index(address, aligns=True)})"
        if any(axis in axes and axis not in address.axes for axis in self.dims):
            pointers += f" + tl.full({self.shape(axes)}, 0, tl.int32)"
        conditions = self.bounds(axes) + ([] if mask is ir.TRUE else [self.names[mask]])
        return pointers, f", mask={' & '.join(conditions)}" if conditions else ""

    def bounds(self, axes: Iterable[Axis]) -> list[str]:
        spanned = set(axes)
        return [mask for axis, mask in self.masks.items() if axis in spanned]

    def store(self, store: Store, value: str) -> None:
        name = self.pointers[store.buffer.storage]
        pointers, mask = self._operands(name, store.address, store.axes, ir.TRUE)
        if store.merges == "sum":
            self.lines.add(f'tl.atomic_add({pointers}, {value}{mask}, sem="relaxed")')
        elif store.merges:
            self.merge_atomically(store, REDUCTIONS[store.merges], name, pointers, value)
        else:
            self.lines.add(f"tl.store({pointers}, {value}{mask})")

    def merge_atomically(
        self, store: Store, reduction: Reduction, base: str, pointers: str, value: str
    ) -> None:
        """Compare and swap. It takes no mask, so idle lanes swap a value for itself."""
        dtype = store.value.dtype
        bits = type_name(DType.I32 if dtype.itemsize == 4 else DType.I64)
        everywhere = self.spanning(store.axes, self.value(ir.TRUE))
        pending = self.assign(" & ".join([everywhere, *self.bounds(store.axes)]), "pending")
        where = f"tl.where({pending}, {pointers}, {base}).to(tl.pointer_type({bits}))"
        target = self.assign(where, "target")
        known = self.assign(f"tl.load({target})", "known")
        with self.block(f"while {self.anywhere(store.axes, pending)}:"):
            old = self.assign(f"{known}.to({type_name(dtype)}, bitcast=True)")
            (merged,) = reduction.merge(
                self.held([old], [store.value]), self.held([value], [store.value])
            )
            wanted = self.assign(
                f"tl.where({pending}, {self.value(merged)}.to({bits}, bitcast=True), {known})"
            )
            seen = self.assign(f'tl.atomic_cas({target}, {known}, {wanted}, sem="relaxed")')
            self.lines.add(f"{pending} = {pending} & ({seen} != {known})")
            self.lines.add(f"{known} = {seen}")

    def spanning(self, axes: frozenset[Axis], value: str) -> str:
        """A variable that holds `value` in the shape of a tile over `axes`."""
        is_scalar = axes.isdisjoint(self.dims)
        return self.assign(value if is_scalar else f"tl.broadcast_to({value}, {self.shape(axes)})")

    def helper(
        self, name: str, parameters: Sequence[ir.Variable], results: Callable[[], Sequence[ir.Node]]
    ) -> str:
        """Defines a function that the kernel can call, and returns its name."""
        if name not in self.helpers:
            writer = TileWriter(self.tiled)
            writer.names.update({variable: variable.name for variable in parameters})
            writer.lines = Lines("    ")
            writer.lines.add("@triton.jit")
            with writer.lines.block(f"def {name}({', '.join(v.name for v in parameters)}):"):
                writer.lines.add(f"return {', '.join([writer.value(node) for node in results()])}")
            self.helpers[name] = str(writer.lines)
        return name

    def merger(self, kind: str, dtypes: Sequence[DType]) -> str:
        """The name of a helper that merges two states."""
        a, b = _variables("a", dtypes), _variables("b", dtypes)
        name = "_".join(["merge", kind, *map(str, dtypes)])
        return self.helper(name, (*a, *b), lambda: REDUCTIONS[kind].merge(a, b))

    def anywhere(self, axes: frozenset[Axis], mask: str) -> str:
        """Whether a mask in the shape of a tile over `axes` holds in any lane."""
        found = f"{mask}.to(tl.int32)"
        for _ in () if axes.isdisjoint(self.dims) else self.dims:
            found = f"tl.reduce({found}, 0, {self.merger('max', [DType.I32])})"
        return f"{found} > 0"

    def repeat(self, loop: ir.Loop) -> str:
        pairs = zip(loop.state, loop.initial, strict=True)
        state = [self.spanning(field.axes, self.names[first]) for field, first in pairs]
        running, axes = self.assign(constant(ir.TRUE), "running"), loop.condition.axes
        with self.block(f"while {running}:"):
            self.names.update(zip(loop.state, state, strict=True))
            going = self.assign(" & ".join([self.value(loop.condition), *self.bounds(axes)]))
            updated = [
                self.assign(f"tl.where({going}, {self.value(later)}, {name})")
                for name, later in zip(state, loop.updated, strict=True)
            ]
            for name, value in zip(state, updated, strict=True):
                self.lines.add(f"{name} = {value}")
            self.lines.add(f"{running} = {self.anywhere(axes, self.spanning(axes, going))}")
        self.names.update(zip(loop.results, state, strict=True))
        return state[loop.part]

    def stores(self, stores: Iterable[Store]) -> None:
        values = {store: self.stored_value(store) for store in stores}
        if any(store.is_in_place and not store.is_scatter for store in values):
            self.lines.add("tl.debug_barrier()")  # another warp may hold a copy of the same lane
        for store, value in values.items():
            self.store(store, value)

    def define(self, node: ir.Node) -> str:
        match node:
            case ir.Const():
                return self.assign(constant(node), "c")
            case ir.Param():
                return self.params[node]
            case ir.Position():
                return self.assign(f"({self.index(node.index)}).to({type_name(node.dtype)})")
            case ir.Negative():
                offset = node.index.offset
                left = self.index(node.index - offset, aligns=True)
                return self.assign(f"{left} < {self.size(ZERO - offset, aligns=True)}")
            case ir.Load():
                name = self.pointers[node.buffer.storage]
                pointers, mask = self._operands(name, node.address, node.axes, node.mask)
                is_stream = node.axes.issuperset(self.dims)
                return self.assign(
                    f"tl.load({pointers}{mask}{self.eviction * is_stream})", self.prefix(node)
                )
            case ir.Require():
                excused = "".join(f" | ~{mask}" for mask in self.bounds(node.condition.axes))
                message = f"{node.fault.exception}: {node.fault.message}"
                self.lines.add(
                    f"tl.device_assert({self.names[node.condition]}{excused}, {message!a})"
                )
                value = self.names[node.value]
                if (node.axes - node.value.axes).isdisjoint(self.dims):
                    return value
                return self.spanning(node.axes, value)
            case ir.Loop():
                return self.repeat(node)
            case ir.Op() if node.name in FLOAT32_FUNCTIONS and node.dtype is DType.F32:
                parameters = _variables("a", (operand.dtype for operand in node.operands))
                function = FLOAT32_FUNCTIONS[node.name]
                name = self.helper(f"_{node.name}", parameters, lambda: [function(*parameters)])
                arguments = ", ".join(self.names[operand] for operand in node.operands)
                return self.assign(f"{name}({arguments})", self.prefix(node))
            case ir.Op():
                operator = OPERATORS[node.name]
                is_double = node.operands[-1].dtype is DType.F64
                spelling = (is_double and operator.triton_f64) or operator.triton
                operands = [self.names[operand] for operand in node.operands]
                return self.assign(
                    spelling.format(*operands, type=type_name(node.dtype)), self.prefix(node)
                )
        raise AssertionError(f"{type(node).__name__} is not in scope")
