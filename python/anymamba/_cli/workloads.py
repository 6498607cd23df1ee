"""Calls of each operator as models make them, at any size, on seeded inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import anymamba
from anymamba._cli.calls import Call
from anymamba._reference import conv, norm, scan, ssd, state_update

WIDTH = 4


@dataclasses.dataclass
class Inputs:
    """Draws on the CPU, so that every device is given the same numbers."""

    device: torch.device
    dtype: torch.dtype
    gradients: bool = True

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def _placed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype).to(self.device).requires_grad_(self.gradients)

    def activation(self, *shape: int, scale: float = 1.0, transposed: bool = False) -> Tensor:
        """``transposed`` stores the last two axes in the other order."""
        values = torch.randn(shape, generator=self._generator) * scale
        return self._placed(values.mT.contiguous().mT if transposed else values, self.dtype)

    def parameter(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        values = torch.empty(shape).uniform_(low, high, generator=self._generator)
        return self._placed(values, torch.float32)

    def rates(self, *shape: int, is_complex: bool = False) -> Tensor:
        """``A``. With ``step_bias``, a state lasts from a few tokens to a few hundred."""
        real = self.parameter(*shape, low=-2.0, high=-0.1)
        if not is_complex:
            return real
        return self._placed(torch.complex(real, self.parameter(*shape)).detach(), torch.complex64)

    def step_bias(self, *shape: int) -> Tensor:
        return self.parameter(*shape, low=-5.0, high=-2.0)

    def indices(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def without_gradients(self) -> "Inputs":
        return dataclasses.replace(self, gradients=False)


def describe(**sizes: object) -> str:
    """``"batch 2, channel last"`` from ``batch=2, channel_last=True, other=False``."""
    words = (
        name.replace("_", " ") if size is True else f"{name} {size}"
        for name, size in sizes.items()
        if size is not False
    )
    return ", ".join(words)


def causal_conv1d(
    draw: Inputs, batch: int, dim: int, seqlen: int, *, channel_last: bool = False
) -> Call:
    arguments = {
        "x": draw.activation(batch, dim, seqlen, transposed=channel_last),
        "weight": draw.parameter(dim, WIDTH),
        "bias": draw.parameter(dim),
        "activation": "silu",
    }
    shape = describe(batch=batch, dim=dim, seqlen=seqlen, channel_last=channel_last)
    return Call(anymamba.causal_conv1d_fn, conv.causal_conv1d_ref, shape, arguments)


def causal_conv1d_update(draw: Inputs, batch: int, dim: int) -> Call:
    draw = draw.without_gradients()
    arguments = {
        "x": draw.activation(batch, dim),
        "conv_state": draw.activation(batch, dim, WIDTH, transposed=True),
        "weight": draw.parameter(dim, WIDTH),
        "bias": draw.parameter(dim),
        "activation": "silu",
    }
    functions = anymamba.causal_conv1d_update, conv.causal_conv1d_update_ref
    return Call(*functions, describe(batch=batch, dim=dim), arguments, ("conv_state",))


def selective_scan(
    draw: Inputs, batch: int, dim: int, seqlen: int, dstate: int = 16, *, is_complex: bool = False
) -> Call:
    arguments = {
        "u": draw.activation(batch, dim, seqlen),
        "delta": draw.activation(batch, dim, seqlen),
        "A": draw.rates(dim, dstate, is_complex=is_complex),
        "B": draw.activation(batch, dstate, seqlen << is_complex),
        "C": draw.activation(batch, dstate, seqlen << is_complex),
        "D": draw.parameter(dim),
        "z": draw.activation(batch, dim, seqlen),
        "delta_bias": draw.step_bias(dim),
        "delta_softplus": True,
    }
    shape = describe(batch=batch, dim=dim, seqlen=seqlen, dstate=dstate, complex=is_complex)
    return Call(anymamba.selective_scan_fn, scan.selective_scan_ref, shape, arguments)


def chunk_scan(
    draw: Inputs, batch: int, seqlen: int, nheads: int, headdim: int = 64, dstate: int = 128
) -> Call:
    arguments = {
        "x": draw.activation(batch, seqlen, nheads, headdim),
        "dt": draw.activation(batch, seqlen, nheads),
        "A": draw.rates(nheads),
        "B": draw.activation(batch, seqlen, 1, dstate),
        "C": draw.activation(batch, seqlen, 1, dstate),
        "chunk_size": 64,
        "D": draw.parameter(nheads),
        "dt_bias": draw.step_bias(nheads),
        "dt_softplus": True,
    }
    shape = describe(batch=batch, seqlen=seqlen, nheads=nheads, headdim=headdim, dstate=dstate)
    return Call(
        anymamba.mamba_chunk_scan_combined, ssd.ssd_chunk_scan_combined_ref, shape, arguments
    )


def selective_state_update(
    draw: Inputs, batch: int, dim: int, dstate: int, *, nheads: int | None = None
) -> Call:
    """Mamba-1's step, or with ``nheads`` Mamba-2's, whose ``dim`` is the size of a head."""
    draw = draw.without_gradients()
    rows: tuple[int, ...]
    groups: tuple[int, ...]
    own: tuple[int, ...]
    if nheads is None:
        rows, groups, own = (dim,), (), (dim,)
        rates = draw.rates(dim, dstate)
    else:
        rows, groups, own = (nheads, dim), (1,), (nheads, 1)
        rates = draw.rates(nheads, 1, 1).expand(nheads, dim, dstate)
    arguments = {
        "x": draw.activation(batch, *rows),
        "state": draw.parameter(batch, *rows, dstate),
        "dt": draw.activation(batch, *own).expand(batch, *rows),
        "A": rates,
        "B": draw.activation(batch, *groups, dstate),
        "C": draw.activation(batch, *groups, dstate),
        "D": draw.parameter(*own).expand(rows),
        "z": draw.activation(batch, *rows),
        "dt_bias": draw.step_bias(*own).expand(rows),
        "dt_softplus": True,
    }
    functions = anymamba.selective_state_update, state_update.selective_state_update_ref
    shape = describe(batch=batch, nheads=nheads or False, dim=dim, dstate=dstate)
    return Call(*functions, shape, arguments, ("state",))


def gated_norm(draw: Inputs, rows: int, dim: int, groups: int = 1) -> Call:
    arguments = {
        "x": draw.activation(rows, dim),
        "weight": draw.parameter(dim),
        "bias": None,
        "z": draw.activation(rows, dim),
        "group_size": dim // groups,
        "norm_before_gate": False,
    }
    shape = describe(rows=rows, dim=dim, groups=groups > 1 and groups)
    return Call(anymamba.rmsnorm_fn, norm.gated_rms_norm_ref, shape, arguments)


def residual_norm(draw: Inputs, rows: int, dim: int, *, is_rms_norm: bool = True) -> Call:
    arguments = {
        "x": draw.activation(rows, dim),
        "weight": draw.parameter(dim),
        "bias": None if is_rms_norm else draw.parameter(dim),
        "residual": draw.parameter(rows, dim),
        "prenorm": True,
    }
    shape = describe(rows=rows, dim=dim)
    if is_rms_norm:
        return Call(anymamba.rms_norm_fn, norm.rms_norm_ref, shape, arguments)
    return Call(anymamba.layer_norm_fn, norm.layer_norm_ref, shape, arguments)
