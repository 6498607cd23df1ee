"""Runs tests on simulated GPUs.

With `--simulate CARDS`, every selected test runs once on each card. A run of the whole suite on
a machine with no GPU adds `SUITE_CARDS` for the operator cases, and must reach every instance.
"""

import os
from pathlib import Path

import pytest
import torch

from . import hardware
from .host_build import KernelCompiler, unsupported
from .machine import Machine, units_of

SUITE_CARDS = ["gfx942", "gfx1100", "gfx908", "gfx1030", "gfx1201", "gfx701", "sm_90"]

_TESTS = Path(__file__).parents[1]
_FIXTURE = "simulated_card"
_CPU = "cpu"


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
    group.addoption("--kernel-sources", type=Path, help="a folder to use for kernels-common")


def pytest_configure(config):
    chosen = config.getoption("simulate")
    is_suite = chosen is None and _is_whole_suite(config) and _has_only_a_cpu(config)
    if is_suite:
        cards = [_CPU, *SUITE_CARDS]
    else:
        cards = SUITE_CARDS if chosen == "all" else (chosen or _CPU).split(",")
    if cards == [_CPU]:
        return
    if reason := unsupported():
        raise pytest.UsageError(f"{reason}; pass --simulate cpu to go without it")
    if config.getoption("device") != "cpu":
        raise pytest.UsageError("--simulate stages host tensors, so it needs --device cpu")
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
    card = getattr(request, "param", _CPU)
    if card == _CPU:
        yield None
    else:
        with request.getfixturevalue("machine").computing_on(card):
            yield card


def _is_whole_suite(config):
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return any(_TESTS.is_relative_to(path) for path in paths)


def _has_only_a_cpu(config):
    """A real HIP runtime in the process would be found in place of the double."""
    staged = os.environ.get("ANYMAMBA_HOST_BACKEND", "") not in ("", "cpu")
    return config.getoption("device") == "cpu" and not staged and not torch.version.hip


def _card_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get(_FIXTURE)


class Simulation:
    def __init__(self, config, cards, is_suite):
        self.config, self.cards, self.is_suite = config, cards, is_suite
        compiler = KernelCompiler(
            algorithms=(config.getoption("kernel_sources") or KernelCompiler.algorithms).resolve(),
            sanitize=config.getoption("sanitize_kernels"),
        )
        try:
            self.machine = Machine([card for card in cards if card != _CPU], compiler)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self.unreached = []

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc):
        test, fixtures = metafunc.definition, set(metafunc.fixturenames)
        is_case = test.path.is_relative_to(_TESTS / "ops") or test.get_closest_marker("tiny")
        if not self.is_suite or (is_case and {"device", "backend"} & fixtures):
            metafunc.parametrize(_FIXTURE, self.cards, indirect=True)

    def pytest_collection_modifyitems(self, items):
        def fits(item):
            needs_hardware = item.get_closest_marker("large") or item.get_closest_marker("gpu")
            return _card_of(item) in (None, _CPU) or not needs_hardware

        items[:] = filter(fits, items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.machine.reached.update(
            map(tuple, getattr(node, "workeroutput", {}).get("reached", []))
        )

    def pytest_sessionfinish(self, session):
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["reached"] = sorted(self.machine.reached)
            return
        prefix = self._prefix_to_reach()
        if prefix is not None and session.exitstatus == pytest.ExitCode.OK:
            self.unreached = self._find_unreached(prefix)
            if self.unreached:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        names = {name for _, name in self.machine.reached}
        terminalreporter.write_line(f"the simulator launched {len(names)} kernel instances")
        for name, wave in self.unreached:
            terminalreporter.write_line(f"FAILED: no test launched {name} in wave{wave}", red=True)

    def _prefix_to_reach(self):
        options = self.config.option
        narrowing = (
            "keyword",
            "markexpr",
            "deselect",
            "ignore",
            "ignore_glob",
            "lf",
            "collectonly",
        )
        is_complete = self.is_suite and not any(getattr(options, name, None) for name in narrowing)
        return "" if is_complete and options.reach is None else options.reach

    def _find_unreached(self, prefix):
        """Each instance must have run at each wave width that it ships in."""
        shipped = {
            (name, hardware.wave_width(card))
            for card in self.cards
            if card != _CPU
            for unit in units_of(card)
            for name in unit.max_threads
            if name.startswith(prefix)
        }
        reached = {(name, hardware.wave_width(card)) for card, name in self.machine.reached}
        return sorted(shipped - reached)
