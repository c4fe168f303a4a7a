"""The parts of templates/ that some C++ needs, and no others."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from loopfuse.runtime.toolchain import TEMPLATES

_HEADERS = """
    interface vector memory elementary loops threads arena process standalone
    tiles multiply products
"""
"""Each comes after those that it includes."""

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")


@dataclass(frozen=True, eq=False)
class _Declaration:
    text: str
    is_in_namespace: bool
    defines: frozenset[str]
    uses: frozenset[str]


def prelude_for(code: str) -> str:
    wanted, kept = set(_WORD.findall(_COMMENT.sub("", code))), set()
    while found := [d for d in _declarations() if d not in kept and d.defines & wanted]:
        kept.update(found)
        wanted.update(*(each.uses for each in found))
    text, is_in_namespace = "", False
    for each in (each for each in _declarations() if each in kept):
        if each.is_in_namespace != is_in_namespace:
            is_in_namespace = each.is_in_namespace
            text += "\nnamespace lf {\n" if is_in_namespace else "\n}  // namespace lf\n"
        text += each.text
    return text + "\n}  // namespace lf\n" * is_in_namespace


@functools.cache
def _declarations() -> list[_Declaration]:
    return [
        each for name in _HEADERS.split() for each in _split((TEMPLATES / f"{name}.h").read_text())
    ]


def _split(header: str) -> Iterator[_Declaration]:
    """A declaration ends where braces and conditionals close. It keeps the comment above it."""
    text, depth, is_in_namespace = "", 0, False
    for line in header.partition("#pragma once\n")[2].splitlines(keepends=True):
        code = _COMMENT.sub("", line).strip()
        if depth == 0 and line.startswith(("namespace lf", "}  // namespace", '#include "')):
            is_in_namespace = line.startswith("namespace")
            continue
        text += line
        depth += (
            code.count("{") - code.count("}") + code.startswith("#if") - code.startswith("#endif")
        )
        is_macro = code.startswith(("#", "LF_")) and not code.startswith(("LF_INLINE", "#pragma"))
        if depth == 0 and (code.endswith((";", "}")) or (is_macro and not code.endswith("\\"))):
            bare = _COMMENT.sub("", text)
            yield _Declaration(
                text, is_in_namespace, frozenset(_names(bare)), frozenset(_WORD.findall(bare))
            )
            text = ""


def _names(declaration: str) -> Iterator[str]:
    """What a declaration defines: the names before its body, and its macros."""
    yield from re.findall(r"#define (\w+)", declaration)
    yield from ["omp_get_max_threads"] * ("<omp.h>" in declaration)
    if made := re.match(r"\s*LF_(ROUNDING|LIBRARY)\((\w+)", declaration):
        yield made[2] if made[1] == "ROUNDING" else f"library_{made[2]}"
        return
    text = re.sub(
        r"^#(.*\\\n)*.*|__attribute__\(\(.*?\)\)+|extern \"C\" \{?",
        "",
        declaration,
        flags=re.MULTILINE,
    )
    if "enum" in text.split()[:1]:
        yield from _WORD.findall(text)[1:]
    while (
        flatter := re.sub(r"\{[^{}]*\}", ";", re.sub(r"<[^<>;{}]*>|\([^()]*\)", " ", text))
    ) != text:
        text = flatter
    for part in re.split(r"[;,]", text):
        if words := _WORD.findall(re.split(r"=|:|->", part)[0]):
            yield [word for word in words if word not in ("noexcept", "final")][-1]
