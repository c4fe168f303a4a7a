"""What the two printers share: indented lines, and names for the nodes that are in scope."""

import itertools
import re
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.index import Atom, Axis
from loopfuse.compiler.kernel import Kernel, Store
from loopfuse.compiler.traversal import walk


class Lines:
    def __init__(self, indent: str) -> None:
        self._indent, self._depth = indent, 0
        self._lines: list[str] = []

    def add(self, line: str) -> None:
        self._lines.append(self._indent * self._depth + line if line else "")

    @contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.add(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.add(closing)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


class KernelWriter(ABC):
    """Names arguments by position, so that equal kernels print the same text.

    If it `is_for_people`, they keep the names that they have in the graph.
    """

    def __init__(self, kernel: Kernel, indent: str, is_for_people: bool) -> None:
        self.kernel, self.is_for_people = kernel, is_for_people
        self.lines = Lines(indent)
        self.pointers: dict[Buffer, str] = {}
        for at, buffer in enumerate(kernel.buffers):
            name = f"{'out' if buffer in kernel.written else 'in'}{at}"
            is_free = is_for_people and buffer.name not in self.pointers.values()
            self.pointers[buffer] = buffer.name if is_free else name
        self.atoms: dict[Atom, str] = {axis: axis.name for axis in kernel.axes}
        self.params = {param: f"p{at}" for at, param in enumerate(kernel.params)}
        self.names: ChainMap[ir.Node, str] = ChainMap()
        self._serial = itertools.count()

    def fresh(self, prefix: str = "t") -> str:
        return f"{prefix}{next(self._serial)}"

    def prefix(self, node: ir.Node) -> str:
        """For the variable that holds `node`."""
        if self.is_for_people and isinstance(node, ir.Op | ir.Load):
            return f"{node.name if isinstance(node, ir.Op) else 'load'}_"
        return "t"

    @abstractmethod
    def define(self, node: ir.Node) -> str:
        """Print `node`, whose operands are in scope, and return how to refer to it."""

    def value(self, root: ir.Node) -> str:
        for node in walk([root], self.names):
            # A loop prints its own body, and names all of its results.
            if (root.in_loop or not node.in_loop) and node not in self.names:
                self.names[node] = self.define(node)
        return self.names[root]

    def held(self, names: Sequence[str], like: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
        """Nodes that stand for variables of the generated code."""
        nodes = tuple(ir.Variable(self.fresh("held"), node.dtype, frozenset()) for node in like)
        self.names.update(zip(nodes, names, strict=True))
        return nodes

    def stored_value(self, store: Store) -> str:
        """The value, after what the address looks up is in scope too."""
        for root in store.roots:
            self.value(root)
        return self.names[store.value]

    def invariants(self, roots: Iterable[ir.Node], unopened: Collection[Axis]) -> list[ir.Node]:
        """The nodes under `roots` that can be computed before the loops over `unopened`."""
        blocked: set[ir.Node] = set()
        free = []
        for node in walk(roots, self.names):
            if (
                isinstance(node, ir.Variable)
                or not node.axes.isdisjoint(unopened)
                or not blocked.isdisjoint(node.operands)
            ):
                blocked.add(node)
            elif not node.in_loop:
                free.append(node)
        return free

    def hoist(self, roots: Iterable[ir.Node], unopened: Collection[Axis]) -> None:
        for node in self.invariants(roots, unopened):
            self.value(node)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.names
        self.names = outer.new_child()
        yield
        self.names = outer

    @contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        with self.lines.block(opening, closing), self.scope():
            yield


def kernel_name(kernel: Kernel) -> str:
    """The name that a profiler shows: the first few operators that the kernel computes."""
    operators = dict.fromkeys(
        re.sub(r"[^a-z0-9]+", "_", o.operator).strip("_") for o in kernel.origins
    )
    return "_".join(["loopfuse", *list(operators)[:4]])
