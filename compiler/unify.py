"""Putting stages into one iteration space, by splitting axes into their common factors."""

from collections.abc import Iterable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.accesses import Access
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.graph import Stage
from loopfuse.compiler.group import Group, Member, form
from loopfuse.compiler.index import (
    ONE,
    Atom,
    Axis,
    Division,
    Index,
    Sizes,
    flatten,
    volume,
)
from loopfuse.compiler.refusal import Reason, Refusal

MAX_LINKS = 8
"""How many of a group's addresses in one buffer are compared with another group's."""


class _Space:
    """Some axes, and the substitution that leads to them from the axes that it began with."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = list(axes)
        self.moves: dict[Atom, Index] = {}

    def move(self, axis: Axis, value: Index, replacements: Sequence[Axis]) -> None:
        at = self.axes.index(axis)
        self.axes[at : at + 1] = replacements
        self.moves = {old: new.substitute({axis: value}) for old, new in self.moves.items()}
        self.moves[axis] = value

    def split(self, axis: Axis, low_extent: Index) -> bool:
        high_extent = axis.extent.divided_exactly(low_extent)
        if high_extent is None or ONE in (high_extent, low_extent):
            return False
        high, low = Axis(axis.name + "h", high_extent), Axis(axis.name + "l", low_extent)
        self.move(axis, high.index * low_extent + low.index, [high, low])
        return True


def singleton(stage: Stage, rank: int, hints: Sizes) -> Group:
    """A group of one, over axes of its own that are split until reshapes need no division."""
    space = _Space(stage.loop_axes)
    for axis in stage.loop_axes:
        fresh = Axis(f"{stage.buffer.name}_{axis.name}", axis.extent)
        space.move(axis, fresh.index, [fresh])
    original = Member.of(stage, rank)
    while True:
        member = original.moved(space.moves)
        fixed = member.swept if isinstance(stage.body, ir.Scan) else frozenset()
        if not any(
            axis in space.axes and axis not in fixed and space.split(axis, extent)
            for _, address in member.accesses
            for axis, extent in _useful_splits(address)
        ):
            group = form([member], space.axes, hints)
            assert isinstance(group, Group), group
            return group


def _useful_splits(address: Index) -> Iterable[tuple[Axis, Index]]:
    for atom in address.all_atoms():
        if isinstance(atom, Division):
            for part, stride in atom.numerator.strides.items():
                step = stride if stride.is_nonnegative else -stride
                extent = atom.divisor.divided_exactly(step)
                if len(part) == 1 and isinstance(part[0], Axis) and extent is not None:
                    yield part[0], extent


def merge(first: Group, second: Group, hints: Sizes) -> Group | Refusal:
    """Line up the axes with which both groups address the same buffers, and form the result."""
    if len(first.members) < len(second.members):
        first, second = second, first  # the second is the one that is rewritten
    kept, renamed = _Space(first.axes), _Space(second.axes)
    produced = {member.stage.buffer for member in (*first.members, *second.members)}
    ours_by_storage, theirs_by_storage = _group_addresses(first), _group_addresses(second)
    links = [
        (buffer, ours, theirs)
        for storage, accesses in ours_by_storage.items()
        for buffer, ours in accesses
        for _, theirs in theirs_by_storage.get(storage, ())
    ]
    links.sort(key=lambda link: (link[0] not in produced, -volume(link[1].axes).evaluate(hints)))
    for _, ours, theirs in links:
        while _pair_next(kept, renamed, ours, theirs):
            pass

    # What no shared buffer ties together is paired in order.
    ours_left = [axis for axis in kept.axes if axis not in renamed.axes]
    theirs_left = [axis for axis in renamed.axes if axis not in kept.axes]
    if ours_left and theirs_left:
        while _pair_next(kept, renamed, _flat(ours_left), _flat(theirs_left)):
            pass
    axes = max(kept.axes, renamed.axes, key=len)
    if not set(axes).issuperset([*kept.axes, *renamed.axes]):
        return Refusal(Reason.SHAPES, links[0][1:] if links else None)
    members = [member.moved(kept.moves) for member in first.members]
    members += [member.moved(renamed.moves) for member in second.members]
    return form(members, axes, hints)


def _group_addresses(group: Group) -> dict[Buffer, list[Access]]:
    """Return the accesses of `group` by storage. Those that differ only in an offset pair the same
    axes, so one stands for them all, and a few of the others are enough."""
    distinct: dict[Buffer, dict[object, Access]] = {}
    for buffer, address in group.accesses:
        key = buffer, frozenset(item for item in address.strides.items() if item[0])
        distinct.setdefault(buffer.storage, {}).setdefault(key, (buffer, address))
    return {storage: list(each.values())[:MAX_LINKS] for storage, each in distinct.items()}


def _flat(axes: Sequence[Axis]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _pair_next(kept: _Space, renamed: _Space, ours: Index, theirs: Index) -> bool:
    """Identify or split one pair of axes that step through a buffer by the same stride."""
    ours, theirs = ours.substitute(kept.moves), theirs.substitute(renamed.moves)
    for mine in kept.axes:
        stride = ours.strides.get((mine,))
        if stride is None or mine in renamed.axes:
            continue
        for other in renamed.axes:
            if other in kept.axes or theirs.strides.get((other,)) is not stride:
                continue
            if mine.extent is other.extent:
                renamed.move(other, mine.index, [mine])
                return True
            if kept.split(mine, other.extent) or renamed.split(other, mine.extent):
                return True
    return False
