"""The ``anymamba`` command.

Each subcommand is a module with ``HELP``, ``configure(parser)`` and ``run(options)``, which
returns the exit status. They import torch only in ``run``, so that help is instant and ``doctor``
works when torch does not.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from anymamba import __version__

_COMMANDS = ("demo", "doctor", "selftest", "bench", "kernels", "metadata")


def _parser() -> argparse.ArgumentParser:
    description = "Mamba kernels for AMD, NVIDIA and CPU. With no command, runs the demo."
    parser = argparse.ArgumentParser(prog="anymamba", description=description)
    parser.add_argument("--version", action="version", version=f"anymamba {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(
        list(sys.argv[1:] if arguments is None else arguments) or ["demo"]
    )
    try:
        return int(options.run(options))
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"anymamba {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
