"""Upstream's import names, ``activate()`` and the metadata command."""

import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
import textwrap
from importlib.metadata import distributions
from pathlib import Path

import pytest

import anymamba
from anymamba._cli import main, metadata

pytestmark = pytest.mark.large

DROPIN = Path(anymamba.__file__).parent / "_dropin"
NAMES = ["mamba_ssm", "causal_conv1d", "selective_scan_cuda", "causal_conv1d_cuda"]


def run(script, *folders):
    """Runs ``script`` in a new interpreter, with ``folders`` ahead of everything installed."""
    path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(script)]
    env = os.environ | {"PYTHONPATH": path}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def upstream(tmp_path):
    return write(tmp_path, {f"{name}/__init__.py": "UPSTREAM = True" for name in NAMES})


def test_every_module_imports_and_has_the_names_it_lists():
    found = [module.name for module in pkgutil.walk_packages([str(DROPIN)])]
    assert set(NAMES) < set(found)
    for name in found:
        module = importlib.import_module(name)
        assert Path(module.__file__).resolve().is_relative_to(DROPIN.resolve())
        assert all(hasattr(module, item) for item in getattr(module, "__all__", ())), name


def test_versions_are_upstreams_and_signatures_are_visible():
    import causal_conv1d
    import mamba_ssm

    assert (mamba_ssm.__version__, causal_conv1d.__version__) == ("2.3.2.post1", "1.7.0")
    scan = mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined
    assert scan is mamba_ssm.mamba_chunk_scan_combined is anymamba.mamba_chunk_scan_combined
    assert list(inspect.signature(scan).parameters)[:6] == ["x", "dt", "A", "B", "C", "chunk_size"]
    assert not hasattr(mamba_ssm, "no_such_name")
    with pytest.raises(NotImplementedError, match="Mamba-3"):
        mamba_ssm.Mamba3(16)


def test_importing_loads_nothing_slow():
    run(f"""
        import sys, torch
        before = set(sys.modules)
        import {", ".join(NAMES)}
        from mamba_ssm import *
        added = set(sys.modules) - before
        slow = {{"torch._dynamo", "sympy", "triton", "transformers", "huggingface_hub"}}
        assert not added & slow, added & slow
    """)


def test_upstream_wins_until_activate(upstream):
    script = f"""
        import sys, anymamba, mamba_ssm
        assert mamba_ssm.UPSTREAM
        path = list(sys.path)
        try:
            anymamba.activate()
        except RuntimeError as error:
            assert "Call activate() earlier" in str(error) and sys.path == path
        else:
            raise SystemExit("activate() accepted a process that had imported upstream")
        del sys.modules["mamba_ssm"]
        anymamba.activate()
        import {", ".join(NAMES[:2])}
        assert not hasattr(mamba_ssm, "UPSTREAM") and not hasattr(causal_conv1d, "UPSTREAM")
        path = list(sys.path)
        anymamba.activate()
        assert sys.path == path
    """
    run(script, upstream)


def test_activate_needs_no_path_file():
    run("""
        import importlib.util, sys, anymamba
        sys.path[:] = [entry for entry in sys.path if not entry.endswith("_dropin")]
        assert importlib.util.find_spec("mamba_ssm") is None
        anymamba.activate()
        import mamba_ssm
    """)


@pytest.mark.parametrize("first", ["", "import transformers.integrations.hub_kernels"])
def test_activate_opens_the_cpu_path_of_transformers(tmp_path, first):
    devices = dict.fromkeys(["mamba_ssm", "causal_conv1d", "fla"], ("cuda",))
    files = {
        "transformers/__init__.py": "",
        "transformers/integrations/__init__.py": "",
        "transformers/integrations/hub_kernels.py": f"_PACKAGE_SUPPORTED_DEVICES = {devices}",
    }
    script = f"""
        {first}
        import anymamba
        anymamba.activate()
        from transformers.integrations.hub_kernels import _PACKAGE_SUPPORTED_DEVICES as devices
        assert list(devices) == ["fla"], devices
    """
    run(script, write(tmp_path, files))


@pytest.fixture
def registered(tmp_path, monkeypatch):
    """Points the metadata command at an empty folder, and reads that as pip would."""
    monkeypatch.setattr(metadata, "DROPIN_FOLDER", tmp_path)
    return lambda: sorted((d.name, d.version) for d in distributions(path=[str(tmp_path)]))


def test_metadata_is_added_replaced_and_removed(registered, tmp_path, capsys):
    assert main(["metadata", "add"]) == 0
    assert registered() == [("causal_conv1d", "1.7.0"), ("mamba_ssm", "2.3.2.post1")]
    # Should pip replace one of them, it must remove nothing else.
    for distribution in distributions(path=[str(tmp_path)]):
        assert all(file.parts[0].endswith(".dist-info") for file in distribution.files)
    assert main(["metadata", "add", "--mamba-ssm", "2.2.4"]) == 0
    assert registered() == [("causal_conv1d", "1.7.0"), ("mamba_ssm", "2.2.4")]
    capsys.readouterr()
    assert main(["metadata"]) == 0
    assert "mamba-ssm 2.2.4" in capsys.readouterr().out
    assert main(["metadata", "remove"]) == main(["metadata", "remove"]) == 0
    assert not list(tmp_path.iterdir())


def test_a_bad_version_changes_nothing(registered, capsys):
    main(["metadata", "add"])
    with pytest.raises(SystemExit):
        main(["metadata", "add", "--causal-conv1d", "latest"])
    assert "a version such as" in capsys.readouterr().err
    assert len(registered()) == 2
