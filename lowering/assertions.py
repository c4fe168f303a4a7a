"""Assertions on tensors' values. A kernel checks them, so nothing waits for the value."""

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.index import ONE, ZERO, product
from loopfuse.lowering.builder import Builder, lowers
from loopfuse.lowering.tensor import Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

DEFAULT_ASSERTION_MESSAGE = "Expected Tensor with single nonzero value, but got zero"


def require_condition(holds: bool, exception: type[Exception], message: str) -> None:
    if not holds:
        raise exception(message)


@lowers(aten._assert_async)
def _assert_async(b: Builder, x: Tensor, message: str = DEFAULT_ASSERTION_MESSAGE) -> None:
    if product(x.shape) is not ONE:
        raise Unsupported("eager refuses these arguments")
    holds = ir.cast(x.read([ZERO] * x.rank), DType.BOOL)
    fault = ir.Fault("RuntimeError", message or "Assertion is failed")
    verdict = Buffer.dense(b.fresh(), DType.BOOL, (), x.device)
    b.define(verdict, ir.require(holds, holds, fault), is_check=True)


lowers(aten._assert_tensor_metadata)(lambda b, *_, **__: None)  # tracing has checked it
