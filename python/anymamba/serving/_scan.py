"""The selective scan over packed requests, with its states in a pool."""

from torch import Tensor

from anymamba._arrays import shape_of
from anymamba._native import launch, renaming

_OVER_Z, _OVER_DELTA = {"overwritten": "z"}, {"overwritten": "delta"}


def selective_scan_fn(
    u: Tensor,
    ssm_states: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_block_id: int | None = 0,
    block_size: int = 1024,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    cu_chunk_seqlen: Tensor | None = None,
    last_chunk_indices: Tensor | None = None,
) -> Tensor:
    """Prefill: scan each request, and store its end state in its slot.

    Args:
        u: ``(dim, tokens)`` with ``query_start_loc``, or ``(requests, dim, seqlen)``.
        ssm_states: The pool, ``(slots, dim, dstate)``.
        delta: Like ``u``.
        A: ``(dim, dstate)``.
        B, C: ``(dstate, tokens)`` or ``(ngroups, dstate, tokens)``; with a batch axis in front if
            ``u`` has one.
        D, delta_bias: ``(dim,)``.
        z: Like ``u``.
        delta_softplus: Whether to apply softplus to ``delta + delta_bias``.
        query_start_loc: ``(requests + 1,)`` offsets into the tokens.
        cache_indices: ``(requests,)`` slots. By default request ``i`` has slot ``i``.
        has_initial_state: ``(requests,)``. Whether a request resumes from its slot or from zero.
        null_block_id: The slot that marks padding, as does any outside the pool.
        block_size: The tokens in a block of the prefix cache.
        block_idx_first_scheduled_token: ``(requests,)``. Turns the prefix cache on:
            ``cache_indices`` is then ``(requests, blocks)``, and the state closing each block goes
            to its column, counted from this one.
        block_idx_last_scheduled_token: ``(requests,)``: the column for the end state.
        initial_state_idx: ``(requests,)``: the column of the start state.
        cu_chunk_seqlen, last_chunk_indices: Offsets that cut the tokens at the ends of blocks, and
            each request's last piece. Without them, every request starts at the start of a block.

    Returns:
        ``z``, or ``delta`` if there is no ``z``, overwritten with the output.
    """
    caller = "serving.selective_scan_fn"
    result = delta if z is None else z
    if len(shape_of(caller, "u", u, "(dim, tokens) or (requests, dim, seqlen)", 2, 3)) == 2:
        u, delta, B, C, z = map(_batched, (u, delta, B, C, z))
    # The operator reads what it overwrites: torch.compile cannot pass one tensor as two arguments.
    overwritten, other = (delta, None) if z is None else (z, delta)
    renaming(
        _OVER_DELTA if z is None else _OVER_Z,
        *(launch, "scan_serve", caller),
        *(u, ssm_states, overwritten, other, A, B, C, D, delta_bias, bool(delta_softplus)),
        *(query_start_loc, cache_indices, has_initial_state, null_block_id, block_size),
        *(block_idx_first_scheduled_token, block_idx_last_scheduled_token, initial_state_idx),
        *(cu_chunk_seqlen, last_chunk_indices),
    )
    return result


def _batched(tensor: Tensor | None) -> Tensor:
    """One row of a batch. Anything else is left for the operator to refuse."""
    return tensor.unsqueeze(0) if isinstance(tensor, Tensor) else tensor  # type: ignore[return-value]
