"""The CPU's choices for a kernel: the vector axis, loop order, tiles and division among threads."""

from dataclasses import dataclass, replace

from loopfuse.compiler.cpp.jam import jammed
from loopfuse.compiler.cpp.staging import (
    rows_interleave,
    with_contiguous_loads,
    with_short_axis_joined,
)
from loopfuse.compiler.cpp.vectors import (
    EXACT_LANES,
    MAX_INLINED_LANE_LOADS,
    MAX_SHUFFLED_STRIDE,
    count_gathers,
    has_short_rows,
    is_transposed,
    lane_count,
    looped_axes,
    step_work,
    vector_axis,
)
from loopfuse.compiler.index import ONE, ZERO, Axis, Index, Sizes, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.reductions import SHORT
from loopfuse.compiler.split import (
    column_stores,
    separate_columns,
    split_last_axis,
    split_rows,
    total_columns,
)
from loopfuse.compiler.sweeps import depths
from loopfuse.compiler.unroll import unrolled

PRICES = Prices(
    launch=30_000,
    operation=0.4,
    free_work=1,
    longest_run=1 << 16,
    pieces=MAX_SHUFFLED_STRIDE,
    max_matmuls=64,
    bundled_kernels=4096,
    bundles_totals=False,
    bundles_temporaries=False,
)

MAX_UNROLLED_NODES = 800
THREADED_WORK = 24_000
"""In vector instructions. It matches `work_per_thread` in threads.h, for two threads."""

CACHED_BYTES = 512 << 10
"""What a core can expect to find again in its own caches."""

STREAMED_SHARE = 0.75
"""A kernel that moves this much of the last cache's size stores past the caches."""

ROWS_PER_TOTAL = 128
"""How many rows are added into one float32 column total."""


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    threads: int
    cache_bytes: int
    """The size of the last level."""
    core_cache_bytes: int
    """The size of the second level."""
    registers: int


@dataclass(frozen=True)
class Scheduled:
    """A kernel whose axes are in loop order."""

    kernel: Kernel
    vector: Axis | None
    lanes: int
    tile: int = 0
    """With a parallel vector axis: how many rows walk the inner axes together. 0 is one vector."""
    crosswise: Axis | None = None
    """The axis along which some loads are contiguous, and are transposed in registers."""
    keeps_values: bool = False
    """Whether costly values are stored for later sweeps of the row."""
    fetches_rows: bool = False
    """Whether a row's last sweep prefetches the next row."""
    fetches_blocks: bool = False
    """Whether it is called on blocks of rows, and prefetches what the next will read and write."""
    streams_from: int | None = None
    """The number of elements from which the cache would not keep its results anyway."""

    @property
    def work(self) -> Index:
        """Its length in vector instructions, roughly, times `lanes`."""
        return volume(self.kernel.inner + looped_axes(self.kernel)) * step_work(self.kernel)

    def granule(self, axis: Axis) -> int:
        """The steps at which threads may divide an axis, or 0 if they may not."""
        store, window = self.kernel.all_stores[0], self.kernel.window
        if store.is_scatter and not _separates(store.address, axis):
            return 0
        if window and axis is window.axis:
            return 0
        # Threads that took neighbouring elements of every row would share each cache line.
        fills_lines = self.vector in self.kernel.parallel and store.address.stride(axis) is ONE
        if axis is self.vector or (fills_lines and not self.kernel.inner):
            return 64
        return self.lanes if axis is self.crosswise else 1


def _separates(address: Index, axis: Axis) -> bool:
    """Whether two steps of `axis` provably never meet at one address: it is a digit of that."""
    step = address.strides.get((axis,))
    if step is None or not step.is_nonnegative:
        return False
    others = {part: stride for part, stride in address.strides.items() if part not in ((), (axis,))}
    higher = [stride for stride in others.values() if (stride - step * axis.extent).is_nonnegative]
    lower = sum((Index(((p, 1),)) * s for p, s in others.items() if s not in higher), ZERO)
    has_unit = any(all(s.divided_exactly(unit) is not None for s in higher) for unit in higher)
    if lower.bounds is None or (higher and not has_unit):
        return False
    return (lower.bounds[1] - lower.bounds[0]).is_below(step)


