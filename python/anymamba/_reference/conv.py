"""The causal convolution in plain torch, computed in float32 or wider."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymamba._ops.conv import is_silu


def _convolve(
    extended: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, runs: Tensor | None = None
) -> Tensor:
    """``extended`` starts with ``width - 1`` tokens of history; ``runs`` numbers its tokens."""
    width = weight.shape[1]
    seqlen = extended.shape[2] - (width - 1)
    dtype = torch.promote_types(torch.promote_types(extended.dtype, weight.dtype), torch.float32)
    wide = extended.to(dtype)
    total = wide.new_zeros(()) if bias is None else bias.to(dtype)[:, None]
    for k in range(width):
        tap = wide[..., k : k + seqlen]
        if runs is not None:
            tap = tap.where((runs[:, k : k + seqlen] == runs[:, width - 1 :])[:, None], 0)
        total = total + weight[:, k, None].to(dtype) * tap
    return F.silu(total) if silu else total


def _last_run(extended: Tensor, runs: Tensor, real: Tensor, columns: int) -> Tensor:
    """The last ``columns`` tokens of the last run that is not padding."""
    history = extended.shape[2] - real.shape[1]
    # One more token in front, in a run of its own, stands for all that precedes the history.
    extended, runs = F.pad(extended, (1, 0)), F.pad(runs, (1, 0), value=-1)
    kept = F.pad(real, (history + 1, 0), value=True)
    end = (kept * torch.arange(kept.shape[1], device=kept.device)).amax(1, keepdim=True)
    tokens = (end + torch.arange(1 - columns, 1, device=kept.device)).clamp(min=0)
    tail = extended.gather(2, tokens[:, None].expand(-1, extended.shape[1], -1))
    return tail.where((runs.gather(1, tokens) == runs.gather(1, end))[:, None], 0)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """What ``causal_conv1d_fn`` computes."""
    silu = is_silu("causal_conv1d_ref", activation)
    history = weight.shape[1] - 1
    if initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], history)
    extended = torch.cat([initial_states, x], dim=2)
    ids = x.new_zeros(x.shape[0], x.shape[2], dtype=torch.int32) if seq_idx is None else seq_idx
    runs = F.pad(ids.diff(prepend=ids[:, :1]) != 0, (history, 0)).cumsum(1)

    if seq_idx is None:
        out = _convolve(extended, weight, bias, silu).to(x.dtype)
    else:
        real = (seq_idx >= 0)[:, None]
        inputs = extended.where(F.pad(real, (history, 0), value=True), 0)
        out = _convolve(inputs, weight, bias, silu, runs).where(real, 0).to(x.dtype)
    if not return_final_states:
        return out
    if final_states_out is None:
        return out, _last_run(extended, runs, ids >= 0, history).to(x.dtype)
    final = _last_run(extended, runs, ids >= 0, final_states_out.shape[2])
    return out, final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """What ``causal_conv1d_update`` computes, its change to ``conv_state`` included."""
    silu = is_silu("causal_conv1d_update_ref", activation)
    tokens = x[..., None] if x.ndim == 2 else x
    seqlen, state_len = tokens.shape[2], conv_state.shape[2]
    columns = torch.arange(state_len, device=x.device).expand(conv_state.shape)
    oldest_first = conv_state
    if cache_seqlens is not None and state_len:
        columns = columns + cache_seqlens[:, None, None]
        oldest_first = conv_state.gather(2, columns % state_len)
    stream = torch.cat([oldest_first, tokens], dim=2)
    latest = stream[..., seqlen:].detach().to(conv_state.dtype)
    if cache_seqlens is not None and state_len:
        conv_state.scatter_(2, (columns + seqlen) % state_len, latest)
    else:
        conv_state.copy_(latest)
    out = _convolve(stream[..., state_len - (weight.shape[1] - 1) :], weight, bias, silu)
    return out.to(x.dtype).reshape(x.shape)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """What ``causal_conv1d_varlen_states`` computes."""
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    zero_row = len(x)
    tokens = tokens.where(tokens >= cu_seqlens[:-1, None], zero_row)
    return torch.cat([x, x.new_zeros(1, x.shape[1])])[tokens].transpose(1, 2)
