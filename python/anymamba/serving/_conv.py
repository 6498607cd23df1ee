"""The causal convolution over packed requests, with its states in a pool."""

from typing import Any

import torch
from torch import Tensor

from anymamba._arrays import shape_of
from anymamba._native import launch
from anymamba._ops.conv import is_silu


def _is_silu(caller: str, activation: str | bool | None) -> bool:
    return activation if isinstance(activation, bool) else is_silu(caller, activation)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Prefill: convolve each request, and store its last ``width - 1`` inputs in its slot.

    Args:
        x: ``(dim, tokens)``. It is rounded to the pool's dtype first.
        weight: ``(dim, width)``.
        bias: ``(dim,)``.
        conv_states: The pool, ``(slots, dim, state_len)``. History is its first ``width - 1``
            columns, oldest first.
        query_start_loc: ``(requests + 1,)`` offsets into the tokens.
        cache_indices: ``(requests,)`` slots. By default request ``i`` has slot ``i``.
        has_initial_state: ``(requests,)``. Whether a request resumes from its slot or from zero.
        activation: None or False, or True, ``"silu"`` or ``"swish"``.
        pad_slot_id, null_block_id: Slots that mark padding, as does any outside the pool.
        metadata, validate_data: Accepted and unused: shapes and dtypes are always checked.

    Returns:
        A new tensor like ``x``.
    """
    caller = "serving.causal_conv1d_fn"
    shape_of(caller, "x", x, "(dim, tokens)", 2)
    shape_of(caller, "conv_states", conv_states, "(slots, dim, state_len)", 3)
    if conv_states.dtype != x.dtype and conv_states.dtype in (torch.float16, torch.bfloat16):
        x = x.to(conv_states.dtype).to(x.dtype)
    out = torch.empty_like(x)
    requests = (query_start_loc, cache_indices, has_initial_state)
    options = (_is_silu(caller, activation), pad_slot_id, null_block_id)
    launch("conv_serve_prefill", caller, x, weight, bias, conv_states, *requests, *options, out)
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Decode: continue each request from its slot, and update the slot.

    Args:
        x: ``(requests, dim)``, ``(requests, dim, seqlen)``, or ``(tokens, dim)`` with
            ``query_start_loc``.
        conv_state: The pool, ``(slots, dim, state_len)``. History is its first ``width - 1``
            columns, oldest first.
        weight: ``(dim, width)``.
        bias: ``(dim,)``.
        activation: None or False, or True, ``"silu"`` or ``"swish"``.
        conv_state_indices: ``(requests,)`` slots, or ``(requests, k)`` with them in column 0.
        num_accepted_tokens: ``(requests,)``, for speculative decoding. History then starts at
            column ``accepted - 1``, and the slot is rewritten from column 0 with that history less
            its oldest entry, followed by all the new tokens.
        query_start_loc: ``(requests + 1,)`` offsets into the tokens.
        null_block_id: The slot that marks padding, as does any outside the pool.
        max_query_len, validate_data: Accepted and unused.
        out: Where to put the result. By default it overwrites ``x``.

    Returns:
        ``out``, or ``x``.
    """
    caller = "serving.causal_conv1d_update"
    if out is None:
        out = x
    requests = (conv_state_indices, num_accepted_tokens, query_start_loc, null_block_id)
    silu = _is_silu(caller, activation)
    # Without `x`, the operator reads `out`: torch.compile cannot pass one tensor as both.
    source = None if out is x else x
    launch("conv_serve_decode", caller, out, source, conv_state, weight, bias, silu, *requests)
    return out
