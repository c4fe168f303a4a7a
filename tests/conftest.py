import gc
import os
import zlib

# Several test processes share the cores, and spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from tests.harness import Target, leave_if_the_gpu_is_lost
from tests.memory_checks import guard_pages


def pytest_addoption(parser):
    default = "cpp,triton" + ",cuda" * torch.cuda.is_available()
    parser.addoption("--quick", action="store_true", help="halve the tests that have many cases")
    parser.addoption("--programs", type=int, default=40, help="how many programs to generate")
    parser.addoption("--first-seed", type=int, default=0, help="there is one for 250 programs")
    parser.addoption("--shrink", action="store_true", help="make a failing program smaller")
    parser.addoption("--guard-pages", action="store_true", help="see tests/memory_checks.py")
    parser.addoption("--targets", default=default, help="of cpp, triton (interpreted) and cuda")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("targets").split(",")
    allowed = {"target": chosen, "triton_target": [name for name in chosen if name != "cpp"]}
    for fixture, names in allowed.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [pytest.param(Target(name), id=name) for name in names])


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        many = (item for item in items if item.get_closest_marker("many_cases"))
        dropped = {item for item in many if zlib.crc32(item.name.encode()) % 2}
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    # Scanning PyTorch's own objects for garbage again and again took an eighth of the time.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    if "LOOPFUSE_CACHE_DIR" not in os.environ:
        os.environ["LOOPFUSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def fresh_state(request, monkeypatch):
    if request.config.getoption("guard_pages"):
        guard_pages(monkeypatch)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torch.compiler.reset()
    yield
    if "PYTEST_XDIST_WORKER" in os.environ:
        leave_if_the_gpu_is_lost()
