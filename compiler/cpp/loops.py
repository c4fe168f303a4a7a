"""Loops over a kernel's axes as C++, and the forms that need no reduction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from loopfuse.compiler import ir
from loopfuse.compiler.cpp.expressions import VectorWriter
from loopfuse.compiler.cpp.rows import branches, interior, pieces
from loopfuse.compiler.cpp.schedule import Scheduled
from loopfuse.compiler.cpp.vectors import is_transposed
from loopfuse.compiler.index import ONE, Axis, Sizes
from loopfuse.compiler.sweeps import Sweep
from loopfuse.compiler.traversal import loads

TRANSPOSE_BLOCK = 16
"""Rows written side by side: a cache line of each source row, and few enough to prefetch."""

Bounds = tuple[str, str]


class LoopWriter(VectorWriter):
    def __init__(self, scheduled: Scheduled, hints: Sizes, is_for_people: bool) -> None:
        super().__init__(scheduled, is_for_people)
        self.hints = hints

    def bounds(self, axis: Axis) -> Bounds:
        window, extent = self.kernel.window, self.index(axis.extent)
        if window and axis is window.axis:
            start = self.index(window.start)
            return start, f"lf::least<i64>({self.index(window.start + window.length)}, {extent})"
        if axis in self.kernel.inner:
            return "0", extent
        at = self.kernel.parallel.index(axis)
        return f"box{at}.start", f"box{at}.stop"

    @contextmanager
    def loop(self, axis: Axis, bounds: Bounds) -> Iterator[None]:
        with self.block(f"for (i64 {axis} = {bounds[0]}; {axis} < {bounds[1]}; ++{axis}) {{", "}"):
            yield

    @contextmanager
    def blocks(self, bounds: Bounds, length: int | str) -> Iterator[Bounds]:
        start, stop = self.fresh("start"), self.fresh("stop")
        with self.block(
            f"for (i64 {start} = {bounds[0]}; {start} < {bounds[1]}; {start} += {length}) {{", "}"
        ):
            self.lines.add(f"i64 {stop} = lf::least<i64>({start} + {length}, {bounds[1]});")
            yield start, stop

    @contextmanager
    def vectors(self, bounds: Sequence[str], slots: int = 1) -> Iterator[None]:
        step = f"[&](i64 {self.vector}, auto count, int slot) LF_LAMBDA {{"
        with self.block(f"lf::sweep<{self.lanes}, {slots}>({', '.join(bounds)}, {step}", "});"):
            yield

    def vector_loop(
        self, sweep: Sweep, bounds: Bounds, step: Callable[[Sweep], None], slots: int = 1
    ) -> None:
        assert self.vector
        if found := branches(sweep, self.vector):
            test, *sides = found
            openings = f"if (lf::any({self.value(test)})) {{", "else {"
            for opening, side in zip(openings, sides, strict=True):
                with self.block(opening, "}"):
                    self.hoist(side.roots, [self.vector])
                    self.vector_loop(side, bounds, step, slots)
            return
        for piece in pieces(sweep, self.vector, self.lanes, self.hints):
            start, stop = bounds
            if piece.start is not None:
                start = f"lf::most<i64>({start}, {self.index(piece.start)})"
            if piece.stop is not None:
                stop = f"lf::least<i64>({stop}, {self.index(piece.stop)})"
            inside = interior(piece, self.vector, self.lanes, self.hints)
            if inside is None:
                with self.vectors((start, stop), slots):
                    step(piece.sweep)
                continue
            first, last = start, stop
            for cut in inside.starts:
                first = f"lf::most<i64>({first}, {self.index(cut)})"
            for cut in inside.stops:
                last = f"lf::least<i64>({last}, {self.index(cut)})"
            with self.vectors((start, stop, f"{{{first}, {last}}}"), slots):
                with self.block("if constexpr (lf::same<decltype(count), lf::Whole>) {"):
                    step(inside.sweep)
                with self.block("} else {", "}"):
                    step(piece.sweep)

    def store_all(self, sweep: Sweep) -> None:
        self.stores([*sweep.stores, *(replace(total, merges="sum") for total in sweep.totals)])

    def pointwise(self, sweep: Sweep) -> None:
        self.store_all(sweep)
        if self.scheduled.fetches_blocks:  # these arrive while the next block is multiplied
            row = self.kernel.parallel[1]
            self.fetch_ahead(sweep, row, row, "({1} - {0})".format(*self.bounds(row)))

    def fetch_ahead(self, sweep: Sweep, row: Axis, axis: Axis, steps: str) -> None:
        """Prefetches each access that has its own line in each `row`, `steps` along `axis`."""
        accesses = [(x.buffer, x.address) for x in loads(sweep.roots) if not x.operands]
        if self.scheduled.streams_from is None:
            accesses += [(store.buffer, store.address) for store in sweep.stores]
        for buffer, address in dict.fromkeys(accesses):
            step = address.stride(axis)
            if buffer.shape and step and row in address.axes and self.stride(address) is ONE:
                ahead = f"{self.index(address)} + {steps} * ({self.index(step)})"
                self.lines.add(
                    f"__builtin_prefetch({self.pointers[buffer.storage]} + ({ahead}), 0, 2);"
                )

    def load_transposed(self, crosswise: Axis, bounds: Bounds, most: int, runs_on: bool) -> None:
        """Names the loads that are contiguous along `crosswise`, for at most `most` steps of it.

        It prefetches further along the vector if the loop `runs_on` there, or else across it.
        """
        vector, lanes, (start, stop) = self.vector, self.lanes, bounds
        assert vector
        for node in self.kernel.nodes:
            if isinstance(node, ir.Load) and is_transposed(node, vector, crosswise):
                tile, stride = self.fresh("tile"), node.address.stride(vector)
                assert stride
                row = self.index(node.address - crosswise.index)
                ahead = self.index(stride * (2 * lanes)) if runs_on else 2 * lanes
                parts = range(0, most, lanes)
                self.lines.add(
                    f"lf::vec<{node.dtype.arithmetic}, {lanes}> {tile}[{len(parts) * lanes}];"
                )
                for at in parts:
                    first = f"{self.pointers[node.buffer.storage]} + ({row}) + {start} + {at}"
                    extents = f"lf::number<{lanes}>(count), {stop} - {start} - {at}, {ahead}"
                    source = f"{first}, {self.index(stride)}"
                    self.lines.add(f"lf::load_transposed({tile} + {at}, {source}, {extents});")
                self.names[node] = self.marked(f"{tile}[{crosswise} - {start}]", True)

    def transposing(self, sweep: Sweep, crosswise: Axis) -> None:
        vector, lanes = self.vector, self.lanes
        assert vector
        is_wide = vector.extent.evaluate(self.hints) > 8 * lanes  # else the next band comes soon
        with (
            self.blocks(self.bounds(crosswise), TRANSPOSE_BLOCK) as band,
            self.vectors(self.bounds(vector)),
        ):
            self.hoist(sweep.roots, [crosswise])
            with self.blocks(band, lanes) as rows:
                self.load_transposed(crosswise, rows, lanes, is_wide)
                with self.loop(crosswise, rows):
                    self.store_all(sweep)
                    if is_wide:
                        self.fetch_ahead(sweep, crosswise, vector, str(3 * lanes))
