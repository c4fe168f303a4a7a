"""On CUDA, ragged half-precision matrix products are padded before the library gets them.

cuBLAS uses its fast kernels only if each matrix's rows start on 16-byte boundaries, and a
vocabulary such as 50257 breaks that. Padding while tracing lets the copies fuse with their
neighbours, and lets the backward pass keep the padded result.
"""

import math
from typing import Any

import torch

from loopfuse.lowering.torch_internals import aten

ALIGNMENT = 8
WORTH_PADDING = 256
"""The least that each dimension must be for the copies to cost less than the product gains."""


def _padded(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if x.shape == (rows, columns):
        return x
    if x.stride(0) == 1:  # pad it as it lies in memory
        return _padded(x.T, columns, rows).T
    padded: torch.Tensor = aten.constant_pad_nd(x, [0, columns - x.shape[1], 0, rows - x.shape[0]])
    return padded


def padded_mm(left: torch.Tensor, right: torch.Tensor) -> Any:
    sizes = [*left.shape, right.shape[1]]
    is_half = left.is_cuda and left.dtype in (torch.float16, torch.bfloat16)
    if not is_half or not all(type(size) is int for size in (*sizes, *right.shape)):
        return NotImplemented
    m, k, n = (size + -size % ALIGNMENT for size in sizes)
    if left.stride(0) != 1:  # only a transposed left operand has rows of this length
        m = sizes[0]
    if [m, k, n] == sizes or min(sizes) < WORTH_PADDING or math.prod(sizes) < 2**30:
        return NotImplemented
    product = torch.mm(_padded(left, m, k), _padded(right, k, n))
    return product[: sizes[0], : sizes[2]].clone(memory_format=torch.contiguous_format)
