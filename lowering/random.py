"""Random numbers as a hash of each element's position, keyed by a draw from torch's generator."""

import math
from collections.abc import Callable
from typing import Any

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import HostExpression
from loopfuse.compiler.index import ONE, ZERO, Index, as_index, dot
from loopfuse.compiler.ir import Node
from loopfuse.lowering.builder import Builder, Operand, Scalar, lowers
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

_GOLDEN_RATIO = 0x9E3779B9
_MIN_32_BIT_PROBABILITY = 2.0**-12
"""From this on, 32 bits hold a probability to within one part in a million."""


def draw_keys(device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def with_keys(keys: torch.Tensor, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A random operator whose numbers depend on `keys` alone, so that it can be recomputed."""
    with torch.random.fork_rng([keys.device] if keys.is_cuda else []):
        cuda = torch.cuda.default_generators
        generator = cuda[keys.device.index] if keys.is_cuda else torch.default_generator
        generator.manual_seed(int(keys.view(torch.int64)))
        return operator(*args, **kwargs)


def _shift_in_zeros(x: Node, count: int) -> Node:
    return ir.apply("shift_right", x, count) & ((1 << (32 - count)) - 1)


def _mix(x: Node) -> Node:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ _shift_in_zeros(x, shift)) * factor
    return x ^ _shift_in_zeros(x, 16)


def _word(b: Builder, at: Position) -> Node:
    """32 random bits for an element of the result. Each call gives an independent stream."""
    if b.keys is None and b.device not in b.seeds:
        drawn = Buffer.dense(b.fresh(), DType.I32, [as_index(2)], b.device)
        b.call(draw_keys, [b.first_result.device], "it seeds the kernels", drawn, is_ordered=True)
        b.seeds[b.device] = Tensor.whole(drawn)
    keys = b.keys or b.seeds[b.device]
    first = _mix(keys.read([ZERO]) + b.next_stream() * _GOLDEN_RATIO)
    second = _mix(keys.read([ONE]) ^ first)
    counter = dot(at, b.sizes.indices(b.first_result.stride()))
    if not b.sizes.fits_int32(b.first_result.numel()):
        second += ir.cast(ir.position(counter) >> 32, DType.I32)
    return _mix(_mix(ir.position(counter, DType.I32) + first) ^ second)


def _long_word(b: Builder, at: Position, bits: int) -> Node:
    high, low = ir.cast(_shift_in_zeros(_word(b, at), 64 - bits), DType.I64), _word(b, at)
    return high << 32 | ir.cast(low, DType.I64) & 0xFFFFFFFF


def _uniform(b: Builder, at: Position, dtype: DType) -> Node:
    """In [0, 1), with as many bits as `dtype` holds there: more could round up to 1."""
    if dtype is DType.F64:
        return ir.cast(_long_word(b, at, 53), dtype) * 2.0**-53
    bits = {DType.F16: 11, DType.BF16: 8}.get(dtype, 24)
    return ir.cast(_shift_in_zeros(_word(b, at), 32 - bits), DType.F32) * 2.0**-bits


def _working_type(b: Builder) -> DType:
    return DType.F64 if b.dtype is DType.F64 else DType.F32


def _exponential(b: Builder, at: Position) -> Node:
    """Never zero: a caller may divide by it, or take its logarithm."""
    dtype = _working_type(b)
    return -ir.apply(
        "log",
        ir.apply("maximum", _uniform(b, at, dtype), 2.0 ** (-54 if dtype is DType.F64 else -25)),
    )


def _normal(b: Builder, at: Position, mean: Operand = 0, std: Operand = 1) -> Node:
    dtype = _working_type(b)
    radius = ir.apply("sqrt", _exponential(b, at) * 2)  # Box and Muller's method
    value = radius * ir.apply("cos", _uniform(b, at, dtype) * (2 * math.pi))
    if (mean, std) == (0, 1):
        return value
    spread = _parameter(
        b, std, at, lambda std: std >= 0, "normal expects all elements of std >= 0.0"
    )
    return ir.fma(value, spread, b.read(mean, at, dtype))


def _parameter(
    b: Builder,
    value: Operand,
    at: Position,
    holds: Callable[[Any], Any],
    message: str,
    dtype: DType | None = None,
) -> Node:
    node = b.read(value, at, dtype or _working_type(b))
    is_valid = ir.const(holds(value), DType.BOOL) if isinstance(value, int | float) else holds(node)
    return ir.require(node, is_valid, ir.Fault("RuntimeError", message))


Draw = Callable[..., Node]


def _draws(*operators: object, needs_floats: bool = True) -> Callable[[Draw], Draw]:
    """Register a function of a `Builder`, a position and the operator's positional arguments."""

    def register(draw: Draw) -> Draw:
        def lowering(
            b: Builder,
            *args: object,
            generator: object = None,
            pin_memory: object = None,
            **_: object,
        ) -> Tensor:
            if b.settings.eager_random:
                raise Unsupported("eager_random is on")
            if generator is not None or pin_memory or (needs_floats and not b.dtype.is_float):
                raise Unsupported("it has its own generator, pins memory, or makes no floats")
            return b.result(lambda at: draw(b, at, *args))

        lowers(*operators)(lowering)
        return draw

    return register


_draws(aten.rand.default, aten.rand_like.default)(lambda b, at, _: _uniform(b, at, b.dtype))
_draws(aten.randn.default, aten.randn_like.default)(lambda b, at, _: _normal(b, at))
_draws(aten.normal_functional.default)(lambda b, at, _, *moments: _normal(b, at, *moments))
_draws(aten.normal.float_float)(lambda b, at, mean, std, _: _normal(b, at, mean, std))
_draws(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)(_normal)


@_draws(aten.uniform.default)
def _between(b: Builder, at: Position, _: Tensor, low: Scalar = 0.0, high: Scalar = 1.0) -> Node:
    start, stop = (b.read(end, (), b.dtype.arithmetic) for end in (low, high))
    span = ir.require(
        stop - start, start <= stop, ir.Fault("RuntimeError", "uniform_ expects from <= to")
    )
    value = ir.cast(ir.fma(_uniform(b, at, b.dtype), span, start), b.dtype)
    is_at_end = ir.equal(*(ir.cast(x, start.dtype) for x in (value, b.read(high, (), b.dtype))))
    return ir.where(is_at_end, b.read(low, (), b.dtype), value)


@_draws(aten.exponential.default)
def _with_rate(b: Builder, at: Position, _: Tensor, rate: Scalar = 1.0) -> Node:
    value = _exponential(b, at) / _parameter(
        b, rate, at, lambda x: x > 0, "exponential_ expects lambda > 0.0"
    )
    return ir.apply("maximum", value, 2.0**-24) if b.dtype is DType.F16 else value


@_draws(aten.cauchy.default)
def _cauchy(b: Builder, at: Position, _: Tensor, median: Scalar = 0.0, sigma: Scalar = 1.0) -> Node:
    scale = _parameter(b, sigma, at, lambda x: x > 0, "cauchy_ expects sigma > 0.0")
    angle = (_uniform(b, at, scale.dtype) - 0.5) * math.pi
    return ir.fma(
        ir.apply("sin", angle) / ir.apply("cos", angle), scale, b.read(median, (), scale.dtype)
    )


@_draws(aten.log_normal.default)
def _log_normal(b: Builder, at: Position, _: Tensor, mean: Scalar = 1.0, std: Scalar = 2.0) -> Node:
    spread = _parameter(b, std, at, lambda x: x > 0, "log_normal_ expects std > 0.0")
    return ir.apply("exp", ir.fma(_normal(b, at), spread, b.read(mean, (), spread.dtype)))


@_draws(aten.geometric.default, needs_floats=False)
def _geometric(b: Builder, at: Position, _: Tensor, p: Scalar) -> Node:
    chance = _parameter(
        b, p, at, lambda p: (p > 0) & (p < 1), "geometric_ expects p to be in (0, 1)"
    )
    return ir.apply("ceil", _exponential(b, at) / -ir.apply("log1p", -chance))


@_draws(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor, needs_floats=False)
def _bernoulli(b: Builder, at: Position, x: Tensor, p: Operand | None = None) -> Node:
    message = "bernoulli_ expects p to be in [0, 1]"
    if isinstance(p, int | float) and 0 <= p <= 1:
        return _sample_constant_event(b, at, p)
    dtype = DType.F64 if isinstance(p, HostExpression) else None
    is_valid = lambda p: (p >= 0) & (p <= 1)
    chance = _parameter(b, x if p is None else p, at, is_valid, message, dtype)
    if chance.dtype is DType.F64:
        return _uniform(b, at, chance.dtype) < chance
    # The exact difference from a 24-bit sample is compared with the sample's next 24 bits.
    return _uniform(b, at, DType.F32) * 2.0**-24 < chance - _uniform(b, at, DType.F32)


def _sample_constant_event(b: Builder, at: Position, probability: float) -> Node:
    """Return a boolean that is true with `probability`, from 32 random bits if they resolve it."""
    if probability > 0.5:
        return ~_sample_constant_event(b, at, 1 - probability)
    if probability >= _MIN_32_BIT_PROBABILITY:
        return _word(b, at) < round(probability * 2**32) - 2**31
    return _long_word(b, at, 63) < round(probability * 2**63)


def decompose_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """PyTorch's definition compares `p` with a sample that has only the precision of `x`."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not x.is_floating_point():
        return NotImplemented
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return mask * x * (0.0 if p == 1 else 1 / (1 - p)), mask


def _integer(b: Builder, at: Position, low: int | Index, high: int | Index) -> Node:
    count = as_index(high) - low
    if b.dtype.is_float:
        highest = int(2 / torch.finfo(b.first_result.dtype).eps)
    else:
        highest = int(b.dtype.highest)
    lowest = -highest if b.dtype.is_float else int(b.dtype.lowest)
    fits = as_index(high).is_below(highest + 2) and (as_index(low) - lowest).is_nonnegative
    is_symbolic = b.dtype is DType.I64 and count.constant is None
    if not (is_symbolic or (fits and ZERO.is_below(count) and count.is_below(2**63))):
        raise Unsupported("its range is empty, or may be too wide for its dtype")
    if count.is_below(2**16):  # scaling 47 bits needs no division, and favours no value
        value = _long_word(b, at, 47) * ir.position(count) >> 47
    else:
        is_open = ir.less(ZERO, count)
        value = ir.apply(
            "remainder", _long_word(b, at, 63), ir.where(is_open, ir.position(count), 1)
        )
        value = ir.require(
            value, is_open, ir.Fault("RuntimeError", "random_ expects 'from' to be less than 'to'")
        )
    return value + ir.position(as_index(low))


_draws(aten.randint.default, needs_floats=False)(lambda b, at, high, _: _integer(b, at, 0, high))
_draws(aten.randint.low, needs_floats=False)(lambda b, at, low, high, _: _integer(b, at, low, high))
_draws(aten.randint_like.default, aten.random.to, needs_floats=False)(
    lambda b, at, _, high: _integer(b, at, 0, high)
)
_draws(aten.randint_like.low_dtype, needs_floats=False)(
    lambda b, at, _, low, high: _integer(b, at, low, high)
)
