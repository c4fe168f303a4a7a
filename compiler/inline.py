"""The first half of fusion: recompute a pointwise stage inside its readers, where that pays."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from loopfuse.compiler import ir, products, reductions
from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.graph import Extern, Graph, Read, Stage, Step, without_dead_steps
from loopfuse.compiler.index import Axis, Index, Sizes, volume
from loopfuse.compiler.layout import find_unstrided_operands
from loopfuse.compiler.pieces import foreseen_pieces, shares_of
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.traversal import Rewriter, cost, guarded, loads, walk, walks_rows

MAX_INLINED_NODES = 200
"""Bounds the work of each substitution. Larger stages can still share a kernel by grouping."""

MAX_INLINED_DIVISIONS = 16
"""In one index. Each reshape that it is inlined through can double them."""

TRIVIAL_COST = 8
REREADS = 32
HIDDEN_ROW_COST = 40
SPARSE = 16
"""A reader of at most one element in this many only samples a value."""


def inline(graph: Graph, prices: Mapping[Device, Prices]) -> Graph:
    graph = without_dead_steps(graph)
    pinned, inputs = graph.escaping, set(graph.inputs)
    readers: dict[Buffer, list[Read]] = defaultdict(list)
    operands: set[Buffer] = set()
    multiplied: set[Value] = set()
    mutated = {
        owner
        for step in graph.steps
        if isinstance(step, Extern)
        for value in step.overwritten
        for owner in value.owners
    }
    for step in graph.steps:
        if isinstance(step, Stage):
            if mutated and any(value.owners & mutated for value in step.reads):
                pinned.add(step.buffer)  # its readers may come after the mutation
            for load in loads(step.roots):
                readers[load.buffer].append((step, load))
            if step.buffer.overwrites and not step.is_scatter:
                # Stays a plain copy, so that grouping can see whether it may run in place.
                pinned.update(step.reads)
            if step.fixes_layout:
                pinned.add(step.buffer)
            operands.update(load.buffer for load in products.operands_of(step.body))
            if products.is_product(step.body):
                multiplied.add(step.buffer)

    joined = _ending_in_one_join(graph, readers, pinned)
    pieces = foreseen_pieces(graph, readers, prices)
    inlined: dict[Buffer, Stage] = {}
    repeatable: dict[Buffer, Stage] = {}
    swept_volumes: dict[Buffer, Index] = {}
    traced_as = dict(graph.traced_as)
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(step, Stage):
            reads = readers[step.buffer]
            step = _pointwise_if_short(_expand(step, inlined), reads, graph.hints)
            price = prices[step.buffer.device]
            if step.buffer in pinned or _divides_too_often(step):
                is_inlined = False
            elif any(reader.buffer.storage in inputs for reader, _ in reads) and step.can_raise:
                is_inlined = False  # its checks must pass before an input is written to
            elif step.buffer in operands:  # a product reads memory, but through any strides
                is_copy = isinstance(step.body, ir.Load) and not step.body.operands
                is_inlined = is_copy and _keeps_operands_strided(step, reads, graph.hints)
            elif multiplied and multiplied.intersection(step.reads) and len(reads) > 1:
                is_inlined = isinstance(step.body, ir.Load)  # anything more is a free epilogue
            else:
                is_inlined = _is_worth_inlining(
                    step, reads, step.buffer in joined, pieces, swept_volumes, graph.hints, price
                )
                if not is_inlined and (halves := _before_and_after_widening(step)):
                    if step.buffer in traced_as:
                        traced_as[halves[0].buffer] = traced_as[step.buffer]
                    step, inlined[halves[1].buffer] = halves
                if not (is_inlined or step.swept or multiplied.intersection(step.reads)):
                    repeatable[step.buffer] = step
            if is_inlined:
                inlined[step.buffer] = step
                continue
            step = _recomputing_what_it_samples(step, repeatable, graph.hints)
            if step.swept:
                swept_volumes[step.buffer] = volume(step.loop_axes)
        steps.append(step)
    return without_dead_steps(replace(graph, steps=tuple(steps), traced_as=traced_as))


def _ending_in_one_join(
    graph: Graph, readers: Mapping[Buffer, list[Read]], pinned: set[Value]
) -> set[Buffer]:
    """The values whose uses all flow into one stage, some through a concatenation or a padding.

    Grouping cannot follow them there, and in that stage their copies are one again.
    """
    ends: dict[Buffer, Buffer] = {}
    joined = set()
    for step in reversed(graph.steps):
        if isinstance(step, Stage) and not step.swept and step.buffer not in pinned:
            reads = readers[step.buffer]
            found = {ends.get(reader.buffer, reader.buffer) for reader, _ in reads}
            if len(found) == 1:
                ends[step.buffer] = found.pop()
                if any(x.mask is not ir.TRUE or reader.buffer in joined for reader, x in reads):
                    joined.add(step.buffer)
    return joined


def _expand(stage: Stage, inlined: Mapping[Buffer, Stage]) -> Stage:
    origins, operands = {}, products.operands_of(stage.body)

    def expand(node: ir.Node) -> ir.Node:
        if not isinstance(node, ir.Load) or node.buffer not in inlined:
            return node
        producer, mask = inlined[node.buffer], node.mask
        if node not in operands:  # a product only looks through a copy
            origins.update(dict.fromkeys(producer.origins))
        if node.indices == producer.position and mask is ir.TRUE:
            return producer.body
        moved = producer.placed_at(node.indices)
        return Rewriter(moved, then=lambda inner: guarded(inner, mask))(producer.body)

    rewrite = Rewriter(then=expand)
    body, position = rewrite(stage.body), tuple(map(rewrite.index, stage.position))
    origins.update(dict.fromkeys(stage.origins))
    return replace(stage, body=body, position=position, origins=tuple(origins))


def _keeps_operands_strided(copy: Stage, reads: list[Read], hints: Sizes) -> bool:
    """Return whether the products among `reads` can read the source of `copy` through strides.

    Otherwise each would need a copy over its own axes, which include windows and output channels.
    """
    readers = {reader for reader, _ in reads if products.is_product(reader.body)}
    return all(
        len(find_unstrided_operands(_expand(reader, {copy.buffer: copy}), hints))
        <= len(find_unstrided_operands(reader, hints))
        for reader in readers
    )


def _before_and_after_widening(stage: Stage) -> tuple[Stage, Stage] | None:
    """A value that ends by being widened, as one to store narrow and a cast for its readers."""
    wide, body = stage.buffer, stage.body
    if not (isinstance(body, ir.Op) and body.name == "cast" and body.operands[0].dtype.is_half):
        return None
    narrow = replace(wide, name=f"{wide.name}_narrow", dtype=body.operands[0].dtype)
    widened = ir.cast(ir.load(narrow, stage.position), wide.dtype)
    return replace(stage, buffer=narrow, body=body.operands[0]), replace(stage, body=widened)


def _recomputing_what_it_samples(
    stage: Stage, repeatable: Mapping[Buffer, Stage], hints: Sizes
) -> Stage:
    """So that a few elements, such as each row's target, do not keep a whole value stored."""
    if stage.buffer.overwrites or products.is_product(stage.body):
        return stage
    least = SPARSE * volume(stage.loop_axes).evaluate(hints)
    while sampled := {
        load.buffer: source
        for load in (loads(stage.roots) if repeatable else ())
        if (source := repeatable.get(load.buffer)) and volume(source.axes).evaluate(hints) > least
    }:
        expanded = _expand(stage, sampled)
        nodes = walk(expanded.roots)
        is_plain = not any(node.in_loop for node in nodes) and not _divides_too_often(expanded)
        if len(nodes) > MAX_INLINED_NODES or not is_plain:
            break
        stage = expanded
    return stage


