"""A Hypothesis strategy for programs and their inputs.

Values stay small whole numbers, so that every order of summation gives the same bits.
"""

import itertools
import math
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

SIZES = [3, 1, 2, 4, 6, 8, 12, 17, 20, 36, 70]
FLOATS = ["float32", "float64"]
DTYPES = ["float32", *FLOATS, "int32", "int64", "bfloat16", "float16", "uint8", "bool"]
MAX_ELEMENTS = 60_000

# In these, x and y are values, d is a dimension of x, D is several, and i is an index along d.
VIEWS = """
    x.permute({order})
    x.unflatten({d}, ({step} + 1, -1))
    x.flatten({d})
    x.reshape(x.shape[::-1])
    x.select({d}, {i})
    x.unsqueeze({d})
    x.unfold({d}, {step} + 1, {step})
    x.diagonal({step} - 2)
    x.expand_as(y)
    x[{before}{i}::{step}]
    x[{before}:{i} + 1]
    x.chunk({step} + 1, {d})[-1]
"""
MOVES = """
    x.contiguous()
    x.flip({d})
    x.roll({i}, {d})
    x.to(torch.{dtype})
    x.tril({step} - 2)
    torch.cat((x, y), {d})
    torch.stack((x, y), {d})
    torch.cat((x + y, x * y), {d}).clamp(0, 9)
    torch.stack((x + y, x.maximum(y), x * y), {d}).clamp(0, 9)
    torch.stack([(v * v).clamp(n, 9) for n, v in enumerate(x.movedim({d}, 0)[:4].unbind())], -1)
    torch.cat(x.chunk({step} + 1, {d})[::-1], {d}).maximum(x)
    x.repeat({step}, *[2] * (x.dim() - 1))
    F.pad(x, {padding}, value=1)
    F.pad(x[None].float(), {padding}, "reflect")[0]
    F.interpolate(x[None].float(), scale_factor=2)[0]
    x.index_select({d}, y.flatten()[:5].long().abs() % x.size({d}))
    x.gather({d}, x.long().abs() % x.size({d}))
"""
ARITHMETIC = """
    (x + y).clamp(0, 20)
    (x * y).clamp(0, 9)
    torch.maximum(x, y)
    x.where(y > 2, y)
    x.amax({D}, True) - x
    (x.float() - y.float()).clamp(-3, 9).abs()
    torch.bucketize(x.float().contiguous(), torch.arange(0.0, 9, {step}))
    (torch.complex(x.float(), y.float()) * (1 + 2j)).imag.clamp(0, 30)
"""
REDUCTIONS = """
    x.sum({D}, {keep}, dtype=torch.float32).remainder(7)
    x.sum({d}, {keep}).clamp(0, 9)
    x.amax({D}, {keep})
    (x.float() - x.amin({d}, True)).sum({D}, {keep}).remainder(7)
    x.argmin({d}, {keep}).remainder(9)
    x.cumsum({d}, dtype=torch.float32).clamp(0, 90)
    x.cummax({d}).values
    F.max_pool2d(x[None].float(), 2, {step}, 1)
    F.avg_pool2d(x[None].float(), 3, {step}, 1, divisor_override=1).clamp(0, 90)
    x.float().where(y > 0, torch.nan).amin({D}, {keep}).nan_to_num(8)
    (x.float() * 64).softmax({d}).mul(8.3).round()
"""
IN_ATEN = """
    x.sort(dim={d}, stable=True).values
    x.argsort(dim={d}, stable=True).remainder(9)
    (x.long() @ y.long().mT).remainder(7)
"""
SCATTERS = """
    x.slice_scatter(x[{before}{i}::{step}] + 1, {d}, {i}, None, {step})
    x.float().scatter_add({d}, x.long().abs() % x.size({d}), x.float()).remainder(11)
    x.float().index_add({d}, torch.arange(x.size({d})) // {step}, x.float()).clamp(0, 30)
    x.float().scatter_reduce({d}, x.long().abs() % x.size({d}), x.float() + 1, "amax")
    x.index_fill({d}, y.flatten()[:3].long().abs() % x.size({d}), 2)
"""
PRODUCTS = """
    (x.float().clamp(0, 3) @ y.float().clamp(0, 3).mT).remainder(7)
    (x.float().clamp(0, 3).mT @ y.float().clamp(0, 3)).remainder(7)
    F.conv1d(x.float(), y.float()[:5, :, :3].clamp(0, 3), None, {step}, 1).remainder(7)
    F.conv2d(x.float(), y.float()[:, None, :3, :2].clamp(0, 3), None, {step}, 1, 1, len(x)) % 7
    F.conv2d(x.float(), y.float()[None, :, :2, :3].clamp(0, 3).repeat(5, 1, 1, 1), None, {step}) % 7
    F.conv_transpose1d(x.float(), y.float().clamp(0, 3).swapaxes(0, 1)[:, :5, :3], None, {step}) % 7
    (attend(x.float().clamp(0, 3), y.float().clamp(0, 3)[..., :70, :], {keep}) + 0.123).floor()
"""
MUTATIONS = """
    x.copy_(y.clone())
    x.clamp_(1, 4)
    x.masked_fill_(y > 2, 1)
    x.index_fill_({d}, torch.arange({i} + 1), 3)
    x.add_(x.amin({d}, True)).clamp_(0, 9)
"""
SIZE_DEPENDENT = """
    x[{before}-2:]
    x[{before}-2::{step}]
    x[{before}:2]
    x[{before}1:]
    x.select({d}, -2)
    x.squeeze({d})
    x.float().diff(dim={d}).abs()
    (x + 1 if x.size({d}) == 1 else x * 2).clamp(0, 9)
"""
"""These do something else where a size is 1."""
KINDS = [ARITHMETIC, VIEWS, MOVES, REDUCTIONS] * 2 + [SCATTERS, PRODUCTS, MUTATIONS, IN_ATEN]


