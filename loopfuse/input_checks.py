"""Python that refuses the inputs for which an exported graph is not right."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from loopfuse.compiler.host_printer import as_tuple
from loopfuse.compiler.writer import Lines
from loopfuse.exporting import Exported, Input, find_symbols, list_guards
from loopfuse.lowering.sizes import as_python
from loopfuse.lowering.symbols import Names
from loopfuse.size_one import HasExported, SizeOneCases

REFUSE = """\
def _refuse(name, given, expected):
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, {expected}, but it is {type(given).__name__}")
    found = f"{str(given.dtype).removeprefix('torch.')}{list(given.shape)} on {given.device}"
    raise ValueError(f"{name} must be {expected}, but it is {found}")
"""


def describe(traced: torch.Tensor, names: Names) -> str:
    return f"{str(traced.dtype).removeprefix('torch.')}[{', '.join(sizes(traced.shape, names))}]"


def sizes(numbers: Iterable[Any], names: Names) -> list[str]:
    return [
        as_python(n.node.expr, names.symbols) if isinstance(n, torch.SymInt) else str(n)
        for n in numbers
    ]


def conditions(traced: Sequence[torch.Tensor], names: Names) -> list[str]:
    """What the sizes must satisfy. Ask after lowering, which may add to it."""
    environment = traced[0].fake_mode.shape_env  # type: ignore[attr-defined]
    return [*_format_ranges(environment, names), *_format_guards(environment, names)]


def _format_ranges(environment: Any, names: Names) -> list[str]:
    ranges = ((name, environment.var_to_range[symbol]) for symbol, name in names.symbols.items())
    return [f"{r.lower} <= {name}" + f" <= {r.upper}" * bool(r.upper < 2**62) for name, r in ranges]


def _format_guards(environment: Any, names: Names) -> list[str]:
    guards = list_guards(environment, names.symbols.keys())
    return list(dict.fromkeys(as_python(guard, names.symbols)[1:-1] for guard in guards))


def format_size_one_case(symbols: Iterable[Any], unit_symbols: Container[Any], names: Names) -> str:
    """Return the condition that, of `symbols`, exactly the `unit_symbols` are 1."""
    tests = (f"{names.symbols[s]} {'==' if s in unit_symbols else '>'} 1" for s in symbols)
    return " and ".join(tests)


def _format_variant_guards(variant: Exported, general: Sequence[torch.Tensor], names: Names) -> str:
    """Return the condition that `variant` takes a call, in the `names` of the `general` sizes."""
    given, shapes = variant.given_tensors, [sizes(traced.shape, names) for traced in general]
    own = Names((), {s: shapes[index][dim] for s, (index, dim) in find_symbols(given).items()})
    tests = [
        f"{size} == {own_size}"
        for shape, traced in zip(shapes, given, strict=True)
        for size, own_size in zip(shape, sizes(traced.shape, own), strict=True)
        if size != own_size
    ]
    tests += (f"({condition})" for condition in conditions(given, own))
    return " and ".join(dict.fromkeys(tests)) or "True"


class Checked(NamedTuple):
    variable: str
    label: str
    """Its name for the user."""
    input: Input


def print_checks[Variant: HasExported](
    lines: Lines,
    inputs: Sequence[Checked],
    names: Names,
    size_one: SizeOneCases[Variant],
    format_call: Callable[[Variant], str],
    device: str | None = None,
) -> None:
    """`device` is an expression for where they must be, if not where they were traced.

    A call that a variant of `size_one` takes returns the expression `format_call(variant)`.
    The text calls `_refuse`, and the functions of runtime/operands.py, each with a leading `_`.
    """

    def format_refusal(variable: str, label: str, traced: torch.Tensor) -> str:
        expected = describe(traced, names) + ("" if device else f" on {traced.device}")
        return f"_refuse({label!r}, {variable}, {expected!r})"

    def check_conditions(texts: Iterable[str]) -> list[tuple[str, str]]:
        values = ", ".join(f"{name} is {{{name}}}" for name in sorted(known))
        failure = 'raise ValueError(f"{} must hold, but {}")'
        return [(f"not ({text})", failure.format(text, values)) for text in texts]

    known: set[str] = set()
    late, layout_checks = [], []
    for variable, label, given in inputs:
        traced = given.traced
        place = f"{variable}.device == {device or f'torch.device({str(traced.device)!r})'}"
        place = f"{variable}.is_cpu" if traced.is_cpu and not device else place
        tests = [
            f"isinstance({variable}, torch.Tensor)",
            f"{variable}.dtype is {traced.dtype}",
            place,
        ]
        tests.append(f"{variable}.dim() == {traced.dim()}")
        with lines.block(f"if not ({' and '.join(tests)}):"):
            lines.add(format_refusal(variable, label, traced))
        with lines.block(f"if {variable}.layout is not torch.strided or {variable}.is_nested:"):
            lines.add(f"raise ValueError({f'{label} must be a plain strided tensor'!r})")
    variables = as_tuple(each.variable for each in inputs)
    reason = f"_find_active_transform({variables}) or _find_unreadable_tensor({variables})"
    with lines.block(f"if _reason := {reason}:"):
        lines.add('raise RuntimeError(f"compiled kernels cannot run this call, because {_reason}")')
    for variable, label, given in inputs:
        traced = given.traced
        shape = sizes(traced.shape, names)
        for dim, size in enumerate(shape):
            if size in set(names.symbols.values()) - known:
                lines.add(f"{size} = {variable}.size({dim})")
                known.add(size)
        wanted = f"({', '.join(shape)}{',' * (len(shape) == 1)})"
        late.append((f"{variable}.shape != {wanted}", format_refusal(variable, label, traced)))
        tests = [f"{variable}.is_neg()"]
        tests += [f"{variable}.is_conj()"] * traced.is_complex()
        message = f"{label} must be a plain strided tensor"
        late.append((" or ".join(tests), f"raise ValueError({message!r})"))
        if given.is_mutated or given.is_restrided:
            layout_checks.append(_layout_check(variable, label, given, names))
    traced_inputs = [each.input.traced for each in inputs]
    environment = traced_inputs[0].fake_mode.shape_env if inputs else None
    _print_tests(lines, [*late, *check_conditions(_format_ranges(environment, names))])
    general = [each.input.traced for each in inputs if each.input.state is None]
    _print_size_one_cases(lines, size_one, format_call, general, names)
    guards = _format_guards(environment, names) if environment else ()
    _print_tests(lines, [*layout_checks, *check_conditions(guards)])
    _print_overlap_check(lines, inputs)


def _print_tests(lines: Lines, tests: Iterable[tuple[str, str]]) -> None:
    for test, failure in tests:
        with lines.block(f"if {test}:"):
            lines.add(failure)


def _print_size_one_cases[Variant: HasExported](
    lines: Lines,
    size_one: SizeOneCases[Variant],
    format_call: Callable[[Variant], str],
    general: Sequence[torch.Tensor],
    names: Names,
) -> None:
    for case in size_one.cases:
        condition = format_size_one_case(size_one.symbols, case.unit_symbols, names)
        with lines.block(f"if {condition}:"):
            for variant in case.variants:
                guards = _format_variant_guards(variant.exported, general, names)
                _print_tests(lines, [(guards, f"return {format_call(variant)}")])
            if case.is_graph_wrong:
                error = case.error or ValueError("no graph was traced for the other sizes")
                builtin = next(
                    kind for kind in type(error).__mro__ if kind.__module__ == "builtins"
                )
                message = f"where {condition}: {str(error).strip().partition('\n')[0]}"
                lines.add(f"raise {builtin.__name__}({message!r})")
    if size_one.refuses_unprobed:
        all_names = ", ".join(names.symbols[symbol] for symbol in size_one.symbols)
        message = f"at most two of {all_names} may be 1, unless all are"
        test = f"2 < [{all_names}].count(1) < {len(size_one.symbols)}"
        _print_tests(lines, [(test, f"raise ValueError({message!r})")])


def _layout_check(variable: str, label: str, given: Input, names: Names) -> tuple[str, str]:
    """For an input that a copy cannot stand in for: a test, and what to do if it holds."""
    shape, strides = sizes(given.traced.shape, names), sizes(given.traced.stride(), names)
    dims = enumerate(zip(shape, strides, strict=True))
    tests = [f"({n} > 1 and {variable}.stride({dim}) != {step})" for dim, (n, step) in dims]
    use = "written in place" if given.is_mutated else "read by as_strided"
    message = f"{label} is {use}, so it must have the strides [{', '.join(strides)}]"
    if given.needs_its_offset:
        (offset,) = sizes([given.traced.storage_offset()], names)
        tests.append(f"{variable}.storage_offset() != {offset}")
        message += f" and the storage offset {offset}"
    return " or ".join(tests) or "False", f"raise ValueError({message!r})"


def _print_overlap_check(lines: Lines, inputs: Sequence[Checked]) -> None:
    written = {at for at, each in enumerate(inputs) if each.input.is_mutated}
    if written and len(inputs) > 1:
        tensors, labels = ", ".join(x.variable for x in inputs), [x.label for x in inputs]
        call = f"_find_overlap([{tensors}], {written}, {list(range(len(inputs)))})"
        with lines.block(f"if _places := {call}:"):
            lines.add(f'_names = " and ".join({labels!r}[_at] for _at in _places)')
            lines.add('raise ValueError(f"{_names} overlap, and one of them is written in place")')
