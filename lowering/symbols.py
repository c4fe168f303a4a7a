"""Where the host gets each symbol's value: from an input, or from what a call returned."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from loopfuse.compiler.graph import leaves_of
from loopfuse.lowering.sizes import hint_of
from loopfuse.lowering.torch_internals import ConvertIntKey, resolve_unbacked_bindings

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def measurements(traced: object, source: str) -> Iterator[tuple[Any, str]]:
    """Each number that a traced value has, and the Python that reads it from `source`."""
    if isinstance(traced, list | tuple):
        for at, item in enumerate(traced):
            yield from measurements(item, f"{source}[{at}]")
    elif not isinstance(traced, torch.Tensor):
        yield traced, source
    else:
        yield from ((n, f"{source}.size({d})") for d, n in enumerate(traced.shape))
        if traced.layout is torch.strided:
            yield from ((n, f"{source}.stride({d})") for d, n in enumerate(traced.stride()))
            yield traced.storage_offset(), f"{source}.storage_offset()"


def defined_by(node: fx.Node, known: set[str]) -> dict[str, str]:
    """The data-dependent symbols that a call brings, with `{}` for its result."""
    traced, found = node.meta.get("val"), {}
    # PyTorch leaves some out of its own list, such as those that an operator's definition reads.
    for number, source in measurements(traced, "{}"):
        if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
            if (name := str(number.node.expr)) not in known:
                found[name] = source
    if bindings := node.meta.get("unbacked_bindings"):
        leaf: Any = next(x for x in leaves_of(traced) if isinstance(x, (torch.Tensor, *SYMBOLIC)))
        environment = (getattr(leaf, "fake_mode", None) or leaf.node).shape_env
        for symbol, path in (resolve_unbacked_bindings(environment, bindings) or {}).items():
            steps = [".__int__()" if isinstance(key, ConvertIntKey) else str(key) for key in path]
            found[str(symbol)] = "{}" + "".join(steps)
    return found


@dataclass(frozen=True)
class Names:
    """What to call a graph's inputs and size symbols, where the user has named them."""

    inputs: Sequence[str] = ()
    symbols: Mapping[sympy.Symbol, str] = field(default_factory=dict)


LONGEST_RECORD = 4
FEWEST_RECORDS = 1024


@dataclass(frozen=True)
class Pin:
    """The last size of one input, taken to stay as it was traced."""

    symbol: sympy.Symbol
    size: int
    input: int


def record_lengths(module: fx.GraphModule) -> list[Pin]:
    """Short last sizes, such as a point's or a pixel's, and the width of a bag's table. They
    seldom change, and loops over them are several times faster written out."""
    pins: dict[sympy.Symbol, Pin] = {}
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        traced = node.meta.get("val")
        if isinstance(traced, torch.Tensor) and traced.dim() > 1 and not traced.is_nested:
            sizes = [hint_of(size) or 0 for size in traced.shape]
            last = traced.shape[-1]
            if isinstance(last, torch.SymInt) and last.node.expr.is_Symbol and all(sizes):
                is_short = sizes[-1] <= LONGEST_RECORD and math.prod(sizes[:-1]) >= FEWEST_RECORDS
                bags = [user for user in node.users if "embedding_bag" in str(user.target)]
                is_table = sizes[0] >= FEWEST_RECORDS and any(bag.args[0] is node for bag in bags)
                if is_short or is_table:
                    pins[last.node.expr] = Pin(last.node.expr, sizes[-1], at)
    return list(pins.values())
