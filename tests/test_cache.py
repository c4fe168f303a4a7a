"""The kernel cache, under the things that happen to shared folders."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import loopfuse
from loopfuse.cli import main
from loopfuse.runtime import cache, native, toolchain

BUILD = """
import ctypes, sys
from loopfuse.runtime import toolchain
library = toolchain.build('extern "C" __attribute__((visibility("default"))) int f() { return 7; }')
sys.exit(library.f() != 7)
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path / "my cache"))
    cache._private.cache_clear()
    return tmp_path / "my cache" / loopfuse.__version__


def compile_and_check(monkeypatch):
    """As a new process would, with nothing loaded."""
    monkeypatch.setattr(native, "_homes", {})
    torch.compiler.reset()
    x = torch.arange(40.0)
    assert torch.equal(torch.compile(lambda x: x * 3 - 1, backend="loopfuse")(x), x * 3 - 1)


def test_eight_processes_build_at_once(folder):
    processes = [subprocess.Popen([sys.executable, "-c", BUILD]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert len(list(folder.iterdir())) == 1 and folder.stat().st_mode & 0o077 == 0


def test_a_kill_in_mid_write_leaves_no_entry_and_is_cleared_later(folder):
    script = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)" + BUILD
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    (draft,) = folder.iterdir()
    assert subprocess.run([sys.executable, "-c", BUILD]).returncode == 0
    os.utime(draft, (0, time.time() - 2 * cache.ABANDONED_SECONDS))
    assert cache.trim(cache.limit()) == 1 and not draft.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[: len(d) // 2], lambda d: d[:99] + bytes(400) + d[499:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_damaged_entries_are_built_again(damage, folder, monkeypatch):
    compile_and_check(monkeypatch)
    for path in (paths := list(folder.iterdir())):
        data = path.read_bytes()
        path.unlink()  # a library that is loaded must not change in place
        path.write_bytes(damage(data))
    monkeypatch.setattr(native, "_executors", {})
    compile_and_check(monkeypatch)
    assert {path.suffix for path in paths} == {".so", ".graph"}
    assert all(cache.read(path) for path in paths)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_disk_that_cannot_be_written(number, folder, monkeypatch):
    def replace(draft, path, plain=os.replace):
        if folder in path.parents:
            raise OSError(number, os.strerror(number))
        plain(draft, path)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.warns(UserWarning, match=os.strerror(number)):
        compile_and_check(monkeypatch)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("up", [0, 1], ids=["itself", "its parent"])
def test_nothing_is_loaded_from_a_folder_that_others_can_write(up, folder, monkeypatch):
    compile_and_check(monkeypatch)
    (folder, folder.parent)[up].chmod(0o777)
    read = []
    monkeypatch.setattr(cache, "read", read.append)
    with pytest.warns(UserWarning, match="others can write"):
        compile_and_check(monkeypatch)
    assert read and not any(folder in path.parents for path in read)


@pytest.mark.parametrize("change", ["processor", "compiler", "torch", "loopfuse"])
def test_what_others_built_is_not_used(change, folder, monkeypatch):
    compile_and_check(monkeypatch)
    before = {(entry.folder, entry.name) for entry in cache.entries()}
    if change == "processor":
        monkeypatch.setattr(toolchain, "_vector_unit", lambda: (16, ["-DANOTHER"]))
    elif change == "compiler":
        monkeypatch.setenv("CXX", "c++ -DANOTHER")
    else:
        monkeypatch.setattr(sys.modules[change], "__version__", type(torch.__version__)("2.99.0"))
    compile_and_check(monkeypatch)
    fresh = {Path(x.name).suffix for x in cache.entries() if (x.folder, x.name) not in before}
    assert fresh >= {".graph" if change == "torch" else ".so"}


def test_the_size_limit_drops_the_least_recently_used(folder, monkeypatch):
    monkeypatch.setenv("LOOPFUSE_CACHE_MB", "1")
    for number in range(30):
        path = cache.write(cache.path_for(number, ".bin"), bytes(100_000))
        os.utime(path, (0, 1000 + number))
        assert cache.read(cache.path_for(0, ".bin"))
    assert 800_000 < sum(entry.bytes for entry in cache.entries()) <= 1_000_100
    assert cache.read(cache.path_for(29, ".bin")) and not cache.read(cache.path_for(1, ".bin"))


def test_clearing_deletes_only_entries(folder, monkeypatch):
    compile_and_check(monkeypatch)
    mine = [folder / "notes.txt", folder.parent / ("0" * 40 + ".so")]
    for path in mine:
        path.write_text("mine")
    assert (
        f"{len([*cache.entries()])} entries" in CliRunner().invoke(main, ["cache", "info"]).output
    )
    assert CliRunner().invoke(main, ["cache", "clear"]).exit_code == 0
    assert not any(cache.entries()) and all(path.exists() for path in mine)
