"""The mixers' depthwise causal convolution, with and without a cache."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from anymamba._ops.conv import causal_conv1d_fn, causal_conv1d_update


def depthwise_conv(
    dim: int, width: int, bias: bool, device: Device, dtype: torch.dtype | None
) -> nn.Conv1d:
    """The layer that holds the convolution's parameters. Our operators do its work."""
    return nn.Conv1d(
        dim, dim, width, groups=dim, padding=width - 1, bias=bias, device=device, dtype=dtype
    )


def taps(conv: nn.Module) -> Tensor:
    """The ``(dim, width)`` weight of ``conv``."""
    if not isinstance(conv, nn.Conv1d):
        # A wrapper shows its base layer's weight, so its own share would be lost silently.
        raise TypeError(
            f"conv1d must be an nn.Conv1d, got {type(conv).__name__}: its weight goes straight to "
            "a kernel. Put adapters on the linear projections, or merge this one."
        )
    return conv.weight.squeeze(1)


def convolve(
    conv: nn.Conv1d,
    x: Tensor,
    activation: str | None,
    state: Tensor | None = None,
    resume: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Convolve ``x`` ``(batch, seqlen, dim)`` over time.

    ``state`` ``(sequences, dim, width)`` ends up with each sequence's last inputs. With ``resume``
    it also supplies those before ``x``.
    """
    weight = taps(conv)
    if state is None:
        out: Any = causal_conv1d_fn(x.mT, weight, conv.bias, seq_idx, activation=activation)
        return out.mT
    if resume and x.shape[1] == 1 and seq_idx is None:
        return causal_conv1d_update(x.mT, state, weight, conv.bias, activation).mT
    if seq_idx is not None:
        # A piece that is all padding must not leave its inputs as the next one's history.
        x = x.masked_fill(seq_idx.unsqueeze(-1) < 0, 0)
    out, last = causal_conv1d_fn(
        x.mT,
        weight,
        conv.bias,
        seq_idx=seq_idx,
        initial_states=state[..., 1:] if resume else None,
        return_final_states=True,
        # A new tensor, since the cache must not join autograd's graph.
        final_states_out=torch.empty_like(state),
        activation=activation,
        cu_seqlens=cu_seqlens,
    )
    state.copy_(last.detach())
    return out.mT
