"""Two dependent reductions as one pass, for rows that are too long to keep close at hand."""

import math

from loopfuse.compiler import ir
from loopfuse.compiler.index import volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.traversal import Rewriter


def single_pass(kernel: Kernel) -> Kernel:
    """Use online softmax for sum(exp(x - max(x))), and Welford for sum((x - mean(x))^2)."""
    while True:
        for node in kernel.nodes:
            if isinstance(node, ir.Reduce) and node.kind == "sum":
                if replacements := _online_softmax(node) or _welford(node):
                    kernel = kernel.rewritten(Rewriter(replace=replacements))
                    break
        else:
            return kernel


def _operands_of(node: ir.Node, *names: str) -> tuple[ir.Node, ...]:
    return node.operands if isinstance(node, ir.Op) and node.name in names else ()


def _online_softmax(total: ir.Reduce) -> dict[ir.Node, ir.Node]:
    for exponent in _operands_of(total.operands[0], "exp", "decay"):
        match _operands_of(exponent, "sub"):
            case (x, peak) if peak is ir.Reduce("max", (x,), total.over, 0):
                element = x, ir.const(1, x.dtype)
                top, scaled = (ir.Reduce("softmax", element, total.over, i) for i in (0, 1))
                # An infinite peak makes x - peak NaN somewhere in the two-pass form.
                highest = ir.where(ir.apply("eq", scaled, 0), -math.inf, top)
                is_finite = ir.apply("abs", highest) < math.inf
                return {peak: highest, total: ir.where(is_finite, scaled, math.nan)}
    return {}


def _welford(total: ir.Reduce) -> dict[ir.Node, ir.Node]:
    factors = set(_operands_of(total.operands[0], "mul"))
    deviation = factors.pop() if len(factors) == 1 else total
    match _operands_of(deviation, "sub"):
        case (x, mean) if x.dtype.is_float:
            count = ir.cast(ir.position(volume(total.over)), x.dtype)
            if mean is ir.Reduce("sum", (x,), total.over, 0) / count:
                # The mean keeps its own sum: Welford's is NaN where the true one is infinite.
                element = x, ir.const(0, x.dtype), ir.const(1, x.dtype)
                center, squares = (ir.Reduce("welford", element, total.over, i) for i in (0, 1))
                excess = (center - mean) * count
                return {
                    total: squares + excess * (excess / count),
                    ir.Reduce("sum", (deviation,), total.over, 0): excess,
                }
    return {}
