"""Compiles the simulator, and kernels for it, with the host's g++."""

import dataclasses
import functools
import os
import subprocess
from pathlib import Path

from tools.kernels.cache import cached
from tools.kernels.sources import ROOT, BuildError, digest, headers

HERE = Path(__file__).parent

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-pipe"]
_KERNEL = [
    *("-O1", "-g1", "-march=x86-64-v3", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-plt", "-fvisibility=hidden", "-ftrivial-auto-var-init=pattern"),
    "-fsanitize=alignment",  # a GPU faults on a misaligned vector, and x86 does not
    "-nostdlib",  # the simulator has its own handlers for the sanitizer's checks
]
_CHECKED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]  # see accesses.cpp
_SANITIZED = ["-fsanitize=address,bounds,shift-exponent,signed-integer-overflow"]
_CORE = ["accesses", "copies", "faults", "gpu", "memory", "mentions", "module", "workgroup"]


def gxx(*arguments, cwd=None):
    # A sanitized run preloads its library, which the compiler should not inherit.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = ["g++", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(result.stderr)
    return result.stdout.strip()


@functools.cache
def _compiler_version():
    return gxx("--version")


def _library(name, source, folders, flags):
    flags = [*_COMMON, *flags, f"-Wl,-soname,{name}"]

    def make(folder):
        (folder / "source.cpp").write_text(source)
        gxx(*flags, *(f"-iquote{path}" for path in folders), "source.cpp", "-o", name, cwd=folder)

    def hash_inputs():
        return digest(source, headers(source, folders), _compiler_version(), flags)

    return cached(hash_inputs, make) / name


def runtime_libraries():
    """The simulator's core, which must be loaded first and globally, and the two doubles."""
    parts = {"libsimulator.so": _CORE, "libamdhip64.so": ["hip"], "libcuda.so": ["cuda"]}
    return [
        _library(
            name,
            "".join(f'#include "runtime/{file}.cpp"\n' for file in files),
            [HERE],
            ["-O2", "-Wall", "-Wextra", "-fno-semantic-interposition"],
        )
        for name, files in parts.items()
    ]


@dataclasses.dataclass(frozen=True)
class KernelCompiler:
    algorithms: Path = ROOT / "kernels-common"
    sanitize: bool = False

    def compile(self, source, wave, matrix="none"):
        """The shared library for `source`. Targets that would give the same one share it."""
        folders = [HERE / "device", self.algorithms]
        flags = [*_KERNEL, *(_SANITIZED if self.sanitize else _CHECKED), f"-DAM_SIM_WAVE={wave}"]
        if any("AM_SIM_MATRIX" in text for text in headers(source, folders).values()):
            flags.append(f"-DAM_SIM_MATRIX_{matrix.upper()}")
        return _library("kernel.so", source, folders, flags)
