"""Compiles units for either vendor, through the cache."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

from . import amd, nvidia
from .cache import cached
from .sources import BuildError, Unit
from .toolchain import Usage


@dataclasses.dataclass(frozen=True)
class Built:
    unit: Unit
    image: bytes
    listing: bytes
    """Assembly for AMD, PTX for NVIDIA."""
    usage: dict[str, Usage]

    def faults(self) -> list[str]:
        """Why this object must not ship."""
        found = amd.faults(self.usage, self.listing) if self.unit.target.vendor == "hip" else []
        return [f"{self.unit.object_path}: {fault}" for fault in found]


def unit_hash(unit: Unit) -> str:
    """A hash of the unit's sources, flags and compiler. Needs no compiler installed."""
    settings = amd.settings if unit.target.vendor == "hip" else nvidia.settings
    return unit.fingerprint(settings(unit))


def build(unit: Unit, *, reuse: bool = True) -> Built:
    """Compiles `unit`; without `reuse`, from nothing, whatever the cache holds."""
    is_amd = unit.target.vendor == "hip"

    def make(folder: Path) -> None:
        try:
            if is_amd:
                amd.compile_into(folder, unit, reuse=reuse)
            else:
                nvidia.compile_into(folder, unit)
        except BuildError as error:
            raise BuildError(f"{unit.object_path} does not compile:\n{error}") from None

    def read(folder: Path) -> Built:
        usage = amd.usage(folder) if is_amd else nvidia.usage(folder)
        image, listing = ((folder / name).read_bytes() for name in ("object", "listing"))
        return Built(unit, image, listing, usage)

    if reuse:
        return read(cached(lambda: unit_hash(unit), make))
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        return read(Path(folder))
