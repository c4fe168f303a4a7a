"""What loopfuse needs from this machine, whether it is there, and how to mend it."""

import importlib.metadata
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from loopfuse.errors import UsageError
from loopfuse.runtime import cache, native, toolchain


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    remedy: str = ""
    is_fatal: bool = False


def _compiler() -> Finding:
    try:
        version = subprocess.run(
            [toolchain.command()[0], "--version"], capture_output=True, text=True
        )
        toolchain.build('#include "loops.h"\n')
    except (toolchain.BuildError, UsageError, OSError) as error:
        return Finding("compiler", "it cannot build kernels", str(error)[:600], is_fatal=True)
    return Finding("compiler", version.stdout.partition("\n")[0])


def _vector_unit() -> Finding:
    cpu, name = toolchain.processor(), torch.backends.cpu.get_cpu_capability()
    state = f"{name}, {cpu.vector_bytes * 8} bits"
    has = torch.cpu.get_capabilities()
    is_held_back = cpu.vector_bytes < (64 if has.get("avx512_bw") else 32 if has.get("avx2") else 0)
    return Finding(
        "vector unit", state, "Unset ATEN_CPU_CAPABILITY to use wider vectors." * is_held_back
    )


def _threads() -> Finding:
    threads, cores = torch.get_num_threads(), native.core_count()
    if not native.has_openmp():
        return Finding(
            "OpenMP",
            "this PyTorch has none, so kernels use one thread",
            "Install PyTorch from PyPI.",
        )
    remedy = f"Set OMP_NUM_THREADS to {cores} or fewer." * (threads > cores)
    return Finding("OpenMP", f"PyTorch's, with {threads} threads on {cores} cores", remedy)


def _triton() -> Finding:
    try:
        return Finding("Triton", importlib.metadata.version("triton"))
    except importlib.metadata.PackageNotFoundError:
        remedy = "For GPU tensors and `gen --target triton`: pip install triton"
        return Finding("Triton", "not installed", remedy, is_fatal=torch.cuda.is_available())


def _gpu() -> Finding:
    if torch.cuda.is_available():
        return Finding(
            "GPU", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        )
    is_built = torch.version.cuda or torch.version.hip
    remedy = (
        "check the driver and CUDA_VISIBLE_DEVICES" if is_built else "install PyTorch's CUDA build"
    )
    return Finding("GPU", "none, which CPU tensors do not need", f"To use one, {remedy}.")


def _cache() -> Finding:
    if problem := cache.problem():
        remedy = "Set LOOPFUSE_CACHE_DIR to a folder that only you can write to."
        return Finding("cache", f"{problem}, so each process builds anew", remedy)
    return Finding("cache", str(cache.directory()))


_CHECKS: list[Callable[[], Finding]] = [_compiler, _vector_unit, _threads, _triton, _gpu, _cache]


def findings() -> Iterator[Finding]:
    yield Finding("PyTorch", torch.__version__)
    yield from (check() for check in _CHECKS)
