"""The language model's configuration."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class MambaConfig:
    """What ``config.json`` holds.

    Layers listed in ``attn_layer_idx`` are ``MHA(**attn_cfg)``. The others are ``Mamba`` or
    ``Mamba2``, as ``ssm_cfg["layer"]`` says, and take the rest of ``ssm_cfg``. A ``d_intermediate``
    above 0 adds an MLP of that size to each.
    """

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


def parse_config(entries: dict[str, Any], origin: str) -> MambaConfig:
    """Check the entries of a ``config.json``, which errors call ``origin``."""
    defaults = MambaConfig()
    known = [item.name for item in fields(defaults)]
    if unknown := sorted(entries.keys() - known):
        advice = (
            "This is a transformers checkpoint: load it with transformers.AutoModelForCausalLM."
            if "model_type" in entries
            else f"It may hold {known}."
        )
        raise ValueError(f"{origin} has the unknown entries {unknown}. {advice}")
    for name, value in entries.items():
        kind = type(getattr(defaults, name))
        if type(value) is not kind and not (value is None and kind in (dict, list)):
            raise ValueError(f"{origin}: {name} must be of type {kind.__name__}, got {value!r}")
        least = 0 if name == "d_intermediate" else 1
        if type(value) is int and value < least:
            raise ValueError(f"{origin}: {name} must be at least {least}, got {value}")
    layers = entries.get("attn_layer_idx") or []
    if any(type(layer) is not int for layer in layers):
        raise ValueError(f"{origin}: attn_layer_idx must list whole numbers, got {layers}")
    return MambaConfig(**entries)
