"""One of PyTorch's OpInfo entries against eager, in one dtype and one variation.

A difference that plain AOTAutograd shows on the same sample is PyTorch's own, and is counted apart.
"""

import contextlib
import random
import warnings
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal import common_utils
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import loopfuse
from tests.harness import Target, assert_same, compiling_for_h100, observe
from tests.operators import EXCEPTIONS, PROMISED

OPERATORS = database.op_db

UNREPEATABLE = """
    empty rand bernoulli log_normal dropout uniform cauchy exponential geometric multinomial rrelu
    fractional_max_pool lowrank resize_ scaled_dot_product_attention multi_head_attention
""".split()
"""Parts of the names of operators whose values are random or uninitialised, and not compared."""

VARIATIONS = {
    "plain": "every dtype",
    "backward": "float32 float64 bfloat16 float16 complex64",
    "strided": "float32 int64",
    "permuted": "float32",
    "jumbled": "float32",
    "dynamic": "float32",
    "dynamic backward": "float32",
    "in place": "float32 int32",
    "out": "float32",
}
"""Each is run on OpInfo's values, then on NaN, infinities, -0.0 and integer extremes."""

IRREGULAR_IN_EAGER = {
    "fmod remainder __rmod__": "an overflowing quotient is NaN in a vector, but not in its tail",
    "igamma igammac": "its intermediate values overflow where the result is plainly 0 or 1",
    "nn.functional.gelu": "infinity gives NaN through oneDNN, and infinity otherwise",
    "var_mean std_mean native_group_norm native_layer_norm": (
        "a running mean is infinite if the infinity comes last, and NaN otherwise"
    ),
    "nn.functional.batch_norm nn.functional.instance_norm native_batch_norm "
    "_native_batch_norm_legit _batch_norm_with_update": (
        "an infinite weight gives NaN in contiguous tensors, and infinity in others"
    ),
}
"""These get no infinities or extremes, because PyTorch has no one answer for them."""

UNSETTLED_AT_NAN = "hardshrink hardswish hardtanh logit relu6 softshrink".split()
"""Eager's gradient of these at NaN, and of logit at -0.0, differs between a vector and its tail."""

SKIPS = {
    "renorm complex64 backward": "with p = inf, eager's own gradient is NaN",
    "prod float16 plain": "eager's partial products underflow in float16, and then meet infinity",
    "special.i0e bfloat16 backward": "it cancels against eager's i0e, which is an ULP off",
}

GENERATED, LIBRARY, FALLBACK = "generated", "calls a library", "falls back to ATen"
UNTRACED, PYTORCHS, WRONG = "breaks Dynamo's graph", "fails without loopfuse", "WRONG"
NO_SAMPLES = "has no dense samples that eager accepts"
VERDICTS = [GENERATED, LIBRARY, FALLBACK, UNTRACED, PYTORCHS, WRONG]


@dataclass(frozen=True)
class Job:
    entry: int
    dtype: torch.dtype
    variation: str
    target: str = "cpp"
    samples: int = 8
    seed: int = 0

    @property
    def info(self):
        return OPERATORS[self.entry]

    @property
    def name(self):
        return f"{self.info.name}.{self.info.variant_test_name}".rstrip(".")

    def __str__(self):
        return (
            f"{self.name} {str(self.dtype).removeprefix('torch.')} {self.variation} {self.target}"
        )


def jobs_for(entry, target, **settings):
    info, device = OPERATORS[entry], Target(target).device
    if target != "cpp" and info.name not in PROMISED:
        return
    for variation, names in VARIATIONS.items():
        is_backward = "backward" in variation
        supported = info.supported_backward_dtypes if is_backward else info.supported_dtypes
        has_form = {"in place": info.inplace_variant, "out": info.supports_out}.get(variation, True)
        for dtype in sorted(supported(device), key=str) if has_form else ():
            if names == "every dtype" or str(dtype).removeprefix("torch.") in names.split():
                yield Job(entry, dtype, variation, target, **settings)


def channels_last(x):
    """For any rank: the second dimension becomes the fastest, or the first if there are two."""
    if x.dim() < 2:
        return x
    dim = int(x.dim() > 2)
    return x.detach().movedim(dim, -1).contiguous().movedim(-1, dim).requires_grad_(x.requires_grad)


