"""Compiles the GPU kernels and keeps the shipped packs.

The instance lists come from the built extension, so rebuild that first when one has changed.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from . import packs
from .build import Built, build
from .cache import write_atomically
from .sources import ROOT, BuildError, Target, Unit, targets, units


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.kernels", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("build", help="compile into the override folder")
    pack = commands.add_parser("pack", help="rewrite the stale packs, and delete extra ones")
    commands.add_parser("check", help="fail on a stale, missing or extra pack; compiles nothing")
    for command in (one, pack):
        command.add_argument("units", nargs="*", metavar="UNIT", help="default: every unit")
        command.add_argument("-j", "--jobs", type=int, default=1, help="compilers to run at once")
    one.add_argument(
        "-t",
        "--targets",
        required=True,
        help="comma-separated targets, families or vendors, such as sm_90,gfx942,rdna3 or hip",
    )
    one.add_argument("-k", "--kernels", default="", metavar="REGEX", help="only these instances")
    one.add_argument("-q", "--quiet", action="store_true", help="list only instances that spill")
    one.add_argument(
        "-o",
        "--output",
        type=Path,
        default=os.environ.get("ANYMAMBA_KERNEL_DIR") or ROOT / "build" / "kernels",
        help="default: $ANYMAMBA_KERNEL_DIR, or build/kernels",
    )
    return parser


def _chosen_targets(names: str) -> list[Target]:
    chosen = []
    for name in names.split(","):
        matches = [t for t in targets().values() if name in (t.name, t.family, t.vendor)]
        if not matches:
            raise BuildError(f"no target is called {name}; there are {', '.join(targets())}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _check_unit_names(names: Iterable[str]) -> None:
    known = {unit.name for target in targets().values() for unit in units(target)}
    for name in names:
        if name not in known:
            raise BuildError(f"no unit is called {name}; there are {', '.join(sorted(known))}")


def _report(built: Built, *, quiet: bool) -> None:
    count, size = len(built.unit.max_threads), len(built.image) // 1024
    most = max((usage.registers for usage in built.usage.values()), default=0)
    registers = f", up to {most} registers" if most else ""
    print(f"{built.unit.object_path}: {count} kernels, {size} KiB{registers}", flush=True)
    for name, usage in sorted(built.usage.items()):
        if usage.spilled or usage.scratch:
            spills = f", {usage.spilled} spilled, {usage.scratch} bytes of scratch"
            print(f"  {name:48} {usage.registers:3} registers{spills}")
        elif not quiet:
            print(f"  {name:48} {usage.registers:3} registers")


def _try_build(unit: Unit) -> Built | BuildError:
    try:
        return build(unit)
    except BuildError as error:
        return error


def _build(options: argparse.Namespace, pool: Executor) -> list[str]:
    chosen = [
        unit.only(options.kernels)
        for target in _chosen_targets(options.targets)
        for unit in units(target)
        if not options.units or unit.name in options.units
    ]
    chosen = [unit for unit in chosen if unit.max_threads]
    faults = [] if chosen else ["no kernel instance matches"]
    for result in pool.map(_try_build, chosen):
        if isinstance(result, BuildError):
            faults.append(str(result))
            continue
        path = options.output / result.unit.object_path
        write_atomically(path, result.image)
        listing = ".s" if result.unit.target.vendor == "hip" else ".ptx"
        write_atomically(path.with_suffix(listing), result.listing)
        _report(result, quiet=options.quiet)
        faults += result.faults()
    return faults


def _pack(options: argparse.Namespace, pool: Executor) -> list[str]:
    expected = packs.expected_packs()
    stale = [
        (pack, pool.map(_try_build, pack.units))
        for pack in expected
        if not options.units or pack.units[0].name in options.units
        if not pack.is_current(packs.FOLDER)
    ]
    faults = []
    for pack, pending in stale:
        results = list(pending)
        objects = [result for result in results if isinstance(result, Built)]
        reasons = [str(result) for result in results if isinstance(result, BuildError)]
        for built in objects:
            _report(built, quiet=True)
            reasons += built.faults()
        if not reasons:
            pack.write(packs.FOLDER, objects)
        print(f"{'refused' if reasons else 'wrote'} {pack.file_name}", flush=True)
        faults += reasons
    for path in packs.extra_files(packs.FOLDER, expected):
        path.unlink()
        print(f"deleted {path.name}")
    return faults


def _run(options: argparse.Namespace) -> list[str]:
    if options.command == "check":
        faults = packs.problems(packs.FOLDER)
        return [*faults, "refresh them with: python -m tools.kernels pack"] if faults else []
    _check_unit_names(options.units)
    pool = ThreadPoolExecutor(max(options.jobs, 1))
    try:
        return _build(options, pool) if options.command == "build" else _pack(options, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> int:
    try:
        faults = _run(_parser().parse_args())
    except BuildError as error:
        faults = [str(error)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
