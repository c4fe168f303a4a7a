"""A slice of the other tests under sanitizers and guard pages, and very large tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import Target

SLICE = [
    "tests/test_generated_programs.py::test_generated_programs",
    "tests/test_products.py::test_every_route_at_ragged_sizes",
    "tests/test_products.py::test_attention_is_one_kernel",
    "tests/test_freeze.py::test_it_is_a_snapshot_in_eval_mode_with_folded_and_packed_weights",
    "tests/test_cpp_schedules.py::test_short_rows_are_transposed_once",
    "-k",
    "not (float64 or float16 or plain or causal)",
]


def run_slice(*options, **environment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "--targets=cpp",
        "--programs=15",
        *options,
        *SLICE,
    ]
    root = Path(__file__).parent.parent
    run = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-3000:] + run.stderr[:3000]


def test_under_guard_pages():
    run_slice("--guard-pages")


def test_under_sanitizers():
    find = lambda name: subprocess.check_output(
        ["g++", f"-print-file-name={name}"], text=True
    ).strip()
    if not Path(runtime := find("libasan.so")).is_absolute():
        pytest.skip("it needs g++ with libasan")
    run_slice(
        CXX="g++ -fsanitize=address,undefined -fno-sanitize-recover=all",
        LD_PRELOAD=f"{runtime} {find('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_more_elements_than_32_bits_can_count(dynamic):
    def function(rows, row, places):
        large = rows[:, None] + row
        return large, large.flatten()[places], large.flatten().argmax(), large.amax(0)

    rows, row = (
        torch.zeros(2**15 + 3, dtype=torch.uint8),
        torch.randint(9, (2**16,), dtype=torch.uint8),
    )
    rows[-1], count = 100, len(rows) * len(row)
    large, chosen, best, peaks = Target("cpp").compile(function, dynamic)(
        rows, row, torch.tensor([5, count - 1])
    )
    assert torch.equal(large[-1], row + 100) and torch.equal(large[2**15], row)
    assert chosen.tolist() == [row[5], row[-1] + 100] and torch.equal(peaks, row + 100)
    assert best == count - len(row) + row.argmax() > 2**31
