"""Runs tests on simulated GPUs.

With `--simulate CARDS`, every selected test runs once on each card. A run of the whole suite on
a machine with no GPU adds `SUITE_CARDS` for the operator cases, and must reach every instance.
"""

import os
import platform
import shutil
from pathlib import Path

import pytest
import torch

SUITE_CARDS = ["gfx942", "gfx1100", "gfx908", "gfx1030", "gfx1201", "gfx701", "sm_90"]

IS_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")
TESTS = Path(__file__).parents[1]
CPU = "cpu"


def pytest_addoption(parser):
    group = parser.getgroup("simulator")
    group.addoption(
        "--simulate",
        metavar="CARDS",
        help="run the selected tests on these simulated cards, such as gfx942,gfx1100,sm_90; "
        '"all" is those of the whole suite, and "cpu" is no simulation',
    )
    group.addoption(
        "--reach",
        metavar="PREFIX",
        help="fail unless the run launches every kernel instance whose name starts with PREFIX",
    )
    group.addoption(
        "--sanitize-kernels",
        action="store_true",
        help="compile kernels with AddressSanitizer, whose library must be in LD_PRELOAD",
    )
    group.addoption("--sample", type=int, metavar="N", help="simulate only N cases of each file")
    group.addoption("--kernel-sources", type=Path, help="a folder to use for kernels-common")


def pytest_configure(config):
    chosen = config.getoption("simulate")
    is_suite = chosen is None and _is_whole_suite(config) and _has_only_a_cpu(config)
    is_suite = is_suite and IS_SUPPORTED
    if is_suite:
        cards = [CPU, *SUITE_CARDS]
    else:
        cards = SUITE_CARDS if chosen == "all" else (chosen or CPU).split(",")
    if cards == [CPU]:
        return
    if not IS_SUPPORTED or shutil.which("g++") is None:
        needs = "the simulator needs Linux on x86-64 and g++ 12 or later"
        raise pytest.UsageError(f"{needs}; pass --simulate cpu to go without it")
    if config.getoption("device") != "cpu":
        raise pytest.UsageError("--simulate stages host tensors, so it needs --device cpu")
    # Only now, as it needs the kernel builder, which a test run on hardware does not.
    from .simulation import Simulation

    config.pluginmanager.register(Simulation(config, cards, is_suite), "simulation")


@pytest.fixture
def machine(request):
    """The simulated GPUs."""
    simulation = request.config.pluginmanager.get_plugin("simulation")
    if simulation is None:
        pytest.skip("needs --simulate, or the whole suite on a machine with no GPU")
    return simulation.machine


@pytest.fixture(autouse=True)
def simulated_card(request):
    """The card that computes on host tensors during this test, or None."""
    card = getattr(request, "param", CPU)
    if card == CPU:
        yield None
    else:
        with request.getfixturevalue("machine").computing_on(card):
            yield card


def _is_whole_suite(config):
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return any(TESTS.is_relative_to(path) for path in paths)


def _has_only_a_cpu(config):
    """A real HIP runtime in the process would be found in place of the double."""
    staged = os.environ.get("ANYMAMBA_HOST_BACKEND", "") not in ("", "cpu")
    return config.getoption("device") == "cpu" and not staged and not torch.version.hip
