"""`torch.cond` and `while_loop` on the host, over branches that are compiled graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Run = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph. It takes over the list of inputs."""


def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def while_loop(
    goes_on: Run, body: Run, carried: Sequence[Any], fixed: Sequence[Any]
) -> Sequence[Any]:
    state = carried
    while goes_on([*state, *fixed])[0]:
        state = body([*state, *fixed])
    if state is carried:
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in state]
    return state


ON_HOST: dict[object, Callable[..., Sequence[Any]]] = {
    torch.ops.higher_order.cond: cond,
    torch.ops.higher_order.while_loop: while_loop,
}
