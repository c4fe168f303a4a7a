"""Convolutions and their gradients, as products over channels-last data.

A depthwise one shares no work between channels, so it is plain loops.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import coordinates
from loopfuse.compiler.index import ONE, ZERO, Index, as_index, product, unflatten
from loopfuse.compiler.strides import strides_in_order
from loopfuse.compiler.traversal import loop
from loopfuse.lowering.builder import Body, Builder, lowers
from loopfuse.lowering.matmul import Factors, check_generated, contract
from loopfuse.lowering.tensor import Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

Shape = Sequence[Index]

FEW_CHANNELS = 8
MOST_TESTED_TAPS = 9
ALIASING_CHANNELS, CHANNEL_GAP = 128, 16
"""Pixels that lie a multiple of the first apart would share a few sets of the cache."""


def _channels_last(shape: Shape) -> tuple[Index, ...]:
    return strides_in_order(shape, [0, *range(2, len(shape)), 1])


def _overhangs(size: Index, before: int, length: Index) -> bool:
    """Whether `length` elements, from `before` the first, may reach outside `size`."""
    return before > 0 or not (size + before - length).is_nonnegative


@dataclass(frozen=True)
class _Convolution:
    """From `inputs` to `outputs` channels. The weight is [outputs, inputs / groups, *kernel]."""

    b: Builder
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def group_inputs(self) -> Index:
        return self.weight.shape[1]

    @property
    def group_outputs(self) -> Index:
        return self.weight.shape[0] // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.group_inputs is ONE

    @property
    def tests_each_tap(self) -> bool:
        """Whether tests for the edge cost less than a padded copy."""
        sizes = [self.b.hint(size) for size in self.kernel]
        return self.is_depthwise and math.prod(sizes) <= max(MOST_TESTED_TAPS, *sizes)

    def group(self, channel: Index, width: Index) -> Index:
        return channel // width if self.groups > 1 else ZERO

    def contract(self, shape: Shape, depth: Shape, factors: Factors) -> Tensor:
        return contract(self.b, shape, depth, factors, _channels_last(shape), self.is_depthwise)

    def weights(self, fastest: int) -> Tensor:
        """A copy in which vectors can run along that dimension."""
        shape = self.weight.shape
        strides = strides_in_order(shape, sorted(range(len(shape)), key=fastest.__eq__))
        return self.b.temporary(shape, self.weight.read(coordinates(shape)), strides)

    def padded(self, x: Tensor, before: Sequence[int], lengths: Shape) -> Body:
        """Reads `lengths` elements along each spatial dimension, from `before` the first."""

        def read(at: Position) -> ir.Node:
            inner = [index - margin for index, margin in zip(at[2:], before, strict=True)]
            tests = [
                ir.within(i, 0, size) if _overhangs(size, margin, length) else ir.TRUE
                for i, margin, length, size in zip(inner, before, lengths, x.shape[2:], strict=True)
            ]
            is_inside = functools.reduce(operator.and_, tests)
            return ir.where(is_inside, x.read((*at[:2], *inner), is_inside), 0)

        batch, channels = x.shape[:2]
        shape = batch, channels, *lengths
        value = read(coordinates(shape))
        if self.tests_each_tap or isinstance(value, ir.Load):
            return read
        gap = CHANNEL_GAP * (channels.divided_exactly(as_index(ALIASING_CHANNELS)) is not None)
        strides = _channels_last((batch, channels + gap, *lengths))
        if self.b.hint(channels) < FEW_CHANNELS:
            strides = strides_in_order(shape, range(len(shape)))
        return self.b.temporary(shape, value, strides).read

    def windows(self, x: Tensor) -> "_Windows":
        lengths = [size + 2 * pad for size, pad in zip(x.shape[2:], self.padding, strict=True)]
        return _Windows(self, self.padded(x, self.padding, lengths))

    def forward(self, x: Tensor, shape: Shape) -> Body:
        windows, weights = self.windows(x), self.weights(0) if self.is_depthwise else self.weight

        def factors(at: Position, step: Position) -> tuple[ir.Node, ir.Node]:
            return windows.read(at, step), weights.read((at[1], *step))

        return self.contract(shape, self.weight.shape[1:], factors).read

    def weight_gradient(self, x: Tensor, gradient: Tensor) -> Body:
        windows = self.windows(x)

        def factors(at: Position, step: Position) -> tuple[ir.Node, ir.Node]:
            output = (step[0], at[0], *step[1:])
            return gradient.read(output), windows.read(output, at[1:])

        depth = gradient.shape[0], *gradient.shape[2:]
        return contract(self.b, self.weight.shape, depth, factors, is_plain=self.is_depthwise).read

    def input_gradient(self, gradient: Tensor, shape: Shape) -> Body:
        """Elements in the same phase of the stride meet the same taps, and make one product."""
        kernel = [size.constant or 0 for size in self.kernel]
        if not all(kernel) or any(
            min(pair) > 1 for pair in zip(self.stride, self.dilation, strict=True)
        ):
            raise Unsupported("it is both strided and dilated, or its kernel's size varies")
        dims = range(len(kernel))
        stride, dilation = self.stride, self.dilation
        shifts = [self.padding[d] % stride[d] for d in dims]
        counts = [(shape[2 + d] + shifts[d] - 1) // stride[d] + 1 for d in dims]
        reach = [(kernel[d] - 1) // stride[d] * dilation[d] for d in dims]
        before = [reach[d] - self.padding[d] // stride[d] for d in dims]
        lengths = [counts[d] + reach[d] for d in dims]
        source = self.padded(gradient, before, lengths)
        weights = self.weight if max(kernel) == 1 else self.weights(0 if self.is_depthwise else 1)

        def factors(phase: Sequence[int], at: Position, step: Position) -> tuple[ir.Node, ir.Node]:
            output, within = self.channels(at[1], step[0])
            places = [at[2 + d] + reach[d] - step[1 + d] * dilation[d] for d in dims]
            taps = [step[1 + d] * stride[d] + phase[d] for d in dims]
            return source((at[0], output, *places)), weights.read((output, within, *taps))

        phases = {}
        for phase in itertools.product(*(range(min(stride[d], kernel[d])) for d in dims)):
            taps = [as_index(len(range(phase[d], kernel[d], stride[d]))) for d in dims]
            phases[phase] = self.contract(
                (*shape[:2], *counts),
                (self.group_outputs, *taps),
                functools.partial(factors, phase),
            )

        def body(at: Position) -> ir.Node:
            shifted = [at[2 + d] + shifts[d] for d in dims]
            value: ir.Node = ir.const(0, gradient.dtype.arithmetic)
            for phase, part in phases.items():
                tests = [ir.within(shifted[d] % stride[d], phase[d], phase[d] + 1) for d in dims]
                own = part.read((*at[:2], *(shifted[d] // stride[d] for d in dims)))
                value = ir.where(functools.reduce(operator.and_, tests), own, value)
            return value

        if not any(map(_overhangs, gradient.shape[2:], before, lengths)):
            return body
        return lambda at: self.without_padding(body(at), gradient, at)

    def channels(self, channel: Index, number: Index) -> tuple[Index, Index]:
        """The weight's place for an input channel, and one of the outputs of its group."""
        group = self.group(channel, self.group_inputs)
        return group * self.group_outputs + number, channel - group * self.group_inputs

    def without_padding(self, value: ir.Node, gradient: Tensor, at: Position) -> ir.Node:
        """An input's gradient. Padding times a weight that is not finite makes a NaN that eager
        does not have, so a NaN is summed again, over the terms that exist and until it recurs."""
        depth = self.group_outputs, *self.kernel
        count = ir.position(product(depth), DType.I32)

        def step(total: ir.Node, done: ir.Node) -> tuple[ir.Node, list[ir.Node]]:
            term = ir.lookup(ir.apply("minimum", done, count - 1), product(depth))
            number, *taps = unflatten(term, depth)
            output, within = self.channels(at[1], number)
            exists, places = ir.is_nan(value), []
            for d, (stride, size) in enumerate(zip(self.stride, gradient.shape[2:], strict=True)):
                place = at[2 + d] + self.padding[d] - taps[d] * self.dilation[d]
                exists &= ir.within(place, 0, size * stride) & ir.less(place % stride, 1)
                places.append(place // stride)
            x = ir.cast(gradient.read((at[0], output, *places), exists), total.dtype)
            y = ir.cast(self.weight.read((output, within, *taps)), total.dtype)
            goes_on = ir.is_nan(value) & ~ir.is_nan(total) & (done < count)
            return goes_on, [ir.where(exists, ir.fma(x, y, total), total), done + 1]

        again = loop([ir.const(0, value.dtype), ir.const(0, DType.I32)], step, trips=0)
        return ir.where(ir.is_nan(value), again, value)


@dataclass(frozen=True)
class _Windows:
    convolution: _Convolution
    source: Body

    def read(self, output: Position, tap: Position) -> ir.Node:
        """The input that an output meets at `tap`, which is a channel and a place in the kernel."""
        c = self.convolution
        channel = c.group(output[1], c.group_outputs) * c.group_inputs + tap[0]
        places = zip(output[2:], c.stride, tap[1:], c.dilation, strict=True)
        return self.source((output[0], channel, *(o * s + t * d for o, s, t, d in places)))


def _convolution(
    b: Builder, x: Tensor, weight: Tensor, settings: Sequence[Sequence[int]], groups: int
) -> _Convolution:
    if not all(isinstance(n, int) for each in (*settings, [groups]) for n in each):
        raise Unsupported("its stride, padding or groups are not constant")
    if weight.shape[0].divided_exactly(as_index(groups)) is None:
        raise Unsupported(
            f"its {weight.shape[0]} channels are no known multiple of {groups} groups"
        )
    stride, padding, dilation = (list(each) * ((x.rank - 2) // len(each)) for each in settings)
    convolution = _Convolution(b, weight, stride, padding, dilation, groups)
    has_windows = product(convolution.kernel) is not ONE and not convolution.is_depthwise
    is_half = x.dtype is DType.BF16 and b.is_cpp
    if has_windows and is_half and torch.cpu.get_capabilities().get("avx512_bf16"):
        raise Unsupported("oneDNN is twice as fast at bfloat16 windows on this processor")
    return convolution


@lowers(aten.convolution.default)
def _forward(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Tensor:
    convolution = _convolution(b, x, weight, (stride, padding, dilation), groups)
    check_generated(b, ONE if convolution.is_depthwise else product(x.shape[2:]), x, weight)
    total = (convolution.input_gradient if transposed else convolution.forward)(x, b.shape)
    if bias is None:
        return b.result(total)
    return b.result(lambda at: total(at) + b.read(bias, at[1:2], b.dtype.arithmetic))


@lowers(aten.convolution_backward.default)
def _backward(
    b: Builder,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    convolution = _convolution(b, x, weight, (stride, padding, dilation), groups)
    check_generated(b, product(x.shape[2:]), gradient, x, weight)
    results: list[Tensor | None] = [None] * 3
    if wanted[0]:
        spread = convolution.forward if transposed else convolution.input_gradient
        results[0] = b.result(spread(gradient, x.shape), 0)
    if wanted[1]:
        sides = (gradient, x) if transposed else (x, gradient)
        results[1] = b.result(convolution.weight_gradient(*sides), 1)
    if wanted[2]:
        dims = [0, *range(2, x.rank)]
        element = lambda at: b.read(gradient, at, x.dtype.arithmetic)
        results[2] = b.result(b.reduce("sum", gradient.shape, dims, element).without(dims).read, 2)
    return results
