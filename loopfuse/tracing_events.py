"""The graph breaks and recompiles that Dynamo has met since they were last asked for."""

from typing import Any

from loopfuse.lowering.torch_internals import graph_break_reasons, guard_failures
from loopfuse.recording import Event

_last_seen: dict[int, object] = {}
"""By the id of each of Dynamo's logs, which a reset empties."""


def _unseen(log: list[Any]) -> list[Any]:
    last = _last_seen.get(id(log))
    start = next((at + 1 for at in reversed(range(len(log))) if log[at] is last), 0)
    if log:
        _last_seen[id(log)] = log[-1]
    return log[start:]


def new_breaks() -> tuple[Event, ...]:
    events = []
    for each in _unseen(graph_break_reasons):
        place = [(frame.filename, frame.lineno or 0) for frame in each.user_stack] or [("", 0)]
        events.append(Event(str(each.reason).strip().partition("\n")[0], *place[-1]))
    return tuple(dict.fromkeys(events))


def new_recompiles() -> tuple[Event, ...]:
    events = []
    for code, log in list(guard_failures.items()):
        if causes := [str(each).partition("\n")[0].split(": ", 1)[-1] for each in _unseen(log)]:
            cause = "; ".join(dict.fromkeys(text.partition("  # ")[0].strip() for text in causes))
            events.append(Event(cause, code.co_filename, code.co_firstlineno))
    return tuple(events)
