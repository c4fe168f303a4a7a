"""Each float32 elementary function's worst error in ULP: `python -m bench.accuracy [cuda]`."""

import sys

import torch

FUNCTIONS = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh sinh cosh asin acos atan asinh
    acosh atanh erf erfc erfinv sigmoid
""".split()


def spread_over_all_floats(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Bit patterns at even steps, and as many values of ordinary size."""
    bits = torch.int32 if dtype is torch.float32 else torch.int64
    step = 2 ** torch.iinfo(bits).bits // count - 1
    patterns = ((torch.arange(count) - count // 2) * step).to(bits).view(dtype)
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    return torch.cat((patterns, edges, torch.linspace(-12, 12, count, dtype=dtype)))


def worst_ulp(got: torch.Tensor, exact: torch.Tensor) -> float:
    """Infinite if a NaN, an infinity or the sign of a zero is wrong."""
    rounded = exact.to(got.dtype)
    is_special = ~rounded.isfinite() | (exact == 0)
    agrees = (got.isnan() & exact.isnan()) | ((got == rounded) & (got.signbit() == exact.signbit()))
    if not agrees[is_special].all():
        return torch.inf
    size = rounded[~is_special].abs().clamp(max=torch.finfo(got.dtype).max * 0.75)
    ulp = size.nextafter(torch.full_like(size, torch.inf)) - size
    errors = (got[~is_special].double() - exact[~is_special]).abs() / ulp.double()
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


def power_error(compile, count: int, device="cpu") -> float:
    """Of float32 `pow`: for special values, for any bits, and where results span all floats."""
    x = spread_over_all_floats(count, torch.float32)
    edges = torch.tensor([0.0, 1, 0.5, 2, 3, 1e-45, 2**24 - 1, 2**24, 3e38, torch.inf, torch.nan])
    edges = torch.cat((edges, -edges))
    near_one = 1 + torch.linspace(-0.4, 0.5, len(x))
    logarithms = torch.rand(len(x)) * 200 - 107
    pairs = [
        torch.cartesian_prod(edges, edges).T,
        (x, x[torch.randperm(len(x))]),
        (x, logarithms.round()),
        *((base, logarithms / base.log()) for base in (x.abs(), near_one)),
    ]
    x, y = (torch.cat(side) for side in zip(*pairs, strict=True))
    got = compile(lambda x, y: x**y)(x.to(device), y.to(device))
    return worst_ulp(got.cpu(), x.double() ** y.double())


def errors(compile, x: torch.Tensor) -> dict[str, float]:
    results = compile(lambda x: {name: getattr(torch, name)(x) for name in FUNCTIONS})(x)
    exact = {name: getattr(torch, name)(x.cpu().double()) for name in FUNCTIONS}
    # Where exp(-x) overflows, eager's sigmoid is 0 too, though the true value is a subnormal.
    exact["sigmoid"][(-x.cpu()).exp().isinf()] = 0
    return {name: worst_ulp(results[name].cpu(), exact[name]) for name in FUNCTIONS}


if __name__ == "__main__":
    x = spread_over_all_floats(1 << 23, torch.float32).to(sys.argv[1] if sys.argv[1:] else "cpu")
    compile = lambda function: torch.compile(function, backend="loopfuse")
    worst = errors(compile, x) | {"pow": power_error(compile, 1 << 22, x.device)}
    y = x[torch.randperm(len(x), device=x.device)]
    for name, args in {"lgamma": [x], "atan2": [x, y], "hypot": [x, y]}.items():
        got = compile(getattr(torch, name))(*args)
        worst[name] = worst_ulp(got.cpu(), getattr(torch, name)(*(a.cpu().double() for a in args)))
    print(", ".join(f"{name} {error:.1f}" for name, error in worst.items()))
