"""Runs a function eagerly and compiled, and compares everything that a caller could observe."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import loopfuse
from loopfuse.runtime import triton_build
from loopfuse.runtime.triton_interpreter import Interpreter


@dataclass(frozen=True)
class Target:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def compile(self, function, dynamic=False, fullgraph=True, **options):
        options |= {"target": "triton"} if self.name == "triton" else {}
        return torch.compile(
            function, backend="loopfuse", dynamic=dynamic, fullgraph=fullgraph, options=options
        )

    def place(self, args):
        """Copies on the target's device, with the same strides, offsets and shared memory."""
        storages, tensors = {}, {}

        def copy(tensor):
            if id(tensor) not in tensors:
                storage = tensor.untyped_storage()
                if storage._cdata not in storages:
                    raw = torch.empty(0, dtype=torch.uint8).set_(storage)
                    storages[storage._cdata] = raw.to(self.device, copy=True).untyped_storage()
                fresh = torch.empty(0, dtype=tensor.dtype, device=self.device)
                fresh.set_(
                    storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
                )
                tensors[id(tensor)] = fresh.requires_grad_(tensor.requires_grad)
            return tensors[id(tensor)]

        return tree_map_only(torch.Tensor, copy, args)

    def check(
        self,
        function,
        *args,
        more=(),
        dynamic=False,
        launches=None,
        aten=(),
        exact=False,
        **tolerance,
    ):
        """`aten` names the operators that may run in ATen, or is None if any may."""
        compiled = self.compile(function, dynamic)
        with loopfuse.record() as compilations, compiling_for_h100():
            for each in (args, *more):
                got, want = (observe(f, self.place(each)) for f in (compiled, function))
                assert_same(got, want, exact, tolerance)
        if aten is not None:
            calls = {name for each in compilations for name, _ in each.aten_calls}
            assert calls <= set(aten), [each.aten_calls for each in compilations]
        counts = [each.launch_count for each in compilations]
        if launches is not None:
            assert sum(counts) == launches, "\n".join(map(str, compilations))
        elif aten is not None:
            assert sum(counts) > 0
        if dynamic:
            assert len(compilations) == 1 + bool(got.gradients), "it compiled again for new sizes"
        return compilations


@contextmanager
def compiling_for_h100():
    """The interpreter accepts programs that the compiler does not, so each is also compiled."""
    bind = Interpreter.bind

    def compile_and_bind(self, program, sizes):
        assert triton_build.binary(program.variant, self.card).image
        return bind(self, program, sizes)

    with patch.object(Interpreter, "bind", compile_and_bind):
        yield


def leave_if_the_gpu_is_lost():
    """After a device-side fault every later call fails, so a fresh worker must take over."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


@dataclass
class Observation:
    outputs: list
    inputs: list
    gradients: list


def observe(function, args):
    outputs = tree_leaves(function(*args))
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).to(x) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()
    return Observation(outputs, inputs, list(gradients))


def sharing(values):
    first = {}
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.numel()]
    return [first.setdefault(x.untyped_storage()._cdata, at) for at, x in enumerate(tensors)]


def assert_same(got, want, exact, tolerance):
    tolerance = {"rtol": 0, "atol": 0} if exact else tolerance
    torch.testing.assert_close(vars(got), vars(want), equal_nan=True, **tolerance)
    assert sharing(got.inputs + got.outputs) == sharing(want.inputs + want.outputs)
    for ours, eager in zip(got.outputs, want.outputs, strict=True):
        if isinstance(eager, torch.Tensor) and eager.numel():
            dims = [dim for dim, size in enumerate(eager.shape) if size > 1]
            assert [ours.stride(d) for d in dims] == [eager.stride(d) for d in dims]
            if exact and eager.is_floating_point():
                assert not ((eager == 0) & (ours.signbit() != eager.signbit())).any()
