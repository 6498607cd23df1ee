"""One test run exercises one back end: ``--device`` and ``ANYMAMBA_HOST_BACKEND`` choose it."""

import zlib

import pytest
import torch

from anymamba import _core
from tests.support.tensors import poison_new_tensors

pytest_plugins = ["tests.simulator.plugin"]


def pytest_addoption(parser):
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", default=best, help="the torch device of the operator cases")
    parser.addoption("--thorough", action="store_true", help="slow cases, Inductor, every card")


def _backend(config):
    if config.getoption("device") != "cpu":
        return "hip" if torch.version.hip else "cuda"
    return _core.host_backend()


def pytest_runtest_setup(item):
    on_host = item.config.getoption("device") == "cpu"
    if item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")
    if item.get_closest_marker("gpu") and on_host:
        pytest.skip("needs a GPU that torch supports")
    if item.get_closest_marker("large") and on_host and _backend(item.config) != "cpu":
        pytest.skip("too large to stage")


@pytest.fixture
def device(request):
    """Where a case puts its tensors."""
    return torch.device(request.config.getoption("device"))


@pytest.fixture
def backend(request):
    """What computes on them: "cpu", "cuda" or "hip"."""
    return _backend(request.config)


@pytest.fixture
def scan_kernels(request):
    """On a GPU, sends selective scans to the "lean" kernels if they fit, or to the "other" ones."""
    _core.prefer_lean_scan(request.param == "lean")
    yield
    _core.prefer_lean_scan(None)


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(request):
    """Each test has its own seed, and ``torch.empty`` gives NaN, so an unwritten output shows."""
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
    with poison_new_tensors(True):
        yield
