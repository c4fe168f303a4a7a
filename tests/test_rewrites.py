"""Calls that AOTAutograd alone would trace differently from eager."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import loopfuse
from tests.test_size_one import FunctionModule

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

RESIZES = {
    "same height": ((2, 3, 4, 8), {"scale_factor": (1.2, 1.75)}),
    "twice the width": ((2, 3, 5, 3), {"scale_factor": 2.3}),
    "large": ((1, 2, 4, 90), {"scale_factor": (1.2, 1.7)}),
    "one dimension": ((2, 3, 4), {"scale_factor": 1.2}),
    "three dimensions": ((1, 5, 3, 4, 7), {"scale_factor": (1.3, 2.2, 0.6)}),
    "exact": ((1, 2, 2), {"size": 47, "mode": "nearest-exact"}),
    "linear": ((2, 3, 4), {"scale_factor": 1.2, "mode": "linear"}),
    "bilinear": ((2, 3, 4, 8), {"scale_factor": (1.2, 1.75), "mode": "bilinear"}),
    "trilinear": ((1, 2, 4, 3, 6), {"scale_factor": 1.2, "mode": "trilinear"}),
    "bicubic": ((1, 2, 4, 4), {"scale_factor": 1.2, "mode": "bicubic"}),
}


@pytest.mark.parametrize("name", RESIZES)
@pytest.mark.parametrize("is_permuted", [False, True])
@pytest.mark.many_cases
def test_interpolation_reads_eagers_pixels(target, name, is_permuted):
    shape, settings = RESIZES[name]
    x = torch.randn(shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_permuted else x
    target.check(lambda x: F.interpolate(x, **settings), x.requires_grad_(), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_interpolation_in_exported_programs_and_subgraphs(target):
    resize, x = lambda x: F.interpolate(x, scale_factor=(1.2, 1.75)), torch.randn(2, 3, 4, 8)
    target.check(lambda x: checkpoint(resize, x, use_reentrant=False), x.clone().requires_grad_())
    target.check(lambda x: F.upsample_nearest(x, scale_factor=(1.2, 1.75)), x)
    assert torch.equal(loopfuse.freeze(FunctionModule(resize), x)(x), resize(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch._foreach_add_([a, b], [b, a]),
        lambda a, b: torch._foreach_mul_([a, a, b], 3),
        lambda a, b: torch._foreach_copy_([a[:9], b[:9]], [b[9:18], a[:9]]),
        lambda a, b: torch._foreach_addcmul_([a, b], [b, a], [b, b], [2.0, 3.0]),
        lambda a, b: torch._foreach_lerp_([a, b], [b, a], weight=0.25),
    ],
)
def test_foreach_updates_in_order(target, function):
    if target.name == "cuda":
        pytest.skip("eager's one kernel for the whole list has a race")
    target.check(lambda a, b: (function(a, b), a * b)[1], torch.randn(20), torch.randn(20))


def test_an_assertion_without_a_message(target):
    def function(x):
        torch._assert_async((x > 0).all())
        return x * 2

    target.check(function, torch.rand(9) + 1)
    frozen = loopfuse.freeze(FunctionModule(function), torch.ones(9))
    for compiled in (frozen, target.compile(function))[: 1 + (target.name != "cuda")]:
        with pytest.raises(RuntimeError, match="Expected Tensor with single nonzero value"):
            compiled(torch.zeros(9))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_associative_scan_has_eagers_strides(target, dim):
    function = lambda x: associative_scan(lambda a, b: a + b, x, dim, combine_mode="pointwise")
    if target.name != "cuda" and torch.__version__ < (2, 12):
        pytest.skip("eager takes only CUDA tensors")
    target.check(function, torch.randn(3, 9, 4), aten=None, **CLOSE)


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid, torch.relu, torch.neg])
def test_scan_whose_carry_is_saved_for_its_gradient(target, activation):
    def function(initial, sequence, weight):
        def update_state(state, x):
            state = activation(state @ weight + x)
            return state, state * state

        return scan(update_state, initial, sequence, reverse=True)

    args = [(torch.randn(shape) / 2).requires_grad_() for shape in ((3, 6), (5, 3, 6), (6, 6))]
    target.check(function, *args, aten=None, **CLOSE)


def test_max_pool1d_has_eagers_strides(target):
    target.check(lambda x: F.max_pool1d(x, 2), torch.randn(2, 12, 5).mT)


def test_index_fill_differentiates_its_value(target):
    function = lambda x, value, index: x.index_fill(1, index, value)
    args = torch.randn(4, 6, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    target.check(function, *args, torch.tensor([1, 4, 1]), aten=None)


EXTREMA = [
    torch.max,
    torch.min,
    torch.argmax,
    lambda x: x.amin(0),
    lambda x: x.max(0).values,
    lambda x: x.aminmax().min,
    lambda x: torch.linalg.vector_norm(x, torch.inf),
]


@pytest.mark.parametrize("reduce", EXTREMA)
@pytest.mark.many_cases
def test_the_extremum_of_an_empty_selection_raises(target, reduce):
    function = lambda x: reduce(x[x > 0] * 2)
    compiled, x = target.compile(function), torch.rand(9, device=target.device) + 1
    for each in function, compiled:
        with pytest.raises((IndexError, RuntimeError)):
            each(-x)
    torch.testing.assert_close(compiled(x), function(x))


NORMS = {
    "batch": lambda x, w: F.batch_norm(x, w, w),
    "batch in training": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "instance": lambda x, w: F.instance_norm(x, weight=w, bias=w),
    "layer": lambda x, w: F.layer_norm(x, (4,), w, w),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    "dtypes", ["float64 float32", "float32 float64", "float32 bfloat16", "bfloat16 float32"]
)
@pytest.mark.many_cases
def test_norms_take_the_dtypes_that_eager_takes(target, name, dtypes):
    input_dtype, weight_dtype = (getattr(torch, each) for each in dtypes.split())
    args = torch.randn(3, 4, 4).to(input_dtype), torch.rand(4).add(1).to(weight_dtype)
    try:
        NORMS[name](*target.place(args))
    except RuntimeError:
        with pytest.raises(RuntimeError):
            target.compile(NORMS[name])(*target.place(args))
    else:
        target.check(NORMS[name], *args, aten=None, rtol=2e-2, atol=2e-2)


INVALID_DTYPES = {
    "integer softmax": lambda x: x.long().softmax(0),
    "integer activation": lambda x: F.hardswish(x.long()),
    "integer variance": lambda x: x.long().var(),
    "integer resize": lambda x: F.interpolate(x.long()[None], scale_factor=2),
    "bitwise floats": lambda x: x & x,
    "index_add": lambda x: x.index_add(0, torch.arange(3, device=x.device), x.double()),
    "index_put": lambda x: x.index_put((x[:, 0].long() * 0,), x.double()),
    "class weights": lambda x: F.nll_loss(x, x[0].long() * 0, x[0].double()),
    "cross": lambda x: torch.linalg.cross(x, x.double()),
}


@pytest.mark.parametrize("name", INVALID_DTYPES)
@pytest.mark.many_cases
def test_dtypes_that_eager_refuses(target, name):
    for function in INVALID_DTYPES[name], target.compile(INVALID_DTYPES[name], fullgraph=False):
        with pytest.raises(RuntimeError) as caught:
            function(torch.ones(3, 3, device=target.device))
        assert "InternalError" not in str(caught.value)
