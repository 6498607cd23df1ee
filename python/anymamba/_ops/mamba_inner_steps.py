"""Mamba-1's inner block as a chain of differentiable calls, with every option."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class InnerArguments(NamedTuple):
    """What every call of ``mamba_inner_fn`` has."""

    xz: Tensor
    conv1d_weight: Tensor
    conv1d_bias: Tensor | None
    x_proj_weight: Tensor
    delta_proj_weight: Tensor
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    delta_bias: Tensor | None
    delta_softplus: bool


class Norms(NamedTuple):
    """The weights of the RMS norms that some models apply before the scan."""

    B: Tensor | None = None
    C: Tensor | None = None
    delta: Tensor | None = None
    eps: float = 1e-6


_NO_NORMS = Norms()


def _normalized(values: Tensor, weight: Tensor | None, eps: float, axis: int) -> Tensor:
    if weight is None:
        return values
    wide = values.to(torch.promote_types(values.dtype, torch.float32)).movedim(axis, -1)
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
    return scaled.to(values.dtype).movedim(-1, axis)


def _coefficients(features: Tensor, bias: Tensor | None, is_complex: bool) -> Tensor:
    """``B`` or ``C`` as the scan takes it, from ``(batch, seqlen, features)``."""
    if bias is not None:
        features = features + bias.to(features.dtype)
    if is_complex:
        return features.unflatten(-1, (-1, 2)).transpose(1, 2).flatten(2)
    return features.mT


def compose(
    convolve: Callable[..., Any],
    scan: Callable[..., Any],
    arguments: InnerArguments,
    given: tuple[Tensor | None, Tensor | None],
    biases: tuple[Tensor | None, Tensor | None],
    norms: Norms = _NO_NORMS,
) -> Tensor:
    """The block over these two operators. ``given`` and ``biases`` are those of B and C."""
    A = arguments.A
    x, z = arguments.xz.chunk(2, dim=1)
    weight = arguments.conv1d_weight.flatten(1)
    x = convolve(x, weight, arguments.conv1d_bias, activation="silu")
    features = F.linear(x.mT, arguments.x_proj_weight)

    rank, width = arguments.delta_proj_weight.shape[1], A.shape[1] * (1 + A.is_complex())
    delta = F.linear(features[..., :rank], arguments.delta_proj_weight).mT
    B, C = given
    if B is None:
        B = _coefficients(features[..., rank : rank + width], biases[0], A.is_complex())
    if C is None:
        C = _coefficients(features[..., features.shape[-1] - width :], biases[1], A.is_complex())
    B = _normalized(B, norms.B, norms.eps, -1 if B.ndim == 2 else -2)
    C = _normalized(C, norms.C, norms.eps, -1 if C.ndim == 2 else -2)
    delta = _normalized(delta, norms.delta, norms.eps, 1)

    y = scan(x, delta, A, B, C, arguments.D, z, arguments.delta_bias, arguments.delta_softplus)
    weight, bias = arguments.out_proj_weight, arguments.out_proj_bias
    return F.linear(y.mT, weight, None if bias is None else bias.to(weight.dtype))
