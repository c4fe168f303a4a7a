"""Under `autotune`: whether Triton's matrix product beats the library's at a traced size."""

from collections.abc import Callable, Sequence

import torch
from torch import fx

from loopfuse import timing
from loopfuse.lowering.control_flow import Run
from loopfuse.lowering.sizes import hint_of
from loopfuse.lowering.torch_internals import aten, disable_autocast
from loopfuse.runtime import cache


def template_wins(
    compile_template: Callable[[fx.GraphModule], Run],
    traced: Sequence[torch.Tensor],
    saves_a_pass: bool,
) -> bool:
    from loopfuse.runtime.autotune import describe_timing_setup  # importing Triton takes a while

    def hints(sizes: Sequence[int]) -> list[int]:
        return [hint_of(size) or 0 for size in sizes]

    dtype, device = traced[0].dtype, traced[0].device
    layouts = [(hints(x.shape), hints(x.stride())) for x in traced]

    def measure() -> bytes:
        operands = [
            torch.empty_strided(*each, dtype=dtype, device=device).fill_(1) for each in layouts
        ]
        operator, graph = aten.mm.default if traced[0].dim() == 2 else aten.bmm.default, fx.Graph()
        inputs = [graph.placeholder(name) for name in ("left", "right")]
        graph.output([product := graph.call_function(operator, tuple(inputs))])
        for node, value in zip((*inputs, product), (*operands, operator(*operands)), strict=True):
            node.meta["val"] = value
        run = compile_template(fx.GraphModule({}, graph))
        calls = {
            "template": lambda: run(list(operands)),
            "library": lambda: operator(*operands).neg_() if saves_a_pass else operator(*operands),
        }
        times = timing.time_in_turn(calls, device.type)
        return min(times, key=times.__getitem__).encode()

    key = describe_timing_setup(device), _describe_library(), dtype, layouts, saves_a_pass
    path = cache.path_for(key, ".choice")
    with (
        torch.no_grad(),
        disable_autocast(),
        torch.cuda.device(device.index if device.type == "cuda" else -1),
    ):
        return cache.obtain(path, measure) == b"template"


def _describe_library() -> tuple[object, ...]:
    """Return the release and the settings on which the speed of ATen's matmul depends."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.__version__,
        torch.version.cuda,
        torch.backends.cuda.preferred_blas_library(),
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )
