"""The facts about a kernel, at given sizes, from which its tiling is chosen."""

import itertools
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.accesses import Access
from loopfuse.compiler.index import ONE, ZERO, Axis, Division, Index, Sizes, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.split import column_stores
from loopfuse.compiler.sweeps import depths
from loopfuse.compiler.traversal import cost, loads

NARROW_ELEMENTS = 2**31 - 2**24
"""What 32-bit indices can reach, with room for a last, partial tile."""

UNROLLED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Profile:
    rows: int
    width: int
    """The length of the inner axes, or of a pointwise kernel's last axis."""
    elements: int
    bytes_per_element: float
    lanes: int
    work: int
    is_aligned: bool
    """Whether each row of its main stream starts and ends on a 128-bit boundary."""
    is_joinable: bool = False
    """Whether its main stream runs on from each row into the next."""
    skips: int = 0
    """How many of its streams are strided, or looked up, along the last axis."""
    crosswise: int = 0
    """The extent of another axis along which some large tensor is contiguous."""
    can_unroll: bool = False
    """Whether that axis, or the inner one, is so short that it is better written out."""
    sweeps: int = 0
    rereads: bool = False
    """Whether even a row that is reduced in one pass has to be read again."""
    is_outer: bool = False
    held: int = 1
    """The 32-bit values for each element that stay alive from one sweep to the next."""
    accumulators: int = 0
    column_sums: int = 0


def streams(kernel: Kernel, sizes: Sizes) -> list[Access]:
    """The accesses that make up most of the traffic, the largest first."""
    weights = {
        access: min(volume(access[1].axes).evaluate(sizes), access[0].span.evaluate(sizes))
        for access in kernel.accesses
    }
    most = max(weights.values())
    large = [access for access, weight in weights.items() if 4 * weight >= most]
    return sorted(large, key=lambda access: -weights[access] * access[0].dtype.itemsize)


def lanes_of(kernel: Kernel, sizes: Sizes) -> int:
    return 16 // min(buffer.dtype.itemsize for buffer, _ in streams(kernel, sizes))


def row_start(kernel: Kernel, axis: Axis, sizes: Sizes) -> Index | None:
    """The address of a row of the largest stream that is contiguous along `axis`."""
    for _, address in streams(kernel, sizes):
        if address.stride(axis) is ONE:
            return address - axis.index
    return None


def is_aligned(kernel: Kernel, axis: Axis, lanes: int, sizes: Sizes) -> bool:
    start = row_start(kernel, axis, sizes)
    steps = [axis.extent, *start.strides.values()] if start else []
    return all(step.evaluate(sizes) % lanes == 0 for step in steps)


def crosswise_axis(kernel: Kernel, sizes: Sizes) -> Axis | None:
    last = kernel.axes[-1]
    for _, address in streams(kernel, sizes):
        if address.stride(last) not in (ZERO, ONE, None):
            for axis in kernel.axes[:-1]:
                if address.stride(axis) is ONE:
                    return axis
    return None


def short_axis(kernel: Kernel, sizes: Sizes) -> Axis | None:
    """A crosswise or inner axis of a few steps, in a kernel that is large enough to care."""
    if kernel.has_scan or kernel.stores[0].is_scatter or column_stores(kernel):
        return None
    axis = kernel.inner[0] if len(kernel.inner) == 1 else None
    axis = axis if kernel.inner else crosswise_axis(kernel, sizes)
    is_small = axis is not None and 2 <= axis.extent.evaluate(sizes) <= 4 and len(kernel.nodes) < 64
    return axis if is_small and volume(kernel.axes).evaluate(sizes) >= UNROLLED_ELEMENTS else None


def _contiguous_axis(kernel: Kernel, sizes: Sizes) -> Axis | None:
    """The axis along which the largest stream that a reduction sweeps is contiguous."""
    swept = [address for _, address in streams(kernel, sizes) if address.axes & set(kernel.inner)]
    return next((a for address in swept for a in kernel.axes if address.stride(a) is ONE), None)


def needs_64_bits(kernel: Kernel, sizes: Sizes) -> bool:
    def reach(index: Index) -> int:
        total = 0
        for part, stride in index.strides.items():
            term = abs(stride.evaluate(sizes))
            for atom in part:
                if atom.greatest is not None:
                    term *= max(atom.greatest.evaluate(sizes), 1)
                elif isinstance(atom, Division):
                    term *= reach(atom.numerator)
            total += term
        return total

    indices = [*kernel.indices, *(axis.extent for axis in kernel.axes)]
    indices += [a.numerator for i in indices for a in i.all_atoms() if isinstance(a, Division)]
    return any(reach(index) >= NARROW_ELEMENTS for index in indices)


def profile(kernel: Kernel, sizes: Sizes) -> Profile:
    lanes, work = lanes_of(kernel, sizes), cost(kernel.nodes)
    elements = volume(kernel.axes).evaluate(sizes)
    traffic = kernel.bytes_moved(sizes) / max(elements, 1)
    if not kernel.axes:
        return Profile(1, 1, elements, traffic, lanes, work, True)
    last = kernel.axes[-1]
    aligned = is_aligned(kernel, last, lanes, sizes)
    if not kernel.inner:
        across = None if kernel.stores[0].is_scatter else crosswise_axis(kernel, sizes)
        main, *_ = addresses = [address for _, address in streams(kernel, sizes)]
        return Profile(
            volume(kernel.axes[:-1]).evaluate(sizes),
            last.extent.evaluate(sizes),
            elements,
            traffic,
            lanes,
            work,
            aligned,
            is_joinable=len(kernel.axes) < 2 or main.stride(kernel.axes[-2]) is last.extent,
            skips=sum(address.stride(last) not in (ZERO, ONE) for address in addresses),
            crosswise=across.extent.evaluate(sizes) if across else 0,
            can_unroll=short_axis(kernel, sizes) is not None,
        )

    inner = frozenset(kernel.inner)
    depth = depths(kernel.nodes)
    reductions = {node for node in kernel.nodes if isinstance(node, ir.Reduce)}
    column_sums = {node for node in reductions if node.over != inner}
    passes = [depth[node] for node in reductions]
    storing = [depth[store.value] + 1 for store in kernel.stores if store.axes >= set(kernel.axes)]
    read = [node for node in kernel.nodes if isinstance(node, ir.Load) and node.axes > inner]
    sources = [set(loads([node])).intersection(read) for node in reductions]
    are_apart = any(a and b and a.isdisjoint(b) for a, b in itertools.combinations(sources, 2))
    return Profile(
        volume(kernel.parallel).evaluate(sizes),
        volume(kernel.inner).evaluate(sizes),
        elements,
        traffic,
        lanes,
        work,
        aligned,
        can_unroll=short_axis(kernel, sizes) is not None,
        sweeps=max([1, *passes, *storing]),
        rereads=max([1, *storing]) > 1,
        is_outer=_contiguous_axis(kernel, sizes) in kernel.parallel,
        held=2 if are_apart or sum(node.dtype.itemsize for node in read) >= 8 else 1,
        accumulators=sum(len(node.operands) for node in reductions - column_sums),
        column_sums=len(column_sums) if column_stores(kernel) else 0,
    )
