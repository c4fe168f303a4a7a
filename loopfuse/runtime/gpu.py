"""Starting a program on a GPU. On NVIDIA's, that is one packed write and one driver call."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from loopfuse.compiler.index import Sizes
from loopfuse.compiler.triton.program import Program, Variant
from loopfuse.compiler.triton.tiling import Card
from loopfuse.runtime import triton_build

Start = Callable[[int, Sequence[Any]], None]
"""Takes the stream, and the program's operands with buffers as addresses."""

_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8
_NON_BLOCKING_STREAM = 1
_DEFAULT_SHARED_LIMIT = 48 << 10
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

_STRUCT_CODES = {"i32": "i4x", "i64": "q", "fp64": "d"}


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        facts = torch.cuda.get_device_properties(ordinal)
        self.name: str = facts.name
        processors = facts.multi_processor_count
        if torch.version.hip:
            self.card = Card("hip", facts.gcnArchName.split(":")[0], processors, facts.warp_size)
        else:
            self.card = Card("cuda", 10 * facts.major + facts.minor, processors)
        self._shared_limit: int = getattr(facts, "shared_memory_per_block_optin", 64 << 10)
        self._functions: dict[Variant, tuple[ctypes.c_void_p, int]] = {}

    def prepare(self, variants: Iterable[Variant]) -> None:
        triton_build.build_all((v for v in variants if v not in self._functions), self.card)

    def fits(self, variant: Variant) -> bool:
        """Whether the card has the shared memory that it needs."""
        if self.card.backend == "cuda":
            return triton_build.binary(variant, self.card).shared_bytes <= self._shared_limit
        needed: int = triton_build.compile_variant(variant, self.card).metadata.shared
        return needed <= self._shared_limit

    def bind(self, program: Program, sizes: Sizes) -> Start:
        if self.card.backend == "cuda":
            return self._bind_to_driver(program)
        start = triton_build.compile_variant(program.variant, self.card)[program.count, 1, 1]
        return lambda stream, operands: start(*operands, *program.integers, stream=stream)

    def create_stream(self) -> torch.cuda.Stream:
        """Return a stream that nothing else uses. PyTorch's own come from a shared pool."""
        if self.card.backend != "cuda":
            return torch.cuda.Stream(self.ordinal)
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING_STREAM)
        return torch.cuda.ExternalStream(stream.value, self.ordinal)

    def _call(self, name: str, *arguments: object) -> None:
        driver = _driver()
        status = driver[name](*arguments)
        if status == _INVALID_CONTEXT:  # this thread has made no CUDA call yet
            device, context = ctypes.c_int(), ctypes.c_void_p()
            driver.cuDeviceGet(ctypes.byref(device), self.ordinal)
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            driver.cuCtxSetCurrent(context)
            status = driver[name](*arguments)
        if status:
            message = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(message))
            raise RuntimeError(f"CUDA error {status} in {name}: {(message.value or b'').decode()}")

    def _function(self, variant: Variant) -> tuple[ctypes.c_void_p, int]:
        if variant not in self._functions:
            binary = triton_build.binary(variant, self.card)
            module, function = ctypes.c_void_p(), ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), binary.image)
            self._call("cuModuleGetFunction", ctypes.byref(function), module, variant.name.encode())
            if binary.shared_bytes > _DEFAULT_SHARED_LIMIT:
                self._call(
                    "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes
                )
            self._functions[variant] = function, binary.shared_bytes
        return self._functions[variant]

    def _bind_to_driver(self, program: Program) -> Start:
        """One block of memory holds the CUlaunchConfig, and after it 8 bytes for each argument."""
        variant = program.variant
        function, shared_bytes = self._function(variant)
        codes = [_STRUCT_CODES.get(kind, "Q") for kind in variant.types]
        changing = len(program.operands)
        slots = len(codes) + 2  # Triton appends two scratch pointers, which stay null

        attribute = (ctypes.c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
        attributes = ctypes.addressof(attribute), int(variant.overlaps)
        block = (ctypes.c_uint64 * (7 + slots))()
        geometry = program.count, 1, 1, variant.warps * self.card.warp_size, 1, 1, shared_bytes
        struct.pack_into("=7I", block, 0, *geometry)
        struct.pack_into(
            "=" + "".join(codes[changing:]), block, 56 + 8 * changing, *program.integers
        )
        first = ctypes.addressof(block) + 56
        pointers = (ctypes.c_void_p * slots)(*range(first, first + 8 * slots, 8))

        pack = struct.Struct("=QQQ" + "".join(codes[:changing])).pack_into
        launch, lock = _driver().cuLaunchKernelEx, threading.Lock()

        def start(stream: int, operands: Sequence[Any], _kept: object = attribute) -> None:
            with lock:
                pack(block, 32, stream, *attributes, *operands)
                if launch(block, function, pointers, None):
                    self._call("cuLaunchKernelEx", block, function, pointers, None)

        return start


@functools.cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
