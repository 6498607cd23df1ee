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
    Grid,
    as_matrix,
    as_tokens,
    empty_tokens,
    gradient_product,
    grid_of,
    product,
)
from anymamba._ops.conv import conv_backward, conv_forward
from anymamba._ops.mamba_inner_steps import InnerArguments
from anymamba._ops.scan import ScanInputs, scan_backward, scan_forward


def _coefficients(grid: Grid, features: Tensor, rank: int, dstate: int) -> tuple[Tensor, Tensor]:
    last = features.shape[0] - dstate
    return as_tokens(grid, features, rank, dstate), as_tokens(grid, features, last, dstate)


def _convolve(
    caller: str, grid: Grid, arguments: InnerArguments, channel_last: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, weight and output, and the gate."""
    x, z = arguments.xz.chunk(2, 1)
    dtype, weight = arguments.x_proj_weight.dtype, arguments.conv1d_weight.squeeze(1)
    x = x if x.dtype == dtype else x.to(dtype)
    u = empty_tokens(grid, x, x.shape[1], channel_last, dtype)
    conv_forward(caller, x, weight, arguments.conv1d_bias, True, out=u)
    return x, weight, u, z


def _scan_inputs(
    grid: Grid, arguments: InnerArguments, u: Tensor, z: Tensor, features: Tensor, low_rank: Tensor
) -> ScanInputs:
    """``low_rank`` is the part of ``features`` that gives delta."""
    expansion, A = arguments.delta_proj_weight, arguments.A
    dim, rank = expansion.shape
    delta = as_tokens(grid, product(expansion, low_rank, grid.is_ragged), 0, dim)
    B, C = _coefficients(grid, features, rank, A.shape[1])
    rest = (arguments.D, z, arguments.delta_bias, None, None, None, arguments.delta_softplus)
    return ScanInputs(u, delta, A, B, C, *rest)


def forward_pass(
    caller: str, grid: Grid, arguments: InnerArguments, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the two tensors that ``backward_pass`` needs beside ``arguments``."""
    u, z = _convolve(caller, grid, arguments, arguments.xz.stride(1) == 1)[2:]
    dim, rank = arguments.delta_proj_weight.shape
    features = product(arguments.x_proj_weight, as_matrix(grid, u), grid.is_ragged)
    inputs = _scan_inputs(grid, arguments, u, z, features, features[:rank])
    checkpoints = empty_checkpoints(inputs) if for_backward else None
    y = empty_tokens(grid, u, dim, grid.is_ragged, u.dtype)
    scan_forward(caller, inputs, y, None, checkpoints)
    weight, bias = arguments.out_proj_weight, arguments.out_proj_bias
    out = torch.nn.functional.linear(as_matrix(grid, y).t(), weight, bias)
    # Not a view: autograd forbids changing one that a custom function returned.
    out = torch.ops.aten._unsafe_view.default(out, (grid.batch, grid.seqlen, weight.shape[0]))
    return out, features, for_saving(checkpoints)


def backward_pass(
    caller: str,
    grid: Grid,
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
    x, conv_weight, u, z = _convolve(caller, grid, arguments, channel_last)
    features, expansion = kept[0], arguments.delta_proj_weight
    (dim, rank), dstate = expansion.shape, arguments.A.shape[1]
    low_rank = features[:rank]
    inputs = _scan_inputs(grid, arguments, u, z, features, low_rank)

    dout = dout.flatten(0, 1).t()
    dy = as_tokens(grid, product(arguments.out_proj_weight.t(), dout, grid.is_ragged), 0, dim)
    dxz = empty_tokens(grid, u, 2 * dim, channel_last, u.dtype)
    dx, dz = dxz.narrow(1, 0, dim), dxz.narrow(1, dim, dim)
    # The scan's output borrows the room of dx, unless its rows there would slow a product.
    y = dx if channel_last or not grid.is_ragged else torch.empty_like(dy)
    checkpoints, du = from_saved(kept[1], u)
    is_full = features.shape[0] == rank + 2 * dstate
    dfeatures = torch.empty_like(features) if is_full else torch.zeros_like(features)
    dB, dC = _coefficients(grid, dfeatures, rank, dstate)
    du, ddelta, dA, _, _, dD, _, ddelta_bias, _ = scan_backward(
        caller, inputs, checkpoints, dy, out=y, du=du, dB=dB, dC=dC, dz=dz
    )
    del inputs, dy
    dout_weight = gradient_product(grid, dout, as_matrix(grid, y).t(), weight_dtype)
    dout_bias = None if arguments.out_proj_bias is None else dout.sum(1)
    del y

    ddelta = as_matrix(grid, ddelta)
    dexpansion = gradient_product(grid, ddelta, low_rank.t(), weight_dtype)
    if grid.is_eager:
        torch.mm(expansion.t(), ddelta, out=dfeatures[:rank])
    else:
        dfeatures[:rank] = torch.mm(expansion.t(), ddelta)
    dprojection = gradient_product(grid, dfeatures, as_matrix(grid, u).t(), weight_dtype)
    as_matrix(grid, du).addmm_(arguments.x_proj_weight.t(), dfeatures)
    _, dweight, dbias, _ = conv_backward(
        caller, du, x, conv_weight, arguments.conv1d_bias, True, dx=dx
    )
    dweights = (dweight.unsqueeze(1), dbias, dprojection, dexpansion, dout_weight, dout_bias)
    return [dxz, *dweights, dA, dD, ddelta_bias]


def _grid(xz: Tensor) -> Grid:
    return grid_of(xz, xz.shape[0], xz.shape[2])


class _Inner(Function):
    @staticmethod
    def forward(ctx: Any, caller: str, *values: Any) -> Tensor:
        arguments = InnerArguments(*values)
        out, features, checkpoints = forward_pass(caller, _grid(arguments.xz), arguments, True)
        ctx.save_for_backward(features, checkpoints, *values[:-1])
        ctx.caller, ctx.delta_softplus = caller, arguments.delta_softplus
        ctx.channel_last = arguments.xz.stride(1) == 1
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        features, checkpoints, *values = ctx.saved_tensors
        arguments = InnerArguments(*[*values, ctx.delta_softplus])
        grid, kept, dtype = _grid(arguments.xz), (features, checkpoints), features.dtype
        gradients = backward_pass(ctx.caller, grid, arguments, ctx.channel_last, kept, dout, dtype)
        return None, *gradients, None


def run(caller: str, arguments: InnerArguments) -> Tensor:
    """The block, with projected ``B`` and ``C`` and a real ``A``."""
    if wants_gradient(*arguments[:-1]):
        return _Inner.apply(caller, *arguments)
    return forward_pass(caller, _grid(arguments.xz), arguments, False)[0]
