"""Which axis of a kernel its vectors run along, and how many lanes they have."""

from loopfuse.compiler import ir
from loopfuse.compiler.accesses import Access
from loopfuse.compiler.cpp.staging import SHORT_AXIS, can_stage
from loopfuse.compiler.index import ONE, ZERO, Axis, Sizes, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.compiler.traversal import cost, walk

MAX_SHUFFLED_STRIDE = 9
"""Up to this stride, whole vectors are loaded and shuffled. Past it, each lane is loaded."""

MAX_INLINED_LANE_LOADS = 256
"""Of all gathers in a kernel. GCC's time grows faster than the square of the loads in a loop."""
SCALAR_SCATTER_WORK = 20
"""A scatter that computes less than this gains nothing from vectors, which it must take apart."""

EXACT_LANES = (4, 8)
"""A loop of this length is one narrower vector."""


def count_gathers(kernel: Kernel, vector: Axis | None) -> int:
    """Return how many loads of `kernel` read each lane of `vector` by itself."""
    loads = (node for node in kernel.nodes if isinstance(node, ir.Load) and vector in node.axes)
    strides = (load.address.stride(vector) for load in loads if vector)
    return sum(not (s and 0 < abs(s.constant or 0) <= MAX_SHUFFLED_STRIDE) for s in strides)


def looped_axes(kernel: Kernel) -> tuple[Axis, ...]:
    return kernel.parallel[1:] if kernel.window else kernel.parallel


def step_work(kernel: Kernel) -> int:
    return cost(kernel.nodes) + 2 * len(kernel.accesses)


def lane_count(kernel: Kernel, vector_bytes: int, vector: Axis | None = None) -> int:
    store = kernel.all_stores[0]
    if (
        store.is_scatter
        and kernel.axes
        and store.address.stride(kernel.axes[-1]) is None
        and step_work(kernel) < SCALAR_SCATTER_WORK
    ):
        return 1
    hot = frozenset(kernel.inner[-1:] or kernel.parallel[-1:])
    wide = (node for node in kernel.nodes if node.dtype.itemsize == 8 and node.axes & hot)
    has_wide_lanes = any(vector is None or vector in node.axes for node in wide)
    return vector_bytes // (8 if has_wide_lanes else 4)


def vector_axis(kernel: Kernel, lanes: int, hints: Sizes) -> Axis | None:
    def access_cost(access: Access, axis: Axis, is_store: bool) -> float:
        stride = access[1].stride(axis)
        share = min(1.0, 4 * volume(access[1].axes).evaluate(hints) / max(elements, 1))
        if stride in (ZERO, ONE):
            return 1
        if not is_store and access in stageable:
            return 1 + lanes * share / 4
        if stride is not None and abs(stride.constant or lanes**2) <= MAX_SHUFFLED_STRIDE:
            return 1 + abs(stride.constant or 0) * (1 if axis in access[1].axes else share)
        if not is_store and has_short_rows(kernel) and access[1].stride(last) is ONE:
            return 1 + lanes.bit_length()
        return lanes * (2 if is_store else 1) * (1 if axis is last else max(share, 0.25))

    def time_per_element(axis: Axis) -> float:
        extent = max(axis.extent.evaluate(hints), 1)
        vectors = -(-extent // lanes)
        stores = len(kernel.all_stores)
        step = work + sum(access_cost(a, axis, at < stores) for at, a in enumerate(kernel.accesses))
        for scan in (node for node in kernel.nodes if isinstance(node, ir.Scan)):
            state = (ir.Variable("state", scan.dtype, frozenset()),)
            merging = cost(walk(REDUCTIONS[scan.kind].merge(state, state)))
            step += merging * (lanes.bit_length() if axis is scan.axis else 1)
        overhead = 1 if axis.extent.constant in EXACT_LANES and extent < lanes else 4
        if axis in kernel.inner:  # lanes are merged once for several runs
            runs = volume([a for a in kernel.inner if a is not axis][-1:]).evaluate(hints)
            overhead += 12 * reductions // max(runs, 1)
        return (vectors * step + overhead) / extent

    if not kernel.axes:
        return None
    last = kernel.axes[-1]
    if kernel.totals or kernel.stores[0].is_scatter:
        return last
    elements, work = volume(kernel.axes).evaluate(hints), cost(kernel.nodes)
    reductions = sum(isinstance(node, ir.Reduce) for node in kernel.nodes)
    loaded = (node for node in kernel.nodes if isinstance(node, ir.Load))
    stageable = {(x.buffer, x.address) for x in loaded if can_stage(kernel, x, x.axes, hints)}
    return min(reversed([*looped_axes(kernel), *kernel.inner]), key=time_per_element)


def has_short_rows(kernel: Kernel) -> bool:
    """Whether a vector of whole rows can be transposed once, and kept for all of its sweeps."""
    length = volume(kernel.inner).constant or 0
    return len(kernel.inner) == 1 and 0 < length <= SHORT_AXIS and not kernel.window


def is_transposed(node: ir.Node, vector: Axis, crosswise: Axis) -> bool:
    return (
        isinstance(node, ir.Load)
        and not node.operands
        and node.address.stride(crosswise) is ONE
        and node.address.stride(vector) not in (None, ZERO, ONE)
    )
