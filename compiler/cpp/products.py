"""A kernel with products as a call to templates/products.h, which calls back its epilogue."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from loopfuse.compiler import ir, products
from loopfuse.compiler.accesses import memory_order
from loopfuse.compiler.axes import is_contiguous, joined_axes
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.function import Call, Function, Operand, Printer, Threading
from loopfuse.compiler.cpp.schedule import Processor, schedule_block
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, ZERO, Axis, Index, Sizes, Symbol, volume
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.traversal import Rewriter, cost, walk

Axes = Sequence[Axis]
_Epilogue = Callable[[Kernel], Function]

_LIBRARY = '#include "products.h"\nLF_PRODUCTS({})\n'

OPERAND_WORK = 4
"""What fetching a vector of an operand costs, in multiplications."""


def panel_width(dtype: DType, cpu: Processor) -> int:
    """As in tiles.h."""
    return cpu.vector_bytes // dtype.itemsize * (4 if cpu.registers == 32 else 2)


@dataclass(frozen=True)
class _Space:
    batch: Axes
    rows: Axes
    columns: Axes


def product_call(kernel: Kernel, cpu: Processor, hints: Sizes, printer: Printer) -> Call:
    def epilogue(block: Kernel) -> Function:
        pitches: Sizes = {symbol: 256 for symbol in block.symbols if symbol not in hints}
        return printer(schedule_block(block, cpu), {**hints, **pitches})

    found = products.products_in(kernel.nodes)
    is_attention = found[-1].kind != products.DOT
    words = (
        _attention(kernel, epilogue, hints)
        if is_attention
        else _dots(kernel, found, epilogue, hints)
    )
    operands = [load for each in found for load in products.operands_of(each)]
    dtype = operands[0].dtype
    name = f"loopfuse_{'attention' if is_attention else 'product'}_{dtype}"
    work = sum(
        (volume(each.axes | each.over & each.operands[-1].axes) for each in found), ZERO
    ) + sum((volume(load.axes) * OPERAND_WORK for load in set(operands)), ZERO)
    work += volume(kernel.parallel) * cost(kernel.nodes)
    lanes = cpu.vector_bytes // dtype.arithmetic.itemsize
    function = Function(name, _LIBRARY.format(dtype), is_library=True)
    return Call(function, work, lanes, (cpu.core_cache_bytes, *words), Threading.DIVIDES_ITSELF)


def _dots(
    kernel: Kernel, dots: Sequence[ir.Reduce], printer: _Epilogue, hints: Sizes
) -> list[Operand]:
    pairs = [products.operands_of(each) for each in dots]
    order = _result_order(kernel, hints)
    if len(dots) > 1:
        side = products.shared_side([[(x.buffer, x.address) for x in pair] for pair in pairs])
        assert side is not None
    else:  # the epilogue's vectors run along the columns
        owners = [axis for axis in order if sum(axis in x.axes for x in pairs[0]) == 1]
        side = int(bool(owners) and owners[-1] in pairs[0][0].axes)
    left, rights = pairs[0][side], [pair[1 - side] for pair in pairs]
    rows = [axis for axis in order if axis in left.axes - rights[0].axes]
    columns = _joinable(kernel, [axis for axis in order if axis not in left.axes], dots)
    if rights[0].buffer.is_panelled:
        columns = [axis for axis in order if axis in rights[0].axes]
    space = _Space([axis for axis in order if axis not in (*rows, *columns)], rows, columns)
    depth = _depth_order(kernel.inner, [rights[0], left], hints)
    words: list[Operand] = [len(dots), *_operand(left, space.batch, rows, depth)]
    words += [word for right in rights for word in _operand(right, space.batch, columns, depth)]
    return words + _callback(kernel, space, dots, printer)


def _attention(kernel: Kernel, printer: _Epilogue, hints: Sizes) -> list[Operand]:
    product, whole = products.products_in(kernel.nodes)
    (query, key, value), (score, _, position) = products.operands_of(whole), whole.operands
    (place,) = position.indices
    keys = sorted(place.axes, key=lambda axis: -(place.stride(axis) or ZERO).evaluate(hints))
    order = _result_order(kernel, hints)
    columns = _joinable(kernel, [axis for axis in order if axis not in score.axes], [whole])
    rows = [axis for axis in order if axis not in {*columns, *key.axes, *value.axes}]
    causal = _causal_limit(score, rows, keys) if whole.kind == products.SAFE_ATTENTION else None
    if causal:
        rows.sort(key=lambda axis: axis is causal[0])
    batch = [axis for axis in order if axis not in (*rows, *columns)]
    depth = _depth_order(sorted(product.over, key=repr), [key, query], hints)

    scores = Buffer.dense("scores", score.dtype, (), kernel.device)
    store = Store(scores, ZERO, score, frozenset([*batch, *rows, *keys]))
    scoring = Kernel((*batch, *rows, *keys), (), (store,), kernel.origins)
    return [
        int(whole.kind == products.SAFE_ATTENTION),
        *((causal[0].extent, causal[1]) if causal else (0, 0)),
        *_operand(query, batch, rows, depth),
        *_operand(key, batch, keys, depth),
        *_operand(value, batch, columns, keys),
        *_callback(scoring, _Space(batch, rows, keys), [product], printer, stored=scores),
        *_callback(kernel, _Space(batch, rows, columns), [whole], printer),
    ]


def _causal_limit(score: ir.Node, rows: Axes, keys: Axes) -> tuple[Axis, Index] | None:
    """A row axis, and how many keys past its position the score can be other than -inf."""
    for test in walk([score]) if len(keys) == 1 else ():
        for row in rows if isinstance(test, ir.Negative) else ():
            offset, ahead = test.indices[0].offset, keys[0].index - row.index
            for index, beyond, lead in ((ahead, ir.FALSE, -offset - 1), (-ahead, ir.TRUE, offset)):
                if test.indices[0] - offset is index:
                    if Rewriter(replace={test: beyond})(score) is ir.const(-math.inf, score.dtype):
                        return row, lead
    return None


def _result_order(kernel: Kernel, hints: Sizes) -> list[Axis]:
    accesses = [(buffer, at) for buffer, at in kernel.accesses if at.axes.isdisjoint(kernel.inner)]
    return memory_order(kernel.parallel, accesses, hints)


def _joinable(kernel: Kernel, axes: Axes, results: Iterable[ir.Node]) -> list[Axis]:
    """The last of `axes` that the epilogue can walk as one, with no division."""
    nodes = walk((root for store in kernel.stores for root in store.roots), set(results))
    indices = [*(i for node in nodes for i in node.indices), *(s.address for s in kernel.stores)]
    start = len(axes) - 1
    while start > 0 and all(is_contiguous(i, axes[start - 1], axes[start]) for i in indices):
        start -= 1
    return list(axes[max(start, 0) :])


def _depth_order(axes: Axes, operands: Sequence[ir.Load], hints: Sizes) -> list[Axis]:
    """As the operand lies that it leaves in the fewest pieces. Panels are packed in one order."""

    def order_of(load: ir.Load) -> list[Axis]:
        return sorted(axes, key=lambda a: -abs((load.address.stride(a) or ZERO).evaluate(hints)))

    def disorder(load: ir.Load) -> tuple[bool, int]:
        return not load.buffer.is_panelled, len(_walk(load.address, order_of(load)))

    return order_of(min(operands, key=disorder))


def _walk(address: Index, axes: Axes) -> list[Operand]:
    """An `lf::Walk`."""
    runs: list[tuple[Index, Index]] = []
    for axis in axes:
        size, stride = axis.extent, address.stride(axis)
        assert stride is not None
        if runs and runs[-1][1] is size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    runs = runs or [(ONE, ZERO)]
    return [len(runs), *(word for run in runs for word in run)]


def _operand(load: ir.Load, *groups: Axes) -> list[Operand]:
    walks = [word for axes in groups for word in _walk(load.address, axes)]
    return [load.buffer.storage, load.address.offset, *walks, int(load.buffer.is_panelled)]


def _callback(
    kernel: Kernel,
    space: _Space,
    results: Sequence[ir.Node],
    printer: _Epilogue,
    stored: Buffer | None = None,
) -> list[Operand]:
    """An `lf::Callback` for the kernel's stores. It reads each of `results` from a block."""
    groups = {"batch": space.batch, "row": space.rows, "column": space.columns}
    (batch, row, column), moves = joined_axes(groups)
    blocks = {
        Buffer.dense("block", each.dtype, (), kernel.device): Symbol("pitch", 0) for each in results
    }

    def address(pitch: Symbol) -> Index:
        return row.index * pitch.index + column.index

    reads: Mapping[ir.Node, ir.Node] = {
        each: ir.load(block, (address(pitch),))
        for each, (block, pitch) in zip(results, blocks.items(), strict=True)
    }
    rewrite, everywhere = Rewriter(moves, reads), frozenset([batch, row, column])
    stores = [replace(store.rewritten(rewrite), axes=everywhere) for store in kernel.stores]
    if stored:
        blocks[stored] = Symbol("stored_pitch", 0)
        stores = [replace(store, address=address(blocks[stored])) for store in stores]
    epilogue = Kernel((batch, row, column), (), tuple(stores), kernel.origins)
    operands: list[Operand] = [*epilogue.buffers, *epilogue.symbols, *epilogue.params]
    aimed = [each for pair in blocks.items() for each in pair]
    # A result that nothing reads is aimed at a spare word.
    places = [operands.index(each) if each in operands else len(operands) for each in aimed]
    words = [0 if each in aimed else each for each in (*operands, 0)]
    return [printer(epilogue), len(blocks), *places, len(words), *words]
