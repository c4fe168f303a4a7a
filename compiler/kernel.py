"""The one kernel form that both targets schedule: stores over parallel and inner axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from loopfuse.compiler import ir
from loopfuse.compiler.accesses import Access
from loopfuse.compiler.buffer import Buffer, Device
from loopfuse.compiler.graph import Origin
from loopfuse.compiler.index import Atom, Axis, Index, Sizes, Symbol, volume
from loopfuse.compiler.traversal import Rewriter, walk


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Index
    value: ir.Node
    axes: frozenset[Axis]
    """It happens once for each point of these."""
    merges: str | None = None
    is_scatter: bool = False

    @property
    def roots(self) -> tuple[ir.Node, ...]:
        """The value, and what the address looks up."""
        return self.value, *ir.position(self.address).operands

    @property
    def is_in_place(self) -> bool:
        return self.buffer.overwrites is not None

    def rewritten(self, rewrite: Rewriter) -> Store:
        address, axes = rewrite.index(self.address), rewrite.axes(self.axes)
        return replace(self, address=address, value=rewrite(self.value), axes=axes)


@dataclass(frozen=True)
class Window:
    """The part of `axis` that one point of `chunk`, the first parallel axis, covers."""

    chunk: Axis
    axis: Axis
    length: Index

    @property
    def start(self) -> Index:
        return self.chunk.index * self.length


@dataclass(frozen=True, eq=False)
class Kernel:
    """Every point of `parallel` is independent. Reductions and scans run over `inner`.

    Axes are listed from the slowest to the fastest in memory, and loads hold addresses.
    """

    parallel: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...] = ()
    window: Window | None = None
    totals: tuple[Store, ...] = field(default=())
    """Stores of a value summed over the rows in the window, once for each chunk and column."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *self.parallel, *self.inner

    @property
    def all_stores(self) -> tuple[Store, ...]:
        return *self.stores, *self.totals

    @property
    def device(self) -> Device:
        return self.all_stores[0].buffer.device

    @cached_property
    def nodes(self) -> list[ir.Node]:
        return walk(root for store in self.all_stores for root in store.roots)

    @cached_property
    def accesses(self) -> list[Access]:
        stores = [(store.buffer, store.address) for store in self.all_stores]
        reads = [(node.buffer, node.address) for node in self.nodes if isinstance(node, ir.Load)]
        return [*stores, *dict.fromkeys(reads)]

    @cached_property
    def indices(self) -> list[Index]:
        indices = [index for node in self.nodes for index in node.indices]
        return list(dict.fromkeys([*indices, *(store.address for store in self.all_stores)]))

    @cached_property
    def written(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer.storage for store in self.all_stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Its pointer arguments: those that it only reads, then those that it writes."""
        touched = dict.fromkeys(buffer.storage for buffer, _ in self.accesses)
        return [buffer for buffer in touched if buffer not in self.written] + self.written

    @cached_property
    def symbols(self) -> list[Symbol]:
        indices = [*(axis.extent for axis in self.axes), *self.indices]
        indices += [self.window.length] if self.window else []
        atoms = [atom for index in indices for atom in index.all_atoms()]
        bounds = [a for x in atoms if isinstance(x, ir.Lookup) for a in x.bound.all_atoms()]
        return list(dict.fromkeys(a for a in (*atoms, *bounds) if isinstance(a, Symbol)))

    @property
    def params(self) -> list[ir.Param]:
        return [node for node in self.nodes if isinstance(node, ir.Param)]

    @property
    def has_scan(self) -> bool:
        return any(isinstance(node, ir.Scan) for node in self.nodes)

    @property
    def is_flat(self) -> bool:
        return len(self.parallel) <= 1 and not self.inner and not self.stores[0].is_scatter

    @property
    def is_total(self) -> bool:
        """Whether it only reduces one axis to scalars, in one pass."""
        if self.parallel or len(self.inner) != 1 or any(store.axes for store in self.stores):
            return False
        passes = [node for node in self.nodes if isinstance(node, ir.Reduce | ir.Scan)]
        below = walk(operand for node in passes for operand in node.operands)
        return bool(passes) and set(passes).isdisjoint(below)

    def bytes_moved(self, sizes: Sizes) -> int:
        """The traffic if each element that it touches is read once, or written once."""
        return sum(self.count_touched_bytes(sizes).values())

    def count_touched_bytes(self, sizes: Sizes) -> dict[tuple[Buffer, bool], int]:
        """Return the bytes that it touches, by buffer and by whether it stores them."""
        moved: dict[tuple[Buffer, bool], int] = {}
        for index, (buffer, address) in enumerate(self.accesses):
            key = buffer, index < len(self.all_stores)
            touched = volume(address.axes).evaluate(sizes) * buffer.dtype.itemsize
            moved[key] = min(moved.get(key, 0) + touched, buffer.bytes.evaluate(sizes))
        return moved

    def rewritten(self, rewrite: Rewriter) -> Kernel:
        stores = tuple(store.rewritten(rewrite) for store in self.stores)
        return replace(self, stores=stores, totals=tuple(s.rewritten(rewrite) for s in self.totals))

    def with_axes(
        self, parallel: Sequence[Axis], inner: Sequence[Axis], moves: Mapping[Atom, Index]
    ) -> Kernel:
        moved = self.rewritten(Rewriter(moves))
        return replace(moved, parallel=tuple(parallel), inner=tuple(inner))
