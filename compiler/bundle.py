"""Putting independent kernels into one launch: an optimiser's flat ones, or gradients' norms."""

from collections.abc import Mapping
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Device
from loopfuse.compiler.dependencies import Dependencies, Unit
from loopfuse.compiler.graph import Graph
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.prices import Prices

BUNDLES_TRIED = 2

BUFFERS_PER_KERNEL = 5
"""On average. A GPU limits the size of a launch's arguments."""

MAX_TEMPORARY_BYTES = 64 << 20
SMALL_TEMPORARY_BYTES = 64 << 10


@dataclass(frozen=True)
class _Bundle:
    unit: Unit
    device: Device
    kernels: int
    buffers: int
    temporary_bytes: int

    def joined(self, other: "_Bundle") -> "_Bundle":
        return _Bundle(
            min(self.unit, other.unit, key=lambda unit: unit.slot),
            self.device,
            self.kernels + other.kernels,
            self.buffers + other.buffers,
            self.temporary_bytes + other.temporary_bytes,
        )

    def fits(self, prices: Prices) -> bool:
        room = MAX_TEMPORARY_BYTES if prices.bundles_temporaries else SMALL_TEMPORARY_BYTES
        return (
            self.kernels <= prices.bundled_kernels
            and self.buffers <= BUFFERS_PER_KERNEL * prices.bundled_kernels
            and self.temporary_bytes <= room
        )


def bundle(
    launches: dict[Unit, list[Kernel]],
    order: Dependencies,
    graph: Graph,
    prices: Mapping[Device, Prices],
) -> None:
    """Merges some of `launches`, each of which starts with one kernel, and their units."""
    inputs = set(graph.inputs)
    flat: list[_Bundle] = []
    totals: list[_Bundle] = []
    for unit in order.in_order():
        if unit not in launches:
            continue
        kernel = launches[unit][0]
        if not (kernel.is_flat or (prices[kernel.device].bundles_totals and kernel.is_total)):
            continue
        bundles = flat if kernel.is_flat else totals
        held = sum(buffer.bytes.evaluate(graph.hints) for buffer in set(kernel.buffers) - inputs)
        partials = sum(len(n.operands) for n in kernel.nodes if isinstance(n, ir.Reduce))
        own = _Bundle(unit, kernel.device, 1, len(kernel.buffers) + partials, held)
        for at in range(len(bundles))[-BUNDLES_TRIED:]:
            joined = bundles[at].joined(own)
            earlier, later = sorted((bundles[at].unit, unit), key=lambda each: each.slot)
            if (
                joined.device == own.device
                and joined.fits(prices[own.device])
                and later not in earlier.successors
                and order.can_merge(earlier, later)
            ):
                order.merge(earlier, later)
                launches[earlier] += launches.pop(later)
                bundles[at] = joined
                break
        else:
            bundles.append(own)
