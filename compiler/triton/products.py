"""A kernel with dots as a tiled Triton matrix product, whose epilogue works on the accumulators."""

from dataclasses import replace

from loopfuse.compiler import products
from loopfuse.compiler.axes import joined_axes
from loopfuse.compiler.index import Sizes
from loopfuse.compiler.kernel import Kernel
from loopfuse.compiler.triton import profile as facts
from loopfuse.compiler.triton.tiling import Choice, Strategy, Tiled

CHOICES = [
    Choice(Strategy.PRODUCT, rows, width, warps, stages=stages, depth=depth)
    for rows, width, warps, depth, stages in (
        (64, 64, 4, 32, 3),
        (16, 64, 4, 128, 4),
        (32, 32, 4, 128, 4),
        (64, 64, 4, 64, 4),
        (64, 128, 4, 64, 4),
        (128, 128, 4, 64, 3),
        (128, 128, 8, 64, 4),
        (128, 256, 8, 64, 3),
    )
]
"""The first fits any card. Autotuning tries them all."""


def in_matrix_form(kernel: Kernel) -> Kernel:
    """With the axes batch, row and column, and one inner axis."""
    left, right = products.operands_of(products.products_in(kernel.nodes)[0])
    rows = [axis for axis in kernel.parallel if axis not in right.axes]
    columns = [axis for axis in kernel.parallel if axis in right.axes - left.axes]
    batch = [axis for axis in kernel.parallel if axis not in (*rows, *columns)]
    groups = {"batch": batch, "row": rows, "column": columns, "depth": list(kernel.inner)}
    flat, moves = joined_axes(groups)
    moved = kernel.with_axes(flat[:3], flat[3:], moves)
    return replace(moved, stores=tuple(replace(s, axes=frozenset(flat[:3])) for s in moved.stores))


def tiled(kernel: Kernel, choice: Choice, sizes: Sizes) -> Tiled:
    return Tiled(
        kernel,
        (1, choice.rows, choice.width, choice.depth),
        choice.warps,
        lanes=16,
        stages=choice.stages,
        is_wide=facts.needs_64_bits(kernel, sizes),
    )
