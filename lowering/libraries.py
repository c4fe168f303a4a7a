"""Which calls between kernels are library work by design, and which compute nothing."""

import re

import torch
from torch import fx

from loopfuse.compiler.graph import CallKind, Extern
from loopfuse.lowering.nodes import name_of
from loopfuse.lowering.torch_internals import aten

FAMILIES = {
    "a matrix product": r"(b|add|addb|baddb|_int_|_scaled_|_grouped_)?mm|addmv|_trilinear",
    "a convolution": r"_?convolution(_backward)?|conv_tbc",
    "attention": r"_scaled_dot_product_\w+|_(flash|efficient)_attention_\w+",
    "a sort or a selection": r"sort|topk|mode|kthvalue|(nan)?median|_?unique\w*",
    "a Fourier transform": r"_fft_\w+",
    "linear algebra": r"_?linalg_\w+|cholesky\w*|triangular_solve|lu_unpack|geqrf|ormqr",
}
"""By the pattern of their operators' names."""

NO_LOWERING = "it has no lowering"

_BOOKKEEPING = r"_local_scalar_dense|_assert_scalar|_print|sym_\w+|_make_dep_token|getitem"

DIRECT_BINDINGS = {
    getattr(aten, name).default: getattr(torch, name)
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")
}
"""These parse their arguments a few microseconds faster than `torch.ops` does."""


def classify(node: fx.Node, reason: str) -> tuple[CallKind, str]:
    """The kind of a call that was not lowered for `reason`, and the reason to report."""
    operator = node.args[1] if name_of(node.target) == "with_effects" else node.target
    name = name_of(operator)
    if getattr(operator, "is_view", False) or re.fullmatch(_BOOKKEEPING, name):
        return CallKind.HOST, reason
    for family, pattern in FAMILIES.items():
        if getattr(operator, "namespace", None) == "aten" and re.fullmatch(pattern, name):
            detail = "" if reason == NO_LOWERING else f": {reason}"
            return CallKind.LIBRARY, f"it is {family}, a library call{detail}"
    return CallKind.FALLBACK, reason


def is_native(call: Extern, target: object) -> bool:
    windows = call.windows
    dtypes = {each.buffer.dtype for each in windows}
    return (
        target in (aten.mm.default, aten.addmm.default, aten.bmm.default)
        and len(windows) == len(call.args) + 1
        and not call.kwargs
        and len(dtypes) == 1
        and "float8" not in dtypes.pop().value
        and all(each.buffer.device.kind == "cpu" for each in windows)
    )
