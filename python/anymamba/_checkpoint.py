"""Checkpoint files: a ``config.json`` and weights, in a folder or on the Hugging Face Hub."""

import importlib
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

CONFIG = "config.json"
PICKLE = "pytorch_model.bin"
SAFETENSORS = "model.safetensors"

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load_config(source: Source) -> dict[str, Any]:
    """The contents of the ``config.json`` of a folder or a hub id."""
    path = _find(source, CONFIG)
    if path is None:
        raise FileNotFoundError(f"{source} has no {CONFIG}")
    return _read_json(path)


def load_weights(source: Source, preferred: str = PICKLE) -> dict[str, Tensor]:
    """The state dict of a folder or a hub id, on the CPU. It may be in shards.

    Where both formats exist, ``preferred`` wins. Callers name the one that they write.
    """
    for name in sorted((PICKLE, SAFETENSORS), key=lambda name: name != preferred):
        if path := _find(source, name):
            return _read_tensors(path)
        if index := _find(source, f"{name}.index.json"):
            return _read_shards(source, index)
    raise FileNotFoundError(f"{source} has neither {PICKLE} nor {SAFETENSORS}")


def save(
    directory: Source, config: Mapping[str, Any], weights: dict[str, Tensor], name: str = PICKLE
) -> None:
    """Write a checkpoint. If writing fails, an earlier one in ``directory`` is left whole."""
    text = json.dumps(config, indent=4) + "\n"
    write: Callable[[Path], object] = partial(torch.save, weights)
    if name == SAFETENSORS:
        packed = {key: value.contiguous() for key, value in weights.items()}
        write = partial(_optional("safetensors.torch", f"Writing {name}").save_file, packed)
    folder = Path(directory).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {file: folder / f"{file}.{os.getpid()}.tmp" for file in (name, CONFIG)}
    try:
        write(drafts[name])
        drafts[CONFIG].write_text(text, encoding="utf-8")
        for file, draft in drafts.items():
            draft.replace(folder / file)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _find(source: Source, name: str) -> Path | None:
    """The local path of the file ``name``, downloaded if need be, or None if there is none."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise NotADirectoryError(f"{source} is a file: name the folder that holds {CONFIG}")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"there is no folder {source}")
    hub = _optional("huggingface_hub", f"There is no folder {source}, and downloading a model")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:
        # Offline, a file that the hub lacks looks like one that is not in the local cache.
        missing = importlib.import_module("huggingface_hub.utils").EntryNotFoundError
        if isinstance(error, missing) and name != CONFIG:
            return None
        raise OSError(
            f"there is no folder {source}, and the Hugging Face Hub gave no {name}: {error}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-16 and byte-order marks.
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(contents).__name__}")
    return contents


def _read_shards(source: Source, index: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for shard in sorted(set(_read_json(index).get("weight_map", {}).values())):
        path = _find(source, shard)
        if path is None:
            raise FileNotFoundError(f"{source} has no {shard}, which {index.name} names")
        weights |= _read_tensors(path)
    return weights


def _read_tensors(path: Path) -> dict[str, Tensor]:
    read: Callable[[Path], Any] = partial(torch.load, map_location="cpu", weights_only=True)
    if path.suffix == ".safetensors":
        read = _optional("safetensors.torch", f"Reading {path}").load_file
    try:
        weights = read(path)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, incomplete, or holds more than tensors: {error}"
        ) from error
    if not isinstance(weights, dict) or not all(isinstance(v, Tensor) for v in weights.values()):
        raise ValueError(f"{path} must hold a state dict, which maps names to tensors")
    return weights


def _optional(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
