"""``anymamba kernels``."""

import argparse
from pathlib import Path

from anymamba._cli import packs

HELP = "list the shipped GPU targets, or extract their code objects"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--extract", type=Path, metavar="DIR", help="write each code object under DIR/<target>/"
    )
    parser.add_argument(
        "--target",
        action="append",
        choices=list(packs.targets()),
        metavar="NAME",
        help="only this target, such as gfx942 or sm_90; may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    if options.extract:
        options.extract.mkdir(parents=True, exist_ok=True)
    print(f"{'target':12}{'back end':10}{'objects':>7}{'KiB':>8}  digest")
    for name, target in packs.targets().items():
        if options.target and name not in options.target:
            continue
        objects = packs.code_objects(target)
        if options.extract:
            (options.extract / name).mkdir(exist_ok=True)
            for file_name, image in objects.items():
                (options.extract / name / file_name).write_bytes(image)
        size = sum(map(len, objects.values())) // 1024
        print(f"{name:12}{target['vendor']:10}{len(objects):7}{size:8}  {packs.digest(objects)}")
    if options.extract:
        print(f"extracted to {options.extract}")
    return 0
