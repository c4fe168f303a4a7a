"""Walking and rewriting node DAGs. Nothing here recurses, so depth is no limit."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from loopfuse.compiler import ir
from loopfuse.compiler.index import Atom, Axis, Index
from loopfuse.compiler.ir import Node
from loopfuse.compiler.ops import OPERATORS


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Each node once, after its operands. Nodes in `known` are neither listed nor entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_finished = stack.pop()
        if is_finished:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order


def loads(roots: Iterable[Node]) -> list[ir.Load]:
    return [node for node in walk(roots) if isinstance(node, ir.Load)]


def cost(nodes: Iterable[Node]) -> int:
    """The work of evaluating each of `nodes` once, in vector additions."""
    return sum(map(_cost, nodes))


def _cost(node: Node) -> int:
    if isinstance(node, ir.Loop):
        return node.trips * cost(each for each in walk(node.operands) if each.in_loop)
    if isinstance(node, ir.Op):
        return OPERATORS[node.name].cost
    return not isinstance(node, ir.Const | ir.Param | ir.Variable)


class Rewriter:
    """Rebuilds nodes bottom-up, folding as it goes, and remembers what it has done.

    `axes` are substituted in every index. Nodes in `replace` are swapped whole. `then` sees each
    other node after its operands were rebuilt, and returns it or a substitute.
    """

    def __init__(
        self,
        axes: Mapping[Atom, Index] | None = None,
        replace: Mapping[Node, Node] | None = None,
        then: Callable[[Node], Node] | None = None,
    ) -> None:
        self._atoms = dict(axes or {})
        self._done = dict(replace or {})
        self._then = then

    def __call__(self, root: Node) -> Node:
        for node in walk([root], self._done):
            rebuilt = self._rebuild(node, [self._done[operand] for operand in node.operands])
            # A node that folded away has left one that `then` has already seen.
            is_new = type(rebuilt) is type(node)
            self._done[node] = self._then(rebuilt) if self._then and is_new else rebuilt
        return self._done[root]

    def index(self, index: Index) -> Index:
        for atom in index.all_atoms():
            if isinstance(atom, ir.Lookup) and atom not in self._atoms:
                self._atoms[atom] = ir.lookup(self(atom.node), atom.bound)
        return index.substitute(self._atoms)

    def axes(self, axes: Iterable[Axis]) -> frozenset[Axis]:
        return frozenset().union(*(self.index(axis.index).axes for axis in axes))

    def _rebuild(self, node: Node, operands: Sequence[Node]) -> Node:
        match node:
            case ir.Op() if tuple(operands) == node.operands:
                return node
            case ir.Op(name="where"):
                return ir.where(*operands)
            case ir.Op(name="cast"):
                return ir.cast(operands[0], node.dtype)
            case ir.Op(name="bitcast"):
                return ir.bitcast(operands[0], node.dtype)
            case ir.Op(name="pack"):
                return ir.pack(node.dtype, *operands)
            case ir.Op(name="part0" | "part1"):
                return ir.unpack(operands[0])[node.name == "part1"]
            case ir.Op():
                return ir.apply(node.name, *operands)
            case ir.Load():
                mask = ir.TRUE if node.mask is ir.TRUE else operands[0]
                return ir.load(node.buffer, tuple(map(self.index, node.indices)), mask)
            case ir.Position():
                return ir.position(self.index(node.index), node.dtype)
            case ir.Negative():
                return ir.less(self.index(node.index), 0)
            case ir.Require():
                return ir.require(operands[0], operands[1], node.fault)
            case ir.Reduce():
                return ir.Reduce(node.kind, tuple(operands), self.axes(node.over), node.part)
            case ir.Carried():
                return ir.Carried(node.name, node.dtype, self.axes(node.axes))
            case ir.Loop():
                return _closed(operands, node.trips, node.part)
            case ir.Scan():
                (axis,) = self.index(node.axis.index).axes
                return ir.Scan(node.kind, operands[0], axis)
        return node


def guarded(node: Node, mask: Node) -> Node:
    """One node, made to read nothing and raise nothing where `mask` is false."""
    if isinstance(node, ir.Load):
        return ir.load(node.buffer, node.indices, node.mask & mask)
    if isinstance(node, ir.Require):
        return ir.require(node.value, node.condition | ~mask, node.fault)
    if isinstance(node, ir.Loop):
        return _closed(
            [*node.state, *node.initial, node.condition & mask, *node.updated],
            node.trips,
            node.part,
        )
    return node


_loop_serial = itertools.count()


def loop(
    initial: Sequence[Node],
    step: Callable[..., tuple[Node, Sequence[Node]]],
    trips: int,
    part: int = 0,
) -> Node:
    """An `ir.Loop`. `step(*state)` gives whether to go on, and the next state."""
    name = f"loop{next(_loop_serial)}"
    state = [ir.Carried(f"{name}_{at}", x.dtype, x.axes) for at, x in enumerate(initial)]
    condition, updated = step(*state)
    return _closed([*state, *initial, condition, *updated], trips, part)


def _closed(operands: Sequence[Node], trips: int, part: int) -> Node:
    """A loop from its operands, each field of whose state has the axes of all that it takes in."""
    count = len(operands) // 3
    while True:
        state, initial = tuple(operands[:count]), tuple(operands[count : 2 * count])
        condition, updated = operands[2 * count], tuple(operands[-count:])
        wider: dict[Node, Node] = {}
        for field, first, later in zip(state, initial, updated, strict=True):
            assert isinstance(field, ir.Carried) and first.dtype is later.dtype
            if not field.axes >= (axes := first.axes | later.axes | condition.axes):
                wider[field] = ir.Carried(field.name, field.dtype, field.axes | axes)
        if not wider:
            return ir.Loop(state, initial, condition, updated, trips, part)
        operands = list(map(Rewriter(replace=wider), operands))


def walks_rows(nodes: Iterable[Node]) -> bool:
    """Whether a loop's trips are shared along some axis, as a bag's are along its rows."""
    return any(isinstance(node, ir.Loop) and node.axes - node.condition.axes for node in nodes)
