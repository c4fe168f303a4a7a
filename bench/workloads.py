"""The fused workloads, each at sizes for the CPU, one for a GPU and a ragged one for tests."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

Program = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Maker:
    """Makes inputs. Activations have `dtype`: float32 on the CPU and bfloat16 on a GPU."""

    device: str
    dtype: torch.dtype

    def __call__(self, *shape: int, grad: bool = False) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=grad)

    def single(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device)

    def integers(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(limit, shape, device=self.device, dtype=dtype)


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[..., Program]
    sizes: dict[str, tuple[int, ...]]
    weak_family: str | None
    """The kind of work, if it is one that Inductor is known to be slow at on a GPU."""

    grows: tuple[int, ...]
    """Which of its sizes make it smaller or larger."""
    is_random: bool

    def dimensions(self, size: str) -> tuple[int, ...]:
        """`size` is a key of `sizes` or of `SCALES`, or else the seed of a random draw."""
        if size in self.sizes:
            return self.sizes[size]
        middle = self.sizes["medium"]
        if size in SCALES:
            factor = SCALES[size] ** (1 / len(self.grows))
            factors = [factor if at in self.grows else 1 for at in range(len(middle))]
        else:
            draw = random.Random(f"{self.name} {size}").uniform
            factors = [2 ** (draw(-4, 3) / len(middle) ** 0.5) for _ in middle]
        return tuple(
            max(round(n * factor), min(n, 2)) for n, factor in zip(middle, factors, strict=True)
        )

    def program(self, size: str, device: str) -> Program:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if size == "gpu" else torch.float32
        return self.build(Maker(device, dtype), *self.dimensions(size))


WORKLOADS: dict[str, Workload] = {}

SCALES = {"small": 1 / 8, "large": 8}
"""The elements of each of the CPU's other sizes, over those of its medium one."""


def workload(cpu, gpu, test, weak=None, name=None, grows=(0,), is_random=False):
    def register(build):
        label, sizes = name or build.__name__, {"medium": cpu, "gpu": gpu, "test": test}
        WORKLOADS[label] = Workload(label, build, sizes, weak, grows, is_random)
        return build

    return register


# Activations and gated units


@workload(cpu=(384, 3072), gpu=(24576, 3072), test=(7, 45))
def bias_gelu_tanh(make, rows, width):
    return lambda x, b: F.gelu(x + b, approximate="tanh"), (make(rows, width), make(width))


@workload(cpu=(197, 3072), gpu=(25216, 3072), test=(7, 45))
def bias_gelu(make, rows, width):
    return lambda x, b: F.gelu(x + b), (make(rows, width), make(width))


@workload(cpu=(300, 2816), gpu=(8192, 11008), test=(5, 37))
def swiglu(make, rows, width):
    def function(x):
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    return function, (make(rows, 2 * width),)


@workload(cpu=(300,), gpu=(3000,), test=(300,), weak="launch cost", name="tiny_chain")
@workload(cpu=(3_000_001,), gpu=(100_000_001,), test=(1201,))
def scale_add_relu(make, count):
    return lambda x, y: torch.relu(2 * x + y), (make(count), make(count))


@workload(cpu=(8, 96, 28), gpu=(256, 96, 56), test=(2, 5, 7), grows=(2, 2))
def batch_norm_hardswish(make, batch, channels, side):
    def function(x, mean, variance, weight, bias):
        return F.hardswish(F.batch_norm(x, mean, variance, weight, bias))

    mean, variance, weight, bias = (make(channels) for _ in range(4))
    return function, (make(batch, channels, side, side), mean, variance.abs() + 1, weight, bias)


# Norms


@workload(cpu=(20000, 48), gpu=(1_500_000, 48), test=(33, 12), name="layer_norm_narrow")
@workload(cpu=(1000, 768), gpu=(100_000, 768), test=(9, 100))
def layer_norm(make, rows, width):
    function = lambda x, w, b: F.layer_norm(x, w.shape, w, b)
    return function, (make(rows, width), make(width), make(width))


@workload(cpu=(300, 5120), gpu=(12000, 5120), test=(5, 130))
def residual_rms_norm(make, rows, width):
    def function(x, residual, weight):
        hidden = x + residual
        wide = hidden.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return weight * normed.to(x.dtype), hidden

    return function, (make(rows, width), make(rows, width), make(width))


@workload(cpu=(2, 320, 40), gpu=(48, 320, 64), test=(2, 64, 5), grows=(2, 2))
def group_norm_silu(make, batch, channels, side):
    channels += -channels % 32
    function = lambda x, w, b: F.silu(F.group_norm(x, 32, w, b))
    return function, (make(batch, channels, side, side), make(channels), make(channels))


