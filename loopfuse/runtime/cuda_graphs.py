"""`mode="reduce-overhead"`: replay a graph's launches as one CUDA graph.

A recording is tied to its inputs' addresses, so it sees every mutation. An input whose address
keeps changing is copied to a fixed address instead. Results are copied out of the recording,
because only PyTorch's allocator can tell when a caller's `record_stream` has ended. Tensors that
are saved for the backward pass stay in the recording, which is not replayed while they are held.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from loopfuse.compiler.buffer import Buffer, Value
from loopfuse.compiler.graph import Extern, values_in
from loopfuse.compiler.host import HostProgram
from loopfuse.lowering import torch_internals as internals
from loopfuse.lowering.nodes import bind_arguments
from loopfuse.runtime.recycling import WatchedStorage

MAX_RECORDINGS = 16
"""Each holds the memory of one call. Past this many, a call that matches none is run plainly."""
RECORDINGS_PER_KEY = 3
MISSES_BEFORE_COPYING = 8

_CAPTURABLE_OPERATORS = frozenset(
    """
    addmm baddbmm bmm mm mv convolution convolution_backward cat topk draw_keys empty_strided
    view_as_complex view_as_real _conj
    max_pool2d_with_indices max_pool2d_with_indices_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward
    avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _flash_attention_forward _flash_attention_backward
    _efficient_attention_forward _efficient_attention_backward
    """.split()
)
"""ATen's operators, and host calls of our own, that are known never to wait for the GPU."""

_capture_lock = threading.Lock()
"""Held by each capture and replay: a capture changes the state of the process's generator."""


def find_capture_device(host: HostProgram) -> int | None:
    """Return the ordinal of the GPU on which `host` can be captured, or None if it cannot be."""
    outputs = list(values_in(host.outputs))
    used: set[Value] = {value for call in host.externs for value in call.reads}
    used.update(outputs, (buffer for launch in host.launches for buffer in launch.buffers))
    devices = {value.device for value in used if isinstance(value, Buffer)}
    is_capturable = (
        [device.kind for device in devices] == ["cuda"]
        and all(isinstance(value, Buffer) for value in used.intersection(host.graph.inputs))
        and all(isinstance(value, Buffer) and not value.may_alias for value in outputs)
        and all(map(_is_capturable, host.externs))
    )
    return devices.pop().ordinal if is_capturable else None


def _is_capturable(call: Extern) -> bool:
    """Attention with dropout is not capturable. It returns its seed on the GPU under capture and on
    the CPU otherwise, and its backward pass reads the seed by its own capture status."""
    if call.is_barrier or call.operator not in _CAPTURABLE_OPERATORS:
        return False
    if (schema := internals.schema_of(call.function)) is None:
        return True
    arguments = bind_arguments(call.function, call.args, call.kwargs)
    return schema.name.startswith("aten::") and not arguments.get("dropout_p")


