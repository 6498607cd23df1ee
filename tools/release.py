"""Builds this machine's wheel and the sdist into dist/, and checks what they hold.

The wheel is built from the sdist, which proves the sdist whole. On Linux it is linked by zig
against glibc 2.17, so it is a manylinux2014 wheel whatever built it.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / "python"

_SHIPPED_SUFFIXES = (".py", ".pyi", ".typed", ".pth", ".xz")


def package_files() -> set[str]:
    """What a wheel must hold, beside the extension and its metadata."""
    paths = (path for path in PYTHON.rglob("*") if path.suffix in _SHIPPED_SUFFIXES)
    return {path.relative_to(PYTHON).as_posix() for path in paths}


def wheel_faults(names: Collection[str]) -> list[str]:
    faults = [f"the wheel lacks {name}" for name in sorted(package_files() - set(names))]
    if not any(name.startswith("anymamba/_kernels/") for name in names):
        faults.append("the wheel has no kernel packs; run: python -m tools.kernels pack")
    others = [name for name in set(names) - package_files() if ".dist-info/" not in name]
    if [name.split(".")[0] for name in others] != ["anymamba/_core"]:
        faults.append(f"the wheel should have the extension and no other file, but has {others}")
    return faults


def sdist_faults(sdist: Path) -> list[str]:
    """It must hold the package and the packs' sources, and nothing that was built here."""
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    kernel_sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("kernels-*/**/*.h")}
    needed = {f"python/{name}" for name in package_files()} | kernel_sources
    needed |= {"Cargo.lock", "LICENSE", "README.md", "tools/kernels/__main__.py"}
    built = [name for name in names if name.endswith((".so", ".pyd", ".pyc", ".hsaco", ".cubin"))]
    lacking = [f"the sdist lacks {name}" for name in sorted(needed - names)]
    return lacking + [f"the sdist has {name}, which is built" for name in sorted(built)]


def _build(folder: Path) -> None:
    command = [sys.executable, "-m", "maturin", "build", "--release", "--locked", "--sdist"]
    if sys.platform == "linux":
        command += ["--zig", "--compatibility", "manylinux2014"]
    if subprocess.run([*command, "--out", str(folder)], cwd=ROOT, check=False).returncode != 0:
        sys.exit("maturin failed; its tools come from: pip install --group release")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    # Only files that pass reach the output folder.
    with tempfile.TemporaryDirectory(dir=output) as name:
        folder = Path(name).resolve()
        _build(folder)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        with zipfile.ZipFile(wheel) as archive:
            faults = wheel_faults(archive.namelist()) + sdist_faults(sdist)
        if faults:
            sys.exit("\n".join(faults))
        for file in (wheel, sdist):
            print(file.replace(output / file.name))


if __name__ == "__main__":
    main()
