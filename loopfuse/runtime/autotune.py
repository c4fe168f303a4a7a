"""`mode="max-autotune"`: climb from the default tiling to a faster one, and remember it on disk."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.host import Launch
from loopfuse.compiler.index import Sizes
from loopfuse.compiler.triton.plan import Plan, Planner
from loopfuse.compiler.triton.program import Program
from loopfuse.compiler.triton.tiling import Choice, Strategy
from loopfuse.runtime import cache
from loopfuse.runtime.gpu import Start, gpu
from loopfuse.runtime.triton_build import describe_toolchain

if TYPE_CHECKING:
    from loopfuse.runtime.triton_launch import Launcher

MAX_ROUNDS = 4
REPEATS = 7
WORTHWHILE = 0.99
"""A neighbour must take less than this share of the time, so that noise does not steer."""


def describe_timing_setup(device: torch.device) -> tuple[object, ...]:
    """Return all that the speed of generated code on `device` depends on, apart from its sizes."""
    if device.type != "cuda":
        return "the interpreter", cache.hash_own_source()
    card = gpu(device.index)
    return card.name, card.card, describe_toolchain(card.card), cache.hash_own_source()


def _build_key(planner: Planner, programs: Sequence[Program], sizes: Sizes) -> tuple[object, ...]:
    """Extents that differ by less than a factor of two share a result."""
    launch = planner.launch
    extents = [axis.extent.evaluate(sizes) for kernel in launch.kernels for axis in kernel.axes]
    return (
        describe_timing_setup(torch.device(launch.device.kind, launch.device.ordinal)),
        [program.variant for program in programs],
        [extent.bit_length() for extent in extents],
    )


def can_tune(launch: Launch) -> bool:
    """Return False in deterministic mode if the tiling of `launch` decides the order of a sum."""
    has_reductions = any(kernel.inner for kernel in launch.kernels)
    return not (has_reductions and torch.are_deterministic_algorithms_enabled())


def best_choice(
    launcher: Launcher,
    sizes: Sizes,
    unaligned: Collection[Buffer],
    tensors: Sequence[torch.Tensor],
    params: Sequence[Any],
) -> Choice:
    default = launcher.planner.default(sizes)
    programs = launcher.planner.plan(default, sizes, unaligned).programs
    key = _build_key(launcher.planner, programs, sizes)

    def find_best() -> bytes:
        times = search(launcher, sizes, unaligned, tensors, params)
        best = min(times, key=times.__getitem__)
        best = best if times[best] < WORTHWHILE * times[default] else default
        print(
            f"loopfuse: tuned {programs[0].variant.name} over {len(times)} tilings: "
            f"{times[default]:.1f} -> {times[best]:.1f} us",
            file=sys.stderr,
        )
        return json.dumps(asdict(best) | {"strategy": best.strategy.name}).encode()

    if not programs:
        return default
    stored = json.loads(cache.obtain(cache.path_for(key, ".json"), find_best))
    choice = Choice(**stored | {"strategy": Strategy[stored["strategy"]]})
    return choice if launcher.planner.allows(choice, sizes) else default


def search(
    launcher: Launcher,
    sizes: Sizes,
    unaligned: Collection[Buffer],
    tensors: Sequence[torch.Tensor],
    params: Sequence[Any],
) -> dict[Choice, float]:
    """The microseconds that each choice took. The caller's tensors are only read."""
    planner = launcher.planner
    card = gpu(planner.launch.device.ordinal)
    stores = [store for kernel in planner.launch.kernels for store in kernel.stores]
    updated = {store.buffer.storage for store in stores if store.is_in_place}
    stand_ins, restores = [], []
    for buffer, tensor in zip(planner.launch.buffers, tensors, strict=True):
        if buffer in updated:
            original = tensor.as_strided([buffer.span.evaluate(sizes)], [1])
            tensor = original.clone()
            restores.append((tensor, original))
        stand_ins.append(tensor)
    operands = [*(tensor.data_ptr() for tensor in stand_ins), *params]
    cache_bytes = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size
    evictor = torch.zeros(cache_bytes, dtype=torch.float32, device=tensors[0].device)

    def reset() -> None:
        for stand_in, original in restores:
            stand_in.copy_(original)
        evictor.amax()  # also keeps the GPU busy while the host enqueues what is timed

    times: dict[Choice, float] = {}
    best = planner.default(sizes)
    for _ in range(MAX_ROUNDS):
        fresh = [c for c in (best, *planner.neighbours(best, sizes)) if c not in times]
        plans: dict[Choice, Plan] = {
            choice: planner.plan(choice, sizes, unaligned) for choice in fresh
        }
        card.prepare(p.variant for plan in plans.values() for p in plan.programs)
        for choice, plan in plans.items():
            if all(card.fits(program.variant) for program in plan.programs):
                times[choice] = _time(launcher.bind(plan, sizes), operands, reset)
        fastest = min(times, key=times.__getitem__)
        if times[fastest] >= WORTHWHILE * times[best]:
            break
        best = fastest
    return times


def _time(start: Start, operands: Sequence[Any], reset: Callable[[], None]) -> float:
    stream = torch.cuda.current_stream().cuda_stream
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for before, after in events:
        reset()
        before.record()
        start(stream, operands)
        after.record()
    events[-1][1].synchronize()
    return 1000 * float(statistics.median(before.elapsed_time(after) for before, after in events))