# Softmax and losses


@workload(cpu=(2, 12, 197), gpu=(128, 12, 197), test=(2, 3, 19), grows=(2, 2))
def masked_softmax(make, batch, heads, length):
    def function(scores, hidden):
        return torch.softmax((scores * 0.125).masked_fill(hidden, -torch.inf), -1)

    return function, (make(batch, heads, length, length), make(batch, 1, 1, length) > 1)


@workload(cpu=(4, 21, 96), gpu=(64, 21, 224), test=(2, 21, 5), grows=(2, 2))
def softmax_channels(make, batch, classes, side):
    return lambda x: torch.softmax(x, 1), (make(batch, classes, side, side),)


@workload(cpu=(8, 151_936), gpu=(1024, 151_936), test=(2, 3001), weak="long rows", grows=(0, 1))
def softmax_long_rows(make, rows, width):
    return lambda x: torch.softmax(x, -1), (make(rows, width),)


@workload(cpu=(1, 128_256), gpu=(8, 128_256), test=(1, 3001), weak="long rows", grows=(1,))
def log_softmax_few_rows(make, rows, width):
    return lambda x: torch.log_softmax(x / 0.7, -1), (make.single(rows, width),)


@workload(cpu=(128, 50257), gpu=(4096, 50257), test=(5, 2051), weak="long rows")
def cross_entropy(make, rows, classes):
    function = lambda logits, target: F.cross_entropy(logits.float(), target)
    return function, (make(rows, classes), make.integers(classes, rows))


@workload(cpu=(1_000_003,), gpu=(60_000_003,), test=(5003,))
def binary_cross_entropy(make, count):
    return F.binary_cross_entropy_with_logits, (make.single(count), make.single(count).sigmoid())


# Rotary embedding, optimisers, recurrent cells


@workload(cpu=(2, 16, 300, 64), gpu=(8, 32, 2000, 128), test=(2, 3, 5, 40), grows=(2,))
def rotary(make, batch, heads, length, width):
    width += width % 2

    def function(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return function, (make(batch, heads, length, width), make(length, width), make(length, width))


def _adamw_update(weight, gradient, mean, square):
    weight.mul_(1 - 1e-3 * 0.01)
    mean.lerp_(gradient, 0.1)
    square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.addcdiv_(mean, (square.sqrt() / 0.7).add_(1e-8), value=-1e-3)


@workload(cpu=(1, 1_500_000), gpu=(1, 30_000_000), test=(1, 777), grows=(1,))
@workload(
    cpu=(24, 700), gpu=(48, 9000), test=(5, 70), weak="launch cost", name="adamw_many", grows=(1,)
)
def adamw(make, tensors, count):
    def function(*groups):
        for group in groups:
            _adamw_update(*group)

    def group(count):
        return make.single(count), make.single(count), make.single(count), make.single(count).abs()

    return function, tuple(group(count * (1 + at % 3)) for at in range(tensors))


@workload(cpu=(64, 650), gpu=(16000, 1536), test=(3, 21))
def lstm_cell(make, batch, width):
    def function(from_input, from_state, bias, cell):
        enter, forget, update, leave = (from_input + from_state + bias).chunk(4, 1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * update.tanh()
        return leave.sigmoid() * cell.tanh(), cell

    gates = make(batch, 4 * width), make(batch, 4 * width), make(4 * width)
    return function, (*gates, make(batch, width))


# Pairwise broadcasts with short inner axes


@workload(cpu=(900, 700), gpu=(9000, 7000), test=(9, 37))
def box_iou(make, count, others):
    def function(a, b):
        area = lambda box: (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])
        sides = torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])
        shared = sides.clamp(min=0).prod(-1)
        return shared / (area(a)[:, None] + area(b) - shared)

    def boxes(count):
        corner = make.single(count, 2)
        return torch.cat((corner, corner + make.single(count, 2).abs() + 0.1), 1)

    return function, (boxes(count), boxes(others))


@workload(cpu=(1000, 1100), gpu=(20000, 21000), test=(11, 70), weak="small reductions")
def nearest_point(make, count, others):
    function = lambda a, b: (a[:, None] - b).square().sum(-1).amin(1)
    return function, (make.single(count, 3), make.single(others, 3))


@workload(cpu=(200_000,), gpu=(20_000_000,), test=(77,), weak="small reductions")
def normalise_vectors(make, count):
    return lambda x: F.normalize(x, dim=-1), (make.single(count, 3),)


# Quantisation, statistics and search


