"""Mamba-1's inner block as one autograd node, which keeps little more than its input.

Activations are stored in the order that the kernels read fastest.
"""

from typing import Any

import torch
from torch import Tensor

from anymamba._arrays import wants_gradient
from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.scan_checkpoints import empty_checkpoints, for_saving, from_saved
from anymamba._autograd.token_matrices import (
    as_matrix,
    as_tokens,
    empty_tokens,
    gradient_product,
    is_ragged,
    product,
)
from anymamba._ops.conv import conv_backward, conv_forward
from anymamba._ops.mamba_inner_steps import InnerArguments
from anymamba._ops.scan import ScanInputs, scan_backward, scan_forward


def _coefficients(features: Tensor, like: Tensor, rank: int, dstate: int) -> tuple[Tensor, Tensor]:
    last = features.shape[0] - dstate
    return as_tokens(features, like, rank, dstate), as_tokens(features, like, last, dstate)


def _scan_inputs(
    caller: str, arguments: InnerArguments, channel_last: bool, features: Tensor | None
) -> tuple[ScanInputs, Tensor, Tensor]:
    """Everything before the scan: its inputs, the convolution's, and the small ``features``.

    Backward passes those that forward returned.
    """
    x, z = arguments.xz.chunk(2, dim=1)
    projection, expansion = arguments.x_proj_weight, arguments.delta_proj_weight
    (dim, rank), dstate = expansion.shape, arguments.A.shape[1]
    x, u = x.to(projection.dtype), empty_tokens(x, dim, channel_last, projection.dtype)
    conv_forward(caller, x, arguments.conv1d_weight.flatten(1), arguments.conv1d_bias, True, out=u)
    ragged = is_ragged(u)
    if features is None:
        features = product(projection, as_matrix(u), ragged)
    delta = as_tokens(product(expansion, features[:rank], ragged), u, 0, dim)
    B, C = _coefficients(features, u, rank, dstate)
    rest = (arguments.D, z, arguments.delta_bias, None, None, None, arguments.delta_softplus)
    return ScanInputs(u, delta, arguments.A, B, C, *rest), x, features


def forward_pass(
    caller: str, arguments: InnerArguments, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the two tensors that ``backward_pass`` needs beside ``arguments``."""
    inputs, _, features = _scan_inputs(caller, arguments, arguments.xz.stride(1) == 1, None)
    checkpoints = empty_checkpoints(inputs) if for_backward else None
    batch, dim, seqlen = inputs.u.shape
    y = empty_tokens(inputs.u, dim, is_ragged(inputs.u), inputs.u.dtype)
    scan_forward(caller, inputs, y, None, checkpoints)
    weight, bias = arguments.out_proj_weight, arguments.out_proj_bias
    out = torch.nn.functional.linear(as_matrix(y).t(), weight, bias)
    # Not a view: autograd forbids changing one that a custom function returned.
    out = torch.ops.aten._unsafe_view.default(out, (batch, seqlen, weight.shape[0]))
    return out, features, for_saving(checkpoints)


def backward_pass(
    caller: str,
    arguments: InnerArguments,
    channel_last: bool,
    kept: tuple[Tensor, Tensor | None],
    dout: Tensor,
    weight_dtype: torch.dtype,
) -> list[Any]:
    """The gradients of the tensors in ``arguments``.

    ``channel_last`` is the order that ``xz`` had in forward, and ``weight_dtype`` the dtype that
    the projections' weights were converted from.
    """
    inputs, x, features = _scan_inputs(caller, arguments, channel_last, kept[0])
    u, expansion = inputs.u, arguments.delta_proj_weight
    (dim, rank), dstate, ragged = expansion.shape, inputs.A.shape[1], is_ragged(u)

    dout = dout.flatten(0, 1).t()
    dy = as_tokens(product(arguments.out_proj_weight.t(), dout, ragged), u, 0, dim)
    dxz = empty_tokens(u, 2 * dim, channel_last, u.dtype)
    dx, dz = dxz[:, :dim], dxz[:, dim:]
    # The scan's output borrows the room of dx, unless its rows there would slow a product.
    y = dx if channel_last or not ragged else torch.empty_like(dy)
    checkpoints, du = from_saved(kept[1], u)
    is_full = features.shape[0] == rank + 2 * dstate
    dfeatures = torch.empty_like(features) if is_full else torch.zeros_like(features)
    dB, dC = _coefficients(dfeatures, u, rank, dstate)
    du, ddelta, dA, _, _, dD, _, ddelta_bias, _ = scan_backward(
        caller, inputs, checkpoints, dy, out=y, du=du, dB=dB, dC=dC, dz=dz
    )
    del inputs, dy
    dout_weight = gradient_product(dout, as_matrix(y).t(), weight_dtype)
    dout_bias = None if arguments.out_proj_bias is None else dout.sum(1)
    del y

    ddelta = as_matrix(ddelta)
    dexpansion = gradient_product(ddelta, features[:rank].t(), weight_dtype)
    dfeatures[:rank] = torch.mm(expansion.t(), ddelta)
    dprojection = gradient_product(dfeatures, as_matrix(u).t(), weight_dtype)
    as_matrix(du).addmm_(arguments.x_proj_weight.t(), dfeatures)
    weight, bias = arguments.conv1d_weight.flatten(1), arguments.conv1d_bias
    _, dweight, dbias, _ = conv_backward(caller, du, x, weight, bias, True, dx=dx)
    dweights = (dweight.unsqueeze(1), dbias, dprojection, dexpansion, dout_weight, dout_bias)
    return [dxz, *dweights, dA, dD, ddelta_bias]


class _Inner(Function):
    @staticmethod
    def forward(ctx: Any, caller: str, *values: Any) -> Tensor:
        arguments = InnerArguments(*values)
        out, features, checkpoints = forward_pass(caller, arguments, True)
        ctx.save_for_backward(features, checkpoints, *values[:-1])
        ctx.caller, ctx.delta_softplus = caller, arguments.delta_softplus
        ctx.channel_last = arguments.xz.stride(1) == 1
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        features, checkpoints, *values = ctx.saved_tensors
        arguments = InnerArguments(*[*values, ctx.delta_softplus])
        kept, dtype = (features, checkpoints), features.dtype
        gradients = backward_pass(ctx.caller, arguments, ctx.channel_last, kept, dout, dtype)
        return None, *gradients, None


def run(caller: str, arguments: InnerArguments) -> Tensor:
    """The block, with projected ``B`` and ``C`` and a real ``A``."""
    if wants_gradient(*arguments[:-1]):
        return _Inner.apply(caller, *arguments)
    return forward_pass(caller, arguments, False)[0]
