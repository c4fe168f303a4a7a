"""The operators that tracing rewrites into simpler ones, mostly by PyTorch's own definitions."""

import functools
from collections.abc import Callable
from typing import Any

from loopfuse.lowering import (  # noqa: F401  (definitions)
    foreach,
    layouts,
    patches,
    resampling,
    transformer,
)
from loopfuse.lowering.definitions import DEFINITIONS
from loopfuse.lowering.dtype_rules import CHECKED_OPERATORS, decompose_if_valid
from loopfuse.lowering.matmul_padding import padded_mm
from loopfuse.lowering.nodes import name_of
from loopfuse.lowering.random import decompose_dropout
from loopfuse.lowering.torch_internals import aten, get_decompositions, schema_of

Table = dict[Any, Callable[..., Any]]

_FROM_PYTORCH = """
    _fused_rms_norm _fused_rms_norm_backward native_layer_norm native_layer_norm_backward
    native_group_norm native_group_norm_backward native_batch_norm native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _batch_norm_with_update_functional _batch_norm_no_update
    batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward _weight_norm_interface

    _log_softmax _log_softmax_backward_data
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward
    log_sigmoid_forward log_sigmoid_backward logit mish mish_backward _prelu_kernel
    _prelu_kernel_backward sigmoid_backward softplus softplus_backward softshrink
    tanh_backward threshold threshold_backward native_dropout_backward

    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    nll_loss_forward nll_loss2d_forward smooth_l1_loss

    addcdiv addcmul addr deg2rad rad2deg frac heaviside isneginf isposinf lerp logaddexp logaddexp2
    nan_to_num sinc xlogy special_xlog1py special_entr count_nonzero nansum linalg_vector_norm trace

    dist norm renorm binary_cross_entropy binary_cross_entropy_backward linalg_cross

    stack rot90 tril triu diag_embed block_diag
    select_backward slice_backward diagonal_backward embedding_dense_backward
    _unsafe_masked_index _unsafe_masked_index_put_accumulate
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    detach tril_indices triu_indices
"""


@functools.cache
def decompositions(eager_random: bool) -> Table:
    operators = [getattr(aten, name) for name in _FROM_PYTORCH.split()]
    table: Table = dict(get_decompositions(operators))
    if not eager_random:
        table[aten.native_dropout.default] = decompose_dropout
    table |= DEFINITIONS | dict(foreach.definitions()) | {aten.mm.default: padded_mm}
    for names, rule in (layouts.RULES | layouts.RULES_FOR_LOWERED).items():
        for operator in (each for name in names.split() for each in _pure_overloads(name)):
            if operator in table or names in layouts.RULES_FOR_LOWERED:
                table[operator] = functools.partial(rule, operator, table.get(operator))
    for operator, definition in list(table.items()):
        if name_of(operator) in CHECKED_OPERATORS:
            table[operator] = functools.partial(decompose_if_valid, operator, definition)
    return table


def _pure_overloads(name: str) -> list[Any]:
    """For a name such as `add.Tensor`, or such as `add` for all of them."""
    base, _, overload = name.partition(".")
    packet = getattr(aten, base)
    operators = (getattr(packet, each) for each in ([overload] if overload else packet.overloads()))
    return [each for each in operators if not schema_of(each).is_mutable]
