"""Generated modules beside the same functions through the backend: `python -m bench.generated`."""

import runpy
import statistics
import tempfile
from pathlib import Path

import torch

import loopfuse
from bench import measure
from bench.workloads import WORKLOADS
from loopfuse import timing

NAMES = """
    bias_gelu swiglu layer_norm masked_softmax rotary lstm_cell quantise_rows column_statistics
    cumulative_sum gather_pool
""".split()


def main():
    print("| us | backend | generated |\n|---|--:|--:|")
    ratios = []
    for name in NAMES:
        function, args = WORKLOADS[name].program("medium", "cpu")
        with tempfile.TemporaryDirectory() as folder:
            loopfuse.generate(function, args, name=name, output=folder)
            versions = {
                "backend": torch.compile(function, backend="loopfuse", dynamic=False),
                "generated": runpy.run_path(str(Path(folder) / f"{name}.py"))[name],
            }
            assert measure.relative_error(
                versions["generated"], function, args
            ) <= measure.tolerance(args)
            calls = {key: measure.as_call(each, args) for key, each in versions.items()}
            backend, generated = timing.time_in_turn(calls, "cpu").values()
        ratios.append(backend / generated)
        print(f"| {name} | {backend:.0f} | {generated:.0f} |", flush=True)
    print(f"Generated modules are {statistics.geometric_mean(ratios):.2f}x as fast")


if __name__ == "__main__":
    main()
