"""The one prelude on each vector unit and compiler, where their tools are installed."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from bench import accuracy
from loopfuse.compiler.cpp.function import HEADER
from loopfuse.runtime import native, toolchain
from tests.harness import Target

CPP = Target("cpp")
UNITS = ["AVX512", "AVX2", "DEFAULT"]
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def emulate(folder, compiler, functions):
    def run(program, *arguments):
        words, buffers = [], {}
        for at, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                size = (
                    argument.untyped_storage().nbytes()
                    - argument.storage_offset() * argument.itemsize
                )
                buffers[path := folder / f"{at}.bin"] = argument.data_ptr()
                path.write_bytes(ctypes.string_at(argument.data_ptr(), size))
            elif isinstance(argument, bytes):
                (path := folder / "table.bin").write_bytes(argument)
            words.append(repr(argument) if isinstance(argument, int | float) else f"@{path}")
        subprocess.run([EMULATOR, program, *words], check=True)
        for path, address in buffers.items():
            ctypes.memmove(address, path.read_bytes(), path.stat().st_size)

    main = Path(__file__).with_name("foreign_main.cpp").read_text()
    source = "".join([HEADER, native.EXECUTOR, *{function.source for function in functions}, main])
    program, flags = folder / "program", [*toolchain.FLAGS, "-static", "-I", toolchain.TEMPLATES]
    cross = [ARM_COMPILER] if compiler == "g++" else [compiler, "--target=aarch64-linux-gnu"]
    command = [*cross, *flags, "-x", "c++", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    symbols = subprocess.check_output(
        ["aarch64-linux-gnu-nm", "--defined-only", program], text=True
    )
    addresses = {line.split()[2]: int(line.split()[0], 16) for line in symbols.splitlines()}
    homes = dict.fromkeys(addresses, SimpleNamespace(addresses=addresses))
    return SimpleNamespace(execute=functools.partial(run, program), execute_profiled=run), homes


@pytest.fixture(params=[f"{c} {unit}" for c in ("g++", "clang++") for unit in (*UNITS, "NEON")])
def processor(request, monkeypatch, tmp_path):
    compiler, unit = request.param.split()
    own = torch.backends.cpu.get_cpu_capability()
    tools = [compiler, *[ARM_COMPILER, EMULATOR] * (unit == "NEON")]
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    if unit == "NEON":
        monkeypatch.setattr(native, "load", functools.partial(emulate, tmp_path, compiler))
    elif unit not in UNITS[UNITS.index(own) if own in UNITS else -1 :]:
        pytest.skip(f"needs {unit}")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: unit)


def test_every_type_through_memory(processor):
    def function(x, *others):
        rounded = x.floor(), x.ceil(), x.round(), x.trunc(), x.relu(), x.maximum(x.flip(0))
        return (
            *rounded,
            x.half(),
            x.bfloat16(),
            x > 0,
            [F.pad(y, (1, 2))[::2].float() for y in others],
        )

    x = accuracy.spread_over_all_floats(2001, torch.float32)
    types = torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.int16, torch.bool
    others = [
        x.to(t) if t.is_floating_point else torch.randint(-200, 200, x.shape).to(t) for t in types
    ]
    CPP.check(function, x, *others, rtol=0, atol=0)
    CPP.check(
        lambda *ys: [y.flip(0) for y in ys],
        x.double(),
        x.view(torch.int32).long(),
        *others,
        rtol=0,
        atol=0,
    )


def test_reductions_and_layouts(processor):
    def function(x, pixels, ids):
        rows = x.softmax(1), x.argmax(1), x.cumsum(1)
        planes = torch.stack((pixels[..., 2], pixels[..., 0]), -1), pixels.mT.contiguous()
        return *rows, x.var(0), x.T.contiguous(), *planes, x[:, ids], torch.cat((x, -x), 1)

    pixels = torch.randint(256, (2, 45, 3), dtype=torch.uint8)
    CPP.check(function, torch.randn(37, 53), pixels, torch.randint(53, (21,)))


def test_long_lanes_beside_short_ones(processor):
    def function(x, counts, limits):
        is_kept = (counts > 2**40) | (counts == 3) | (limits <= 0.5) | (limits != limits)
        chosen = torch.where(is_kept, counts.clamp(-(2**35), 7), -counts).float()
        return (x * chosen + limits.clamp(0, 0.7).float()).amax(0)

    counts = torch.randint(-4, 5, (45,)) << torch.randint(2, (45,)) * 39
    limits = torch.rand(45, dtype=torch.float64).index_fill(0, torch.tensor(5), torch.nan)
    CPP.check(function, torch.randn(20, 45), counts, limits, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementary_functions(processor, dtype):
    errors = accuracy.errors(CPP.compile, accuracy.spread_over_all_floats(1 << 12, dtype))
    if dtype is torch.float32:
        errors["pow"] = accuracy.power_error(CPP.compile, 1 << 10)
    assert max(errors.values()) <= 3.5 + (dtype is torch.float64), errors


def test_products_and_attention(processor):
    def function(x, w, image, kernel):
        heads = x.view(1, 50, 2, 35).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return F.linear(x, w), x[:2] @ w.T, x.T @ x, F.conv2d(image, kernel, padding=1), attended

    shapes = (50, 70), (83, 70), (1, 9, 8, 11), (21, 9, 3, 3)
    CPP.check(function, *map(torch.randn, shapes), rtol=1e-4, atol=1e-4)
