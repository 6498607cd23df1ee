"""The one door from Python to the Rust operators."""

from pathlib import Path
from typing import Any

from numpy import ndarray

from anymamba import _core

PACK_DIR = Path(__file__).parent / "_kernels"
_core.set_pack_dir(PACK_DIR)


def launch(operator: str, caller: str, *arguments: Any) -> None:
    """Run a Rust operator, which fills the outputs among its ``arguments``.

    Errors speak of the public function ``caller``. The first argument decides whether torch
    is involved.
    """
    if isinstance(arguments[0], ndarray):
        _core.run(operator, caller, arguments, True)
    else:
        import anymamba._torch as torch_side

        torch_side.launch(operator, caller, arguments)
