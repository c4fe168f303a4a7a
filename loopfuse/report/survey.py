"""A compiled graph's steps, the boundaries between them, and its repeated layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from loopfuse.compiler.buffer import Value
from loopfuse.compiler.cpp.plan import label_of
from loopfuse.compiler.graph import Extern, values_in
from loopfuse.compiler.host import HostProgram, Launch
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.refusal import Refusal
from loopfuse.recording import Compilation
from loopfuse.report import advice
from loopfuse.report.eager import eager_work
from loopfuse.report.facts import Boundary, GraphFacts, Repeat, Step
from loopfuse.report.steps import call_step, count_read_bytes, kernel_step, lines_of

LONGEST_LAYER = 200


def graph_facts(compilation: Compilation) -> GraphFacts:
    host = compilation.host
    labelled = list(_work(host))
    flow = _Dataflow([work for work, _ in labelled])
    steps = []
    for at, (work, label) in enumerate(labelled):
        is_kernel = isinstance(work, Kernel)
        step = (
            kernel_step(work, host)
            if isinstance(work, Kernel)
            else call_step(work, host.graph.hints)
        )
        inputs = tuple(sorted(flow.sources[at]))
        steps.append(replace(step, id=at, inputs=inputs, label=step.label or label * is_kernel))
    boundaries = sorted(_boundaries(compilation, flow), key=lambda boundary: -boundary.bytes)
    return GraphFacts(
        compilation.provenance.kind,
        *eager_work(compilation.traced),
        tuple(steps),
        tuple(boundaries),
        tuple(_repeats(steps)),
    )


class _Dataflow:
    """Which steps pass which values to each other. Values are known by name."""

    def __init__(self, work: Sequence[Kernel | Extern]) -> None:
        self.work = work
        self.writers: dict[str, int] = {}
        self.readers: dict[str, set[int]] = defaultdict(set)
        self.sources: list[dict[int, list[Value]]] = [defaultdict(list) for _ in work]
        for at, each in enumerate(work):
            for value in _reads(each):
                self.readers[value.name].add(at)
                if value.name in self.writers:
                    self.sources[at][self.writers[value.name]].append(value)
            written = each.results if isinstance(each, Extern) else [s.buffer for s in each.stores]
            self.writers |= {value.name: at for value in written}


def _boundaries(compilation: Compilation, flow: _Dataflow) -> Iterator[Boundary]:
    fused, graph = compilation.fused, compilation.host.graph
    refusals: dict[tuple[int, int], Refusal] = {}
    for refusal in fused.refusals:
        first, second = sorted(flow.writers[fused.homes[name].name] for name in refusal.stages)
        if refusal.buffer in refusal.stages or (first, second) not in refusals:
            refusals[first, second] = refusal
    returned = set(values_in(compilation.host.outputs))

    read_bytes = [count_read_bytes(work, graph.hints) for work in flow.work]

    def count_saved_bytes(value: Value, reader: int) -> int:
        """Its write is saved too, unless something else needs it."""
        is_private = len(flow.readers[value.name]) == 1 and value not in returned
        return read_bytes[reader][value.name] * (1 + is_private)

    edges = [(source, at) for at, sources in enumerate(flow.sources) for source in sources]
    for first, second in dict.fromkeys([*edges, *refusals]):
        calls = [x for x in (flow.work[first], flow.work[second]) if isinstance(x, Extern)]
        cost = sum(
            count_saved_bytes(value, second) for value in flow.sources[second].get(first, ())
        )
        if len(calls) == 1:
            (call,) = calls
            kind, reason = call.kind.name, f"{call.operator} is not generated: {call.reason}"
            remedy, lines = advice.FOR_CALLS[call.kind], lines_of(call.origins)
        elif refused := refusals.get((first, second)):
            kind, reason = refused.reason.name, refused.reason.value
            remedy, lines = advice.FOR_REFUSALS[refused.reason], lines_of(refused.second[-1:])
            cost = cost or min(read_bytes[index][refused.buffer] for index in (first, second))
        else:
            continue
        yield Boundary(first, second, kind.lower(), reason, remedy, next(iter(lines), None), cost)


def _work(host: HostProgram) -> Iterator[tuple[Kernel | Extern, str]]:
    for instruction in host.instructions:
        for each in instruction.rounds if isinstance(instruction, Launch) else [instruction]:
            if isinstance(each, Extern):
                yield each, ""
            elif isinstance(each, tuple):
                yield from ((kernel, label_of(each)) for kernel in each)


def _reads(work: Kernel | Extern) -> list[Value]:
    if isinstance(work, Extern):
        return work.reads
    read = [buffer.parts_of or buffer for buffer, _ in work.accesses[len(work.all_stores) :]]
    bases = [store.buffer.overwrites for store in work.stores if store.is_scatter]
    return list(dict.fromkeys(filter(None, [*read, *bases])))


def _repeats(steps: Sequence[Step]) -> Iterator[Repeat]:
    """Runs of equal layers, the longest first wherever one starts."""
    numbers: dict[object, int] = {}
    facts = ((s.operators, s.lines, s.loops, s.operands, s.bytes) for s in steps)
    keys = [numbers.setdefault(each, len(numbers)) for each in facts]
    start = 0
    while start < len(keys):
        best = Repeat(start, 1, 1)
        for length in range(1, min(LONGEST_LAYER, (len(keys) - start) // 2) + 1):
            layer, count = keys[start : start + length], 1
            while keys[start + count * length : start + (count + 1) * length] == layer:
                count += 1
            if count > 1 and count * length > best.count * best.length:
                best = Repeat(start, length, count)
        if best.count > 1:
            yield best
        start += best.count * best.length
