"""Complex and float8 values, rewritten into the plain parts that kernels compute with."""

from collections.abc import Collection

from loopfuse.compiler import ir
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.ir import Node
from loopfuse.compiler.traversal import Rewriter
from loopfuse.lowering import minifloats
from loopfuse.lowering.complex_rules import RULES
from loopfuse.lowering.tensor import Unsupported

MOVES = frozenset(
    """
    alias detach lift_fresh lift_fresh_copy expand view_of broadcast_in_dim view _unsafe_view
    _reshape_alias squeeze unsqueeze split_dim collapse_view permute transpose t slice select split
    split_with_sizes unsafe_split unsafe_split_with_sizes unbind diagonal unfold as_strided clone
    _to_copy copy copy_ convert_element_type cat constant_pad_nd slice_scatter select_scatter
    diagonal_scatter as_strided_scatter flip rev repeat where masked_fill full full_like new_full
    fill scalar_tensor ones ones_like new_ones zero zeros zeros_like new_zeros empty empty_like
    empty_permuted empty_strided new_empty new_empty_strided embedding gather index_select index
    _unsafe_index take index_put _unsafe_index_put index_copy index_fill eye
    """.split()
)
"""The operators whose lowerings only move or convert elements, and so take every packed type."""

COMPLEX_ARITHMETIC = frozenset(
    """
    exp2 expm1 log1p log2 log10 tan tanh asin acos atan asinh acosh atanh sigmoid var std var_mean
    std_mean
    add sub rsub mul div true_divide reciprocal neg pow abs angle sgn _conj_physical conj_physical
    complex polar view_as_real view_as_complex exp log sqrt rsqrt sin cos sinh cosh eq ne isnan
    isinf logical_and logical_or logical_xor logical_not any all sum prod mean cumsum linspace
    scatter scatter_add index_add unfold_backward reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    """.split()
)
"""The others whose lowerings are right for complex numbers."""


def check(operator: str, dtypes: Collection[DType]) -> None:
    for dtype in dtypes:
        is_known = operator in MOVES or (dtype.is_complex and operator in COMPLEX_ARITHMETIC)
        if dtype.is_packed and not is_known:
            raise Unsupported(f"it is not compiled for {dtype.value}")


def expanded(body: Node) -> Node:
    """Afterwards a packed node is only a load, or a pack of parts."""
    return Rewriter(then=_expand)(body)


def _expand(node: Node) -> Node:
    dtype, operands = node.dtype, node.operands
    if isinstance(node, ir.Require) and dtype.is_packed:
        parts = [ir.require(part, node.condition, node.fault) for part in ir.unpack(node.value)]
        return ir.pack(dtype, *parts)
    if not isinstance(node, ir.Op) or node.name in ("pack", "part0", "part1"):
        return node
    if not (dtype.is_packed or operands[0].dtype.is_packed):
        return node
    if node.name == "cast":
        return _cast(operands[0], dtype)
    if node.name == "where":
        pairs = zip(ir.unpack(operands[1]), ir.unpack(operands[2]), strict=True)
        return ir.pack(dtype, *(ir.where(operands[0], *pair) for pair in pairs))
    result = RULES[node.name](*(part for operand in operands for part in ir.unpack(operand)))
    return result if isinstance(result, Node) else ir.pack(dtype, *result)


def _cast(value: Node, dtype: DType) -> Node:
    imaginary: Node = ir.const(0, DType.F32)
    if value.dtype.is_complex:
        value, imaginary = ir.unpack(value)
        if dtype is DType.BOOL:
            return ir.cast(value, dtype) | ir.cast(imaginary, dtype)
    elif value.dtype.is_packed:
        value = minifloats.decode(ir.cast(ir.unpack(value)[0], DType.I32), value.dtype)
    if dtype.is_complex:
        return ir.pack(dtype, ir.cast(value, dtype.part), ir.cast(imaginary, dtype.part))
    if dtype.is_packed:
        code = minifloats.encode(ir.cast(value, DType.F32), dtype)
        return ir.pack(dtype, ir.cast(code, dtype.part))
    return ir.cast(value, dtype)
