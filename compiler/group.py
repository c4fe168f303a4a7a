"""Stages placed in one iteration space. `form` is the only judge of whether that is legal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from loopfuse.compiler import ir, products
from loopfuse.compiler.accesses import Access, memory_order
from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.graph import Stage
from loopfuse.compiler.index import Atom, Axis, Index, Sizes
from loopfuse.compiler.refusal import Reason, Refusal
from loopfuse.compiler.traversal import walk

MAX_NODES = 2000
MAX_MEMBERS = 64


@dataclass(frozen=True)
class Member:
    """A stage, with its own axes and its addresses expressed in the group's axes."""

    stage: Stage
    rank: int
    """Its place in the graph's order."""
    placement: Mapping[Atom, Index]
    write: Index
    reads: tuple[Access, ...]
    node_count: int

    @staticmethod
    def of(stage: Stage, rank: int) -> Member:
        nodes = walk(stage.roots)
        reads = [(n.buffer, n.buffer.address(n.indices)) for n in nodes if isinstance(n, ir.Load)]
        placement: dict[Atom, Index] = {axis: axis.index for axis in stage.loop_axes}
        write = stage.buffer.address(stage.position)
        return Member(stage, rank, placement, write, tuple(dict.fromkeys(reads)), len(nodes))

    def moved(self, axes: Mapping[Atom, Index]) -> Member:
        if not axes:
            return self
        placement = {own: index.substitute(axes) for own, index in self.placement.items()}
        reads = tuple((buffer, address.substitute(axes)) for buffer, address in self.reads)
        write = self.write.substitute(axes)
        return Member(self.stage, self.rank, placement, write, reads, self.node_count)

    def address_of(self, load: ir.Load) -> Index:
        return load.buffer.address(load.indices).substitute(self.placement)

    def _placed(self, axes: Iterable[Axis]) -> frozenset[Axis]:
        return frozenset().union(*(self.placement[axis].axes for axis in axes))

    @property
    def free(self) -> frozenset[Axis]:
        return self._placed(self.stage.axes)

    @property
    def swept(self) -> frozenset[Axis]:
        return self._placed(self.stage.swept)

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.stage.buffer, self.write), *self.reads


@dataclass(frozen=True)
class Group:
    """Each member is defined for every element, for every row, or for every column.

    Rows are the points of the axes outside `inner`. Column members are sums across rows, and
    what is computed from those sums.
    """

    members: tuple[Member, ...]
    axes: tuple[Axis, ...]
    inner: frozenset[Axis]

    @property
    def accesses(self) -> list[Access]:
        return list(dict.fromkeys(a for member in self.members for a in member.accesses))


def form(members: Iterable[Member], axes: Sequence[Axis], hints: Sizes) -> Group | Refusal:
    ordered = tuple(sorted(members, key=lambda member: member.rank))
    if len(ordered) > 1:
        if len(ordered) > MAX_MEMBERS or sum(m.node_count for m in ordered) > MAX_NODES:
            return Refusal(Reason.SIZE)
        if any(member.stage.is_scatter for member in ordered):
            return Refusal(Reason.SCATTER)
        if any(m.stage.overwritten for m in ordered) and any(m.stage.can_raise for m in ordered):
            return Refusal(Reason.FAULT)
        if refusal := _check_products(ordered):
            return refusal
    inner = _inner_axes(ordered, axes, hints)
    if inner is None:
        return Refusal(Reason.REDUCTION_AXES)
    group = Group(ordered, tuple(axes), inner)
    return _check_dataflow(group) or _check_overwrites(group) or group


def _check_products(members: Sequence[Member]) -> Refusal | None:
    """A kernel has one attention, or dots with an operand in common, and then an epilogue."""
    multiplying = [member for member in members if products.is_product(member.stage.body)]
    if not multiplying:
        return None
    first, produced = multiplying[0], {member.stage.buffer for member in members}
    if any(buffer in produced for member in multiplying for buffer, _ in member.reads):
        return Refusal(Reason.OPERAND)
    if any(m.free != first.free or bool(m.swept) != (m in multiplying) for m in members):
        return Refusal(Reason.PRODUCT)
    operands = [
        [(load.buffer, member.address_of(load)) for load in products.operands_of(member.stage.body)]
        for member in multiplying
    ]
    if any(b.is_panelled and len(at.axes & first.free) > 1 for pair in operands for b, at in pair):
        return Refusal(Reason.LAYOUT)
    if not all(products.is_strided(address) for pair in operands for _, address in pair):
        return Refusal(Reason.LAYOUT)
    kinds = {tuple((b.dtype, b.is_panelled) for b, _ in pair) for pair in operands}
    is_alike = len(kinds) == 1 and all(member.swept == first.swept for member in multiplying)
    if len(operands) > 1 and not (
        is_alike and len(operands[0]) == 2 and products.shared_side(operands) is not None
    ):
        return Refusal(Reason.PRODUCT)
    return None


def _inner_axes(
    members: Sequence[Member], axes: Sequence[Axis], hints: Sizes
) -> frozenset[Axis] | None:
    choices = {member.swept for member in members if member.swept}
    if len(choices) < 2:
        return choices.pop() if choices else frozenset()
    # Row and column sums of the same data: rows are the way that memory runs.
    fastest = memory_order(axes, [a for member in members for a in member.accesses], hints)[-1]
    first, second, *others = sorted(choices, key=lambda swept: fastest not in swept)
    return first if not others and second == frozenset(axes) - first else None


def _check_dataflow(group: Group) -> Refusal | None:
    everything = frozenset(group.axes)
    rows = everything - group.inner
    producers = {member.stage.buffer: member for member in group.members}
    columns: set[Buffer] = set()
    after_sweep: set[Buffer] = set()
    for member in group.members:
        stage, free, swept = member.stage, member.free, member.swept
        sources = {buffer for buffer, _ in member.reads if buffer in producers}
        for buffer, address in member.reads:
            if buffer in sources and address is not producers[buffer].write:
                return Refusal(Reason.OTHER_ELEMENT, (producers[buffer].write, address))
        if swept and free | swept != everything:
            return Refusal(Reason.SHAPES)
        if isinstance(stage.body, ir.Scan) and (len(swept) > 1 or swept != group.inner):
            return Refusal(Reason.REDUCTION_AXES)

        if swept and swept != group.inner:
            if not (isinstance(stage.body, ir.Reduce) and stage.body.kind == "sum"):
                return Refusal(Reason.REDUCTION_AXES)
            if sources & (after_sweep | columns):
                return Refusal(Reason.UNFINISHED)
            columns.add(stage.buffer)
        elif sources & columns:
            if swept or free != group.inner or sources - columns or stage.buffer.overwrites:
                return Refusal(Reason.UNFINISHED)
            columns.add(stage.buffer)
        elif free not in (everything, rows):
            return Refusal(Reason.SHAPES)
        elif swept or sources & after_sweep:
            after_sweep.add(stage.buffer)
    return None


def _check_overwrites(group: Group) -> Refusal | None:
    """A kernel stores in place last, so it may read the same element and no other."""
    for writer in group.members:
        target = writer.stage.buffer.overwrites
        if target is None or writer.stage.is_scatter:
            continue
        memory: frozenset[Value] = target.owners
        for member in group.members:
            for buffer, address in member.reads:
                if buffer is writer.stage.buffer or not buffer.owners & memory:
                    continue
                is_column = group.inner and member.free == group.inner
                if buffer is not target or address is not writer.write or is_column:
                    return Refusal(Reason.OVERWRITE, (writer.write, address))
    return None
