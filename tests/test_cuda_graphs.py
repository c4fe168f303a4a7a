"""`mode="reduce-overhead"`. What may be captured is decided, and tested, without a GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from loopfuse.options import Options
from loopfuse.pipeline import Pipeline
from loopfuse.runtime import cuda_graphs
from tests.test_cuda import random

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
aten = torch.ops.aten


def find_capture_device(function, *shapes):
    with FakeTensorMode():
        module = make_fx(function)(*(torch.empty(shape, device="cuda:0") for shape in shapes))
    pipeline = Pipeline(module, Options())
    return cuda_graphs.find_capture_device(pipeline.optimise(pipeline.lower())[1])


@pytest.mark.parametrize("name", ["categorical_sample", "cat"])
def test_a_custom_operator_is_not_captured_for_its_name(name):
    operator = torch.library.custom_op(
        f"capture_tests::{name}", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    assert find_capture_device(lambda x: [aten.sin(operator(x))], (8,)) is None


@pytest.mark.parametrize(("dropout", "expected"), [(0.0, 0), (0.1, None)])
def test_attention_with_dropout_is_not_captured(dropout, expected):
    def attend(x):
        return [aten._scaled_dot_product_efficient_attention(x, x, x, None, False, dropout)[0]]

    assert find_capture_device(attend, (2, 4, 64, 32)) == expected


def test_a_graph_without_inputs_has_a_device():
    assert find_capture_device(lambda: [aten.arange(64.0, device="cuda:0")]) == 0


class StubGraph:
    def replay(self):
        pass


def record_results(visible_count):
    """Return a recording of one input, two views of one new storage, and one more storage."""
    x, shared = torch.zeros(4), torch.arange(6.0)
    results = [shared[1:], shared[:2], x, torch.ones(3)]
    recording = cuda_graphs._Recording(StubGraph(), {}, [x], results, visible_count)
    del results, shared
    recording.watch_storages()
    return recording, x


def test_visible_results_are_copies_that_keep_their_aliasing():
    recording, x = record_results(visible_count=4)
    tail, head, returned_input, _ = recording.replay([x])
    tail.fill_(-1)
    assert head.tolist() == [0, -1] and returned_input is x
    assert recording.is_free() and recording.replay([x])[1].tolist() == [0, 1]


def test_a_saved_tensor_keeps_its_recording_busy():
    recording, x = record_results(visible_count=3)
    storage = recording.replay([x])[3].untyped_storage()
    assert not recording.is_free()
    del storage
    assert recording.is_free()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        hooked = recording.replay([x])[3]
    assert recording.is_free() and hooked.tolist() == [1, 1, 1]
    recording.replay([x])[3].untyped_storage().resize_(64)
    assert not recording.is_free()


def compile_replayed(function):
    return torch.compile(function, backend="loopfuse", mode="reduce-overhead")


@pytest.fixture
def replay_count(monkeypatch):
    count, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: count.append(replay(self)))
    return count


@needs_gpu
def test_replay_never_overwrites_a_result_that_is_held(replay_count):
    function = lambda x, w: (x @ w).relu().softmax(-1)
    compiled = torch.compile(function, backend="loopfuse", mode="reduce-overhead")
    x, w = random(8, 32), random(32, 32)
    held = []
    for step in range(30):
        x.normal_()
        result = compiled(x, w)
        torch.testing.assert_close(result, function(x, w))
        if step % 10 == 5:
            held.append((result[1:], function(x, w)[1:]))
        del result
    assert len(replay_count) >= 20
    for got, want in held:
        torch.testing.assert_close(got, want)


@needs_gpu
def test_replay_with_inputs_that_move(replay_count):
    def function(x, total):
        total += x.sum()
        return x * 2, total

    compiled = torch.compile(function, backend="loopfuse", mode="reduce-overhead")
    inputs, total = [random(300).round() for _ in range(40)], torch.zeros((), device="cuda")
    for x in inputs:
        assert torch.equal(compiled(x, total)[0], x * 2)
    assert total == torch.stack(inputs).sum()
    assert len(replay_count) >= 20


@needs_gpu
def test_replayed_training_follows_eager(replay_count):
    def losses(compile):
        torch.manual_seed(0)
        layers = (
            torch.nn.Linear(16, 64),
            torch.nn.GELU(),
            torch.nn.LayerNorm(64),
            torch.nn.Linear(64, 1),
        )
        model, x = torch.nn.Sequential(*layers).cuda(), random(32, 16)
        optimiser, forward = torch.optim.SGD(model.parameters(), 0.01), compile(model)
        for _ in range(30):
            optimiser.zero_grad()
            (loss := forward(x).square().mean()).backward()
            optimiser.step()
            yield loss.item()

    compile = lambda model: torch.compile(model, backend="loopfuse", mode="reduce-overhead")
    assert list(losses(compile)) == pytest.approx(list(losses(lambda m: m)), rel=1e-3)
    assert len(replay_count) >= 20


@needs_gpu
def test_replay_draws_new_random_numbers(replay_count):
    compiled = torch.compile(
        lambda x: F.dropout(x, 0.5), backend="loopfuse", mode="reduce-overhead"
    )
    x = torch.ones(256, device="cuda")
    assert len({tuple(compiled(x).tolist()) for _ in range(10)}) == 10
    assert replay_count


@needs_gpu
def test_a_result_outlives_its_tensor(replay_count):
    compiled, x = compile_replayed(lambda x: x * 2), torch.ones(1 << 16, device="cuda")
    stream, copy = torch.cuda.Stream(), torch.empty_like(x)
    for _ in range(3):
        compiled(x).resize_(2 * x.numel())
    storage = compiled(x).untyped_storage()
    result = compiled(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        copy.copy_(result)
    result.record_stream(stream)
    del result
    assert compiled(x.fill_(5))[0] == 10
    torch.cuda.synchronize()
    assert copy[0] == 2 and x.new_empty(0).set_(storage)[0] == 2
    assert len(replay_count) == 5


@needs_gpu
def test_a_graph_without_inputs_is_replayed(replay_count):
    compiled = compile_replayed(lambda: torch.randn(64, device="cuda") * 2)
    assert len({tuple(compiled().tolist()) for _ in range(5)}) == 5
    assert replay_count


@needs_gpu
def test_both_passes_of_attention_use_one_dropout_mask():
    compiled = compile_replayed(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.1))
    inputs = [random(2, 4, 64, 32, requires_grad=True) for _ in range(3)]
    gradient = random(2, 4, 64, 32)
    for _ in range(6):
        output = compiled(*inputs)
        value_gradient = torch.autograd.grad(output, inputs, gradient)[2]
        assert abs((output * gradient).sum() - (value_gradient * inputs[2]).sum()) < 0.05


@needs_gpu
def test_each_recording_owns_its_cublas_workspace():
    left, right = (random(*shape).bfloat16() for shape in ((64, 65536), (65536, 64)))
    kept, dropped = compile_replayed(lambda x, y: x @ y), compile_replayed(lambda x, y: y.T @ x.T)
    for _ in range(3):
        kept(left, right), dropped(left, right)
    for copy in [left.clone() for _ in range(cuda_graphs.MISSES_BEFORE_COPYING)]:
        dropped(copy, right)
    gc.collect()
    torch.cuda.empty_cache()
    canaries = [torch.zeros(32 << 20, dtype=torch.uint8, device="cuda") for _ in range(16)]
    assert torch.equal(kept(left, right), left @ right)
    assert not any(canary.any() for canary in canaries)


@needs_gpu
def test_threads_capture_at_once(replay_count):
    def multiply_left(x, w):
        return w @ (w @ (w @ x))

    def multiply_right(x, w):
        return x @ w @ w @ w

    def run_calls(function):
        for x in inputs * 3:
            barrier.wait(60)
            assert torch.equal(function(x, identity), x)

    identity, inputs = torch.eye(64, device="cuda"), [random(64, 64) for _ in range(4)]
    functions, barrier = (
        list(map(compile_replayed, (multiply_left, multiply_right))),
        threading.Barrier(2),
    )
    for function in functions:
        function(inputs[0], identity)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_calls, functions))
    assert replay_count
