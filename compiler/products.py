"""Matrix products and attention in the IR: reductions that a tuned template carries out.

A *dot* sums the products of two operands, each a plain strided load. An *attention* has a score,
which holds a dot, then a value and the key's position, and sums the values by the scores' softmax.
Whatever else their kernel computes is its *epilogue*, applied to each block of the result.
"""

import math
from collections.abc import Iterable, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.index import Axis, Index
from loopfuse.compiler.traversal import walk

DOT, ATTENTION = "dot", "attention"
SAFE_ATTENTION = "safe_attention"
"""As in `scaled_dot_product_attention`: a query whose keys are all masked gets zeros."""


def is_product(node: ir.Node) -> bool:
    return isinstance(node, ir.Reduce) and node.kind in (DOT, ATTENTION, SAFE_ATTENTION)


def products_in(nodes: Iterable[ir.Node]) -> list[ir.Reduce]:
    return [node for node in nodes if isinstance(node, ir.Reduce) and is_product(node)]


def dot(left: ir.Node, right: ir.Node, over: Iterable[Axis]) -> ir.Reduce:
    dtype = left.dtype.arithmetic
    return ir.Reduce(DOT, (ir.cast(left, dtype), ir.cast(right, dtype)), frozenset(over), 0)


def attention(score: ir.Node, value: ir.Node, key: Axis, is_safe: bool) -> ir.Reduce:
    (product,) = products_in(walk([score]))
    operands = score, ir.cast(value, score.dtype), ir.position(key.index)
    return ir.Reduce(SAFE_ATTENTION if is_safe else ATTENTION, operands, product.over | {key}, 0)


def operands_of(product: ir.Node) -> list[ir.Load]:
    """A dot's two, or attention's query, key and value. Any other node has none."""
    if not (isinstance(product, ir.Reduce) and is_product(product)):
        return []
    operands = product.operands
    if product.kind != DOT:
        operands = *products_in(walk(operands[:1]))[0].operands, operands[1]
    return [x for x in map(without_casts, operands) if isinstance(x, ir.Load)]


def without_casts(node: ir.Node) -> ir.Node:
    while isinstance(node, ir.Op) and node.name == "cast" and node.operands[0].dtype.is_float:
        node = node.operands[0]
    return node


def is_strided(address: Index) -> bool:
    return all(len(part) < 2 and all(isinstance(a, Axis) for a in part) for part in address.strides)


def shared_side(pairs: Sequence[Sequence[tuple[object, Index]]]) -> int | None:
    """Which operand some dots have in common, if their other operands have equal strides."""
    for side in (0, 1):
        others = {pair[1 - side][1] - pair[1 - side][1].offset for pair in pairs}
        if len({pair[side] for pair in pairs}) == 1 and len(others) == 1:
            return side
    return None


def softmax_weight(exponential: ir.Node, peak: ir.Node, total: ir.Node, is_safe: bool) -> ir.Node:
    is_masked = ir.equal(peak, -math.inf) if is_safe else ir.FALSE
    return ir.where(is_masked, 0, exponential * ir.apply("div", 1, total))
