"""The selective scan and the block around it, one step at a time in plain torch.

They compute in float32, or in float64 when ``u`` or ``xz`` is, and so serve as the tests' oracle.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from anymamba._ops.mamba_inner_steps import InnerArguments, compose
from anymamba._reference.conv import causal_conv1d_ref


def _by_step(values: Tensor, like: Tensor, dim: int, seqlen: int) -> list[Tensor]:
    """``B`` or ``C`` at each step, in the dtype of ``like``, broadcastable to the state."""
    if values.ndim == 2:
        return [values.to(like.dtype)] * seqlen
    values = values.to(like.real.dtype)
    if like.is_complex():
        values = torch.complex(values[..., ::2], values[..., 1::2])
    if values.ndim == 3:
        values = values.unsqueeze(1)
    groups = values.shape[1]
    steps = values.unbind(-1)
    return [step if groups == 1 else step.repeat_interleave(dim // groups, 1) for step in steps]


def _recur(
    state: Tensor, steps: list[tuple[Tensor, ...]], A: Tensor, restarts: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    """``state . C`` after each of ``steps``, which hold (dt, u, B, C); and the last state."""
    outputs = []
    for t, (dt, u, B, C) in enumerate(steps):
        if restarts is not None:
            state = state.masked_fill(restarts[:, t, None, None], 0)
        state = torch.exp(dt[..., None] * A) * state + (dt * u)[..., None] * B
        y = (state * C).sum(-1)
        outputs.append(2 * y.real if y.is_complex() else y)
    return outputs, state


def _padding(u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """``(batch, 1, seqlen)``: the tokens that belong to no sequence."""
    if cu_seqlens is None:
        return None if seq_idx is None else seq_idx[:, None] < 0
    batch, _, seqlen = u.shape
    positions = torch.arange(batch * seqlen, device=u.device).view(batch, 1, seqlen)
    return (positions < cu_seqlens[0]) | (positions >= cu_seqlens[-1])


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """What ``selective_scan_fn`` computes."""
    (batch, dim, seqlen), dtype = u.shape, u.dtype
    real = torch.promote_types(dtype, torch.float32)
    A = A.to(torch.promote_types(A.dtype, real))
    padding = _padding(u, seq_idx, cu_seqlens)

    def used(tokens: Tensor) -> Tensor:
        return (tokens if padding is None else tokens.masked_fill(padding, 0)).to(real)

    u, dt = used(u), used(delta)
    if delta_bias is not None:
        dt = dt + delta_bias.to(real)[:, None]
    if delta_softplus:
        dt = F.softplus(dt)
    coefficients = (_by_step(values, A, dim, seqlen) for values in (B, C))
    steps = list(zip(dt.unbind(-1), u.unbind(-1), *coefficients, strict=True))
    count = batch if cu_seqlens is None else len(cu_seqlens) - 1
    states = A.new_zeros(count, *A.shape) if initial_state is None else initial_state.to(A.dtype)

    if cu_seqlens is None:
        restarts = None
        if seq_idx is not None:
            restarts = (seq_idx.diff(prepend=seq_idx[:, :1]) != 0) | (seq_idx < 0)
        outputs, states = _recur(states, steps, A, restarts)
        y = torch.stack(outputs, -1) if outputs else u
    else:
        tokens = [
            tuple(
                value if value.ndim == 2 and i > 1 else value[row] for i, value in enumerate(step)
            )
            for row in range(batch)
            for step in steps
        ]
        outputs, ends = [u.new_zeros(dim)] * len(tokens), []
        offsets = cu_seqlens.clamp(0, len(tokens)).tolist()
        for state, (begin, end) in zip(states, itertools.pairwise(offsets), strict=True):
            outputs[begin:end], state = _recur(state, tokens[begin:end], A)
            ends.append(state)
        states = torch.stack(ends) if ends else states
        y = torch.stack(outputs).view(batch, seqlen, dim).mT if outputs else u

    if D is not None:
        y = y + D.to(real)[:, None] * u
    if z is not None:
        y = y * F.silu(used(z))
    out = used(y).to(dtype)
    return (out, states) if return_last_state else out


def mamba_inner_ref(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """What ``mamba_inner_fn`` computes, without its norms."""
    arguments = InnerArguments(
        *(xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight),
        *(out_proj_bias, A, D, delta_bias, delta_softplus),
    )
    return compose(
        causal_conv1d_ref, selective_scan_ref, arguments, (B, C), (B_proj_bias, C_proj_bias)
    )
