"""The installed kernel packs, seen target by target."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from anymamba import _core, _native

Target = dict[str, Any]


def targets() -> dict[str, Target]:
    return {target["name"]: target for target in _core.kernel_targets()}


def pack_names(target: Target) -> dict[str, str]:
    """The file name of each of the target's code objects, and that of the pack which holds it."""
    return {
        f"{unit}.{target['extension']}": f"{unit}.{target['family']}.tar.xz"
        for unit, _, _ in _core.kernel_units(target["name"])
    }


# The targets of a family are neighbours in the list, so one family's packs are worth keeping.
@functools.lru_cache(maxsize=16)
def _members(pack: Path) -> dict[str, bytes]:
    return dict(_core.read_pack(pack))


def code_object(target: Target, name: str, pack_name: str) -> bytes:
    pack, member = _native.PACK_DIR / pack_name, f"{target['name']}/{name}"
    if member not in _members(pack):
        raise RuntimeError(f"the kernel pack {pack} has no {member}; reinstall anymamba")
    return _members(pack)[member]


def code_objects(target: Target) -> dict[str, bytes]:
    """By file name. Raises RuntimeError, naming the file, if a pack is damaged."""
    return {name: code_object(target, name, pack) for name, pack in pack_names(target).items()}


def digest(objects: dict[str, bytes]) -> str:
    """Identifies a target's machine code: it is how ``sha256sum * | sha256sum`` begins."""
    lines = (f"{hashlib.sha256(objects[name]).hexdigest()}  {name}\n" for name in sorted(objects))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:12]
