"""The first seeds. ``python -m tests.fuzz`` runs as many as it is asked to."""

import pytest

from tests.fuzz.properties import KINDS, check

pytestmark = pytest.mark.large


@pytest.mark.parametrize("first", range(len(KINDS)), ids=[kind.__name__ for kind in KINDS])
def test_random_calls(device, first):
    outcomes = set()
    for seed in range(first, 60 * len(KINDS), len(KINDS)):
        print("seed", seed)
        outcomes.add(check(seed, device))
    assert {"valid", "refused"} <= outcomes
