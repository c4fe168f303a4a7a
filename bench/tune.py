"""Searches each workload's tilings on a GPU, to show where the defaults fall short.

`python -m bench.tune [NAME...]`. Processes compile side by side, and take turns on the card.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch

from bench import measure
from bench.workloads import WORKLOADS
from loopfuse.runtime import autotune
from loopfuse.runtime.gpu import Gpu
from loopfuse.runtime.native import core_count


def brief(choice) -> str:
    tiling = f"{choice.rows}x{choice.width} w{choice.warps} c{choice.chunks} s{choice.stages}"
    return f"{choice.strategy.name[:4]} {tiling}"


def tune(name: str, card_lock) -> str:
    lines, prepare = [name], Gpu.prepare

    def prepare_off_the_card(self, variants):
        torch.cuda.synchronize()
        card_lock.release()
        try:
            prepare(self, variants)
        finally:
            card_lock.acquire()

    def search_and_report(launcher, sizes, *arguments):
        times = autotune.search(launcher, sizes, *arguments)
        default = launcher.planner.default(sizes)
        moved = launcher.planner.plan(default, sizes).bytes_moved
        rate = moved / times[default] / 1e3
        lines.append(f"  default {brief(default)}: {times[default]:.1f} us, {rate:.0f} GB/s")
        fastest = sorted(times, key=times.get)[:5]
        lines.append("    " + "; ".join(f"{brief(c)}: {times[c]:.1f}" for c in fastest))
        return default

    torch.compiler.reset()
    torch.cuda.init()
    with (
        card_lock,
        patch.object(Gpu, "prepare", prepare_off_the_card),
        patch.object(autotune, "best_choice", search_and_report),
    ):
        function, args = WORKLOADS[name].program("gpu", "cuda")
        measure.as_call(
            torch.compile(function, backend="loopfuse", options={"autotune": True}), args
        )()
        del args
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return "\n".join(lines)


def main() -> None:
    names = [name for name in WORKLOADS if any(part in name for part in sys.argv[1:] or [""])]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(core_count(), context) as pool:
        card_lock = manager.Lock()
        for report in [pool.submit(tune, name, card_lock) for name in names]:
            print(report.exception() or report.result(), flush=True)


if __name__ == "__main__":
    main()
