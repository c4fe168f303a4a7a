"""The CPU's static runtime: one call, its arena, recycled results and the unwrapped entry."""

import gc
import linecache
from collections import deque
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import loopfuse
from loopfuse import pipeline
from loopfuse.runtime import native, recycling
from tests.harness import Target

CPP = Target("cpp")
LARGE = 100_000


def alternating(x):
    for _ in range(4):
        x = x.softmax(0).cumsum(1)
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_of_many_kernels_is_one_call(dynamic):
    more = [(torch.randn(70, 301),)] * dynamic
    (compilation,) = CPP.check(alternating, torch.randn(30, 50), more=more, dynamic=dynamic)
    assert compilation.launch_count > 4
    assert compilation.host_source.count("execute)(") == compilation.host_source.count("empty") == 1


def test_a_library_result_is_overwritten_only_when_dead():
    def function(x):
        y = x.sort().values
        return x.sort(0).values + 1, y.sort(0).values.flip(0), y * 2, y

    (compilation,) = CPP.check(function, torch.randn(100, 100), aten={"sort"})
    assert compilation.host_source.count("empty") == 2


def test_results_that_are_held_in_any_way_are_never_reused():
    compiled = CPP.compile(lambda x: x + 1)
    holds = [lambda y: y, lambda y: y[5:], lambda y: y.numpy(), lambda y: y.untyped_storage()]
    holds += [lambda y: y.detach(), torch.utils.dlpack.to_dlpack, lambda y: y.share_memory_()]
    kept, addresses = [], set()
    for hold in holds * 2:
        result = compiled(torch.zeros(LARGE))
        kept.append(hold(result))
        addresses.add(result.data_ptr())
        del result
    assert len(addresses) == len(kept)


def test_recycled_results_are_ordinary_tensors():
    compiled, x = CPP.compile(lambda x: x + 1), torch.zeros(LARGE)
    first, second = compiled(x).mul_(2).data_ptr(), compiled(x).data_ptr()
    assert first == second
    assert compiled(x)._version == 0 and compiled(x)._base is None
    compiled(x).numpy()
    assert compiled(x).resize_(3 * LARGE)[:LARGE].eq(1).all()
    compiled(x).untyped_storage().resize_(0)
    with torch.inference_mode():
        assert compiled(x).is_inference()
    result = compiled(x)
    assert not result.is_inference() and result.untyped_storage().nbytes() == x.nbytes
    assert result.eq(1).all()


def test_kept_memory_is_no_more_than_was_once_in_use():
    recycler = recycling._Recycler()
    for size in range(LARGE, LARGE + 50):
        pair = [recycler.empty(size, (size,), (1,), torch.float32) for _ in range(2)]
        del pair
    assert sum(block.bytes for each in recycler._blocks.values() for block in each) <= 8 * size


def test_an_unwrapped_call_still_tells_autograd_of_a_mutation():
    weight, x = torch.ones(5, requires_grad=True), torch.ones(5)
    loss = (weight * x).sum()
    CPP.compile(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_made_inside_the_graph_is_rebuilt():
    result = CPP.compile(lambda x: TwoTensor(x + 1, x + 2))(torch.zeros(3))
    assert (result.a.tolist(), result.b.tolist()) == ([1] * 3, [2] * 3)


def test_short_records_are_written_out_until_their_length_changes(target):
    function = lambda x: (x / x.norm(dim=1, keepdim=True), x.flatten()[::2] + 1)
    compiled = target.compile(function, dynamic=True)
    with loopfuse.record() as compilations:
        for shape, count in (((1100, 3), 1), ((40, 3), 1), ((50, 7), 2), ((60, 2), 2), ((9, 3), 2)):
            x = torch.randn(shape, device=target.device)
            torch.testing.assert_close(compiled(x), function(x))
            assert len(compilations) == count


def test_a_warm_start_lowers_nothing_and_keeps_its_guards(monkeypatch):
    def function(x):
        return (x.sin() @ x.T + torch.tensor([1.0, 2.0]).sum()).argmax(1), torch.rand_like(x) < 2

    def fresh_call(x):
        torch.compiler.reset()
        torch.testing.assert_close(CPP.compile(function, dynamic=True)(x), function(x))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function)
        return str(entry.guard_manager).count(str(2**31 - 1)) + str(entry.guard_manager).count(
            str(2**31)
        )

    guards = fresh_call(torch.randn(5, 9))
    monkeypatch.setattr(pipeline, "lower", None)
    assert fresh_call(torch.randn(5, 9)) == guards > 0
    for other in (torch.randn(9, 5).T, torch.randn(5, 9).double()):
        with pytest.raises(Exception, match="not callable"):
            fresh_call(other)


def test_code_is_unloaded_with_the_last_graph_that_needs_it(monkeypatch, tmp_path):
    def loaded():
        gc.collect()
        listings = [name for name in linecache.cache if name.startswith("<loopfuse")]
        return str(tmp_path) in Path("/proc/self/maps").read_text(), len(listings)

    CPP.compile(lambda x: x + 1)(x := torch.randn(33))  # the executor stays
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "_recent", deque(maxlen=0))
    before = loaded()
    function = lambda x: x * 1.0625 - 77
    first, second = (loopfuse.freeze(Calling(function), x) for _ in range(2))
    del first
    assert loaded()[0] and torch.equal(second(x), function(x))
    del second
    assert loaded() <= before


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function
