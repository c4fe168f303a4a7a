"""Writing generated files: all of them or none, and never over someone else's."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from loopfuse.errors import UsageError

MANIFEST = ".loopfuse-files"
"""The digest of each file that was generated in a folder, one to a line. It is safe to delete."""


def write_files(folder: Path, files: Mapping[str, bytes], force: bool) -> None:
    manifest = folder / MANIFEST
    ours = set(manifest.read_text(encoding="utf-8-sig").split()) if manifest.is_file() else set()
    fresh = {_digest(name, data) for name, data in files.items()}
    for name in files:
        path = folder / name
        if path.is_dir():
            raise UsageError(f"{path} is a folder")
        if path.exists() and not force and _digest(name, path.read_bytes()) not in ours | fresh:
            raise UsageError(
                f"{path} was not generated, or was edited since. --force overwrites it"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".loopfuse-") as drafts:
            everything = {MANIFEST: "\n".join([*sorted(ours | fresh), ""]).encode(), **files}
            for name, data in everything.items():
                (Path(drafts) / name).write_bytes(data)
            for name in everything:
                (Path(drafts) / name).replace(folder / name)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def _digest(name: str, data: bytes) -> str:
    """Git may have changed its line endings."""
    return hashlib.sha256(name.encode() + b"/" + data.replace(b"\r\n", b"\n")).hexdigest()
