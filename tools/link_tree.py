"""Lays the checkout out as the installed package, with links: `python tools/link_tree.py DIR`.

mypy cannot see through the folder mapping in pyproject.toml, and reads this instead. With DIR on
PYTHONPATH, loopfuse also runs where nothing can be installed.
"""

import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def link_tree(destination: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    package = destination / "loopfuse"
    if package.exists() and not (package / "__init__.py").is_symlink():
        sys.exit(f"{package} exists and is not a link tree")
    shutil.rmtree(package, ignore_errors=True)
    package.mkdir(parents=True)
    for entry in (ROOT / "loopfuse").iterdir():
        (package / entry.name).symlink_to(entry)
    for name, folder in project["tool"]["setuptools"]["package-dir"].items():
        if name != "loopfuse":
            (package / name.removeprefix("loopfuse.")).symlink_to(ROOT / folder)

    metadata = destination / "loopfuse-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: loopfuse\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in project["project"]["entry-points"].items()
        )
    )


if __name__ == "__main__":
    link_tree(Path(sys.argv[1]))
