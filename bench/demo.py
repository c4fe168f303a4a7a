"""Compiles a small transformer block, checks it against eager, and shows kernels and timings."""

import time

import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from bench import measure
from loopfuse import timing


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        attended = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, hidden = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.gelu(gate) * hidden)


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block, x = Block(128, 4).to(device), torch.randn(4, 200, 128, device=device)
    compiled = torch.compile(block, backend="loopfuse")
    start = time.perf_counter()
    with loopfuse.record() as compilations:
        result = compiled(x)
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, block(x))

    (compilation,) = compilations
    for launch in compilation.host.launches:
        operators = dict.fromkeys(o.operator for kernel in launch.kernels for o in kernel.origins)
        print(f"kernel: {', '.join(operators)}")
    print(f"ATen:   {', '.join(name for name, _ in compilation.aten_calls)}")
    print(f"\nThe last kernel:\n\n{list(compilation.kernel_sources.values())[-1]}")
    print(f"The result matches eager. The first call took {seconds:.1f} s.")
    print(measure.hardware(device))
    calls = {"eager": lambda: block(x), "loopfuse": lambda: compiled(x)}
    for name, microseconds in timing.time_in_turn(calls, device).items():
        print(f"{name:>8}: {microseconds:.0f} us")


if __name__ == "__main__":
    main()
