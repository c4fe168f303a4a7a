"""The index simplifier and the rules that fold nodes, against brute force."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import Axis, Symbol, as_index, flatten, unflatten
from loopfuse.compiler.narrow import in_32_bits, narrowed
from loopfuse.compiler.traversal import Rewriter

N = Symbol("n", 2)
AXES = Axis("i", as_index(6)), Axis("j", N.index), Axis("k", as_index(4))


def expression(rng, depth):
    """A random non-negative index, and a plain function that computes it."""
    if not depth:
        atom = rng.choice(AXES)
        return atom.index, lambda values: values[atom]
    left, compute = expression(rng, depth - 1)
    size = rng.choice([as_index(rng.choice([2, 3, 4, 6, 12])), N.index, N.index * 2])
    kind = rng.choice("+*/%")
    if kind == "+":
        right, other = expression(rng, depth - 1)
        return left * size + right, lambda v: compute(v) * size.evaluate(v) + other(v)
    if kind == "*":
        return left * 2 + size, lambda v: compute(v) * 2 + size.evaluate(v)
    if kind == "/":
        return left // size, lambda v: compute(v) // size.evaluate(v)
    return left % size, lambda v: compute(v) % size.evaluate(v)


def points():
    for n in (2, 3, 5):
        for point in itertools.product(range(6), range(n), range(4)):
            yield {N: n, **dict(zip(AXES, point, strict=True))}


indices = st.builds(expression, st.randoms(), st.integers(1, 4))
repeatable = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@repeatable
@given(indices)
def test_values_and_bounds(pair):
    index, compute = pair
    low, high = index.bounds or (index, index)
    for values in points():
        assert index.evaluate(values) == compute(values), index
        assert low.evaluate(values) <= compute(values) <= high.evaluate(values), index


@repeatable
@given(indices, st.sampled_from([0, 1, 2]), st.integers(0, 1))
def test_substitution(pair, which, shift):
    (index, compute), axis = pair, AXES[which]
    moved = axis.extent - 1 - axis.index if shift else AXES[0].index % 2
    for values in points():
        assert index.substitute({axis: moved}).evaluate(values) == compute(
            values | {axis: moved.evaluate(values)}
        )


COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
FOLDS = COMPARISONS | {
    "below": lambda x, y: 0 <= x < y,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "minimum": min,
    "maximum": max,
}


def value_of(node, values):
    for atom in (
        a for index in node.indices for a in index.all_atoms() if isinstance(a, ir.Lookup)
    ):
        values = values | {atom: value_of(atom.node, values)}
    match node:
        case ir.Const():
            return node.value
        case ir.Param() | ir.Variable():
            return values[node]
        case ir.Position():
            return node.index.evaluate(values)
        case ir.Negative():
            return node.index.evaluate(values) < 0
    function = (FOLDS | LOGIC | {"cast": int})[node.name]
    return node.dtype.round(function(*(value_of(operand, values) for operand in node.operands)))


@repeatable
@given(indices, indices, st.sampled_from(list(FOLDS)), st.integers(-9, 9))
def test_arithmetic_on_positions_folds_to_the_same_values(left, right, name, offset):
    node = ir.apply(name, ir.position(left[0] + offset), ir.position(right[0]))
    for values in points():
        assert value_of(node, values) == FOLDS[name](left[1](values) + offset, right[1](values))


@repeatable
@given(
    indices,
    st.sampled_from(list(COMPARISONS)),
    st.integers(-3, 40) | st.integers(-(2**63), 2**63 - 1),
    st.booleans(),
)
def test_comparisons_with_data_narrow_to_the_same_values(pair, name, number, is_reversed):
    data = ir.Param("data", DType.I64)
    sides = (ir.position(pair[0]), data)[:: -1 if is_reversed else 1]
    node = ir.apply(name, *sides)
    for values in (each | {data: number} for each in points()):
        assert value_of(narrowed(node, AXES[2]), values) == value_of(node, values)


def test_logic_folds_to_the_same_values():
    a, b = (ir.Param(name, DType.BOOL) for name in "ab")
    terms = [a, b, ~a, ir.TRUE, ir.FALSE]
    for x, y, z, *bits in itertools.product(terms, terms, terms, (False, True), (False, True)):
        values = dict(zip((a, b), bits, strict=True))
        p, q, r = (value_of(term, values) for term in (x, y, z))
        assert value_of(ir.where(x, y, z), values) == (q if p else r)
        assert value_of(~(x & y) | ~z, values) == (not (p and q) or not r)


def test_a_reshape_and_its_inverse_cancel():
    shape = [axis.extent for axis in AXES]
    flat = Axis("flat", shape[0] * shape[1] * shape[2]).index
    assert flatten(unflatten(flat, shape), shape) is flat
    position = tuple(axis.index for axis in AXES)
    assert unflatten(flatten(position, shape), shape) == position


EDGES = st.sampled_from([-(2**31), -(2**31) + 1, -50, -1, 0, 1, 49, 2**31 - 2, 2**31 - 1])


@repeatable
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "sub", "minimum", "maximum"]), EDGES | st.just(2**31)),
        max_size=4,
    ),
    EDGES,
)
def test_arithmetic_is_narrowed_only_where_it_cannot_wrap(steps, number):
    node = ir.cast(data := ir.Variable("data", DType.I32, frozenset(AXES)), DType.I64)
    for name, constant in steps:
        node = ir.apply(name, node, constant)
    assert value_of(Rewriter(then=in_32_bits)(node), {data: number}) == value_of(
        node, {data: number}
    )
