"""Decode steps on a paged pool of states."""

import math

import numpy as np

from anymamba._arrays import Array, attribute, empty_dense, wants_gradient
from anymamba._native import launch

_CALLER = "serving.selective_state_update"


def _seed_beside(state: Array) -> Array:
    """Drawn on the device by the framework's generator, so each replay of a graph has its own."""
    if isinstance(state, np.ndarray):
        return np.random.randint(2**32, size=1, dtype=np.int64)
    import torch

    return torch.randint(2**32, (1,), device=attribute(state, "device"))


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    dt_bias: Array | None,
    z: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
    dst_state_batch_indices: Array | None = None,
    null_block_id: int = 0,
    out: Array | None = None,
    num_accepted_tokens: Array | None = None,
    cu_seqlens: Array | None = None,
    is_blackwell: bool = False,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> Array | None:
    """Advance each request's state by its tokens, and fill ``out``.

    The maths and the shapes are those of ``anymamba.selective_state_update``, with a pool of slots
    as ``state`` and one row of ``x`` for each token.

    Args:
        state_batch_indices: ``(requests,)`` slots to read. A request whose slot is
            ``null_block_id`` or outside the pool touches no state, and its output is 0.
        dst_state_batch_indices: the slots to write; by default those read.
        out: like ``x``, and may be ``x`` itself. Without it the result is returned.
        num_accepted_tokens: ``(requests,)``. The slot tensors are then ``(requests, k)``: a request
            starts from column ``max(accepted - 1, 0)`` and stores its state after token ``j`` in
            column ``j``.
        cu_seqlens: ``(requests + 1,)`` offsets into the tokens; by default one token each.
        enable_stochastic_rounding: rounds into a float16 pool without bias.
        is_blackwell, cache_philox_rounds: tuning hints for other kernels, and ignored.
    """
    result = empty_dense(_CALLER, "x", x) if out is None else out
    seed = _seed_beside(state) if enable_stochastic_rounding else None
    launch(
        "state_update", _CALLER, x, state, dt, A, B, C, D, z, dt_bias, result, dt_softplus,
        -math.inf, math.inf, False, state_batch_indices, dst_state_batch_indices,
        num_accepted_tokens, cu_seqlens, -1 if null_block_id is None else null_block_id, seed,
    )  # fmt: skip
    if out is not None:
        return None
    if wants_gradient(x, state, dt, A, B, C, D, z, dt_bias):
        from anymamba._autograd.guards import refuse_backward

        return refuse_backward(_CALLER, result, x, state, dt, A, B, C, D, z, dt_bias)
    return result
