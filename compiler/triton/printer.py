"""A tiled kernel as the body of a Triton function: its loops, reductions and scans."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, Axis, Index
from loopfuse.compiler.products import operands_of, products_in
from loopfuse.compiler.reductions import REDUCTIONS
from loopfuse.compiler.sweeps import Accumulation, Sweep, order_sweeps
from loopfuse.compiler.traversal import walk
from loopfuse.compiler.triton.expressions import TileWriter, constant
from loopfuse.compiler.triton.tiling import Tiled


@dataclass(frozen=True)
class Body:
    """Statements that expect `program`, the program's number, and the named arguments."""

    text: str
    helpers: tuple[str, ...]
    names: tuple[str, ...]
    """Of the kernel's buffers, then its params, then `sizes`."""
    sizes: tuple[Index, ...]
    aligning: frozenset[Index]


def print_body(tiled: Tiled, is_shared: bool, is_for_people: bool = False) -> Body:
    """With `is_shared`, extents are arguments, so that kernels of other sizes print alike."""
    printer, window = _Printer(tiled, is_for_people), tiled.kernel.window
    if is_shared:
        lengths = [window.length] if window else []
        for size in (*(axis.extent for axis in tiled.kernel.axes[-1:]), *lengths):
            printer.sizes.setdefault(size, f"n{len(printer.sizes)}")
    printer.print()
    names = (*printer.pointers.values(), *printer.params.values(), *printer.sizes.values())
    helpers = tuple(printer.helpers.values())
    return Body(
        str(printer.lines), helpers, names, tuple(printer.sizes), frozenset(printer.aligning)
    )