def schedule(kernel: Kernel, cpu: Processor, hints: Sizes) -> list[Scheduled]:
    return [_streaming(part, cpu, hints) for part in _parts(kernel, cpu, hints)]


def schedule_block(kernel: Kernel, cpu: Processor) -> Scheduled:
    """For a kernel that a template calls on blocks, so that its axes must stay as they are."""
    lanes, (*_, row, column) = lane_count(kernel, cpu.vector_bytes), kernel.parallel
    is_crossed = any(is_transposed(node, column, row) for node in kernel.nodes)
    return Scheduled(
        kernel, column, lanes, crosswise=row if is_crossed else None, fetches_blocks=True
    )


def _streaming(part: Scheduled, cpu: Processor, hints: Sizes) -> Scheduled:
    kernel = part.kernel
    traffic, elements = kernel.bytes_moved(hints), volume(kernel.axes).evaluate(hints)
    if traffic < STREAMED_SHARE * cpu.cache_bytes:
        return part
    return replace(part, streams_from=int(elements * STREAMED_SHARE * cpu.cache_bytes / traffic))


def _parts(kernel: Kernel, cpu: Processor, hints: Sizes, may_split: bool = True) -> list[Scheduled]:
    if column_stores(kernel):
        return _with_column_sums(kernel, cpu, hints)
    if rows_interleave(kernel, hints):
        return [s for part in split_last_axis(kernel, hints) for s in _parts(part, cpu, hints)]
    *copies, kernel = with_short_axis_joined(kernel, hints)
    if vector := vector_axis(kernel, lane_count(kernel, cpu.vector_bytes), hints):
        *more, kernel = with_contiguous_loads(kernel, vector, hints)
        copies += more
    before = [_arrange(copy, cpu, hints) for copy in copies]
    return before + _threaded(kernel, cpu, hints, may_split)


def _threaded(kernel: Kernel, cpu: Processor, hints: Sizes, may_split: bool) -> list[Scheduled]:
    whole = _arrange(kernel, cpu, hints)
    if may_split and kernel.inner and _starves_threads(whole, cpu, hints):
        outermost = kernel.inner[0].extent.evaluate(hints)
        if outermost >= 2 * cpu.threads:
            parts = split_rows(
                kernel, cpu.threads, 64 if outermost > 1024 * cpu.threads else 1, hints
            )
            return [each for part in parts for each in _parts(part, cpu, hints, may_split=False)]
    return [whole]


def _starves_threads(whole: Scheduled, cpu: Processor, hints: Sizes) -> bool:
    kernel = whole.kernel
    if not kernel.inner or whole.work.evaluate(hints) < THREADED_WORK * whole.lanes:
        return False
    rows = volume(kernel.parallel).evaluate(hints)
    if whole.vector in kernel.parallel:
        # Threads that share the columns would each read short pieces of every row.
        assert whole.vector
        columns = whole.vector.extent.evaluate(hints)
        is_deep = volume(kernel.inner).evaluate(hints) >= 64 * cpu.threads
        rows = rows // max(columns, 1) * max(columns // (1024 if is_deep else 64), 1)
    return -rows % cpu.threads * 4 > rows


