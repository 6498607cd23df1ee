"""The stages of the chunked Mamba-2 scan, in plain, differentiable torch.

The kernels fuse these stages and call none of them. Here `dt` and `dA_cumsum` are
`(batch, nheads, nchunks, chunk_size)`: `dt` is 0 past the end of the sequence, and `dA_cumsum` is
the inclusive sum of `dt * A` inside each chunk.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def in_chunks(tokens: Tensor, chunk_size: int) -> Tensor:
    """`(batch, seqlen, ...)` as `(batch, nchunks, chunk_size, ...)`, filled up with zeros."""
    padding = [0, 0] * (tokens.dim() - 2) + [0, -tokens.shape[1] % chunk_size]
    return F.pad(widen(tokens), padding).unflatten(1, (-1, chunk_size))


def _for_each_head(grouped: Tensor, nheads: int) -> Tensor:
    return grouped.repeat_interleave(nheads // grouped.shape[-2], dim=-2)


def _decay(exponent: Tensor, counted: Tensor) -> Tensor:
    # Masked first: an exponent that does not count may be large enough to overflow.
    return exponent.masked_fill(~counted, -math.inf).exp()


def _last_ids(seq_idx: Tensor, chunk_size: int) -> Tensor:
    seqlen = seq_idx.shape[1]
    ends = torch.arange(chunk_size, seqlen + chunk_size, chunk_size, device=seq_idx.device)
    return seq_idx[:, ends.clamp(max=seqlen) - 1]


def _chunk_cumsum_fwd(
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    """`(dA_cumsum, dt)` from raw steps `(batch, seqlen, nheads)`."""
    dt = widen(dt) if dt_bias is None else widen(dt) + dt_bias
    if dt_softplus:
        dt = F.softplus(dt)
    dt = in_chunks(dt.clamp(*dt_limit), chunk_size).permute(0, 3, 1, 2).contiguous()
    return (dt * A[:, None, None]).cumsum(-1), dt


def _chunk_state_fwd(
    B: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    seq_idx: Tensor | None = None,
    states: Tensor | None = None,
    states_in_fp32: bool = True,
) -> Tensor:
    """`chunk_state` over the tokens that have their chunk's last id, into `states` if given."""
    chunk_size = dt.shape[-1]
    weights = widen(dt) * (dA_cumsum[..., -1:] - dA_cumsum).exp()
    if seq_idx is not None:
        ids = F.pad(seq_idx, (0, -seq_idx.shape[1] % chunk_size)).unflatten(1, (-1, chunk_size))
        weights = weights * (ids == _last_ids(seq_idx, chunk_size)[..., None])[:, None]
    inputs = in_chunks(x, chunk_size) * weights.permute(0, 2, 3, 1)[..., None]
    keys = _for_each_head(in_chunks(B, chunk_size), x.shape[2]).to(inputs.dtype)
    result = torch.einsum("bcshp,bcshn->bchpn", inputs, keys)
    if states is not None:
        return states.copy_(result)
    return result if states_in_fp32 else result.to(B.dtype)


def chunk_state(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, states_in_fp32: bool = True
) -> Tensor:
    """Each chunk's end state when it starts from 0: `(batch, nchunks, nheads, headdim, dstate)`."""
    return _chunk_state_fwd(B, x, dt, dA_cumsum, states_in_fp32=states_in_fp32)


def chunk_state_ref(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    """`chunk_state` in the dtype of `x`."""
    return chunk_state(B, x, dt, dA_cumsum).to(x.dtype)


def chunk_state_varlen(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, chunk_states: Tensor
) -> Tensor:
    """Each packed sequence's end state, given the state entering each chunk. No batch axis."""
    chunk_size = dt.shape[-1]
    starts, ends = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    last = (ends - 1).clamp(min=0)
    chunk = last // chunk_size
    tokens = chunk[:, None] * chunk_size + torch.arange(chunk_size, device=x.device)
    inside = (tokens >= starts[:, None]) & (tokens < ends[:, None])

    at_end = dA_cumsum.flatten(1)[:, last]
    weights = widen(dt[:, chunk]) * _decay(at_end[..., None] - dA_cumsum[:, chunk], inside)
    inputs = in_chunks(x[None], chunk_size)[0, chunk] * weights.permute(1, 2, 0)[..., None]
    keys = _for_each_head(in_chunks(B[None], chunk_size)[0, chunk], x.shape[1]).to(inputs.dtype)
    began_earlier = (starts < chunk * chunk_size) & (starts < ends)
    carried = _decay(at_end, began_earlier).T[..., None, None] * chunk_states[chunk]
    return (carried + torch.einsum("ishp,ishn->ihpn", inputs, keys)).to(chunk_states.dtype)


def _state_passing_fwd(
    states: Tensor,
    dA_chunk_cumsum: Tensor,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`state_passing` that drops the carry where a chunk ends with a new id."""
    decays = widen(dA_chunk_cumsum).exp()
    if seq_idx is not None:
        if chunk_size is None:
            raise ValueError("_state_passing_fwd: chunk_size must be given with seq_idx, got None")
        ids = F.pad(_last_ids(seq_idx, chunk_size), (1, 0))
        decays = decays * (ids[:, 1:] == ids[:, :-1])[:, None]
    batch, _, nheads, size = states.shape
    start = states.new_zeros(batch, nheads, size) if initial_states is None else initial_states
    history = [widen(start)]
    for decay, added in zip(decays.unbind(2), states.unbind(1), strict=True):
        history.append(decay[..., None] * history[-1] + added)
    return torch.stack(history, 1)[:, :-1].to(out_dtype or states.dtype).contiguous(), history[-1]


def state_passing(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The state entering each chunk, and the final one, from `(batch, nchunks, nheads, size)`."""
    return _state_passing_fwd(states, dA_chunk_cumsum, initial_states)


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """The outputs `(batch, seqlen, nheads, headdim)`, given the state entering each chunk."""
    _, seqlen, nheads, _ = x.shape
    chunk_size = dt.shape[-1]
    inputs = in_chunks(x, chunk_size)
    keys, queries = (
        _for_each_head(in_chunks(each, chunk_size), nheads).to(inputs.dtype) for each in (B, C)
    )
    causal = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=x.device).tril()
    decays = _decay(dA_cumsum[..., :, None] - dA_cumsum[..., None, :], causal)
    scores = torch.einsum("bcthn,bcshn->bhcts", queries, keys) * decays * dt[..., None, :]
    within = torch.einsum("bhcts,bcshp->bcthp", scores.to(inputs.dtype), inputs)
    carried = torch.einsum("bcthn,bchpn->bcthp", queries, prev_states.to(inputs.dtype))
    y = (within + carried * dA_cumsum.exp().permute(0, 2, 3, 1)[..., None]).flatten(1, 2)[
        :, :seqlen
    ]
    if D is not None:
        y = y + widen(x) * D.reshape(nheads, -1)
    if z is not None:
        y = y * F.silu(widen(z))
    return y.to(x.dtype)


state_passing_ref = state_passing
chunk_scan_ref = chunk_scan
