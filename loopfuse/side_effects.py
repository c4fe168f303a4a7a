"""Running the user's code in eager, and leaving its state as it was."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.nodes import is_strided, select_mutated_arguments


class _WriteLog(internals.TorchDispatchMode):
    """Saves each storage that existed before it was entered, ahead of the first write to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._known: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def save_storages(self, values: Any) -> None:
        for identity, storage in _find_storages(values).items():
            if identity not in self._known:
                self._known.add(identity)
                self.saved.append((storage, storage.clone()))

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.save_storages(select_mutated_arguments(operator, args, kwargs or {}))
        if "batch_norm" in str(operator):  # its schema omits that it writes the running statistics
            self.save_storages(args[1:])
        results = operator(*args, **(kwargs or {}))
        self._known |= _find_storages(results).keys() - _find_storages((args, kwargs)).keys()
        return results


def _find_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    leaves = internals.pytree.tree_leaves(values)
    tensors = (x for x in leaves if is_strided(x) and internals.has_storage(x))
    return {internals.storage_identity(x): x.untyped_storage() for x in tensors}


@contextlib.contextmanager
def undo_side_effects(function: object) -> Iterator[None]:
    """On exit, restore the random state, each older tensor that was written in place, and the
    attributes of `function` and its submodules, if it is a module. Warnings are suppressed."""
    modules = function.modules() if isinstance(function, nn.Module) else ()
    initialized = (x for x in modules if not isinstance(x, nn.modules.lazy.LazyModuleMixin))
    tables = [table for module in initialized for table in (vars(module), module._buffers)]
    copies, log = list(map(dict, tables)), _WriteLog()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"), log:
            yield
    finally:
        for storage, original in log.saved:
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)
        for table, original_table in zip(tables, copies, strict=True):
            table.clear()
            table.update(original_table)
