"""The inputs of the fused Mamba-2 block, and its answer: each step on its own, in float64."""

import math

import torch
import torch.nn.functional as F

from tests.support.ssd import ssd_recurrence

NHEADS, HEADDIM, DSTATE, OUT = 4, 8, 16, 5
INNER = NHEADS * HEADDIM
NORM, PROJECTION = ("rmsnorm_weight",), ("outproj_weight", "outproj_bias")


def mixer_block(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    initial_states=None,
    seq_idx=None,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
    activation="silu",
    rmsnorm_weight=None,
    rmsnorm_eps=1e-6,
    outproj_weight=None,
    outproj_bias=None,
    headdim=None,
    ngroups=1,
    norm_before_gate=True,
):
    channels, width = conv1d_weight.shape
    nheads, headdim = len(A), headdim or D.shape[1]
    inner = nheads * headdim
    dstate = (channels - inner) // (2 * ngroups)
    mlp = (zxbcdt.shape[2] - inner - channels - nheads) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([mlp, mlp, inner, channels, nheads], -1)
    ids = torch.zeros(zxbcdt.shape[:2]) if seq_idx is None else seq_idx
    runs = (ids != ids.roll(1, 1)).cumsum(1)
    convolved = 0 if conv1d_bias is None else conv1d_bias
    for lag in range(width):
        counts = (runs.roll(lag, 1) == runs) & (torch.arange(ids.shape[1]) >= lag)
        convolved = convolved + xBC.roll(lag, 1) * counts[..., None] * conv1d_weight[:, -1 - lag]
    convolved = F.silu(convolved) if activation else convolved
    x, B, C = convolved.split([inner, ngroups * dstate, ngroups * dstate], -1)
    y, final = ssd_recurrence(
        *(x.unflatten(2, (nheads, headdim)), dt, A),
        *(grouped.unflatten(2, (ngroups, dstate)) for grouped in (B, C)),
        *(chunk_size, D, None, dt_bias, initial_states, seq_idx, None, True, dt_limit, True),
    )

    def norm(values):
        groups = values.unflatten(2, (ngroups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=rmsnorm_eps).flatten(2) * rmsnorm_weight

    y, gate = y.flatten(2), F.silu(z)
    if rmsnorm_weight is None:
        y = y * gate
    else:
        y = norm(y) * gate if norm_before_gate else norm(y * gate)
    out = torch.cat([F.silu(z0) * x0, y], -1)
    out = out if outproj_weight is None else F.linear(out, outproj_weight, outproj_bias)
    return (out, final) if return_final_states else out


def mixer_inputs(
    device, dtype=torch.float32, batch=2, seqlen=37, ngroups=1, mlp=0, parts=NORM + PROJECTION
):
    channels = INNER + 2 * ngroups * DSTATE
    tensors = {
        "zxbcdt": torch.randn(batch, seqlen, 2 * mlp + INNER + channels + NHEADS, dtype=dtype),
        "conv1d_weight": torch.randn(channels, 4) / 2,
        "conv1d_bias": torch.randn(channels) / 2,
        "dt_bias": torch.rand(NHEADS) - 2.5,
        "A": -torch.logspace(-1.5, 0.7, NHEADS),
        "D": torch.randn(NHEADS),
        "initial_states": torch.randn(batch, NHEADS, HEADDIM, DSTATE),
        "rmsnorm_weight": torch.randn(INNER),
        "outproj_weight": torch.randn(OUT, mlp + INNER, dtype=dtype) / 4,
        "outproj_bias": torch.randn(OUT),
    }
    unwanted = {"initial_states", *NORM, *PROJECTION} - set(parts)
    kept = {name: tensor.to(device) for name, tensor in tensors.items() if name not in unwanted}
    return kept | {"chunk_size": 64, "headdim": HEADDIM, "ngroups": ngroups}