@workload(cpu=(500, 4096), gpu=(24000, 4096), test=(5, 75))
def quantise_rows(make, rows, width):
    def function(x):
        scale = x.abs().amax(-1, keepdim=True).float() / 127
        return (x / scale).round().clamp(-127, 127).to(torch.int8), scale

    return function, (make(rows, width),)


@workload(cpu=(3000, 1000), gpu=(100_000, 1000), test=(75, 21), weak="outer reductions")
def column_statistics(make, rows, width):
    return lambda x: torch.var_mean(x, 0), (make.single(rows, width),)


@workload(cpu=(5000, 768), gpu=(200_000, 768), test=(75, 21), weak="outer reductions")
def bias_gradient(make, rows, width):
    return lambda x: x.sum(0), (make(rows, width),)


@workload(cpu=(2_000_000,), gpu=(90_000_000,), test=(3001,), weak="sibling reductions")
def tensor_summary(make, count):
    return lambda x: (x.amin(), x.amax(), x.abs().mean(), x.square().sum()), (make.single(count),)


@workload(cpu=(2000, 1200), gpu=(60000, 1200), test=(45, 37), weak="sibling reductions")
def row_and_column_sums(make, rows, width):
    return lambda x: (x.sum(0), x.sum(1)), (make.single(rows, width),)


@workload(cpu=(64, 32000), gpu=(5000, 32000), test=(5, 333))
def argmax_rows(make, rows, width):
    return lambda x: x.argmax(-1), (make(rows, width),)


@workload(cpu=(300, 3000), gpu=(12000, 5000), test=(5, 150))
def cumulative_sum(make, rows, width):
    return lambda x: x.abs().cumsum(-1), (make.single(rows, width),)


# Layout changes, images, stencils and gathers


@workload(cpu=(1100, 1300), gpu=(9000, 7000), test=(37, 45))
def transpose_add(make, rows, width):
    return lambda x, y: x + y.T, (make(rows, width), make(width, rows))


@workload(cpu=(8, 64, 56), gpu=(256, 96, 56), test=(2, 19, 5), grows=(2, 2))
def to_channels_last(make, batch, channels, side):
    function = lambda x: x.relu().permute(0, 2, 3, 1).contiguous()
    return function, (make(batch, channels, side, side),)


@workload(cpu=(8, 224), gpu=(512, 224), test=(2, 9), grows=(1, 1))
def image_preprocessing(make, batch, side):
    def function(pixels, mean, deviation):
        planes = pixels.permute(0, 3, 1, 2).float() / 255
        return ((planes - mean[:, None, None]) / deviation[:, None, None]).contiguous()

    pixels = make.integers(256, batch, side, side, 3, dtype=torch.uint8)
    return function, (pixels, make.single(3), make.single(3).abs() + 0.2)


@workload(cpu=(1000,), gpu=(7000,), test=(37,), grows=(0, 0))
def heat_stencil(make, side):
    def function(u):
        p = F.pad(u, (1, 1, 1, 1))
        return u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)

    return function, (make.single(side, side),)


@workload(
    cpu=(30000, 512, 40, 96), gpu=(2_000_000, 50000, 40, 96), test=(50, 5, 19, 24), grows=(1,)
)
def gather_pool(make, vocabulary, bags, length, width):
    function = lambda table, ids: F.embedding(ids, table).mean(1)
    return function, (make(vocabulary, width), make.integers(vocabulary, bags, length))


# Half precision, random draws, scans and searches


@workload(cpu=(600, 2048), gpu=(24000, 4096), test=(5, 130))
def half_rms_norm_silu(make, rows, width):
    function = lambda x, gate, w: F.rms_norm(x, w.shape, w, 1e-6) * F.silu(gate)
    return function, tuple(
        x.bfloat16() for x in (make(rows, width), make(rows, width), make(width))
    )


@workload(cpu=(700, 1024), gpu=(60000, 1024), test=(9, 100), is_random=True)
def dropout_residual_norm(make, rows, width):
    function = lambda x, y, w: F.layer_norm(F.dropout(x, 0.1) + y, w.shape, w)
    return function, (make(rows, width), make(rows, width), make(width))


@workload(cpu=(16, 32000), gpu=(2000, 32000), test=(5, 333), is_random=True)
def sample_tokens(make, rows, width):
    function = lambda x: ((x / 0.8).softmax(-1) / torch.empty_like(x).exponential_()).argmax(-1)
    return function, (make.single(rows, width),)


@workload(cpu=(400, 2500), gpu=(16000, 5000), test=(5, 150))
def drawdown(make, rows, length):
    def function(returns):
        wealth = (returns * 0.01).cumsum(1).exp()
        return (1 - wealth / wealth.cummax(1).values).amax(1)

    return function, (make.single(rows, length),)


