"""Dense strides in a given order, or in that of an address."""

from collections.abc import Sequence

from loopfuse.compiler.graph import coordinates
from loopfuse.compiler.index import Index, Sizes, dense_strides


def strides_in_order(shape: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    """Dense, with the dimensions in `order` from the slowest to the fastest."""
    strides = dense_strides([shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


def strides_following(shape: Sequence[Index], model: Index, hints: Sizes) -> tuple[Index, ...]:
    """Dense, and in the order of `model`, an address over `coordinates(shape)`."""

    def step(index: Index) -> int:
        def with_only(count: int) -> int:
            point: Sizes = {axis: count * (axis in index.axes) for axis in model.axes}
            return model.evaluate({**dict.fromkeys(model.all_atoms(), 0), **hints, **point})

        return sum(
            abs(stride.evaluate(hints))
            if (stride := model.stride(axis)) is not None
            else abs(with_only(4) - with_only(0)) // 4
            for axis in index.axes
        )

    steps = list(map(step, coordinates(shape)))
    return strides_in_order(shape, sorted(range(len(shape)), key=lambda d: -steps[d] or -(2**63)))
