"""The shipped packs: one solid `.tar.xz` for each unit and family of targets.

A pack's first member, `STAMP`, is a hash of the sources, flags and compiler that made it.
The others are `<target>/<unit>.<extension>`.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import lzma
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .build import Built, unit_hash
from .cache import write_atomically
from .sources import ROOT, Unit, targets, units

FOLDER = ROOT / "python" / "anymamba" / "_kernels"
# Every refresh stays in the repository's history, so all packs together are held to this.
BUDGET = 16 << 20

_STAMP = "STAMP"
# The dictionary is what the reader allocates. pb=2 and lp=2 suit 32-bit instruction words.
_FILTERS = [
    {
        "id": lzma.FILTER_LZMA2,
        "preset": 6,
        "dict_size": 8 << 20,
        "nice_len": 273,
        "lc": 2,
        "lp": 2,
        "pb": 2,
    }
]


@dataclasses.dataclass(frozen=True)
class Pack:
    file_name: str
    units: list[Unit]
    """One unit, as generated for each target of the family."""

    def stamp(self) -> bytes:
        hashes = " ".join(unit_hash(unit) for unit in self.units)
        return hashlib.sha256(hashes.encode()).hexdigest().encode() + b"\n"

    def is_current(self, folder: Path) -> bool:
        try:
            with tarfile.open(folder / self.file_name, "r|xz") as archive:
                first = archive.next()
                file = archive.extractfile(first) if first and first.name == _STAMP else None
                return file is not None and file.read() == self.stamp()
        except (OSError, tarfile.TarError):
            return False

    def write(self, folder: Path, objects: Sequence[Built]) -> None:
        members = {_STAMP: self.stamp()} | {each.unit.object_path: each.image for each in objects}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
            for name, contents in members.items():
                header = tarfile.TarInfo(name)  # no owner and no date, so the bytes repeat
                header.size = len(contents)
                archive.addfile(header, io.BytesIO(contents))
        compressed = lzma.compress(buffer.getvalue(), check=lzma.CHECK_CRC32, filters=_FILTERS)
        write_atomically(folder / self.file_name, compressed)


def expected_packs() -> list[Pack]:
    grouped = defaultdict(list)
    for target in targets().values():
        for unit in units(target):
            grouped[f"{unit.name}.{target.family}.tar.xz"].append(unit)
    return [Pack(file_name, members) for file_name, members in grouped.items()]


def extra_files(folder: Path, packs: Sequence[Pack]) -> list[Path]:
    """Packs in `folder` that no unit accounts for."""
    names = {pack.file_name for pack in packs}
    return sorted(path for path in folder.glob("*.tar.xz") if path.name not in names)


def problems(folder: Path) -> list[str]:
    """Each stale, missing or extra pack in `folder`. Compiles nothing."""
    packs = expected_packs()
    return [
        f"{pack.file_name} is {'stale' if (folder / pack.file_name).exists() else 'missing'}"
        for pack in packs
        if not pack.is_current(folder)
    ] + [f"{path.name} belongs to no unit" for path in extra_files(folder, packs)]