class _Output(NamedTuple):
    """A tensor result, as a view of an input or of a storage that the recording allocated."""

    base_index: int
    """Into the call's arguments, followed by the recording's storages."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_base: bool
    """Whether it is that input itself, whose version counter autograd must see."""

    def view_base(self, bases: Sequence[torch.Tensor]) -> torch.Tensor:
        base, layout = bases[self.base_index], (self.shape, self.strides, self.offset)
        return base if self.is_base else internals.reinterpret_tensor(base, *layout)


class _Recording:
    def __init__(
        self,
        graph: torch.cuda.CUDAGraph,
        copied_inputs: dict[int, torch.Tensor],
        inputs: Sequence[Any],
        results: Sequence[Any],
        visible_count: int,
    ) -> None:
        """`results` are those of the capture. The first `visible_count` reach the caller."""
        self._graph, self._copied_inputs = graph, copied_inputs
        self._outputs: list[Any] = list(results)
        self._bases: list[torch.Tensor] = []
        self._visible_base_count = 0
        tensor_indices = [index for index, x in enumerate(inputs) if torch.is_tensor(x)]
        input_indices = {id(inputs[index]): index for index in tensor_indices}
        base_indices = {internals.storage_identity(inputs[i]): i for i in tensor_indices}
        for index, result in enumerate(results):
            if not torch.is_tensor(result):
                continue
            storage, offset = internals.storage_identity(result), result.storage_offset()
            if storage not in base_indices:
                base_indices[storage] = len(inputs) + len(self._bases)
                span = result.untyped_storage().nbytes() // result.itemsize
                self._bases.append(internals.reinterpret_tensor(result, (span,), (1,), -offset))
                self._visible_base_count += index < visible_count
            base_index = input_indices.get(id(result), base_indices[storage])
            offset -= inputs[base_index].storage_offset() if base_index < len(inputs) else 0
            layout = tuple(result.shape), result.stride(), int(offset)
            self._outputs[index] = _Output(base_index, *layout, id(result) in input_indices)
        self._saved_storages: list[WatchedStorage] = []

    def watch_storages(self) -> None:
        """Call it once the results of the capture are released."""
        self._saved_storages = list(map(WatchedStorage, self._bases[self._visible_base_count :]))

    def is_free(self) -> bool:
        return all(each.is_unused() and each.is_unchanged() for each in self._saved_storages)

    def replay(self, args: list[Any]) -> Sequence[Any]:
        for index, memory in self._copied_inputs.items():
            memory.copy_(_flatten_memory(args[index]))
        self._graph.replay()
        is_hooked = self._saved_storages and internals.has_saved_tensor_hooks()
        sources = self._bases if is_hooked else self._bases[: self._visible_base_count]
        copies = list(map(torch.empty_like, sources))
        if len(copies) == 1:
            copies[0].copy_(sources[0])
        elif copies:
            internals.copy_tensors(copies, sources)
        bases = [*args, *copies, *self._bases[len(copies) :]]
        args.clear()
        return [each.view_base(bases) if type(each) is _Output else each for each in self._outputs]


class Replayer:
    def __init__(
        self,
        run: Callable[[list[Any]], Sequence[Any]],
        host: HostProgram,
        device: int,
        saved_count: int,
    ) -> None:
        """The last `saved_count` outputs of `host` are for its backward pass alone."""
        self._run, self._device = run, device
        self._visible_count = len(host.outputs) - saved_count
        inputs = host.graph.inputs
        written: set[Value] = {b for each in host.launches for k in each.kernels for b in k.written}
        exposed = written.union(*(value.owners for value in values_in(host.outputs)))
        self._tensors = [at for at, value in enumerate(inputs) if isinstance(value, Buffer)]
        self._scalars = [at for at in range(len(inputs)) if at not in self._tensors]
        self._copyable = {at for at in self._tensors if inputs[at] not in exposed}
        self._has_dynamic_layouts = bool(host.graph.symbols)
        self._pinned = list(self._tensors)
        self._recordings: dict[object, list[_Recording]] = {}
        self._misses: list[dict[int, int]] = []
        self._boxed_call = True

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self._run(args)
        with _capture_lock:
            outer_device = internals.exchange_device(self._device)
            try:
                if recording := self._find(args):
                    return recording.replay(args)
            finally:
                internals.restore_device(outer_device)
        return self._run(args)

    def _find(self, args: list[Any]) -> _Recording | None:
        key = (
            internals.current_raw_stream(self._device),
            *[args[at].data_ptr() for at in self._pinned],
            *[repr(args[at]) for at in self._scalars if isinstance(args[at], int | float)],
        )
        if self._has_dynamic_layouts:
            key += tuple((args[at].shape, args[at].stride()) for at in self._tensors)
        recordings = self._recordings.get(key)
        if recordings is None:  # the plain run that follows also warms up the kernels
            self._note_miss(key, args)
            return None
        self._misses.clear()
        for recording in recordings:
            if recording.is_free():
                return recording
        total = sum(map(len, self._recordings.values()))
        if len(recordings) >= RECORDINGS_PER_KEY or total >= MAX_RECORDINGS:
            return None
        recordings.append(self._record(args))
        recordings[-1].watch_storages()
        return recordings[-1]

    def _note_miss(self, key: object, args: list[Any]) -> None:
        if len(self._recordings) > 64 * MAX_RECORDINGS:
            self._recordings = {key: each for key, each in self._recordings.items() if each}
        self._recordings[key] = []
        self._misses.append({at: args[at].data_ptr() for at in self._pinned})
        if len(self._misses) >= MISSES_BEFORE_COPYING:
            moving = {at for at in self._pinned if len({miss[at] for miss in self._misses}) > 2}
            if moving & self._copyable:
                self._pinned = [at for at in self._pinned if at not in moving & self._copyable]
                self._recordings.clear()
            self._misses.clear()

    def _record(self, args: list[Any]) -> _Recording:
        unpinned = (index for index in self._tensors if index not in self._pinned)
        copied = {index: _flatten_memory(args[index]).clone() for index in unpinned}
        inputs = list(args)
        for index, memory in copied.items():
            inputs[index] = memory.as_strided(args[index].shape, args[index].stride())
        graph, results = _capture_graph(lambda: self._run(list(inputs)), self._device)
        return _Recording(graph, copied, args, results, self._visible_count)


_idle_streams: dict[int, list[torch.cuda.Stream]] = {}


def _capture_graph[T](run: Callable[[], T], device: int) -> tuple[torch.cuda.CUDAGraph, T]:
    """Return the graph of `run` on the current GPU, whose ordinal is `device`, and `run`'s result.

    PyTorch keeps a cuBLAS workspace for each stream, and frees it with any graph that was captured
    there. On a stream of its own, a graph allocates a workspace of its own, in its memory pool.
    """
    from loopfuse.runtime.gpu import gpu  # importing Triton takes a while

    idle_streams, graph = _idle_streams.setdefault(device, []), torch.cuda.CUDAGraph()
    stream = idle_streams.pop() if idle_streams else gpu(device).create_stream()
    weakref.finalize(graph, idle_streams.append, stream)
    torch.cuda.current_blas_handle()  # a capture cannot create this thread's handle
    collects_garbage = gc.isenabled()
    gc.disable()  # nor destroy another graph
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return graph, run()
            finally:
                graph.capture_end()
    finally:
        if collects_garbage:
            gc.enable()


def _flatten_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements from the first of `tensor` to its last, as one row."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dims) if tensor.numel() else 0
    memory: torch.Tensor = internals.reinterpret_tensor(tensor, (span,), (1,), 0)
    return memory
