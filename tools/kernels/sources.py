"""What there is to compile: the extension's targets and units, and the headers each unit reads."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from anymamba import _core

ROOT = Path(__file__).resolve().parents[2]

_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//(?:\\\n|.)*')
_ENTRY = re.compile(r"^AM_KERNEL\((\w+),.*\n", re.MULTILINE)


class BuildError(Exception):
    """A unit cannot be compiled, or what came out cannot be shipped."""


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    vendor: str
    family: str
    wave: int
    matrix: str
    extension: str


@dataclasses.dataclass(frozen=True)
class Unit:
    """One translation unit, as generated for one target."""

    name: str
    target: Target
    source: str
    max_threads: dict[str, int]
    """The largest block of each kernel instance, by its symbol."""

    @property
    def object_path(self) -> str:
        """Where the code object sits, both in a pack and in the override folder."""
        return f"{self.target.name}/{self.name}.{self.target.extension}"

    def fingerprint(self, settings: Iterable[str]) -> str:
        """A hash of all that decides the code object. `settings` names the compiler and flags.

        Comments and indentation are left out, so that editing them makes no pack stale.
        """
        files = {"": self.source, **headers(self.source, include_path(self.target.vendor))}
        return digest(sorted((name, _code(text)) for name, text in files.items()), list(settings))

    def only(self, pattern: str) -> Unit:
        """This unit without the instances whose names `pattern` does not match."""
        kept = {name: size for name, size in self.max_threads.items() if re.search(pattern, name)}
        source = _ENTRY.sub(lambda entry: entry[0] if entry[1] in kept else "", self.source)
        return dataclasses.replace(self, source=source, max_threads=kept)


@functools.cache
def targets() -> dict[str, Target]:
    """Every shipped target by name, in the order of the packs' members."""
    fields = [field.name for field in dataclasses.fields(Target)]
    return {
        row["name"]: Target(**{field: row[field] for field in fields})
        for row in map(dict, _core.kernel_targets())
    }


def units(target: Target) -> list[Unit]:
    """The units that have at least one instance on `target`."""
    return [
        Unit(name, target, source, dict(entries))
        for name, source, entries in _core.kernel_units(target.name)
    ]


def include_path(vendor: str) -> list[Path]:
    return [ROOT / f"kernels-{vendor}", ROOT / "kernels-common"]


def headers(source: str, folders: Sequence[Path]) -> dict[str, str]:
    """The files that `source` includes at any depth, whatever conditions surround the includes.

    Names start at the include folder, so they are the same in every checkout.
    """
    found: dict[Path, str] = {}

    def visit(text: str, beside: list[Path]) -> None:
        for name in _INCLUDE.findall(text):
            candidates = ((folder / name).resolve() for folder in [*beside, *folders])
            path = next((path for path in candidates if path.is_file()), None)
            if path is None:
                raise BuildError(f'#include "{name}" is in none of {[str(f) for f in folders]}')
            if path not in found:
                found[path] = path.read_text(encoding="utf-8")
                visit(found[path], [path.parent])

    def portable_name(path: Path) -> str:
        folder = next((folder for folder in folders if path.is_relative_to(folder)), ROOT)
        return path.relative_to(folder.parent if folder != ROOT else ROOT).as_posix()

    visit(source, [])
    return {portable_name(path): text for path, text in found.items()}


def digest(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _code(text: str) -> list[str]:
    lines = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", text).splitlines()
    return [line.strip() for line in lines if line.strip()]
