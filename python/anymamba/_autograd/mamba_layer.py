"""An eager training step of a whole Mamba-1 layer, as one autograd node.

Such a step waits for the host, which spends its time on nodes, views and conversions. This is
``mamba_inner.py`` with the input projection and ``A``, and as few of those as can be. Sharing that
module's traceable code would cost a fifth more host time.

Activations are ``(channels, batch * seqlen)`` matrices, all stored in one order.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymamba._arrays import product_dtype, wants_gradient
from anymamba._autograd.guards import first_order
from anymamba._autograd.scan_checkpoints import empty_checkpoints, for_saving, from_saved
from anymamba._native import launch
from anymamba._ops.scan import ScanInputs

_CALLER = "Mamba"
# For either operator: no packing, no initial state, and its activation.
_OPTIONS = (None, None, None, True)


class Parameters(NamedTuple):
    """Those of a layer whose outer projections have no bias."""

    in_proj: Tensor
    x_proj: Tensor
    dt_proj: Tensor
    out_proj: Tensor
    A_log: Tensor
    conv1d: Tensor
    conv1d_bias: Tensor | None
    D: Tensor
    dt_bias: Tensor


def suits(hidden: Tensor, own: Parameters) -> bool:
    """Whether ``run`` takes this call. A trace would take the strides here for constants.

    No mode enters this: a checkpointed layer must save the same tensors when it runs again.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing() or type(hidden) is not Tensor:
        return False
    if torch._C._are_functorch_transforms_active() or not wants_gradient(hidden, *own):
        return False
    dtype, (dim, rank) = hidden.dtype, own.dt_proj.shape
    return (
        hidden.numel() > 0
        and True not in [tensor.is_meta for tensor in (hidden, *own[:4])]
        and dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (dtype == own.in_proj.dtype or torch.is_autocast_enabled(hidden.device.type))
        and (own.in_proj.shape[0], own.x_proj.shape[0]) == (2 * dim, rank + 2 * own.A_log.shape[-1])
    )


def _is_channel_last(hidden: Tensor) -> bool:
    """A GPU reads along time, unless the rows there would start off 16-byte boundaries."""
    return hidden.is_cpu or hidden.shape[1] % 8 != 0


class _Layout(NamedTuple):
    batch: int
    seqlen: int
    channel_last: bool

    def empty(self, like: Tensor, channels: int) -> Tensor:
        count = self.batch * self.seqlen
        strides = (1, channels) if self.channel_last else (count, 1)
        return like.new_empty_strided((channels, count), strides)

    def product(self, weight: Tensor, matrix: Tensor) -> Tensor:
        if self.channel_last:
            return torch.mm(matrix.t(), weight.t()).t()
        return torch.mm(weight, matrix)

    def tokens(self, matrix: Tensor, channels: int, first: int = 0) -> Tensor:
        """``channels`` rows from ``first``, as ``(batch, channels, seqlen)``."""
        (batch, seqlen, _), (across, along) = self, matrix.stride()
        start = matrix.storage_offset() + first * across
        return matrix.as_strided((batch, channels, seqlen), (seqlen * along, across, along), start)

    def coefficients(self, features: Tensor, rank: int, dstate: int) -> tuple[Tensor, Tensor]:
        return self.tokens(features, dstate, rank), self.tokens(features, dstate, rank + dstate)


