"""Gradients of the fused Mamba-2 mixer.

Forward keeps its input and one activation; the conv and the norm are recomputed. Each kernel writes
its gradient straight into a slice of the input's, so nothing is concatenated or added afterwards.
"""

from typing import Any

import torch
from torch import Tensor

from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.ssd import gradient_of, readable
from anymamba._native import launch
from anymamba._ops.conv import conv_backward
from anymamba._ops.gated_norm import gated_norm_backward
from anymamba._ops.split_conv_scan import (
    NAME,
    Mixer,
    convolve,
    fill_mlp_part,
    mixer_forward,
    project,
)


def _mlp_backward(width: int, zxbcdt: Tensor, dfeatures: Tensor, dzxbcdt: Tensor) -> None:
    gate, value = zxbcdt[..., : 2 * width].float().chunk(2, dim=-1)
    arriving = dfeatures[..., :width].float()
    dzxbcdt[..., :width] = torch.ops.aten.silu_backward(arriving * value, gate)
    dzxbcdt[..., width : 2 * width] = arriving * torch.nn.functional.silu(gate)


class SplitConvScan(Function):
    @staticmethod
    def forward(
        ctx: Any,
        zxbcdt: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        dt_bias: Tensor | None,
        A: Tensor,
        D: Tensor,
        initial_states: Tensor | None,
        seq_idx: Tensor | None,
        norm_weight: Tensor | None,
        out_weight: Tensor | None,
        out_bias: Tensor | None,
        mixer: Mixer,
        final: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        inputs = (
            zxbcdt,
            conv_weight,
            conv_bias,
            dt_bias,
            A,
            D,
            initial_states,
            seq_idx,
            norm_weight,
        )
        features, kept, final_states = mixer_forward(mixer, inputs, final)
        if norm_weight is None and out_weight is not None:
            kept = features
        ctx.save_for_backward(*inputs, out_weight, kept)
        ctx.set_materialize_grads(False)
        ctx.mixer = mixer
        out = project(features, out_weight, out_bias)
        return (out, final_states) if final else out

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        *inputs, norm_weight, out_weight, kept = ctx.saved_tensors
        zxbcdt, conv_weight, conv_bias, dt_bias, A, D, initial_states, seq_idx = inputs
        mixer: Mixer = ctx.mixer
        needed = ctx.needs_input_grad
        shape = (*zxbcdt.shape[:2], mixer.mlp_dim + mixer.nheads * mixer.headdim)
        dzxbcdt = zxbcdt.new_empty(zxbcdt.shape)
        z, xBC, dt = mixer.split_input(zxbcdt)
        dz, dxBC, ddt = mixer.split_input(dzxbcdt)

        # Each large temporary is dropped as soon as it has been used, to keep the peak low.
        if dout is None:
            dfeatures = zxbcdt.new_zeros(shape)
        elif out_weight is None:
            dfeatures = readable(dout)
        else:
            dout = dout.flatten(0, 1)
            dfeatures = (dout @ out_weight).to(zxbcdt.dtype).view(shape)
        if mixer.mlp_dim:
            _mlp_backward(mixer.mlp_dim, zxbcdt, dfeatures, dzxbcdt)
        dscanned = mixer.scanned_part(dfeatures)
        del dfeatures

        features, dnorm_weight = kept, None
        if norm_weight is not None:
            normed = None
            if needed[9]:
                features = zxbcdt.new_empty(shape)
                fill_mlp_part(mixer, zxbcdt, features)
                normed = mixer.scanned_part(features)
            dscanned, dnorm_weight, _, _ = gated_norm_backward(
                NAME, dscanned, kept, norm_weight, None, z, *mixer.norm_options(), dz=dz, out=normed
            )
            del normed
        dout_weight = dout_bias = None
        if dout is not None and needed[9]:
            dout_weight = dout.T @ features.flatten(0, 1).to(dout.dtype)
        if dout is not None and needed[10]:
            dout_bias = dout.sum(0)
        del features

        convolved = convolve(mixer, xBC, conv_weight, conv_bias, seq_idx)
        dconvolved = torch.empty_like(convolved)
        x, B, C = mixer.split_convolved(convolved)
        dx, dB, dC = mixer.split_convolved(dconvolved)
        gate, dgate = (mixer.heads(z), mixer.heads(dz)) if norm_weight is None else (None, None)
        dA, dD, ddt_bias = gradient_of(A), gradient_of(D), gradient_of(dt_bias)
        dinitial = gradient_of(initial_states) if needed[6] else None
        launch(
            "ssd_backward",
            NAME,
            *(x, dt, A, B, C, D, gate, dt_bias, initial_states, seq_idx, None, None),
            *(mixer.heads(dscanned), dfinal, None),
            *(dx, ddt, dA, dB, dC, dD, dgate, ddt_bias, dinitial, None),
            *mixer.scan_options,
        )
        del convolved, x, B, C, dscanned

        arriving = dconvolved.swapaxes(1, 2)
        _, dconv_weight, dconv_bias, _ = conv_backward(
            NAME, arriving, xBC, conv_weight, conv_bias, mixer.silu, seq_idx=seq_idx, dx=dxBC
        )
        dweights = (dconv_weight, dconv_bias, ddt_bias, dA, dD)
        return (
            dzxbcdt,
            *dweights,
            dinitial,
            None,
            dnorm_weight,
            dout_weight,
            dout_bias,
            None,
            None,
        )
