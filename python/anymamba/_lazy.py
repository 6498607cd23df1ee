"""Package attributes that are imported on first use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_attributes(package: str, exports: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """Return a module ``__getattr__`` for ``package``.

    It finds the names in ``exports``, which maps each to the module that defines it, and the
    package's submodules. Upstream imports those eagerly, so its users reach them as attributes.
    """

    def find(name: str) -> Any:
        if exports is not None and name in exports:
            value = getattr(importlib.import_module(exports[name]), name)
            setattr(sys.modules[package], name, value)
            return value
        submodule = f"{package}.{name}"
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(submodule):
            return importlib.import_module(submodule)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
