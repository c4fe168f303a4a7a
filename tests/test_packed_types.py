"""Complex numbers as pairs of reals, and float8."""

import pytest
import torch

from bench import accuracy

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)


@COMPLEX
def test_complex_arithmetic_fuses(target, dtype):
    def function(z, w, x):
        return ((z * w.conj() + 2j) / (w - x) + torch.polar(x, x * 2)).exp().abs().sum(1)

    z, w = torch.randn(2, 5, 37, dtype=dtype)
    target.check(function, z / 9, w + 5, torch.randn(37, dtype=dtype.to_real()), launches=1)


@COMPLEX
def test_complex_functions_on_both_sides_of_each_cut(target, dtype):
    names = (
        "sqrt log log1p asin acos atan asinh acosh atanh exp expm1 sin cos tan sinh cosh tanh sgn"
    )
    parts = torch.tensor([0.0, 1e-20, 1e-3, 0.5, 1.5, 7.0, 30.0], dtype=dtype.to_real())
    z = torch.complex(*torch.meshgrid(*[torch.cat((parts, -parts))] * 2, indexing="ij")).to(
        target.device
    )
    function = lambda z: {name: getattr(torch, name)(z) for name in names.split()}
    exact = function(z.cpu().to(torch.complex128))
    for name, got in target.compile(function)(z).items():
        error = (got.cpu() - exact[name]).abs()
        is_close = error <= 8 * torch.finfo(dtype).eps * exact[name].abs()
        assert (is_close | (got.cpu() == exact[name].to(dtype))).all(), name


def test_complex_extremes(target):
    parts = torch.tensor([0.0, 1.0, -2.0, 1e-30, 1e30, torch.inf, -torch.inf, torch.nan])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    function = lambda z: (
        z.abs(),
        z.angle(),
        z.isnan(),
        z.isinf(),
        torch.view_as_real(z.sqrt()),
        torch.view_as_real(z.log()),
    )
    target.check(function, z)


def test_rotary_embedding_is_one_kernel(target):
    def function(x, turns):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    turns = torch.randn(5, 24, dtype=torch.complex64)
    target.check(function, torch.randn(3, 5, 48).bfloat16(), turns, launches=1)


def test_complex_gradients_and_lazy_conjugates(target):
    z, w = torch.randn(2, 4, 9, dtype=torch.complex64)
    function = lambda z, w: ((z * w).sin().conj() * z).imag.sum(0)
    target.check(function, z.requires_grad_(), w.requires_grad_())
    lazy = z.detach().conj()
    got = target.compile(lambda z: (z * 2, z.conj(), z.imag + 1))(lazy.to(target.device))
    torch.testing.assert_close(got, (lazy * 2, lazy.conj(), lazy.imag + 1), check_device=False)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_casts_give_eagers_bits(target, dtype):
    codes = torch.arange(256).byte().view(dtype)
    values = codes.float().nan_to_num(0).sort().values
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat((ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), values * 1.07))
    x = torch.cat((x, accuracy.spread_over_all_floats(999, torch.float32)))
    x = torch.cat((x[~x.isnan()], torch.tensor([torch.nan])))
    function = lambda x, codes: (x.to(dtype).view(torch.uint8), codes.float(), codes.bfloat16())
    target.check(function, x, codes, exact=True)


def test_quantising_to_float8_fuses_with_its_scale(target):
    def function(x):
        scale = x.abs().amax(1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    target.check(function, torch.randn(6, 100), launches=1, exact=True)


def test_a_conjugate_that_tracing_missed_is_resolved(target):
    """The gradient takes the conjugate of a Python number, whose traced result has no flag."""
    parts = [torch.randn(20, requires_grad=True) for _ in range(2)]
    aten = ["mul"] * (target.name == "cuda")  # the number's conjugate is a tensor on the CPU
    target.check(lambda a, b: (torch.complex(a, b) * (1 + 2j)).imag + 0, *parts, aten=aten)


def test_a_lazily_conjugated_gradient_is_resolved(target):
    z = torch.randn(20, dtype=torch.complex64, device=target.device, requires_grad=True)
    function, gradient = lambda z: z * z + 1, torch.randn_like(z).conj()
    got, want = (
        torch.autograd.grad(f(z), z, gradient) for f in (target.compile(function), function)
    )
    torch.testing.assert_close(got, want)
