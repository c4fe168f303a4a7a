"""The order that work must keep, maintained while units of it are merged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopfuse.compiler.buffer import Value
from loopfuse.compiler.graph import Extern, Stage, Step


@dataclass(eq=False)
class Unit:
    """Steps that run as one: a library call, or one launch."""

    steps: list[Step]
    slot: int
    successors: set[Unit] = field(default_factory=set)
    predecessors: set[Unit] = field(default_factory=set)


class Dependencies:
    def __init__(self, steps: Sequence[Step]) -> None:
        units = [Unit([step], slot) for slot, step in enumerate(steps)]
        self.unit_of = dict(zip(steps, units, strict=True))
        self._slots: list[Unit | None] = list(units)

        producers: dict[Value, Unit] = {}
        users: dict[Value, list[Unit]] = defaultdict(list)
        last_ordered = last_barrier = None
        checks: list[Unit] = []
        ordered: set[Unit] = set()
        for step, unit in self.unit_of.items():
            reads = step.reads
            needed = [last_barrier, *map(producers.get, reads)]
            for value in step.overwritten:
                readers = [user for owner in value.owners for user in users[owner]]
                # A call with an effect may still be reading, until a later one such as a wait.
                needed += [*readers, None if ordered.isdisjoint(readers) else last_ordered]
                needed += checks if value.storage not in producers else []  # it is an input
            if isinstance(step, Stage) and step.can_raise:
                checks.append(unit)
            if isinstance(step, Extern) and (step.is_ordered or step.is_barrier):
                needed.append(last_ordered)
                ordered.add(last_ordered := unit)
                last_barrier = unit if step.is_barrier else last_barrier
            for earlier in filter(None, needed):
                earlier.successors.add(unit)
                unit.predecessors.add(earlier)
            for value in (*reads, *step.overwritten):
                for owner in value.owners:
                    users[owner].append(unit)
            producers.update(dict.fromkeys(step.results, unit))

    def in_order(self) -> list[Unit]:
        return list(filter(None, self._slots))

    def between(self, earlier: Unit, later: Unit) -> set[Unit]:
        """The units ahead of `later` that depend on `earlier`."""
        found: set[Unit] = set()
        stack = [earlier]
        while stack:
            for unit in stack.pop().successors:
                if unit.slot < later.slot and unit not in found:
                    found.add(unit)
                    stack.append(unit)
        return found

    def can_merge(self, earlier: Unit, later: Unit) -> bool:
        return not self.between(earlier, later) & later.predecessors

    def merge(self, earlier: Unit, later: Unit) -> None:
        """Absorb `later` into `earlier`, and move what depends on `earlier` behind the result."""
        delayed = self.between(earlier, later)
        start, stop = earlier.slot, later.slot + 1
        others = list(filter(None, self._slots[start + 1 : stop - 1]))
        window = [unit for unit in others if unit not in delayed]
        window += [earlier, *(unit for unit in others if unit in delayed)]
        self._slots[start:stop] = [*[None] * (stop - start - len(window)), *window]
        for slot, unit in enumerate(window, stop - len(window)):
            unit.slot = slot

        earlier.steps += later.steps
        self.unit_of.update(dict.fromkeys(later.steps, earlier))
        for unit in later.successors:
            unit.predecessors.remove(later)
            unit.predecessors.add(earlier)
        for unit in later.predecessors:
            unit.successors.remove(later)
            unit.successors.add(earlier)
        earlier.successors = (earlier.successors | later.successors) - {earlier}
        earlier.predecessors = (earlier.predecessors | later.predecessors) - {earlier}
