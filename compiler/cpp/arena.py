"""Places for a launch's temporaries in one block of memory."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.function import Call
from loopfuse.compiler.index import Index, Sizes

PADDING = 128
"""After each temporary: room for a whole last vector, and for aligning the next."""


@dataclass(frozen=True)
class Arena:
    assignments: list[str]
    """They define the names below, and are valid as Python and as C++."""
    offsets: dict[Buffer, str]
    size: str


def lay_out(
    rounds: Sequence[Sequence[Call]],
    tensors: Container[Buffer],
    hints: Sizes,
    spell: Callable[[Index], str],
    greatest: str,
) -> Arena:
    """For each buffer that is not among `tensors`. `greatest` names a function of two numbers."""
    assignments = ["offset0 = 0"]
    offsets: dict[Buffer, str] = {}
    for at, slot in enumerate(slots := _slots(rounds, tensors, hints)):
        spans = list(dict.fromkeys(spell(b.span * b.dtype.itemsize) for b in slot))
        spans.append("0")  # the span of an empty buffer may be negative
        while len(spans) > 1:  # in pairs, because parsers limit nesting
            spans = [*spans[2:], f"{greatest}({spans[0]}, {spans[1]})"]
        assignments.append(f"offset{at + 1} = (offset{at} + {spans[0]} + {PADDING}) & -64")
        offsets |= dict.fromkeys(slot, f"offset{at}")
    return Arena(assignments, offsets, f"offset{len(slots)}")


def _slots(
    rounds: Sequence[Sequence[Call]], tensors: Container[Buffer], hints: Sizes
) -> list[list[Buffer]]:
    """Lists of temporaries that are never alive together. Any sizes can use the same lists."""
    used = [
        dict.fromkeys(
            b for c in each for b in c.operands if isinstance(b, Buffer) and b not in tensors
        )
        for each in rounds
    ]
    last_use = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    slot_of: dict[Buffer, int] = {}
    vacant: dict[int, list[int]] = {}  # by the power of two of their size, the warmest last

    def size_class(buffer: Buffer) -> int:
        return buffer.bytes.evaluate(hints).bit_length()

    classes: list[int] = []
    for at, buffers in enumerate(used):
        for buffer in (each for each in buffers if each not in slot_of):
            wanted = size_class(buffer)
            if found := [each for each, free in vacant.items() if free]:
                slot = vacant[min(found, key=lambda each: abs(each - wanted))].pop()
                classes[slot] = max(classes[slot], wanted)
            else:
                slot = len(slots)
                slots.append([])
                classes.append(wanted)
            slots[slot].append(buffer)
            slot_of[buffer] = slot
        for slot in (slot_of[buffer] for buffer in buffers if last_use[buffer] == at):
            vacant.setdefault(classes[slot], []).append(slot)
    return slots
