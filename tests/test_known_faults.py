"""Kinds of program on which fusing compilers have gone wrong, each in several forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import arange, randint, randn, tensor

INF, NAN = torch.inf, torch.nan


def cases(**named):
    """Each is a function, and one that makes its arguments."""
    return pytest.mark.parametrize(("function", "inputs"), named.values(), ids=named)


def many(*values, dtype=None):
    """Enough copies to reach a vector loop and its tail."""
    return tensor(values * 13, dtype=dtype)


def assign(x, index, value):
    x[index] = value
    return x


def read_as_halves_then_write(words):
    halves = (words.view(torch.int32) + 7).mul_(3)
    words[:, 1:3] = -1
    return halves.view(torch.int64)


def swap_rows(x):
    first = x[0].clone()
    x[0] = x[1]
    x[1] = first
    return x * 2


def write_through_parts(z):
    before = z.abs()
    torch.view_as_real(z)[:, 0] += 1
    z.imag.mul_(2)
    return before, z * z


@cases(
    shifted_history=(
        lambda x: assign(x, slice(1, None), x[:-1].clone()).sum(1),
        lambda: [randn(6, 40)],
    ),
    shifted_columns=(lambda x: assign(x, (..., slice(-1)), x[:, 1:] * 2), lambda: [randn(3, 99)]),
    reversed_onto_itself=(lambda x: x.copy_(x.flip(-1)) * 2, lambda: [randn(101)]),
    transposed_onto_itself=(lambda x: x.copy_(x.T.clone()) + 1, lambda: [randn(33, 33)]),
    rolled_onto_itself=(lambda x: x.add_(x.roll(1, 0)), lambda: [randn(70)]),
    pooled_onto_itself=(lambda x: x.copy_(F.avg_pool1d(x, 3, 1, 1)), lambda: [randn(2, 70)]),
    centred_on_its_first=(lambda x: x.sub_(x[0].clone()), lambda: [randn(40, 20)]),
    swapped_rows=(swap_rows, lambda: [randn(3, 50)]),
    other_dtype=(read_as_halves_then_write, lambda: [randint(-99, 99, (3, 8))]),
    bits_in_place=(lambda x: (x + 1, x.view(torch.int32).bitwise_and_(-256)), lambda: [randn(40)]),
    complex_parts=(write_through_parts, lambda: [randn(20, dtype=torch.complex64)]),
    repeated_rows=(lambda x: assign(x, [0, 0, 0], x[[0, 0, 0]] * 3), lambda: [randn(1, 5)]),
    permuted_rows=(lambda x, i: assign(x, i, x + 0), lambda: [randn(30, 20), torch.randperm(30)]),
    own_index=(lambda i: i.index_put_((i.clone(),), i + 1), lambda: [torch.randperm(40)]),
    overlapping_inputs=(lambda a, b: a.add_(1) + b, lambda: [(x := randn(50))[:40], x[10:]]),
)
def test_aliasing(target, function, inputs):
    target.check(function, *inputs())


@cases(
    ldexp_by_floats=(torch.ldexp, lambda: [randn(21).half(), randint(-3, 4, (21,)).float()]),
    ldexp_past_the_range=(torch.ldexp, lambda: [many(1e-40, 3e38, -1.5), many(200, -260, -149)]),
    zero_dim_does_not_widen=(torch.add, lambda: [randn(21).half(), tensor(0.1).double()]),
    bytes_and_signed_bytes=(torch.mul, lambda: [many(200, 3).byte(), many(-100, 7).char()]),
    round_trip=(lambda x: x - x.half().float(), lambda: [randn(7, 11) * 50]),
    round_trip_by_float8=(lambda x: x - x.to(torch.float8_e5m2).float(), lambda: [randn(77)]),
    round_trip_by_integers=(lambda x: x - x.to(torch.int16).float(), lambda: [randn(77) * 50]),
    scalar_modulus=(lambda x: x % 0.3, lambda: [many(0.3, -0.3, 0.6, 1.0).bfloat16()]),
    scalar_threshold=(lambda x: x > 0.3, lambda: [many(0.3, 0.301, 0.299).bfloat16()]),
    half_floor_division=(
        lambda x, y: (x // y, x // 0.1),
        lambda: [randn(99).half() * 9, randn(99).half()],
    ),
    adding_zero=(lambda x: 1 / (x.trunc() + torch.zeros_like(x)), lambda: [many(-0.75, 0.75, 2.5)]),
    times_zero=(lambda x: (x * 0, x - x, x / x, 0 - x), lambda: [many(-1.0, INF, NAN, 0.0, -0.0)]),
    floor_near_integer=(torch.floor_divide, lambda: [arange(1.0, 40.0), many(0.1, 0.1, 0.1)]),
    exact_multiples=(
        lambda n, d: (n // d, n % d, torch.div(n, d, rounding_mode="trunc")),
        lambda: [
            (d := arange(1, 120, dtype=torch.int32)) * tensor([[3], [-3]]).int()
            + tensor([[[0]], [[1]]]).int(),
            d,
        ],
    ),
    long_division=(
        lambda n, d: (n // d, n % d),
        lambda: [
            2 ** arange(40, 63).unsqueeze(1) + arange(-2, 3).view(5, 1, 1),
            many(3, -7, 2**31 - 1),
        ],
    ),
    wide_range=(
        lambda x: x + arange(len(x), device=x.device) * 900_000_007,
        lambda: [randint(9, (23,))],
    ),
    negated_byte_constant=(lambda x: x * -tensor(3, dtype=torch.uint8), lambda: [randn(10)]),
    bytes_through_cat=(
        lambda x: torch.cat([x.abs().neg()] * 3).sum(),
        lambda: [many(190, 7, 255).byte()],
    ),
    bytes_through_pad=(
        lambda x: F.pad(x * 3, (1, 1), value=255).cumsum(0),
        lambda: [many(190, 7).byte()],
    ),
    angle_of_zeros=(torch.angle, lambda: [many(-0.0, 0.0, -2.0, -NAN)]),
    first_true=(lambda x: (x.max(-1), x.min(-1)), lambda: [torch.rand(9, 131) > 0.99]),
    negative_constant_index=(lambda x: x[:, [-2]] + 1, lambda: [randn(2, 7, 20)]),
    logarithms_of_powers=(
        lambda x, y: (x.log10(), y.log2()),
        lambda: [10.0 ** arange(10), 2.0 ** arange(-30, 30)],
    ),
)
def test_exact_values(target, function, inputs):
    target.check(function, *inputs(), exact=True)


def onto_broadcast_base(rows, updates):
    base = updates.new_ones(1, 6).expand(5, 6)
    return base.index_add(0, rows, updates), base.index_copy(0, rows[1:], updates[1:])


@cases(
    overflowed_logits=(
        lambda x, s: (x * s).softmax(-1),
        lambda: [(torch.rand(4, 12) + 1) * 1e25, tensor([3e20])],
    ),
    constant_nan=(lambda x: torch.full_like(x, 0.25).acosh().softmax(1) + x, lambda: [randn(3, 3)]),
    masked_rows=(lambda x: (x.logsumexp(1), x.log_softmax(1)), lambda: [torch.full((2, 40), -INF)]),
    zero_dim=(
        lambda s: (s.mean(-1), s.sum(0), s.amax(0), s.softmax(0), s.cummax(0)),
        lambda: [tensor(-2.5)],
    ),
    empty_rows=(
        lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), F.pad(x, (1, 1))),
        lambda: [randn(3, 0)],
    ),
    padded_rows=(
        lambda x: x.new_empty_strided((6, 5), (12, 1)).copy_(x.exp()),
        lambda: [randn(6, 5)],
    ),
    broadcast_base=(onto_broadcast_base, lambda: [tensor([3, 3, 1, 4]), randn(4, 6)]),
    opposite_layouts=(lambda a, b: torch.max(a - b, 1), lambda: [randn(32, 32).T, randn(32, 32)]),
    flat_argmax_of_transpose=(
        lambda x: (x.argmax(), x.round().argmin()),
        lambda: [randn(20, 33).T],
    ),
    cropped=(lambda x: F.pad(x.tanh(), (2, -3, -1, 1)).sum(1), lambda: [randn(4, 11)]),
    large_identity=(lambda x: torch.eye(300, device=x.device) * x, lambda: [randn(300)]),
    diagonal_gradient=(
        lambda x, d: x.diagonal_scatter(d, 1).sum(),
        lambda: [randn(6, 6, requires_grad=True), randn(5, requires_grad=True)],
    ),
    overwritten_gradient=(
        lambda x, y: assign(x * 2, (slice(1, None, 2), 0), y).square(),
        lambda: [randn(6, 6, requires_grad=True), randn(3, requires_grad=True)],
    ),
    distance_to_nan=(
        lambda x: F.pdist(x, 1),
        lambda: [assign(randn(4, 5), (0, 1), NAN).requires_grad_()],
    ),
    tied_gradient=(
        lambda x: x.round().amax(1) + x.clamp(0, 1).sum(1),
        lambda: [many(0.0, 1.0)[None].requires_grad_()],
    ),
)
def test_shapes_layouts_and_gradients(target, function, inputs):
    target.check(function, *inputs())


def test_crop_before_a_matrix_product(target):
    target.check(lambda x, w: F.pad(x.tanh(), (0, -3)) @ w, randn(4, 11), randn(8, 5), aten={"mm"})


def test_stepped_lengths_under_dynamic_shapes(target):
    def function(x):
        picks = arange(0, len(x), 3, device=x.device)
        return x[picks] * picks, x[1::4] + 1, x.unfold(0, 4, 3).sum(1)

    target.check(function, randn(13), more=[(randn(n),) for n in (14, 15, 16, 50)], dynamic=True)


def test_rows_of_a_transposed_mask_are_independent(target):
    mask = target.compile(lambda x: F.dropout(x.T, 0.5) != 0)(
        torch.ones(512, 16, device=target.device)
    )
    assert ((mask[1:] == mask[:-1]).float().mean(1) < 0.7).all()
    assert (mask.float().mean() - 0.5).abs() < 0.05


WIDE = 30_000


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x.neg()[i], 4),
        (lambda x, i: x[:1][i // 4], -5),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.index_add(0, i, x), 4),
        (lambda x, i: x.scatter(0, i[:, None].expand_as(x), 1.0), 2**40),
        (lambda x, i: x[0, 0].scatter_add(0, i // 4, x[:, 0]), 4),
        (lambda x, i: F.embedding_bag(i, x, i[:1] * 0), 4),
        (lambda x, i: F.embedding_bag(i * 0, x, i.sort().values), 9),
        (lambda x, i: F.nll_loss(x[:, :4], i), 4),
        (lambda x, i: F.one_hot(i, 4), 4),
        (lambda x, i: x.long() % (i[:, None] - 7), 7),
        (lambda x, i: x.int() // (i[:, None].int() - 7), 7),
    ],
)
def test_bad_data_raises_and_the_next_call_works(target, function, bad):
    if target.name == "cuda":
        pytest.skip("a device-side assertion ends the process, as in eager")
    x, good = randn(4, WIDE if target.name == "cpp" else 9), tensor([0, 3, 2, 1])
    compiled = target.compile(function)
    for each in (function, compiled):
        with pytest.raises((IndexError, RuntimeError)):
            each(x, tensor([0, bad, 2, 1]))
    torch.testing.assert_close(compiled(x, good), function(x, good))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, table: assign(x, i, table),
        lambda x, i, table: assign(x, i * 0, table[i]),
        lambda x, i, table: x.scatter_add_(0, i[:, None].expand_as(x), table),
        lambda x, i, table: x.add_(table[i]),
        lambda x, i, table: (table[i].sum(), x.mul_(2)),
        lambda x, i, table: (torch._assert_async(i.max() < 4, "too large"), x.zero_()),
        lambda x, i, table: x.copy_(table.long() // (i[:, None] - 9)),
    ],
)
def test_bad_data_leaves_the_inputs_as_they_were(target, function):
    if target.name == "cuda":
        pytest.skip("a device-side assertion ends the process, as in eager")
    x, table = randn(4, 50), randn(4, 50)
    target.check(function, x, tensor([1, 3, 2, 0]), table[:1].repeat(4, 1))
    with pytest.raises((IndexError, RuntimeError)):
        target.compile(function)(written := x.clone(), tensor([9, 9, 9, 9]), table)
    assert torch.equal(written, x)
