"""Views, pieces, indexing, mutation and aliasing."""

import pytest
import torch
import torch.nn.functional as F

VIEWS = {
    "reshape": lambda x: x.reshape(-1, x.shape[1]) + 1,
    "reshape across a transpose": lambda x: x.transpose(0, 2).flatten().view(x.shape) + 1,
    "split and join": lambda x: x.unflatten(2, (2, -1)).permute(2, 0, 3, 1).flatten(1) * 2,
    "permute": lambda x: (x.permute(2, 0, 1) + 1, x.mT.contiguous()),
    "slices": lambda x: x[1:, ::2, -5:-1] - x[:-1, ::2, 1:5],
    "select": lambda x: x[-1] * x[0] + x[1, 2],
    "expand": lambda x: x[:, :1].expand_as(x) + x.sum(0),
    "squeeze": lambda x: x[None, :, None].squeeze(0).exp().squeeze(),
    "chunk": lambda x: [piece * 2 for piece in x.chunk(2, -1)],
    "diagonal": lambda x: x.diagonal(1, 1, 2) + 1,
    "unfold": lambda x: x.unfold(2, 4, 2).sum(-1),
    "flip": lambda x: x.flip(0, 2) + x,
    "roll": lambda x: x.roll(3, 2) - x,
    "repeat": lambda x: x.repeat(2, 1, 1, 3),
    "cat": lambda x: [torch.cat((x, x.sin(), x), dim) for dim in range(3)],
    "cat and reduce": lambda x: torch.cat((x[..., :17].double(), x * 2), -1).sum(-1),
    "stack": lambda x: torch.stack((x, -x, x * x), -1),
    "pad": lambda x: F.pad(x.cos(), (2, 3, -1, 1), value=7.0),
    "reflect": lambda x: F.pad(x, (2, 3), mode="reflect") + F.pad(x, (4, 1), mode="replicate"),
    "views of a result": lambda x: (y := x + 1, y[1], y.mT),
    "a result and a view of an input": lambda x: (x * 2, x[1:]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(target, name):
    target.check(VIEWS[name], torch.randn(3, 5, 38))


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.many_cases
def test_views_with_dynamic_sizes(target, name):
    others = [(torch.randn(4, 8, 22),), (torch.randn(6, 7, 70),)]
    target.check(
        VIEWS[name], torch.randn(3, 5, 38), more=others, dynamic=True, rtol=1e-5, atol=1e-5
    )


def test_gradients_of_views(target):
    def function(x):
        return (
            x[1:, ::2, 3] * 2,
            x.diagonal(0, 1, 2).sin(),
            torch.cat((x, x.flip(1)), 1),
            x.mT[0] + 1,
        )

    target.check(function, torch.randn(3, 5, 9, requires_grad=True))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str
)
def test_inputs_of_any_layout(target, dtype):
    make = lambda *shape: (torch.rand(shape) * 9).to(dtype)
    operands = (
        make(70, 41).T,
        make(41, 141)[:, 1::2],
        make(1, 70).expand(41, 70),
        make(42, 71)[1:, 1:],
    )
    target.check(lambda a, b, c, d: d + a * b - c, *operands, exact=True)


def test_offset_may_change_between_calls(target):
    memory = torch.randn(4200)
    calls = [(memory[offset : offset + 4096],) for offset in (0, 1, 4, 3)]
    target.check(lambda x: (x * 2, x.amax()), *calls[0], more=calls[1:], exact=True)


def test_as_strided(target):
    function = lambda x: (x * 2).as_strided((4, 3), (2, 5), 1) + x.as_strided((4, 3), (1, 1))
    target.check(function, torch.randn(5, 6))


def test_empty_tensors(target):
    function = lambda x, y: (x + 1, x.sum(0), torch.cat((x, y)) * 2)
    target.check(function, torch.randn(0, 4), torch.randn(3, 4), aten={"add", "sum"})


GATHERS = {
    "embedding": lambda x, i: F.embedding(i, x) * 2,
    "gather": lambda x, i: x.gather(1, i).exp(),
    "index_select": lambda x, i: x.index_select(1, i[0]),
    "negative index": lambda x, i: x[i - 9],
    "two indices": lambda x, i: x[i, i[0]],
    "indices apart": lambda x, i: x.view(9, 2, 18)[i[0], :, i[1]],
    "index of an index": lambda x, i: x[i[0][i[1] % 5]].sum(0),
    "take": lambda x, i: x.T.take(i * 40 - 324),
    "index_add": lambda x, i: x.index_add(1, i[0], x[:, :5], alpha=0.5),
    "index_copy": lambda x, i: x.index_copy(0, i[0, :1], x[-1:] * 2),
    "index_fill": lambda x, i: x.index_fill(0, i[0] - 9, 3.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x.sin()),
    "index_put": lambda x, i: x.index_put((i[0],), x[:5] * 2, accumulate=True),
}


@pytest.mark.parametrize("name", GATHERS)
def test_indexing(target, name):
    target.check(GATHERS[name], torch.randn(9, 36), torch.randint(9, (4, 5)))


def test_gradients_of_indexing(target):
    def function(x, i):
        return F.embedding(i, x, padding_idx=2), x[:, i[0]], x.gather(0, i)

    target.check(function, torch.randn(9, 36, requires_grad=True), torch.randint(9, (4, 5)))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("name", ["embedding", "index_put", "gather"])
def test_bad_index_raises_and_the_next_call_works(target, name, rows):
    if target.name == "cuda":
        pytest.skip("as in eager, a failed device assertion ends the CUDA context")
    function = (lambda x, i: x.gather(0, i)) if name == "gather" else GATHERS[name]
    if name == "index_put":
        function = lambda x, i: x.index_put((i[0],), x[0] * 2, accumulate=True)
    x, good = torch.randn(rows, 3000), torch.randint(rows, (4, 5))
    compiled = target.compile(function)
    for bad in (rows, -rows - 1, 2**32):
        with pytest.raises((IndexError, RuntimeError), match="index out of"):
            compiled(x, good.index_fill(1, torch.tensor([3]), bad))
    torch.testing.assert_close(compiled(x, good), function(x, good))


def test_integer_division_by_zero_raises(target):
    if target.name == "cuda":
        pytest.skip("eager does not raise on CUDA")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        target.compile(lambda x, y: x // y)(torch.arange(40), torch.arange(40) - 37)


def _swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def _assign_pieces(x, y):
    x[1:, ::3] = y[:-1, ::3] * 2
    x[2] += 1
    x[x > 1] = 0.5
    return x.sum()


def _shift(x, y):
    x[1:] = x[:-1].clone()
    return x + y


MUTATIONS = {
    "update": lambda x, y: x.mul_(2).add_(y),
    "read the old value elsewhere": lambda x, y: (x.flip(1) + y, x.zero_()),
    "reverse": lambda x, y: x.copy_(x.flip(0)),
    "transpose": lambda x, y: x.add_(x.T.clone()),
    "normalise": lambda x, y: x.sub_(x.mean(1, keepdim=True)).div_(x.abs().amax(1, keepdim=True)),
    "subtract the first row": lambda x, y: x.sub_(x[0].clone()),
    "swap": _swap,
    "assign pieces": _assign_pieces,
    "shift": _shift,
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation(target, name):
    target.check(MUTATIONS[name], torch.randn(37, 37), torch.randn(37, 37))


def test_overlapping_inputs_see_each_others_writes(target):
    def function(x, y):
        x.add_(1)
        return y * 2

    memory = torch.randn(50)
    target.check(function, memory[:40], memory[10:], aten=None)


def test_scatter_into_an_input_does_not_copy_it(target):
    def function(cache, at, row):
        cache[:, at] = row
        return cache.sum(1)

    args = torch.randn(3, 50, 20), torch.tensor([7, 2]), torch.randn(3, 2, 20)
    # On a CPU the indices are checked first, so that a bad one leaves the input as it was.
    target.check(function, *args, launches=2 + (target.device == "cpu"))


def test_equal_results_stay_separate_tensors(target):
    def function(x, at):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        return x + 1, x + 1, first.index_put((at,), x[0]).sum(0), second + x.exp() * x.exp()

    target.check(function, torch.randn(4, 9), torch.tensor([1]))


def test_a_choice_between_equal_values(target):
    function = lambda x, flags: (y := x.clone(), torch.where(flags, x, y))
    target.check(function, torch.randn(99)[::3], torch.rand(33) > 0.5, exact=True)


def test_a_symbolic_size_of_one_broadcasts(target):
    function = lambda x, y: (
        x[:, 2:] + y,
        x[:, 1:-1].expand_as(y) * 2,
        y[(x[0, 2:] > 9).long(), y[0].long() * 0],
    )
    calls = [(torch.randn(rows, 3), torch.randn(rows, width)) for rows, width in ((5, 7), (6, 9))]
    target.check(function, *calls[0], more=calls[1:], dynamic=True)


def test_a_symbolic_size_that_can_only_be_one(target):
    def function(x):
        y = (x + 1).diagonal(-1)
        return y.cumsum(0), y.cummax(0), y.softmax(0), y.flip(0), y.sum(0), torch.cat((y, y))

    target.check(function, torch.randn(3, 1, 4), more=[(torch.randn(5, 1, 9),)], dynamic=True)


LAYOUT_KEEPERS = {
    "roll": lambda x: x.roll((2, -1), (1, 3)),
    "cat": lambda x: torch.cat((x, x), 1),
    "pad": lambda x: F.pad(x, (1, 1)),
    "reflect": lambda x: F.pad(x, (1, 1, 2, 0), mode="reflect"),
    "replicate": lambda x: F.pad(x, (1, 1, 2, 0), mode="replicate"),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "mixed layouts": lambda x: (
        x.logical_or(y := x.contiguous()),
        x.copysign(y),
        x.copysign(-1),
        x.logaddexp(y),
    ),
    "batch_norm in three dimensions": lambda x: F.batch_norm(x[0].mT, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1)),
    "activations": lambda x: (F.glu(x, 1), F.hardswish(x), F.logsigmoid(x), x.tril()),
}


@pytest.mark.parametrize("name", LAYOUT_KEEPERS)
def test_channels_last_inputs_give_eagers_strides(target, name):
    x = torch.randn(2, 8, 4, 6).contiguous(memory_format=torch.channels_last)
    target.check(LAYOUT_KEEPERS[name], x)


ODDLY_LAID_OUT = {
    "index_fill": lambda x, y: x.index_fill(1, torch.arange(2, device=x.device), 2),
    "batch_norm": lambda x, y: F.batch_norm(x, y[0, :, 0, 0], y[1, :, 0, 0]),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x, y, reduction="none"),
    "xlogy": lambda x, y: (x.xlogy(y), torch.special.xlog1py(x, y)),
    "addcmul": lambda x, y: y[0, 0, 0, 0].addcmul(x[..., :1], x[1, 1, :1]),
    "an unbatched reflection": lambda x, y: F.pad(y.permute(0, 2, 1, 3), [1] * 6, "reflect"),
    "dropout's gradient": lambda x, y: torch.ops.aten.native_dropout_backward(x, y > 0.5, 2.0),
}


@pytest.mark.parametrize("name", ODDLY_LAID_OUT)
@pytest.mark.parametrize("strides", [(2, 6, 18, 54), (0, 27, 9, 81)], ids=str)
def test_permuted_inputs_with_gaps_give_eagers_strides(target, name, strides):
    x, y = torch.rand(300).as_strided((3, 3, 3, 3), strides), torch.rand(3, 3, 3, 3).mT
    target.check(ODDLY_LAID_OUT[name], x, y)


def test_a_broadcast_meets_a_transpose_with_eagers_strides(target):
    def function(x, y, whole, others):
        losses = F.huber_loss(x, y, reduction="none"), F.huber_loss(y, x, reduction="none")
        return torch.complex(x, y), *losses, whole.copysign(others), whole.xlogy(others)

    pair = lambda x: (x[:1].expand(4, 4), x.T)
    target.check(function, *pair(torch.randn(4, 4)), *pair(torch.randint(1, 9, (4, 4))))


def test_a_dimension_of_one_decides_the_layout_of_an_outer_broadcast(target):
    def function(column, whole):
        results = []
        for x in column, whole:
            row = x.unfold(0, 2, 1)
            results += [row + x, x * row, row < x, row.maximum(x), row / x, row.where(x > 1, x)]
        return results

    target.check(function, torch.rand(2, 1) + 1, torch.tensor([[1], [2]]))
