"""A whole Mamba-1 layer as one autograd node: the inner block, its input projection and ``A``.

As separate nodes, their conversions and views would keep the host busy longer than the kernels run.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymamba._arrays import product_dtype, wants_gradient
from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.mamba_inner import backward_pass, forward_pass
from anymamba._autograd.token_matrices import (
    as_matrix,
    as_tokens,
    gradient_product,
    is_ragged,
    product,
)
from anymamba._ops.mamba_inner_steps import InnerArguments

_CALLER = "Mamba"


class Parameters(NamedTuple):
    """Those of a layer whose outer projections have no bias."""

    in_proj: Tensor
    x_proj: Tensor
    dt_proj: Tensor
    out_proj: Tensor
    conv1d: Tensor
    conv1d_bias: Tensor | None
    A_log: Tensor
    D: Tensor
    dt_bias: Tensor


def suits(hidden_states: Tensor, parameters: Parameters) -> bool:
    """Whether ``run`` takes this call. Other ways refuse, or convert, what it does not."""
    dtype, device = hidden_states.dtype, hidden_states.device
    (dim, rank), dstate = parameters.dt_proj.shape, parameters.A_log.shape[-1]
    return (
        all(each is None or each.device == device for each in parameters)
        and dtype in (torch.float32, torch.float16, torch.bfloat16)
        and product_dtype(hidden_states, dtype) == product_dtype(hidden_states, parameters[0].dtype)
        and parameters.in_proj.shape[0] == 2 * dim
        and parameters.x_proj.shape[0] == rank + 2 * dstate
    )


def _inner(xz: Tensor, A: Tensor, weights: list[Tensor], own: Parameters) -> InnerArguments:
    _, x_proj, dt_proj, out_proj = weights
    conv = (own.conv1d, own.conv1d_bias)
    return InnerArguments(xz, *conv, x_proj, dt_proj, out_proj, None, A, own.D, own.dt_bias, True)


def _project(hidden_states: Tensor, own: Parameters, channel_last: bool) -> list[Tensor]:
    """``xz``, ``A``, and the four projections' weights in the dtype of the products."""
    weights = [weight.to(hidden_states.dtype) for weight in own[:4]]
    like = hidden_states.mT
    xz = product(weights[0], as_matrix(like), channel_last)
    return [as_tokens(xz, like, 0, xz.shape[0]), own.A_log.float().exp().neg_(), *weights]


class _Layer(Function):
    @staticmethod
    def forward(ctx: Any, channel_last: bool, hidden_states: Tensor, *values: Any) -> Tensor:
        own = Parameters(*values)
        xz, A, *weights = _project(hidden_states, own, channel_last)
        out, features, checkpoints = forward_pass(_CALLER, _inner(xz, A, weights, own), True)
        # Every input is among them, so that a second derivative by any is refused.
        ctx.save_for_backward(hidden_states, xz, A, features, checkpoints, *weights, *values)
        ctx.channel_last = channel_last
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        hidden_states, xz, A, features, checkpoints, *values = ctx.saved_tensors
        weights, own = values[:4], Parameters(*values[4:])
        arguments, dtype = _inner(xz, A, weights, own), own.in_proj.dtype
        dxz, dconv, dbias, *dweights, _, dA, dD, ddt_bias = backward_pass(
            _CALLER, arguments, ctx.channel_last, (features, checkpoints), dout, dtype
        )
        dxz, dhidden, din_proj = as_matrix(dxz), None, None
        if ctx.needs_input_grad[1]:
            dhidden = torch.mm(dxz.t(), weights[0]).view(hidden_states.shape)
        if ctx.needs_input_grad[2]:
            din_proj = gradient_product(dxz, hidden_states.flatten(0, 1), dtype)
        return None, dhidden, din_proj, *dweights, dconv, dbias, dA.mul_(A), dD, ddt_bias


def run(hidden_states: Tensor, parameters: Parameters) -> Tensor:
    """The layer's output for ``(batch, seqlen, d_model)``."""
    hidden_states = hidden_states.to(product_dtype(hidden_states, hidden_states.dtype))
    # The order of `xz` that the scan reads fastest.
    channel_last = hidden_states.is_cpu or is_ragged(hidden_states.mT)
    if wants_gradient(hidden_states, *parameters):
        return _Layer.apply(channel_last, hidden_states, *parameters)
    xz, A, *weights = _project(hidden_states, parameters, channel_last)
    return forward_pass(_CALLER, _inner(xz, A, weights, parameters), False)[0]
