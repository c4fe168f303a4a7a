"""The second half of fusion: choose which stages share a kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from loopfuse.compiler.accesses import Access
from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.bundle import bundle
from loopfuse.compiler.compose import build_kernel
from loopfuse.compiler.dependencies import Dependencies, Unit
from loopfuse.compiler.graph import Extern, Graph, Origin, Stage
from loopfuse.compiler.group import Group
from loopfuse.compiler.index import volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.products import is_product, operands_of
from loopfuse.compiler.refusal import Reason, Refusal
from loopfuse.compiler.traversal import walk, walks_rows
from loopfuse.compiler.unify import merge, singleton

SIBLINGS_TRIED = 6
"""How many of the previous readers of a buffer each reader tries to join."""

MAX_SIBLING_DISTANCE = 64
"""Joining far-apart readers keeps their results alive for the whole distance."""


@dataclass(frozen=True)
class Fused:
    graph: Graph
    steps: tuple[Extern | tuple[Kernel, ...], ...]
    """Library calls and launches. The kernels of one launch are independent of each other."""
    refusals: tuple[Refusal, ...]
    homes: dict[str, Buffer]
    """For each stage, by its buffer's name, the first buffer that its kernel stores."""


def fuse(graph: Graph, prices: Mapping[Device, Prices]) -> Fused:
    fuser = _Fuser(graph, prices)
    # A merge can open the way to one that was refused, so producers get a second turn.
    for pairs in (fuser.producer_pairs, fuser.sibling_pairs, fuser.producer_pairs):
        for first, second, buffer in pairs():
            fuser.attempt(first, second, buffer)
    refusals = fuser.standing_refusals()
    launches = fuser.launches()
    steps: list[Extern | tuple[Kernel, ...]] = []
    for unit in fuser.order.in_order():
        step = unit.steps[0]
        steps.append(step if isinstance(step, Extern) else launches[unit])
    return Fused(graph, tuple(steps), refusals, fuser.homes)


class _Fuser:
    def __init__(self, graph: Graph, prices: Mapping[Device, Prices]) -> None:
        self.graph, self.prices, self.hints = graph, prices, graph.hints
        self.order = Dependencies(graph.steps)
        self.stages = [step for step in graph.steps if isinstance(step, Stage)]
        self.groups = {
            self.order.unit_of[stage]: singleton(stage, rank, self.hints)
            for rank, stage in enumerate(self.stages)
        }
        self.reads = {stage: stage.reads for stage in self.stages}
        self.bags = {stage for stage in self.stages if walks_rows(walk(stage.roots))}
        self.homes: dict[str, Buffer] = {}
        self.refusals: dict[tuple[Stage, Stage], Refusal] = {}

    def producer_pairs(self) -> Iterator[tuple[Stage, Stage, Buffer]]:
        producers: dict[Value, Stage] = {stage.buffer: stage for stage in self.stages}
        for stage in self.stages:
            sources = [producers[value] for value in self.reads[stage] if value in producers]
            sources.sort(key=lambda source: -volume(source.loop_axes).evaluate(self.hints))
            for source in sources:
                yield source, stage, source.buffer

    def sibling_pairs(self) -> Iterator[tuple[Stage, Stage, Buffer]]:
        readers: dict[Buffer, list[Stage]] = defaultdict(list)
        for stage in self.stages:
            for buffer in self.reads[stage]:
                assert isinstance(buffer, Buffer)
                # Sharing a bias or a scalar saves nothing.
                elements = volume(stage.loop_axes).evaluate(self.hints)
                if any(load.buffer is buffer for load in operands_of(stage.body)):
                    elements = 0
                if 8 * buffer.bytes.evaluate(self.hints) < elements * buffer.dtype.itemsize:
                    continue
                for other in reversed(readers[buffer][-SIBLINGS_TRIED:]):
                    distance = self.order.unit_of[stage].slot - self.order.unit_of[other].slot
                    if abs(distance) <= MAX_SIBLING_DISTANCE:
                        yield other, stage, buffer
                readers[buffer].append(stage)

    def attempt(self, first: Stage, second: Stage, buffer: Buffer) -> None:
        units = self.order.unit_of[first], self.order.unit_of[second]
        earlier, later = sorted(units, key=lambda unit: unit.slot)
        if earlier is later:
            return
        result: Group | Refusal = Refusal(Reason.CYCLE)
        if any(load.buffer is first.buffer for load in operands_of(second.body)):
            result = Refusal(Reason.OPERAND)
        elif self.order.can_merge(earlier, later):
            result = merge(self.groups[earlier], self.groups[later], self.hints)
        if isinstance(result, Group):
            matmul_count = sum(is_product(member.stage.body) for member in result.members)
            if matmul_count > self.prices[buffer.device].max_matmuls:
                result = Refusal(Reason.SIZE)
        if isinstance(result, Group) and self._crosses_layouts(result):
            result = Refusal(Reason.LAYOUT)
        if (
            isinstance(result, Group)
            and result.inner
            and not self.bags.isdisjoint(m.stage for m in result.members)
        ):
            result = Refusal(Reason.BAG)
        if isinstance(result, Group):
            self.order.merge(earlier, later)
            self.groups[earlier] = result
            del self.groups[later]
        else:
            self.refusals[first, second] = replace(
                result,
                buffer=buffer.name,
                first=first.origins,
                second=second.origins,
                stages=(first.buffer.name, second.buffer.name),
            )

    def _crosses_layouts(self, group: Group) -> bool:
        """Whether a large reduction would also transpose, which only pointwise tiles do well."""
        if any(is_product(member.stage.body) for member in group.members):
            return False
        elements = volume(group.axes).evaluate(self.hints)
        if not group.inner or elements < self.prices[group.members[0].stage.buffer.device].launch:
            return False

        def directions(accesses: list[Access]) -> set[bool]:
            return {
                axis in group.inner
                for _, address in accesses
                if len(address.axes) == len(group.axes)
                for axis in group.axes
                if (stride := address.stride(axis)) is not None and stride.constant == 1
            }

        reduced = [read for member in group.members if member.swept for read in member.reads]
        return len(directions(group.accesses)) > max(1, len(directions(reduced)))

    def standing_refusals(self) -> tuple[Refusal, ...]:
        unit_of = self.order.unit_of
        return tuple(r for (a, b), r in self.refusals.items() if unit_of[a] is not unit_of[b])

    def launches(self) -> dict[Unit, tuple[Kernel, ...]]:
        stored = self.graph.escaping
        producers = {stage.buffer.name: self.order.unit_of[stage] for stage in self.stages}
        for stage, reads in self.reads.items():
            stored.update(
                v for v in reads if producers.get(v.name) is not self.order.unit_of[stage]
            )
        launches = {}
        for unit, group in self.groups.items():
            origins: dict[Origin, None] = {}
            for member in group.members:
                origins.update(dict.fromkeys(member.stage.origins))
            prices = self.prices[group.members[0].stage.buffer.device]
            kernel = build_kernel(group, stored, tuple(origins), self.hints, prices)
            launches[unit] = [kernel]
            self.homes |= {m.stage.buffer.name: kernel.stores[0].buffer for m in group.members}
        bundle(launches, self.order, self.graph, self.prices)
        return {unit: tuple(kernels) for unit, kernels in launches.items()}
