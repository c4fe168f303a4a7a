"""Launches and bytes moved at GPU size, against the least possible: `python -m bench.traffic`.

It needs no GPU. The workloads are traced on memory that is never touched, and planned for an H100.
"""

from collections.abc import Iterator
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only

import loopfuse
from bench.workloads import WORKLOADS, Workload
from loopfuse.compiler.graph import values_in
from loopfuse.compiler.triton.plan import Plan, Planner
from loopfuse.compiler.triton.tiling import Card
from loopfuse.runtime.triton_build import H100
from loopfuse.runtime.triton_launch import Launcher


def trace(workload: Workload, dynamic: bool = False) -> list[loopfuse.Compilation]:
    """The forward and backward graphs at GPU size. No kernel runs and no memory is touched."""
    function, args = workload.program("gpu", "meta")
    untouched = lambda x: torch.empty_like(x, device="cpu").requires_grad_(x.requires_grad)
    args = tree_map_only(torch.Tensor, untouched, args)
    torch.compiler.reset()
    compiled = torch.compile(
        function, backend="loopfuse", dynamic=dynamic, options={"target": "triton"}
    )
    with loopfuse.record() as compilations, patch.object(Launcher, "launch", lambda *_: None):
        output = compiled(*args)
        if isinstance(output, torch.Tensor) and output.requires_grad:
            leaves = [x for x in args if x.requires_grad]
            torch.autograd.grad(output, leaves, torch.empty_like(output))
    return compilations


def plans(compilations: list[loopfuse.Compilation], card: Card = H100) -> Iterator[Plan]:
    for compilation in compilations:
        hints = compilation.host.graph.hints
        for launch in compilation.host.launches:
            planner = Planner(launch, card)
            yield planner.plan(planner.default(hints), hints)


def least_bytes(compilations: list[loopfuse.Compilation]) -> int:
    """Each graph's inputs read once, and its outputs and mutated inputs written once."""
    total = 0
    for compilation in compilations:
        graph = compilation.host.graph
        kernels = [kernel for launch in compilation.host.launches for kernel in launch.kernels]
        read = {b.storage for k in kernels for b, _ in k.accesses[len(k.all_stores) :]}
        written = {buffer for kernel in kernels for buffer in kernel.written}
        visible = {*graph.inputs, *(value.storage for value in values_in(compilation.host.outputs))}
        for buffer in (*(read & set(graph.inputs)), *(written & visible)):
            total += buffer.bytes.evaluate(graph.hints)
    return total


def main() -> None:
    print("| workload | launches | MB moved | least MB | ratio |\n|---|--:|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        compilations = trace(workload)
        planned = list(plans(compilations))
        launches = sum(len(plan.programs) for plan in planned)
        moved, least = sum(plan.bytes_moved for plan in planned), least_bytes(compilations)
        print(
            f"| {name} | {launches} | {moved / 1e6:.2f} | {least / 1e6:.2f} | {moved / least:.2f} |"
        )


if __name__ == "__main__":
    main()