def jumbled(x):
    """With its dimensions in any order, and often with gaps or a broadcast too."""
    if x.dim() < 2 or not x.numel():
        return x
    order, step = torch.randperm(x.dim()).tolist(), int(torch.randint(1, 4, ()))
    strides = [step * n for n in torch.empty_permuted(x.shape, order).stride()]
    result = torch.zeros(step * x.numel(), dtype=x.dtype).as_strided(x.shape, strides).copy_(x)
    if x.is_floating_point() and torch.rand(()) < 0.25:
        return result.narrow(int(torch.randint(x.dim(), ())), 0, 1).expand(x.shape)
    return result


def draw_calls(job):
    """The function under test, and the arguments of each call that eager accepts."""
    info, variation = job.info, job.variation
    torch.manual_seed(job.seed)
    samples = list(info.sample_inputs("cpu", job.dtype, requires_grad="backward" in variation))
    samples = random.Random(job.seed).sample(samples, min(len(samples), job.samples))
    operator, calls = info.inplace_variant if variation == "in place" else info.op, []

    def function(*calls):
        return [operator(x, *rest, **named) for x, rest, named in calls]

    for sample in samples:
        with contextlib.suppress(Exception):
            sample = sample.noncontiguous() if variation == "strided" else sample
            call = sample.input, sample.args, sample.kwargs
            if layout := {"permuted": channels_last, "jumbled": jumbled}.get(variation):
                call = tree_map_only(torch.Tensor, layout, call)
            (result,) = observed = function(Target("cpp").place(call))
            if variation == "out":
                call = (
                    *call[:2],
                    call[2] | {"out": tree_map_only(torch.Tensor, torch.zeros_like, result)},
                )
            observed = observe(function, Target("cpp").place([call])).outputs
            if all(x.layout is torch.strided for x in observed if isinstance(x, torch.Tensor)):
                calls.append(call)
    return function, calls


def with_special_values(job, calls):
    """Only elementwise operators get huge floats: in a sum, their order would matter."""
    if job.info.name.endswith("flash_attention_for_cpu"):
        return None  # eager's gives zeros for a short row of NaN scores, and its other kernels NaN
    if "conv_transpose" in job.info.name and job.dtype.itemsize == 2:
        return None  # oneDNN's spreads NaN to elements that eager's float32 and float64 leave alone
    is_elementwise = isinstance(job.info, UnaryUfuncInfo | BinaryUfuncInfo)
    if job.dtype.is_floating_point:
        limits = torch.finfo(job.dtype)
        is_unsettled = job.info.name == "logit" and "backward" in job.variation
        values = [0.0, 1.0, -1.0] if is_unsettled else [0.0, -0.0, 1.0, -1.0]
        if not ("backward" in job.variation and job.info.name.split(".")[-1] in UNSETTLED_AT_NAN):
            values.append(torch.nan)
        if job.info.name not in " ".join(IRREGULAR_IN_EAGER).split():
            values += [torch.inf, -torch.inf]
            values += [limits.max, limits.min, limits.tiny / 2] * is_elementwise
    elif job.dtype.is_complex:
        values = [0, 1, -1, 1j, -1j, complex(torch.nan, torch.nan)]
    elif job.dtype is torch.bool:
        return None
    else:
        lowest = torch.iinfo(job.dtype).min + (job.info.name == "lcm")  # eager traps on it
        values = [torch.iinfo(job.dtype).max, lowest, 0, 1]
    values = torch.tensor(values, dtype=job.dtype)

    def spoil(x):
        if x.dtype is job.dtype and x.numel():
            share = 0.6 if is_elementwise else min(0.2, 3 / x.numel())
            memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            special = values[torch.randint(len(values), memory.shape)]
            memory.copy_(torch.where(torch.rand(memory.shape) < share, special, memory))
            if is_elementwise and not x.is_floating_point() and x.dtype.is_signed:
                memory.copy_(torch.where(memory == -1, -2, memory))  # eager traps on lowest / -1

    calls = Target("cpp").place(calls)
    # Padding times a NaN weight is NaN in ATen's own convolutions, and is skipped in oneDNN's.
    spoils_all = (is_elementwise or values.is_floating_point()) and ".conv" not in job.info.name
    for call in calls:
        tree_map_only(torch.Tensor, spoil, call if spoils_all else call[0])
    return calls


