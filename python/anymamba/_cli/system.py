"""Facts about this installation and machine, for reports."""

import importlib.util
import os
import platform
from pathlib import Path
from typing import Any

import numpy

import anymamba
from anymamba import _core

GPU_BACKENDS = ("hip", "cuda")

_VARIABLES = (
    "ANYMAMBA_CUDA_TARGET",
    "ANYMAMBA_HOST_BACKEND",
    "ANYMAMBA_KERNEL_DIR",
    "CUDA_VISIBLE_DEVICES",
    "HIP_PATH",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCM_PATH",
    "ROCR_VISIBLE_DEVICES",
)


def versions() -> dict[str, str]:
    return {
        "anymamba": anymamba.__version__,
        "python": platform.python_version(),
        "numpy": numpy.__version__,
        "platform": platform.platform(),
    }


def environment() -> dict[str, str]:
    """The variables that are set and change what runs."""
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def cpu() -> str:
    name = platform.processor() or platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
            break
    return f"{name} ({_core.cpu_instructions()})"


def gpu_runtime(backend: str) -> dict[str, Any]:
    """The back end's runtime and devices, or the ``error`` that says why it has none.

    Import torch first: the runtime that is found now serves the whole process.
    """
    try:
        return {**_core.describe_backend(backend), "error": None}
    except RuntimeError as error:
        return {"path": None, "version": None, "devices": [], "error": str(error)}


def provider(name: str) -> dict[str, str | None]:
    """Whose code ``import name`` would run, found without running it."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        return {"owner": None, "path": None}
    path = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    is_ours = Path(path).resolve().is_relative_to(Path(anymamba.__file__).resolve().parent)
    return {"owner": "anymamba" if is_ours else "other", "path": path}
