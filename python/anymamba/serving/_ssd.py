"""The chunk scan over a packed batch, with vLLM's signature."""

import math
from typing import Any

from anymamba._arrays import Array, empty, shape_of
from anymamba._native import launch, renaming
from anymamba._ops.ssd import checked_limits, matrix_operands, sequence_count

NAME = "mamba_chunk_scan_combined_varlen"
_NAMES = {
    "start_states": "initial_states",
    "cuts": "cu_chunk_seqlens",
    "end_slots": "final_state_indices",
    "end_states": "final_states_out",
}


def mamba_chunk_scan_combined_varlen(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    cu_seqlens: Array,
    cu_chunk_seqlens: Array,
    last_chunk_indices: Array,
    seq_idx: Array,
    out: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_intermediate_states: bool = False,
    state_dtype: Any = None,
    final_states_out: Array | None = None,
    final_state_indices: Array | None = None,
) -> Array | None:
    """``mamba_chunk_scan_combined`` over packed sequences, into ``out``. It has no gradient.

    Args:
        x, z, out: ``(tokens, nheads, headdim)``.
        dt: ``(tokens, nheads)``.
        B, C: ``(tokens, ngroups, dstate)``.
        cu_seqlens: ``(n + 1,)`` offsets of the sequences. Tokens outside them get the output 0.
        cu_chunk_seqlens: ``(nchunks + 1,)`` offsets that locate the intermediate states.
        chunk_size, last_chunk_indices, seq_idx: Not used: the offsets say the same.
        initial_states: ``(n, nheads, headdim, dstate)``.
        final_states_out: A pool ``(slots, nheads, headdim, dstate)`` for the end states.
        final_state_indices: ``(n,)`` slots in that pool; one outside it is skipped.

    Returns:
        Each sequence's end state in ``state_dtype``, by default that of ``C``; or each chunk's if
        ``return_intermediate_states``; or None if they went to ``final_states_out``.
    """
    _, nheads, headdim = shape_of(NAME, "x", x, "(tokens, nheads, headdim)", 3)
    shape_of(NAME, "dt", dt, "(tokens, nheads)", 2)
    dstate = shape_of(NAME, "B", B, "(tokens, ngroups, dstate)", 3)[2]
    shape_of(NAME, "C", C, "(tokens, ngroups, dstate)", 3)
    shape_of(NAME, "out", out, "(tokens, nheads, headdim)", 3)
    if z is not None:
        shape_of(NAME, "z", z, "(tokens, nheads, headdim)", 3)
    low, high = checked_limits(NAME, chunk_size, dt_limit, state_dtype)
    count = sequence_count(NAME, "cu_seqlens", cu_seqlens)

    cuts = None
    if return_intermediate_states:
        if final_states_out is not None:
            expected = "be None with return_intermediate_states"
            raise ValueError(f"{NAME}: final_states_out must {expected}, got both")
        cuts, count = cu_chunk_seqlens, sequence_count(NAME, "cu_chunk_seqlens", cu_chunk_seqlens)
    if final_states_out is not None:
        states = final_states_out
    elif final_state_indices is not None:
        expected = "be given with final_state_indices"
        raise ValueError(f"{NAME}: final_states_out must {expected}, got None")
    else:
        dtype = C.dtype if state_dtype is None else state_dtype
        states = empty(x, (count, nheads, headdim, dstate), dtype)

    given_dtype = x.dtype
    x, B, C, z = matrix_operands(x, B, C, z)
    result = out if x.dtype == given_dtype else empty(x, out.shape)
    tokens = (x[None], dt[None], A, B[None], C[None], D, None if z is None else z[None], dt_bias)
    packing = (None, None, cu_seqlens, initial_states, cuts, final_state_indices)
    options = (bool(dt_softplus), low, high, True)
    outputs = (result[None], None, states)
    renaming(_NAMES, launch, "ssd_forward", NAME, *tokens, *packing, *outputs, *options)
    if result is not out:
        out[...] = result
    return states if final_states_out is None else None