@functools.cache
def _product_for(
    leaf: torch.dtype, factors: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """The product for a gradient: in the leaf's dtype if it can be, which spares a conversion."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    widens = is_nvidia and leaf == torch.float32 != factors and hasattr(torch.ops.aten.mm, "dtype")
    if widens and torch.cuda.get_device_capability(device) >= (8, 0):
        return functools.partial(torch.mm, out_dtype=leaf)
    return torch.mm


class _Layer(torch.autograd.Function):
    """``A`` is a result too, so that a second derivative meets a saved tensor of this node."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, hidden: Tensor, *own: Any) -> tuple[Tensor, Tensor]:
        *weights, A_log, conv, conv_bias, D, dt_bias = own
        (batch, seqlen, _), (dim, rank) = hidden.shape, weights[2].shape
        layout = ctx.layout = _Layout(batch, seqlen, _is_channel_last(hidden))
        tokens, ctx.dtypes = layout.tokens, (hidden.dtype, weights[0].dtype)
        if [weight.dtype for weight in weights] != 4 * [dtype]:
            weights = [torch.empty_like(weight, dtype=dtype) for weight in weights]
            torch._foreach_copy_(weights, own[:4])
        in_proj, x_proj, dt_proj, out_proj = weights
        rows, A, conv = hidden.flatten(0, 1).to(dtype), A_log.float().exp().neg_(), conv.squeeze(1)

        xz = layout.product(in_proj, rows.t())
        u = layout.empty(xz, dim)
        x, z, u_tokens = tokens(xz, dim), tokens(xz, dim, dim), tokens(u, dim)
        launch("conv_forward", _CALLER, x, conv, conv_bias, *_OPTIONS, u_tokens, None)
        features = layout.product(x_proj, u)
        delta = tokens(layout.product(dt_proj, features[:rank]), dim)
        B, C = layout.coefficients(features, rank, A.shape[-1])
        inputs = ScanInputs(u_tokens, delta, A, B, C, D, z, dt_bias, *_OPTIONS)
        checkpoints, y = empty_checkpoints(inputs), torch.empty_like(u)
        launch("scan_forward", _CALLER, *inputs, tokens(y, dim), None, checkpoints, None, None)
        out = torch.mm(y.t(), out_proj.t())

        kept = (rows, xz, features, for_saving(checkpoints))
        ctx.save_for_backward(*kept, *weights, A, conv, conv_bias, D, dt_bias)
        ctx.set_materialize_grads(False)
        # Not a view: autograd forbids changing one that a custom function returned.
        return torch.ops.aten._unsafe_view.default(out, (batch, seqlen, out.shape[1])), A

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor | None, _: None) -> tuple[Any, ...]:
        if dout is None:
            return (None,) * len(ctx.needs_input_grad)
        rows, xz, features, saved, in_proj, x_proj, dt_proj, out_proj, *others = ctx.saved_tensors
        A, conv, conv_bias, D, dt_bias = others
        dA, dconv, dD, ddt_bias = map(torch.empty_like, (A, conv, D, dt_bias))
        dbias = None if conv_bias is None else torch.empty_like(conv_bias)
        layout, (dim, rank), dstate = ctx.layout, dt_proj.shape, A.shape[1]
        tokens, dout = layout.tokens, dout.flatten(0, 1).t()

        u, low_rank = layout.empty(xz, dim), features[:rank]
        ddelta, dxz, dfeatures = map(torch.empty_like, (u, xz, features))
        x, z, u_tokens = tokens(xz, dim), tokens(xz, dim, dim), tokens(u, dim)
        convolved = (x, conv, conv_bias, *_OPTIONS)
        # First, as this gives autograd's thread a context, without which cuBLAS would warn.
        launch("conv_forward", _CALLER, *convolved, u_tokens, None)
        dy = tokens(layout.product(out_proj.t(), dout), dim)
        delta = tokens(layout.product(dt_proj, low_rank), dim)
        B, C = layout.coefficients(features, rank, dstate)
        dB, dC = layout.coefficients(dfeatures, rank, dstate)
        checkpoints, du = from_saved(saved, u_tokens)
        du = torch.empty_like(u_tokens) if du is None else du
        dx, dz = tokens(dxz, dim), tokens(dxz, dim, dim)
        # The scan's output, which comes last, borrows the room of dx.
        launch(
            *("scan_backward", _CALLER, u_tokens, delta, A, B, C, D, z, dt_bias, *_OPTIONS),
            *(checkpoints, dy, None),
            *(du, tokens(ddelta, dim), dA, dB, dC, dD, dz, ddt_bias, None, dx),
        )
        del delta, dy

        for_input, for_weight = [_product_for(leaf, xz.dtype, xz.device) for leaf in ctx.dtypes]
        dout_proj, ddt_proj = for_weight(dout, dxz[:dim].t()), for_weight(ddelta, low_rank.t())
        torch.mm(dt_proj.t(), ddelta, out=dfeatures[:rank])
        dx_proj = for_weight(dfeatures, u.t())
        du.as_strided(u.shape, u.stride()).addmm_(x_proj.t(), dfeatures)
        launch("conv_backward", _CALLER, *convolved, du, None, dx, dconv, dbias, None)
        wants_input, wants_in_proj = ctx.needs_input_grad[1:3]
        dinput = for_input(dxz.t(), in_proj).view(*layout[:2], -1) if wants_input else None
        dweights = (for_weight(dxz, rows) if wants_in_proj else None, dx_proj, ddt_proj, dout_proj)
        return None, dinput, *dweights, dA.mul_(A), dconv.unsqueeze(1), dbias, dD, ddt_bias


def run(hidden: Tensor, own: Parameters) -> Tensor:
    """The layer's output for ``(batch, seqlen, d_model)``."""
    dtype = product_dtype(hidden, hidden.dtype)
    with torch._C._DisableAutocast():
        return _Layer.apply(dtype, hidden, *own)[0]