@workload(cpu=(300_000, 50), gpu=(50_000_000, 50), test=(333, 9))
def piecewise_linear(make, count, knots):
    def function(x, edges, slopes):
        piece = torch.bucketize(x, edges).clamp(max=len(edges) - 1)
        return (x - edges[piece]) * slopes[piece]

    return function, (make.single(count), make.single(knots).sort().values, make.single(knots))


# Scatters and bags


@workload(cpu=(4000, 8, 64), gpu=(400_000, 8, 64), test=(20, 3, 24))
def message_passing(make, nodes, degree, width):
    def function(x, source, target, weight):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None]).relu()

    edges = [make.integers(nodes, nodes * degree) for _ in range(2)]
    return function, (make.single(nodes, width), *edges, make.single(nodes * degree))


@workload(cpu=(1000, 30000, 20, 64), gpu=(100_000, 2_000_000, 20, 64), test=(5, 50, 7, 24))
def weighted_embedding_bag(make, bags, vocabulary, length, width):
    def function(table, ids, offsets, weights):
        pooled = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)
        return F.normalize(pooled, dim=1)

    ids, offsets = (
        make.integers(vocabulary, bags * length),
        torch.arange(bags, device=make.device) * length,
    )
    return function, (make.single(vocabulary, width), ids, offsets, make.single(bags * length))


# Pooling and resampling


@workload(cpu=(2, 64, 112), gpu=(128, 64, 112), test=(2, 3, 9), grows=(2, 2))
def scale_relu_max_pool(make, batch, channels, side):
    function = lambda x, scale: F.max_pool2d((x * scale).relu(), 3, 2, 1)
    return function, (make(batch, channels, side, side), make(channels, 1, 1))


@workload(cpu=(2, 3, 300), gpu=(64, 3, 600), test=(2, 3, 9), grows=(2, 2))
def local_variance(make, batch, channels, side):
    def function(x):
        x = F.pad(x, (1, 1, 1, 1), "reflect")
        return F.avg_pool2d(x * x, 3, 1) - F.avg_pool2d(x, 3, 1).square()

    return function, (make.single(batch, channels, side, side),)


@workload(cpu=(2, 128, 30), gpu=(64, 256, 40), test=(2, 3, 5), grows=(2, 2))
def upsample_add(make, batch, channels, side):
    function = lambda coarse, fine: fine + F.interpolate(coarse, scale_factor=2.0)
    return function, (make(batch, channels, side, side), make(batch, channels, 2 * side, 2 * side))


# Complex numbers


@workload(cpu=(500, 16, 32), gpu=(16000, 32, 64), test=(5, 3, 20))
def complex_rotary(make, length, heads, pairs):
    def function(x, turns):
        z = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(z * turns).flatten(-2).to(x.dtype)

    turns = torch.view_as_complex(make.single(length, 1, pairs, 2))
    return function, (make(length, heads, 2 * pairs), turns)


@workload(cpu=(1000, 513), gpu=(100_000, 513), test=(5, 33))
def filtered_log_spectrum(make, frames, bins):
    spectrum, response = (torch.view_as_complex(make.single(n, bins, 2)) for n in (frames, 1))
    return lambda z, h: ((z * h).abs() + 1e-3).log(), (spectrum, response)


# Forward and backward. The GPU sizes outlast the half millisecond that autograd takes on the host.


@workload(cpu=(1000, 768), gpu=(500_000, 768), test=(37, 50), weak="norm backward")
def layer_norm_training(make, rows, width):
    function = lambda x, w, b: F.layer_norm(x, w.shape, w, b)
    return function, (make(rows, width, grad=True), make(width, grad=True), make(width, grad=True))


@workload(
    cpu=(100, 16384),
    gpu=(24000, 16384),
    test=(5, 300),
    weak="norm backward",
    name="rms_norm_wide_training",
)
@workload(cpu=(300, 4096), gpu=(96000, 4096), test=(37, 50), weak="norm backward")
def rms_norm_training(make, rows, width):
    function = lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)
    return function, (make(rows, width, grad=True), make(width, grad=True))


@workload(cpu=(384, 3072), gpu=(125_000, 3072), test=(37, 50))
def bias_gelu_training(make, rows, width):
    return lambda x, b: F.gelu(x + b), (make(rows, width, grad=True), make(width, grad=True))


@workload(cpu=(64, 50257), gpu=(12000, 50257), test=(5, 2051), weak="long rows")
def cross_entropy_training(make, rows, classes):
    function = lambda logits, target: F.cross_entropy(logits.float(), target)
    return function, (make(rows, classes, grad=True), make.integers(classes, rows))
