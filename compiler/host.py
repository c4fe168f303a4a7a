"""The host program: what is allocated, launched, called and freed, in order."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer, Device, Value
from loopfuse.compiler.fuse import Fused
from loopfuse.compiler.graph import Extern, Graph, View, leaves_of, values_in
from loopfuse.compiler.in_place import overwrite_dead
from loopfuse.compiler.index import Symbol
from loopfuse.compiler.kernel import Kernel

MAX_HELD_BYTES = 8 << 20

REUSE_DISTANCE = 2
"""How many steps a dead buffer may wait for a successor. Longer would raise peak memory."""


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    reusing: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Launch:
    """Kernels behind one call. A Triton launch has one round and no temporaries."""

    name: str
    rounds: tuple[tuple[Kernel, ...] | Extern, ...]
    """In order. The kernels of one round are independent of each other."""
    temporaries: frozenset[Buffer] = frozenset()
    """What no other step touches. The launch finds memory for these itself."""

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(k for each in self.rounds if isinstance(each, tuple) for k in each)

    @cached_property
    def calls(self) -> list[Extern]:
        return [each for each in self.rounds if isinstance(each, Extern)]

    @property
    def device(self) -> Device:
        return self.touched[0].device

    @cached_property
    def touched(self) -> list[Buffer]:
        buffers = [buffer for kernel in self.kernels for buffer in kernel.buffers]
        buffers += [each.buffer.storage for call in self.calls for each in call.windows]
        return list(dict.fromkeys(buffers))

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The tensors that it is called with."""
        return [buffer for buffer in self.touched if buffer not in self.temporaries]

    @cached_property
    def params(self) -> list[ir.Param]:
        return list(dict.fromkeys(p for kernel in self.kernels for p in kernel.params))

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Those of its kernels, and those that give its buffers' extents."""
        used = [symbol for kernel in self.kernels for symbol in kernel.symbols]
        atoms = [atom for buffer in self.touched for atom in buffer.span.all_atoms()]
        atoms += [atom for buffer in self.touched for atom in buffer.bytes.all_atoms()]
        for each in (window for call in self.calls for window in call.windows):
            atoms += [a for n in (*each.shape, *each.strides, each.offset) for a in n.all_atoms()]
        return list(dict.fromkeys([*used, *(a for a in atoms if isinstance(a, Symbol))]))


@dataclass(frozen=True)
class Conform:
    """Copies a tensor whose memory is not as traced, and refuses one of another shape or type."""

    buffer: Buffer


@dataclass(frozen=True)
class Free:
    values: tuple[Value, ...]


Instruction = Allocate | Launch | Extern | Conform | Free


@dataclass(frozen=True)
class HostProgram:
    graph: Graph
    instructions: tuple[Instruction, ...]
    outputs: tuple[object, ...]
    """Those of `graph`, as `instructions` name them: a buffer may overwrite a dead one."""
    on_triton: frozenset[Device]

    @property
    def launches(self) -> list[Launch]:
        return [each for each in self.instructions if isinstance(each, Launch)]

    @property
    def externs(self) -> list[Extern]:
        """Those that launches make too."""
        steps = [x for each in self.instructions for x in getattr(each, "calls", [each])]
        return [each for each in steps if isinstance(each, Extern)]


