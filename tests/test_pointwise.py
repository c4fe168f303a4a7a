"""Arithmetic, comparisons, casts and elementary functions, element by element."""

import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-40, -1e-40, 3e38, math.inf, -math.inf, math.nan]


def sample(dtype):
    """Two tensors that hold every pair of awkward values, and then ordinary ones."""
    if dtype.is_floating_point:
        awkward, ordinary = torch.tensor(SPECIAL, dtype=torch.float64), torch.randn(2, 90) * 3
    elif dtype is torch.bool:
        awkward, ordinary = torch.tensor([0, 1]), torch.randint(2, (2, 90))
    else:
        limits = torch.iinfo(dtype)
        awkward = torch.tensor([0, 1, -1, 2, 7, -7, limits.min, limits.max])
        ordinary = torch.randint(-100, 100, (2, 90))
    pairs = torch.cartesian_prod(awkward, awkward).T
    return [torch.cat((pairs[side].to(dtype), ordinary[side].to(dtype))) for side in (0, 1)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_arithmetic_gives_eagers_bits(target, dtype):
    def function(x, y):
        rounded = x.floor(), x.ceil(), x.trunc(), x.round()
        chain = (x * y + x) / y - y
        return (
            x + y,
            x - y,
            x * y,
            x / y,
            -x,
            x.abs(),
            x.reciprocal(),
            x.copysign(y),
            chain,
            *rounded,
        )

    x, y = sample(dtype)
    target.check(function, x, y.where(~y.isnan(), 1), exact=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_python_scalars_round_as_in_eager(target, dtype):
    def function(x):
        return x + 0.1, x - 1.7, 0.3 - x, x * 0.1, x / 0.3, x / 7, x / 4, 3 / x, x < 0.1, x == 0.1

    target.check(
        function, torch.cat((sample(dtype)[0], torch.tensor([0.1], dtype=dtype))), exact=True
    )


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_comparisons_and_selection(target, dtype):
    def function(x, y):
        compared = x < y, x <= y, x > y, x >= y, x == y, x != y, x.isnan(), x.isinf()
        logic = x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()
        chosen = torch.where(x < y, x, y), x.maximum(y), x.minimum(y), x.masked_fill(x > y, 1)
        return *compared, *logic, *chosen, x + y, x * y

    target.check(function, *sample(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("batch", range(4))
def test_random_logic(target, batch):
    """Compilers' predicate optimisers have got such programs wrong."""
    binary = [getattr(operator, name) for name in "and_ or_ xor lt le eq ne".split()]
    rng = random.Random(batch)
    columns = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4).T.contiguous()

    def function(steps, a, b, c, d):
        values = [a, b, c > 0.5, d != 0]
        for choice, *picks in steps:
            x, y, z = (values[pick % len(values)] for pick in picks)
            values.append(
                binary[choice](x, y) if choice < 7 else ~x if choice == 7 else x.where(y, z)
            )
        return values[4:]

    for _ in range(25 if target.name == "cuda" else 2):
        torch.compiler.reset()
        steps = [(rng.randrange(10), *rng.sample(range(999), 3)) for _ in range(rng.randint(4, 24))]
        target.check(function, steps, columns[0].bool(), columns[1].bool(), *columns[2:])


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps(target, dtype):
    def function(x, y, divisor):
        quotients = (
            x // divisor,
            x % divisor,
            x.fmod(divisor),
            x.div(divisor, rounding_mode="trunc"),
        )
        bits = x & y, x | y, x ^ y, ~x, x << y, x >> y
        return (
            x - y,
            -x,
            x.abs(),
            x.sign(),
            x * 77 + 3,
            x**3,
            x**0,
            x**13,
            x // 3,
            x % 5,
            *quotients,
            *bits,
        )

    x, y = sample(dtype)
    overflows = (x == torch.iinfo(dtype).min) & (y == -1)  # eager itself may trap on this one
    target.check(function, x, y, y.masked_fill((y == 0) | overflows, 3), exact=True)


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_casts(target, source):
    def function(x, small):
        narrowed = small if source.is_floating_point else x  # out of range is undefined
        return [x.to(dtype) for dtype in (*FLOATS, torch.bool)] + [narrowed.to(t) for t in INTEGERS]

    x = sample(source)[0]
    target.check(function, x, (torch.rand(x.shape) * 100).to(source), exact=True)


UNARY = """
    exp exp2 expm1 log log1p log2 log10 sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf erfc lgamma sigmoid sign frac sinc nan_to_num
""".split()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_elementary_functions(target, dtype):
    x = sample(dtype)[1][-110:]
    x = x.masked_fill(x.abs() == 3e38, 30)
    target.check(lambda x: {name: getattr(torch, name)(x) for name in UNARY}, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_binary_functions(target, dtype):
    def function(x, y):
        powers = [x**exponent for exponent in (0, 1, 2, 3, -1, -2, -0.5, 1.5)]
        clamped = x.clamp(-1, 2), x.clamp(min=y), x.clamp(2, 1), x.fmax(y), x.fmin(y)
        return x**y, 2**x, x.atan2(y), x.hypot(y), x.add(y, alpha=0.5), x.logit(), *powers, *clamped

    target.check(function, *sample(dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_rounded_quotients(target, dtype):
    x, y = sample(dtype)
    x = torch.cat((x.masked_fill(x.abs() == 3e38, 7), torch.arange(1.0, 36.0)))
    y = torch.cat((y.masked_fill(y.abs() == 1e-40, 3), torch.full((35,), 0.1)))
    target.check(lambda x, y: (x // y, x.div(y, rounding_mode="trunc")), x, y, exact=True)


def test_float_remainders(target):
    target.check(lambda x, y: (x % y, x.fmod(y)), torch.randn(99) * 9, torch.randn(99))


ACTIVATIONS = """
    relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid softplus
    logsigmoid softsign tanhshrink glu sigmoid tanh
""".split()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_activations_and_their_gradients(target, dtype):
    def function(*xs):
        named = [getattr(F, name)(x) for name, x in zip(ACTIVATIONS, xs, strict=False)]
        return *named, F.gelu(xs[-1], approximate="tanh")

    xs = [
        (torch.randn(3, 22, dtype=dtype) * 4).requires_grad_() for _ in range(len(ACTIVATIONS) + 1)
    ]
    target.check(function, *xs)


def test_promotion_and_broadcasting(target):
    def function(whole, half, byte, flag, scalar):
        mixed = whole + half, half * scalar, byte + whole, whole / byte, flag + byte, flag * 2.5
        return *mixed, whole.sin(), byte > 300, byte < -1, whole > 0.5, torch.where(flag, half, 1.0)

    whole, half = torch.randint(-9, 9, (5, 1, 7)), torch.randn(3, 1).half()
    byte, flag = torch.randint(1, 255, (7,), dtype=torch.uint8), torch.rand(3, 7) > 0.5
    target.check(function, whole, half, byte, flag, torch.tensor(1.3, dtype=torch.float64))


def test_factories(target):
    def function(x):
        on = {"device": x.device}
        ranges = torch.arange(7, **on), torch.arange(2, 30, 4, **on), torch.arange(0, 1, 0.15, **on)
        filled = (
            x.new_zeros(3, 2),
            torch.ones_like(x),
            torch.full((2,), -0.0, **on),
            x.new_full((), 4),
        )
        return *ranges, *filled, torch.eye(5, **on), torch.linspace(0, 3, 9, **on), x.tril(1)

    target.check(function, torch.randn(4, 6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_against_data(target, dynamic):
    def function(x, lengths):
        at, limit = torch.arange(x.shape[1], device=x.device) * 2 - 3, lengths[:, None]
        return at < limit, at <= limit, at > limit, at >= limit, at == limit, x * (at != limit)

    lengths = torch.tensor([-(2**63), -(2**32) + 5, -4, -3, 0, 5, 69, 70, 2**32 + 5, 2**63 - 1])
    target.check(function, torch.randn(10, 37), lengths, dynamic=dynamic, exact=True)
