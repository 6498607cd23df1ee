"""Calling a projection that the user may have wrapped, quantised or hooked."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as registry

from anymamba._ops.skinny_linear import skinny_linear, suits_skinny_linear


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether ``layer`` is just a ``kind``, so that using its weight equals calling it."""
    return (
        type(layer) is kind
        and type(layer.weight) in (nn.Parameter, Tensor)
        and "forward" not in layer.__dict__
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
        and not (registry._global_forward_hooks or registry._global_forward_pre_hooks)
    )


def project(layer: nn.Linear, x: Tensor) -> Tensor:
    """``layer(x)``."""
    if _is_decode_sized(layer, x):
        return skinny_linear(x, layer.weight, layer.bias)
    out: Tensor = layer(x)
    return out


def project_swiglu(layer: nn.Linear, x: Tensor) -> Tensor:
    """The first half of ``layer(x)`` times the silu of the second."""
    if _is_decode_sized(layer, x):
        return skinny_linear(x, layer.weight, layer.bias, swiglu=True)
    value, gate = layer(x).chunk(2, dim=-1)
    out: Tensor = value * F.silu(gate)
    return out


def _is_decode_sized(layer: nn.Linear, x: Tensor) -> bool:
    return (
        x.is_cuda
        and not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled()
        and not torch._C._are_functorch_transforms_active()
        and type(x) is Tensor
        and is_plain(layer)
        and suits_skinny_linear(x, layer.weight)
    )
