"""Upstream's determinism switch. Our gradients always repeat bit for bit, so it only reports."""

import os

import torch

_override: bool | None = None


def use_deterministic_mode() -> bool:
    """Whether bit-repeatable gradients were asked for.

    ``set_deterministic_mode`` decides first, then ``MAMBA_DETERMINISTIC``, then torch's own flag.
    """
    if _override is not None:
        return _override
    variable = os.environ.get("MAMBA_DETERMINISTIC")
    if variable:
        return variable == "1"
    return torch.are_deterministic_algorithms_enabled()


def set_deterministic_mode(value: bool | None) -> None:
    """Fix what ``use_deterministic_mode`` reports. ``None`` lifts the override."""
    global _override
    _override = value
