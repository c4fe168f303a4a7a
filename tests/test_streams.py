"""Streams that a compiled function enters and synchronises itself."""

import pytest
import torch

import loopfuse
from tests.harness import Target

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def use_side_stream(x, stream):
    y = x + 1
    with stream:
        with torch.no_grad():
            z = y * 2
        z[0] = 1
        w = z * x
    return w.sum() + 1


def test_each_stream_context_is_a_graph_of_its_own(monkeypatch):
    from loopfuse import streams

    entered, enter_stream = [], streams._enter_stream
    monkeypatch.setattr(streams, "_enter_stream", lambda s: entered.append(s) or enter_stream(s))
    x, stream = torch.randn(5, requires_grad=True), torch.Stream(device="cpu")
    with loopfuse.record() as compilations:
        actual = Target("cpp").compile(use_side_stream)(x, stream)
    expected = use_side_stream(x, stream)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (actual, expected)))
    assert [each.launch_count > 0 for each in compilations] == [True] * 4
    assert entered[0] is None and entered[-2] == stream and entered[-1] is None


def delay_then_fill(x, stream, value):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(value)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_work_runs_on_the_entered_stream(mode):
    def double_on_stream(x, stream):
        with torch.cuda.stream(stream):
            return x * 2

    compiled = torch.compile(double_on_stream, backend="loopfuse", mode=mode)
    x, stream = torch.zeros(1 << 16, device="cuda"), torch.cuda.Stream()
    for value in range(4):
        torch.cuda.synchronize()
        delay_then_fill(x, stream, value)
        result = compiled(x, stream)
        assert torch.cuda.current_stream() != stream
        torch.cuda.synchronize()
        assert result[0] == 2 * value


@needs_gpu
def test_streams_and_events_order_the_work():
    def join_streams(x, y, stream):
        event = torch.Event()
        with torch.cuda.stream(stream):
            doubled = x * 2
            event.record()
        event.wait()
        total = doubled + y
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            total = total * 3
        torch.cuda.current_stream().wait_stream(stream)
        return total + 1

    compiled = torch.compile(join_streams, backend="loopfuse")
    x, y = torch.zeros(2, 1 << 16, device="cuda")
    stream = torch.cuda.Stream()
    for value in range(3):
        torch.cuda.synchronize()
        delay_then_fill(x, stream, value)
        assert compiled(x, y, stream)[0] == 6 * value + 1
