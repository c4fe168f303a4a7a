"""Imports point down: loopfuse, lowering, compiler, templates."""

import ast
from pathlib import Path

import pytest

from tools import operators_doc

ROOT = Path(__file__).parent.parent
LAYERS = ["loopfuse", "lowering", "compiler", "templates"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    paths = list((ROOT / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for name in imports(path):
            package, module, *_ = f"{name}.".split(".")
            if package == "loopfuse":
                used = module if module in LAYERS else "loopfuse"
                assert LAYERS.index(used) >= LAYERS.index(layer), f"{path} imports {name}"
            if package in ("torch", "triton"):
                assert layer in ("loopfuse", "lowering"), f"{path} imports {name}"
            if package == "torch" and module.startswith("_"):
                assert path.name == "torch_internals.py" and module != "_inductor", (
                    f"{path}: {name}"
                )


def test_the_list_of_operators_is_current():
    assert operators_doc.PATH.read_text(encoding="utf-8") == operators_doc.page()
