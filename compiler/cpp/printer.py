"""A scheduled kernel as the body of a C++ function that covers one thread's `box` of rows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.cpp.loops import Bounds, LoopWriter
from loopfuse.compiler.cpp.rows import keep_values
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, Sizes, volume
from loopfuse.compiler.reductions import REDUCTIONS, Reduction, State
from loopfuse.compiler.sweeps import Accumulation, Sweep, order_sweeps
from loopfuse.compiler.traversal import cost, loads, walk

SUM_BLOCK = 256
"""How many vectors a float32 sum takes in before it is added to a float64 total."""

ROW_BLOCK = 8
"""How many rows of an outer reduction are merged in registers before the tile's totals are."""


@dataclass(frozen=True)
class _Running:
    """A reduction or a scan in progress, and the variables that hold its state between blocks."""

    reduction: Reduction
    element: State
    names: tuple[str, ...]
    is_doubled: bool
    """A float32 sum, whose blocks are added up in float64."""


class KernelPrinter(LoopWriter):
    def __init__(self, scheduled: Scheduled, hints: Sizes, is_for_people: bool) -> None:
        super().__init__(scheduled, hints, is_for_people)
        self.carries: dict[ir.Node, str] = {}
        if self.kernel.inner:
            self.sweeps, self.per_row = order_sweeps(self.kernel)
        else:
            self.sweeps, self.per_row = [], Sweep(stores=self.kernel.stores)

    def print(self) -> None:
        if self.scheduled.streams_from is None:
            return self.loops()
        elements = self.index(volume(self.kernel.axes))
        self.lines.add(f"bool is_large = {elements} >= {self.scheduled.streams_from};")
        self.loops()
        self.lines.add("lf::finish_streams();")

    def loops(self) -> None:
        kernel = self.kernel
        if self.scheduled.keeps_values:
            self.sweeps, rows = keep_values(kernel, self.sweeps)
            for row in rows:
                self.pointers[row] = row.name
                if row.dtype.is_float:  # whatever lies in the padding is harmless as a float
                    self.padded.add(row)
                self.declare_scratch(row)
        roots = [root for sweep in (*self.sweeps, self.per_row) for root in sweep.roots]
        plain = [a for a in kernel.parallel if a not in (self.vector, self.scheduled.crosswise)]
        with ExitStack() as stack:
            for at, axis in enumerate(plain):
                self.hoist(roots, kernel.axes[at:])
                stack.enter_context(self.loop(axis, self.bounds(axis)))
                if at == 0:
                    self.clear_totals()
            self.hoist(roots, kernel.axes[len(plain) :])
            if self.vector is None or self.vector in kernel.inner:
                self.row_along_vector()
            elif self.scheduled.crosswise and not kernel.inner:
                self.transposing(self.per_row, self.scheduled.crosswise)
            elif self.scheduled.tile:
                self.tile_of_rows()
            elif kernel.inner:
                self.vector_of_rows()
            else:
                self.vector_loop(self.per_row, self.bounds(self.vector), self.pointwise)

    @contextmanager
    def outer_inner_loops(self, sweep: Sweep, unopened_count: int = 1) -> Iterator[None]:
        """Opens every inner axis but the last few."""
        with ExitStack() as stack:
            for at, axis in enumerate(self.kernel.inner[:-unopened_count]):
                stack.enter_context(self.loop(axis, self.bounds(axis)))
                unopened = [*self.kernel.inner[at + 1 :], *filter(None, [self.vector])]
                self.hoist(sweep.roots, unopened)
            yield

    def declare_scratch(self, buffer: Buffer) -> None:
        add, name, dtype = self.lines.add, buffer.name, buffer.dtype
        add(f"lf::Scratch<{dtype}> {name}_memory({self.index(buffer.span)});")
        add(f"{dtype}* __restrict {name} = {name}_memory.data;")
        fault = 'lf::MemoryError, "no memory for a kernel\'s scratch"'
        add(f"if (!{name}) return fault.raise({fault});")

    def clear_totals(self) -> None:
        for total in self.kernel.totals:
            chunk, columns = self.kernel.parallel[0], volume(self.kernel.inner)
            target = f"{self.pointers[total.buffer]} + {self.index(chunk.index * columns)}"
            size = self.index(columns * total.value.dtype.itemsize)
            self.lines.add(f"__builtin_memset({target}, 0, {size});")

    def held_as(self, names: Sequence[str], like: State, is_wide: bool) -> State:
        return self.held([self.marked(name, is_wide) for name in names], like)

    def start(
        self, reduction: Reduction, element: State, is_wide: bool, copies: int = 0
    ) -> _Running:
        """Declare a state, or an array of them, at its initial value."""
        is_one_block = (
            len(self.kernel.inner) == 1
            and not is_wide
            and self.kernel.inner[0].extent.is_below(SUM_BLOCK * self.lanes + 1)
        )
        is_doubled = (
            reduction.accumulates_error and element[0].dtype is DType.F32 and not is_one_block
        )
        names = []
        for node in reduction.initial(element):
            value = self.value(ir.cast(node, DType.F64) if is_doubled else node)
            names.append(self.declare(self.widened(value) if is_wide else value, copies))
        return _Running(reduction, element, tuple(names), is_doubled)

    def declare(self, value: str, copies: int) -> str:
        name = self.fresh("state")
        if copies:
            self.lines.add(f"decltype({value}) {name}[{copies}];")
            self.lines.add(f"for (auto& each : {name}) each = {value};")
        else:
            self.lines.add(f"auto {name} = {value};")
        return name

    def merge_into(
        self, names: Sequence[str], reduction: Reduction, element: State, mask: str = ""
    ) -> None:
        is_wide = names[0] in self.wide
        merged = [
            self.value(n) for n in reduction.merge(self.held_as(names, element, is_wide), element)
        ]
        for name, value in zip(names, merged, strict=True):
            self.lines.add(f"{name} = {f'lf::where({mask}, {value}, {name})' if mask else value};")

    def publish(self, each: Accumulation, running: _Running, subscript: str, is_wide: bool) -> None:
        for variable, name in zip(each.result, running.names, strict=True):
            value = f"lf::cast<f32>({name}{subscript})" if running.is_doubled else name + subscript
            self.names[variable] = self.assign(value, is_wide)

    def scans(self, sweep: Sweep) -> list[ir.Scan]:
        return [node for node in walk(sweep.roots, self.names) if isinstance(node, ir.Scan)]

    def define(self, node: ir.Node) -> str:
        if not isinstance(node, ir.Scan):
            return super().define(node)
        reduction, carry = REDUCTIONS[node.kind], self.carries[node]
        if node.axis is not self.vector:
            self.merge_into([self.marked(carry, True)], reduction, node.operands)
            return self.assign(carry, True)
        scanned = self.assign(self.widened(self.names[node.operands[0]]), True)
        neutral = self.widened(self.value(reduction.initial(node.operands)[0]))
        for step in reversed(_halvings(self.lanes)):  # a merge need not commute
            shifted = self.assign(f"lf::shift_lanes<{step}>({scanned}, {neutral})", True)
            self.merge_into([shifted], reduction, self.held_as([scanned], node.operands, True))
            scanned = shifted
        # The carry takes in the last lane by itself, so that the next vector waits for one merge.
        last = f"lf::scalar({scanned}[lf::number<{self.lanes}>(count) - 1])"
        total = self.assign(f"lf::splat<{self.lanes}>({last})", True)
        result = self.assign(self.marked(carry, True), True)
        self.merge_into([result], reduction, self.held_as([scanned], node.operands, True))
        self.merge_into([carry], reduction, self.held_as([total], node.operands, True))
        return result

    def start_scans(self, sweep: Sweep, copies: int = 0) -> None:
        self.carries = {}
        for scan in self.scans(sweep):
            value = self.value(REDUCTIONS[scan.kind].initial(scan.operands)[0])
            self.carries[scan] = self.declare(self.widened(value), copies)

    def row_along_vector(self) -> None:
        """One row at a time, whose elements are the lanes."""
        for sweep in self.sweeps:
            assert self.vector
            self.hoist(sweep.roots, self.kernel.inner)
            totals = [
                self.start(each.reduction, each.element, False) for each in sweep.accumulations
            ]
            self.start_scans(sweep)
            with self.outer_inner_loops(sweep, 2), ExitStack() as stack:
                bounds, length, runs = self.bounds(self.vector), SUM_BLOCK * self.lanes, None
                if len(self.kernel.inner) > 1:  # short runs share a block: fewer merges of lanes
                    count = f"{length} / ({self.index(self.vector.extent + self.lanes)}) + 1"
                    runs = stack.enter_context(
                        self.blocks(self.bounds(self.kernel.inner[-2]), count)
                    )
                is_long = (self.vector.extent.constant or length + 1) > length
                if is_long and any(total.is_doubled for total in totals):
                    bounds = stack.enter_context(self.blocks(bounds, length))
                self.block_of_row(sweep, totals, runs, bounds)
            for each, total in zip(sweep.accumulations, totals, strict=True):
                self.publish(each, total, "", False)
        self.store_all(self.per_row)

    def block_of_row(
        self, sweep: Sweep, totals: Sequence[_Running], runs: Bounds | None, bounds: Bounds
    ) -> None:
        """`bounds` is along the vector, and `runs` along the inner axis before it."""
        assert self.vector
        work = cost(node for node in walk(sweep.roots, self.names))
        is_long = self.vector.extent.evaluate(self.hints) >= 8 * self.lanes
        slots = 1 if not (totals and is_long) or work > 16 else 4 if len(totals) < 3 else 2
        banks = [
            [
                self.declare(self.widened(self.value(n)), slots)
                for n in t.reduction.initial(t.element)
            ]
            for t in totals
        ]

        def step(piece: Sweep) -> None:
            for each, bank in zip(piece.accumulations, banks, strict=True):
                names = [self.marked(f"{name}[slot]", True) for name in bank]
                self.merge_into(
                    names, each.reduction, each.element, f"lf::in_range<{self.lanes}>(count)"
                )
            self.store_all(piece)
            if sweep is self.sweeps[-1]:
                self.fetch_next_row()

        with self.loop(self.kernel.inner[-2], runs) if runs else nullcontext():
            self.hoist(sweep.roots, [self.vector])
            self.vector_loop(sweep, bounds, step, slots)
        for total, bank in zip(totals, banks, strict=True):
            state = [self.assign(f"{name}[0]", True) for name in bank]
            others = [f"{{bank}}[{slot}]" for slot in range(1, slots)]
            others += [f"lf::swap_lanes<{half}>({{state}})" for half in _halvings(self.lanes)]
            for other in others:
                pairs = zip(bank, state, strict=True)
                names = [self.assign(other.format(bank=b, state=s), True) for b, s in pairs]
                self.merge_into(state, total.reduction, self.held_as(names, total.element, True))
            self.absorb(total, "", [self.assign(f"lf::splat<1>({name})", False) for name in state])

    def fetch_next_row(self) -> None:
        """Otherwise memory would idle during every sweep but the first."""
        kernel = self.kernel
        if len(self.sweeps) < 2 or not self.scheduled.fetches_rows:
            return
        row = kernel.parallel[-1]
        for load in loads(self.sweeps[0].roots):
            if (
                not load.operands
                and load.axes == set(kernel.axes)
                and self.stride(load.address) is ONE
            ):
                address = self.index(load.address.substitute({row: row.index + 1}))
                self.lines.add(
                    f"__builtin_prefetch({self.pointers[load.buffer.storage]} + ({address}), 0, 2);"
                )

    def absorb(self, total: _Running, subscript: str, block: Sequence[str]) -> None:
        names, is_wide = [name + subscript for name in total.names], block[0] in self.wide
        if total.is_doubled:
            self.lines.add(f"lf::add_in_double({names[0]}, {block[0]});")
        else:
            names = [self.marked(name, is_wide) for name in names]
            self.merge_into(names, total.reduction, self.held_as(block, total.element, is_wide))

    def rows_in_registers(
        self, sweep: Sweep, states: Sequence[Sequence[str]], bounds: Bounds
    ) -> None:
        with self.loop(self.kernel.inner[-1], bounds):
            for each, state in zip(sweep.accumulations, states, strict=True):
                self.merge_into(state, each.reduction, each.element)
            self.store_all(sweep)

    def fresh_states(self, sweep: Sweep) -> list[list[str]]:
        return [
            [
                self.assign(self.widened(self.value(n)), True)
                for n in each.reduction.initial(each.element)
            ]
            for each in sweep.accumulations
        ]

    def vector_of_rows(self) -> None:
        """Short rows, one in each lane."""
        assert self.vector
        with self.vectors(self.bounds(self.vector)):
            if row := self.scheduled.crosswise:
                self.load_transposed(row, self.bounds(row), row.extent.constant or 0, True)
            for sweep in self.sweeps:
                self.hoist(sweep.roots, self.kernel.inner)
                states = self.fresh_states(sweep)
                self.start_scans(sweep)
                with self.outer_inner_loops(sweep):
                    self.rows_in_registers(sweep, states, self.bounds(self.kernel.inner[-1]))
                for each, state in zip(sweep.accumulations, states, strict=True):
                    self.names.update(zip(each.result, state, strict=True))
            self.store_all(self.per_row)

    def tile_of_rows(self) -> None:
        """Long rows that lie side by side. A tile of them advances together, as memory runs."""
        assert self.vector
        copies = self.scheduled.tile // self.lanes
        finished: list[tuple[Accumulation, _Running]] = []
        with self.blocks(self.bounds(self.vector), self.scheduled.tile) as tile:
            place = f"[u64({self.vector} - {tile[0]}) / {self.lanes}]"
            for sweep in self.sweeps:
                totals = [
                    self.start(e.reduction, e.element, True, copies) for e in sweep.accumulations
                ]
                self.start_scans(sweep, copies)
                self.carries = {scan: name + place for scan, name in self.carries.items()}
                with (
                    self.outer_inner_loops(sweep),
                    self.blocks(self.bounds(self.kernel.inner[-1]), ROW_BLOCK) as rows,
                    self.vectors(tile),
                ):
                    for each, total in finished:
                        self.publish(each, total, place, True)
                    self.hoist(sweep.roots, self.kernel.inner[-1:])
                    states = self.fresh_states(sweep)
                    self.rows_in_registers(sweep, states, rows)
                    for total, state in zip(totals, states, strict=True):
                        self.absorb(total, place, state)
                finished += zip(sweep.accumulations, totals, strict=True)
            if self.per_row.stores:
                with self.vectors(tile):
                    for each, total in finished:
                        self.publish(each, total, place, True)
                    self.store_all(self.per_row)


def _halvings(lanes: int) -> list[int]:
    return [lanes >> shift for shift in range(1, lanes.bit_length())]
