"""Figures for docs/hardware.md: ``python -m tools.kernels.report [AMD TARGET ...]``."""

from __future__ import annotations

import re
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path

from anymamba._cli.packs import digest

from . import packs
from .build import build
from .sources import Target, Unit, targets, units


def code_hash(target: Target, folder: Path = packs.FOLDER) -> str:
    """The digest that `anymamba kernels` prints, of the target's code in these packs."""
    objects = {}
    for unit in units(target):
        with tarfile.open(folder / f"{unit.name}.{target.family}.tar.xz") as archive:
            file = archive.extractfile(unit.object_path)
            objects[Path(unit.object_path).name] = file.read() if file else b""
    return digest(objects)


def _span(values: Iterable[int]) -> str:
    low, *_, high = sorted(2 * list(values))
    return f"{low} to {high}" if low < high else str(low)


def _resources(unit: Unit) -> str:
    """The vector registers of its instances, and the waves that these let a SIMD hold."""
    built = build(unit)
    registers = _span(usage.registers for usage in built.usage.values())
    return f"{registers}; {_span(map(int, re.findall(rb'; Occupancy: ([0-9]+)', built.listing)))}"


def main(names: list[str]) -> None:
    chosen = [targets()[name] for name in names]
    for target in chosen:
        print(target.name, code_hash(target))
    print("\n| Kernels |", *(f"{name} |" for name in names))
    print("|---" * (len(names) + 1) + "|")
    for same_unit in zip(*map(units, chosen), strict=True):
        print(f"| `{same_unit[0].name}` |", *(f"{_resources(unit)} |" for unit in same_unit))


if __name__ == "__main__":
    main(sys.argv[1:] or ["gfx906", "gfx942", "gfx1100", "gfx1201"])
