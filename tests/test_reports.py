"""`loopfuse.explain`, its three forms, and the commands around it."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import loopfuse
from bench.demo import Block
from loopfuse.cli import main
from loopfuse.compiler.refusal import Reason
from loopfuse.report.advice import FOR_REFUSALS
from tests import generator_sources

RMS_NORM = f"{generator_sources.__file__}:rms_norm", "-i", "bf16[B=64,256]", "-i", "bf16[256]"


def long_chain(x):
    for _ in range(80):
        x = x.sin() + x.sum(1, keepdim=True)
    return x


def shifted_in_place(x):
    x.copy_(x.roll(1, 0))


REFUSED = {
    Reason.CYCLE: lambda x: (y := x.exp()) + y.sort().values,
    Reason.SHAPES: lambda x: (y := x[0].exp(), x * y),
    Reason.REDUCTION_AXES: lambda x: (x.amax(0), x.amax(1)),
    Reason.OTHER_ELEMENT: lambda x: (y := x.exp(), y + y.flip(1)),
    Reason.UNFINISHED: lambda x: (x - x.mean(1, keepdim=True)).sum(0),
    Reason.OVERWRITE: shifted_in_place,
    Reason.FAULT: lambda x: x.add_(x.exp()[x[:, 0].long() * 0]),
    Reason.SCATTER: lambda x: x.index_add(0, torch.arange(300) // 2, x).exp(),
    Reason.SIZE: long_chain,
    Reason.BAG: lambda x: F.embedding_bag(torch.arange(90), x, torch.arange(9) * 9).softmax(1),
    Reason.PRODUCT: lambda x: (x @ x).softmax(1),
    Reason.OPERAND: lambda x: x[:, :1].exp().expand(-1, 300).contiguous().sin() @ x,
    Reason.LAYOUT: lambda x: x.softmax(1).T.contiguous(),
}


@pytest.mark.parametrize("reason", REFUSED, ids=lambda reason: reason.name)
def test_each_kind_of_refusal_is_explained(reason):
    report = loopfuse.explain(REFUSED[reason], torch.randn(300, 300))
    boundaries = report.graphs[0].boundaries
    found = [each for each in boundaries if each.kind == reason.name.lower()]
    assert found and found[0].reason in " ".join(str(report).split()), report
    assert found[0].line.file == __file__ and found[0].bytes > 0
    assert [each.bytes for each in boundaries] == sorted(
        (x.bytes for x in boundaries), reverse=True
    )


def test_every_refusal_has_a_program_and_advice():
    assert set(REFUSED) == set(FOR_REFUSALS) == set(Reason)


def test_the_summary():
    def function(x, weight):
        y = F.layer_norm(x, [64], weight).relu()
        torch._dynamo.graph_break()
        return torch.histc(y) + 1

    report = json.loads(loopfuse.explain(function, torch.randn(100, 64), torch.ones(64)).to_json())
    summary, tensor = report["summary"], 100 * 64 * 4
    assert (report["schema_version"], summary["operators"], summary["kernels"]) == (1, 4, 2)
    assert summary["eager_bytes"] - summary["bytes"] == 2 * tensor
    ((fallback,), (stop,)) = summary["fallbacks"], summary["graph_breaks"]
    assert "histc" in fallback["cause"] and stop["line"] == function.__code__.co_firstlineno + 2
    assert list(summary["compile_seconds"]) == [
        "tracing",
        "lowering",
        "fusion",
        "scheduling",
        "building",
    ]


def test_explaining_leaves_everything_as_it_was():
    model = nn.Sequential(nn.Linear(30, 30), nn.BatchNorm1d(30), nn.Dropout())
    counter, x = torch.zeros(3), torch.randn(20, 30)

    def function(x):
        counter.add_(1)
        return model(x.mul_(2))

    watched = [x, counter, *model.state_dict().values()]
    before = [each.clone() for each in (*watched, torch.get_rng_state())]
    versions = [each._version for each in watched]
    report = loopfuse.explain(function, x, profile=True)
    assert all(map(torch.equal, before, (*watched, torch.get_rng_state())))
    assert versions == [each._version for each in watched] and model[0].weight.grad is None
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    kernels = [step for graph in report.graphs for step in graph.steps if step.kind == "kernel"]
    assert all(step.label_microseconds > 0 for step in kernels)
    alone = [step for step in kernels if step.label_step_count == 1]
    assert alone and all(step.microseconds > 0 < step.share_of_memory_speed for step in alone)


def test_reports_of_an_unchanged_program(tmp_path, monkeypatch):
    def run(*sizes):
        compiled = torch.compile(lambda x: x.sin().sum(), backend="loopfuse")
        for size in sizes:
            compiled(torch.randn(size, requires_grad=True)).backward()
        torch.compiler.reset()

    run(10)  # fills the cache
    monkeypatch.setenv("LOOPFUSE_REPORT", str(tmp_path / "my reports"))
    run(10, 20)
    paths = sorted(
        (tmp_path / "my reports").glob("*.json"), key=lambda p: int(p.name.split("-")[2])
    )
    reports = [json.loads(path.read_text()) for path in paths]
    assert [each["graphs"][0]["kind"] for each in reports] == ["forward", "backward"] * 2
    assert "size mismatch" in reports[2]["summary"]["recompiles"][0]["cause"]
    assert all(path.with_suffix(".html").exists() for path in paths)


def test_kernels_appear_in_the_profiler():
    compiled = torch.compile(lambda x: x.softmax(1).cumsum(0), backend="loopfuse")
    compiled(x := torch.randn(50, 50))
    with torch.profiler.profile() as profiler:
        compiled(x)
    names = [event.name for event in profiler.events() if event.name.startswith("loopfuse_")]
    assert len(names) == 2 and "softmax" in names[0] and "cumsum" in names[1]


def test_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "1 kernel out" in run("explain", *RMS_NORM, "--code")
    assert "tl.load" in run("explain", *RMS_NORM, "--code", "--target", "triton")
    training = json.loads(run("explain", *RMS_NORM, "--backward", "--format", "json"))
    assert len(training["graphs"]) == 2
    run("explain", *RMS_NORM, "-o", tmp_path / "new" / "page.html")
    assert (tmp_path / "new" / "page.html").read_text().startswith("<!doctype html>")
    checks = run("doctor")
    assert all(x in checks for x in ("compiler", "vector unit", "OpenMP", "Triton", "GPU", "cache"))


@pytest.mark.parametrize("rival_fails", [False, True])
def test_bench_times_whatever_compiles(rival_fails, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("cannot find -ltorch")

    if rival_fails:
        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", fail)
    elif " " in torch.__file__ and torch.__version__ < (2, 12):
        pytest.skip("Inductor cannot link against a PyTorch whose path has a space")
    result = CliRunner().invoke(main, ["bench", "torch.relu", "-i", "f32[9]"])
    assert result.exit_code == 0, result.output
    timed = [line.split()[0] for line in result.stdout.splitlines() if "e+00" in line]
    assert timed == ["eager", *["inductor"] * (not rival_fails), "loopfuse"]
    assert ("Inductor could not compile it: cannot find" in result.stderr) == rival_fails


def test_doctor_says_how_to_mend_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = CliRunner().invoke(main, ["doctor"])
    assert (
        result.exit_code == 1
        and "FAIL" in result.output
        and "Install g++" in " ".join(result.output.split())
    )


def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs Chromium")
    model = nn.Sequential(*(Block(64, 4) for _ in range(6))).eval().requires_grad_(False)

    def function(x):
        return model(x).sin()  # </pre></script><script>document.title = "broken"</script>

    function.__name__ = "<img src=x onerror=document.title='broken'>"
    report = loopfuse.explain(function, torch.randn(2, 30, 64))
    (tmp_path / "page.html").write_text(report.to_html(), encoding="utf-8")
    assert "<script" not in report._repr_html_()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, seen = browser.new_page(viewport={"width": 1500, "height": 900}), []
        page.on("pageerror", lambda error: seen.append(error))
        page.on("request", lambda request: seen.append(request.url))
        page.goto(url := (tmp_path / "page.html").as_uri())
        assert seen == [url] and page.title().startswith("<img")
        assert page.inner_text("#kernels") == str(report.summary.kernels)
        assert page.locator(".step").count() < report.summary.kernels / 2
        assert page.locator(".layer").count() >= 1
        page.locator("#source .line", has_text="model(x).sin()").click()
        assert "lf::sin" in page.locator("article:visible .code").inner_text()
        page.locator("#boundaries button").first.click()
        assert page.locator(".step.chosen").count() == page.locator("article:visible").count() == 1
        browser.close()


def test_a_lookup_costs_only_the_rows_that_it_reads():
    table = nn.Embedding(4000, 576)
    layers = nn.Sequential(nn.RMSNorm(576), nn.Linear(576, 576), nn.GELU(), nn.Linear(576, 576))
    with torch.no_grad():
        report = loopfuse.explain(lambda ids: (x := table(ids)) + layers(x), torch.tensor([[3]]))
        selection = loopfuse.explain(lambda x: x[0].sort().values, table.weight)
    costs = [boundary.bytes for boundary in report.graphs[0].boundaries]
    assert costs and max(costs) <= 2 * 576 * 4
    assert selection.summary.bytes == 576 * (4 + 4 + 8)


def test_only_calls_of_equal_sizes_fold():
    def sort_each(*tensors):
        return [x.sort().values for x in tensors]

    for shapes, repeat_count in ([(4, 6), (6, 4), (9,)], 0), ([(4, 6)] * 3, 1):
        report = loopfuse.explain(sort_each, *map(torch.randn, shapes))
        assert len(report.graphs[0].repeats) == repeat_count
        assert "f32[4, 6]" in report.to_text()


def test_kernels_that_start_together_have_no_time_of_their_own():
    tensors = [torch.randn(size) for size in (100, 2000)]
    report = loopfuse.explain(lambda x, y: (x.sin(), y + 1), *tensors, profile=True)
    first, second = report.graphs[0].steps
    assert first.microseconds is second.microseconds is first.share_of_memory_speed is None
    assert first.label_microseconds == second.label_microseconds > 0
    assert "for 2 kernels together" in report.to_text()
