"""Times our GPU kernels, and upstream's beside them if it is installed.

python -m benchmarks [scan ssd ...] [--json FILE]
"""

import argparse
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import anymamba
from benchmarks import harness, report
from benchmarks.harness import Library

GROUPS = ["scan", "ssd", "conv", "norm", "decode", "serving", "sweep"]


def measure(group: str, library: Library) -> Iterator[dict[str, Any]]:
    for case in importlib.import_module(f"benchmarks.{group}").cases(library):
        row = {"group": group, "operator": case.operator, "shape": case.shape}
        row |= {"direction": case.direction, "library": library.name}
        figures = {
            "microseconds": round(harness.gpu_microseconds(case.make), 2),
            "peak_bytes": harness.peak_bytes(case.make),
            "moved_bytes": case.moved_bytes,
            "exponentials": case.exponentials,
        }
        if group == "decode":
            figures["host_microseconds"] = round(harness.host_microseconds(case.make()), 2)
        yield row | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {GROUPS}; default: all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU; for the CPU, run python -m benchmarks.cpu")
    libraries = harness.libraries()
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "anymamba": anymamba.__version__,
    }
    if len(libraries) > 1:
        for package in ("mamba_ssm", "causal_conv1d", "triton"):
            results[package] = importlib.import_module(package).__version__
    results["rows"] = []
    for group in options.groups or GROUPS:
        rows = [row for library in libraries for row in measure(group, library)]
        print("\n".join(report.table(rows)), end="\n\n", flush=True)
        results["rows"] += rows
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
