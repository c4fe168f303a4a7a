"""`scaled_dot_product_attention` on the CPU, and its gradient."""

import math
from dataclasses import dataclass

from loopfuse.compiler import ir, products
from loopfuse.compiler.dtypes import DType
from loopfuse.compiler.graph import axes_of, coordinates
from loopfuse.compiler.index import ONE, Index
from loopfuse.compiler.strides import strides_in_order
from loopfuse.lowering.builder import Body, Builder, lowers
from loopfuse.lowering.matmul import check_generated, contract
from loopfuse.lowering.tensor import DTYPES, Position, Tensor, Unsupported
from loopfuse.lowering.torch_internals import aten

MOST_STORED_KEYS = 512
"""Training stores one layer's scores at a time. Longer rows stay with the library."""


@dataclass(frozen=True)
class _Attention:
    """Tensors are [batch, head, position, feature], and scores [batch, head, query, key]."""

    b: Builder
    query: Tensor
    key: Tensor
    value: Tensor
    is_causal: bool
    mask: Tensor | None
    given_scale: float | None

    def __post_init__(self) -> None:
        rows = self.query.shape[2] if self.b.used_results != {0} else ONE
        check_generated(self.b, rows, self.query, self.key, self.value)
        if not isinstance(self.given_scale, int | float | None):
            raise Unsupported("its scale is not constant")

    @property
    def shape(self) -> tuple[Index, ...]:
        return *self.query.shape[:3], self.key.shape[2]

    @property
    def group(self) -> Index:
        """How many heads of queries share one of keys."""
        heads, key_heads = self.query.shape[1], self.key.shape[1]
        return heads.divided_exactly(key_heads) or heads // key_heads

    def shared(self, x: Tensor, at: Position, position: Index, feature: Index) -> ir.Node:
        return x.read((at[0], at[1] // self.group, position, feature))

    def scaled(self, x: ir.Node) -> ir.Node:
        features = self.query.shape[3]
        if self.given_scale is not None:
            return x * self.given_scale
        if features.constant:
            return x * (1 / math.sqrt(features.constant))
        return x * (1 / ir.apply("sqrt", ir.cast(ir.position(features), x.dtype)))

    def score(self, dot: ir.Node, at: Position) -> ir.Node:
        score = self.scaled(dot)
        if self.mask is not None:
            score += self.b.read(self.mask, at, score.dtype)
        return ir.where(ir.less(at[2], at[3]) if self.is_causal else ir.FALSE, -math.inf, score)

    def against(self, x: Tensor, keyed: Tensor) -> Tensor:
        """The product of each query's row of `x` with each key's row of `keyed`."""
        return contract(
            self.b,
            self.shape,
            x.shape[3:],
            lambda at, step: (x.read((*at[:3], *step)), self.shared(keyed, at, at[3], *step)),
        )

    def stored_scores(self) -> Body:
        if not self.shape[3].is_below(MOST_STORED_KEYS + 1):
            raise Unsupported("its scores may be too many to store")
        dots = self.against(self.query, self.key)
        return lambda at: self.score(dots.read(at), at)

    def weights(self, score: Body, shift: Tensor) -> Tensor:
        at = coordinates(self.shape)
        weight = ir.apply("decay", score(at) - shift.read(at[:3]))
        return self.b.temporary(self.shape, ir.cast(weight, self.query.dtype))

    def over_keys(self, weights: Tensor, keyed: Tensor) -> Tensor:
        return contract(
            self.b,
            (*self.shape[:3], keyed.shape[3]),
            self.shape[3:],
            lambda at, step: (
                weights.read((*at[:3], *step)),
                self.shared(keyed, at, step[0], at[3]),
            ),
        )

    def over_queries(self, weights: Tensor, x: Tensor) -> Tensor:
        def factors(at: Position, step: Position) -> tuple[ir.Node, ir.Node]:
            row = at[0], at[1] * self.group + step[0], step[1]
            return weights.read((*row, at[2])), x.read((*row, at[3]))

        return contract(
            self.b, (*self.key.shape[:3], x.shape[3]), (self.group, self.shape[2]), factors
        )

    def tiled(self) -> Tensor:
        shape = *self.shape[:3], self.value.shape[3]
        at, steps = coordinates(shape), coordinates((self.shape[3], self.query.shape[3]), "r")
        (key, depth), (place, feature) = axes_of(steps), steps
        factors = self.query.read((*at[:3], feature)), self.shared(self.key, at, place, feature)
        score = self.score(products.dot(*factors, [depth]), (*at[:3], place))
        body = products.attention(score, self.shared(self.value, at, place, at[3]), key, True)
        return self.b.temporary(shape, body, strides_in_order(shape, [0, 2, 1, 3]))


def _check_logarithm(dtype: DType, query: Tensor) -> None:
    if dtype is not query.dtype.arithmetic:
        raise Unsupported("this release of PyTorch traces its float64 statistics as float32")


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _forward(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor | None]:
    attention = _Attention(b, query, key, value, is_causal, attn_mask, scale)
    if dropout:
        raise Unsupported("it has dropout")
    if b.used_results == {0} and ONE not in key.shape[2:]:
        return [b.result(attention.tiled().read, 0), None]

    _check_logarithm(DTYPES[b.traced[1].dtype], query)
    score, shape = attention.stored_scores(), attention.shape
    peak = b.reduce("max", shape, [3], score)
    exponential: Body = lambda at: ir.apply("decay", score(at) - peak.read(at))
    total = b.reduce("sum", shape, [3], exponential)
    at = coordinates(shape)
    weight = products.softmax_weight(exponential(at), peak.read(at), total.read(at), True)
    weights = b.temporary(shape, ir.cast(weight, query.dtype))

    def logarithm(at: Position) -> ir.Node:
        highest, summed = (x.without([3]).read(at) for x in (peak, total))
        return ir.where(ir.equal(highest, -math.inf), 0, highest + ir.apply("log", summed))

    return [b.result(attention.over_keys(weights, value).read, 0), b.result(logarithm, 1)]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _backward(
    b: Builder,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logarithm: Tensor,
    _dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    attention = _Attention(b, query, key, value, is_causal, attn_mask, scale)
    _check_logarithm(logarithm.dtype, query)
    dtype, at = logarithm.dtype, coordinates(attention.shape)
    weights = attention.weights(attention.stored_scores(), logarithm)
    term = lambda at: b.read(gradient, at, dtype) * b.read(result, at, dtype)
    mean = b.reduce("sum", result.shape, [3], term)
    excess = attention.against(gradient, value).read(at) - mean.read(at)
    slope = attention.scaled(b.read(weights, at, dtype) * excess)
    slopes = b.temporary(attention.shape, ir.cast(slope, query.dtype))
    gradients = (
        attention.over_keys(slopes, key),
        attention.over_queries(slopes, query),
        attention.over_queries(weights, gradient),
    )
    return [b.result(each.read, which) for which, each in enumerate(gradients)]
