"""A generated program through `freeze` or `generate`, against eager at each of several sizes."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import assume
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import loopfuse
from tests.harness import observe
from tests.programs import tensors
from tests.test_generator import imported

EAGER_ERRORS = RuntimeError, IndexError, ValueError
FIXED_SIZE = r"must be \w+\[|^\d+ <= \w+( <= \d+)? must hold"
"""The refusal of a size that tracing has fixed, or has bounded by more than 2."""


class ProgramModule(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.function, inputs = program.function(), program.arguments()
        for index, weight in enumerate(inputs[len(inputs) - program.weight_count :]):
            self.register_buffer(f"weight{index}", weight.detach().clone())

    def forward(self, *inputs):
        return self.function(*inputs, *self.buffers())


def build_inputs(program, sizes):
    """Return the caller's tensors, with the `sizes` of some dimensions changed."""
    shape = [sizes.get(dim, size) for dim, size in enumerate(program.shape)]
    inputs = program.inputs[: len(program.inputs) - program.weight_count]
    return tensors(shape, inputs, program.has_gradients)


def list_dynamic_dims(program, x):
    return [dim for dim in program.dynamic_dims if x.size(dim) > 1]


def export_module(program, module):
    inputs = tuple(x.detach() for x in build_inputs(program, {}))
    shapes = (tuple(dict.fromkeys(list_dynamic_dims(program, x), Dim.AUTO) for x in inputs),)
    return (module, inputs), {"dynamic_shapes": shapes}


def freeze_program(program, module, directory):
    args, kwargs = export_module(program, module)
    return loopfuse.freeze(*args, **kwargs)


def generate_program(program, module, directory):
    specs = []
    for x, given in zip(build_inputs(program, {}), program.inputs, strict=False):
        dims = list_dynamic_dims(program, x)
        shape = [f"N{dim}={size}" if dim in dims else str(size) for dim, size in enumerate(x.shape)]
        specs.append(f"{given.dtype}[{','.join(shape)}]:order({','.join(map(str, given.order))})")
    loopfuse.generate(module, specs, output=directory, name="f", backward=program.has_gradients)
    return imported(directory / "f.py").f


def is_traced_correctly(program):
    """Return whether PyTorch alone exports `program` to a graph with eager's result."""
    try:
        args, kwargs = export_module(program, ProgramModule(program))
        traced = torch.export.export(*args, **kwargs).run_decompositions({}).module()
        if program.has_gradients:
            traced = torch.compile(ProgramModule(program), backend="aot_eager")
        functions = traced, ProgramModule(program)
        actual, expected = (observe(f, build_inputs(program, {})) for f in functions)
        torch.testing.assert_close(vars(actual), vars(expected), equal_nan=True)
    except Exception:
        return False
    return True


def compare_at_sizes(program, compiled, module, sizes):
    reference = copy.deepcopy(module)
    try:
        expected = observe(reference, build_inputs(program, sizes))
    except EAGER_ERRORS:
        assume(sizes)
        with pytest.raises(EAGER_ERRORS):
            observe(compiled, build_inputs(program, sizes))
        return module
    try:
        actual = observe(compiled, build_inputs(program, sizes))
    except ValueError as error:
        has_other_guards = any(size > 1 for size in sizes.values()) and "must hold" in str(error)
        if not (sizes and (has_other_guards or re.search(FIXED_SIZE, str(error)))):
            raise
        return module
    tolerance = {"rtol": 1e-3, "atol": 1e-2} if program.has_gradients else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(vars(actual), vars(expected), equal_nan=True, **tolerance)
    return reference


def check_exported(program, interface, directory):
    """Each call starts from the state that the calls before it have left."""
    mutates = bool(re.search(r"_\(", program.source))
    has_gradients = program.has_gradients and interface is generate_program and not mutates
    if has_gradients:
        results = ProgramModule(program)(*build_inputs(program, {}))
        has_gradients = any(x.requires_grad for x in tree_leaves(results))
    program = replace(program, has_gradients=has_gradients)
    dims = program.dynamic_dims
    trials = [{}, *({dim: 1} for dim in dims), *[dict.fromkeys(dims, 1)] * (len(dims) > 1)]
    trials += [{dim: program.shape[dim] + 2 for dim in dims}]
    try:
        module = ProgramModule(program)
        compiled = interface(program, module, directory)
        for sizes in trials:
            module = compare_at_sizes(program, compiled, module, sizes)
    except Exception:
        assume(is_traced_correctly(program))
        raise