def _with_column_sums(kernel: Kernel, cpu: Processor, hints: Sizes) -> list[Scheduled]:
    rows, width = (volume(axes).evaluate(hints) for axes in (kernel.parallel, kernel.inner))
    if (
        4 * width > CACHED_BYTES
        or vector_axis(kernel, lane_count(kernel, cpu.vector_bytes), hints) not in kernel.inner
    ):
        return [s for part in separate_columns(kernel, hints) for s in _parts(part, cpu, hints)]
    chunks = cpu.threads * min(-(-rows // (ROWS_PER_TOTAL * cpu.threads)), 256)
    main, merge = total_columns(kernel, max(chunks, 1), 1)
    return [_arrange(main, cpu, hints), *_parts(merge, cpu, hints, may_split=False)]


def _lies_between(address: Index, axis: Axis, vector: Axis) -> bool:
    step, lane_step = address.stride(axis), address.stride(vector)
    if step is ONE:
        return lane_step not in (ZERO, ONE)
    constants = [(each or ZERO).constant or 0 for each in (step, lane_step)]
    return 0 < constants[0] < constants[1] <= MAX_SHUFFLED_STRIDE


def _unroll_short_axes(kernel: Kernel, vector: Axis, lanes: int) -> Kernel:
    """Write out the axes that lie between the vector's lanes in memory."""
    for axis in reversed(kernel.axes):
        count = axis.extent.constant or SHORT + 1
        is_between = any(_lies_between(address, axis, vector) for _, address in kernel.accesses)
        can_unroll = axis in kernel.parallel or (len(kernel.inner) == 1 and not kernel.has_scan)
        if kernel.window and axis in (kernel.window.chunk, kernel.window.axis):
            can_unroll = False
        is_short = count <= SHORT and count * len(kernel.nodes) <= MAX_UNROLLED_NODES
        is_short &= count * lanes * count_gathers(kernel, vector) <= MAX_INLINED_LANE_LOADS
        if axis is not vector and is_between and can_unroll and is_short:
            kernel = unrolled(kernel, axis, count)
    return kernel


def _arrange(kernel: Kernel, cpu: Processor, hints: Sizes) -> Scheduled:
    vector = vector_axis(kernel, lane_count(kernel, cpu.vector_bytes), hints)
    if vector is None:
        return Scheduled(kernel, None, 1)
    lanes = lane_count(kernel, cpu.vector_bytes, vector)
    if vector.extent.constant in EXACT_LANES:
        lanes = min(lanes, vector.extent.constant)
    if not kernel.totals and not kernel.stores[0].is_scatter:
        kernel, vector = jammed(_unroll_short_axes(kernel, vector, lanes), vector, lanes)

    def last(axes: tuple[Axis, ...], *chosen: Axis | None) -> tuple[Axis, ...]:
        return *(a for a in axes if a not in chosen), *(a for a in chosen if a in axes)

    row = volume(kernel.inner).evaluate(hints)
    if vector in kernel.inner:
        kernel = replace(kernel, inner=last(kernel.inner, vector))
        keeps = 4 * row <= CACHED_BYTES and not (
            kernel.window and kernel.window.axis in kernel.inner
        )
        fetches = (
            keeps
            and bool(kernel.parallel)
            and row >= 8 * lanes
            and kernel.bytes_moved(hints) > CACHED_BYTES * cpu.threads
        )
        return Scheduled(kernel, vector, lanes, keeps_values=keeps, fetches_rows=fetches)

    crosswise = (
        None
        if kernel.inner or kernel.stores[0].is_scatter
        else _crosswise(kernel, vector, lanes, hints)
    )
    kernel = replace(kernel, parallel=last(kernel.parallel, crosswise, vector))
    if has_short_rows(kernel):
        if any(is_transposed(node, vector, kernel.inner[0]) for node in kernel.nodes):
            return Scheduled(kernel, vector, lanes, crosswise=kernel.inner[0])
    tile = 0
    if kernel.inner and (row > 16 or volume(kernel.inner).constant is None):
        has_later_sweep = max(depths(kernel.nodes).values()) > 1 or any(
            store.axes.issuperset(kernel.inner) for store in kernel.stores
        )
        tile = (
            min(max(CACHED_BYTES // (4 * max(row, 1)) // 64 * 64, 512), 1024)
            if has_later_sweep
            else 1024
        )
        # Each tile clears all of its states, so they should not far outnumber the rows.
        widest = vector.extent.constant or 4 * vector.extent.evaluate(hints)
        tile = min(tile, max(-(-widest // lanes), 1) * lanes)
    return Scheduled(kernel, vector, lanes, tile, crosswise)


def _crosswise(kernel: Kernel, vector: Axis, lanes: int, hints: Sizes) -> Axis | None:
    for axis in reversed(kernel.parallel):
        if axis is not vector and 2 * axis.extent.evaluate(hints) >= lanes:
            if any(is_transposed(node, vector, axis) for node in kernel.nodes):
                return axis
    return None
