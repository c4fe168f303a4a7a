"""Each `_foreach_` operator as one plain operator for each tensor. Launches bundle them again."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from loopfuse.lowering.torch_internals import aten

_SAME_NAME = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc
    exp expm1 floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
_PLAIN = {name: name for name in _SAME_NAME.split()}
_PLAIN |= {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def definitions() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for name, plain in _PLAIN.items():
        packet = getattr(aten, f"_foreach_{name}", None)  # not in every release
        for overload in packet.overloads() if packet else ():
            takes_scalars_as_tensor = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not takes_scalars_as_tensor:
                yield getattr(packet, overload), functools.partial(_each, plain)


def _each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    results = []
    for at in range(count):
        own = [arg[at] if isinstance(arg, list | tuple) else arg for arg in args]
        if name.startswith("addc") and len(own) == 4:
            kwargs["value"] = own.pop()
        if name == "linalg_vector_norm" and len(own) == 3:
            kwargs["dtype"] = own.pop()
        results.append(getattr(aten, name)(*own, **kwargs))
    return results
