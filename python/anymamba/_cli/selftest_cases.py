"""What ``anymamba selftest`` runs: small enough to emulate, and past a wave and a tile in length.

Each dtype takes the matrix units where a card has them for it.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import anymamba
from anymamba import serving
from anymamba._cli import workloads
from anymamba._cli.calls import Call
from anymamba._cli.workloads import WIDTH, Inputs, describe
from anymamba._ops.decode_attention import decode_attention
from anymamba._ops.skinny_linear import skinny_linear
from anymamba._reference import conv, scan, ssd


def cases(device: torch.device) -> Iterator[Call]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        draw = Inputs(device, dtype)
        yield workloads.causal_conv1d(draw, 2, 5, 301)
        yield _with_states(draw, workloads.causal_conv1d(draw, 2, 72, 41, channel_last=True))
        yield workloads.causal_conv1d_update(draw, 3, 136)
        yield _varlen_states(draw.without_gradients())
        yield workloads.selective_scan(draw, 1, 4, 300)
        yield workloads.selective_scan(draw, 2, 70, 19)
        yield workloads.selective_scan(draw, 1, 5, 132, dstate=1)
        yield _packed(draw, workloads.selective_scan(draw, 1, 6, 45))
        yield workloads.chunk_scan(draw, 1, 150, 2, headdim=32, dstate=32)
        yield workloads.selective_state_update(draw, 2, 70, 16)
        yield workloads.selective_state_update(draw, 2, 16, 128, nheads=3)
        yield workloads.residual_norm(draw, 5, 1032)
        yield workloads.residual_norm(draw, 9, 77, is_rms_norm=False)
        yield workloads.gated_norm(draw, 5, 528, groups=2)
        yield _gated_layer_norm(draw)
        yield from _served(draw.without_gradients())
        yield _attention(draw.without_gradients())
        if dtype != torch.float32:
            yield _linear(draw.without_gradients())
    yield workloads.chunk_scan(Inputs(device, torch.bfloat16), 1, 70, 2)
    # The fused layers round between their stages, so only float32 can be held to its limit.
    draw = Inputs(device, torch.float32)
    yield workloads.selective_scan(draw, 1, 3, 70, dstate=4, is_complex=True)
    yield _mamba_layer(draw)
    yield _mamba2_layer(draw)


def _with_states(draw: Inputs, call: Call) -> Call:
    batch, dim, _ = call.arguments["x"].shape
    states = {"initial_states": draw.activation(batch, dim, WIDTH - 1), "return_final_states": True}
    return dataclasses.replace(call, arguments=call.arguments | states)


def _packed(draw: Inputs, call: Call) -> Call:
    packing = {"cu_seqlens": draw.indices([0, 3, 3, 41]), "return_last_state": True}
    return dataclasses.replace(
        call, shape=f"{call.shape}, packed", arguments=call.arguments | packing
    )


def _served(draw: Inputs) -> Iterator[Call]:
    """One request that resumes from slot 2 of a pool, and leaves the other slots alone."""
    dim, seqlen = 24, 37
    shape = describe(dim=dim, seqlen=seqlen, served=True)
    filters = {"weight": draw.parameter(dim, WIDTH), "bias": None, "activation": "silu"}
    request = {
        "query_start_loc": draw.indices([0, seqlen]),
        "cache_indices": draw.indices([2]),
        "has_initial_state": draw.indices([1]),
    }

    def own(arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name not in request}

    def prefill(x: Tensor, conv_states: Tensor, **rest: Any) -> Tensor:
        return conv.causal_conv1d_update_ref(x[None], conv_states[2:], **own(rest))[0]

    def decode(x: Tensor, conv_state: Tensor, conv_state_indices: Tensor, **rest: Any) -> Tensor:
        return conv.causal_conv1d_update_ref(x, conv_state[2:], **rest)

    def scanned(ssm_states: Tensor, **rest: Any) -> Tensor:
        out, ssm_states[2:] = scan.selective_scan_ref(
            **own(rest), initial_state=ssm_states[2:], return_last_state=True
        )
        return out

    arguments = {
        "x": draw.activation(dim, seqlen, transposed=True),
        "conv_states": draw.activation(3, dim, WIDTH - 1),
    }
    yield Call(
        serving.causal_conv1d_fn, prefill, shape, arguments | filters | request, ("conv_states",)
    )
    arguments = {
        "x": draw.activation(1, dim, seqlen),
        "conv_state": draw.activation(3, dim, WIDTH - 1),
        "conv_state_indices": draw.indices([2]),
    }
    yield Call(serving.causal_conv1d_update, decode, shape, arguments | filters, ("conv_state",))
    arguments = workloads.selective_scan(draw, 1, dim, seqlen).arguments
    arguments |= request | {"ssm_states": draw.parameter(3, dim, 16)}
    yield Call(serving.selective_scan_fn, scanned, shape, arguments, ("ssm_states",))


def _varlen_states(draw: Inputs) -> Call:
    arguments = {
        "x": draw.activation(12, 70),
        "cu_seqlens": draw.indices([0, 2, 2, 12]),
        "state_len": WIDTH,
    }
    functions = anymamba.causal_conv1d_varlen_states, conv.causal_conv1d_varlen_states_ref
    return Call(*functions, describe(tokens=12, dim=70), arguments)


def _gated_layer_norm(draw: Inputs) -> Call:
    def reference(x: Tensor, weight: Tensor, bias: Tensor, z: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps=1e-6) * F.silu(z)

    arguments = {
        "x": draw.activation(3, 200),
        "weight": draw.parameter(200),
        "bias": draw.parameter(200),
        "z": draw.activation(3, 200),
    }
    return Call(anymamba.layernorm_fn, reference, describe(rows=3, dim=200), arguments)


def _attention(draw: Inputs) -> Call:
    nheads, headdim, cached = 2, 64, 70

    def reference(qkv: Tensor, kv_cache: Tensor, position: int, scale: float, **_: Any) -> Tensor:
        kv_cache[:, position, :, 0] = qkv[:, nheads:]
        keys, values = kv_cache[:, : position + 1, :, 0].unbind(2)
        return (qkv[:, :nheads] @ keys.mT * scale).softmax(-1) @ values

    arguments = {
        "qkv": draw.activation(1, nheads + 2, headdim),
        "kv_cache": draw.activation(1, cached + 2, 2, 1, headdim),
        "position": cached,
        "scale": headdim**-0.5,
        "rotary_dim": 0,
        "rotary_base": 1e4,
        "interleaved": False,
    }
    shape = describe(nheads=nheads, headdim=headdim, keys=cached + 1)
    return Call(decode_attention, reference, shape, arguments, ("kv_cache",))


def _linear(draw: Inputs) -> Call:
    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias)

    arguments = {
        "x": draw.activation(2, 1032),
        "weight": draw.activation(20, 1032, scale=0.03),
        "bias": draw.activation(20),
    }
    return Call(skinny_linear, reference, describe(rows=2, depth=1032, features=20), arguments)


def _mamba_layer(draw: Inputs) -> Call:
    dim, seqlen, dstate, rank = 8, 37, 16, 2
    arguments = {
        "xz": draw.activation(1, 2 * dim, seqlen),
        "conv1d_weight": draw.parameter(dim, 1, WIDTH),
        "conv1d_bias": draw.parameter(dim),
        "x_proj_weight": draw.parameter(rank + 2 * dstate, dim),
        "delta_proj_weight": draw.parameter(dim, rank),
        "out_proj_weight": draw.parameter(4, dim),
        "out_proj_bias": draw.parameter(4),
        "A": draw.rates(dim, dstate),
        "D": draw.parameter(dim),
        "delta_bias": draw.step_bias(dim),
    }
    shape = describe(dim=dim, seqlen=seqlen, dstate=dstate)
    return Call(anymamba.mamba_inner_fn, scan.mamba_inner_ref, shape, arguments)


def _mamba2_layer(draw: Inputs) -> Call:
    seqlen, nheads, headdim, dstate = 37, 2, 8, 16
    dim = nheads * headdim
    channels = dim + 2 * dstate
    arguments = {
        "zxbcdt": draw.activation(1, seqlen, dim + channels + nheads),
        "conv1d_weight": draw.parameter(channels, WIDTH),
        "conv1d_bias": draw.parameter(channels),
        "dt_bias": draw.step_bias(nheads),
        "A": draw.rates(nheads),
        "D": draw.parameter(nheads, headdim),
        "chunk_size": 64,
        "rmsnorm_weight": draw.parameter(dim),
    }
    functions = anymamba.mamba_split_conv1d_scan_combined, ssd.mamba_split_conv1d_scan_ref
    return Call(*functions, describe(seqlen=seqlen, nheads=nheads, headdim=headdim), arguments)