@dataclass
class _Segment:
    """A stretch of the last axis that is one tile, and the values computed over it."""

    position: str
    mask: str | None
    width: int
    aligned_row: str | None = None
    names: dict[ir.Node, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Range:
    """The part of the last axis that whole blocks cover: `length` steps from `start`."""

    start: str
    length: str
    is_whole: bool
    aligned_row: str | None = None


class _Printer(TileWriter):
    def __init__(self, tiled: Tiled, is_for_people: bool) -> None:
        super().__init__(tiled, is_for_people)
        self.carries: dict[ir.Node, str] = {}

    @property
    def last(self) -> Axis:
        return self.kernel.axes[-1]

    def print(self) -> None:
        kernel = self.kernel
        numbers = self.block_numbers()
        if dots := products_in(kernel.nodes):
            self.product(dots, numbers)
            return
        if kernel.totals:
            self.rows_with_totals(numbers[kernel.parallel[0]])
            return
        peels_last = self.tiled.peeled is not None and not kernel.inner
        for axis in kernel.parallel[: -1 if peels_last else None]:
            self.open(axis, f"{numbers[axis]}*{self.blocks[axis]}")
        if kernel.inner:
            self.row(*order_sweeps(kernel))
        elif peels_last:
            self.peeled_pointwise(numbers[self.last])
        else:
            self.stores(kernel.stores)

    def product(self, dots: Sequence[ir.Reduce], numbers: dict[Axis, str]) -> None:
        batch, row, column, depth = self.kernel.axes
        starts = {axis: f"{number}*{self.blocks[axis]}" for axis, number in numbers.items()}
        starts[depth] = self.fresh("offset")

        def enter(*dims: Axis) -> None:
            self.dims, self.masks = list(dims), {}
            for axis in dims:
                self.open(axis, starts[axis])

        self.open(batch, numbers[batch])
        shape = [self.blocks[row], self.blocks[column]]
        totals = [self.assign(f"tl.full({shape}, 0, tl.float32)", "total") for _ in dots]
        with self.lines.block(
            self.loop(starts[depth], self.size(depth.extent, True), self.blocks[depth])
        ):
            tiles: dict[object, str] = {}
            for dot, total in zip(dots, totals, strict=True):
                sides = list(zip(operands_of(dot), ((row, depth), (depth, column)), strict=True))
                for load, dims in (side for side in sides if side not in tiles):
                    enter(*dims)
                    base = self.pointers[load.buffer.storage]
                    pointers, mask = self._operands(base, load.address, frozenset(dims), ir.TRUE)
                    tiles[load, dims] = self.assign(
                        f"tl.load({pointers}{mask}{mask and ', other=0'})"
                    )
                left, right = map(tiles.__getitem__, sides)
                self.lines.add(
                    f'{total} = tl.dot({left}, {right}, {total}, input_precision="ieee")'
                )
        enter(row, column)
        self.names.update(zip(dots, totals, strict=True))
        self.stores(self.kernel.stores)

    def block_numbers(self) -> dict[Axis, str]:
        """Each parallel axis's block in this program. The last axis changes fastest."""
        axes = self.kernel.parallel[: 1 if self.kernel.totals else None]
        rest = "program"
        if self.tiled.is_wide:
            rest = self.assign("program.to(tl.int64)", "rest")
        numbers = {}
        for axis in reversed(axes[1:]):
            count = self.size(axis.extent.ceil_div(self.blocks[axis]))
            numbers[axis] = self.assign(f"{rest} % {count}", "block")
            rest = self.assign(f"{rest} // {count}", "rest")
        return numbers | dict.fromkeys(axes[:1], rest)

    def extent(self, axis: Axis) -> str:
        is_vector = any(address.stride(axis) in (ONE, None) for _, address in self.kernel.accesses)
        return self.size(axis.extent, aligns=is_vector and axis in self.dims)

    def fills_blocks(self, axis: Axis) -> bool:
        whole = axis.extent.divided_exactly(ONE * self.blocks[axis])
        return self.blocks[axis] == 1 or (whole is not None and axis.extent not in self.sizes)

    def open(self, axis: Axis, start: str) -> None:
        lanes = f" + {self.arange(axis)}" if axis in self.dims else ""
        self.lines.add(f"{axis.name} = {start.removesuffix('*1')}{lanes}")
        if not self.fills_blocks(axis):
            self.masks[axis] = f"{axis.name}_mask"
            self.lines.add(f"{axis.name}_mask = {axis.name} < {self.extent(axis)}")

    def window(self, axis: Axis) -> tuple[str, str]:
        """Where this program's share of `axis` starts, and how long it is."""
        window = self.kernel.window
        if not window or window.axis is not axis:
            return "0", self.extent(axis)
        length = self.size(window.length, aligns=True)
        start = self.assign(f"{window.chunk.name} * {length}", "start")
        left = f"tl.maximum({self.extent(axis)} - {start}, 0)"
        return start, self.assign(f"tl.minimum({left}, {length})", "length")

    def cut(self) -> tuple[_Range, _Segment | None]:
        """The body of the last axis, and its unaligned edges if it is peeled."""
        start, length = self.window(self.last)
        if self.tiled.peeled is None:
            is_whole = self.fills_blocks(self.last) if self.tiled.loops else self.tiled.is_exact
            return _Range(start, length, is_whole), None
        lanes = self.tiled.lanes
        self.hoist(ir.position(self.tiled.peeled).operands, [self.last])
        row = self.assign(f"{self.index(self.tiled.peeled)} + {start} + 0*program", "row")
        head = self.assign(f"tl.minimum(-{row} & {lanes - 1}, {length})", "head")
        body = self.assign(f"({length} - {head}) // {lanes} * {lanes}", "body")
        aligned = self.assign(f"({row} + {head}) // {lanes} * {lanes}", "aligned")
        lane = self.assign(self.arange(self.last, 2 * lanes), "lane")
        step = self.assign(f"tl.where({lane} < {head}, {lane}, {lane} + {body})", "step")
        position = self.assign(f"{start} + {step}", "edge")
        edges = _Segment(position, self.assign(f"{step} < {length}", "mask"), 2 * lanes)
        return _Range(self.assign(f"{start} + {head}", "start"), body, False, aligned), edges

    def tile(self, body: _Range, offset: str) -> _Segment:
        step = self.assign(f"{offset} + {self.arange(self.last)}".removeprefix("0 + "), "step")
        position = step if body.start == "0" else self.assign(f"{body.start} + {step}", "at")
        mask = None if body.is_whole else self.assign(f"{step} < {body.length}", "mask")
        aligned = body.aligned_row and f"({body.aligned_row} + {step})"
        return _Segment(position, mask, self.blocks[self.last], aligned)

    @contextmanager
    def inside(self, segment: _Segment) -> Iterator[None]:
        outer = self.names, self.blocks[self.last]
        self.names = ChainMap(segment.names, *self.names.maps)
        self.atoms[self.last], self.blocks[self.last] = segment.position, segment.width
        self.aligned_row = segment.aligned_row
        if segment.mask:
            self.masks[self.last] = segment.mask
        yield
        self.names, self.blocks[self.last] = outer
        self.masks.pop(self.last, None)
        self.aligned_row = None

    def peeled_pointwise(self, number: str) -> None:
        stores = self.kernel.stores
        self.hoist((root for store in stores for root in store.roots), [self.last])
        body, edges = self.cut()
        assert edges
        with self.inside(self.tile(body, f"{number}*{self.blocks[self.last]}")):
            self.stores(stores)
        with self.lines.block(f"if {number} == 0:"), self.inside(edges):
            self.stores(stores)

    def loop(self, variable: str, length: str, step: int) -> str:
        stages = f", num_stages={self.tiled.stages}" if self.tiled.stages > 1 else ""
        return f"for {variable} in tl.range(0, {length}, {step}{stages}):"

    def row(self, sweeps: list[Sweep], per_row: Sweep) -> None:
        body, edges = self.cut()
        held = [edges] if edges else []
        if not self.tiled.loops:
            held.insert(0, self.tile(body, "0"))
            if self.tiled.preloads:
                self.preload(sweeps, held)
        for sweep in sweeps:
            self.hoist(sweep.roots, [self.last])
            partials = []
            if self.tiled.loops:
                # A row that is read again should still be in the cache by then.
                policy = "evict_first" if sweep is sweeps[-1] else "evict_last"
                self.eviction = f', eviction_policy="{policy}"' * (len(sweeps) > 1)
                partials.append(self.looped(sweep, body, is_rereading=sweep is not sweeps[0]))
                self.eviction = ""
            for segment in held:
                with self.inside(segment):
                    partials.append(self.in_registers(sweep))
            self.finish(sweep, partials)
        self.stores(per_row.stores)

    def preload(self, sweeps: list[Sweep], segments: Sequence[_Segment]) -> None:
        roots = [root for sweep in sweeps for root in sweep.roots]
        self.hoist(roots, [self.last])
        for segment in segments:
            with self.inside(segment):
                for node in self.invariants(roots, ()):
                    if isinstance(node, ir.Load):
                        self.value(node)

    def in_registers(self, sweep: Sweep) -> list[list[str]]:
        states = []
        for each in sweep.accumulations:
            fields = [self.value(node) for node in each.element]
            if mask := self.masks.get(self.last):
                neutral = map(self.value, each.reduction.initial(each.element))
                fields = [
                    f"tl.where({mask}, {f}, {n})" for f, n in zip(fields, neutral, strict=True)
                ]
            states.append(fields)
        self.stores(sweep.stores)
        return [self.reduce(*pair) for pair in zip(sweep.accumulations, states, strict=True)]

    def looped(self, sweep: Sweep, body: _Range, is_rereading: bool) -> list[list[str]]:
        states = [self.accumulators(each) for each in sweep.accumulations]
        for node in walk(sweep.roots, self.names):
            if isinstance(node, ir.Scan):
                (neutral,) = REDUCTIONS[node.kind].initial(node.operands)
                self.carries[node] = self.filled(neutral, self.kernel.parallel)
        offset = self.fresh("offset")
        with self.lines.block(self.loop(offset, body.length, self.blocks[self.last])):
            if is_rereading and not sweep.accumulations and not self.carries:
                # What the sweep before read last is the likeliest to be cached.
                block = self.blocks[self.last]
                offset = self.assign(f"({body.length} - 1) // {block} * {block} - {offset}", "back")
            with self.inside(self.tile(body, offset)):
                for each, state in zip(sweep.accumulations, states, strict=True):
                    self.accumulate(each, state)
                self.stores(sweep.stores)
        self.carries.clear()
        return [self.reduce(*pair) for pair in zip(sweep.accumulations, states, strict=True)]

    def accumulate(self, each: Accumulation, state: Sequence[str]) -> None:
        element, mask = each.element, self.masks.get(self.last)
        if mask and (masked := each.reduction.masked(element, *self.held([mask], [ir.TRUE]))):
            element, mask = masked, None
        merged = each.reduction.merge(self.held(state, element), element)
        self.update(state, [self.value(node) for node in merged], mask)

    def filled(self, value: ir.Node, axes: Sequence[Axis]) -> str:
        assert isinstance(value, ir.Const)
        return self.assign(constant(value, self.shape(axes)), "state")

    def accumulators(self, each: Accumulation) -> list[str]:
        return [self.filled(value, self.dims) for value in each.reduction.initial(each.element)]

    def update(self, state: Sequence[str], values: Sequence[str], mask: str | None) -> None:
        for name, value in zip(state, values, strict=True):
            self.lines.add(f"{name} = {f'tl.where({mask}, {value}, {name})' if mask else value}")

    def reduce(self, each: Accumulation, fields: Sequence[str]) -> list[str]:
        return self.collapse(each.kind, [node.dtype for node in each.element], fields, self.last)

    def collapse(
        self, kind: str, dtypes: Sequence[DType], fields: Sequence[str], axis: Axis
    ) -> list[str]:
        tiles = ", ".join(f"tl.broadcast_to({f}, {self.shape(self.dims)})" for f in fields)
        names = [self.fresh(kind) for _ in fields]
        arguments = f"{f'({tiles})' if len(fields) > 1 else tiles}, {self.dims.index(axis)}"
        keep = ", keep_dims=True" * (len(self.dims) > 1)
        self.lines.add(
            f"{', '.join(names)} = tl.reduce({arguments}, {self.merger(kind, dtypes)}{keep})"
        )
        return names

    def finish(self, sweep: Sweep, partials: list[list[list[str]]]) -> None:
        for at, each in enumerate(sweep.accumulations):
            state, *others = (self.held(partial[at], each.element) for partial in partials)
            if each.kind == "sum" and not self.tiled.loops:  # as in eager, -0.0 sums to +0.0
                others.append(each.reduction.initial(each.element))
            for other in others:
                state = each.reduction.merge(state, other)
            self.names.update(zip(each.result, map(self.value, state), strict=True))

    def define(self, node: ir.Node) -> str:
        if not isinstance(node, ir.Scan):
            return super().define(node)
        tile = f"tl.broadcast_to({self.names[node.operands[0]]}, {self.shape(self.dims)})"
        dim, merger = self.dims.index(self.last), self.merger(node.kind, [node.dtype])
        scanned = self.assign(f"tl.associative_scan({tile}, {dim}, {merger})")
        if carry := self.carries.get(node):
            scanned = self.assign(f"{merger}({carry}, {scanned})")
            is_final = f"{self.arange(self.last)} == {self.blocks[self.last] - 1}"
            neutral = self.value(REDUCTIONS[node.kind].initial(node.operands)[0])
            final = self.assign(f"tl.where({is_final}, {scanned}, {neutral})")
            self.lines.add(f"{carry} = tl.reduce({final}, {dim}, {merger}, keep_dims=True)")
        return scanned

    def rows_with_totals(self, number: str) -> None:
        """Walk this program's rows, each held whole, and add up the columns on the way."""
        chunk, rows = self.kernel.parallel
        self.open(chunk, number)
        sweeps, per_row = order_sweeps(self.kernel)
        totals = sweeps[-1].totals
        body, _ = self.cut()
        columns = self.tile(body, "0")
        roots = [root for sweep in (*sweeps, per_row) for root in sweep.roots]
        self.hoist(roots, [rows, self.last])
        with self.inside(columns):
            for node in self.invariants(roots, [rows]):
                if isinstance(node, ir.Load) and self.tiled.preloads:
                    self.value(node)
        sums = [self.filled(ir.const(0, total.value.dtype), self.dims) for total in totals]
        start, length = self.window(rows)
        offset = self.fresh("offset")
        with self.block(self.loop(offset, length, self.blocks[rows])):
            self.open(rows, f"{start} + {offset}")
            row = _Segment(columns.position, columns.mask, columns.width, None, dict(columns.names))
            self.hoist(roots, [self.last])
            if self.tiled.preloads:
                self.preload([*sweeps, per_row], [row])
            with self.inside(row):
                for name, total in zip(sums, totals, strict=True):
                    self.update(
                        [name], [f"{name} + {self.value(total.value)}"], self.masks.get(rows)
                    )
            for sweep in sweeps:
                self.hoist(sweep.roots, [self.last])
                with self.inside(row):
                    partial = self.in_registers(sweep)
                self.finish(sweep, [partial])
            self.stores(per_row.stores)
        self.masks.pop(rows, None)
        with self.inside(columns):
            for name, total in zip(sums, totals, strict=True):
                if rows in self.dims:
                    (name,) = self.collapse("sum", [total.value.dtype], [name], rows)
                self.store(replace(total, axes=total.axes - {rows}), name)
