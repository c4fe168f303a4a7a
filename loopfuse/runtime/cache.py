"""Built kernels on disk, shared between processes. The folder can be deleted at any time.

An entry is its contents and then their digest, which a shared library's loader ignores. One that
is damaged is built again. Where the folder cannot be used, a process makes do with its own.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import loopfuse
from loopfuse import compiler, lowering, templates
from loopfuse.errors import UsageError

DEFAULT_MEGABYTES = 2000
ABANDONED_SECONDS = 3600
"""A draft that is this old was left by a process that was killed."""

_ENTRY = re.compile(r"[0-9a-f]{40}\.\w+(\.draft\w+)?")
_DIGEST_BYTES = 32


def root() -> Path:
    if chosen := os.environ.get("LOOPFUSE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("loopfuse")


def limit() -> int:
    text = os.environ.get("LOOPFUSE_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise UsageError(f"LOOPFUSE_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 1_000_000


def problem() -> str | None:
    """Why code that is found in this version's folder cannot be trusted, if it cannot."""
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := root() / loopfuse.__version__).mkdir(mode=0o700, exist_ok=True)
        for path in (folder := folder.resolve(), *folder.parents):
            status = path.stat()
            if status.st_uid not in (os.geteuid(), 0):
                return f"{path} belongs to another user"
            # In a sticky folder, such as /tmp, others cannot replace what is ours.
            is_sticky = path != folder and status.st_mode & stat.S_ISVTX
            is_shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
            if (status.st_mode & stat.S_IWOTH or is_shared) and not is_sticky:
                return f"others can write to {path}"
    except OSError as error:
        return f"{root()} cannot be made: {error.strerror}"
    return None


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group, and let it write to all that the user makes."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group = grp.getgrgid(number)
        return group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and not group.gr_mem
    return False


def directory() -> Path:
    if reason := problem():
        return _private(reason)
    return (root() / loopfuse.__version__).resolve()


@functools.cache
def _private(reason: str) -> Path:
    warnings.warn(f"loopfuse is not keeping its kernels, because {reason}", stacklevel=2)
    folder, owner = tempfile.mkdtemp(prefix="loopfuse-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return Path(folder)


@functools.cache
def hash_own_source() -> str:
    """Return a digest of the compiler and its templates, for the keys of what they decide."""
    digest = hashlib.sha256()
    for package in (loopfuse, compiler, lowering, templates):
        paths = sorted(Path(package.__file__ or "").parent.rglob("*"))
        for path in (path for path in paths if path.suffix in (".py", ".h")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def path_for(key: object, suffix: str) -> Path:
    """Where an entry belongs. The repr of `key` must hold all that its contents depend on."""
    return directory() / (hashlib.sha256(repr(key).encode()).hexdigest()[:40] + suffix)


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    contents = data[:-_DIGEST_BYTES]
    if data[-_DIGEST_BYTES:] != _digest(path, contents):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return contents


def write(path: Path, contents: bytes) -> Path:
    """Where the entry now is. No reader sees it half written."""
    if int.from_bytes(_digest(path, b"")[:4]) % max(limit() // 20_000_000, 1) == 0:
        trim(limit() - len(contents))  # often enough to stay within a few percent of the limit
    try:
        return _write(path, contents)
    except OSError as error:
        return _write(
            _private(f"{path.parent} cannot be written: {error.strerror}") / path.name, contents
        )


def _write(path: Path, contents: bytes) -> Path:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.draft")
    try:
        with open(descriptor, "wb") as file:
            file.write(contents + _digest(path, contents))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return path


def _digest(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def obtain(path: Path, make: Callable[[], bytes]) -> bytes:
    if (contents := read(path)) is None:
        write(path, contents := make())
    return contents


class Entry(NamedTuple):
    """Small, because there may be a hundred thousand."""

    used_at: float
    bytes: int
    folder: Path
    name: str


def entries() -> Iterator[Entry]:
    """Of every version."""
    for folder in root().glob("[0-9]*.*/"):
        with contextlib.suppress(OSError), os.scandir(folder) as files:
            for file in (each for each in files if _ENTRY.fullmatch(each.name)):
                with contextlib.suppress(OSError):  # another process has just deleted it
                    status = file.stat(follow_symlinks=False)
                    yield Entry(status.st_mtime, status.st_size, folder, file.name)


def trim(room: int) -> int:
    """Deletes abandoned drafts, then the least recently used entries until the rest fit in `room`
    bytes. Returns how many."""
    stale, used = [], 0
    for entry in entries():
        used += entry.bytes
        if ".draft" in entry.name and time.time() - entry.used_at > ABANDONED_SECONDS:
            stale.append(entry)
    for entry in sorted(entries(), reverse=True) if used > room else ():
        if ".draft" not in entry.name and (room := room - entry.bytes) < 0:
            stale.append(entry)
    deleted = 0
    for entry in stale:
        with contextlib.suppress(OSError):
            (entry.folder / entry.name).unlink()
            deleted += 1
    return deleted
