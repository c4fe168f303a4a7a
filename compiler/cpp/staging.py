"""Copies of a kernel's small operands, laid out so that its vectors are full and contiguous."""

from collections import defaultdict
from collections.abc import Mapping

from loopfuse.compiler import ir
from loopfuse.compiler.axes import is_contiguous, normalised
from loopfuse.compiler.index import ONE, ZERO, Axis, Sizes, volume
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.split import scratch
from loopfuse.compiler.traversal import Rewriter

LEAST_ELEMENTS = 1 << 14
"""A smaller kernel would not earn back another one's start."""

LEAST_REUSE = 16
MOST_BYTES = 512 << 10

SHORT_AXIS = 64
"""Below this length, a loop's tail and its start cost much of its time."""


def can_stage(kernel: Kernel, load: ir.Node, axes: frozenset[Axis], hints: Sizes) -> bool:
    """Whether a copy of `load` for each point of `axes` costs little beside the kernel."""
    elements, copied = (volume(each).evaluate(hints) for each in (kernel.axes, axes))
    return (
        isinstance(load, ir.Load)
        and not (load.operands or kernel.window)
        and elements >= max(LEAST_ELEMENTS, LEAST_REUSE * copied)
        and copied * load.dtype.itemsize <= MOST_BYTES
    )


def with_contiguous_loads(kernel: Kernel, vector: Axis, hints: Sizes) -> list[Kernel]:
    """The copies, then a kernel that need not gather the lanes of its small operands."""
    layouts: dict[ir.Node, tuple[Axis, ...]] = {
        load: (*(axis for axis in kernel.axes if axis in load.axes - {vector}), vector)
        for load in kernel.nodes
        if isinstance(load, ir.Load) and load.address.stride(vector) not in (ZERO, ONE)
        if can_stage(kernel, load, load.axes, hints)
    }
    return _staged(kernel, layouts, hints)


def with_short_axis_joined(kernel: Kernel, hints: Sizes) -> list[Kernel]:
    """The copies, then a kernel whose last two parallel axes are one, if only small operands kept
    them apart. A group norm's statistics do that to the channels of channels-last data."""
    atoms = (atom for index in kernel.indices for atom in index.all_atoms())
    # Joined, a row that is looked up would be gathered.
    looks_up = any(isinstance(atom, ir.Lookup) and not atom.node.in_loop for atom in atoms)
    if len(kernel.parallel) < 2 or kernel.stores[0].is_scatter or looks_up:
        return [kernel]
    outer, last = pair = kernel.parallel[-2:]
    if last.extent.evaluate(hints) >= SHORT_AXIS or not all(
        is_contiguous(store.address, outer, last) for store in kernel.stores
    ):
        return [kernel]
    apart = [n for n in kernel.nodes if not all(is_contiguous(i, outer, last) for i in n.indices)]
    if not apart or not all(
        node.axes.isdisjoint(kernel.inner) and can_stage(kernel, node, node.axes.union(pair), hints)
        for node in apart
    ):
        return [kernel]
    layouts = {n: tuple(a for a in kernel.parallel if a in n.axes or a in pair) for n in apart}
    *copies, joinable = _staged(kernel, layouts, hints)
    return [*copies, normalised(joinable, hints)]


def rows_interleave(kernel: Kernel, hints: Sizes) -> bool:
    """Whether each row is many short runs, which alternate in memory with its neighbours'.

    Reduced a step at a time, such rows have a short last axis that can be joined.
    """
    if len(kernel.inner) < 2 or not kernel.parallel or kernel.window:
        return False
    row, last = kernel.parallel[-1], kernel.inner[-1]
    whole = [at for _, at in kernel.accesses[len(kernel.stores) :] if at.axes == set(kernel.axes)]
    return (
        last.extent.evaluate(hints) < SHORT_AXIS
        and volume(kernel.inner[:-1]).evaluate(hints) >= 2 * LEAST_REUSE
        and volume(kernel.axes).evaluate(hints) >= LEAST_ELEMENTS
        and bool(whole)
        and all(at.stride(last) is ONE and is_contiguous(at, row, last) for at in whole)
    )


def _staged(
    kernel: Kernel, layouts: Mapping[ir.Node, tuple[Axis, ...]], hints: Sizes
) -> list[Kernel]:
    stores: dict[tuple[Axis, ...], list[Store]] = defaultdict(list)
    reads: dict[ir.Node, ir.Node] = {}
    for load, axes in layouts.items():
        buffer, address = scratch(kernel, load.dtype, axes)
        stores[axes].append(Store(buffer, address, load, frozenset(axes)))
        reads[load] = ir.load(buffer, (address,))
    copies = [Kernel(axes, (), tuple(each), kernel.origins) for axes, each in stores.items()]
    rest = kernel.rewritten(Rewriter(replace=reads)) if reads else kernel
    return [*(normalised(copy, hints) for copy in copies), rest]
