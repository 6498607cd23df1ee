"""``anymamba metadata``: package records under upstream's names, for tools that look for them."""

import argparse
import re
import shutil
import sys
from pathlib import Path

from anymamba._activate import DROPIN_FOLDER, UPSTREAM_VERSIONS

HELP = "list anymamba as mamba-ssm and causal-conv1d, for pip and transformers 4, or undo that"

_VERSION = re.compile(r"[0-9]+(\.[0-9]+)*(\.post[0-9]+)?")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("action", nargs="?", choices=["show", "add", "remove"], default="show")
    for package, version in UPSTREAM_VERSIONS.items():
        parser.add_argument(
            f"--{_spelled(package)}",
            type=_version,
            default=version,
            metavar="VERSION",
            help=f"the version to add, for a project that pins one (default: {version})",
        )


def run(options: argparse.Namespace) -> int:
    """Make the change, if any, and print what is listed."""
    for package in UPSTREAM_VERSIONS:
        try:
            if options.action != "show":
                for record in _records(package):
                    shutil.rmtree(record)
            if options.action == "add":
                _add(package, getattr(options, package))
        except OSError as error:
            advice = "Run this as the user who installed anymamba."
            print(f"anymamba metadata: {error}. {advice}", file=sys.stderr)
            return 1
        versions = [record.stem.partition("-")[2] for record in _records(package)]
        name = " ".join([_spelled(package), *versions])
        print(f"anymamba is {'listed' if versions else 'not listed'} as {name}")
    return 0


def _spelled(package: str) -> str:
    return package.replace("_", "-")


def _version(text: str) -> str:
    if not _VERSION.fullmatch(text):
        raise argparse.ArgumentTypeError(f"expected a version such as 2.2.4, got {text!r}")
    return text


def _records(package: str) -> list[Path]:
    return sorted(DROPIN_FOLDER.glob(f"{package}-*.dist-info"))


def _add(package: str, version: str) -> None:
    record = DROPIN_FOLDER / f"{package}-{version}.dist-info"
    files = {
        "METADATA": (
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
            "Summary: Provided by anymamba. Undo with: anymamba metadata remove\n"
        ),
        "INSTALLER": "anymamba\n",
    }
    # The record owns only itself, so uninstalling it by name leaves anymamba whole.
    files["RECORD"] = "".join(f"{record.name}/{name},,\n" for name in [*files, "RECORD"])
    record.mkdir()
    for name, text in files.items():
        (record / name).write_text(text, encoding="utf-8")
