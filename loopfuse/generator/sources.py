"""What to compile: a function or module in a file or package, an operator, or a `.pt2` file."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.fx.traceback
from torch.export import ExportedProgram

from loopfuse.errors import UsageError, summary
from loopfuse.generator.signature import Signature, TensorSpec, parse
from loopfuse.lowering.torch_internals import pytree
from loopfuse.side_effects import undo_side_effects


@dataclass(frozen=True)
class Source:
    target: Callable[..., Any] | ExportedProgram
    name: str
    locator: str | None
    """The text from which `load_original` finds it again, if any does."""

    @property
    def function(self) -> Callable[..., Any]:
        return self.target.module() if isinstance(self.target, ExportedProgram) else self.target

    def parameter_names(self, signature: Signature) -> list[str]:
        """A name for each input. It refuses inputs that the function cannot take."""
        unnamed = iter("xyz"[at] if at < 3 else f"input{at}" for at in range(len(signature.inputs)))
        try:
            own = inspect.signature(getattr(self.target, "forward", self.function))
        except (ValueError, TypeError):  # a built-in operator, which checks for itself
            return [key or next(unnamed) for key, _ in signature.inputs]
        args, kwargs = signature.arguments(signature.specs)
        try:
            own.bind(*args, **kwargs)
        except TypeError as error:
            takes, given = ", ".join(own.parameters), len(signature.inputs)
            raise UsageError(
                f"{self.name}({takes}) cannot take these {given} inputs: {error}"
            ) from None
        names = (p.name for p in own.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return [key or next(names, None) or next(unnamed) for key, _ in signature.inputs]

    def try_eagerly(self, signature: Signature) -> None:
        """So that a fault in the user's code is reported as such. It runs on copies."""
        self.parameter_names(signature)
        args, kwargs = signature.arguments([x.clone() for x in signature.examples()])
        try:
            with torch.no_grad(), undo_side_effects(function := self.function):
                function(*args, **kwargs)
        except Exception as error:
            raise UsageError(f"{self.name} fails on these inputs: {summary(error)}") from error


def load_original(locator: str) -> Any:
    """A class is instantiated, and a module that is loaded by name is put in eval mode."""
    if locator.endswith(".pt2"):
        return torch.export.load(locator)
    file, _, name = locator.rpartition(":")
    if file.endswith(".py"):
        sys.path.insert(0, str(Path(file).resolve().parent))  # for its own imports
        stem = Path(file).stem
        spec = importlib.util.spec_from_file_location(
            f"{stem}_" if stem in sys.modules else stem, file
        )
        assert spec and spec.loader
        found = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(found)
        for part in name.split("."):
            found = getattr(found, part)
    else:
        found = pkgutil.resolve_name(locator)
    found = found() if isinstance(found, type) else found
    return found.eval() if isinstance(found, torch.nn.Module) else found


def resolve(source: Any) -> Source:
    if not isinstance(source, str | Path):
        name = getattr(source, "__name__", type(source).__name__).strip("<>")
        found = Source(source, name, None)
    else:
        locator, (file, _, name) = str(source), str(source).rpartition(":")
        if locator.endswith(".py"):
            raise UsageError(f"name the function or module in the file: {locator}:NAME")
        if locator.endswith(".pt2"):
            file, name = locator, Path(locator).stem
        if file.endswith((".py", ".pt2")):
            if not Path(file).is_file():
                raise UsageError(f"there is no file {file}")
            locator = str(Path(file).resolve()) + locator.removeprefix(file)
        elif "" not in sys.path:
            sys.path.append("")
        try:
            found = Source(load_original(locator), name.rpartition(".")[2], locator)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load {source}: {summary(error)}") from error
    if not (callable(found.target) or isinstance(found.target, ExportedProgram)):
        raise UsageError(
            f"{found.name} is {type(found.target).__name__}, not a function or a module"
        )
    return found


def signature_for(source: Source, inputs: Sequence[Any]) -> Signature:
    """By default, an exported program takes the inputs that it was exported with."""
    inputs = [inputs] if isinstance(inputs, str | torch.Tensor) else inputs
    if inputs or not isinstance(program := source.target, ExportedProgram):
        return parse(inputs)
    given = set(program.graph_signature.user_inputs)
    nodes = [n for n in program.graph.find_nodes(op="placeholder") if n.name in given]
    tensors = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    sizes = {str(n): int(n.node.hint) for x in tensors for n in x.shape if not isinstance(n, int)}
    if program.example_inputs is None or not all(map(str.isidentifier, sizes)):
        raise UsageError("give this program's inputs with -i")
    args, kwargs = program.example_inputs
    traced = iter(tensors)

    def spec(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value)):
                raise UsageError(
                    "this program takes tensors in a container. Export it with plain ones"
                )
            return value
        shape = tuple(n if isinstance(n, int) else str(n) for n in next(traced).shape)
        return TensorSpec(value.dtype, shape, {"order": list(value.dim_order())}, value)

    pairs = [*((None, x) for x in args), *kwargs.items()]
    return Signature(tuple((key, spec(x)) for key, x in pairs), sizes)
