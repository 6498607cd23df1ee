"""Mamba-1's inner block as one autograd node, which keeps little more than its input.

Each product is one matrix multiplication over all the tokens. Activations are seen as
``(channels, batch * seqlen)`` matrices, stored in the order that the kernels read fastest.
"""

from typing import Any

import torch
from torch import Tensor

from anymamba._arrays import wants_gradient
from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.scan_checkpoints import empty_checkpoints, for_saving, from_saved
from anymamba._ops.conv import conv_backward, conv_forward
from anymamba._ops.mamba_inner_steps import InnerArguments
from anymamba._ops.scan import ScanInputs, scan_backward, scan_forward


def _matrix(tokens: Tensor) -> Tensor:
    """``(batch, channels, seqlen)`` as a matrix: a view, for what this module allocates."""
    return tokens.transpose(0, 1).flatten(1)


def _tokens(matrix: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(matrix, 1, (like.shape[0], like.shape[2])).transpose(0, 1)


def _empty(like: Tensor, channels: int, channel_last: bool, dtype: torch.dtype) -> Tensor:
    batch, _, seqlen = like.shape
    strides = (seqlen * channels, 1, channels) if channel_last else (seqlen, batch * seqlen, 1)
    return like.new_empty_strided((batch, channels, seqlen), strides, dtype=dtype)


def _is_ragged(tokens: Tensor) -> bool:
    """Whether rows along time would start off the 16-byte boundaries that fast loads need."""
    return not torch.compiler.is_compiling() and tokens.shape[2] % 8 != 0


def _product(weight: Tensor, matrix: Tensor, like: Tensor) -> Tensor:
    return _tokens((matrix.mT @ weight.mT).mT if _is_ragged(like) else weight @ matrix, like)


def project_input(weight: Tensor, hidden_states: Tensor) -> Tensor:
    """``linear(hidden_states, weight).mT``, in the order that the GPU's scan reads fastest."""
    return _product(weight, hidden_states.flatten(0, 1).mT, hidden_states.mT)


def _coefficients(features: Tensor, rank: int, dstate: int) -> tuple[Tensor, Tensor]:
    return features[:, rank : rank + dstate], features[:, features.shape[1] - dstate :]


def _scan_inputs(
    caller: str, arguments: InnerArguments, channel_last: bool, features: Tensor | None
) -> tuple[ScanInputs, Tensor]:
    """Everything before the scan. Backward passes the small ``features`` that forward returned."""
    x, z = arguments.xz.chunk(2, dim=1)
    projection, expansion = arguments.x_proj_weight, arguments.delta_proj_weight
    u = _empty(x, x.shape[1], channel_last, projection.dtype)
    weight = arguments.conv1d_weight.flatten(1)
    conv_forward(caller, x.to(u.dtype), weight, arguments.conv1d_bias, True, out=u)
    if features is None:
        features = _product(projection, _matrix(u), u)
    rank, dstate = expansion.shape[1], arguments.A.shape[1]
    delta = _product(expansion, _matrix(features)[:rank], u)
    B, C = _coefficients(features, rank, dstate)
    rest = (arguments.D, z, arguments.delta_bias, None, None, None, arguments.delta_softplus)
    return ScanInputs(u, delta, arguments.A, B, C, *rest), features


def _forward(
    caller: str, arguments: InnerArguments, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs, features = _scan_inputs(caller, arguments, arguments.xz.stride(1) == 1, None)
    checkpoints = empty_checkpoints(inputs) if for_backward else None
    batch, dim, seqlen = inputs.u.shape
    y = _empty(inputs.u, dim, _is_ragged(inputs.u), inputs.u.dtype)
    scan_forward(caller, inputs, y, None, checkpoints)
    weight, bias = arguments.out_proj_weight, arguments.out_proj_bias
    out = torch.nn.functional.linear(_matrix(y).mT, weight, bias)
    # Not a view: autograd forbids changing one that a custom function returned.
    return torch.ops.aten._unsafe_view(out, (batch, seqlen, weight.shape[0])), features, checkpoints


class _Inner(Function):
    @staticmethod
    def forward(ctx: Any, caller: str, *values: Any) -> Tensor:
        arguments = InnerArguments(*values)
        out, features, checkpoints = _forward(caller, arguments, True)
        ctx.save_for_backward(features, for_saving(checkpoints), *values[:-1])
        ctx.caller, ctx.delta_softplus = caller, arguments.delta_softplus
        ctx.channel_last = arguments.xz.stride(1) == 1
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        features, saved, *values = ctx.saved_tensors
        arguments = InnerArguments(*[*values, ctx.delta_softplus])
        inputs, _ = _scan_inputs(ctx.caller, arguments, ctx.channel_last, features)
        xz, u = arguments.xz, inputs.u
        dim, rank, dstate = u.shape[1], arguments.delta_proj_weight.shape[1], inputs.A.shape[1]

        dout = dout.flatten(0, 1)
        dy = _product(arguments.out_proj_weight.mT, dout.mT, u)
        dxz = _empty(xz, 2 * dim, ctx.channel_last, u.dtype)
        # The scan's output borrows the room of dx, unless its rows there would slow a product.
        dx = dxz[:, :dim]
        y = dx if ctx.channel_last or not _is_ragged(u) else torch.empty_like(dy)
        checkpoints, du = from_saved(saved, u)
        is_full = features.shape[1] == rank + 2 * dstate
        dfeatures = torch.empty_like(features) if is_full else torch.zeros_like(features)
        dB, dC = _coefficients(dfeatures, rank, dstate)
        du, ddelta, dA, _, _, dD, _, ddelta_bias, _ = scan_backward(
            ctx.caller, inputs, checkpoints, dy, out=y, du=du, dB=dB, dC=dC, dz=dxz[:, dim:]
        )
        dout_weight = dout.mT @ _matrix(y).mT
        dout_bias = None if arguments.out_proj_bias is None else dout.sum(0)
        del inputs, dy, y

        ddelta, dfeatures = _matrix(ddelta), _matrix(dfeatures)
        dexpansion = ddelta @ _matrix(features)[:rank].mT
        dfeatures[:rank] = arguments.delta_proj_weight.mT @ ddelta
        dprojection = dfeatures @ _matrix(u).mT
        _matrix(du).addmm_(arguments.x_proj_weight.mT, dfeatures)
        x, weight = xz[:, :dim].to(u.dtype), arguments.conv1d_weight
        _, dweight, dbias, _ = conv_backward(
            ctx.caller, du, x, weight.flatten(1), arguments.conv1d_bias, True, dx=dx
        )
        dweights = (dweight.unsqueeze(1), dbias, dprojection, dexpansion, dout_weight, dout_bias)
        return None, dxz, *dweights, dA, dD, ddelta_bias, None


def run(caller: str, arguments: InnerArguments) -> Tensor:
    """The block, with projected ``B`` and ``C`` and a real ``A``."""
    if wants_gradient(*arguments[:-1]):
        return _Inner.apply(caller, *arguments)
    return _forward(caller, arguments, False)[0]
