"""Floats of a few bits, to and from float32 in integer arithmetic that every target has."""

import functools
import math
from dataclasses import dataclass

import torch

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.floats import as_bits
from loopfuse.compiler.ir import Node


@dataclass(frozen=True)
class Format:
    width: int
    fraction: int
    bias: int
    largest: int
    """The code of the largest finite value."""
    has_infinity: bool = False
    has_negative_zero: bool = True
    """Where it does not, that code is the only NaN."""

    @property
    def sign(self) -> int:
        return 1 << self.width - 1


FORMATS = {
    DType.F16: Format(16, 10, 15, 0x7BFF, has_infinity=True),
    DType.E4M3: Format(8, 3, 7, 0x7E),
    DType.E5M2: Format(8, 2, 15, 0x7B, has_infinity=True),
    DType.E4M3UZ: Format(8, 3, 8, 0x7F, has_negative_zero=False),
    DType.E5M2UZ: Format(8, 2, 16, 0x7F, has_negative_zero=False),
}


def decode(code: Node, dtype: DType) -> Node:
    """The float32 that an int32 code stands for."""
    form = FORMATS[dtype]
    magnitude = code & form.sign - 1
    normal = ir.bitcast((magnitude << 23 - form.fraction) + (127 - form.bias << 23), DType.F32)
    subnormal = ir.cast(magnitude, DType.F32) * 2.0 ** (1 - form.bias - form.fraction)
    value = ir.where(magnitude < 1 << form.fraction, subnormal, normal)
    is_nan = magnitude > form.largest + form.has_infinity
    if form.has_infinity:
        value = ir.where(magnitude > form.largest, math.inf, value)
    value = ir.where(
        is_nan if form.has_negative_zero else ir.equal(code, form.sign), math.nan, value
    )
    return ir.bitcast(as_bits(value) | (code & form.sign) << 32 - form.width, DType.F32)


@functools.cache
def _codes_past_the_end(dtype: DType) -> list[int]:
    """For a huge number, infinity and NaN. Some releases of PyTorch saturate, and some do not."""
    beyond = torch.tensor([1e30, math.inf, math.nan], dtype=torch.float32, device="cpu")
    return beyond.to(getattr(torch, dtype.value)).view(torch.uint8).tolist()


def encode(x: Node, dtype: DType) -> Node:
    """The int32 code of a float32, rounded to nearest even."""
    form = FORMATS[dtype]
    bits, dropped = as_bits(abs(x)), 23 - form.fraction
    rebiased = bits - (127 - form.bias << 23)
    normal = rebiased + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    rounder = ir.const(2.0 ** (24 - form.bias - form.fraction), DType.F32)
    subnormal = as_bits(abs(x) + rounder) - as_bits(rounder)  # the addition rounds
    code = ir.where(abs(x) < 2.0 ** (1 - form.bias), subnormal, normal)
    huge, infinite, nan = _codes_past_the_end(dtype)
    code = ir.where(code > form.largest, huge, code)
    if infinite != huge:
        code = ir.where(ir.equal(abs(x), math.inf), infinite, code)
    code = ir.where(ir.is_nan(x), nan, code)
    signed = code | as_bits(x) >> 32 - form.width & form.sign
    return signed if form.has_negative_zero else ir.where(code > 0, signed, code)
