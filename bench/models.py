"""Whole models beside eager, Inductor and ONNX Runtime: `python -m bench.models --help`."""

import argparse
import copy
import json
import statistics
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import loopfuse
from bench import measure
from bench.architectures import MODELS, TRAINED
from loopfuse import timing

PEERS = ("eager", "inductor", "inductor-frozen", "onnxruntime", "loopfuse", "loopfuse-frozen")
TOLERANCE = 1e-4
"""Of each result's largest magnitude."""

GRADIENT_TOLERANCE = 1e-2
"""Of the norm of all gradients. Rounding flips some ReLUs, which moves eager's own as much."""


def onnx_session(model, args):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning, and slow the next peer.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model, args, path, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
    return lambda *_: session.run(None, feed)


def version(peer, model, args):
    if peer == "onnxruntime":
        return onnx_session(model, args)
    if peer == "loopfuse-frozen":
        return loopfuse.freeze(model, args)
    if peer == "inductor-frozen":
        with torch._inductor.config.patch(freezing=True):
            compiled = torch.compile(copy.deepcopy(model), mode="max-autotune", dynamic=False)
            compiled(*args)
        return compiled
    return model if peer == "eager" else torch.compile(model, backend=peer, dynamic=False)


def as_step(model, function, args):
    """The loss and every gradient."""
    parameters = list(model.parameters())

    def step():
        loss = function(*args)
        return loss, torch.autograd.grad(loss, parameters)

    return step


def error(got, want):
    pairs = list(zip(map(torch.as_tensor, tree_leaves(got)), tree_leaves(want), strict=True))
    if not isinstance(want, tuple) or want[0].dim():
        return max(((x - y).abs().max() / y.abs().max()).item() for x, y in pairs)
    (loss, wanted_loss), *gradients = pairs
    ours, eagers = (torch.cat([pair[at].flatten() for pair in gradients]) for at in (0, 1))
    apart = (ours - eagers).norm() / eagers.norm() * TOLERANCE / GRADIENT_TOLERANCE
    return max(abs(loss / wanted_loss - 1), apart).item()


def run(name, batch, peers):
    torch.compiler.reset()
    torch.manual_seed(0)
    trains = name in TRAINED
    model, args = MODELS[name][0](batch)
    calls = {}
    with torch.set_grad_enabled(trains):
        for peer in peers:
            if not trains or peer in ("eager", "inductor", "loopfuse"):
                function = version(peer, model, args)
                calls[peer] = (
                    as_step(model, function, args) if trains else measure.as_call(function, args)
                )
        want = as_step(model, model, args)() if trains else model(*args)
        errors = {peer: error(call(), want) for peer, call in calls.items()}
        times = timing.time_in_turn(calls, "cpu", rounds=5)
    return {"name": name, "batch": batch, "microseconds": times, "errors": errors}


def summarise(results):
    for label, trains in (("inference", False), ("training", True)):
        of_kind = [each for each in results if (each["name"] in TRAINED) == trains]
        for ours in ("loopfuse", "loopfuse-frozen"):
            for peer in PEERS[:4]:
                # Embedding bags export to ONNX as loops, which would flatter the comparison.
                unfair = "recommender" * (peer == "onnxruntime")
                chosen = [each["microseconds"] for each in of_kind if each["name"] != unfair]
                if gains := [t[peer] / t[ours] for t in chosen if peer in t and ours in t]:
                    mean = statistics.geometric_mean(gains)
                    yield f"- {label}, {ours} over {peer}: {mean:.2f}x, at least {min(gains):.2f}x"


def main():
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of model names (default: all)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--batch", choices=("one", "larger"), help="default: both")
    parser.add_argument("--output", type=Path, help="also write the results here, as JSON")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(measure.hardware("cpu"), "\n\n| milliseconds | batch |", " | ".join(options.peers), "|")
    print("|---|" + "--:|" * (len(options.peers) + 1))
    results, is_right = [], True
    for name, (_, batches) in MODELS.items():
        is_chosen = any(part in name for part in options.names or [""])
        batches = [n for n in batches if options.batch in (None, "one" if n == 1 else "larger")]
        for batch in batches if is_chosen else ():
            results.append(result := run(name, batch, options.peers))
            times = [result["microseconds"].get(peer) for peer in options.peers]
            wrong = {peer: f"{x:.1e}" for peer, x in result["errors"].items() if not x <= TOLERANCE}
            is_right &= not any("loopfuse" in peer for peer in wrong)
            cells = " | ".join(f"{each / 1e3:.3g}" if each else "" for each in times)
            print(f"| {name} | {batch} | {cells} |{f' WRONG: {wrong}' * bool(wrong)}", flush=True)
            if options.output:
                options.output.write_text(json.dumps(results))
    print("\nGeometric means:", *summarise(results), sep="\n")
    return 0 if is_right else 1


if __name__ == "__main__":
    raise SystemExit(main())