def plan_memory(fused: Fused, on_triton: frozenset[Device]) -> HostProgram:
    """Allocate each buffer just before its first store, and free it just after its last use."""
    graph = fused.graph
    work, outputs = overwrite_dead(fused, on_triton)
    steps = _launches(graph, work, outputs, on_triton)
    last_use: dict[Value, int] = dict.fromkeys(graph.inputs, -1)
    for at, step in enumerate(steps):
        last_use.update(dict.fromkeys(_used(step), at))
    for kept in (*values_in(outputs), *graph.constants):
        last_use.pop(kept.storage, None)
    dying: dict[int, list[Value]] = {}
    for value, at in last_use.items():
        dying.setdefault(at, []).append(value)

    externs = [step for step in steps if isinstance(step, Extern)]
    arguments = [outputs, *((step.args, step.kwargs) for step in externs)]
    addressed = {b for step in steps if isinstance(step, Launch) for b in step.buffers}
    addressed.update(x.buffer for x in leaves_of(arguments) if isinstance(x, View))
    existing = {*graph.inputs, *graph.constants, *(v for step in externs for v in step.results)}
    shared = existing | {v.storage for v in values_in(outputs)}
    for step in externs:
        retained = step.reads if step.is_ordered else [a for v in step.results for a in v.may_alias]
        shared.update(value.storage for value in retained)

    allocations: list[list[Allocate]] = []
    for at, step in enumerate(steps):
        allocations.append([])
        for buffer in step.buffers if isinstance(step, Launch) else ():
            if buffer not in existing:
                existing.add(buffer)
                recent = [dying.get(at - back, []) for back in range(1, REUSE_DISTANCE + 1)]
                allocations[at].append(Allocate(buffer, _take_twin(buffer, recent, shared)))

    instructions: list[Instruction] = [Free(tuple(dying[-1]))] if -1 in dying else []
    unchecked = () if graph.trusts_inputs else graph.inputs
    instructions += [Conform(v) for v in unchecked if isinstance(v, Buffer) and v in addressed]
    for at, step in enumerate(steps):
        instructions += [*allocations[at], step]
        results = step.results if isinstance(step, Extern) else ()
        instructions += [Conform(v) for v in results if isinstance(v, Buffer) and v in addressed]
        instructions += [Free(tuple(dying[at]))] if dying.get(at) else []
    return HostProgram(graph, tuple(instructions), outputs, on_triton)


def _launches(
    graph: Graph,
    work: Sequence[Extern | tuple[Kernel, ...]],
    outputs: tuple[object, ...],
    on_triton: Container[Device],
) -> list[Launch | Extern]:
    """C++ kernels that follow each other make one launch."""
    phases = _phases(graph, work)

    def run_of(step: Extern | tuple[Kernel, ...]) -> object:
        is_apart = not step.is_native if isinstance(step, Extern) else step[0].device in on_triton
        return object() if is_apart else phases[step]

    steps: list[Launch | Extern] = []
    for at, (_, run) in enumerate(itertools.groupby(work, run_of)):
        first, *others = run
        if isinstance(first, Extern) and not first.is_native:
            steps.append(first)
        else:
            steps.append(Launch(f"launch{at}", (first, *others)))

    users = Counter(
        value.storage for value in (*graph.inputs, *graph.constants, *values_in(outputs))
    )
    users.update(value for step in steps for value in set(_used(step)))
    return [
        replace(step, temporaries=frozenset(b for b in step.buffers if users[b] == 1))
        if isinstance(step, Launch) and step.device not in on_triton
        else step
        for step in steps
    ]


def _phases(graph: Graph, work: Sequence[Extern | tuple[Kernel, ...]]) -> dict[object, int]:
    """A launch holds its tensors until it returns, so it ends once much of them could be freed."""
    last_use = {
        b: step for step in work if isinstance(step, tuple) for k in step for b in k.buffers
    }
    freed: Counter[object] = Counter()
    for buffer in last_use.keys() & graph.inputs if graph.owns_inputs else ():
        freed[last_use[buffer]] += buffer.bytes.evaluate(graph.hints)
    phases: dict[object, int] = {}
    phase = held = 0
    for step in work:
        phases[step] = phase
        if (held := held + freed[step]) > MAX_HELD_BYTES:
            phase, held = phase + 1, 0
    return phases


def _used(step: Launch | Extern) -> Iterator[Value]:
    values = step.buffers if isinstance(step, Launch) else [*step.reads, *step.results]
    return (value.storage for value in values)


def _take_twin(buffer: Buffer, pools: list[list[Value]], shared: set[Value]) -> Buffer | None:
    """Remove from `pools` a dead buffer of the same layout that nobody else can hold."""
    for pool in pools:
        for dead in pool:
            if isinstance(dead, Buffer) and dead not in shared and dead.layout == buffer.layout:
                pool.remove(dead)
                return dead
    return None
