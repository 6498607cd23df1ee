"""The ``anymamba`` command."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import anymamba
from anymamba import _core, _native
from anymamba._cli import main, packs
from tests.support.tensors import poison_new_tensors

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def _as_a_user_runs_it():
    with poison_new_tensors(False):
        yield


@pytest.fixture
def launched(monkeypatch):
    """The native operators that ran. ``launched.spoil`` names one whose outputs turn out wrong."""
    import anymamba._torch as door

    class Launched(set):
        spoil = None

    names, run = Launched(), _core.run

    def record(operator, caller, arguments, dispatched):
        names.add(operator)
        is_done = run(operator, caller, arguments, dispatched)
        for _, tensor in door._written(operator, arguments) if operator == names.spoil else ():
            tensor.view(-1)[-1:] += 10
        return is_done

    monkeypatch.setattr(_core, "run", record)
    monkeypatch.setattr(_core, "run_into_new", lambda *_: None)
    return names


def test_the_demo(capsys, backend):
    assert main(["demo", "--seqlen", "16", "--backend", backend]) == 0
    out = capsys.readouterr().out
    assert f"Device: {backend}" in out
    assert (out.count("ok, worst"), out.count("speed-up")) == (2, 4)


def test_the_demo_fails_on_a_wrong_result(capsys, launched):
    launched.spoil = "scan_forward"
    assert main(["demo", "--seqlen", "16", "--backend", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_selftest_covers_every_operator(capsys, launched, backend):
    assert main(["selftest", "--backend", backend]) == 0
    assert re.search(r"result: +passed: (\d+) of \1 cases", capsys.readouterr().out)
    assert launched == {name for name, _ in _core.operators()}


def test_the_selftest_reports_a_wrong_gradient(capsys, launched):
    launched.spoil = "ssd_backward"
    assert main(["selftest", "--backend", "cpu"]) == 1
    assert "failure:   mamba_chunk_scan_combined" in capsys.readouterr().out


def run_alone(*arguments):
    """In a process that has loaded no simulated runtime."""
    command = [sys.executable, "-m", "anymamba", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_back_end_that_is_absent():
    absent = "cuda" if torch.version.hip else "hip"
    result = run_alone("selftest", "--backend", absent)
    assert result.returncode == 1
    assert f"anymamba selftest: the {absent} back end is absent" in result.stderr


def test_bench_writes_json_and_markdown(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("anymamba._cli.bench._SECONDS_PER_TIMING", 1e-3)
    sizes = ["bench", "--batch", "1", "--seqlen", "8"]
    assert main([*sizes, "-o", str(tmp_path / "report.json")]) == 0
    rows = json.loads((tmp_path / "report.json").read_text())["results"]
    assert len(rows) == 15
    assert all(set(row["seconds"]) >= {"anymamba", "torch"} for row in rows)
    assert "[9/9]" in capsys.readouterr().err

    assert main([*sizes, "--operator", "rms_norm_fn"]) == 0
    assert capsys.readouterr().out.count("| rms_norm_fn |") == 2
    assert main([*sizes, "-o", str(tmp_path / "absent" / "report.md")]) == 1
    assert "report.md" in capsys.readouterr().err


def test_the_doctor():
    result = run_alone("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["problems"]) == (0, [])
    assert report["versions"]["anymamba"] == anymamba.__version__
    assert {found["owner"] for found in report["names"].values()} == {"anymamba"}


def test_kernels_are_extracted_as_plain_files(capsys, tmp_path):
    assert main(["kernels", "--target", "gfx942", "--extract", str(tmp_path)]) == 0
    files = {path.name: path.read_bytes() for path in (tmp_path / "gfx942").iterdir()}
    assert set(files) == {f"{unit}.hsaco" for unit, _, _ in _core.kernel_units("gfx942")}
    assert all(image.startswith(b"\x7fELF") for image in files.values())
    assert packs.digest(files) in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:200] + b"?" * 9 + data[209:], bytes],
    ids=["cut short", "altered", "missing"],
)
def test_a_damaged_pack_is_named(capsys, tmp_path, monkeypatch, damage):
    target = packs.targets()["gfx942"]
    names = list(packs.pack_names(target).values())
    for name in names:
        shutil.copy(_native.PACK_DIR / name, tmp_path)
    pack = tmp_path / names[0]
    pack.write_bytes(damage(pack.read_bytes()))
    if damage is bytes:
        pack.unlink()
    monkeypatch.setattr(_native, "PACK_DIR", tmp_path)
    monkeypatch.setattr(packs, "targets", lambda: {"gfx942": target})
    assert (main(["kernels"]), main(["doctor"])) == (1, 1)
    assert all(f"{pack} is damaged or missing" in text for text in capsys.readouterr())
