"""A pytest run with simulated cards: which tests run on them, and what they must reach."""

import itertools
import random
import zlib

import pytest

from . import hardware
from .host_build import KernelCompiler
from .machine import Machine, units_of
from .plugin import CPU, TESTS


def _card_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("simulated_card")


def _sample(cases, count):
    """The same cases in every run."""
    return random.Random(0).sample(cases, min(count, len(cases)))


class Simulation:
    def __init__(self, config, cards, is_suite):
        self.config, self.cards, self.is_suite = config, cards, is_suite
        compiler = KernelCompiler(
            algorithms=(config.getoption("kernel_sources") or KernelCompiler.algorithms).resolve(),
            sanitize=config.getoption("sanitize_kernels"),
        )
        try:
            self.machine = Machine([card for card in cards if card != CPU], compiler)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self.unreached = []

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc):
        test, fixtures = metafunc.definition, set(metafunc.fixturenames)
        is_case = test.path.is_relative_to(TESTS / "ops") or test.get_closest_marker("tiny")
        if self.is_suite and not (is_case and {"device", "backend"} & fixtures):
            return
        if "machine" not in fixtures:  # or it chooses its own cards
            metafunc.parametrize("simulated_card", self.cards, indirect=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        def fits(item):
            needs_hardware = item.get_closest_marker("large") or item.get_closest_marker("gpu")
            return _card_of(item) in (None, CPU) or not needs_hardware

        items[:] = filter(fits, items)
        if self.is_suite and not self.config.getoption("thorough"):
            items[:] = filter(self._has_its_turn, items)
        if count := self.config.getoption("sample"):
            files = (list(cases) for _, cases in itertools.groupby(items, lambda item: item.path))
            items[:] = [case for cases in files for case in _sample(cases, count)]

    def _has_its_turn(self, item):
        """Every case is dealt one card, and an eighth of those that are not tiny get to run on it.

        Tiny cases also run on one card of each wave width, and the chunk scan's, which depend on
        the matrix units, on them all. Two files are about kernels that are NVIDIA's alone.
        """
        card, cards = _card_of(item), [card for card in self.cards if card != CPU]
        if card in (None, CPU):
            return True
        if item.path.name in ("test_scan_dense.py", "test_ssd_plans.py"):
            return card.startswith("sm_")
        turn, dealt = divmod(zlib.crc32(item.nodeid.replace(card, "").encode()), len(cards))
        if item.get_closest_marker("tiny"):
            is_chunk_scan = "ssd" in item.path.name or "chunk_scan" in item.name
            return card in (*cards[:2], cards[dealt]) or is_chunk_scan
        return card == cards[dealt] and turn % 8 == 0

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
            if card != CPU
            for unit in units_of(card)
            for name in unit.max_threads
            if name.startswith(prefix)
        }
        reached = {(name, hardware.wave_width(card)) for card, name in self.machine.reached}
        return sorted(shipped - reached)
