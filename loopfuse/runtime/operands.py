"""Making sure that tensors are fit for kernels. Generated modules include these functions, so each
needs only torch."""

import torch


def find_active_transform(values: tuple[object, ...]) -> str | None:
    """Return the transform, if any, that must see each operator of a call that takes `values`."""
    core = torch._C
    if core._len_torch_dispatch_stack() or core._len_torch_function_stack():
        keys = core._TorchDispatchModeKey
        if any(map(core._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL))):
            return "it runs under FakeTensorMode, or is being exported"
        if torch.fx.experimental.proxy_tensor.get_proxy_mode():
            return "make_fx is tracing it"
    if core._is_tracing():
        return "torch.jit is tracing it"
    if core._are_functorch_transforms_active():
        return "it runs under a torch.func transform, such as vmap or jvp"
    if torch.autograd.forward_ad._current_level >= 0:
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            return "an input has a forward-mode tangent"
    return None


def find_unreadable_tensor(tensors: tuple[torch.Tensor, ...]) -> str | None:
    """Return why the memory of one of `tensors` does not hold its values, if that is so."""
    for tensor in tensors:
        if not torch._C._has_storage(tensor):
            return "an input has no storage, as a batched tensor has none"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"an input is a {type(tensor).__name__}, which defines __torch_dispatch__"
        if not tensor.data_ptr() and tensor.numel() and not tensor._is_zerotensor():
            return "an input has elements, but its storage has no memory"
    return None


def conform(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """The tensor, or a copy of it whose memory is as the kernels expect it."""
    if 0 in shape and not tensor.numel():
        return tensor
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"a tensor was traced as {dtype}{list(shape)}, but it is {tensor.dtype}"
            f"{list(tensor.shape)}. Is an operator's fake kernel, or a saved-tensor hook, wrong?"
        )
    if not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
        if (actual := tensor.stride()) == strides or all(
            size == 1 or a == b for size, a, b in zip(shape, actual, strides, strict=True)
        ):
            return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once].copy_(tensor[once])
    if copy[once].shape != shape and not torch.allclose(copy, tensor, 0, 0, equal_nan=True):
        raise RuntimeError("a tensor was traced as a broadcast, but its elements differ")
    return copy


def find_overlap(
    tensors: list[torch.Tensor], written: set[int], groups: list[int]
) -> tuple[int, int] | None:
    """The places of two tensors whose spans of memory meet, and one of which is `written`.

    `groups` has, for each, the first place that shared its storage in tracing. Those may meet.
    """
    firsts: dict[object, int] = {}
    storages = map(torch.Tensor.untyped_storage, tensors)
    if list(map(firsts.setdefault, storages, range(len(tensors)))) == groups:
        return None
    ends: dict[int, int] = {}
    for start, at in sorted((x.data_ptr(), at) for at, x in enumerate(tensors) if x.numel()):
        ends = {other: end for other, end in ends.items() if end > start}
        for other in ends:
            if groups[other] != groups[at] and written & {other, at}:
                return other, at
        dims = zip(tensors[at].shape, tensors[at].stride(), strict=True)
        ends[at] = start + (1 + sum((n - 1) * step for n, step in dims)) * tensors[at].itemsize
    return None


INPUT_CHECKS = find_active_transform, find_unreadable_tensor, find_overlap
"""The functions that the printed checks of a frozen or generated function call."""