def _pointwise_if_short(stage: Stage, reads: list[Read], hints: Sizes) -> Stage:
    """As pointwise work, a short reduction can fuse into a reduction over other axes."""
    if products.is_product(stage.body):
        return stage
    if (closed_form := reductions.one_hot_sum(stage.body)) is not None:
        return replace(stage, body=closed_form)
    if isinstance(stage.body, ir.Reduce) and reductions.is_short(stage.body):
        elements = volume(stage.axes).evaluate(hints)
        if all(volume(reader.loop_axes).evaluate(hints) <= elements for reader, _ in reads):
            return replace(stage, body=reductions.unrolled(stage.body))
    return stage


def _divides_too_often(stage: Stage) -> bool:
    indices = (index for node in walk([stage.body]) for index in node.indices)
    return any(index.divisions > MAX_INLINED_DIVISIONS for index in indices)


def _is_worth_inlining(
    stage: Stage,
    reads: list[Read],
    is_joined: bool,
    pieces: Mapping[Axis, int],
    swept_volumes: Mapping[Buffer, Index],
    hints: Sizes,
    prices: Prices,
) -> bool:
    nodes = walk([stage.body])
    if stage.swept or len(nodes) > MAX_INLINED_NODES:
        return False
    if any(node.in_loop for node in nodes) and any(load.in_loop for _, load in reads):
        return False
    if walks_rows(nodes) and any(r.swept or x.mask is not ir.TRUE for r, x in reads):
        return False  # its lanes would no longer share their trips
    if not stage.axes:
        return True
    elements = volume(stage.axes).evaluate(hints)
    work = cost(nodes)
    shares = {load: shares_of(load, pieces) for _, load in reads}
    evaluations = [_evaluations(r, x, work, hints, prices) // shares[x] for r, x in reads]
    if len(reads) == 1 and evaluations[0] <= elements:
        return True

    stored = stage.buffer.bytes.evaluate(hints)
    footprints: dict[Buffer, int] = {}
    for node in nodes:
        if isinstance(node, ir.Load):
            touched = volume(node.axes).evaluate(hints) * node.dtype.itemsize
            total = footprints.get(node.buffer, 0) + touched
            footprints[node.buffer] = min(total, node.buffer.bytes.evaluate(hints))
    loaded = sum(footprints.values())

    spread = sum(buffer.span.evaluate(hints) * buffer.dtype.itemsize for buffer in footprints)
    if (
        isinstance(stage.body, ir.Load)
        and sum(evaluations) > REREADS * elements
        and spread > 4 * stored
    ):
        return False  # a compact copy stays in the cache

    reader_count = len({reader for reader, _ in reads})
    if reader_count == len(reads) and all(
        (load.mask is ir.TRUE or (is_joined and shares[load] > 1))
        and volume(reader.loop_axes).evaluate(hints) == elements * shares[load]
        for reader, load in reads
    ):
        # Grouping can give it to all of its readers for free, so copy it only if it is free too.
        return is_joined or (work <= TRIVIAL_COST and loaded < 1.5 * stored)
    extra_work = (sum(evaluations) - elements) * max(work - prices.free_work, 0) * prices.operation
    passes = min(reader_count, sum(evaluations) / max(elements, 1))
    saved = loaded + (passes + 1) * stored + prices.launch
    # Out of the way, it may let a reader join the reduction that it was computed from.
    reduced = {swept_volumes[buffer] for buffer in footprints if buffer in swept_volumes}
    joinable = reduced.intersection(volume(reader.loop_axes) for reader, _ in reads)
    saved += sum(2 * each.evaluate(hints) for each in joinable)
    return extra_work + passes * loaded <= saved


def _evaluations(reader: Stage, load: ir.Load, work: int, hints: Sizes, prices: Prices) -> int:
    """How often `reader` would compute the value that it now loads."""
    axes: list[Axis] = list(reader.loop_axes)
    everything = volume(axes).evaluate(hints)
    if not reader.swept:
        address = reader.buffer.address(reader.position)
        axes.sort(key=lambda axis: -(address.stride(axis) or axis.extent).evaluate(hints))
        while axes and axes[-1] not in load.axes and axes[-1].extent.evaluate(hints) >= 16:
            axes.pop()
    count = volume(axes).evaluate(hints)
    if work > HIDDEN_ROW_COST:  # once for a row, it has one lane where a stage would have many
        count = min(8 * count, everything)
    return max(count, everything // prices.longest_run)
