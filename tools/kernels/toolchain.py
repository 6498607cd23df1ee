"""What both vendors' compilers have in common."""

from __future__ import annotations

import dataclasses
from importlib import metadata
from pathlib import Path

from .sources import BuildError


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one kernel instance takes from the hardware."""

    registers: int
    """Vector registers per lane, accumulators included."""
    spilled: int
    """Vector registers that did not fit."""
    scratch: int
    """Bytes of private memory per lane."""
    static_shared: int


def pinned_file(requirement: str, path: str) -> Path:
    """A file of the installed package that `requirement` pins as `name==version`."""
    name, version = requirement.split("==")
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        distribution = None
    if distribution is None or distribution.version != version:
        raise BuildError(f"kernels are built with one exact compiler: pip install {requirement}")
    return Path(str(distribution.locate_file(path)))
