"""Writes docs/operators.md from the compiler's tables: `python -m tools.operators_doc`."""

import re
import textwrap
from pathlib import Path

from loopfuse.lowering import lower, packed  # noqa: F401  (importing it registers the lowerings)
from loopfuse.lowering.builder import LOWERINGS
from loopfuse.lowering.decompositions import decompositions
from loopfuse.lowering.libraries import FAMILIES
from loopfuse.lowering.nodes import name_of

PATH = Path(__file__).parent.parent / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

`python -m tools.operators_doc` writes this page from the compiler's tables. The names are ATen's.
PyTorch's other functions, such as `cross_entropy`, `isclose` and `interpolate`, and the in-place
and `out=` forms, are traced into these. For one program, `loopfuse.explain` says what ran.
"""

LIMITS = """\
## Run in ATen

Any operator that is not named above runs in ATen between kernels, and gives eager's result. So do:

- sparse, quantised and nested tensors, and dtypes not named here. A traceable subclass is compiled
  as the plain tensors that it holds;
- the operators whose result's size depends on data, such as `nonzero`, indexing with a mask, and
  `repeat_interleave` with no `output_size`. What uses their results is generated;
- `cat` of more than 16 tensors, `polygamma` above order 1, and antialiased resizing of other dtypes
  than float32 and float64 or under dynamic shapes;
- `col2im` of half-precision or complex numbers, and whole attention layers on a GPU;
- `embedding_bag` with `sparse` or `scale_grad_by_freq` gradients, and pruned quantised tables;
- random operators that have a `generator` of their own, and scatters on a GPU under
  `torch.use_deterministic_algorithms`;
- custom operators and your own Triton kernels.
"""


def listing(names) -> str:
    return textwrap.fill(" ".join(f"`{name}`" for name in sorted(names)), 100) + "\n"


def page() -> str:
    lowered = {name_of(operator) for operator in LOWERINGS if operator.namespace != "prims"}
    rewritten = {name_of(operator) for operator in decompositions(False)} - lowered
    products = {n for n in lowered if any(re.fullmatch(p, n) for p in FAMILIES.values())}
    foreach = {name for name in rewritten if name.startswith("_foreach_")}
    libraries = [f"- {family[0].upper()}{family[1:]}: `{p}`" for family, p in FAMILIES.items()]
    parts = [
        INTRODUCTION,
        "## Generated\n",
        "On both targets, in the 64-, 32- and 16-bit floats, signed integers, uint8 and bool:\n",
        listing(lowered - products),
        "On the CPU, in floats, with the exceptions that [usage.md](usage.md) lists:\n",
        listing(products),
        "These are first rewritten into the ones above:\n",
        listing(rewritten - foreach),
        "So is the `_foreach_` form of each of these, and an optimiser's kernels share launches:\n",
        listing({name.removeprefix("_foreach_") for name in foreach} | {"clone"}),
        "`torch.cond` and `torch.while_loop` run on the host, and their branches are compiled.\n",
        "### Complex numbers and float8\n",
        "In complex64, complex128, float8_e4m3fn, float8_e5m2 and the two `fnuz` formats:\n",
        listing(packed.MOVES & lowered),
        "Also in complex64 and complex128:\n",
        listing(packed.COMPLEX_ARITHMETIC & lowered),
        "## Library calls\n",
        "Where they are not generated, these are left to libraries by design. By name pattern:\n",
        "\n".join(libraries) + "\n",
        LIMITS,
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
