"""The one door from Python to the Rust operators."""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy import ndarray

from anymamba import _core

PACK_DIR = Path(__file__).parent / "_kernels"
_core.set_pack_dir(PACK_DIR)


def _is_eager() -> bool:
    """Whether Rust may be called at all. It then finds out whatever else observes torch."""
    torch = sys.modules.get("torch")
    return torch is None or not torch.compiler.is_dynamo_compiling()


def launch(operator: str, caller: str, *arguments: Any) -> None:
    """Run a Rust operator, which fills the outputs among its ``arguments``.

    Errors speak of the public function ``caller``. The first argument decides whether torch
    is involved. Its dispatcher costs several microseconds, so only calls that need it go there.
    """
    if isinstance(arguments[0], ndarray):
        _core.run(operator, caller, arguments, True)
    elif not (_is_eager() and _core.run(operator, caller, arguments, False)):
        import anymamba._torch as torch_side

        torch_side.dispatch(operator, caller, arguments)


def launch_eagerly(operator: str, caller: str, arguments: tuple[Any, ...]) -> Any:
    """Run a Rust operator into a new last argument like its first, and return that.

    This is the quickest way, and only for plain torch tensors that neither autograd nor a compiler
    follows. Otherwise it does nothing, and returns None.
    """
    return _core.run_into_new(operator, caller, arguments) if _is_eager() else None


def renaming(
    names: Mapping[str, str], function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Call ``function``. Its errors name arguments as the user does, who calls them ``names``."""
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
        raise
