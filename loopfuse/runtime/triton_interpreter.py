"""Runs Triton programs on CPU tensors, in Triton's interpreter, with every access checked.

The interpreter as shipped truncates to bfloat16, has no fused multiply-add or libdevice, skips
assertions and reads out of bounds. The repairs use its private API, and last for one launch.
"""

import builtins
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton import knobs
from triton.runtime import JITFunction, interpreter

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.index import Sizes
from loopfuse.compiler.triton.program import Program, Variant
from loopfuse.runtime.gpu import Start
from loopfuse.runtime.modules import execute
from loopfuse.runtime.triton_build import H100

_lock = threading.Lock()
"""The interpreter keeps its state in globals."""


class OutOfBounds(Exception):
    pass


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        # PyTorch's own fmod gives NaN where the quotient overflows.
        function: Any = {"nearbyint": torch.round, "fmod": np.fmod}.get(name) or getattr(
            torch, name
        )

        def call(*operands: Any) -> Any:
            exact = function(*(torch.tensor(x.handle.data, dtype=torch.float64) for x in operands))
            return _tensor(exact.numpy(), operands[0].dtype, any(x.shape for x in operands))

        return call


def _tensor(data: Any, dtype: Any, is_block: bool) -> Any:
    handle = interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _merge(
    operation: Any, left: Sequence[Any], right: Sequence[Any], like: Sequence[Any]
) -> list[Any]:
    pairs = zip([*left, *right], [*like, *like], strict=True)
    merged = operation.combine_fn.fn(*(_tensor(data, x.dtype, True) for data, x in pairs))
    return [each.handle.data for each in (merged if isinstance(merged, tuple) else [merged])]


def _reduce_by_halves(operation: Any, tiles: Sequence[Any]) -> list[Any]:
    axis, fields = operation.axis, [tile.handle.data for tile in tiles]
    while fields[0].shape[axis] > 1:
        low, high = zip(*(np.split(field, 2, axis) for field in fields), strict=True)
        fields = _merge(operation, low, high, tiles)
    fields = [field if operation.keep_dims else field.squeeze(axis) for field in fields]
    return [operation.to_tensor(field, x.dtype) for field, x in zip(fields, tiles, strict=True)]


def _scan_by_doubling(operation: Any, tiles: Sequence[Any]) -> list[Any]:
    data, step = np.moveaxis(tiles[0].handle.data, operation.axis, 0).copy(), 1
    while step < len(data):
        data[step:] = _merge(operation, [np.roll(data, step, 0)], [data], tiles)[0][step:]
        step *= 2
    return [operation.to_tensor(np.moveaxis(data, 0, operation.axis), tiles[0].dtype)]


@contextmanager
def _repaired(extents: Sequence[tuple[int, int]]) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    plain_cast, plain_patch = builder.cast_impl, interpreter._patch_lang_tensor
    plain_binary = builder.binary_op

    def cast(source: Any, target: Any, *_: object) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif target.scalar == tl.bfloat16:
            data = torch.tensor(source.data).bfloat16().view(torch.int16).numpy().view(np.uint16)
        else:
            return plain_cast(source, target)
        return interpreter.TensorHandle(data, target.scalar)

    def binary(left: Any, right: Any, operation: Any) -> Any:
        result = plain_binary(left, right, operation)
        is_comparison = result.data.dtype == np.bool_  # which comes with its operands' type
        return interpreter.TensorHandle(result.data, tl.int1) if is_comparison else result

    def fma(x: Any, y: Any, z: Any) -> Any:
        exact = x.data.astype(np.longdouble) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def dot(left: Any, right: Any, total: Any, *_: object) -> Any:
        x, y = (cast(each, tl.float32).data for each in (left, right))
        return interpreter.TensorHandle(x @ y + total.data, tl.float32)

    def check(condition: Any, message: str) -> None:
        if not condition.data.all():
            exception, _, text = message.partition(": ")
            raise getattr(builtins, exception)(text)

    def bounded(name: str, pointers_at: int, mask_at: int) -> Callable[..., Any]:
        plain = getattr(builder, name)

        def access(*arguments: Any, **keywords: Any) -> Any:
            addresses = arguments[pointers_at].data[arguments[mask_at].data.astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                if not any(start <= low and high < stop for start, stop in extents):
                    raise OutOfBounds(f"{name} reaches outside its tensor")
            return plain(*arguments, **keywords)

        return access

    def patch_tensor(tensor: Any, scope: Any) -> None:
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    replacements = {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "binary_op": binary,
        "create_fma": fma,
        "create_dot": dot,
        "create_assert": check,
        "create_masked_load": bounded("create_masked_load", 0, 1),
        "create_masked_store": bounded("create_masked_store", 0, 2),
        "create_atomic_rmw": bounded("create_atomic_rmw", 1, 3),
        "options": interpreter.InterpreterOptions(debug=True, sanitize_overflow=False),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(builder, **replacements))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor))
        stack.enter_context(
            patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        )
        stack.enter_context(patch.object(interpreter.ScanOps, "generic_scan", _scan_by_doubling))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _interpret(namespace: dict[str, Any]) -> dict[str, Any]:
    for name, value in list(namespace.items()):
        if isinstance(value, JITFunction):
            namespace[name] = interpreter.InterpretedFunction(value.fn)
    namespace["libdevice"] = _Libdevice()
    namespace["decay"], namespace["reciprocal"] = namespace["libdevice"].exp, lambda x: 1 / x
    namespace["cuda"] = SimpleNamespace(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)
    return namespace


@functools.lru_cache(maxsize=256)
def _interpreted(variant: Variant) -> Any:
    return _interpret(execute(variant.source, {"__name__": "loopfuse_kernel"}))[variant.name]


@contextmanager
def interpreting(namespace: dict[str, Any]) -> Iterator[None]:
    """Lets a generated module, given its globals, take CPU tensors. Bounds are not checked."""
    _interpret(namespace)
    with _lock, _repaired([(0, 1 << 64)]), knobs.runtime.scope():
        knobs.runtime.interpret = True
        yield


class Interpreter:
    """Stands in for an H100, so that it runs the very programs that one would."""

    card = H100

    def prepare(self, variants: Iterable[Variant]) -> None:
        pass

    def bind(self, program: Program, sizes: Sizes) -> Start:
        variant = program.variant
        types = [tl.str_to_ty(name, None) for name in variant.types]

        def start(stream: int, operands: Sequence[Any]) -> None:
            values = [*operands, *program.integers]
            for value, divisor in zip(values, variant.divisors, strict=True):
                assert divisor == 1 or value % divisor == 0, (
                    "an argument is not aligned as promised"
                )
            extents = [
                (address, address + operand.span.evaluate(sizes) * operand.dtype.itemsize)
                for operand, address in zip(program.operands, operands, strict=True)
                if isinstance(operand, Buffer)
            ]
            arguments = [
                _tensor(np.array([v]), t, False) for v, t in zip(values, types, strict=True)
            ]
            try:
                with _lock, _repaired(extents):
                    _interpreted(variant)[program.count,](*arguments)
            except interpreter.InterpreterError as error:
                cause: BaseException = error
                while isinstance(cause, interpreter.InterpreterError) and cause.__cause__:
                    cause = cause.__cause__
                raise cause from None

        return start
