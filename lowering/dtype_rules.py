"""Dtypes that tracing accepts and eager may not. ATen gets such a call, and gives its error."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from loopfuse.lowering.nodes import bind_arguments, name_of
from loopfuse.lowering.torch_internals import schema_of

_NORMS = frozenset(
    """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_with_update_functional _batch_norm_no_update _weight_norm_interface
    """.split()
)
_NEEDS_FLOATS = _NORMS | frozenset(
    """
    _softmax _safe_softmax _log_softmax _softmax_backward_data std var std_mean var_mean
    celu elu gelu glu hardshrink hardsigmoid hardswish leaky_relu log_sigmoid_forward mish
    _prelu_kernel silu softplus softshrink
    frac hypot igamma igammac lerp logaddexp logaddexp2 nextafter
    binary_cross_entropy huber_loss mse_loss smooth_l1_loss nll_loss_forward nll_loss2d_forward
    multi_margin_loss multilabel_margin_loss_forward
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices_backward
    """.split()
)
_NEEDS_INTEGERS = frozenset(
    """
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm
    __and__ __or__ __xor__ __lshift__ __rshift__
    """.split()
)
_NEEDS_ONE_DTYPE = _NORMS | frozenset(
    """
    complex polar heaviside linalg_cross _softmax_backward_data convolution
    binary_cross_entropy multi_margin_loss nll_loss_forward nll_loss2d_forward
    index_add index_copy index_put index_reduce _unsafe_masked_index_put_accumulate
    """.split()
)
CHECKED_OPERATORS = _NEEDS_FLOATS | _NEEDS_INTEGERS | _NEEDS_ONE_DTYPE


def find_dtype_problem(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return why eager may refuse the dtypes of the traced tensors in `args` and `kwargs`."""
    if (name := name_of(operator)) not in CHECKED_OPERATORS or not schema_of(operator):
        return None
    arguments = bind_arguments(operator, args, kwargs)
    tensors = [x for key, x in arguments.items() if torch.is_tensor(x) and not _is_index(key, x)]
    dtypes = {x.dtype for x in tensors}
    has_floats = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    is_refused = (
        (name in _NEEDS_FLOATS and not has_floats)
        or (name in _NEEDS_INTEGERS and has_floats)
        or (name in _NEEDS_ONE_DTYPE and len(dtypes) > 1 and not _is_mixed_norm(name, tensors))
    )
    return f"eager may not take {', '.join(sorted(map(str, dtypes)))}" if is_refused else None


def _is_index(name: str, tensor: torch.Tensor) -> bool:
    return name in ("index", "indices", "mask", "target") and not tensor.is_floating_point()


def _is_mixed_norm(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether it is a norm of half-precision data that may have float32 parameters."""
    x, *parameters = tensors
    takes_float32 = name in _NORMS and (x.is_cpu or "batch" in name)
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    return takes_float32 and is_half and all(each.dtype is torch.float32 for each in parameters)


def decompose_if_valid(
    operator: Any, definition: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Return `definition` of the arguments, unless `operator` must stay in the graph for ATen."""
    if find_dtype_problem(operator, args, kwargs):
        return NotImplemented
    return definition(*args, **kwargs)
