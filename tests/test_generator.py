"""`loopfuse gen`, and what it writes."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import loopfuse
from loopfuse.cli import main
from loopfuse.generator.prelude import _declarations
from loopfuse.runtime.triton_interpreter import interpreting
from tests import generator_sources

SOURCES = generator_sources.__file__

CASES = {
    "rms_norm": (f"{SOURCES}:rms_norm", ["BF16[B=64,512]", "bfloat16[512]", "eps=1e-5"], True),
    "masked_softmax": (f"{SOURCES}:masked_softmax", ["f32[B=4,T=40,T]", "bool[B,1,T]"], True),
    "statistics": (f"{SOURCES}:statistics", ["fp32[M=300,N=200]:transposed"], False),
    "pooled_rows": (f"{SOURCES}:pooled_rows", ["f32[50,D=32]", "i64[B=20,7]:below(50)"], True),
    "momentum_step": (f"{SOURCES}:momentum_step", [*["f64[N=5000]"] * 3, "rate=0.1"], False),
    "rotate": (f"{SOURCES}:rotate", ["f32[N=100,2]", "f32[N]"], False),
    "attend": (f"{SOURCES}:attend", ["f32[B=2,3,T=40,16]"] * 3, False),
    "top_half": (f"{SOURCES}:top_half", ["f32[B=8,30]:strides(64,2)"], False),
    "noisy": (f"{SOURCES}:noisy", ["f16[N=999]"], False),
    "Net": ("tests.generator_sources:Net", ["f32[B=4,3,12,12]:channels_last"], True),
    "gelu": ("torch.nn.functional.gelu", ["half[B=30,N=50]", "approximate=tanh"], False),
    "tanh": ("torch.tanh", ["float32[]"], False),
}


def gen(source, inputs, *options):
    arguments = [word for each in inputs for word in ("-i", each)]
    return CliRunner().invoke(main, ["gen", str(source), *arguments, *map(str, options)])


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(autouse=True)
def private_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def test_cpp_modules_match_eager_without_loopfuse(tmp_path):
    for source, inputs, backward in CASES.values():
        result = gen(source, inputs, "-o", tmp_path, *["--backward"] * backward)
        assert result.exit_code == 0, result.output
        assert ("It needs PyTorch for: sort" in result.output) == ("top_half" in source)
    for name in CASES.keys() - {"tanh"}:  # each test tries sizes besides the example's
        assert (
            len(re.findall(r"^    compare\(", (tmp_path / f"test_{name}.py").read_text(), re.M))
            == 2
        )
    script = (
        "import runpy, sys; sys.modules['loopfuse'] = None\n"
        "for path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"
    )
    tests = sorted(tmp_path.glob("test_*.py"))
    root = Path(SOURCES).parent.parent
    run = subprocess.run(
        [sys.executable, "-c", script, *tests], capture_output=True, text=True, cwd=root
    )
    assert run.stdout.count("matches the original") == len(CASES), run.stderr[-3000:]


@pytest.mark.parametrize("name", CASES)
def test_triton_modules_match_eager(name, tmp_path, triton_target):
    source, inputs, backward = CASES[name]
    options = "--target", "triton", "--arch", "sm_90", "-o", tmp_path, *["--backward"] * backward
    result = gen(source, inputs, *options)
    assert re.search(r"\d+ registers, 0 bytes spilled", result.output), result.output
    assert len(list(tmp_path.glob("*.cubin"))) == len(list(tmp_path.glob("*.ptx"))) > 0
    test = imported(tmp_path / f"test_{name}.py")
    trials = re.findall(r"^    compare\((.*)\)", (tmp_path / f"test_{name}.py").read_text(), re.M)
    if triton_target.name == "cuda":
        return getattr(test, f"test_{name}")()
    test.DEVICE, load, module = "cpu", test.load_original, imported(tmp_path / f"{name}.py")
    test.load_original = lambda at: getattr(module, name) if str(tmp_path) in at else load(at)
    with interpreting(vars(module)):
        for sizes in trials:
            test.compare(*map(int, filter(None, sizes.split(", "))))


PROGRAM = r"""
#include <stdio.h>
#include "rms_norm.h"
int main(void) {
  float x[3][20], weight[20], y[3][20];
  for (int at = 0; at < 60; ++at) x[at / 20][at % 20] = at - 7, weight[at % 20] = at % 20;
  if (rms_norm(x[0], weight, y[0], 3)) return 1;
  for (int at = 0; at < 60; ++at) printf("%.9g ", y[at / 20][at % 20]);
  return rms_norm(x[0], weight, y[0], -1) == 3 && *rms_norm_error() ? 0 : 2;
}
"""


def test_a_c_program_links_it(tmp_path):
    result = gen(f"{SOURCES}:rms_norm", ["f32[B,20]", "f32[20]"], "-o", tmp_path)
    command = result.output.partition("Build it without PyTorch: ")[2].split()
    subprocess.run(command, cwd=tmp_path, check=True)
    (tmp_path / "main.c").write_text(PROGRAM)
    link = ["cc", "-std=c11", "-Wall", "-Werror", "main.c", "./librms_norm.so", "-o", "main"]
    subprocess.run(link, cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./main"], cwd=tmp_path, text=True)
    want = generator_sources.rms_norm(torch.arange(60.0).view(3, 20) - 7, torch.arange(20.0))
    torch.testing.assert_close(torch.tensor(list(map(float, printed.split()))), want.flatten())
    code = (tmp_path / "rms_norm.cpp").read_text()
    assert "variance = x.float().pow(2).mean(-1, keepdim=True)" in code
    assert not re.search(r"\b(tanh|gather|transpose|Multiplication)\b *[({]", code)


def test_every_declaration_of_the_prelude_has_a_name():
    assert [each.text for each in _declarations() if not each.defines] == []


def test_generated_code_checks_its_inputs(tmp_path):
    loopfuse.generate(generator_sources.pooled_rows, ["f32[50,D]", "i64[B,7]"], output=tmp_path)
    imported(tmp_path / "test_pooled_rows.py").test_pooled_rows()
    function = imported(tmp_path / "pooled_rows.py").pooled_rows
    table, index = torch.randn(9, 50).T, torch.randint(50, (1, 7))
    torch.testing.assert_close(function(table, index), generator_sources.pooled_rows(table, index))
    with pytest.raises(ValueError, match=r"index must be int64\[B, 7\] on cpu, but it is int32"):
        function(table, index.int())
    with pytest.raises(IndexError):
        function(table, index + 50)


def test_an_exported_program(tmp_path):
    model, x = generator_sources.Net().eval(), torch.randn(2, 3, 8, 8)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, tmp_path / "my net.pt2")
    assert gen(tmp_path / "my net.pt2", [], "-o", tmp_path).exit_code == 0
    x = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(imported(tmp_path / "my_net.py").my_net(x), model(x))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return x + self.count.add_(1)


def test_state_is_saved_as_it_was(tmp_path):
    module, shapes = Counter(), ({0: torch.export.Dim("n")},)
    program = torch.export.export(module, (torch.ones(3),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "counter.pt2")
    assert gen(tmp_path / "counter.pt2", [], "-o", tmp_path).exit_code == 0
    loopfuse.generate(module, ["f32[N]"], output=tmp_path, name="direct")
    assert module.count == 0
    for name in "counter", "direct":
        function = getattr(imported(tmp_path / f"{name}.py"), name)
        assert [function(torch.zeros(3))[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.constant_pad_nd(x, [0, 1]).sum(0, dtype=torch.float64),
        lambda x: x.chunk(4)[-1][::2] + 0,
    ],
    ids=["sum", "quotient"],
)
def test_a_gradient_that_saves_only_derived_sizes(function, tmp_path):
    loopfuse.generate(function, ["f32[N=32]"], output=tmp_path, backward=True, name="derived")
    generated = imported(tmp_path / "derived.py").derived
    for size in 32, 48:
        x = torch.randn(size, requires_grad=True)
        gradients = (torch.autograd.grad(f(x).sum(), x) for f in (generated, function))
        torch.testing.assert_close(*gradients)


def test_a_backward_pass_raises_unless_it_was_generated(tmp_path):
    def scale(x, total, fill):
        return (x * 2).masked_fill(x > 9, fill), x.argmax(), total.add_(x)

    loopfuse.generate(scale, ["f32[5]", "f32[5]", torch.nan], output=tmp_path)
    x, total = torch.ones(5, requires_grad=True), torch.zeros(5)
    doubled, index, _ = imported(tmp_path / "scale.py").scale(x, total, torch.nan)
    doubled += 1
    assert doubled.eq(3).all() and total.eq(1).all() and index == 0
    for result in doubled, total:
        with pytest.raises(RuntimeError, match="Generate it with --backward"):
            (result + x).sum().backward()


@pytest.mark.parametrize(
    "source, inputs, message",
    [
        ("absent.py:f", ["f32[2]"], "there is no file absent.py"),
        (f"{SOURCES}:absent", ["f32[2]"], "has no attribute 'absent'"),
        (SOURCES, ["f32[2]"], "name the function or module"),
        ("no_such_package.f", ["f32[2]"], "No module named 'no_such_package'"),
        ("torch.pi", ["f32[2]"], "not a function or a module"),
        ("torch.tanh", ["f32[2"], "malformed shape"),
        ("torch.tanh", ["f32[2,-1]"], "malformed size '-1'"),
        ("torch.tanh", ["f33[2]"], "unknown dtype 'f33'"),
        ("torch.tanh", ["f32[2]:channels_last"], "does not fit"),
        ("torch.tanh", ["f32[99999,99999,99999]"], "is over 16 GiB"),
        ("torch.tanh", ["f32[" + "1," * 40 + "1]"], "more than 32 dimensions"),
        ("torch.tanh", [], "needs a tensor"),
        ("torch.tanh", ["f32[2]", "f32[2]"], "takes 1 positional argument"),
        (f"{SOURCES}:rms_norm", ["f32[2]"], "missing a required argument: 'weight'"),
        (f"{SOURCES}:branches", ["f32[2]"], r"(?s)graph break.*if x\.sum\(\) > 0"),
        (f"{SOURCES}:fails", ["f32[2]"], r"(?s)KeyError: 'no such layer'.*line \d+"),
    ],
)
def test_errors_are_short_and_write_nothing(source, inputs, message, tmp_path):
    result = gen(source, inputs, "-o", tmp_path / "out")
    assert result.exit_code == 1 and re.search(message, result.output), result.output
    assert len(result.output.splitlines()) <= 6 and not (tmp_path / "out").exists()


def test_only_its_own_files_are_overwritten(tmp_path):
    for shape in ("f32[N]", "f64[N]"):
        assert gen("torch.relu", [shape], "-o", tmp_path).exit_code == 0
    edited = tmp_path / "relu.cpp"
    edited.write_text(edited.read_text() + "// mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = gen("torch.relu", ["f16[N]"], "-o", tmp_path)
    assert result.exit_code == 1 and "--force" in result.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert gen("torch.relu", ["f16[N]"], "-o", tmp_path, "--force").exit_code == 0


AWKWARD = '''\ufeffimport torch
from hilfe_für_tests import HALB

def größe(über, x0, int, view, torch_):
    y = über * HALB + x0  # */ #error \\
    return y + int * view + torch_ + len("\\n#error ??/ \x0c'\\"")  # """ ??/
'''


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_files_as_people_save_them_and_text_that_must_stay_text(language, tmp_path):
    (folder := tmp_path / "my modèles").mkdir()
    (folder / "hilfe_für_tests.py").write_text("HALB = 0.5\n", encoding="utf-8")
    (folder / "a model.py").write_bytes(AWKWARD.replace("\n", "\r\n").encode())
    arch = ["--arch", "sm_90"] * (language == "triton")
    result = gen(
        folder / "a model.py:größe",
        ["f32[größe_n=40]"] * 5,
        "-o",
        folder / "out put",
        "--target",
        language,
        *arch,
    )
    assert result.exit_code == 0, result.output
    assert "über * HALB" in (folder / "out put" / "größe.py").read_text(encoding="utf-8")
    if language == "cpp":
        imported(folder / "out put" / "test_größe.py").test_größe()
