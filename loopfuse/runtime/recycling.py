"""Large CPU results in memory that earlier results have left, which saves faulting it in again.

A result is a new tensor on an ordinary storage. The storage is used again only once nothing else
refers to it, and only if nobody has resized, shared or moved it.
"""

import sys
import threading
from collections.abc import Sequence

import torch

from loopfuse.compiler.host_printer import RECYCLED_BYTES
from loopfuse.lowering import torch_internals as internals

MAX_BYTES = 256 << 20
MAX_BLOCKS = 256
RESTS = 16
"""Looking for room takes time, so after finding none it lets this many requests pass."""


class WatchedStorage:
    """The storage of `base`, which nothing else may refer to yet, and what has become of it."""

    def __init__(self, base: torch.Tensor) -> None:
        self.base, self.bytes = base, base.nbytes
        self._storage, self._identity = base.untyped_storage(), internals.storage_identity(base)
        self._references, self._memory = self._count_references(), self._describe_memory()

    def is_unused(self) -> bool:
        """Return whether no other tensor refers to it, and no variable holds the storage."""
        return self._count_references() == self._references

    def is_unchanged(self) -> bool:
        """Return whether it has not been resized, moved or shared with NumPy."""
        return self._describe_memory() == self._memory

    def _count_references(self) -> tuple[int, int]:
        return internals.storage_use_count(self._identity), sys.getrefcount(self._storage)

    def _describe_memory(self) -> tuple[int, int, bool]:
        return self._storage.data_ptr(), self._storage.nbytes(), self._storage.resizable()


class _Recycler:
    def __init__(self) -> None:
        self._blocks: dict[object, list[WatchedStorage]] = {}
        self._peak = self._rests = 0
        self._lock = threading.Lock()

    def empty(
        self, span: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        if RECYCLED_BYTES <= span * dtype.itemsize <= MAX_BYTES and self._lock.acquire(False):
            try:
                key = span, dtype, torch.is_inference_mode_enabled()
                if block := self._idle(key) or self._added(key, span, dtype):
                    return internals.reinterpret_tensor(block.base, shape, strides, 0)
            finally:
                self._lock.release()
        return internals.empty_strided_cpu(shape, strides, dtype)

    def release(self) -> None:
        with self._lock:
            self._blocks, self._peak = {}, 0

    def _idle(self, key: object) -> WatchedStorage | None:
        for block in self._blocks.get(key, ()):
            if block.is_unused() and block.is_unchanged():
                return block
        return None

    def _added(self, key: object, span: int, dtype: torch.dtype) -> WatchedStorage | None:
        """The blocks never add up to more than were once in use together."""
        if self._rests:
            self._rests -= 1
            return None
        kept: list[tuple[object, WatchedStorage]] = []
        idle: list[tuple[object, WatchedStorage]] = []
        for each, block in ((k, b) for k, blocks in self._blocks.items() for b in blocks):
            if block.is_unchanged():
                (idle if block.is_unused() else kept).append((each, block))
        total = span * dtype.itemsize + sum(block.bytes for _, block in kept)
        has_room = total <= MAX_BYTES and len(kept) < MAX_BLOCKS
        self._blocks, self._peak = {}, min(max(self._peak, total), MAX_BYTES)
        while idle:  # frees the others before the new one is allocated
            each, block = idle.pop()
            if total + block.bytes <= self._peak and len(kept) + 1 < MAX_BLOCKS:
                kept.append((each, block))
                total += block.bytes
            del block
        for each, block in kept:
            self._blocks.setdefault(each, []).append(block)
        if not has_room:
            self._rests = RESTS
            return None
        added = WatchedStorage(internals.empty_strided_cpu((span,), (1,), dtype))
        self._blocks.setdefault(key, []).append(added)
        return added


_recycler = _Recycler()
recycled, release = _recycler.empty, _recycler.release
