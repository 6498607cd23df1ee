"""A content-addressed store of build results, safe to share between processes and checkouts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from .sources import ROOT, BuildError


def cached(hash_inputs: Callable[[], str], make: Callable[[Path], None]) -> Path:
    """The folder stored for these inputs. The first time, `make` is given an empty one to fill."""
    key = hash_inputs()
    store = Path(os.environ.get("ANYMAMBA_BUILD_CACHE") or ROOT / "build" / "cache")
    folder = store / key[:32]
    if folder.is_dir():
        return folder
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            if hash_inputs() != key:
                raise BuildError("a source file changed while it was being compiled")
            draft.rename(folder)
    return folder


def write_atomically(path: Path, contents: bytes) -> None:
    """Writes `path` so that no reader, and no interruption, leaves half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(contents)
    draft.replace(path)
