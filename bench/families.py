"""Each family of operators alone, small and large, beside eager: `python -m bench.families`."""

import argparse
import statistics

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from bench import measure
from loopfuse import timing

SIDES = {"small": 64, "large": 2048}
"""Most inputs have the square of this many elements."""

quantized = torch.ops.quantized


def normal(count=1, **options):
    return lambda n: tuple(randn(n, n, **options) for _ in range(count))


def positive(count=1, scale=1.0, **options):
    return lambda n: tuple(rand(n, n, **options) * scale for _ in range(count))


def integers(dtype, high=10_000):
    return lambda n: tuple(randint(1, high, (n, n), dtype=dtype) for _ in range(2))


def images(layout=torch.contiguous_format, requires_grad=False):
    shape = lambda n: (max(n // 256, 1), 64, *[round((n * min(n, 256) / 64) ** 0.5)] * 2)
    return lambda n: (randn(shape(n)).to(memory_format=layout).requires_grad_(requires_grad),)


def rows(n):
    return randn(n * 4, 64), randint(n * 4, (n * n // 64,)), randn(n * n // 64, 64)


def places(n):
    return randn(n, n), randint(n, (n, n)), randn(n, n)


def bags(pack=lambda table: table):
    return lambda n: (pack(randn(n * 50, 64)), randint(n * 50, (n * 32,)), torch.arange(n) * 32)


def draw(method, *parameters):
    return lambda x: getattr(torch.empty_like(x), method)(*parameters), normal()


def resize(mode, factor=2.0, **options):
    return lambda x: F.interpolate(x, scale_factor=factor, mode=mode, **options)


complexes, last = normal(2, dtype=torch.complex64), torch.channels_last
trained = images(requires_grad=True)

CASES = {
    **{
        name: (getattr(torch, name), positive())
        for name in """
            exp2 log10 tan asin acos atan sinh cosh asinh atanh erfc erfinv lgamma digamma i0 frexp
        """.split()
    },
    **{
        f"{name} f64": (getattr(torch, name), positive(dtype=torch.float64))
        for name in "exp log sin tan atan tanh erf erfinv".split()
    },
    **{
        name: (getattr(torch, name), positive(2, 9.0))
        for name in "pow atan2 hypot fmod floor_divide nextafter igamma xlogy isclose".split()
    },
    "int32 division": (torch.floor_divide, integers(torch.int32)),
    "int64 remainder": (torch.remainder, integers(torch.int64)),
    "int64 power": (torch.pow, integers(torch.int64, 9)),
    "gcd": (torch.gcd, integers(torch.int64)),
    "shift": (torch.bitwise_left_shift, integers(torch.int32, 20)),
    "complex product": (torch.mul, complexes),
    "complex quotient": (torch.div, complexes),
    "complex exp": (lambda z, _: z.exp(), complexes),
    "complex abs": (lambda z, _: z.abs(), complexes),
    "complex sum": (lambda z, _: z.sum(1), complexes),
    "to float8": (lambda x: x.to(torch.float8_e4m3fn), normal()),
    "from float8": (lambda x: x.float(), lambda n: (randn(n, n).to(torch.float8_e5m2),)),
    "max with indices": (lambda x: x.max(1), normal()),
    "aminmax": (torch.aminmax, normal()),
    "dot": (lambda x, y: x.flatten() @ y.flatten(), normal(2)),
    "mv": (lambda x, y: x @ y[0], normal(2)),
    "pdist": (lambda x: F.pdist(x[: len(x) // 4, :128]), normal()),
    "cumsum": (lambda x: x.cumsum(1), normal()),
    "cumsum down columns": (lambda x: x.cumsum(0), normal()),
    "cumsum of one row": (lambda x: x.flatten().cumsum(0), normal()),
    "cumprod": (lambda x: x.cumprod(1), lambda n: (1 + randn(n, n) / 99,)),
    "cummax": (lambda x: x.cummax(1), normal()),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), normal()),
    "bucketize": (torch.bucketize, lambda n: (randn(n, n), randn(100).sort().values)),
    "searchsorted": (torch.searchsorted, lambda n: (randn(n, n).sort().values, randn(n, n))),
    "isin, few": (torch.isin, lambda n: (randint(99, (n, n)), randint(99, (20,)))),
    "isin, many": (torch.isin, lambda n: (randint(9999, (n, n)), randint(9999, (n,)))),
    "gather": (lambda x, i, _: x.gather(1, i), places),
    "scatter": (lambda x, i, y: x.scatter(1, i, y), places),
    "scatter_add": (lambda x, i, y: x.scatter_add(1, i, y), places),
    "scatter_add down columns": (lambda x, i, y: x.scatter_add(0, i, y), places),
    "scatter_reduce": (lambda x, i, y: x.scatter_reduce(1, i, y, "amax"), places),
    "index_select": (lambda x, i, _: x.index_select(0, i), rows),
    "index_add": (lambda x, i, y: x.index_add(0, i, y), rows),
    "index_put": (lambda x, i, y: x.index_put((i,), y), rows),
    "index_reduce": (lambda x, i, y: x.index_reduce(0, i, y, "mean"), rows),
    "embedding_bag": (lambda w, i, o: F.embedding_bag(i, w, o, mode="sum"), bags()),
    "embedding_bag, mean": (lambda w, i, o: F.embedding_bag(i, w, o), bags()),
    "embedding_bag, max": (lambda w, i, o: F.embedding_bag(i, w, o, mode="max"), bags()),
    "embedding_bag, trained": (
        lambda w, i, o: F.embedding_bag(i, w, o),
        bags(torch.Tensor.requires_grad_),
    ),
    "embedding_bag, 8 bits": (
        quantized.embedding_bag_byte_rowwise_offsets,
        bags(quantized.embedding_bag_byte_prepack),
    ),
    "embedding_bag, 4 bits": (
        quantized.embedding_bag_4bit_rowwise_offsets,
        bags(quantized.embedding_bag_4bit_prepack),
    ),
    "unfold": (lambda x: x.unfold(1, 8, 4).contiguous(), normal()),
    "unfold, trained": (lambda x: x.unfold(1, 8, 4) * 2, normal(requires_grad=True)),
    "diagonal_scatter": (lambda x: x.diagonal_scatter(x[0]), normal()),
    "slice_scatter": (lambda x: x.slice_scatter(x[:, 1::2], 1, step=2), normal()),
    "tril": (torch.tril, normal()),
    "roll": (lambda x: x.roll((3, 5), (0, 1)), normal()),
    "repeat": (lambda x: x[:, : len(x) // 4].repeat(1, 4), normal()),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), images()),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 4), images()),
    **{
        f"{name}{suffix}": (function, inputs)
        for name, function in {
            "max_pool 3/2": lambda x: F.max_pool2d(x, 3, 2, 1),
            "max_pool 7/1": lambda x: F.max_pool2d(x, 7, 1, 3),
            "avg_pool 2/2": lambda x: F.avg_pool2d(x, 2),
            "avg_pool 3/1": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 7),
            "nearest": resize("nearest"),
            "bilinear": resize("bilinear"),
            "bicubic": resize("bicubic", 1.3),
            "antialiased": resize("bilinear", 0.4, antialias=True),
            "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
        }.items()
        for suffix, inputs in (
            ("", images()),
            (", channels last", images(last)),
            (", trained", trained),
        )
    },
    **{
        f"pad, {mode}": (lambda x, mode=mode: F.pad(x, (1, 2, 2, 1), mode), images())
        for mode in ("constant", "replicate", "circular")
    },
    "cross_entropy": (F.cross_entropy, lambda n: (randn(n, n), randint(n, (n,)))),
    "binary_cross_entropy": (F.binary_cross_entropy_with_logits, positive(2)),
    "huber_loss": (F.huber_loss, normal(2)),
    "kl_div": (lambda x, y: F.kl_div(x, y, reduction="sum"), positive(2)),
    "linspace": (lambda x: torch.linspace(0, 1, x.numel()), normal()),
    "logspace": (lambda x: torch.logspace(0, 1, x.numel()), normal()),
    "eye": (lambda x: torch.eye(len(x)), normal()),
    "tril_indices": (lambda x: torch.tril_indices(len(x), len(x)), normal()),
    "one_hot": (lambda i: F.one_hot(i, len(i)), lambda n: (randint(n, (n,)),)),
    "draw normal": draw("normal_"),
    "draw exponential": draw("exponential_"),
    "draw bernoulli": draw("bernoulli_", 0.3),
    "draw integers": (lambda x: torch.randint_like(x, 1000), normal()),
}


def speedup(name, side):
    function, inputs = CASES[name]
    args = inputs(side)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*args), backend="loopfuse", fullgraph=True)
    calls = {"eager": measure.as_call(function, args), "ours": measure.as_call(compiled, args)}
    times = timing.time_in_turn(calls, "cpu")
    return times["eager"], times["eager"] / times["ours"]


def main():
    parser = argparse.ArgumentParser("python -m bench.families", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of names (default: all)")
    parser.add_argument("--sizes", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    print(measure.hardware("cpu"))
    ratios = {size: [] for size in options.sizes}
    for name in (n for n in CASES if any(part in n for part in options.names or [n])):
        line = f"{name:34}"
        for size, found in ratios.items():
            eager, ratio = speedup(name, SIDES[size])
            line += f" {size}: eager {eager:8.0f} us, {ratio:5.2f}x"
            found.append(ratio)
        print(line, flush=True)
    for size, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{size}: geometric mean {mean:.2f}x, least {min(found):.2f}x")


if __name__ == "__main__":
    main()
