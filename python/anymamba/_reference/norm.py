"""The residual and gated norms in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _normalised(x: Tensor, eps: float, is_rms_norm: bool) -> Tensor:
    centred = x if is_rms_norm else x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x * weight if bias is None else x * weight + bias


def _dropped(x: Tensor, dropout_p: float, keep: Tensor | None) -> Tensor:
    if dropout_p == 0.0:
        return x
    return F.dropout(x, dropout_p) if keep is None else torch.where(keep, x / (1 - dropout_p), 0)


def _residual_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    x1: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    eps: float,
    dropout_p: float,
    rowscale: Tensor | None,
    prenorm: bool,
    masks: tuple[Tensor | None, Tensor | None],
    upcast: bool,
    is_rms_norm: bool,
) -> Tensor | tuple[Tensor, ...]:
    if x1 is not None and rowscale is not None:
        raise ValueError("x1 and rowscale cannot be used together")
    total = _widened(x) if upcast else x
    if rowscale is not None:
        total = total * rowscale.unsqueeze(-1)
    total = _dropped(total, dropout_p, masks[0])
    if x1 is not None:
        total = total + _dropped(_widened(x1) if upcast else x1, dropout_p, masks[1])
    if residual is not None:
        total = (total + residual).to(total.dtype)
    normalised = _normalised(_widened(total), eps, is_rms_norm)
    results = [_affine(normalised, weight, bias).to(x.dtype)]
    if weight1 is not None:
        results.append(_affine(normalised, weight1, bias1).to(x.dtype))
    if prenorm:
        results.append(total)
    return results[0] if len(results) == 1 else tuple(results)


def layer_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`layer_norm_fn` in plain torch. `upcast` forms the sum in float32, as the kernels do."""
    masks = (dropout_mask, dropout_mask1)
    inputs = (x, weight, bias, residual, x1, weight1, bias1)
    return _residual_norm(*inputs, eps, dropout_p, rowscale, prenorm, masks, upcast, False)


def rms_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`rms_norm_fn` in plain torch. `upcast` forms the sum in float32, as the kernels do."""
    masks = (dropout_mask, dropout_mask1)
    inputs = (x, weight, bias, residual, x1, weight1, bias1)
    return _residual_norm(*inputs, eps, dropout_p, rowscale, prenorm, masks, upcast, True)


def gated_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
    upcast: bool = True,
) -> Tensor:
    """`layernorm_fn` in plain torch. `upcast` computes in float32, as the kernels do."""
    value = _widened(x) if upcast else x
    gate = None if z is None else F.silu(_widened(z) if upcast else z)
    if gate is not None and not norm_before_gate:
        value = value * gate
    width = group_size or x.shape[-1]
    groups = value.unflatten(-1, (x.shape[-1] // width, width))
    value = _affine(_normalised(groups, eps, is_rms_norm).flatten(-2), weight, bias)
    if gate is not None and norm_before_gate:
        value = value * gate
    return value.to(x.dtype)


def gated_rms_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    upcast: bool = True,
) -> Tensor:
    """`rmsnorm_fn` in plain torch."""
    return gated_norm_ref(x, weight, bias, z, eps, group_size, norm_before_gate, True, upcast)