def attend(queries, keys, is_causal):
    """At this scale a query takes the mean of its best keys, which lies far from any boundary."""
    q, k = (x.reshape(-1, 1, *x.shape[-2:]) for x in (queries, keys))
    return F.scaled_dot_product_attention(q, k, k, is_causal=is_causal, scale=64.0)[:, 0]


NAMES = {"torch": torch, "F": F, "attend": attend}


@dataclass(frozen=True)
class Input:
    """A window on a block of memory, which it may share with the first input."""

    dtype: str
    broadcasts: tuple[bool, ...]
    order: tuple[int, ...]
    step: int
    offset: int
    overlaps: bool


@dataclass(frozen=True)
class Program:
    source: str
    shape: tuple[int, ...]
    inputs: tuple[Input, ...]
    is_dynamic: bool
    has_gradients: bool
    dynamic_dims: tuple[int, ...] = ()
    """For an exported program, the dimensions of `shape` that may change."""
    weight_count: int = 0
    """How many of its last inputs are a module's own tensors."""

    def __repr__(self):
        return f"{self.source}\n# { ({k: v for k, v in vars(self).items() if k != 'source'}) }"

    def function(self):
        exec(self.source, names := dict(NAMES))
        return names["function"]

    def arguments(self, growth=0):
        return tensors([n + growth * (n > 1) for n in self.shape], self.inputs, self.has_gradients)


def tensors(shape, inputs, has_gradients):
    generator, made, blocks = torch.Generator().manual_seed(0), [], []
    for each in inputs:
        own = [1 if flat else size for flat, size in zip(each.broadcasts, shape, strict=True)]
        strides = [
            each.step * n for n in torch.empty_permuted(own, each.order, device="meta").stride()
        ]
        block = torch.empty(3 * math.prod(shape) + 5, dtype=getattr(torch, each.dtype))
        block.random_(2 if each.dtype == "bool" else 7, generator=generator)
        blocks.append(blocks[0] if each.overlaps and blocks else block)
        x = blocks[-1].as_strided(own, strides, each.offset).detach()
        made.append(x.requires_grad_(has_gradients))
    return made


def expression(draw, values, dtypes, kinds):
    """Source for an operation on `values`. It need not be valid."""
    pick = lambda options: draw(st.sampled_from(list(options)))
    number = lambda low, high: draw(st.integers(low, high))
    template = pick(pick(kinds).strip().splitlines()).strip()
    names = list(values)[::-1]
    operands = {
        "x": pick(names[:3] * 2 + names),
        "y": pick(names) if re.search(r"\by\b", template) else "",
    }
    x = values[operands["x"]]
    rank = max(x.dim(), 1)
    dim = number(0, rank - 1)
    choices = {
        "d": lambda: dim,
        "before": lambda: ":, " * dim,
        "D": lambda: sorted(draw(st.sets(st.integers(0, rank - 1), min_size=1))),
        "i": lambda: number(0, x.shape[dim] - 1 if x.dim() else 0),
        "step": lambda: number(1, 3),
        "keep": lambda: pick([True, False]),
        "order": lambda: draw(st.permutations(range(x.dim()))),
        "dtype": lambda: pick(dtypes),
        "padding": lambda: [number(-1, 3) for _ in range(2 * number(1, min(rank, 2)))],
    }
    fields = {key: choices[key]() for key in dict.fromkeys(re.findall(r"{(\w+)}", template))}
    return re.sub(r"\b[xy]\b", lambda name: operands[name[0]], template).format(**fields)


