"""Timing several versions of a call side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Call = Callable[[], Any]


def time_in_turn(
    calls: Mapping[str, Call], device: str, rounds: int = 9, seconds: float = 0.01
) -> dict[str, float]:
    """The median microseconds for a call, of batches that alternate between the contenders.

    Each has `rounds` batches of about `seconds`.
    """
    wait: Call = torch.cuda.synchronize if device == "cuda" else lambda: None

    def batch(call: Call, count: int) -> float:
        call()
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = {name: max(int(seconds / batch(call, 2)), 1) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(batch(call, counts[name]))
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def copy_microseconds(traffic: int, device: str) -> float:
    """For a copy that reads and writes `traffic` bytes in all, into memory that exists."""
    source = torch.randn(traffic // 8, device=device)
    target = torch.empty_like(source)
    return time_in_turn({"": lambda: target.copy_(source)}, device)[""]
