"""`pytest --guard-pages`: each buffer of each C++ launch lies against memory that faults."""

import ctypes
import mmap
from types import SimpleNamespace

import torch

from loopfuse.compiler.host import Launch
from loopfuse.runtime import native

LIBC = ctypes.CDLL(None)


def against_a_guard(tensor, at_end):
    """A copy of the memory from its first element to its last, and that memory itself."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size, page = span * tensor.itemsize * bool(tensor.numel()), mmap.PAGESIZE
    room = -(-size // page) * page
    whole = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for guard in (0, page + room):
        assert LIBC.mprotect(ctypes.c_void_p(whole.data_ptr() + guard), page, 0) == 0
    copy = whole[page + (room - size) * at_end :][:size]
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), size)
    return copy, ctypes.string_at(tensor.data_ptr(), size)


def guard_pages(monkeypatch):
    def load(functions, plain=native.load):
        executor, homes = plain(functions)

        def execute(*args):
            tensors = {at: x for at, x in enumerate(args) if isinstance(x, torch.Tensor)}
            for at_end in (False, True):
                copies = {at: against_a_guard(x, at_end) for at, x in tensors.items()}
                executor.execute(
                    *(copies[at][0] if at in copies else x for at, x in enumerate(args))
                )
            for at, (copy, before) in copies.items():
                if ctypes.string_at(copy.data_ptr(), len(before)) != before:
                    ctypes.memmove(tensors[at].data_ptr(), copy.data_ptr(), len(before))

        return SimpleNamespace(execute=execute, execute_profiled=executor.execute_profiled), homes

    monkeypatch.setattr(native, "load", load)
    monkeypatch.setattr(Launch, "buffers", property(lambda launch: launch.touched))  # no arena
