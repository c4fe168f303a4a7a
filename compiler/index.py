"""Integer expressions for sizes, strides and positions.

An `Index` is a polynomial with integer coefficients over atoms: size symbols, loop axes,
quotients and remainders. It is always in normal form, so equal polynomials are one object.

A quotient's numerator is never negative where its value is used (elsewhere a mask discards
it), so the printers may use C's truncating division.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

from loopfuse.compiler.interning import Interned


class Atom(metaclass=Interned):
    """A factor of a term. One that `varies` within a kernel lies in [0, greatest]."""

    name: str
    varies: bool = True
    greatest: Index | None = None
    least: int | None = 0
    axes: frozenset[Axis] = frozenset()

    @property
    def index(self) -> Index:
        return Index((((self,), 1),))

    def __repr__(self) -> str:
        return self.name


class Symbol(Atom):
    """A size that the host knows. Its name is the Python expression that computes it."""

    varies = False

    def __init__(self, name: str, least: int | None) -> None:
        self.name, self.least = name, least


class Axis(Atom):
    """A loop variable that runs over [0, extent)."""

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent = name, extent
        self.greatest = extent - 1
        self.axes = frozenset([self])


class Division(Atom):
    """A quotient or, with `is_remainder`, a remainder. Build them with `//` and `%`."""

    def __init__(self, numerator: Index, divisor: Index, is_remainder: bool) -> None:
        self.numerator, self.divisor, self.is_remainder = numerator, divisor, is_remainder
        self.name = self.format(repr, "//")
        self.varies, self.axes = numerator.varies, numerator.axes
        if is_remainder:
            self.greatest = divisor - 1
        elif self.varies and (bounds := numerator.bounds):
            whole = (bounds[1] + 1).divided_exactly(divisor)
            self.greatest = bounds[1] // divisor if whole is None else whole - 1

    def format(self, spell: Callable[[Atom], str], divide: str) -> str:
        left, right = (x.format(spell, divide, True) for x in (self.numerator, self.divisor))
        return f"({left} {'%' if self.is_remainder else divide} {right})"


Monomial = tuple[Atom, ...]
Sizes = Mapping[Atom, int]
"""Values for symbols: the real ones at a launch, or hints, which may only steer speed."""


class Index(metaclass=Interned):
    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.atoms = tuple(dict.fromkeys(atom for monomial, _ in terms for atom in monomial))
        self.varies = any(atom.varies for atom in self.atoms)
        self.axes: frozenset[Axis] = frozenset().union(*(atom.axes for atom in self.atoms))
        self.constant: int | None = None if self.atoms else sum(c for _, c in terms)

    def __add__(self, other: Index | int) -> Index:
        return _collect((*self.terms, *as_index(other).terms))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return Index(tuple((monomial, -c) for monomial, c in self.terms))

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __mul__(self, other: Index | int) -> Index:
        return _collect(
            (tuple(sorted(a + b, key=_atom_order)) if a and b else a or b, c * d)
            for a, c in self.terms
            for b, d in as_index(other).terms
        )

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _divmod(self, as_index(divisor))[0]

    def __mod__(self, divisor: Index | int) -> Index:
        return _divmod(self, as_index(divisor))[1]

    def ceil_div(self, divisor: int) -> Index:
        return (self + (divisor - 1)) // divisor

    def divided_exactly(self, divisor: Index) -> Index | None:
        """The polynomial quotient, if the division leaves nothing over."""
        if divisor is ZERO:
            return None
        quotient, rest = ZERO, self
        lead, lead_coefficient = divisor.terms[0]
        while rest is not ZERO:
            monomial, coefficient = rest.terms[0]
            factors = list(monomial)
            for atom in lead:
                if atom not in factors:
                    return None
                factors.remove(atom)
            if coefficient % lead_coefficient:
                return None
            term = Index(((tuple(factors), coefficient // lead_coefficient),))
            quotient, rest = quotient + term, rest - term * divisor
        return quotient

    @cached_property
    def strides(self) -> dict[Monomial, Index]:
        """The size that multiplies each varying part. The key `()` holds the offset."""
        parts: dict[Monomial, list[tuple[Monomial, int]]] = {}
        for monomial, coefficient in self.terms:
            sizes = tuple(atom for atom in monomial if not atom.varies)
            varying = tuple(atom for atom in monomial if atom.varies)
            parts.setdefault(varying, []).append((sizes, coefficient))
        return {varying: _collect(terms) for varying, terms in parts.items()}

    @property
    def offset(self) -> Index:
        return self.strides.get((), ZERO)

    def stride(self, axis: Axis) -> Index | None:
        """The change for one step along `axis`, or None if it is not the same everywhere."""
        for part in self.strides:
            if part != (axis,) and any(axis in atom.axes for atom in part):
                return None
        return self.strides.get((axis,), ZERO)

    @cached_property
    def bounds(self) -> tuple[Index, Index] | None:
        """The least and greatest value over all loop iterations, as sizes."""
        low = high = self.offset
        for part, stride in self.strides.items():
            if not part:
                continue
            reach = stride
            for atom in part:
                if atom.greatest is None:
                    return None
                reach *= atom.greatest
            if stride.is_nonnegative:
                high += reach
            elif (-stride).is_nonnegative:
                low += reach
            else:
                return None
        return low, high

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether `self >= 0` is provable. False means unknown."""
        if self.constant is not None:
            return self.constant >= 0
        if self.varies:
            return self.bounds is not None and self.bounds[0].is_nonnegative
        # Measure each atom from its least value: then no negative coefficient may remain.
        shifted = ZERO
        for monomial, coefficient in self.terms:
            term = as_index(coefficient)
            for atom in monomial:
                if atom.least is None:
                    return False
                term *= atom.index + atom.least
            shifted += term
        return all(coefficient >= 0 for _, coefficient in shifted.terms)

    def is_below(self, limit: Index | int) -> bool:
        """Whether `self < limit` is provable."""
        return (as_index(limit) - self - 1).is_nonnegative

    @cached_property
    def divisions(self) -> int:
        """How many a loop would carry out, if it shared none."""
        atoms = (atom for atom in self.atoms if isinstance(atom, Division) and atom.varies)
        return sum(1 + atom.numerator.divisions for atom in atoms)

    def all_atoms(self) -> Iterator[Atom]:
        """The atoms of this index, and those inside its divisions."""
        for atom in self.atoms:
            yield atom
            if isinstance(atom, Division):
                yield from atom.numerator.all_atoms()
                yield from atom.divisor.all_atoms()

    def substitute(self, values: Mapping[Atom, Index]) -> Index:
        """Replace atoms, all at once."""
        changed: dict[Atom, Index] = {}
        for atom in self.atoms:
            if atom in values:
                changed[atom] = values[atom]
            elif isinstance(atom, Division):
                numerator = atom.numerator.substitute(values)
                if numerator is not atom.numerator:
                    changed[atom] = _divmod(numerator, atom.divisor)[atom.is_remainder]
        if not changed:
            return self
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms:
            term = Index(((tuple(a for a in monomial if a not in changed), coefficient),))
            for atom in monomial:
                if atom in changed:
                    term *= changed[atom]
            terms += term.terms
        return _recombine(_collect(terms))

    def evaluate(self, sizes: Sizes) -> int:
        total = 0
        for monomial, value in self.terms:
            for atom in monomial:
                if isinstance(atom, Division):
                    pair = divmod(atom.numerator.evaluate(sizes), atom.divisor.evaluate(sizes) or 1)
                    value *= pair[atom.is_remainder]
                else:
                    value *= sizes[atom]
            total += value
        return total

    def format(self, spell: Callable[[Atom], str], divide: str = "//", tight: bool = False) -> str:
        """Source text. With `tight`, it is bracketed unless it is a single factor."""
        text = ""
        for monomial, coefficient in self.terms:
            factors = [
                atom.format(spell, divide) if isinstance(atom, Division) else spell(atom)
                for atom in monomial
            ]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join(factors)
        is_factor = self.constant is not None or self is self.atoms[0].index
        return f"({text})" if tight and not is_factor else text or "0"

    def __repr__(self) -> str:
        return self.format(repr)


