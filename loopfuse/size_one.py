"""Dynamic sizes of 1. Tracing takes each size to be at least 2, so its graph may be wrong for 1.

Each set of sizes that can be 1 together is probed. Where the graph is wrong, the source is traced
again with those sizes fixed, or its error is kept.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import sympy
import torch

from loopfuse.errors import UsageError
from loopfuse.exporting import Exported, find_symbols, list_guards
from loopfuse.lowering.sizes import hint_of
from loopfuse.size_probe import Point, Probe, Source, evaluate_size

MAX_EXHAUSTIVE_SYMBOLS = 6
"""With more, only each symbol, each pair and all of them together are probed."""
MAX_SIZE_STEPS = 64
"""How far above its lower bound a size is sought that meets the graph's guards."""

DynamicDims = list[list[int]]
"""For each of the caller's tensors."""


class TracingError(UsageError):
    """Exporting the source failed. Its cause is PyTorch's error, or the source's own."""


class HasExported(Protocol):
    @property
    def exported(self) -> Exported: ...


@dataclass
class SizeOneCase[Variant]:
    """The calls in which `unit_symbols`, and no other symbols, are 1."""

    unit_symbols: frozenset[sympy.Symbol]
    variants: list[Variant] = field(default_factory=list)
    """Each is for the calls that meet its own guards."""
    is_graph_wrong: bool = False
    """Whether the calls that no variant takes must be refused."""
    error: BaseException | None = None
    """What the source raised."""


@dataclass(frozen=True)
class SizeOneCases[Variant]:
    symbols: Sequence[sympy.Symbol] = ()
    """Those that may be 1."""
    cases: Sequence[SizeOneCase[Variant]] = ()

    @property
    def variants(self) -> list[Variant]:
        return [variant for case in self.cases for variant in case.variants]

    @property
    def refuses_unprobed(self) -> bool:
        """Whether to refuse the calls in which more than two symbols, but not all, are 1."""
        is_wrong = any(case.is_graph_wrong for case in self.cases)
        return is_wrong and len(self.symbols) > MAX_EXHAUSTIVE_SYMBOLS


def find_size_one_cases[Variant: HasExported](
    exported: Exported,
    source: Source,
    trace_variant: Callable[[list[torch.Tensor], DynamicDims], Variant],
) -> SizeOneCases[Variant]:
    """Return the cases in which `exported`, the graph of `source`, cannot serve sizes of 1."""
    given, probe = exported.given_tensors, Probe(exported, source)
    example = {s: hint_of(given[i].size(d)) or 0 for s, (i, d) in find_symbols(given).items()}
    lower_bounds = {s: int(exported.environment.var_to_range[s].lower) for s in example}
    symbols = [symbol for symbol in example if lower_bounds[symbol] == 1]
    cases = []
    for unit_symbols in _list_subsets(symbols):
        case, failing_points = SizeOneCase[Variant](unit_symbols), []
        points = _choose_points(exported, example, lower_bounds, unit_symbols)
        case.is_graph_wrong = _violates_guards(exported, example.keys(), unit_symbols)
        for point in points:
            is_admitted = _meets_guards(exported, point)
            try:
                is_right = probe.is_graph_right(point)
            except Exception as error:
                failing_points.append(point)
                is_right, case.error = False, case.error or error
            case.is_graph_wrong |= is_admitted and not is_right
        for point in (point for point in points if point not in failing_points):
            if case.is_graph_wrong or not _meets_guards(exported, point):
                inputs = probe.build_inputs(point)
                if not any(_takes_inputs(each.exported, inputs) for each in case.variants):
                    try:
                        dims = _find_dynamic_dims(given, inputs, unit_symbols)
                        case.variants.append(trace_variant(inputs, dims))
                    except TracingError as error:
                        case.error = case.error or error.__cause__
        cases += [case] if case.is_graph_wrong or case.variants else []
    return SizeOneCases(symbols, cases)


def _list_subsets(symbols: Sequence[sympy.Symbol]) -> Iterator[frozenset[sympy.Symbol]]:
    count = len(symbols)
    for size in range(1, count + 1) if count <= MAX_EXHAUSTIVE_SYMBOLS else (1, 2, count):
        yield from map(frozenset, itertools.combinations(symbols, size))


def _choose_points(
    exported: Exported, example: Point, lower_bounds: Point, unit_symbols: frozenset[sympy.Symbol]
) -> list[Point]:
    """The other sizes are the example's, and then the smallest that meet the guards, with
    `unit_symbols` at 1 or not. A bound derived from sizes of at least 2 fails there first."""
    ones = dict.fromkeys(unit_symbols, 1)
    candidates = [
        {s: min(max(lower_bounds[s], 2) + step, size) for s, size in example.items()}
        for step in range(MAX_SIZE_STEPS)
    ]
    points: list[Point] = [{**example, **ones}]
    for unit_sizes in ones, {symbol: example[symbol] for symbol in ones}:
        admitted = (
            each | ones for each in candidates if _meets_guards(exported, each | unit_sizes)
        )
        if (point := next(admitted, points[0])) not in points:
            points.append(point)
    return points


def _violates_guards(
    exported: Exported, symbols: Collection[sympy.Symbol], unit_symbols: frozenset[sympy.Symbol]
) -> bool:
    """Return whether a guard fails where `unit_symbols` are 1, whatever the other `symbols` are."""
    ones = dict.fromkeys(unit_symbols, sympy.Integer(1))
    try:
        guards = list_guards(exported.environment, symbols)
        return any(guard.xreplace(ones) == sympy.false for guard in guards)
    except ZeroDivisionError:
        return True


def _meets_guards(exported: Exported, point: Point) -> bool:
    values = {symbol: sympy.Integer(size) for symbol, size in point.items()}
    environment, ranges = exported.environment, exported.environment.var_to_range
    try:
        return all(ranges[s].lower <= size <= ranges[s].upper for s, size in point.items()) and all(
            guard.xreplace(values) == sympy.true for guard in list_guards(environment, point.keys())
        )
    except ZeroDivisionError:
        return False


def _takes_inputs(variant: Exported, inputs: Sequence[torch.Tensor]) -> bool:
    given = variant.given_tensors
    point = {symbol: inputs[i].size(dim) for symbol, (i, dim) in find_symbols(given).items()}
    shapes = [[evaluate_size(size, point) for size in traced.shape] for traced in given]
    return shapes == [list(x.shape) for x in inputs] and _meets_guards(variant, point)


def _find_dynamic_dims(
    traced: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    unit_symbols: frozenset[sympy.Symbol],
) -> DynamicDims:
    return [
        [
            dim
            for dim, size in enumerate(general.shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols - unit_symbols
            if x.size(dim) > 1
        ]
        for general, x in zip(traced, inputs, strict=True)
    ]
