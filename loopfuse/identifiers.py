"""The user's names as identifiers that cannot collide with generated code's own."""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from loopfuse.compiler.ops import OPERATORS

_TAKEN = re.compile(
    r"([bvtcnprxusfi]|in|out|box|row|item|launch|stream|offset|state|start|stop|tile|held|block"
    r"|step|mask|rest|at|length|head|body|edge|lane|aligned|back|partial|sum|max|min)\d[\d_]*"
    rf"|({'|'.join(OPERATORS)}|load)_\d+|(loopfuse|LF|_)\w*|bf16|[rxyz]s|([rxyz]s|[rx]\d+)_mask"
)


_WORDS = """
    alignas and and_eq arena asm auto batch bitand bitor block bool box case catch char chunk column
    compl const constexpr count ctypes cuda decay default delete device do double each enum explicit
    export extern false fault float friend goto inline int is_large isinstance lane lf libdevice
    linux long math max min mutable namespace new not_eq old operator partial pitch private program
    protected public reciprocal register restrict result row scores short signed sizeof slot
    static stored_pitch struct switch template this throw tl torch triton true typedef typeid
    typename union unix unsigned using value virtual void volatile words xor
""".split()
"""Keywords of C and C++, and what generated code itself names."""


def identifiers(wanted: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Distinct names that are safe in generated Python and C++, as close to `wanted` as can be."""
    used, names = {*_WORDS, *keyword.kwlist, *taken}, []
    repeats: Counter[str] = Counter()
    for text in wanted:
        stem = re.sub(r"\W", "_", unicodedata.normalize("NFKC", text))
        if not stem.isidentifier() or _TAKEN.fullmatch(stem):
            stem = "the_" + re.sub(r"\W", "_", stem, flags=re.ASCII).lstrip("_")
        name = stem
        while name in used or _TAKEN.fullmatch(name):
            repeats[stem] += 1
            name = f"{stem}_" if repeats[stem] == 1 else f"{stem}_v{repeats[stem]}"
        used.add(name)
        names.append(name)
    return names
