"""The Mamba-2 scan and mixer in plain, differentiable torch, in at least float32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anymamba._reference.ssd_chunks import (
    _chunk_cumsum_fwd,
    chunk_scan,
    chunk_state,
    in_chunks,
    state_passing,
    widen,
)

_DEFAULT_LIMIT = (0.0, math.inf)
_UNLIMITED = (-math.inf, math.inf)
# Where the caller names none. It affects rounding only.
_CHUNK_SIZE = 64


def _scan(
    operands: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    chunk_size: int,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
) -> Tensor:
    x, dt, A, B, C = operands
    dA_cumsum, dt = _chunk_cumsum_fwd(dt, A, chunk_size, dt_bias, dt_softplus, dt_limit)
    added = chunk_state(B, x, dt, dA_cumsum)
    entering, _ = state_passing(added.flatten(-2), dA_cumsum[..., -1])
    return chunk_scan(B, C, x, dt, dA_cumsum, entering.view(added.shape), D, z)


def ssd_chunk_scan_combined_ref(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """``mamba_chunk_scan_combined`` without states, and without a clamp on the step."""
    return _scan((x, dt, A, B, C), chunk_size, D, z, dt_bias, dt_softplus, _UNLIMITED)


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _DEFAULT_LIMIT,
) -> Tensor:
    """The same scan; it clamps the step only if ``dt_limit`` is not the default."""
    limit = _UNLIMITED if tuple(dt_limit) == _DEFAULT_LIMIT else dt_limit
    return _scan((x, dt, A, B, C), _CHUNK_SIZE, D, z, dt_bias, dt_softplus, limit)


def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _DEFAULT_LIMIT,
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    """The causal conv over ``xBC``, then the scan, gated by ``z``: ``(batch, seqlen, dim)``."""
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f'activation must be None, "silu" or "swish", got {activation!r}')
    if D is not None and D.dim() == 2:
        headdim = D.shape[1]
    if headdim is None:
        raise ValueError("headdim must be given unless D has two axes, got None")
    nheads = dt.shape[-1]
    channels, width = conv1d_weight.shape
    windows = F.pad(widen(xBC), (0, 0, width, 0)).unfold(1, width, 1)[:, 1:]
    convolved = (windows * conv1d_weight).sum(-1)
    if conv1d_bias is not None:
        convolved = convolved + conv1d_bias
    if activation is not None:
        convolved = F.silu(convolved)

    grouped = (channels - nheads * headdim) // 2
    x, B, C = convolved.split([nheads * headdim, grouped, grouped], dim=-1)
    x = x.unflatten(-1, (nheads, headdim))
    B, C = B.unflatten(-1, (ngroups, -1)), C.unflatten(-1, (ngroups, -1))
    z = None if z is None else z.reshape(x.shape)
    out = _scan((x, dt, A, B, C), chunk_size, D, z, dt_bias, dt_softplus, dt_limit)
    return out.flatten(2).to(xBC.dtype)


def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: tuple[float, float] = _DEFAULT_LIMIT,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor:
    """``mamba_split_conv1d_scan_combined`` without states, ``seq_idx`` or the gated MLP."""
    channels, nheads = conv1d_weight.shape[0], A.shape[0]
    z, xBC, dt = widen(zxbcdt).split([zxbcdt.shape[-1] - channels - nheads, channels, nheads], -1)
    scan = (dt, A, chunk_size, D, None, dt_bias, True, dt_limit, activation, headdim, ngroups)
    out = mamba_conv1d_scan_ref(xBC, conv1d_weight, conv1d_bias, *scan)
    gate_last = rmsnorm_weight is not None and norm_before_gate
    if not gate_last:
        out = out * F.silu(z)
    if rmsnorm_weight is not None:
        groups = out.unflatten(-1, (ngroups, -1))
        groups = groups * (groups.square().mean(-1, keepdim=True) + rmsnorm_eps).rsqrt()
        out = groups.flatten(-2) * rmsnorm_weight
    if gate_last:
        out = out * F.silu(z)
    out = out.to(zxbcdt.dtype)
    return out if outproj_weight is None else F.linear(out, outproj_weight, outproj_bias)


def segsum(x: Tensor) -> Tensor:
    """Entry ``(i, j)`` is the sum of ``x[..., j + 1 : i + 1]``, and -inf above the diagonal."""
    position = torch.arange(x.shape[-1], device=x.device)
    lag = position[:, None] - position
    sums = torch.where(lag > 0, x[..., None], 0).cumsum(-2)
    return sums.masked_fill(lag < 0, -math.inf)


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and final state of ``h = exp(A[t]) * h + outer(X[t], B[t])``, ``Y[t] = h @ C[t]``.

    ``A`` is ``(batch, seqlen, nheads)``, and ``B`` and ``C`` are per head. ``initial_states`` is
    ``(batch, nheads, headdim, dstate)``, or has a further axis of size 1 after the batch.
    """
    dA_cumsum = in_chunks(A, block_len).permute(0, 3, 1, 2).cumsum(-1)
    dt = torch.ones_like(dA_cumsum)
    added = chunk_state(B, X, dt, dA_cumsum)
    batch, _, nheads, headdim, dstate = added.shape
    if initial_states is not None:
        initial_states = initial_states.reshape(batch, nheads, headdim * dstate)
    entering, final = state_passing(added.flatten(-2), dA_cumsum[..., -1], initial_states)
    out = chunk_scan(B, C, X, dt, dA_cumsum, entering.view(added.shape))
    return out, final.unflatten(-1, (headdim, dstate)).to(X.dtype)
