"""A fused-kernel compiler for PyTorch: `torch.compile(model, backend="loopfuse")`."""

import importlib
from typing import TYPE_CHECKING

from loopfuse.recording import Compilation, record

if TYPE_CHECKING:
    from loopfuse.freezing import freeze
    from loopfuse.generator.generate import generate
    from loopfuse.report.explain import explain
    from loopfuse.report.report import Report
    from loopfuse.runtime.native import release_memory

__all__ = ["Compilation", "Report", "explain", "freeze", "generate", "record", "release_memory"]
__version__ = "0.1.0"

_HOMES = {
    "freeze": "freezing",
    "generate": "generator.generate",
    "explain": "report.explain",
    "Report": "report.report",
    "release_memory": "runtime.native",
}


def __getattr__(name: str) -> object:
    """Imports PyTorch and the compiler only when they are first needed."""
    if name not in _HOMES:
        raise AttributeError(f"module 'loopfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"loopfuse.{_HOMES[name]}"), name)
