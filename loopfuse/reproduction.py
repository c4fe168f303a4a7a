"""A small script that meets an internal error again. It holds shapes and operators, no data."""

import bisect
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import loopfuse
from loopfuse.exporting import list_guards
from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.nodes import extract_subgraph
from loopfuse.lowering.sizes import as_python
from loopfuse.lowering.symbols import SYMBOLIC, measurements
from loopfuse.options import Options

_SCRIPT = """\
# Reproduces an internal error of loopfuse {version}, on torch {torch}.
import math
import operator
from math import inf, nan

import torch
from torch import device, sym_max as max, sym_min as min

from loopfuse.options import Options
from loopfuse.pipeline import compile_trial
from loopfuse.reproduction import trace_example


{function}

def build_inputs(create_symbol):
{inputs}


graph = trace_example(forward, build_inputs)
"""
_LAST_LINE = "compile_trial(graph, {options!r}, {kind!r})\n"


class Reproduction(NamedTuple):
    path: str
    is_confirmed: bool
    """Whether the script's own graph was seen to fail in the same way."""


def write_script(
    module: fx.GraphModule, options: Options, kind: str, fails: Callable[[fx.GraphModule], bool]
) -> Reproduction:
    """Write a short run of the operators of `module` for which compiling `fails`, or else all."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]

    def fails_on(part: list[fx.Node]) -> bool:
        return fails(extract_subgraph(part)[0])

    counts = range(len(nodes) + 1)
    stop = min(bisect.bisect_left(counts, True, key=lambda n: fails_on(nodes[:n])), len(nodes))
    passing = bisect.bisect_left(range(stop), True, key=lambda n: not fails_on(nodes[n:stop]))
    for part in nodes[max(passing - 1, 0) : stop], nodes:
        script = _format_script(extract_subgraph(part)[0])
        if is_confirmed := _script_fails(script, fails):
            break
    descriptor, path = tempfile.mkstemp(prefix="loopfuse-reproduction-", suffix=".py")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(script + _LAST_LINE.format(options=options, kind=kind))
    return Reproduction(path, is_confirmed)


def trace_example(
    forward: Callable[..., Any], build_inputs: Callable[[Callable[..., Any]], Sequence[Any]]
) -> fx.GraphModule:
    """Return the graph of a script's `forward`, over the fake tensors of its `build_inputs`."""
    environment = ShapeEnv()
    with internals.FakeTensorMode(shape_env=environment):
        inputs = build_inputs(lambda *args: internals.create_symbol(environment, *args))
        module: fx.GraphModule = make_fx(lambda *args: forward(None, *args))(*inputs)
    return module


def _script_fails(script: str, fails: Callable[[fx.GraphModule], bool]) -> bool:
    names: dict[str, Any] = {}
    try:
        with internals.tracing(None):
            exec(script, names)
    except Exception:  # its text cannot hold some input or operator
        return False
    return fails(names["graph"])


def _format_script(part: fx.GraphModule) -> str:
    """Each symbol becomes an input too, since a size that is derived from it does not give it."""
    placeholders = part.graph.find_nodes(op="placeholder")
    inputs = [node.meta.get("val") for node in placeholders]
    numbers = [n for n, _ in measurements(inputs, "") if isinstance(n, torch.SymInt)]
    symbols = sorted({symbol for n in numbers for symbol in n.node.expr.free_symbols}, key=str)
    with part.graph.inserting_before(next(iter(part.graph.nodes))):
        for symbol in symbols:
            part.graph.placeholder(f"size_{symbol}")
    part.recompile()
    lines = list(_declare_symbols(numbers[0].node.shape_env, symbols)) if symbols else []
    lines += ["return [", *(f"    {x}," for x in [*symbols, *map(_format_value, inputs)]), "]"]
    return _SCRIPT.format(
        version=loopfuse.__version__,
        torch=torch.__version__,
        function=part.code.strip() + "\n",
        inputs="\n".join(f"    {line}" for line in lines),
    )


def _declare_symbols(environment: Any, symbols: Sequence[Any]) -> Iterator[str]:
    for symbol in symbols:
        is_backed = not environment.is_unbacked_symint(symbol)
        hint = environment.create_symintnode(symbol, hint=None).node.hint if is_backed else None
        yield f"{symbol} = create_symbol({str(symbol)!r}, {hint})"
        if (lower := environment.var_to_range[symbol].lower).is_Integer:
            yield f"torch._check({symbol} >= {lower})"
    for guard in dict.fromkeys(list_guards(environment, symbols)):
        yield f"torch._check({as_python(guard, {})})"


def _format_value(traced: Any) -> str:
    if isinstance(traced, list | tuple | torch.Size):
        return f"[{', '.join(map(_format_value, traced))}]"
    if isinstance(traced, torch.Tensor):
        layout = ", ".join(map(_format_value, (traced.shape, traced.stride())))
        return f"torch.empty_strided({layout}, dtype={traced.dtype}, device={str(traced.device)!r})"
    if isinstance(traced, torch.SymInt):
        return as_python(traced.node.expr, {})
    if isinstance(traced, SYMBOLIC):
        return repr(traced.node.pytype(traced.node.hint or 2))
    return repr(traced) if isinstance(traced, int | float) else "None"
