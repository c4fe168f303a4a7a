"""Rewrites of one kernel into several, for reductions that need more than one worker.

Partial results are merged in a fixed order, so the answer does not depend on timing.
"""

from collections.abc import Sequence
from dataclasses import replace

from loopfuse.compiler import ir
from loopfuse.compiler.axes import flattened, normalised
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Axis, Index, Sizes, as_index, flatten, volume
from loopfuse.compiler.kernel import Kernel, Store, Window
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.compiler.sweeps import depths
from loopfuse.compiler.traversal import Rewriter, walk


def scratch_buffers(original: Sequence[Kernel], parts: Sequence[Kernel]) -> list[Buffer]:
    """The buffers that rewriting `original` into `parts` introduced."""
    known = {buffer for kernel in original for buffer in kernel.buffers}
    return list(dict.fromkeys(b for part in parts for b in part.buffers if b not in known))


def scratch(kernel: Kernel, dtype: DType, axes: Sequence[Axis]) -> tuple[Buffer, Index]:
    """A new buffer with an element for each point of `axes`, and the address of that element."""
    buffer = Buffer.dense("partial", dtype, [volume(axes)], kernel.device)
    return buffer, flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _window(axis: Axis, chunks: int, granule: int) -> Window:
    length = axis.extent.ceil_div(chunks * granule) * granule
    if axis.extent.constant and length.constant:
        chunks = -(-axis.extent.constant // length.constant)
    return Window(Axis("chunk", as_index(chunks)), axis, length)


def split_rows(kernel: Kernel, chunks: int, granule: int, hints: Sizes) -> list[Kernel]:
    """Share each row among `chunks` workers, which take multiples of `granule` steps."""
    window = _window(kernel.inner[0], chunks, granule)
    partial = replace(kernel, parallel=(window.chunk, *kernel.parallel), window=window)
    return _in_levels(kernel, window.chunk, partial, hints)


def split_last_axis(kernel: Kernel, hints: Sizes) -> list[Kernel]:
    """Reduce each step of the last inner axis by itself, and then across those steps."""
    *inner, last = kernel.inner
    partial = replace(kernel, parallel=(*kernel.parallel, last), inner=tuple(inner))
    return [normalised(part, hints) for part in _in_levels(kernel, last, partial, hints)]


def _in_levels(kernel: Kernel, chunk: Axis, space: Kernel, hints: Sizes) -> list[Kernel]:
    """Each level of reductions becomes a kernel for the partial states and one that merges them.

    The first has the axes of `space`, among which `chunk` is a parallel one.
    """
    rows, inner = kernel.parallel, frozenset(kernel.inner)
    per_row, per_chunk = frozenset(rows), frozenset(space.parallel)
    depth = depths(kernel.nodes, (ir.Reduce, ir.Scan))
    levels = max(depth.values())
    swept = [store for store in kernel.stores if store.axes & inner]
    late = [s for s in swept if s.is_in_place or depth[s.value] == levels]
    row_stores = [store for store in kernel.stores if store not in swept]
    # A row's old value may still be needed by the late stores.
    deferred = [store for store in row_stores if (store.is_in_place and late) or not levels]

    def by_chunk(stores: Sequence[Store]) -> Kernel:
        return replace(space, stores=tuple(replace(s, axes=s.axes | {chunk}) for s in stores))

    known: dict[ir.Node, ir.Node] = {}
    parts = []
    for level in range(1, levels + 1):
        rewrite = Rewriter(replace=known)
        partials = [
            s.rewritten(rewrite) for s in swept if s not in late and depth[s.value] == level - 1
        ]
        finals: list[Store] = []
        merged: dict[ir.Node, ir.Node] = {}
        states: dict[tuple[str, tuple[ir.Node, ...]], tuple[ir.Node, ...]] = {}
        for node in kernel.nodes:
            if not isinstance(node, ir.Reduce | ir.Scan) or depth[node] != level:
                continue
            element = tuple(map(rewrite, node.operands))
            if (node.kind, element) not in states:
                fields = []
                for at, value in enumerate(element):
                    buffer, address = scratch(kernel, value.dtype, space.parallel)
                    partial = ir.Reduce(node.kind, element, frozenset(space.inner), at)
                    partials.append(Store(buffer, address, partial, per_chunk))
                    fields.append(ir.load(buffer, (address,)))
                states[node.kind, element] = tuple(fields)
            state = states[node.kind, element]
            if isinstance(node, ir.Reduce):
                buffer, address = scratch(kernel, node.dtype, rows)
                merged[node] = ir.Reduce(node.kind, state, frozenset([chunk]), node.part)
                finals.append(Store(buffer, address, merged[node], per_row))
                known[node] = ir.load(buffer, (address,))
            else:
                buffer, address = scratch(kernel, node.dtype, space.parallel)
                finals.append(
                    Store(buffer, address, ir.Scan(node.kind, state[0], chunk), per_chunk)
                )
                has_previous, reduction = ~ir.less(chunk.index, 1), REDUCTIONS[node.kind]
                previous = ir.load(buffer, (address - volume(rows),), has_previous)
                carried = ir.where(has_previous, previous, reduction.initial(element)[0])
                local = ir.Scan(node.kind, element[0], node.axis)
                known[node] = reduction.merge((carried,), (local,))[0]
        if level == levels:
            finish = Rewriter(replace=known | merged)
            finals = finals if late else []
            finals += [store.rewritten(finish) for store in row_stores if store not in deferred]
        parts += [by_chunk(partials), Kernel(rows, (chunk,), tuple(finals), kernel.origins)]

    rewrite = Rewriter(replace=known)
    late = [store.rewritten(rewrite) for store in late]
    if late and kernel.has_scan:
        parts.append(by_chunk(late))
    elif late:
        parts.append(normalised(Kernel(kernel.axes, (), tuple(late), kernel.origins), hints))
    if deferred:
        stores = tuple(store.rewritten(rewrite) for store in deferred)
        parts.append(Kernel(rows, (), stores, kernel.origins))
    return parts


def column_stores(kernel: Kernel) -> list[Store]:
    """The stores that need a sum across rows."""
    rows = frozenset(kernel.parallel)
    return [store for store in kernel.stores if rows and not store.axes & rows]


def separate_columns(kernel: Kernel, hints: Sizes) -> list[Kernel]:
    """Compute the sums across rows in a kernel of their own, which reads the data again."""
    columns = column_stores(kernel)
    rest = tuple(store for store in kernel.stores if store not in columns)
    across = Kernel(kernel.inner, kernel.parallel, tuple(columns), kernel.origins)
    return [normalised(across, hints), replace(kernel, stores=rest)]


def total_columns(kernel: Kernel, chunks: int, granule: int) -> list[Kernel]:
    """Let each of `chunks` workers total its own rows as it goes, then add up the totals."""
    kernel = flattened(kernel, kernel.parallel, "xs")
    columns = column_stores(kernel)
    window = _window(kernel.parallel[0], chunks, granule)
    chunk = window.chunk
    totals = []
    merged: dict[ir.Node, ir.Node] = {}
    for node in walk(store.value for store in columns):
        if isinstance(node, ir.Reduce):
            buffer, address = scratch(kernel, node.dtype, (chunk, *kernel.inner))
            totals.append(Store(buffer, address, node.operands[0], frozenset(kernel.axes)))
            merged[node] = ir.Reduce("sum", (ir.load(buffer, (address,)),), frozenset([chunk]), 0)
    rest = tuple(store for store in kernel.stores if store not in columns)
    main = Kernel(
        (chunk, *kernel.parallel), kernel.inner, rest, kernel.origins, window, tuple(totals)
    )
    finish = Rewriter(replace=merged)
    finals = tuple(store.rewritten(finish) for store in columns)
    return [main, Kernel(kernel.inner, (chunk,), finals, kernel.origins)]
