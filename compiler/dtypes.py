"""Element types, and how a Python number is rounded to each."""

import math
import re
import struct
from enum import Enum
from functools import cached_property

Number = bool | int | float


class DType(Enum):
    """A member's value is the name that PyTorch gives the type."""

    BOOL = "bool"
    U8 = "uint8"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    # These are *packed*: kernels hold one or two plain `parts` in place of an element.
    C64 = "complex64"
    C128 = "complex128"
    E4M3 = "float8_e4m3fn"
    E5M2 = "float8_e5m2"
    E4M3UZ = "float8_e4m3fnuz"
    E5M2UZ = "float8_e5m2fnuz"

    def __str__(self) -> str:
        return self.name.lower()

    @cached_property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.value)
        return int(bits[0]) // 8 if bits else 1

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_complex(self) -> bool:
        return "complex" in self.value

    @cached_property
    def part(self) -> "DType":
        """The type of a packed element's parts, or else this one. Pointers have this type."""
        if self.is_complex:
            return DType.F32 if self is DType.C64 else DType.F64
        return DType.U8 if "float8" in self.value else self

    @property
    def is_packed(self) -> bool:
        return self.part is not self

    @property
    def part_count(self) -> int:
        return self.itemsize // self.part.itemsize

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def arithmetic(self) -> "DType":
        """The type that operators on this one compute in, before they round back to it."""
        if self.itemsize >= 4:
            return self
        return DType.F32 if self.is_float else DType.I32

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -math.inf
        return 0 if self in (DType.BOOL, DType.U8) else -(1 << (8 * self.itemsize - 1))

    @property
    def highest(self) -> Number:
        if self.is_float:
            return math.inf
        return 1 if self is DType.BOOL else self.lowest + (1 << 8 * self.itemsize) - 1

    def round(self, value: Number) -> Number:
        """`value` as a C cast gives it: floats round to nearest even, integers wrap."""
        if self is DType.BOOL:
            return bool(value)
        if not self.is_float:
            whole = int(value) if math.isfinite(value) else self.lowest
            return (whole - self.lowest) % (1 << 8 * self.itemsize) + self.lowest
        if self is DType.F64 or not math.isfinite(value):
            return float(value)
        single = _narrow("<f", value)
        if self is DType.BF16:
            (bits,) = struct.unpack("<I", struct.pack("<f", single))
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
            return float(struct.unpack("<f", struct.pack("<I", bits))[0])
        return _narrow("<e", single) if self is DType.F16 else single


def _narrow(code: str, value: Number) -> float:
    try:
        return float(struct.unpack(code, struct.pack(code, value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)
