"""The backend as users meet it: options, errors, the cache and the rest of PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from bench.demo import Block


def run_python(code, folder, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, cwd=folder, capture_output=True, text=True
    )


FIRST_CALL = """
import sys, torch
print(torch.compile(lambda x: x * 2 + 1, backend="loopfuse")(torch.ones(3)).tolist())
print([x for x in ("ir", "lowering", "scheduler") if f"torch._inductor.{x}" in sys.modules])
"""


def test_works_with_no_import_and_reuses_its_cache(tmp_path):
    folder = tmp_path / "a folder with spaces"
    entries = []
    for _ in range(2):
        result = run_python(FIRST_CALL, tmp_path, LOOPFUSE_CACHE_DIR=str(folder))
        assert result.stdout.splitlines() == ["[3.0, 3.0, 3.0]", "[]"], result.stderr
        entries.append({path: path.stat().st_ino for path in folder.rglob("*.so")})
    assert len(entries[0]) == 2 and entries[0] == entries[1]


def test_triton_target_under_the_interpreter_setting(tmp_path):
    code = FIRST_CALL.replace('"loopfuse"', '"loopfuse", options={"target": "triton"}')
    result = run_python(code, tmp_path, TRITON_INTERPRET="1")
    assert result.stdout.startswith("[3.0, 3.0, 3.0]"), result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fast": True}}, "no option 'fast'. The options are: target, autotune"),
        ({"options": {"target": "metal"}}, "must be 'auto' or 'triton', not 'metal'"),
        ({"mode": "quick"}, "no mode 'quick'. The modes are: default, reduce-overhead"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="loopfuse", **settings)(torch.ones(2))


@pytest.mark.parametrize("variable", ["CXX", "PATH"])
def test_missing_compiler_says_what_to_install(monkeypatch, variable):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, "/nowhere")
    with pytest.raises(Exception, match=r"Install g\+\+ or clang\+\+"):
        torch.compile(lambda x: x + 1, backend="loopfuse")(torch.ones(2))


@pytest.mark.parametrize("threads", [1, 3, 6])
def test_any_number_of_threads(threads):
    torch.set_num_threads(threads)
    function = lambda x: (
        x.softmax(1),
        x.sum(0),
        x.sum(),
        x.transpose(0, 2).contiguous(),
        x.cumsum(2),
    )
    x = torch.randn(7, 301, 130, dtype=torch.float64)
    compiled = torch.compile(function, backend="loopfuse")
    torch.testing.assert_close(compiled(x), function(x))
    torch.testing.assert_close(compiled(x), compiled(x), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_use_torchs_own_pool(tmp_path, threads):
    code = f"""
import os, torch
torch.set_num_threads({threads})
count = lambda: len(os.listdir("/proc/self/task"))
compiled = torch.compile(lambda x: x.exp(), backend="loopfuse", dynamic=True)
compiled(torch.empty(9))
counts = [count()]
for function in (compiled, torch.neg):
    function(torch.empty(2_000_000))
    counts.append(count())
print(counts[1] - counts[0], counts[2] - counts[1])
"""
    result = run_python(code, tmp_path)
    assert result.stdout.split() == [str(threads - 1), "0"], result.stderr


def test_ten_training_steps_follow_eager(target):
    def losses(compile):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(50, 32), Block(32, 4), Block(32, 4), torch.nn.Linear(32, 50)
        model = torch.nn.Sequential(*layers).to(target.device)
        tokens = torch.randint(50, (2, 10), device=target.device)
        loss_of = compile(
            lambda: F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        )
        optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(10):
            optimiser.zero_grad()
            (loss := loss_of()).backward()
            optimiser.step()
            yield loss.item()

    with loopfuse.record() as compilations:
        got = list(losses(target.compile))
    assert got == pytest.approx(list(losses(lambda function: function)), rel=1e-4)
    assert got[-1] < got[0] / 2
    assert len(compilations) == 2
    assert all(
        "mm" in name or "attention" in name for c in compilations for name, _ in c.aten_calls
    )
