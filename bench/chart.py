"""docs/performance.svg and the table beside it: `python -m bench.chart RESULTS.json`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PATH = Path(__file__).parent.parent / "docs" / "performance.svg"
MARKERS = {"small": ".", "medium": "o", "large": "s"}


def gain(result):
    times = result["microseconds"]
    return min(times["eager"], times["inductor"]) / times["loopfuse"]


def main(path):
    report = json.loads(Path(path).read_text(encoding="utf-8"))
    cases = {tuple(r["case"][k] for k in ("name", "size", "dynamic")): r for r in report["results"]}
    names = list(dict.fromkeys(name for name, _, _ in cases))
    print("| workload | eager | Inductor | loopfuse | copy | small | medium | large | dynamic |")
    print("|---|" + "--:|" * 8)
    for name in names:
        middle = cases[name, "medium", False]
        times = [
            f"{x:.0f}" for x in (*middle["microseconds"].values(), middle["copy_microseconds"])
        ]
        static, dynamic = (
            [f"{gain(cases[name, s, d]):.1f}" for s in MARKERS] for d in (False, True)
        )
        print("|", " | ".join([name, *times, *static, ", ".join(dynamic)]), "|")

    names.sort(key=lambda name: gain(cases[name, "medium", False]))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = plt.subplots(figsize=(7, 0.16 * len(names) + 1), layout="constrained")
    for size, marker in MARKERS.items():
        gains = [gain(cases[name, size, False]) for name in names]
        axes.plot(gains, names, marker, markersize=4, label=size)
    axes.set(
        xscale="log", ylim=(-1, len(names)), xlabel="speed over the faster of eager and Inductor"
    )
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick}x" for tick in ticks])
    axes.set_title(report["hardware"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(PATH, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
