"""Example inputs. Generated tests include this file's function, so it needs only torch."""

import torch


def example(
    dtype: torch.dtype,
    shape: list[int],
    order: list[int] | None = None,
    strides: list[int] | None = None,
    below: int = 2,
    device: str = "cpu",
) -> torch.Tensor:
    """Random values. `order` lists the dimensions from the slowest in memory to the fastest."""
    if strides:
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        return example(dtype, [max(span, 0)], below=below, device=device).as_strided(shape, strides)
    if dtype.is_floating_point or dtype.is_complex:
        values = torch.randn(shape, dtype=torch.cdouble if dtype.is_complex else torch.float)
    else:
        values = torch.randint(below, shape)
    order = order or list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(values)
