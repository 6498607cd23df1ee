"""docs/hardware.md claims no more than is so for the packs that ship."""

import re
from pathlib import Path

import pytest

from tests.simulator.plugin import SUITE_CARDS
from tools.kernels.report import code_hash
from tools.kernels.sources import targets

PAGE = Path(__file__).parents[2] / "docs" / "hardware.md"
ROW = re.compile(r"^\| `((?:gfx|sm_|compute_)\w+)` \|[^|]*\| ([^|]*) \| ?`?(\w*)`? ?\|$", re.M)
ROWS = ROW.findall(PAGE.read_text())


def test_each_target_has_one_row():
    assert [name for name, _, _ in ROWS] == list(targets())


@pytest.mark.parametrize(("name", "evidence", "recorded"), ROWS, ids=[row[0] for row in ROWS])
def test_a_row_holds_for_the_shipped_code(name, evidence, recorded):
    assert evidence in ("run on hardware", "emulated", "simulated", "compiled")
    if evidence == "emulated":
        advice = "run the emulator again, or lower the row"
        assert recorded == code_hash(targets()[name]), f"other code was emulated: {advice}"
    if evidence == "simulated":
        assert name in SUITE_CARDS
