"""Have transformers send us CPU tensors.

From 5.25 it lists the devices that each kernel package runs on, and ours go by upstream's names,
which are listed as GPU only. A model file copies its entries when it is imported.
"""

import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODULE = "transformers.integrations.hub_kernels"
_PACKAGES = ("mamba_ssm", "causal_conv1d")


def open_cpu_path() -> None:
    """Unlist our packages now, or when transformers is imported: importing it takes seconds."""
    module = sys.modules.get(_MODULE)
    if module is None:
        if _HOOK not in sys.meta_path:
            sys.meta_path.insert(0, _HOOK)
    elif _unlist(module) and (early := _imported_model_files()):
        warnings.warn(
            f"anymamba.activate() came after transformers loaded {', '.join(early)}, which will "
            "keep their slow torch code for CPU tensors. Call activate() earlier.",
            stacklevel=3,
        )


def _unlist(module: ModuleType) -> bool:
    """Remove our packages from the device list, and say whether any was on it."""
    devices = getattr(module, "_PACKAGE_SUPPORTED_DEVICES", {})
    listed = [package for package in _PACKAGES if package in devices]
    for package in listed:
        del devices[package]
    return bool(listed)


def _imported_model_files() -> list[str]:
    return [
        name.rpartition(".")[2]
        for name, module in list(sys.modules.items())
        if name.startswith("transformers.models.")
        and ".modeling_" in name
        and "causal_conv1d_fn" in getattr(module, "__dict__", ())
    ]


class _UnlistOnImport(MetaPathFinder, Loader):
    """Lets the usual loader run transformers' module, then edits its list."""

    def __init__(self) -> None:
        self._searching = False
        self._loader: Loader | None = None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != _MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None and module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _unlist(module)


_HOOK = _UnlistOnImport()
