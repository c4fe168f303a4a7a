"""Times eager, Inductor and loopfuse through torch.compile, in turn, and checks the results."""

import argparse
import atexit
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import loopfuse
from bench import measure
from bench.traffic import least_bytes
from bench.workloads import WORKLOADS
from loopfuse import timing

BACKENDS = ("inductor", "loopfuse")


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    device: str
    dynamic: bool


@dataclass(frozen=True)
class Result:
    case: Case
    microseconds: dict[str, float]
    least_bytes: int
    copy_microseconds: float
    """For a plain copy that moves as many bytes: the limit that memory sets."""
    error: float
    is_right: bool

    @property
    def weak_family(self) -> str | None:
        return "dynamic shapes" if self.case.dynamic else WORKLOADS[self.case.name].weak_family

    def speedup(self, *peers: str) -> float:
        return min(self.microseconds[peer] for peer in peers) / self.microseconds["loopfuse"]


def compile_case(case: Case):
    torch.compiler.reset()
    function, args = WORKLOADS[case.name].program(case.size, case.device)
    compiled = {b: torch.compile(function, backend=b, dynamic=case.dynamic) for b in BACKENDS}
    return {"eager": function, **compiled}, args


def fill_caches(case: Case) -> None:
    functions, args = compile_case(case)
    for backend in BACKENDS:
        measure.as_call(functions[backend], args)()
    del functions, args
    torch.cuda.empty_cache()


def run(case: Case) -> Result:
    functions, args = compile_case(case)
    with loopfuse.record() as compilations:
        error = measure.relative_error(functions["loopfuse"], functions["eager"], args)
    calls = {name: measure.as_call(function, args) for name, function in functions.items()}
    for call in calls.values():
        call()
    times = timing.time_in_turn(calls, case.device)
    is_right = WORKLOADS[case.name].is_random or error <= measure.tolerance(args)
    traffic = least_bytes(compilations)
    return Result(
        case, times, traffic, timing.copy_microseconds(traffic, case.device), error, is_right
    )


def precompile(cases: list[Case], jobs: int) -> None:
    """Compile in several processes. What Inductor tuned amid that load is then thrown away."""
    folder = tempfile.mkdtemp(prefix="bench-inductor-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if cases[0].device == "cuda":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_caches, cases))
    for tuned in Path(folder).rglob("*.best_config"):
        tuned.unlink()


def summarise(results: list[Result]) -> dict[str, float]:
    def mean(chosen: list[Result], *peers: str) -> float:
        return statistics.geometric_mean(result.speedup(*peers) for result in chosen)

    summary = {}
    for label, dynamic in (("static", False), ("dynamic", True)):
        if chosen := [result for result in results if result.case.dynamic == dynamic]:
            summary[f"{label}, over eager"] = mean(chosen, "eager")
            summary[f"{label}, over Inductor"] = mean(chosen, "inductor")
            summary[f"{label}, over the faster of the two"] = mean(chosen, "eager", "inductor")
            sizes = dict.fromkeys(result.case.size for result in chosen)
            for size in sizes if len(sizes) > 1 else ():
                of_size = [result for result in chosen if result.case.size == size]
                summary[f"{label}, {size}, over the faster"] = mean(of_size, "eager", "inductor")
    if results[0].case.device == "cuda":
        families = dict.fromkeys(filter(None, (result.weak_family for result in results)))
        means = {f: mean([r for r in results if r.weak_family == f], "inductor") for f in families}
        summary |= {f"{family}, over Inductor": value for family, value in means.items()}
        if means:
            summary["those families, over Inductor"] = statistics.geometric_mean(means.values())
    return summary


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of workload names (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--shapes", choices=("static", "dynamic", "both"), default="static")
    parser.add_argument(
        "--sizes",
        nargs="+",
        help="small, medium, large or gpu. Any other word seeds a draw of new shapes",
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile beforehand")
    parser.add_argument("--output", type=Path, help="also write the results here, as JSON")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if any(part in name for part in options.names or [""])]
    if not names:
        parser.error(f"no workload matches. They are: {', '.join(WORKLOADS)}")
    modes = {"static": [False], "dynamic": [True], "both": [False, True]}[options.shapes]
    sizes = options.sizes or (["gpu"] if options.device == "cuda" else ["small", "medium", "large"])
    cases = [Case(n, size, options.device, mode) for mode in modes for n in names for size in sizes]
    if options.jobs > 1:
        precompile(cases, options.jobs)

    machine, bandwidth = measure.hardware(options.device), measure.copy_bandwidth(options.device)
    print(f"{machine}. A copy moves {bandwidth:.0f} GB/s.\n")
    print("| workload | eager us | Inductor us | loopfuse us | copy us | over the faster peer |")
    print("|---|--:|--:|--:|--:|--:|")
    results = []
    for case in cases:
        results.append(result := run(case))
        times = " | ".join(f"{each:.1f}" for each in result.microseconds.values())
        figures = f"{result.copy_microseconds:.1f} | {result.speedup('eager', 'inductor'):.2f}"
        verdict = "" if result.is_right else f" WRONG by {result.error:.1e}"
        label = (
            f"{case.name} {list(WORKLOADS[case.name].dimensions(case.size))}"
            + " dynamic" * case.dynamic
        )
        print(f"| {label} | {times} | {figures} |{verdict}", flush=True)

    summary = summarise(results)
    print("\nGeometric means:", *(f"- {name}: {x:.2f}x" for name, x in summary.items()), sep="\n")
    if options.output:
        report = {"hardware": machine, "copy_gb_per_s": bandwidth, "geometric_means": summary}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(report | {"results": list(map(asdict, results))}))
    return 0 if all(result.is_right for result in results) else 1