def evaluated(source, values):
    """Its result, or None if it fails or is out of bounds."""
    operands = [values[name] for name in re.findall(r"\b(?:[abc]|v\d+)\b", source)]
    sizes = itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
    if math.prod(map(max, sizes)) > 30 * MAX_ELEMENTS:  # a vast broadcast
        return None
    if re.search("@|conv|attend", source) and math.prod(x.numel() for x in operands) > 3e8:
        return None
    if "_(" in source and not torch.ops.aten.is_non_overlapping_and_dense(operands[0]):
        return None
    try:
        result = eval(source, dict(NAMES), values)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    return result if 0 < result.numel() <= MAX_ELEMENTS else None


def adapt_input_for_export(given, dynamic_dims, is_weight):
    """Return `given` without gaps or overlap. A weight is broadcast along the `dynamic_dims`."""
    dims = enumerate(given.broadcasts)
    broadcasts = tuple(flag or (is_weight and dim in dynamic_dims) for dim, flag in dims)
    return replace(given, broadcasts=broadcasts, step=1, offset=0, overlaps=False)


@st.composite
def programs(draw, is_exported=False):
    one_in = lambda count: draw(st.sampled_from([False] * (count - 1) + [True]))
    shape = draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=3))
    if one_in(4):  # long enough for threads, split rows and peeling
        shape[dim := draw(st.integers(0, len(shape) - 1))] = 1
        long = max(MAX_ELEMENTS // math.prod(shape), 2)
        shape[dim] = draw(st.integers(long // 2, long))
    is_dynamic, has_gradients = one_in(5), one_in(6)
    dtypes = FLOATS if has_gradients else DTYPES
    inputs = tuple(
        Input(
            draw(st.sampled_from(dtypes)),
            tuple(one_in(6) for _ in shape),
            tuple(draw(st.permutations(range(len(shape)))) if one_in(2) else range(len(shape))),
            draw(st.sampled_from([1, 1, 1, 2, 3])),
            draw(st.sampled_from([0, 0, 1, 5])),
            not has_gradients and one_in(5),
        )
        for _ in range(draw(st.integers(1, 3)))
    )
    dynamic_dims, weight_count, kinds = (), 0, KINDS
    if is_exported:
        dims = [dim for dim, size in enumerate(shape) if size > 1 and not one_in(2)]
        dynamic_dims, weight_count = tuple(dims[:2]), draw(st.integers(0, len(inputs) - 1))
        inputs = tuple(
            adapt_input_for_export(each, dynamic_dims, index >= len(inputs) - weight_count)
            for index, each in enumerate(inputs)
        )
        kinds = KINDS + [SIZE_DEPENDENT] * 2 * bool(dynamic_dims)
    values, lines = dict(zip("abc", tensors(shape, inputs, has_gradients), strict=False)), []
    header = f"def function({', '.join(values)}):"
    constants = dict(list(values.items())[len(values) - weight_count :])
    for _ in range(draw(st.sampled_from([4, 7, 10] if is_exported else [4, 7, 10, 14, 24]))):
        is_constant = bool(constants) and one_in(3)
        source = expression(draw, constants if is_constant else values, dtypes, kinds)
        if (result := evaluated(source, values)) is not None:
            values[name := f"v{len(lines)}"] = result
            constants |= {name: result} if is_constant else {}
            lines.append(f"    {name} = {source}")
    returned = {list(values)[-1], *draw(st.lists(st.sampled_from(list(values)), max_size=3))}
    text = "\n".join([header, *lines, f"    return {' + 0, '.join(sorted(returned))} + 0"])
    return Program(
        text, tuple(shape), inputs, is_dynamic, has_gradients, dynamic_dims, weight_count
    )
