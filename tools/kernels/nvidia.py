"""Compiles a unit to a cubin or to PTX with NVRTC, which needs neither a driver nor a toolkit."""

from __future__ import annotations

import ctypes
import functools
import re
from pathlib import Path

from .sources import BuildError, Target, Unit, include_path
from .toolchain import Usage, pinned_file

# Cubins from 12.x load on driver 525; those from 13.x would need 580.
COMPILER = "nvidia-cuda-nvrtc-cu12==12.9.86"

_REPORT = re.compile(
    r"Function properties for (?P<name>\w+)\n"
    r".*?(?P<scratch>\d+) bytes stack frame, (?P<spilled>\d+) bytes spill stores.*\n"
    r".*?Used (?P<registers>\d+) registers(?:.*?(?P<shared>\d+) bytes smem)?"
)


def _flags(target: Target) -> list[str]:
    # The suffix opens Hopper's own matrix instructions, which no other card has.
    architecture = "sm_90a" if target.name == "sm_90" else target.name
    return [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        "--device-int128",
        "--device-as-default-execution-space",  # for lambdas and constexpr functions
        "--ptxas-options=--verbose",
    ]


def settings(unit: Unit) -> list[str]:
    return [COMPILER, *_flags(unit.target)]


def compile_into(folder: Path, unit: Unit) -> None:
    """Writes `object`, `listing` (the PTX) and `log`."""
    nvrtc = _library()
    flags = [*_flags(unit.target), *(f"-I{path}" for path in include_path("cuda"))]
    options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
    program = ctypes.c_void_p()
    _call("CreateProgram", ctypes.byref(program), unit.source.encode(), b"unit.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), options)
        log = _output(program, "ProgramLog").rstrip(b"\0")
        if status != 0:
            raise BuildError(log.decode())
        # To ptxas it is only a remark, but then no product of that kernel runs in the background.
        if waits := re.search(r"wgmma\S* instructions are serialized.*", log.decode()):
            raise BuildError(waits[0])
        ptx = _output(program, "PTX").rstrip(b"\0")
        image = ptx if unit.target.extension == "ptx" else _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    (folder / "object").write_bytes(image)
    (folder / "listing").write_bytes(ptx)
    (folder / "log").write_bytes(log)


def usage(folder: Path) -> dict[str, Usage]:
    """Empty for PTX, whose registers the user's driver allocates."""
    return {
        report["name"]: Usage(
            registers=int(report["registers"]),
            spilled=int(report["spilled"]) // 4,
            scratch=int(report["scratch"]),
            static_shared=int(report["shared"] or 0),
        )
        for report in _REPORT.finditer((folder / "log").read_text())
    }


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(pinned_file(COMPILER, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))


def _call(function: str, *arguments: object) -> None:
    status = getattr(_library(), f"nvrtc{function}")(*arguments)
    if status != 0:
        raise BuildError(f"nvrtc{function} returned {status}")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{kind}", program, buffer)
    return buffer.raw
