"""The operator cases themselves, run again in a child process on other builds of the kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from tools.kernels.sources import ROOT

from .host_build import gxx

pytestmark = pytest.mark.usefixtures("machine")


def run_cases(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=line", "-rf"]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"COLUMNS": "300"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return result.returncode, result.stdout


def mutant(folder, header, old, new):
    """The options that run the kernels with the first ``old`` in ``header`` replaced."""
    path = shutil.copytree(ROOT / "kernels-common", folder / "mutant") / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return "--kernel-sources", folder / "mutant"


def under_address_sanitizer(*arguments):
    # Python leaks by design. The sanitizer must find the C++ runtime's throw as it starts.
    libraries = (gxx(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    return run_cases("--sanitize-kernels", "--capture=no", *arguments, **environment)


LINEAR = "tests/ops/test_skinny_linear.py::test_any_depth_in_whole_pieces"


def test_a_hard_coded_32_in_a_reduction_fails_in_wave64_alone(tmp_path):
    sources = mutant(tmp_path, "math.h", "STRIDE < WIDTH", "STRIDE < min(WIDTH, 32)")
    status, output = run_cases("--simulate", "gfx942,gfx1100", *sources, LINEAR)
    failed = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert failed, output
    assert all("gfx942" in line and "AssertionError" in line for line in failed), output


def test_a_removed_barrier_fails(tmp_path):
    sources = mutant(tmp_path, "skinny_linear/skinny_linear.h", " barrier();", "")
    status, output = run_cases("--simulate", "gfx942", *sources, LINEAR)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert "data race" in output


def test_capture_is_refused_under_hip_5_2():
    arguments = ("--simulate", "gfx908", "tests/test_hip_device.py", "-k", "refuses_capture")
    status, output = run_cases(*arguments, AM_SIM_HIP_VERSION="50221153")
    assert status == pytest.ExitCode.OK, output
    assert "2 passed" in output


def test_an_instance_that_no_case_launches_fails():
    status, output = run_cases("--simulate", "gfx942", "--reach", "skinny_linear", LINEAR)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert "no test launched skinny_linear" in output
    assert " failed" not in output


@pytest.mark.parametrize(
    ("cards", "sample"),
    [("gfx942", 1), pytest.param("gfx942,gfx1100,sm_90", 1000, marks=pytest.mark.thorough)],
    ids=["one", "all"],
)
def test_each_operators_tiny_cases_are_clean_under_address_sanitizer(cards, sample):
    options = ("--simulate", cards, "-m", "tiny", "--sample", sample)
    status, output = under_address_sanitizer(*options, "tests/ops")
    assert status == pytest.ExitCode.OK, output


def test_address_sanitizer_sees_an_overrun_of_a_lanes_registers(tmp_path):
    sources = mutant(tmp_path, "view.h", "i < COUNT / 2; ++i", "i <= COUNT / 2; ++i")
    status, output = under_address_sanitizer("--simulate", "gfx942", *sources, LINEAR)
    assert status != pytest.ExitCode.OK
    assert "AddressSanitizer: stack-buffer-overflow" in output