def _atom_order(atom: Atom) -> tuple[bool, str, int]:
    return atom.varies, atom.name, id(atom)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if len(kept) > 1:  # graded lexicographic order, on which exact division relies
        kept.sort(key=lambda term: (-len(term[0]), [_atom_order(atom) for atom in term[0]]))
    return Index(tuple(kept))


def as_index(value: Index | int) -> Index:
    if isinstance(value, Index):
        return value
    return Index((((), int(value)),) if value else ())


ZERO, ONE = as_index(0), as_index(1)


def product(factors: Iterable[Index]) -> Index:
    result = ONE
    for factor in factors:
        result *= factor
    return result


def volume(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def dot(position: Sequence[Index], strides: Sequence[Index]) -> Index:
    pairs = zip(position, strides, strict=True)
    return _recombine(_collect(term for i, stride in pairs for term in (i * stride).terms))


def dense_strides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def flatten(position: Sequence[Index], shape: Sequence[Index]) -> Index:
    return dot(position, dense_strides(shape))


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for a `flat` that is in range."""
    position = []
    for size in reversed(shape[1:]):
        position.append(flat % size)
        flat //= size
    return (flat, *reversed(position)) if shape else ()


def _separate(value: Index, divisor: Index) -> tuple[Index, Index]:
    """(whole, rest) with `value == whole*divisor + rest`; `rest >= 0` unless whole is 0."""
    whole = ZERO
    for part, stride in value.strides.items():
        if part and (multiple := stride.divided_exactly(divisor)) is not None:
            whole += multiple * Index(((part, 1),))
    offset = value.offset
    carries = [offset.divided_exactly(divisor), ZERO]
    if offset.constant is not None and divisor.constant:
        carries.insert(0, as_index(offset.constant // divisor.constant))
    elif (next_multiple := (offset + 1).divided_exactly(divisor)) is not None:
        carries.insert(0, next_multiple - 1)
    for carry in carries:
        if carry is not None and (rest := value - (whole + carry) * divisor).is_nonnegative:
            return whole + carry, rest
    return ZERO, value


@lru_cache(maxsize=4096)
def _divmod(value: Index, divisor: Index) -> tuple[Index, Index]:
    if value.constant is not None and divisor.constant:
        quotient, remainder = divmod(value.constant, divisor.constant)
        return as_index(quotient), as_index(remainder)
    if divisor is ONE:
        return value, ZERO
    whole, rest = _separate(value, divisor)
    if rest is ZERO or (rest.is_nonnegative and rest.is_below(divisor)):
        return whole, rest
    # (g*a + b) / (g*k) is a / k when 0 <= b < g.
    for part, factor in rest.strides.items():
        smaller = divisor.divided_exactly(factor)
        if part and smaller not in (None, ONE) and ONE.is_below(factor):
            assert smaller is not None
            high, low = _separate(rest, factor)
            if high is not ZERO and low.is_below(factor):
                return whole + high // smaller, high % smaller * factor + low
    plain = Division(rest, divisor, False).index, Division(rest, divisor, True).index
    inner = rest.atoms[0] if rest.atoms else None
    if isinstance(inner, Division) and rest is inner.index:
        if not inner.is_remainder:
            return whole + inner.numerator // (inner.divisor * divisor), plain[1]
        if (ratio := inner.divisor.divided_exactly(divisor)) is not None:
            return whole + inner.numerator // divisor % ratio, inner.numerator % divisor
    return whole + plain[0], plain[1]


def _recombine(value: Index) -> Index:
    """Join digits: x%m + m*(x//m) is x, and x%m + m*(x//m%n) is x%(m*n)."""
    for part, stride in value.strides.items():
        low = part[0] if len(part) == 1 else None
        if not (isinstance(low, Division) and low.is_remainder):
            continue
        above = low.numerator // low.divisor
        for other, other_stride in value.strides.items():
            high = other[0] if len(other) == 1 else None
            if not isinstance(high, Division) or other_stride is not stride * low.divisor:
                continue
            if high.index is above:
                joined = low.numerator
            elif high.is_remainder and high.numerator is above:
                joined = low.numerator % (low.divisor * high.divisor)
            else:
                continue
            return _recombine(value + (joined - low.index) * stride - high.index * other_stride)
    return value
