"""Connecting native code to its process. Generated modules include these functions, so each needs
only torch and the standard library."""

import ctypes
import os
from pathlib import Path

import torch


def find_openmp_function(name: str) -> "ctypes._NamedFuncPointer | None":
    """Return the function that PyTorch calls: a preloaded runtime precedes the linked one."""
    for library in (ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)):
        if hasattr(library, name):
            return library[name]
    return None


def connect_process(library: ctypes.CDLL) -> None:
    """Set the variables of templates/process.h in `library`, and make its threads safe to fork.

    A child inherits GNU OpenMP's thread pool without the threads, and would wait for them forever.
    So the pool is released before each fork, and is avoided if this process was forked earlier.
    """
    python = ctypes.pythonapi
    names = "PyGILState_Ensure PyErr_CheckSignals PyErr_GetRaisedException PyGILState_Release"
    addresses = (ctypes.c_void_p * 4).in_dll(library, "loopfuse_python")
    addresses[:] = [ctypes.cast(python[name], ctypes.c_void_p) for name in names.split()]
    if find_openmp_function("kmp_set_blocktime"):  # LLVM's and Intel's runtimes handle forks
        return
    if release_threads := find_openmp_function("omp_pause_resource_all"):
        os.register_at_fork(before=lambda: release_threads(1))
    if (status := Path("/proc/self/stat")).exists():
        flags, forked_without_exec = int(status.read_bytes().rpartition(b")")[2].split()[6]), 0x40
        ctypes.c_bool.in_dll(library, "loopfuse_nests_regions").value = bool(
            flags & forked_without_exec
        )
