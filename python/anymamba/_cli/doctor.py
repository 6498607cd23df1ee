"""``anymamba doctor``."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from anymamba import _activate, _core, _native
from anymamba._cli import packs, system

HELP = "show versions, GPU runtimes, devices and import names, and what to do about any fault"

Report = dict[str, Any]

_AMD_DRIVER = "/dev/kfd"
_TORCH_BUILD = {"hip": "ROCm", "cuda": "CUDA"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    report = _examine()
    report["problems"] = list(dict.fromkeys(_problems(report)))
    report["advice"] = list(_advice(report))
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report)))
    return 1 if report["problems"] else 0


def _examine() -> Report:
    torch = _torch()
    runtimes = {backend: system.gpu_runtime(backend) for backend in system.GPU_BACKENDS}
    for device in (device for runtime in runtimes.values() for device in runtime["devices"]):
        target = packs.targets().get(device["target"])
        device["packs"] = sorted(packs.pack_names(target).values()) if target else []
    return {
        "versions": system.versions() | {"torch": torch["version"]},
        "torch": torch,
        "cpu": system.cpu(),
        "backends": runtimes,
        "pack_folder": str(_native.PACK_DIR),
        "names": {name: system.provider(name) for name in _activate.NAMES},
        "environment": system.environment(),
    }


def _torch() -> Report:
    try:
        import torch

        backend = "hip" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    except Exception as error:  # A broken install can raise anything.
        return {"version": None, "backend": None, "gpus": 0, "error": repr(error)}
    return {"version": str(torch.__version__), "backend": backend, "gpus": gpus, "error": None}


def _problems(report: Report) -> Iterator[str]:
    """What makes calls fail."""
    torch, runtimes = report["torch"], report["backends"]
    if torch["error"]:
        yield f"torch does not import ({torch['error']}); reinstall it"
    elif torch["gpus"] and runtimes[torch["backend"]]["error"]:
        yield f"torch sees a GPU, but {runtimes[torch['backend']]['error']}"
    try:
        staged = _core.host_backend()
        if staged != "cpu" and runtimes[staged]["error"]:
            yield f"ANYMAMBA_HOST_BACKEND is {staged}, but {runtimes[staged]['error']}"
    except ValueError as error:
        yield str(error)
    for runtime in runtimes.values():
        yield from (device["error"] for device in runtime["devices"] if device["error"])
    for target in packs.targets().values():
        for name, pack in packs.pack_names(target).items():
            try:
                packs.code_object(target, name, pack)
            except RuntimeError as error:
                yield str(error)


def _advice(report: Report) -> Iterator[str]:
    """What works, but perhaps not as the user meant."""
    torch, runtimes = report["torch"], report["backends"]
    for backend, runtime in runtimes.items():
        if runtime["devices"] and not (torch["backend"] == backend and torch["gpus"]):
            yield (
                f"torch cannot use the {backend} device; install a {_TORCH_BUILD[backend]} build "
                f"of torch, or set ANYMAMBA_HOST_BACKEND={backend} to compute CPU tensors there"
            )
    if runtimes["hip"]["error"] and os.path.exists(_AMD_DRIVER):
        if os.access(_AMD_DRIVER, os.R_OK | os.W_OK):
            yield f"AMD's kernel driver is loaded, but {runtimes['hip']['error']}"
        else:
            yield f"this user may not open {_AMD_DRIVER}; join the groups render and video"
    for name, found in report["names"].items():
        if found["owner"] == "other":
            yield (
                f"`import {name}` gets {found['path']}; uninstall that package, or call "
                "anymamba.activate() before anything imports it"
            )
        elif found["owner"] is None:
            yield f"`import {name}` fails, as after pip's --target; call anymamba.activate() first"
    if report["environment"].get("ANYMAMBA_KERNEL_DIR"):
        yield "the files in ANYMAMBA_KERNEL_DIR replace the shipped kernels; unset it to use those"


def _lines(report: Report) -> Iterator[str]:
    def row(label: str, text: str) -> str:
        return f"{label:20}{text}"

    torch = report["torch"]
    for name, version in report["versions"].items():
        build = f" ({torch['backend']} build, {torch['gpus']} GPUs)" if name == "torch" else ""
        yield row(name, version + build if version else "does not import")
    yield ""
    yield row("cpu", report["cpu"])
    for backend, runtime in report["backends"].items():
        yield row(backend, runtime["error"] or f"{runtime['version']} at {runtime['path']}")
        for ordinal, device in enumerate(runtime["devices"]):
            code = f"{device['target']} code from the {device['family']} packs"
            gets = code if device["target"] else "no shipped code"
            yield row(f"  device {ordinal}", f"{device['name']} ({device['architecture']}): {gets}")
    yield row("kernel packs", report["pack_folder"])
    yield ""
    for name, found in report["names"].items():
        yield row(
            name, "anymamba" if found["owner"] == "anymamba" else found["path"] or "not found"
        )
    yield from (f"{name}={value}" for name, value in report["environment"].items())
    yield ""
    yield from (f"Problem: {problem}" for problem in report["problems"])
    yield from (f"Note: {advice}" for advice in report["advice"])
    if not report["problems"]:
        yield "No problem found. `anymamba selftest` checks the results of every operator."