def errors_against(exact, outcome):
    for x, y in zip(tree_leaves(vars(outcome)), tree_leaves(vars(exact)), strict=True):
        if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
            if (kept := y.to(x.dtype).isfinite()).any():
                error = (x - y)[kept].abs().nan_to_num(torch.inf).max().item()
                yield error, y[kept].abs().max().item() * torch.finfo(x.dtype).eps


def compare(job, compiled, function, calls):
    target = Target(job.target)
    got, want = (observe(f, target.place(calls)) for f in (compiled, function))
    if job.info.name == "normal" or any(part in job.info.name for part in UNREPEATABLE):
        for x in tree_leaves([vars(got), vars(want)]):
            if isinstance(x, torch.Tensor):
                x.untyped_storage().fill_(0)
    try:
        assert_same(got, want, False, {})
    except AssertionError:
        # The contract for composites: against float64, twice eager's error or 4 ULP.
        assert_same(got, want, False, {"rtol": 0.1, "atol": 1.0})
        wider = lambda t: (
            torch.promote_types(t, torch.float64) if t.is_floating_point or t.is_complex else t
        )
        widen = lambda x: x.detach().to(wider(x.dtype)).requires_grad_(x.requires_grad)
        wide = tree_map_only(torch.dtype, wider, tree_map_only(torch.Tensor, widen, calls))
        exact = observe(function, target.place(wide))
        errors = list(zip(errors_against(exact, got), errors_against(exact, want), strict=True))
        if not errors or any(ours > max(2 * eager, 4 * ulp) for (ours, ulp), (eager, _) in errors):
            raise


def attempt(job, function, calls, backend):
    dynamic = "dynamic" in job.variation

    def run(fullgraph):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)
        if backend == "loopfuse":
            compiled = Target(job.target).compile(function, dynamic, fullgraph)
        compare(job, compiled, function, calls)
        return compiled

    with loopfuse.record() as compilations, compiling_for_h100():
        try:
            compiled = run(fullgraph=True)
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError):
            run(fullgraph=False)
            return UNTRACED, ""
        fallbacks = {f"{name}: {why}" for each in compilations for name, why in each.fallbacks}
        libraries = {name for each in compilations for name, _ in each.aten_calls}
        torch.manual_seed(job.seed)
        if not libraries and (special := with_special_values(job, calls)):
            try:
                for name in ("cpp", job.target):  # on a GPU, eager's errors end the process
                    observe(function, Target(name).place(special))
            except (RuntimeError, IndexError, ValueError):
                return GENERATED, ""
            try:
                compare(job, compiled, function, special)
            except AssertionError as error:
                raise AssertionError(f"on special values: {error}") from error
    if fallbacks:
        return FALLBACK, "; ".join(sorted(fallbacks))
    return (LIBRARY, " ".join(sorted(libraries))) if libraries else (GENERATED, "")


def judge(job, function, calls):
    try:
        return attempt(job, function, calls, "loopfuse")
    except Exception as error:
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    if len(calls) > 1:  # so that PyTorch's fault on one sample excuses no other
        outcomes = [judge(job, function, [call]) for call in calls]
        worst = max(outcomes, key=lambda outcome: VERDICTS.index(outcome[0]))
        if worst[0] in (WRONG, PYTORCHS):
            return worst
    try:
        attempt(job, function, calls, "aot_eager")
    except Exception:
        return PYTORCHS, detail
    return WRONG, detail


def check(job):
    """A verdict and its details."""
    if reason := SKIPS.get(str(job).removesuffix(f" {job.target}")):
        return PYTORCHS, reason
    unseeded = lambda operator, *args, **kwargs: operator(*args, **kwargs)  # which Dynamo can trace
    with (
        warnings.catch_warnings(action="ignore"),
        patch.object(database, "wrapper_set_seed", unseeded),
        patch.object(common_utils, "extract_test_fn", lambda: None),  # a slow search of the stack
    ):
        function, calls = draw_calls(job)
        verdict, detail = judge(job, function, calls) if calls else (NO_SAMPLES, "")
    is_promised = job.info.name in PROMISED and job.name not in EXCEPTIONS
    if (
        verdict == FALLBACK
        and is_promised
        and (job.dtype, job.variation) == (torch.float32, "plain")
    ):
        return WRONG, f"it is promised, but {verdict}: {detail}"
    return verdict, detail
