"""Builds and loads C++ kernels, several at a time, and the executor that runs them."""

import array
import contextlib
import ctypes
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from loopfuse.compiler.cpp.function import HEADER, Function
from loopfuse.lowering.torch_internals import core_library, data_pointer_function, record_function
from loopfuse.runtime import recycling, toolchain
from loopfuse.runtime.modules import execute
from loopfuse.runtime.process import connect_process, find_openmp_function

FUNCTIONS_PER_UNIT = 2
"""With fewer, starting another compiler costs more than it saves."""

KEPT_LIBRARIES = 64
"""The latest stay loaded while no graph needs them, because the next ones often do."""

MAX_TABLES = 1024

EXECUTOR = '#include "executor.h"\n'

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _torch_library() -> ctypes.CDLL:
    """A search of it also covers the libraries that it links."""
    return ctypes.CDLL(core_library)


@functools.cache
def _openmp() -> ctypes.Array[ctypes.c_void_p]:
    """The runtime that PyTorch itself uses. Without one, kernels run on the calling thread."""
    functions = list(
        filter(None, map(find_openmp_function, ("GOMP_parallel", "omp_get_thread_num")))
    )
    addresses = [ctypes.cast(each, ctypes.c_void_p) for each in functions if len(functions) == 2]
    return (ctypes.c_void_p * 2)(*addresses)


def has_openmp() -> bool:
    return bool(_openmp()[0])


_Observer = ctypes.CFUNCTYPE(None, ctypes.c_int)


class Executor:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._library.loopfuse_connect(ctypes.c_void_p(data_pointer_function), _openmp())
        connect_process(library)
        address = ctypes.cast(self._library.loopfuse_run, ctypes.c_void_p)
        definition = _MethodDefinition(b"execute", address, _METH_FASTCALL, None)
        # As the function's `self`, the definition lives as long as the function does.
        self.execute: Callable[..., None] = _new_builtin(
            ctypes.addressof(definition), definition, None
        )

    def release(self) -> None:
        self._library.loopfuse_release()

    def execute_profiled(self, labels: Sequence[str], *args: object) -> None:
        """Shows each round to `torch.profiler` under its label."""
        with contextlib.ExitStack() as current:

            def start_round(at: int) -> None:
                current.close()
                current.enter_context(record_function(labels[at]))

            self._library.loopfuse_observe(observer := _Observer(start_round))
            try:
                self.execute(*args)
            finally:
                self._library.loopfuse_observe(None)
                del observer


_executors: dict[tuple[str, ...], Executor] = {}


def release_memory() -> None:
    """Frees the memory that CPU graphs keep between calls."""
    recycling.release()
    for executor in _executors.values():
        executor.release()


class Library:
    """Kernels in memory. It is unloaded once nothing holds it."""

    def __init__(self, library: ctypes.CDLL, functions: Sequence[Function]) -> None:
        ctypes.c_void_p.in_dll(library, "loopfuse_torch").value = _torch_library()._handle
        self.addresses = {
            each.name: ctypes.addressof(ctypes.c_char.in_dll(library, each.name))
            for each in functions
        }
        if any(each.is_library for each in functions):  # threads keep memory that it must free
            _templates.append(self)
        else:
            weakref.finalize(self, _unload, library._handle).atexit = False
            _recent.append(self)


_unload = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("dlclose", ctypes.CDLL(None)))
_templates: list[Library] = []
_recent: deque[Library] = deque(maxlen=KEPT_LIBRARIES)
_homes: weakref.WeakValueDictionary[object, Library] = weakref.WeakValueDictionary()
"""Of each function that is loaded, by the command that built it and its name."""


def load(functions: Iterable[Function]) -> tuple[Executor, dict[str, Library]]:
    """The executor, and each function's library."""
    command, homes, missing = tuple(toolchain.command()), {}, []
    for function in dict.fromkeys(functions):
        if home := _homes.get((command, function.name)):
            homes[function.name] = home
        else:
            missing.append(function)
    units = _units(missing)
    with ThreadPoolExecutor(len(units) + 1) as pool:
        executor = None if command in _executors else pool.submit(toolchain.build, EXECUTOR)
        built = list(pool.map(toolchain.build, units))
    if executor:
        _executors[command] = Executor(executor.result())
    for library in map(Library, built, units.values()):
        for name in library.addresses:
            homes[name] = _homes[command, name] = library
    return _executors[command], homes


def _units(functions: Sequence[Function]) -> dict[str, list[Function]]:
    """The sources to build, and the functions that each defines."""
    kernels = sorted((f for f in functions if not f.is_library), key=lambda f: len(f.source))
    count = max(min(core_count(), len(kernels) // FUNCTIONS_PER_UNIT), bool(kernels))
    shares = [kernels[at::count] for at in range(count)]
    units = {"\n".join([HEADER, *(f.source for f in share)]): share for share in shares}
    for function in (each for each in functions if each.is_library):
        units.setdefault(function.source, []).append(function)
    return units


class Tables(dict[tuple[int, ...], bytes]):
    """A launch's table for each set of sizes that it has been called with."""

    def __init__(self, source: str, addresses: Mapping[str, int]) -> None:
        self._table = execute(source, dict(addresses))["table"]

    def __missing__(self, sizes: tuple[int, ...]) -> bytes:
        if len(self) >= MAX_TABLES:
            self.clear()
        table = self[sizes] = array.array("q", self._table(*sizes)).tobytes()
        return table
