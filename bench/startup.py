"""What a user waits for besides kernels: `python -m bench.startup first|call|scaling`."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import loopfuse
from bench import measure
from bench.demo import Block
from loopfuse import timing


def residual_net():
    class Unit(nn.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    def convolution(before, after, stride=1):
        return nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)

    layers = [*convolution(3, 16), nn.ReLU(), nn.MaxPool2d(2)]
    for width in (16, 32, 64):
        layers += [Unit(*convolution(width, width), nn.ReLU(), *convolution(width, width))]
        layers += [*convolution(width, 2 * width, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


MODELS = {
    "one kernel": lambda: (lambda x: (x * 2).softmax(-1), torch.randn(64, 300)),
    "text encoder": lambda: (
        nn.Sequential(nn.Embedding(999, 256), *(Block(256, 4) for _ in range(6))).eval(),
        torch.randint(999, (1, 48)),
    ),
    "convolutional net": lambda: (residual_net().eval(), torch.randn(1, 3, 64, 64)),
}


def in_new_process(call: str, **environment: str) -> str:
    command = [sys.executable, "-c", f"from bench.startup import *; print({call})"]
    printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    return printed.splitlines()[-1]


def first_result_seconds(name: str, backend: str) -> float:
    model, x = MODELS[name]()
    start = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend)(x)
    return time.perf_counter() - start


def first() -> None:
    """From `torch.compile` to the first result, in a new process."""
    print("| seconds | Inductor, empty | loopfuse, empty | Inductor, filled | loopfuse, filled |")
    gains = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(
                ("TORCHINDUCTOR_CACHE_DIR", "LOOPFUSE_CACHE_DIR", "TMPDIR"), folder
            )
            times = [
                float(in_new_process(f"first_result_seconds({name!r}, {backend!r})", **caches))
                for backend in ("inductor", "loopfuse") * 2
            ]
        gains.append((times[0] / times[1], times[2] / times[3]))
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)
    empty, filled = map(statistics.geometric_mean, zip(*gains, strict=True))
    print(f"Geometric means: {empty:.2f}x sooner with empty caches, {filled:.2f}x with filled ones")


def call() -> None:
    """Microseconds for `x + 3` on 8 elements."""
    x = torch.randn(8)
    versions = {
        "eager": lambda x: x + 3,
        "a backend that does nothing": torch.compile(
            lambda x: x + 3, backend=lambda *_: lambda x: (x,)
        ),
        "inductor": torch.compile(lambda x: x + 3),
        "loopfuse": torch.compile(lambda x: x + 3, backend="loopfuse"),
    }
    calls = {name: measure.as_call(each, (x,)) for name, each in versions.items()}
    print({name: round(each, 1) for name, each in timing.time_in_turn(calls, "cpu").items()})


def chain(x, count):
    for at in range(count // 2):
        x = (x + at).sin()
    return x


def fan(x, count):
    return [(x + at).sin() for at in range(count // 2)]


def diamonds(x, count):
    for at in range(count // 4):
        x = (x + at).sin() * x.sum(at % 2, keepdim=True)
    return x


def own_cost(shape: str, count: int) -> str:
    """Seconds, and the peak megabytes of this process beyond its start."""
    peak = lambda who: resource.getrusage(who).ru_maxrss / 1024
    torch.compile(chain, backend="loopfuse")(torch.randn(3), 2)
    before = peak(resource.RUSAGE_SELF)
    with loopfuse.record() as compilations:
        torch.compile(globals()[shape], backend="loopfuse", dynamic=False)(
            torch.randn(24, 40), count
        )
    seconds = sum(sum(each.seconds.values()) for each in compilations)
    return f"{seconds:.1f} s, {peak(resource.RUSAGE_SELF) - before:.0f} MB"


def scaling() -> None:
    """The compiler's own seconds, builds included. The memory includes PyTorch's tracing."""
    for shape in ("chain", "fan", "diamonds"):
        for count in (1000, 10_000):
            with tempfile.TemporaryDirectory() as folder:
                cost = in_new_process(f"own_cost({shape!r}, {count})", LOOPFUSE_CACHE_DIR=folder)
            print(f"{shape} of {count} operators: {cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.startup", description=__doc__)
    parser.add_argument("what", choices=("first", "call", "scaling"))
    globals()[parser.parse_args().what]()


if __name__ == "__main__":
    main()
