"""The user's operators and lines behind a traced graph's nodes."""

import functools
import linecache
import os
import re

import torch
from torch import fx

from loopfuse.compiler.graph import Origin
from loopfuse.lowering.nodes import name_of

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_NOT_THE_USERS = os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>"


def origin_of(node: fx.Node) -> Origin:
    return Origin(
        name_of(node.meta.get("original_aten") or node.target), *_place(node.stack_trace or "")
    )


@functools.lru_cache(maxsize=1024)
def _place(trace: str) -> tuple[str, int, str]:
    """The innermost frame outside PyTorch, if there is one."""
    frames = _FRAME.findall(trace) or [("", "0")]
    file, line = ([each for each in frames if not each[0].startswith(_NOT_THE_USERS)] or frames)[-1]
    return file, int(line), linecache.getline(file, int(line)).strip()
