"""What only a GPU can show: streams, threads, CUDA graphs, autotuning and CUDA's own operators."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import loopfuse
from tests.harness import Target

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = Target("cuda")


def random(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def test_kernels_run_on_the_current_stream():
    compiled = CUDA.compile(lambda x: (x * 2).sum())
    x = torch.zeros(1 << 22, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
        assert compiled(x).item() == 1 << 23


def test_calls_from_several_threads():
    compiled = CUDA.compile(lambda x: x.softmax(0) * 2, fullgraph=False)  # see test_hosts.py
    inputs = [random(70_000) for _ in range(4)]
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: [compiled(x) for _ in range(200)], inputs))
    for x, repeats in zip(inputs, results, strict=True):
        torch.testing.assert_close(torch.stack(repeats), (x.softmax(0) * 2).expand(200, -1))


def test_each_kernel_sees_the_one_before_it_finished():
    compiled = CUDA.compile(lambda x: x.flip(0) + 1)
    x = torch.arange(3_000_000, device="cuda", dtype=torch.int32)
    y = x
    for _ in range(500):
        y = compiled(y)
    assert torch.equal(y, x + 500)


def test_scalars_on_the_cpu():
    function = lambda x, step: x * (1 - 0.9**step) + step
    x, step = random(99), torch.tensor(3.0)
    torch.testing.assert_close(CUDA.compile(function)(x, step), function(x, step))


def test_more_than_two_billion_elements():
    x = torch.zeros(2**31 + 77, dtype=torch.uint8, device="cuda")
    x[-3] = 9
    where, shifted = CUDA.compile(lambda x: (x.argmax(), x + 1))(x)
    assert where.item() == len(x) - 3
    assert shifted[-4:].tolist() == [1, 10, 1, 1]


def test_deterministic_mode_leaves_scatters_to_aten():
    function = lambda x, i: x.new_zeros(4).index_put((i,), x, accumulate=True)
    torch.use_deterministic_algorithms(True)
    try:
        CUDA.check(
            function, torch.randn(9999), torch.randint(4, (9999,)), aten={"index_put"}, exact=True
        )
    finally:
        torch.use_deterministic_algorithms(False)


def test_forms_that_only_cuda_traces():
    def function(x, w, image):
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        normed = F.layer_norm(F.rms_norm(attended, (64,), w), (64,), w, w)
        return normed, F.batch_norm(image, None, None, w.float(), w.float(), training=True)

    make = lambda *shape: torch.randn(shape, dtype=torch.float16, requires_grad=True)
    args = make(2, 3, 32, 64), make(64), torch.randn(4, 64, 5, 5, requires_grad=True)
    compilations = CUDA.check(function, *args, aten=None, rtol=2e-2, atol=5e-2)
    assert all("attention" in name for each in compilations for name, _ in each.aten_calls)


def test_ragged_matmul_is_padded():
    make = lambda *shape: (torch.randn(shape) / 8).half().requires_grad_()
    compilations = CUDA.check(
        F.linear, make(1024, 512), make(2051, 512), aten={"mm"}, rtol=1e-2, atol=1e-2
    )
    assert all(each.launch_count for each in compilations)


def test_autotuning_spares_mutated_inputs_and_is_remembered(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    function = lambda x: x.add_(x.amax(1, keepdim=True))
    for expects_search in (True, False):
        torch.compiler.reset()
        x = random(500, 1000)
        want = function(x.clone())
        with loopfuse.record() as compilations:
            torch.compile(function, backend="loopfuse", mode="max-autotune")(x)
        assert compilations[0].launch_count == 1
        assert torch.equal(x, want)
        assert ("tuned" in capfd.readouterr().err) == expects_search


def test_deterministic_mode_tunes_no_reduction(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE_DIR", str(tmp_path))
    torch.use_deterministic_algorithms(True)
    try:
        CUDA.compile(lambda x: x.sum(1), autotune=True)(random(500, 1000))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "tuned" not in capfd.readouterr().err


@triton.jit
def _double(pointer, count: tl.constexpr):
    places = pointer + tl.arange(0, count)
    tl.store(places, tl.load(places) * 2)


def test_a_users_triton_kernel_between_generated_ones():
    def function(x):
        y = x.sin()
        _double[(1,)](y, 64)
        return y + 1

    x = torch.randn(64, device="cuda")
    torch.testing.assert_close(CUDA.compile(function)(x), function(x))
