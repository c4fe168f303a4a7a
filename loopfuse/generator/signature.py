"""Inputs as text, such as `bf16[B,4096]`, `weight=f32[64,N]:transposed` and `eps=1e-6`."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from loopfuse.errors import UsageError
from loopfuse.generator.examples import example
from loopfuse.limits import MAX_RANK
from loopfuse.lowering.tensor import DTYPES

EXAMPLE_ELEMENTS = 1 << 21
"""Sizes that have only a name are chosen so that the largest input has about this many."""

MAX_EXAMPLE_BYTES = 16 << 30

_DTYPES = {
    spelling: dtype
    for dtype, own in DTYPES.items()
    for spelling in (own.value, str(own), str(own).replace("f", "fp") if str(own)[0] == "f" else "")
    if spelling
} | {
    name: getattr(torch, name) for name in "float double half long int short cfloat cdouble".split()
}


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int | str, ...]
    layout: dict[str, Any] = field(default_factory=dict)
    """Keywords of `example`."""
    given: torch.Tensor | None = None

    def make(self, sizes: Mapping[str, int], device: str = "cpu") -> torch.Tensor:
        if self.given is not None:
            return self.given
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        if math.prod(shape) * self.dtype.itemsize > MAX_EXAMPLE_BYTES:
            raise UsageError(f"an input of shape {shape} is over {MAX_EXAMPLE_BYTES >> 30} GiB")
        return example(self.dtype, shape, device=device, **self.layout)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[tuple[str | None, Any], ...]
    """Each one's keyword, if it has one, and its `TensorSpec` or its value."""
    sizes: dict[str, int]
    """An example of each named size."""

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(tensors)
        pairs = [(key, next(given) if isinstance(x, TensorSpec) else x) for key, x in self.inputs]
        return [x for key, x in pairs if key is None], {key: x for key, x in pairs if key}

    @property
    def specs(self) -> list[TensorSpec]:
        return [x for _, x in self.inputs if isinstance(x, TensorSpec)]

    def examples(self, device: str = "cpu") -> list[torch.Tensor]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return [spec.make(self.sizes, device) for spec in self.specs]


def parse(inputs: Sequence[Any]) -> Signature:
    """Strings are parsed. A tensor stands for its own type, shape and strides."""
    sizes: dict[str, int] = {}
    parsed: list[tuple[str | None, Any]] = []
    for each in inputs:
        key = None
        if isinstance(each, torch.Tensor):
            layout = {} if each.is_contiguous() else {"strides": list(each.stride())}
            each = TensorSpec(each.dtype, tuple(each.shape), layout, each.detach().cpu())
        elif isinstance(each, str):
            if named := re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", each, re.DOTALL):
                key, each = named.groups()
            each = _value(each.strip(), sizes)
        if key and key in dict(parsed):
            raise UsageError(f"the input {key} is given twice")
        parsed.append((key, each))
    signature = Signature(tuple(parsed), sizes)
    for spec in sorted(signature.specs, key=lambda spec: -len(spec.shape)):
        if open_sizes := [n for n in spec.shape if isinstance(n, str) and n not in sizes]:
            known = math.prod(sizes.get(n, 1) if isinstance(n, str) else n for n in spec.shape)
            share = (EXAMPLE_ELEMENTS / max(known, 1)) ** (1 / len(open_sizes))
            size = 1 << min(max(int(math.log2(share)), 3), 20 if len(spec.shape) == 1 else 10)
            sizes |= dict.fromkeys(open_sizes, size)
    return signature


def _dtype(text: str) -> torch.dtype | None:
    return _DTYPES.get(text.strip().lower().removeprefix("torch."))


def _value(text: str, sizes: dict[str, int]) -> Any:
    if tensor := re.match(r"([\w.]+)\s*\[", text):
        shape, bracket, options = text[tensor.end() :].partition("]")
        if (dtype := _dtype(tensor[1])) is None:
            known = ", ".join(map(str, DTYPES.values()))
            raise UsageError(f"{text!r} has the unknown dtype {tensor[1]!r}. They are: {known}")
        if not bracket or options.strip()[:1] not in ("", ":"):
            raise UsageError(f"{text!r} is a malformed shape. Write it like f32[B,4096]")
        dims = (
            tuple(_size(dim.strip(), text, sizes) for dim in shape.split(","))
            if shape.strip()
            else ()
        )
        if len(dims) > MAX_RANK:
            raise UsageError(f"{text!r} has more than {MAX_RANK} dimensions")
        return TensorSpec(dtype, dims, _layout(options.split(":")[1:], dims, text))
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    try:
        return float(text) if text.lstrip("+-") in ("inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        if text.isidentifier() or _dtype(text):
            return _dtype(text) or text
        raise UsageError(
            f"{text[:200]!r} is neither a tensor, such as f32[B,4096], nor a Python literal"
        ) from None


def _size(dim: str, text: str, sizes: dict[str, int]) -> int | str:
    name, _, value = (part.strip() for part in dim.partition("="))
    if re.fullmatch(r"[0-9]{1,15}", dim):
        return int(dim)
    if not name.isidentifier() or ("=" in dim and not re.fullmatch(r"[0-9]{1,15}", value)):
        raise UsageError(f"{text!r} has the malformed size {dim!r}. Write 64, B or B=64")
    if value and (int(value) < 2 or sizes.setdefault(name, int(value)) != int(value)):
        raise UsageError(
            f"the size {name} needs one example, of at least 2, but {text!r} gives {value}"
        )
    return name


def _layout(options: Sequence[str], dims: Sequence[int | str], text: str) -> dict[str, Any]:
    layout: dict[str, Any] = {}
    rank, plain = len(dims), list(range(len(dims)))
    for option in options:
        found = re.fullmatch(
            r"(\w+)(?:\(([0-9]{1,15}(?:,[0-9]{1,15})*)\))?", option.replace(" ", "")
        )
        name = found[1].lower() if found else ""
        numbers = [int(n) for n in found[2].split(",")] if found and found[2] else []
        if name == "channels_last" and rank > 2:
            layout["order"] = [0, *plain[2:], 1]
        elif name in ("transposed", "t") and rank > 1:
            layout["order"] = [*plain[:-2], rank - 1, rank - 2]
        elif name == "order" and sorted(numbers) == plain:
            layout["order"] = numbers
        elif (
            name == "strides" and len(numbers) == rank and all(isinstance(n, int) for n in dims[1:])
        ):
            layout["strides"] = numbers
        elif name == "below" and len(numbers) == 1 and numbers[0]:
            layout["below"] = numbers[0]
        else:
            raise UsageError(
                f"{option!r} does not fit {text!r}. The options are channels_last, transposed, "
                "order(1,0), below(1000), and strides(8192,1) where only the first size is a name"
            )
    return layout
