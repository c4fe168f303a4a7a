"""From a kernel and a choice to the tiled kernels that carry it out."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from loopfuse.compiler import ir
from loopfuse.compiler.axes import flattened
from loopfuse.compiler.index import Axis, Sizes, volume
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.prices import Prices
from loopfuse.compiler.single_pass import single_pass
from loopfuse.compiler.split import separate_columns, split_rows, total_columns
from loopfuse.compiler.triton import products
from loopfuse.compiler.triton import profile as facts
from loopfuse.compiler.triton.choose import PEELED_WIDTH, choose
from loopfuse.compiler.triton.tiling import Card, Choice, Strategy, Tiled
from loopfuse.compiler.unroll import unrolled

PRICES = Prices(
    launch=8 << 20,
    operation=0.1,
    free_work=4,
    longest_run=8,
    pieces=4,
    max_matmuls=3,
    bundled_kernels=64,
    bundles_totals=True,
    bundles_temporaries=True,
)

PRELOADED_BYTES = 160
"""What one thread may load ahead of its first reduction."""


class Scheduler:
    """Remembers each rewrite, so that a new size of a known kernel costs only arithmetic."""

    def __init__(self, card: Card, for_any_size: bool = False) -> None:
        """With `for_any_size`, the sizes steer only the speed of what it returns."""
        self.card, self._for_any_size = card, for_any_size
        self._rewrites: dict[Hashable, object] = {}

    def _once[T](self, key: Hashable, rewrite: Callable[[], T]) -> T:
        if key not in self._rewrites:
            self._rewrites[key] = rewrite()
        return self._rewrites[key]  # type: ignore[return-value]

    def _joined(self, kernel: Kernel, axes: tuple[Axis, ...], name: str) -> Kernel:
        return self._once((kernel, axes), lambda: flattened(kernel, axes, name))

    def default(self, kernel: Kernel, sizes: Sizes, may_split: bool = True) -> list[Tiled]:
        profile = facts.profile(kernel, sizes)
        if self._for_any_size and profile.can_unroll:
            short = facts.short_axis(kernel, sizes)
            profile = replace(profile, can_unroll=bool(short and short.extent.constant))
        choice = choose(profile, self.card, may_split)
        if self._for_any_size and choice.strategy.holds_rows and not volume(kernel.inner).constant:
            other = Strategy.LOOPED if choice.strategy is Strategy.PERSISTENT else Strategy.SEPARATE
            choice = replace(choice, strategy=other)
        return self.realise(kernel, choice, sizes)

    def realise(self, kernel: Kernel, choice: Choice, sizes: Sizes) -> list[Tiled]:
        strategy = choice.strategy
        if strategy is Strategy.PRODUCT:
            matrices = self._once((kernel, strategy), lambda: products.in_matrix_form(kernel))
            return [products.tiled(matrices, choice, sizes)]
        if strategy is Strategy.SEPARATE:
            parts = self._once((kernel, strategy), lambda: separate_columns(kernel, sizes))
            return [tiled for part in parts for tiled in self.default(part, sizes)]
        if strategy is Strategy.UNROLLED:
            short = facts.short_axis(kernel, sizes)
            assert short
            steps = short.extent.evaluate(sizes)
            flat = self._once((kernel, short, steps), lambda: unrolled(kernel, short, steps))
            return self.default(flat, sizes)
        if not kernel.inner:
            return [self._pointwise(kernel, choice, sizes)]
        rows = self._joined(kernel, kernel.parallel, "xs")
        rows = self._joined(rows, rows.inner, "rs")
        if strategy in (Strategy.LOOPED, Strategy.SPLIT):
            rows = self._once((rows, "single pass"), lambda: single_pass(rows))
        parts, key = [rows], (rows, choice)
        if strategy is Strategy.SPLIT:
            parts = self._once(key, lambda: split_rows(rows, choice.chunks, choice.width, sizes))
        elif strategy is Strategy.TOTALS:
            parts = self._once(key, lambda: total_columns(rows, choice.chunks, choice.rows))
        tiled = []
        for part in parts:
            if part is rows or part.window:
                tiled.append(self._reduction(part, choice, sizes))
            else:
                tiled += self.default(part, sizes, may_split=False)
        return tiled

    def _pointwise(self, kernel: Kernel, choice: Choice, sizes: Sizes) -> Tiled:
        tall: Axis | None = None
        if choice.strategy is Strategy.FLAT:
            kernel = self._joined(kernel, kernel.axes, "xs")
        elif choice.strategy is Strategy.ROWS:
            kernel = self._joined(kernel, kernel.axes[:-1], "ys")
            tall = kernel.axes[0]
        else:
            tall = facts.crosswise_axis(kernel, sizes)
            kernel = self._joined(kernel, tuple(a for a in kernel.axes[:-1] if a is not tall), "zs")
        blocks = [choice.rows if axis is tall else 1 for axis in kernel.axes]
        blocks[-1:] = [choice.width] * bool(blocks)
        return self._tiled(kernel, tuple(blocks), choice, sizes)

    def _reduction(self, kernel: Kernel, choice: Choice, sizes: Sizes) -> Tiled:
        chunk = kernel.window.chunk if kernel.window else None
        blocks = [1 if axis is chunk else choice.rows for axis in kernel.parallel]
        return self._tiled(kernel, (*blocks, choice.width), choice, sizes)

    def _tiled(
        self, kernel: Kernel, blocks: tuple[int, ...], choice: Choice, sizes: Sizes
    ) -> Tiled:
        lanes, peeled = facts.lanes_of(kernel, sizes), None
        if blocks and max(blocks[:-1], default=1) == 1 and not (kernel.has_scan or kernel.totals):
            last = kernel.axes[-1]
            is_long = last.extent.evaluate(sizes) >= min(PEELED_WIDTH, 2 * blocks[-1])
            if is_long and blocks[-1] >= lanes and not facts.is_aligned(kernel, last, lanes, sizes):
                peeled = facts.row_start(kernel, last, sizes)

        loads = [n for n in kernel.nodes if isinstance(n, ir.Load) and n.axes & set(kernel.inner)]
        tile_bytes = choice.rows * choice.width * sum(node.dtype.itemsize for node in loads)
        return Tiled(
            kernel,
            blocks,
            choice.warps,
            lanes,
            loops=choice.strategy in (Strategy.LOOPED, Strategy.SPLIT),
            is_exact=any(axis.extent.evaluate(sizes) == choice.width for axis in kernel.inner),
            stages=min(choice.stages, 1 + self.card.shared_bytes // max(tile_bytes, 1)),
            preloads=tile_bytes <= PRELOADED_BYTES * choice.warps * self.card.warp_size,
            peeled=peeled,
            is_wide=facts.needs_64_bits(kernel, sizes),
        )
