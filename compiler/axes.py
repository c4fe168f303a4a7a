"""Reordering and joining a kernel's axes."""

from collections.abc import Mapping, Sequence

from loopfuse.compiler.accesses import memory_order
from loopfuse.compiler.index import ZERO, Atom, Axis, Division, Index, Sizes, unflatten, volume
from loopfuse.compiler.kernel import Kernel


def normalised(kernel: Kernel, hints: Sizes) -> Kernel:
    """Order the axes as memory runs, join those that are contiguous, and name them afresh."""
    # A scatter keeps its order, so that the last of several writes to one element wins.
    keeps_order = kernel.stores[0].is_scatter and not kernel.stores[0].merges
    moves: dict[Atom, Index] = {}
    nests: list[list[Axis]] = []
    for prefix, axes in (("x", kernel.parallel), ("r", kernel.inner)):
        runs: list[list[Axis]] = []
        for axis in axes if keeps_order else memory_order(axes, kernel.accesses, hints):
            if runs and all(is_contiguous(index, runs[-1][-1], axis) for index in kernel.indices):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        nests.append([Axis(f"{prefix}{at}", volume(run)) for at, run in enumerate(runs)])
        for run, joined in zip(runs, nests[-1], strict=True):
            moves.update(dict.fromkeys(run[:-1], ZERO))
            moves[run[-1]] = joined.index
    return kernel.with_axes(nests[0], nests[1], moves)


def is_contiguous(index: Index, outer: Axis, inner: Axis) -> bool:
    """Whether `index` depends on the two axes only through `outer*extent(inner) + inner`."""
    divided = (atom.numerator for atom in index.atoms if isinstance(atom, Division))
    # Not through lookups, whose own indices are checked too.
    if any(atom in (outer, inner) for each in divided for atom in each.all_atoms()):
        return False
    if any(len(part) > 1 and (outer in part or inner in part) for part in index.strides):
        return False
    step = index.strides.get((inner,), ZERO)
    return index.strides.get((outer,), ZERO) is step * inner.extent


def joined_axes(groups: Mapping[str, Sequence[Axis]]) -> tuple[list[Axis], dict[Atom, Index]]:
    """One axis for each named group, and the old axes as its digits."""
    joined = [Axis(name, volume(axes)) for name, axes in groups.items()]
    moves: dict[Atom, Index] = {}
    for flat, axes in zip(joined, groups.values(), strict=True):
        moves.update(zip(axes, unflatten(flat.index, [axis.extent for axis in axes]), strict=True))
    return joined, moves


def flattened(kernel: Kernel, axes: Sequence[Axis], name: str) -> Kernel:
    """Replace some parallel axes, or some inner ones, by one. Addresses divide where they must."""
    if len(axes) < 2:
        return kernel
    (flat,), moves = joined_axes({name: axes})
    parallel, inner = (
        [flat if axis is axes[-1] else axis for axis in nest if axis not in axes[:-1]]
        for nest in (kernel.parallel, kernel.inner)
    )
    return kernel.with_axes(parallel, inner, moves)
