"""A GPT-2 training step on a GPU, eager against Inductor and loopfuse: `python -m bench.gpt2`.

The model is transformers' GPT-2 (124M) with random weights. A step is the forward pass under
bfloat16 autocast, the backward pass and PyTorch's fused AdamW.
"""

import argparse
import time

import torch
import transformers

from bench import measure
from loopfuse import timing


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpt2", description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument(
        "--profile", action="store_true", help="list each backend's slowest kernels"
    )
    options = parser.parse_args()

    config = transformers.GPT2Config(use_cache=False)
    tokens = torch.randint(config.vocab_size, (options.batch, options.length), device="cuda")
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    optimiser = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def loss_of(tokens):
        with torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    def step_with(forward):
        def step():
            optimiser.zero_grad()
            (loss := forward(tokens)).backward()
            optimiser.step()
            return loss

        return step

    steps = {"eager": step_with(loss_of)}
    steps |= {b: step_with(torch.compile(loss_of, backend=b)) for b in ("loopfuse", "inductor")}
    print(measure.hardware("cuda"))
    for name, step in steps.items():
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = step().item()
        seconds = time.perf_counter() - start
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        peak = torch.cuda.max_memory_allocated() / 1e9
        print(f"{name}: first step {seconds:.1f} s, peak {peak:.1f} GB", end=", ")
        print(f"loss {loss:.3f}, gradient norm {norm:.3f}")
    for name, microseconds in timing.time_in_turn(steps, "cuda").items():
        print(f"{name}: {microseconds / 1000:.2f} ms a step")
    for name in ("loopfuse", "inductor") if options.profile else ():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            steps[name]()
        print(name)
        for event in sorted(profile.key_averages(), key=lambda e: -e.device_time_total)[:32]:
            print(f"{event.device_time_total:8.0f} us {event.count:4}x {event.key[:110]}")


if __name__ == "__main__":
    main()
