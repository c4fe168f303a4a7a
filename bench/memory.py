"""Peak memory beside eager's, on Linux: `python -m bench.memory workloads|models [NAME ...]`.

It is the rise in resident memory over three calls, from a state in which nothing is kept. The C
library is told to give freed blocks back at once, so that this counts what is in use.
"""

import ctypes
import gc
import re
import sys
from pathlib import Path

import torch

import loopfuse
from bench import measure
from bench.architectures import MODELS, TRAINED
from bench.models import as_step
from bench.workloads import WORKLOADS

LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(call):
    call()
    loopfuse.release_memory()
    gc.collect()
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    for _ in range(3):
        call()
    return resident("VmHWM") - before


def versions(kind, name):
    if kind == "workloads":
        function, args = WORKLOADS[name].program("large", "cpu")
        return [
            measure.as_call(f, args)
            for f in (function, torch.compile(function, backend="loopfuse"))
        ]
    model, args = MODELS[name][0](MODELS[name][1][-1])
    both = model, torch.compile(model, backend="loopfuse")
    if name in TRAINED:
        return [as_step(model, function, args) for function in both]
    return [torch.no_grad()(measure.as_call(function, args)) for function in both]


def main(kind, *parts):
    LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 16)
    print("| peak MB | eager | loopfuse |\n|---|--:|--:|")
    for name in WORKLOADS if kind == "workloads" else MODELS:
        if any(part in name for part in parts or [""]):
            torch.compiler.reset()
            eager, ours = map(peak_megabytes, versions(kind, name))
            print(f"| {name} | {eager:.1f} | {ours:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
