"""The layers in float64, a token at a time, from nothing but their parameters and settings."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from anymamba.modules import MHA, Block, GatedMLP, Mamba, Mamba2, Mamba2Simple
from tests.support.accuracy import assert_near
from tests.support.attention import turned


def randomised(layer):
    """Moves the parameters that start as zeros or ones, which would hide a missing term."""
    with torch.no_grad():
        for parameter in layer.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def exact_copy(layer):
    return copy.deepcopy(layer).to("cpu", torch.float64)


def _convolved(conv, x):
    return conv(x.mT)[..., : x.shape[1]].mT


def _mamba(layer, u):
    x, z = layer.in_proj(u).chunk(2, -1)
    x = F.silu(_convolved(layer.conv1d, x))
    dt, B, C = layer.x_proj(x).split([layer.dt_rank, layer.d_state, layer.d_state], -1)
    dt, state, ys = F.softplus(layer.dt_proj(dt))[..., None], 0, []
    for t in range(u.shape[1]):
        decay = torch.exp(-dt[:, t] * layer.A_log.exp())
        state = decay * state + dt[:, t] * x[:, t, :, None] * B[:, t, None]
        ys.append((state * C[:, t, None]).sum(-1))
    return layer.out_proj((torch.stack(ys, 1) + layer.D * x) * F.silu(z))


def _mamba2(layer, u):
    dim, groups, width = layer.d_ssm, layer.ngroups, layer.ngroups * layer.d_state
    mlp = layer.d_inner - dim
    z0, x0, z, xBC, dt = layer.in_proj(u).split([mlp, mlp, dim, dim + 2 * width, layer.nheads], -1)
    x, B, C = F.silu(_convolved(layer.conv1d, xBC)).split([dim, width, width], -1)
    B, C = (v.unflatten(-1, (groups, -1)).repeat_interleave(dim // groups, 2) for v in (B, C))
    dt = F.softplus(dt + layer.dt_bias).clamp(*layer.dt_limit)
    dt, A, D = (v.repeat_interleave(dim // v.shape[-1], -1) for v in (dt, layer.A_log, layer.D))
    state, ys = layer.init_states.flatten(0, 1) if hasattr(layer, "init_states") else 0, []
    for t in range(u.shape[1]):
        decay = torch.exp(-dt[:, t] * A.exp())[..., None]
        state = decay * state + (dt[:, t] * x[:, t])[..., None] * B[:, t]
        ys.append((state * C[:, t]).sum(-1))
    y = torch.stack(ys, 1) + D * x

    def norm(y):
        y = y.unflatten(-1, (groups, -1))
        return F.rms_norm(y, y.shape[-1:], eps=1e-5).flatten(2) * layer.norm.weight

    if not layer.rmsnorm:
        y = y * F.silu(z)
    else:
        y = norm(y) * F.silu(z) if layer.norm_before_gate else norm(y * F.silu(z))
    return layer.out_proj(torch.cat([F.silu(z0) * x0, y], -1))


def _attention(layer, x):
    heads, half = [layer.num_heads, layer.num_heads_kv, layer.num_heads_kv], layer.mlp_dim // 2
    qkv, value, gate = layer.in_proj(x).split([sum(heads) * layer.head_dim, half, half], -1)
    if layer.d_conv:
        qkv = _convolved(layer.conv1d, qkv)
    q, k, v = qkv.unflatten(-1, (-1, layer.head_dim)).split(heads, 2)
    times = torch.arange(x.shape[1])
    rotary = (layer.rotary_emb_dim, layer.rotary_emb_interleaved)
    q, k = (turned(t, times, *rotary, base=layer.rotary_emb_base) for t in (q, k))
    k, v = (t.repeat_interleave(heads[0] // heads[1], 2) for t in (k, v))
    scores = torch.einsum("bqhp,bkhp->bhqk", q, k) * (layer.softmax_scale or layer.head_dim**-0.5)
    if layer.causal:
        scores = scores.masked_fill(times > times[:, None], -torch.inf)
    out = torch.einsum("bhqk,bkhp->bqhp", scores.softmax(-1), v).flatten(2)
    return layer.out_proj(torch.cat([out, value * F.silu(gate)], -1))


def _mlp(layer, x):
    value, gate = layer.fc1(x).chunk(2, -1)
    return layer.fc2(value * layer.activation(gate))


def normed(norm, x):
    if isinstance(norm, nn.LayerNorm):
        return norm(x)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _block(layer, x):
    """The residual stream after the block."""
    x = x + reference(layer.mixer, normed(layer.norm, x))
    return x if layer.mlp is None else x + reference(layer.mlp, normed(layer.norm2, x))


_REFERENCES = {
    Mamba: _mamba,
    Mamba2: _mamba2,
    Mamba2Simple: _mamba2,
    MHA: _attention,
    GatedMLP: _mlp,
    Block: _block,
}


def reference(layer, x):
    """What ``layer``, an ``exact_copy``, should give."""
    return _REFERENCES[type(layer)](layer, x)


def reference_stack(blocks, last_norm, x):
    for block in blocks:
        x = reference(block, x)
    return normed(last_norm, x)


def assert_trains_like_reference(layer, x, call=None, limits=(1e-5, 1e-4)):
    """Compares the output of ``call(x)``, by default the layer's, and every gradient."""
    wide, x = exact_copy(layer), x.detach().requires_grad_()
    wide_x = x.detach().to("cpu", torch.float64).requires_grad_()
    out, expected = (layer if call is None else call)(x), reference(wide, wide_x)
    assert_near(out, expected, limit=limits[0])
    seed = torch.randn(out.shape).to(out)
    out.backward(seed)
    expected.backward(seed.to(expected))
    assert_near(x.grad, wide_x.grad, "the input's gradient", limits[1])
    for (name, ours), theirs in zip(layer.named_parameters(), wide.parameters(), strict=True):
        if ours.requires_grad:
            assert_near(ours.grad, theirs.grad, f"the gradient of {name}", limits[1])


def feed_in_pieces(layer, x, pieces, params):
    """The outputs of ``x`` fed through the cache in pieces of these lengths."""
    outputs = []
    with torch.no_grad():
        for piece in x.split(pieces, 1):
            outputs.append(layer(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
            if params.lengths_per_sample is not None:
                params.lengths_per_sample += piece.shape[1]
    return torch.cat(outputs, 1)
