"""Compiles a unit to an AMD code object with the clang and lld inside zig, and reads one back."""

from __future__ import annotations

import dataclasses
import functools
import io
import re
import subprocess
from pathlib import Path
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

from .cache import cached
from .sources import BuildError, Unit, include_path
from .toolchain import Usage, pinned_file

COMPILER = "ziglang==0.17.1"

# Each of these runs the assembly of another target, under its own name, which saves a third of
# a full build and compresses to almost nothing.
_SAME_CODE = {
    # The very same features in LLVM.
    "gfx1031": "gfx1030",
    "gfx1032": "gfx1030",
    "gfx1035": "gfx1030",
    "gfx1200": "gfx1201",
    # The same but for one workaround, unused scalar registers, that gfx11-generic also applies.
    "gfx1101": "gfx1100",
    "gfx1103": "gfx1102",
    # The same but for a smaller register file; a test holds that every block still fits it.
    "gfx1150": "gfx1151",
}
# Version 4 is the one that every HIP from 5.2 to 7.x loads.
_CODE_OBJECT_VERSION = "-mcode-object-version=4"
_ASSEMBLE = ["clang", "-target", "amdgcn-amd-amdhsa", _CODE_OBJECT_VERSION, "-c"]
_LINK = ["ld.lld", "-shared", "--no-undefined"]
_METADATA_NOTE = 32

_LDS_WAIT = re.compile(rb"\ts_waitcnt .*lgkmcnt\(0\)|\ts_wait_(\w+_)?dscnt 0x0\b")
# An access to LDS, or a label, which one might jump to.
_LDS_IN_FLIGHT = re.compile(rb"\tds_(read|write|load|store)|\.LBB")
_BARRIER = re.compile(rb"\ts_barrier(_signal)?\b")


# By unit and family: what keeps LLVM from giving a kernel scratch memory there.
_REMEDIES = {
    ("scan_forward", "rdna2"): ["-fno-slp-vectorize"],
    # A three-word scalar load leaves a stack slot that nothing uses.
    ("scan_backward", "rdna4"): ["-Xclang", "-target-feature", "-Xclang", "-scalar-dwordx3-loads"],
}


def _compile_flags(unit: Unit) -> list[str]:
    target = unit.target
    return [
        *("clang", "-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"),
        f"--offload-arch={_SAME_CODE.get(target.name, target.name)}",
        # Merging what the branches on a dtype share would split their vector loads, and index
        # registers by a variable, which puts them in scratch memory.
        *("-mllvm", "-hoist-common-insts=false", "-mllvm", "-sink-common-insts=false"),
        *("-nogpuinc", "-nogpulib", "-O3", "-std=c++17", "-fno-strict-aliasing"),
        _CODE_OBJECT_VERSION,
        *("-mllvm", "-inline-threshold=100000"),  # lambdas too: a call would need scratch
        "-fuse-cuid=none",  # or the bytes differ from build to build
        "-S",
        *_REMEDIES.get((unit.name, target.family), []),
    ]


def settings(unit: Unit) -> list[str]:
    return [COMPILER, unit.target.name, *_compile_flags(unit), *_ASSEMBLE, *_LINK]


def compile_into(folder: Path, unit: Unit, *, reuse: bool) -> None:
    """Writes `object` and `listing`. With `reuse`, a twin target's assembly may serve."""
    name = unit.target.name
    if reuse:
        inputs = functools.partial(unit.fingerprint, [COMPILER, *_compile_flags(unit)])
        assembly = cached(inputs, lambda draft: _write_assembly(draft, unit)) / "unit.s"
    else:
        _write_assembly(folder, unit)
        assembly = folder / "unit.s"
    compiled_for = _SAME_CODE.get(name, name)
    listing = assembly.read_text().replace(f"amdhsa--{compiled_for}", f"amdhsa--{name}")
    (folder / "listing").write_text(listing)
    _zig(folder, *_ASSEMBLE, f"-mcpu={name}", "-x", "assembler", "listing", "-o", "unit.o")
    _zig(folder, *_LINK, "unit.o", "-o", "object")
    (folder / "unit.o").unlink()


def usage(folder: Path) -> dict[str, Usage]:
    return CodeObject.parse((folder / "object").read_bytes()).usage()


def faults(usage: dict[str, Usage], listing: bytes) -> list[str]:
    """What is racy, or far slower than it should be, and so must not ship."""
    # Scratch also makes the runtime allocate at launch.
    found = [
        f"{name} uses {use.scratch} bytes of scratch" for name, use in usage.items() if use.scratch
    ]
    if b"cmpswap" in listing or b"ds_cmpst" in listing:
        found.append("an atomic operation became a compare-and-swap loop")
    if b"s_swappc" in listing:
        found.append("a function was not inlined")
    if not _barriers_wait_for_lds(listing):
        found.append("a barrier does not wait for LDS")
    return found


def _barriers_wait_for_lds(listing: bytes) -> bool:
    has_waited = True
    for line in listing.splitlines():
        if _BARRIER.match(line) and not has_waited:
            return False
        has_waited = bool(_LDS_WAIT.match(line)) or (has_waited and not _LDS_IN_FLIGHT.match(line))
    return True


def _write_assembly(folder: Path, unit: Unit) -> None:
    (folder / "unit.hip").write_text(unit.source)
    includes = [f"-I{path}" for path in include_path("hip")]
    _zig(folder, *_compile_flags(unit), *includes, "unit.hip", "-o", "unit.s")


def _zig(folder: Path, *arguments: str) -> None:
    command = [str(pinned_file(COMPILER, "ziglang/zig")), *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(result.stderr)


@dataclasses.dataclass(frozen=True)
class CodeObject:
    """What an AMD ELF says about itself."""

    version: int
    flags: int
    """The header's `e_flags`: the processor, and the xnack and sramecc modes."""
    target: str
    symbols: frozenset[str]
    kernels: dict[str, dict[str, Any]]
    """Each kernel's entry in the metadata note, by name."""

    @classmethod
    def parse(cls, image: bytes) -> CodeObject:
        elf: Any = ELFFile(io.BytesIO(image))
        notes = elf.get_section_by_name(".note").iter_notes()
        note = next(note for note in notes if note["n_type"] == _METADATA_NOTE)
        metadata = msgpack.unpackb(note["n_descdata"])
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        return cls(
            version=elf["e_ident"]["EI_ABIVERSION"] + 2,
            flags=elf["e_flags"],
            target=metadata["amdhsa.target"],
            symbols=frozenset(symbol.name for symbol in symbols),
            kernels={kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]},
        )

    def usage(self) -> dict[str, Usage]:
        return {
            name: Usage(
                registers=kernel[".vgpr_count"],
                spilled=kernel[".vgpr_spill_count"],
                scratch=kernel[".private_segment_fixed_size"],
                static_shared=kernel[".group_segment_fixed_size"],
            )
            for name, kernel in self.kernels.items()
        }
