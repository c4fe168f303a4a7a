"""The system's C++ compiler, and the vector unit to build for."""

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from loopfuse import templates
from loopfuse.compiler.cpp.schedule import Processor
from loopfuse.errors import UsageError
from loopfuse.runtime import cache

TEMPLATES = Path(templates.__file__).parent

FLAGS = (
    "-std=c++17 -O2 -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -Wno-psabi "
    "-ffp-contract=off -fno-math-errno -fwrapv -fno-strict-aliasing"
).split()

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VECTOR_UNITS: dict[str, tuple[int, list[str]]] = {
    "AVX512": (64, [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]),
    "AVX2": (32, _AVX2),
}
"""By PyTorch's name for each. Any other processor gets 16 bytes: NEON or SSE2."""


class BuildError(RuntimeError):
    pass


def _vector_unit() -> tuple[int, list[str]]:
    width, flags = VECTOR_UNITS.get(torch.backends.cpu.get_cpu_capability(), (16, []))
    has_pairs = width == 64 and torch.cpu.get_capabilities().get("avx512_bf16")
    return width, [*flags, "-mavx512bf16"] if has_pairs else flags


@functools.cache
def _cache_bytes() -> tuple[int, int]:
    """The last level's and the second's, as Linux lists them.

    Elsewhere, sizes at which nothing bypasses the first, and a product's blocks fit any second.
    """
    sizes = {
        int(path.with_name("level").read_text()): int(path.read_text().rstrip("K\n")) << 10
        for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    }
    return max(sizes.values(), default=1 << 40), sizes.get(2, 512 << 10)


def processor() -> Processor:
    width = _vector_unit()[0]
    registers = 32 if width == 64 or os.uname().machine in ("aarch64", "arm64") else 16
    return Processor(width, torch.get_num_threads(), *_cache_bytes(), registers)


def _compiler() -> list[str]:
    advice = (
        "Install g++ or clang++ (Debian and Ubuntu: `apt install g++`; Fedora: `dnf install "
        "gcc-c++`; macOS: `xcode-select --install`), or set CXX to a C++17 compiler."
    )
    if chosen := os.environ.get("CXX", "").strip():
        program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if found := shutil.which(program):
            return [found, *arguments]
        raise UsageError(f"CXX is {chosen!r}, which is not a program. {advice}")
    for name in ("g++", "clang++", "c++"):
        if found := shutil.which(name):
            return [found]
    raise UsageError(f"loopfuse needs a C++ compiler for CPU tensors, and found none. {advice}")


@functools.cache
def _headers() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(TEMPLATES.glob("*.h"))]


def command() -> list[str]:
    undefined = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return [*_compiler(), *FLAGS, *_vector_unit()[1], "-shared", *undefined]


def build(source: str) -> ctypes.CDLL:
    """A loaded library, from the cache if it is there."""
    words = command()
    program = Path(words[0]).resolve().stat()
    key = source, words, _headers(), program.st_size, program.st_mtime, os.uname().machine
    path = cache.path_for(key, ".so")
    if cache.read(path) is not None:
        with contextlib.suppress(OSError):  # trimmed just now, or built against a newer C library
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(prefix="loopfuse-") as folder:
        library = Path(folder) / path.name
        arguments = [*words, "-I", str(TEMPLATES), "-x", "c++", "-", "-o", str(library)]
        result = subprocess.run(arguments, input=source, capture_output=True, text=True)
        if result.returncode:
            raise BuildError(f"{words[0]} failed to build a kernel:\n{result.stderr[:4000]}")
        with contextlib.suppress(OSError):  # either folder may forbid running code
            return ctypes.CDLL(str(cache.write(path, library.read_bytes())))
        return ctypes.CDLL(str(library))
