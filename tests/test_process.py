"""Forks, signals and OpenMP runtimes. Each test runs a script in a process of its own."""

import os
import subprocess
import sys

import pytest
import torch

import loopfuse

PRELUDE = """
import os, signal, sys, time, torch
torch.set_num_threads(2)
compute = lambda x: ((x * 2 + 1) / (x * x + 3)).sigmoid().sin().tanh()
small, large = torch.ones(20_000), torch.ones(1 << 20)

def run_forked(function):
    if not (child := os.fork()):
        signal.alarm(120)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
LOADERS = {
    "backend": 'function = torch.compile(compute, backend="loopfuse")',
    "generated": "from generated import generated as function",
}


def run_script(source, directory, **variables):
    environment = os.environ | {"TORCH_HOME": str(directory), **variables}
    command = [sys.executable, "-c", PRELUDE + source]
    subprocess.run(command, cwd=directory, env=environment, check=True, timeout=600)


@pytest.mark.parametrize("loader", LOADERS)
def test_forked_workers_do_not_hang(loader, tmp_path):
    compute = lambda x: ((x * 2 + 1) / (x * x + 3)).sigmoid().sin().tanh()
    loopfuse.generate(compute, ["f32[20000]"], output=tmp_path, name="generated")
    script = f"""
def load_and_check():
    {LOADERS[loader]}
    check = lambda: torch.testing.assert_close(function(small)[-9:], compute(small[-9:]))
    return check() or check
large.sin()  # the threads start
run_forked(load_and_check)
run_forked(load_and_check())
run_forked(large.sin)
"""
    run_script(script, tmp_path)


def multiply_repeatedly(x):
    for _ in range(30):
        x = (x @ x).tanh()
    return x


@pytest.mark.parametrize("loader", LOADERS)
def test_a_signal_interrupts_a_launch(loader, tmp_path):
    loopfuse.generate(multiply_repeatedly, ["f32[N=64,N]"], output=tmp_path, name="generated")
    script = f"""
def compute(x):
    for _ in range(30):
        x = (x @ x).tanh()
    return x
{LOADERS[loader].replace('")', '", dynamic=True)')}
expected = function(torch.eye(64))
lines = []

def interrupt_later(_, frame):
    # Only a handler that runs inside the launch sees its line more than once.
    lines.append((frame.f_code.co_name, frame.f_lineno))
    if lines.count(lines[-1]) == 3:
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt_later)
x = torch.eye(2500)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    function(x)
    sys.exit("the launch ran to its end")
except KeyboardInterrupt:
    assert torch.equal(function(torch.eye(64)), expected)
"""
    run_script(script, tmp_path)


SHIM = """
#include <dlfcn.h>
int region_count;
void GOMP_parallel(void* body, void* data, unsigned threads, unsigned flags) {
  ++region_count;
  void* runtime = dlopen("libgomp.so.1", RTLD_NOW);
  void (*start)(void*, void*, unsigned, unsigned) = dlsym(runtime, "GOMP_parallel");
  start(body, data, threads, flags);
}
"""


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_kernels_use_a_preloaded_openmp_runtime(tmp_path):
    shim = tmp_path / "libshim.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", shim]
    subprocess.run(command, input=SHIM, text=True, check=True)
    script = f"""
import ctypes
{LOADERS["backend"]}
function(large)
count = ctypes.c_int.in_dll(ctypes.CDLL(None), "region_count")
before = count.value
for _ in range(200):
    function(large)
assert count.value > before
"""
    run_script(script, tmp_path, LD_PRELOAD=str(shim))
