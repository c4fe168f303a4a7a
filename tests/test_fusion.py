"""What shares a kernel, and the reason on record for what does not."""

import pytest
import torch
import torch.nn.functional as F

from loopfuse.compiler.describe import describe_graph
from loopfuse.compiler.ir import Loop
from loopfuse.compiler.refusal import Reason
from loopfuse.compiler.traversal import walks_rows
from tests.harness import Target

FUSED = {
    "producer into consumer": lambda x, y: (x + y).sin().mul(3).relu(),
    "a value with several readers": lambda x, y: ((z := x.exp()) + y, z * y, z),
    "siblings": lambda x, y: (x.sin(), x.cos()),
    "before and after a reduction": lambda x, y: (x * y).sum(1).sqrt().nan_to_num(),
    "several reductions of a row": lambda x, y: (
        x / (x.amax(1, True) - x.amin(1, True)) - x.mean(1, True)
    ),
    "through a reshape": lambda x, y: x.exp().view(12, 4, 10).softmax(-1).view(12, 40) + y,
    "through a transpose": lambda x, y: ((z := x.tanh()), z.T * 2),
    "row and column sums": lambda x, y: ((x * y).sum(0), (x * y).sum(1)),
    "group norm": lambda x, y: F.group_norm(x.view(2, 6, 40), 2, y[0, :6], y[1, :6]).relu(),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_kernel(target, name):
    target.check(FUSED[name], torch.randn(12, 40), torch.randn(12, 40), launches=1)


REFUSED = {
    Reason.CYCLE: lambda x: (y := x.exp()) + y.sort().values,
    Reason.REDUCTION_AXES: lambda x: x.softmax(0).softmax(1),
    Reason.OTHER_ELEMENT: lambda x: ((y := x.exp()), y.flip(0) + x),
    Reason.SHAPES: lambda x: x.amax(1).sum(),
    Reason.UNFINISHED: lambda x: (x - x.mean(1, True)).sum(0),
    Reason.OVERWRITE: lambda x: x.copy_(x.flip(0)),
    Reason.SCATTER: lambda x: x.index_put((x[0].abs().long(),), x[1, 1]) + 1,
}


@pytest.mark.parametrize("reason", REFUSED, ids=lambda reason: reason.name)
def test_refusals_are_kept(target, reason):
    (compilation,) = target.check(
        REFUSED[reason], torch.randn(20, 20), aten={"sort"}, rtol=1e-5, atol=1e-5
    )
    refusal = next(each for each in compilation.fused.refusals if each.reason is reason)
    assert refusal.first and "test_fusion.py" in refusal.first[-1].file
    assert reason.value in str(compilation)


def kernels_of(compilation):
    return [kernel for launch in compilation.host.launches for kernel in launch.kernels]


def stored_bytes(compilation):
    hints = compilation.host.graph.hints
    return sum(b.bytes.evaluate(hints) for k in kernels_of(compilation) for b in k.written)


STORE_ONLY_ROWS = {
    "a divergence": lambda x, y, _: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum"),
    "an error after a norm": lambda x, y, _: F.mse_loss(F.layer_norm(x, (40,)), y),
    "a peak for each batch": lambda x, y, _: (x.softmax(-1) * y).amax((1, 2)),
    "capped logits": lambda x, _, target: F.cross_entropy((x / 3).tanh().flatten(0, 1), target),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", STORE_ONLY_ROWS)
def test_a_loss_stores_nothing_of_its_inputs_size(target, name, dynamic):
    x, y, classes = torch.randn(3, 17, 40), torch.randn(3, 17, 40), torch.randint(40, (51,))
    (compilation,) = target.check(STORE_ONLY_ROWS[name], x, y, classes, dynamic=dynamic)
    assert stored_bytes(compilation) < x.nbytes / 8


def test_a_widened_value_is_stored_narrow(target):
    def function(x):
        wide = x.exp().float()
        return wide.amax(0), wide.amax(1)

    x = torch.randn(20, 30, dtype=torch.bfloat16)
    (compilation,) = target.check(function, x, exact=True)
    assert stored_bytes(compilation) == x.nbytes + 4 * (20 + 30)


SPLITS = {
    "chunks": lambda x: x.chunk(2, 1),
    "slices": lambda x: (x[:, :24], x[:, 24:]),
    "rows": lambda x: x.chunk(2, 0),
}


@pytest.mark.parametrize("name", SPLITS)
def test_the_halves_of_a_gated_gradient_are_computed_together(target, name):
    def function(x):
        gate, value = SPLITS[name](x)
        return F.silu(gate) * value

    x = torch.randn(6, 48, requires_grad=True)
    _, backward = target.check(function, x, launches=2)
    (kernel,) = kernels_of(backward)
    assert len(kernel.stores) == 2 and stored_bytes(backward) == x.nbytes


def test_pieces_side_by_side_in_place_and_with_other_results(target):
    def function(x, y):
        a, b, c = y.chunk(3, 1)
        return x.add_(torch.cat((a * b, b - c, c * a), 1)), x * y

    target.check(function, torch.randn(5, 51), torch.randn(5, 51), exact=True)


def _box_corners(deltas):
    x, y, width, height = deltas.unbind(-1)
    width, height = width.exp() / 2, height.exp() / 2
    return torch.stack((x - width, y - height, x + width, y + height), -1)


def _chroma(image):
    red, green, blue = image.unbind(1)
    peak = image.amax(1)
    return torch.stack(((red - green).tanh() / peak, (blue - peak).exp(), peak), 1)


STACKS = {
    "of the last axis": (_box_corners, (700, 4), 4),
    "of planes": (_chroma, (2, 3, 20, 30), 3),
    "in a loss": (lambda x: (_box_corners(x) - x).abs().mean(), (700, 4), 1),
    "in column peaks": (lambda x: _box_corners(x).amax(0), (700, 4), 4),
}


@pytest.mark.parametrize("name", STACKS)
def test_the_pieces_of_a_stack_are_computed_once_and_not_stored(target, name):
    function, shape, stores = STACKS[name]
    (compilation,) = target.check(function, torch.rand(shape) + 1, launches=1)
    (kernel,) = kernels_of(compilation)
    assert len(kernel.stores) == stores and "< 0" not in str(compilation)
    torch.compiler.reset()
    target.check(function, (torch.rand(shape) + 1).requires_grad_())


def test_a_stack_that_is_scanned_does_not_repeat_its_work():
    function = lambda x: _box_corners(x).cumsum(0)
    (compilation,) = Target("cpp").check(function, torch.rand(200_000, 4))
    (scan,) = (kernel for kernel in kernels_of(compilation) if kernel.has_scan)
    assert "exp" not in {getattr(node, "name", "") for node in scan.nodes}


def test_stacked_bags_still_read_whole_rows(target):
    def function(tables, indices):
        return torch.stack([F.embedding_bag(indices, table) for table in tables.unbind()], 1)

    (compilation,) = target.check(function, torch.randn(3, 50, 64), torch.randint(50, (40, 5)))
    loops = [x for kernel in kernels_of(compilation) for x in kernel.nodes if isinstance(x, Loop)]
    assert loops and all(walks_rows([loop]) for loop in loops)


LOOKUPS = {
    "bicubic": lambda x, _: F.interpolate(x.view(1, 2, 5, -1), scale_factor=2.0, mode="bicubic"),
    "mixed": lambda x, i: x[i] * x.index_select(0, i.flip(0)) * F.embedding(i // 2, x),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradients_of_lookups_share_one_buffer(target, name, dynamic):
    args = torch.randn(10, 6, requires_grad=True), torch.randint(10, (31,))
    _, backward = target.check(LOOKUPS[name], *args, dynamic=dynamic, rtol=1e-5, atol=1e-5)
    scatters = [kernel for kernel in kernels_of(backward) if kernel.stores[0].is_scatter]
    assert len(scatters) > 2 and len({kernel.written[0] for kernel in scatters}) == 1


def test_each_form_prints(target):
    (compilation,) = target.check(
        lambda x: x.softmax(1).sort()[0], torch.randn(20, 20), aten={"sort"}
    )
    assert "max(%0)[0] over [r1]" in describe_graph(compilation.lowered)
    assert "kernel for x0 < 20 sweeping r0 < 20" in str(compilation)
    assert "def run(args):" in compilation.host_source
    assert compilation.aten_calls == [("sort", "it is a sort or a selection, a library call")]


def test_dead_buffers_are_reused(triton_target):
    def function(x):
        for _ in range(4):
            x = (x @ x).tanh()
        return x

    (compilation,) = triton_target.check(function, torch.randn(20, 20) / 4, aten={"mm"}, launches=4)
    assert compilation.host_source.count("empty_") == 1


def test_a_long_chain_is_no_trouble(target):
    def function(x):
        for step in range(400):
            x = x * 0.99 + step % 3
        return x

    target.check(function, torch.randn(33), exact=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_chain_of_slice_writes_touches_each_element_once(target, dim):
    def run_recurrence(x):
        output, state = torch.zeros_like(x), 0
        for step in reversed(range(x.size(dim))):
            state = x.select(dim, step) + 0.5 * state
            output.select(dim, step).copy_(state)
        return output

    x = torch.randn(120, 20).movedim(0, dim)
    (compilation,) = target.check(run_recurrence, x, exact=True)
    stores = [s for each in compilation.host.launches for k in each.kernels for s in k.stores]
    assert sum(store.is_scatter for store in stores) >= 2
