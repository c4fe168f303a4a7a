"""`F.interpolate` with eager's source pixels, weights and strides.

PyTorch's own definitions miss the cases in which eager's kernels ignore a fractional scale, because
the output is exactly as long as the input, or twice as long.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfuse.lowering.torch_internals import (
    aten,
    native_functional,
    statically_known_true,
    suggest_memory_format,
)

_MODES_BY_OPERATOR = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
}
_SMALL_OUTPUT_SIDES = 128
"""Up to this sum of height and width, the CPU uses its channels-last kernel for any layout."""


class _Dimension(NamedTuple):
    input_size: int
    output_size: int
    scale: float | None

    @property
    def step(self) -> float:
        """The distance in the input between two output pixels."""
        return 1 / self.scale if self.scale else self.input_size / self.output_size

    def has_ratio(self, ratio: int) -> bool:
        """Return whether the output is `ratio` times as long. It guards only where `scale` may be
        rounded down to that: otherwise both answers give the same pixels."""
        is_equal = self.output_size == ratio * self.input_size
        is_near = self.scale is not None and ratio < self.scale < ratio + 0.5
        return bool(is_equal) if is_near else statically_known_true(is_equal)

    def round_scale(self, *ratios: int) -> "_Dimension":
        """Return it with its scale replaced by the one of `ratios` that its sizes have, if any."""
        candidates = filter(self.has_ratio, ratios) if self.scale else iter(())
        return self._replace(scale=next(candidates, self.scale))


def list_upsample_rules() -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """Yield a replacement for `F.interpolate`, for its older forms and for the operators behind it,
    each with the functions that it replaces."""
    yield interpolate, [F.interpolate]
    older_forms: dict[str, dict[str, Any]] = {
        "upsample": {},
        "upsample_nearest": {"mode": "nearest"},
        "upsample_bilinear": {"mode": "bilinear", "align_corners": True},
    }
    for name, settings in older_forms.items():
        yield functools.partial(_call_older_form, settings), [getattr(F, name)]
    for name, mode in _MODES_BY_OPERATOR.items():
        functions = [getattr(aten, name).vec, getattr(native_functional, name)]
        yield functools.partial(_upsample, mode), functions


def _call_older_form(settings: dict[str, Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    return interpolate(F.interpolate, *args, **(kwargs | settings))


def _upsample(mode: str, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 - mode.startswith("nearest") or isinstance(args[-1], float):
        return function(x, *args, **kwargs)  # another overload
    size, *align_corners, scales = args
    return interpolate(F.interpolate, x, size, scales, mode, *align_corners)


def interpolate(
    function: Any,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    # PyTorch's definition checks the arguments and gives the sizes. Its graph is dead code.
    traced = function(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    if antialias or mode not in _MODES_BY_OPERATOR.values():
        return traced
    if not (input.is_floating_point() or input.dtype is torch.uint8):
        raise NotImplementedError(f"interpolate with mode={mode!r} does not take {input.dtype}")
    scales = None if recompute_scale_factor else scale_factor
    scales = scales if isinstance(scales, list | tuple) else [scales] * (input.dim() - 2)
    dims = list(map(_Dimension, input.shape[2:], traced.shape[2:], scales))
    x = input.to(traced.dtype)  # autocast may widen it
    if mode.startswith("nearest"):
        result = _resize_nearest(x, dims, is_exact=mode == "nearest-exact")
    elif mode != "bicubic" and x.is_floating_point():
        result = _resize_linear(x, _round_equal_scales(x, dims), bool(align_corners))
    else:
        result, rounded = traced, _round_equal_scales(x, dims, needs_all=mode == "bicubic")
        if not _have_equal_scales(rounded, dims):
            result = function(x, None, [dim.scale for dim in rounded], mode, align_corners)
            if mode == "bicubic" and x.is_cpu:  # only its gradient rounds
                result = _replace_values(result, traced)
    return result.contiguous(memory_format=suggest_memory_format(input))


def _round_equal_scales(
    x: Tensor, dims: list[_Dimension], needs_all: bool = False
) -> list[_Dimension]:
    """The CPU copies each dimension that keeps its size. CUDA only copies if all of them do."""
    if (needs_all or not x.is_cpu) and not all(dim.has_ratio(1) for dim in dims):
        return dims
    return [dim.round_scale(1) for dim in dims]


def _have_equal_scales(left: Sequence[_Dimension], right: Sequence[_Dimension]) -> bool:
    return [dim.scale for dim in left] == [dim.scale for dim in right]


def _replace_values(differentiable: Tensor, values: Tensor) -> Tensor:
    """Return `values` with the gradient of `differentiable`."""
    result = differentiable.clone()
    with torch.no_grad():
        result.copy_(values)
    return result


def _gather_pixels(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`indices` has one vector for each spatial dimension of `x`."""
    pixels: Tensor = aten._unsafe_index(x, [None, None, *_broadcast_vectors(indices)])
    return pixels


