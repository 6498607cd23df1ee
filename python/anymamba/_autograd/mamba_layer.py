"""A whole Mamba-1 layer as one autograd node: the inner block, its input projection and ``A``.

As separate nodes, their conversions and views would keep the host busy longer than the kernels run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymamba._arrays import product_dtype, wants_gradient
from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.mamba_inner import backward_pass, forward_pass
from anymamba._autograd.token_matrices import (
    Grid,
    as_matrix,
    as_tokens,
    converted,
    gradient_product,
    grid_of,
    product,
)
from anymamba._ops.mamba_inner_steps import InnerArguments
from anymamba._torch import is_observed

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


def _inner(xz: Tensor, A: Tensor, weights: Sequence[Tensor], own: Parameters) -> InnerArguments:
    _, x_proj, dt_proj, out_proj = weights
    conv = (own.conv1d, own.conv1d_bias)
    return InnerArguments(xz, *conv, x_proj, dt_proj, out_proj, None, A, own.D, own.dt_bias, True)


def _forward(
    hidden_states: Tensor, own: Parameters, for_backward: bool
) -> tuple[Tensor, bool, tuple[Any, ...]]:
    """The output, the order of ``xz``, and the tensors that backward needs."""
    grid = grid_of(hidden_states, hidden_states.shape[0], hidden_states.shape[1])
    weights = converted(grid, own[:4], hidden_states.dtype)
    channel_last = _suits_channel_last(grid, hidden_states)
    xz = product(weights[0], hidden_states.flatten(0, 1).t(), channel_last)
    xz, A = as_tokens(grid, xz, 0, xz.shape[0]), own.A_log.float().exp().neg_()
    out, *kept = forward_pass(_CALLER, grid, _inner(xz, A, weights, own), for_backward)
    return out, channel_last, (xz, A, *kept, *weights)


def _suits_channel_last(grid: Grid, hidden_states: Tensor) -> bool:
    """Whether the scan reads ``xz`` fastest in that order."""
    return hidden_states.is_cpu or grid.is_ragged


class _Layer(Function):
    """A ``source`` is what autocast made the input from, and takes the gradient in its place."""

    @staticmethod
    def forward(ctx: Any, source: Tensor | None, hidden_states: Tensor, *values: Any) -> Tensor:
        out, ctx.channel_last, kept = _forward(hidden_states, Parameters(*values), True)
        # With these inputs among them, a second derivative by any is refused.
        ctx.save_for_backward(hidden_states, *kept, *values)
        ctx.source_dtype = None if source is None else source.dtype
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        hidden_states, xz, A, features, checkpoints, *values = ctx.saved_tensors
        weights, own = values[:4], Parameters(*values[4:])
        grid = grid_of(xz, xz.shape[0], xz.shape[2])
        arguments, dtype = _inner(xz, A, weights, own), own.in_proj.dtype
        dxz, dconv, dbias, *dweights, _, dA, dD, ddt_bias = backward_pass(
            _CALLER, grid, arguments, ctx.channel_last, (features, checkpoints), dout, dtype
        )
        dxz, dinput, din_proj = as_matrix(grid, dxz), None, None
        if ctx.needs_input_grad[1]:
            dinput = gradient_product(grid, dxz.t(), weights[0], ctx.source_dtype or xz.dtype)
            dinput = dinput.view(hidden_states.shape)
        if ctx.needs_input_grad[2]:
            din_proj = gradient_product(grid, dxz, hidden_states.flatten(0, 1), dtype)
        dinputs = (None, dinput) if ctx.source_dtype is None else (dinput, None)
        return *dinputs, din_proj, *dweights, dconv, dbias, dA.mul_(A), dD, ddt_bias


def run(source: Tensor, parameters: Parameters) -> Tensor:
    """The layer's output for ``(batch, seqlen, d_model)``."""
    hidden_states = source.to(product_dtype(source, source.dtype))
    if not wants_gradient(source, *parameters):
        return _forward(hidden_states, parameters, False)[0]
    bypasses = not is_observed() and hidden_states is not source
    return _Layer.apply(source if bypasses else None, hidden_states, *parameters)
