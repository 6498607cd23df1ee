"""What is released installs with no C or C++ compiler, and is whole."""

import re
import shutil
import subprocess
import sys

import pytest

from tools import release


@pytest.mark.skipif(not shutil.which("cargo"), reason="maturin needs cargo")
def test_the_sdist_has_the_package_and_the_kernel_sources(tmp_path):
    pytest.importorskip("maturin")
    command = [sys.executable, "-m", "maturin", "sdist", "--out", tmp_path]
    subprocess.run(command, cwd=release.ROOT, check=True)
    (sdist,) = tmp_path.iterdir()
    assert release.sdist_faults(sdist) == []


def test_no_crate_compiles_c_or_cpp():
    crates = re.findall(r'^name = "(.*)"', (release.ROOT / "Cargo.lock").read_text(), re.M)
    assert "pyo3" in crates
    assert {"cc", "cmake", "bindgen", "pkg-config"}.isdisjoint(crates)
    assert not (release.ROOT / "build.rs").exists()


def test_a_wheel_with_a_file_too_few_or_too_many_is_refused():
    whole = release.package_files() | {"anymamba/_core.abi3.so", "anymamba-1.dist-info/RECORD"}
    assert release.wheel_faults(whole) == []
    assert release.wheel_faults(whole - {"anymamba_dropin.pth"})
    assert release.wheel_faults(whole | {"mamba_ssm/__init__.py"})