def _broadcast_vectors(vectors: Sequence[Tensor]) -> list[Tensor]:
    return [x.view(-1, *[1] * (len(vectors) - 1 - dim)) for dim, x in enumerate(vectors)]


def _uses_channels_last_kernel(x: Tensor, dims: Sequence[_Dimension]) -> bool:
    """Return whether the CPU resizes `x` by the kernel that its gradients always use."""
    if len(dims) == 1:
        return False
    layout = torch.channels_last if len(dims) == 2 else torch.channels_last_3d
    is_small = len(dims) == 2 and sum(dim.output_size for dim in dims) <= _SMALL_OUTPUT_SIDES
    return bool(is_small) or (x.is_contiguous(memory_format=layout) and x.size(1) > 3)


def _resize_nearest(x: Tensor, dims: list[_Dimension], is_exact: bool) -> Tensor:
    def gather_nearest(own: Sequence[_Dimension], is_generic: bool = False) -> Tensor:
        indices = [_compute_nearest_indices(x, dim, is_exact, is_generic) for dim in own]
        wide = torch.promote_types(x.dtype, torch.float32) if x.requires_grad else x.dtype
        return _gather_pixels(x.to(wide), indices).to(x.dtype)  # gradients are summed in `wide`

    if not x.is_cpu:
        return gather_nearest(_round_equal_scales(x, dims) if len(dims) == 2 else dims)
    rounded = dims if is_exact else [dim.round_scale(1, 2) for dim in dims]
    # Otherwise the CPU's kernels differ only on a boundary between pixels, which earns no guard.
    is_decided = len(dims) != 2 or all(isinstance(dim.output_size, int) for dim in dims)
    rounds_otherwise = is_decided and (is_exact or x.dtype is torch.float64)
    may_differ = rounds_otherwise or not _have_equal_scales(rounded, dims)
    if not may_differ or _uses_channels_last_kernel(x, dims):
        return gather_nearest(rounded)
    values = gather_nearest(dims, is_generic=True)
    return _replace_values(gather_nearest(rounded), values) if x.requires_grad else values


def _compute_nearest_indices(
    x: Tensor, dim: _Dimension, is_exact: bool, is_generic: bool
) -> Tensor:
    """`is_generic` selects the rounding of the CPU's kernel for any layout."""
    dtype = torch.float64 if is_generic and x.dtype is torch.float64 else torch.float32
    outputs = torch.arange(dim.output_size, dtype=dtype, device=x.device)
    if is_exact and is_generic:  # a fused multiply-add gives the centre, and 0.5 is added to that
        step = outputs.new_full((), dim.step).double()
        sources = ((outputs.double() + 0.5) * step - 0.5).to(dtype) + 0.5
    else:
        sources = (outputs + 0.5 if is_exact else outputs) * dim.step
    return sources.float().long().clamp(max=dim.input_size - 1)


def _resize_linear(x: Tensor, dims: list[_Dimension], aligns_corners: bool) -> Tensor:
    """As in eager, each neighbour has a weight of its own, so an infinite one stays infinite."""
    wide = torch.promote_types(x.dtype, torch.float32)
    neighbours, weights = [], []
    for dim in dims:
        outputs = torch.arange(dim.output_size, device=x.device).to(wide)
        if aligns_corners:
            sources = outputs.mul((dim.input_size - 1) / torch.sym_max(dim.output_size - 1, 1))
        else:
            sources = ((outputs + 0.5) * dim.step - 0.5).clamp(min=0)
        lower = sources.long().clamp(max=dim.input_size - 1)
        is_copied = x.is_cpu and dim.has_ratio(1)
        neighbours.append(
            (lower, lower if is_copied else (lower + 1).clamp(max=dim.input_size - 1))
        )
        weights.append((sources - lower).clamp(0, 1))
    source = x.to(wide)
    values = [_gather_pixels(source, corner) for corner in itertools.product(*neighbours)]
    for weight in reversed(_broadcast_vectors(weights)):
        pairs = itertools.batched(values, 2)
        values = [lower * (1 - weight) + upper * weight for lower, upper in pairs]
    return values[0].to(x.dtype)
