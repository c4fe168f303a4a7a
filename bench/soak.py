"""Behaviour over time and under load, on Linux: `python -m bench.soak`."""

import gc
import os
import subprocess
import sys
import tempfile

import torch

from bench.demo import Block
from bench.memory import resident
from loopfuse import timing


def growth(step, count):
    """Megabytes over the last four fifths of `count` steps."""
    for number in range(count):
        if number == count // 5:
            gc.collect()
            before = resident("VmRSS")
        step(number)
    gc.collect()
    return resident("VmRSS") - before


def recompile(backend, number):
    torch.compiler.reset()
    torch.compile(lambda x: (x * 1.5).softmax(1), backend=backend)(torch.ones(9, 20 + number))


def beside_a_rival(width, length):
    torch.compiler.reset()
    model = torch.nn.Sequential(*(Block(width, 6) for _ in range(4))).eval()
    compiled, x = torch.compile(model, backend="loopfuse"), torch.randn(1, length, width)
    calls = {"eager": lambda: model(x), "loopfuse": lambda: compiled(x)}
    quiet = timing.time_in_turn(calls, "cpu")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            # A batch must span many of the system's time slices.
            busy = timing.time_in_turn(calls, "cpu", seconds=0.5)
        finally:
            rival.kill()
    for name in calls:
        yield f"{quiet[name] / 1e3:.3g} to {busy[name] / 1e3:.3g} ({busy[name] / quiet[name]:.1f}x)"


@torch.no_grad()
def main():
    block = Block(32, 2).eval()
    compiled = torch.compile(block, backend="loopfuse", dynamic=True)
    inputs = [torch.randn(2, length, 32) for length in range(3, 40)]
    print(f"100,000 calls: {growth(lambda n: compiled(inputs[n % 37]), 100_000):+.1f} MB")
    for backend in ("loopfuse", "aot_eager"):
        grown = growth(lambda n, backend=backend: recompile(backend, n), 500)
        print(f"500 recompiles with {backend}: {grown:+.1f} MB")

    print("\n| beside a busy process, ms | eager | loopfuse |\n|---|--:|--:|")
    for width, length in ((96, 32), (384, 128), (768, 256)):
        print(f"| 4 blocks, {length} by {width} |", " | ".join(beside_a_rival(width, length)), "|")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LOOPFUSE_CACHE_DIR"]:
        main()
