"""Joins the host program's text with the launches and the functions that it names."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loopfuse.compiler.cpp.plan import Plan, plan
from loopfuse.compiler.host import HostProgram
from loopfuse.compiler.host_printer import HostSource
from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.tensor import DTYPES
from loopfuse.options import Options
from loopfuse.runtime import native, toolchain
from loopfuse.runtime.modules import execute
from loopfuse.runtime.operands import conform
from loopfuse.runtime.recycling import recycled


@dataclass(frozen=True)
class Program:
    """A graph as text. Where it has no Triton launch, this is all that running it takes."""

    host: HostSource
    plans: dict[str, Plan]
    calls_nothing: bool


def plan_launches(host: HostProgram) -> dict[str, Plan]:
    on_cpu = [launch for launch in host.launches if launch.device not in host.on_triton]
    return {each.name: plan(each, toolchain.processor(), host.graph.hints) for each in on_cpu}


def build_triton(host: HostProgram, options: Options) -> tuple[dict[str, object], dict[str, str]]:
    """Each Triton launch as a callable, and as source code."""
    if not (on_gpu := [launch for launch in host.launches if launch.device in host.on_triton]):
        return {}, {}
    from loopfuse.runtime import triton_launch  # importing Triton takes a while

    launchers = {each.name: triton_launch.Launcher(each, options.autotune) for each in on_gpu}
    sources = triton_launch.prepare(launchers, host.graph.hints)
    return {name: launcher.launch for name, launcher in launchers.items()}, sources


_HOST_NAMES: dict[str, object] = {
    "empty_cpu": internals.empty_strided_cpu,
    "empty_cuda": internals.empty_strided_cuda,
    "recycled": recycled,
    "view": internals.reinterpret_tensor,
    "conform": conform,
    "get_threads": torch.get_num_threads,
    "get_stream": internals.current_raw_stream,
    "enter_device": internals.exchange_device,
    "leave_device": internals.restore_device,
    "profiler": torch.autograd.profiler,
    "math": math,
    "torch": torch,
    **{dtype.value: torch_dtype for torch_dtype, dtype in DTYPES.items()},
}


def link(program: Program, triton_launches: Mapping[str, object]) -> Run:
    names = {**_HOST_NAMES, **program.host.bindings, **triton_launches}
    if plans := program.plans:
        executor, homes = native.load(f for p in plans.values() for f in p.functions)
        names |= {"execute": executor.execute, "libraries": homes}  # which keeps them loaded
        addresses = {name: library.addresses[name] for name, library in homes.items()}
        for name, each in plans.items():
            tables = native.Tables(each.source, {f.name: addresses[f.name] for f in each.functions})
            names[name] = tables[()] if each.is_static else tables
            names[f"profiled_{name}"] = functools.partial(executor.execute_profiled, each.labels)
    run: Run = execute(program.host.text, names)["run"]
    vars(run)["calls_nothing"] = program.calls_nothing
    return run
