"""Recognises attention that is written out: a product, any scoring, a softmax and a product."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from loopfuse.compiler import ir, products
from loopfuse.compiler.buffer import Device, Value
from loopfuse.compiler.graph import Graph, Stage, Step
from loopfuse.compiler.index import Atom, Axis, Index
from loopfuse.compiler.traversal import Rewriter, loads, walk

MAX_STAGES = 12
"""Between the two products, after inlining."""


def with_attention(graph: Graph, on_triton: Container[Device]) -> Graph:
    stages = [step for step in graph.steps if isinstance(step, Stage)]
    dots = [s for s in stages if isinstance(s.body, ir.Reduce) and s.body.kind == products.DOT]
    if len(dots) < 2 or any(s.overwritten for s in graph.steps if not isinstance(s, Stage)):
        return graph
    readers: dict[Value, list[Stage]] = defaultdict(list)
    for stage in stages:
        for value in stage.reads:
            readers[value].append(stage)
    escaping = graph.escaping
    fused: dict[Step, Stage | None] = {}
    for first in dots:
        is_open = first not in fused and first.buffer.device not in on_triton
        if is_open and (found := _chain(first, readers, escaping)):
            chain, last = found
            if fused.keys().isdisjoint([*chain, last]) and (whole := _fused(chain, last)):
                fused |= {**dict.fromkeys(chain), last: whole}
    return replace(graph, steps=tuple(filter(None, (fused.get(s, s) for s in graph.steps))))


def _chain(
    first: Stage, readers: Mapping[Value, Sequence[Stage]], escaping: Container[Value]
) -> tuple[list[Stage], Stage] | None:
    """All that is computed from a product, if it ends in one other product and nowhere else."""
    chain, ends = [first], set()
    for stage in chain:
        is_plain = not (stage.is_scatter or isinstance(stage.body, ir.Scan))
        if stage.buffer in escaping or not is_plain or len(chain) > MAX_STAGES:
            return None
        for reader in readers.get(stage.buffer, ()):
            if products.is_product(reader.body):
                ends.add(reader)
            elif reader not in chain:
                chain.append(reader)
    return (chain, ends.pop()) if len(ends) == 1 else None


def _fused(chain: Sequence[Stage], last: Stage) -> Stage | None:
    assert isinstance(last.body, ir.Reduce)
    if last.body.kind != products.DOT or any(len(s.swept) > 1 for s in (*chain, last)):
        return None
    (key,), inside = last.swept, {stage.buffer: stage for stage in chain}
    depth = Axis("depth", chain[0].swept[0].extent)

    def written_out(node: ir.Node) -> ir.Node:
        """A load stays where the stage's meaning would not carry over, and spoils the match."""
        if not (isinstance(node, ir.Load) and node.buffer in inside and node.mask is ir.TRUE):
            return node
        stage = inside[node.buffer]
        moves: dict[Atom, Index] = dict(stage.placed_at(node.indices))
        for axis in stage.swept:
            own = depth if stage is chain[0] else key
            if axis.extent is not own.extent or own in node.axes:
                return node
            moves[axis] = own.index
        return Rewriter(then=written_out)(Rewriter(moves)(stage.body))

    operands = products.operands_of(last.body)
    weights, value = operands if operands[0].buffer in inside else operands[::-1]
    weight = products.without_casts(written_out(weights))
    reductions = [node for node in walk([weight]) if isinstance(node, ir.Reduce)]
    if [node.kind for node in reductions] != [products.DOT, "max", "sum"]:
        return None
    product, peak, total = reductions
    (score,), (exponential,) = peak.operands, total.operands
    if exponential not in [ir.apply(name, score - peak) for name in ("decay", "exp")]:
        return None
    plain = products.softmax_weight(exponential, peak, total, False), exponential / total
    is_safe = weight is products.softmax_weight(exponential, peak, total, True)
    query, keys = sorted(products.operands_of(product), key=lambda load: key in load.axes)
    if (
        not (is_safe or weight in plain)
        or key in query.axes
        or len({query.dtype, keys.dtype, value.dtype}) > 1
        or score.dtype is not value.dtype.arithmetic
        or any(load.buffer in inside for load in loads([score, value]))
    ):
        return None
    score = Rewriter(replace={product: products.dot(query, keys, [depth])})(score)
    origins = dict.fromkeys(origin for stage in (*chain, last) for origin in stage.origins)
    body = products.attention(score, value, key, is_safe)
    return replace(last, body=body, origins=tuple(origins))
