"""The `loopfuse` command. It imports PyTorch only for the commands that need it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

import loopfuse
from loopfuse.errors import UsageError
from loopfuse.runtime import cache as kernel_cache

_INPUTS = """
\b
SOURCE is one of:
  model.py:rms_norm           a function, nn.Module or module class in a file
  package.module:name         the same in an importable module
  torch.nn.functional.gelu    an operator
  model.pt2                   a torch.export file, which needs no -i

\b
Each -i is one argument, or a keyword with NAME=:
  'bf16[B,4096]'              a name is a symbolic size, and B=64 also gives its example
  'f32[M,N]:transposed'       or :channels_last, :order(1,0), :strides(8192,1)
  'i64[B]:below(1000)'        the range of an example's integers
  eps=1e-6  dim=-1  '[2,3]'   Python literals, bare words and dtypes
"""


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except UsageError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(loopfuse.__version__, prog_name="loopfuse")
def main() -> None:
    """A fused-kernel compiler for PyTorch."""


def _takes_source(command: Callable[..., None]) -> Callable[..., None]:
    option = click.option("-i", "--input", "inputs", multiple=True, help="An input, as below.")
    return click.argument("source")(option(command))


_backward = click.option("--backward", is_flag=True, help="Include the backward pass.")
_device = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True
)
_target = click.Choice(["cpp", "triton"], case_sensitive=False)


@main.command(epilog=_INPUTS)
@_takes_source
@click.option("--target", type=_target, default="cpp", show_default=True)
@click.option("-o", "--output", type=Path, default=".", help="The folder to write to.")
@_backward
@click.option("--arch", help="Such as sm_90: also write PTX and cubin, and print registers.")
@click.option("--name", help="For the function and its files, if not the source's own.")
@click.option("--force", is_flag=True, help="Overwrite files that gen did not write.")
def gen(source: str, inputs: Sequence[str], output: Path, **settings: Any) -> None:
    """Write kernels that run without loopfuse."""
    generated = loopfuse.generate(source, inputs, output=output, **settings)
    for line in (*(f"wrote {output / name}" for name in generated.files), *generated.notes):
        click.echo(line)


@main.command(epilog=_INPUTS)
@_takes_source
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "html"], case_sensitive=False),
    help="The default follows the output's suffix.",
)
@click.option("-o", "--output", type=Path, help="The file to write, instead of printing.")
@click.option("--target", type=_target, default="cpp", help="With triton, no GPU is needed.")
@click.option("--profile", is_flag=True, help="Also time each kernel.")
@click.option("--code", is_flag=True, help="Include generated code in the text form.")
@_backward
@_device
def explain(
    source: str,
    inputs: Sequence[str],
    form: str | None,
    output: Path | None,
    target: str,
    profile: bool,
    code: bool,
    backward: bool,
    device: str,
) -> None:
    """Say what fused, and why the rest did not."""
    from loopfuse.invocation import Invocation
    from loopfuse.report import terminal

    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is no part of it
        call = Invocation.of(source, inputs, device, backward)
        if output and call.is_defined_in(output):
            raise UsageError(f"{output} is the source, and will not be overwritten")
        report = call.explain(profile, {"target": "triton"} if target == "triton" else {})
    form = form or {".json": "json", ".html": "html"}.get(
        output.suffix.lower() if output else "", "text"
    )
    if form == "text" and not output and sys.stdout.isatty():
        terminal.show(report, Console(), code)
        return
    text = report.to_text(code) if form == "text" else getattr(report, f"to_{form}")()
    if output is None:
        click.echo(text)
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from error
    click.echo(f"wrote {output}")


@main.command(epilog=_INPUTS)
@_takes_source
@_backward
@_device
def bench(source: str, inputs: Sequence[str], backward: bool, device: str) -> None:
    """Time it beside eager and Inductor, at the example sizes."""
    from loopfuse.invocation import Invocation

    call = Invocation.of(source, inputs, device, backward)
    results = call.compare(lambda message: click.echo(message, err=True))
    table = Table(
        "", "first call, s", "a call, us", "time over loopfuse's", "difference from eager", box=None
    )
    for name, each in results.items():
        ratio = each.microseconds / results["loopfuse"].microseconds
        table.add_row(
            name,
            f"{each.first_seconds:.2f}",
            f"{each.microseconds:.1f}",
            f"{ratio:.2f}x",
            f"{each.difference:.1e}",
        )
    click.echo(
        ", ".join([call.source.name, *(f"{k} = {n}" for k, n in call.signature.sizes.items())])
    )
    Console().print(table)


@main.command()
def doctor() -> None:
    """Check the compiler, vector unit, OpenMP, Triton, GPU and cache."""
    from loopfuse.doctor import findings

    table, found = Table.grid(padding=(0, 2)), list(findings())
    for each in found:
        mark = Text("note", "yellow") if each.remedy else Text("ok", "green")
        mark = Text("FAIL", "red") if each.is_fatal else mark
        table.add_row(
            mark, each.subject, Text(f"{each.state}\n{each.remedy}".strip(), overflow="fold")
        )
    Console().print(table)
    sys.exit(any(each.is_fatal for each in found))


@main.group()
def cache() -> None:
    """Look at, or empty, the cache of built kernels."""


@cache.command()
def info() -> None:
    """Print its folder, entries and size."""
    entries = list(kernel_cache.entries())
    used = sum(entry.bytes for entry in entries)
    click.echo(kernel_cache.root())
    click.echo(f"{len(entries)} entries, {used / 1e6:.1f} MB of {kernel_cache.limit() // 10**6} MB")


@cache.command()
def clear() -> None:
    """Delete its entries, and nothing else in its folder."""
    click.echo(f"deleted {kernel_cache.trim(0)} entries from {kernel_cache.root()}")
