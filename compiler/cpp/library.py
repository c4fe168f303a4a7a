"""The library calls that a launch can make itself, with their results in its arena."""

from loopfuse.compiler.cpp.function import Call, Function, Operand, Threading
from loopfuse.compiler.graph import Extern
from loopfuse.compiler.index import ZERO


def library_call(call: Extern) -> Call:
    windows = call.windows
    dtype = windows[0].buffer.dtype
    words: list[Operand] = []
    for each in windows:
        words += [each.buffer.storage, each.offset * dtype.itemsize, len(each.shape)]
        words += [*each.shape, *each.strides]
    definition = f"LF_LIBRARY_PRODUCT({call.operator}, {dtype.value}, {len(windows)})"
    source = f'#include "library.h"\n{definition}\n'
    function = Function(f"loopfuse_{call.operator}_{dtype.value}", source, is_library=True)
    return Call(function, ZERO, 1, tuple(words), Threading.STARTS_ITS_OWN)
