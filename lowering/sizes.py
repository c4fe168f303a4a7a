"""PyTorch's symbolic sizes, as indices and as expressions for the host."""

import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from loopfuse.compiler.graph import HostExpression
from loopfuse.compiler.index import ZERO, Atom, Index, Symbol, as_index, product
from loopfuse.lowering.torch_internals import FloorDiv, PythonPrinter

DATA_DEPENDENT_HINT = 4096


class SizeConverter:
    """Whatever is not a polynomial becomes a symbol of its own, which the host evaluates."""

    def __init__(
        self, pinned: Mapping[sympy.Symbol, int], names: Mapping[sympy.Symbol, str]
    ) -> None:
        self._names = names
        self._pinned = {symbol: sympy.Integer(value) for symbol, value in pinned.items()}
        self.hints: dict[Atom, int] = {}
        self._examples: dict[sympy.Symbol, int] = {}
        self._converted: dict[sympy.Expr, Index] = {}
        self._solved: dict[Atom, Index] = {}
        self._guessed: set[Atom] = set()
        self._environment: Any = None

    def declare(self, size: object) -> str | None:
        """The name of the symbol that an input's size is, if it is one."""
        if not isinstance(size, torch.SymInt | torch.SymFloat) or not size.node.expr.is_Symbol:
            return None
        if isinstance(size, torch.SymInt) and (hint := hint_of(size)) is not None:
            self._examples[size.node.expr] = hint
        return as_python(size.node.expr, self._names)

    def index(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, torch.SymInt):
            if self._environment is None:
                self._environment = size.node.shape_env
                self._learn_equalities()
            return self._convert(size.node.expr)
        return as_index(size)

    def indices(self, sizes: Any) -> tuple[Index, ...]:
        return tuple(map(self.index, sizes))

    def scalar(self, value: Any) -> Index | HostExpression | int | float | bool:
        if isinstance(value, torch.SymInt) and not _is_ragged(value):
            index = self.index(value)
            return index if index.constant is None else index.constant
        if value.node.expr.is_Float:
            return float(value.node.expr)
        return HostExpression(
            as_python(value.node.expr, self._names), isinstance(value, torch.SymFloat)
        )

    def is_backed(self, index: Index) -> bool:
        """Whether its hint is the value that tracing saw."""
        return self._guessed.isdisjoint(index.atoms)

    def fits_int32(self, size: int | torch.SymInt) -> bool:
        """Adds a guard where it can. A backward graph may come too late for one."""
        self.index(size)
        if isinstance(size, torch.SymInt) and (self._environment.frozen or not size.node.hint):
            return False
        return bool(size < 2**31)

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression not in self._converted:
            self._converted[expression] = self._polynomial(
                expression.xreplace(self._pinned)
            ).substitute(self._solved)
        return self._converted[expression]

    def _learn_equalities(self) -> None:
        """PyTorch guards on some equalities that it does not solve, such as a chunk's length."""
        for guard in self._environment.guards:
            equation = guard.expr
            if not (
                isinstance(equation, sympy.Eq) and equation.free_symbols <= self._examples.keys()
            ):
                continue
            if not all(side.is_integer for side in equation.args):
                continue
            zero = self._convert(equation.lhs) - self._convert(equation.rhs)
            # Get rid of the most involved atom that stands alone in one term.
            for atom in sorted(zero.atoms, key=lambda atom: -len(atom.name)):
                solutions = (atom.index - zero, atom.index + zero)
                if found := [each for each in solutions if atom not in each.atoms]:
                    solution = {atom: found[0]}
                    self._solved = {a: x.substitute(solution) for a, x in self._solved.items()}
                    self._solved |= solution
                    self._converted.clear()
                    break

    def _polynomial(self, expression: sympy.Expr) -> Index:
        parts = expression.args
        if expression.is_Integer:
            return as_index(int(expression))
        if expression.is_Symbol:
            # Written as a multiple, a size reshapes without any division.
            divisors = [m.args[1] for m in self._environment.divisible if m.args[0] == expression]
            divisors = [divisor.xreplace(self._pinned) for divisor in divisors]
            if divisors := [d for d in divisors if d.is_Integer or d in self._examples]:
                divisor = max(divisors, key=lambda d: (self._hint(d), str(d)))
                factor = self._symbol(divisor) if divisor.is_Symbol else as_index(int(divisor))
                return factor * self._symbol(FloorDiv(expression, divisor))
        elif all(part.is_integer for part in parts):
            if expression.is_Add:
                return sum(map(self._convert, parts), ZERO)
            if expression.is_Mul:
                return product(map(self._convert, parts))
            if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
                return product([self._convert(parts[0])] * int(parts[1]))
            if type(expression).__name__ == "Max":  # PyTorch has a class of its own
                candidates = list(map(self._convert, parts))
                for greatest in candidates:
                    if all((greatest - other).is_nonnegative for other in candidates):
                        return greatest
            if isinstance(expression, FloorDiv):
                quotient = self._convert(parts[0]).divided_exactly(self._convert(parts[1]))
                if quotient is not None:
                    return quotient
        return self._symbol(expression)

    def _symbol(self, expression: sympy.Expr) -> Index:
        bounds = self._environment.bound_sympy(expression)
        least = int(bounds.lower) if bounds.lower.is_Integer else None
        is_backed = expression.free_symbols <= self._examples.keys()
        if is_backed and least is not None and bounds.is_singleton():
            return as_index(least)  # such as min(1, n), which tracing writes as 1 in some results
        symbol = Symbol(as_python(expression, self._names), least)
        self.hints[symbol] = self._hint(expression)
        if not is_backed:
            self._guessed.add(symbol)
        return symbol.index

    def _hint(self, expression: sympy.Expr) -> int:
        examples = {
            symbol: sympy.Integer(self._examples.get(symbol, DATA_DEPENDENT_HINT))
            for symbol in expression.free_symbols
        }
        return int(expression.xreplace(examples))


def hint_of(size: int | torch.SymInt) -> int | None:
    """Its value in tracing, without a guard. A size that depends on data has none."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None or _is_ragged(size) else int(hint)


def _is_ragged(size: int | torch.SymInt) -> bool:
    """Return whether `size` is a nested tensor's ragged size, an object that is only passed on."""
    return isinstance(size, torch.SymInt) and isinstance(size.node.hint, torch.SymInt)


def as_python(expression: sympy.Expr, names: Mapping[sympy.Symbol, str]) -> str:
    spelled = {str(symbol): name for symbol, name in names.items()}
    text = re.sub(
        r"\w+", lambda word: spelled.get(word[0], word[0]), PythonPrinter().doprint(expression)
    )
    return text if expression.is_Atom else f"({text})"
