"""Make upstream's import names lead to anymamba."""

import os
import sys
from pathlib import Path
from types import ModuleType

from anymamba._transformers import open_cpu_path

DROPIN_FOLDER = Path(__file__).resolve().parent / "_dropin"
NAMES = ("mamba_ssm", "causal_conv1d", "selective_scan_cuda", "causal_conv1d_cuda")
# Consumers compare these with upstream's releases: they name the ones whose interface we have.
UPSTREAM_VERSIONS = {"mamba_ssm": "2.3.2.post1", "causal_conv1d": "1.7.0"}


def activate() -> None:
    """Make ``mamba_ssm``, ``causal_conv1d`` and their two ``_cuda`` modules import anymamba.

    A plain install does that by itself. Call this first thing in a program when upstream's
    packages are installed too, when anymamba went in with ``pip install --target``, or to have
    transformers 5.25 and later send us CPU tensors. It may be called again.

    Raises:
        RuntimeError: one of upstream's packages is already imported. Nothing is changed.
    """
    for name in NAMES:
        module = sys.modules.get(name)
        if module is not None and not _is_ours(module):
            origin = getattr(module, "__file__", None) or "another package"
            raise RuntimeError(
                f"anymamba.activate(): {name} is already imported from {origin}. Call activate() "
                f"earlier, before anything imports {name} (transformers' model files do)."
            )
    folder = os.fspath(DROPIN_FOLDER)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    open_cpu_path()


def _is_ours(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve().is_relative_to(DROPIN_FOLDER)
