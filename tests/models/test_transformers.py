"""transformers' own models, on our operators and on its torch fallback."""

import functools
import importlib
import importlib.util
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

import anymamba
from tests.models.families import FAMILIES, build, entered, generate, gradients
from tests.support.accuracy import assert_near

pytestmark = pytest.mark.large


@functools.cache
def model_files(family):
    """The family's model file, and a second copy loaded as if our packages were not installed."""
    anymamba.activate()
    ours = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    spec = importlib.util.spec_from_file_location(f"{ours.__name__}_fallback", ours.__file__)
    fallback = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for package in ("mamba_ssm", "causal_conv1d"):
            patch.setitem(sys.modules, package, None)
        spec.loader.exec_module(fallback)
    return ours, fallback


def compare(family, device, run, limit):
    """Returns the functions of ours that ``run`` entered."""
    ours, fallback = (build(file, family) for file in model_files(family))
    with entered() as callers:
        expected = run(fallback)
        assert not callers
        results = run(ours.to(device))
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert_near(result, expected[name], name, limit)
    return callers


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_cached_decode(device, family):
    assert compare(family, device, generate, 1e-5) == FAMILIES[family][1]


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(device, family):
    # In training mode only, 5.17's fallback ignores Mamba2's norm groups, and normalises
    # FalconMamba's dt before its projection.
    mended = Version(version("transformers")) >= Version("5.27.1")
    training = mended or family not in ("mamba2", "falcon_mamba")
    assert compare(family, device, functools.partial(gradients, training=training), 1e-4)
