"""Every private name of PyTorch's that loopfuse uses. They change between releases."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo import disable as disable_dynamo
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo import maybe_mark_dynamic as mark_dynamic
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import counters, flatten_graph_inputs, graph_break_reasons, guard_failures
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import TracingContext, tracing
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    compute_elementwise_output_strides,
    elementwise_dtypes,
    suggest_memory_format,
)
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import (
    ConvertIntKey,
    DimDynamic,
    guard_or_false,
    resolve_unbacked_bindings,
    statically_known_true,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = [
    "BackendCompilerFailed",
    "ConvertIntKey",
    "FakeTensorMode",
    "FloorDiv",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "TorchDispatchMode",
    "ValueRanges",
    "aot_module_simplified",
    "compute_elementwise_output_strides",
    "disable_dynamo",
    "flatten_graph_inputs",
    "get_decompositions",
    "graph_break_reasons",
    "guard_failures",
    "guard_or_false",
    "mark_dynamic",
    "min_cut_rematerialization_partition",
    "must_recompute",
    "pytree",
    "resolve_unbacked_bindings",
    "statically_known_true",
    "suggest_memory_format",
    "tracing",
    "unset_fake_temporarily",
]

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

_core: Any = torch._C
native_functional = _core._nn
_guards = _core._dynamo.guards
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
empty_strided_cuda = _guards._empty_strided_cuda
reinterpret_tensor: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
data_pointer_function: int = _guards._torchinductor_pyobject_tensor_data_ptr
"""The address of a C function from a tensor's PyObject to its data."""

core_library: str = _core.__file__
has_storage: Callable[[torch.Tensor], bool] = _core._has_storage
is_wrapper: Callable[[object], bool] = is_traceable_wrapper_subclass
record_function: Any = _core._profiler._RecordFunctionFast
require: Callable[[Any], None] = torch._check
preserve_versions: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
copy_tensors: Any = torch._foreach_copy_
disable_autocast: Any = _core._DisableAutocast

# A build without CUDA lacks these three.
current_raw_stream: Any = getattr(_core, "_cuda_getCurrentRawStream", None)
exchange_device: Any = getattr(_core, "_cuda_exchangeDevice", None)
restore_device: Any = getattr(_core, "_cuda_maybeExchangeDevice", None)


def promoted_dtype(*operands: object) -> torch.dtype:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    dtype: torch.dtype = elementwise_dtypes(*operands, type_promotion_kind=kind)[1]
    return dtype


def create_symbol(environment: Any, name: str, hint: int | None) -> Any:
    """Return a new symbolic size of `environment`. Without a `hint` it depends on data."""
    if hint is None:
        return environment.create_unbacked_symint()
    symbol = environment.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=hint)


def schema_of(operator: object) -> Any:
    return operator._schema if isinstance(operator, OpOverload) else None


def storage_identity(tensor: torch.Tensor) -> int:
    identity: int = tensor.untyped_storage()._cdata
    return identity


def storage_use_count(identity: int) -> int:
    count: int = _core._storage_Use_Count(identity)
    return count


def has_saved_tensor_hooks() -> bool:
    return _core._autograd._top_saved_tensors_default_hooks(True) is not None


def get_external_objects() -> list[Any]:
    """Return the streams and events of the running graph, which its nodes refer to by index."""
    count = len(graph_bytecode_inputs.index_to_external_object_weakref)
    return list(map(graph_bytecode_inputs.get_external_object_by_index, range(count)))


def set_external_objects(objects: list[Any]) -> None:
    graph_bytecode_inputs.store_user_object_weakrefs(*objects)


def count_forward_results() -> int:
    """Return how many outputs of the forward graph being compiled precede its saved values."""
    facts: Any = TracingContext.get().fw_metadata
    count: int = facts.num_forward_returns + len(facts.tokens)
    return count


def has_meta_kernel(operator: OpOverload) -> bool:
    return operator.has_kernel_for_dispatch_key(_core.DispatchKey.Meta)


def mutations_if_unwrapped(outer: fx.GraphModule, inner: fx.GraphModule) -> list[int] | None:
    """The inputs whose versions a call must bump, if AOTAutograd has nothing else to do around it.

    Ask while it compiles the `inner` inference graph for Dynamo's `outer` one.
    """
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None:
        return None
    inputs, inner_inputs = (each.graph.find_nodes(op="placeholder") for each in (outer, inner))
    ends = [*inputs, *outer.graph.output_node().all_input_nodes]
    has_more_to_do = (
        len(inputs) != len(inner_inputs)
        or context.params_flat
        or is_first_call_fake()
        or any(is_wrapper(node.meta.get("example_value")) for node in ends)
        or facts.num_mutated_inp_runtime_indices
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.tokens
        or facts.is_rng_op_functionalized
        or facts.grad_enabled_mutation is not None
        or facts.dynamic_outputs
        or getattr(facts, "act_input_paths", None)
    )
    return None if has_more_to_do else list(facts.mutated_graph_handled_indices_seen_by_autograd)


def mutated_inputs() -> list[bool]:
    """Whether each input is written to, by the graph being compiled or by AOTAutograd after it."""
    facts: Any = getattr(TracingContext.try_get(), "fw_metadata", None)
    return [info.mutates_data for info in facts.input_info] if facts else []


def needs_epilogue() -> bool:
    """Whether AOTAutograd must finish the effects of the graph being compiled."""
    facts: Any = TracingContext.get().fw_metadata
    return bool(facts.num_mutated_inp_runtime_indices or facts.tokens)


def tracing_context(fake_mode: Any) -> AbstractContextManager[Any]:
    return tracing(TracingContext(fake_mode))


def differentiable_results() -> list[bool]:
    """For each result of the graph being compiled, whether its backward graph takes a gradient."""
    facts: Any = TracingContext.get().fw_metadata
    return [
        each.requires_grad and issubclass(each.raw_type, torch.Tensor) for each in facts.output_info
    ]


def is_first_call_fake() -> bool:
    """Return whether DDP's graph splitter will call the graph being compiled with fake tensors."""
    return bool(getattr(TracingContext.try_get(), "fakify_first_call", False))


def count_aot_autograd() -> None:
    """From this count, DDP's graph splitter learns that it must make the first, fake, call."""
    counters["aot_autograd"]["total"] += 1
