"""The gradients of the residual and gated norms."""

from typing import Any

import torch
from torch import Tensor

from anymamba._arrays import attribute, empty_dense
from anymamba._autograd.guards import Function, first_order
from anymamba._native import launch
from anymamba._ops.gated_norm import gated_norm_backward, gated_norm_forward
from anymamba._ops.norm import norm_forward


class GatedNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        caller: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        z: Tensor | None,
        eps: float,
        group_size: int | None,
        before: bool,
        is_rms: bool,
    ) -> Tensor:
        out = gated_norm_forward(caller, x, weight, bias, z, eps, group_size, before, is_rms)
        ctx.save_for_backward(x, weight, bias, z)
        ctx.caller, ctx.options = caller, (eps, group_size, before, is_rms)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        gradients = gated_norm_backward(ctx.caller, dout, *ctx.saved_tensors, *ctx.options)
        return None, *gradients, None, None, None, None


class _SumAndNorm(Function):
    """Returns the norm and the sum, and saves only the sum."""

    @staticmethod
    def forward(
        ctx: Any,
        caller: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        eps: float,
        is_rms: bool,
        sum_dtype: torch.dtype,
        uses_sum: bool,
    ) -> tuple[Tensor, Any]:
        out, total = norm_forward(caller, x, weight, bias, residual, eps, is_rms, sum_dtype)
        ctx.save_for_backward(total, weight, bias)
        ctx.dtypes = (x.dtype, None if residual is None else residual.dtype)
        ctx.caller, ctx.eps, ctx.is_rms = caller, eps, is_rms
        if not uses_sum and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias = ctx.saved_tensors
        caller, (x_dtype, residual_dtype) = ctx.caller, ctx.dtypes
        dx, dweight = (
            empty_dense(caller, "x", total, x_dtype),
            empty_dense(caller, "weight", weight),
        )
        dbias = None if bias is None else empty_dense(caller, "bias", bias)
        # x and the residual have one gradient, so one tensor serves both where their dtypes agree.
        copy = None
        if residual_dtype is not None and residual_dtype != x_dtype:
            copy = empty_dense(caller, "residual", total, residual_dtype)
        if dout is None:
            dout = torch.zeros_like(dx)
        launch(
            "norm_backward", caller, total, weight, bias, dtotal, None, dout, dx, copy,
            dweight, dbias, None, ctx.eps, None, False, ctx.is_rms,
        )  # fmt: skip
        dresidual = dx if residual_dtype == x_dtype else copy
        return None, dx, dweight, dbias, dresidual, None, None, None, None


def residual_norm(
    caller: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    is_rms: bool,
    sum_dtype: Any,
) -> tuple[Tensor, Tensor | None]:
    """``norm_forward``, recorded by autograd."""
    if residual is None and sum_dtype is None:
        return GatedNorm.apply(caller, x, weight, bias, None, eps, None, False, is_rms), None
    # Backward reads the sum, so it is kept at least as precisely as both of its terms.
    dtypes = (attribute(x, "dtype"), attribute(residual, "dtype"))
    kept = dtypes[0] if dtypes[0] == dtypes[1] else torch.float32
    uses_sum = sum_dtype is not None
    out, total = _SumAndNorm.apply(caller, x, weight, bias, residual, eps, is_rms, kept, uses_sum)
    if not uses_sum:
        return out, None
    return out, total if residual is None else total.to(sum_dtype)
