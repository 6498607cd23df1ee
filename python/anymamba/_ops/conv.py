"""The causal depthwise convolution: over whole sequences, and a few tokens at a time."""

from numpy import ndarray

from anymamba._arrays import Array, attribute, empty, empty_like, shape_of, wants_gradient
from anymamba._native import launch, launch_eagerly


def is_silu(caller: str, activation: str | None) -> bool:
    """Whether ``activation`` names silu. The only other choice is None."""
    if activation is None:
        return False
    if activation in ("silu", "swish"):
        return True
    raise NotImplementedError(
        f"{caller}: activation must be None, 'silu' or 'swish', got {activation!r}"
    )


def empty_states(caller: str, x: Array, columns: int, cu_seqlens: Array | None) -> Array:
    """Channel-last ``(sequences, dim, columns)`` states for ``x`` ``(batch, dim, seqlen)``."""
    sequences, dim, _ = x.shape
    if cu_seqlens is not None:
        sequences = _count_sequences(caller, cu_seqlens)
    return _channel_last(x, sequences, dim, columns)


def _channel_last(like: Array, sequences: int, dim: int, columns: int) -> Array:
    if isinstance(like, ndarray):
        return empty(like, (sequences, columns, dim)).swapaxes(1, 2)
    # Not a view: autograd forbids changing one that a custom function returned.
    return like.new_empty_strided((sequences, dim, columns), (dim * columns, 1, dim))


def _count_sequences(caller: str, cu_seqlens: Array) -> int:
    (offsets,) = shape_of(caller, "cu_seqlens", cu_seqlens, "(sequences + 1)", 1)
    return max(offsets - 1, 0)


def conv_forward(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    silu: bool,
    *,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    initial_states: Array | None = None,
    final_states: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The forward pass, outside autograd. It fills ``final_states``, and ``out`` if given."""
    if out is None:
        out = empty_like(x)
    inputs = (x, weight, bias, seq_idx, cu_seqlens, initial_states, silu)
    launch("conv_forward", caller, *inputs, out, final_states)
    return out


def conv_backward(
    caller: str,
    dout: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    silu: bool,
    *,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    initial_states: Array | None = None,
    dfinal_states: Array | None = None,
    dx: Array | None = None,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradients of x, weight, bias and initial_states. A given ``dx`` is filled in place."""
    if dx is None:
        dx = empty_like(x)
    if _is_across_the_grain(dout, x):
        # One copy costs less than reading it element by element.
        dout = empty_like(x).copy_(dout)
    dweight = empty_like(weight)
    dbias = None if bias is None else empty_like(bias)
    dinitial = None if initial_states is None else empty_like(initial_states)
    inputs = (x, weight, bias, seq_idx, cu_seqlens, initial_states, silu)
    launch("conv_backward", caller, *inputs, dout, dfinal_states, dx, dweight, dbias, dinitial)
    return dx, dweight, dbias, dinitial


def _is_across_the_grain(dout: Array, x: Array) -> bool:
    import torch

    # A compiler does not know the strides of a gradient yet, and gives it the output's.
    if torch.compiler.is_compiling() or not dout.is_cuda or dout.shape != x.shape:
        return False
    return any(x.stride(axis) == 1 != dout.stride(axis) and x.shape[axis] > 1 for axis in (-1, -2))


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Array | None = None,
) -> Array | tuple[Array, Array]:
    """``out[:, i, t] = act(bias[i] + sum(weight[i, k] * x[:, i, t - (width - 1) + k]))``.

    Args:
        x: ``(batch, dim, seqlen)``, with any strides.
        weight: ``(dim, width)``, for a width from 1 to 64.
        bias: ``(dim,)``.
        seq_idx: ``(batch, seqlen)``. The history restarts where the id changes; a negative id is
            padding, with output 0.
        initial_states: ``(batch, dim, width - 1)``, the inputs before the first, oldest first.
        return_final_states: Also return the last ``width - 1`` inputs, shaped the same way.
        final_states_out: Where to put them. It may be wider, and then gets as many as it holds.
        activation: None, or ``"silu"`` (also called ``"swish"``).
        cu_seqlens: ``(sequences + 1,)`` offsets into the ``batch * seqlen`` tokens. States then
            have ``sequences`` in place of ``batch``, and tokens outside the offsets are padding.

    Returns:
        ``out``, with the shape, dtype and layout of ``x``; or ``(out, final_states)``.
    """
    caller = "causal_conv1d_fn"
    silu = is_silu(caller, activation)
    shape_of(caller, "x", x, "(batch, dim, seqlen)", 3)
    columns = None
    if not return_final_states:
        final_states_out = None
    elif final_states_out is None:
        columns = max(shape_of(caller, "weight", weight, "(dim, width)", 2)[1] - 1, 0)
    else:
        axes = "(sequences, dim, columns)"
        columns = shape_of(caller, "final_states_out", final_states_out, axes, 3)[2]
        if attribute(initial_states, "shape") is not None:
            # A caller that streams passes one buffer as both.
            initial_states = _copied(initial_states)

    if wants_gradient(x, weight, bias, initial_states):
        import anymamba._autograd.conv as autograd

        inputs = (x, weight, bias, seq_idx, cu_seqlens, initial_states, silu)
        return autograd.convolve(caller, inputs, columns, final_states_out)

    final = final_states_out
    if final is None and columns is not None:
        final = empty_states(caller, x, columns, cu_seqlens)
    out = conv_forward(
        caller,
        x,
        weight,
        bias,
        silu,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        initial_states=initial_states,
        final_states=final,
    )
    return out if final is None else (out, final)


def _copied(array: Array) -> Array:
    return array.copy() if isinstance(array, ndarray) else array.clone()


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
) -> Array:
    """Continue the convolution from ``conv_state``, and update that in place. No gradient.

    Args:
        x: ``(batch, dim)`` or ``(batch, dim, seqlen)``.
        conv_state: ``(batch, dim, state_len)`` with ``state_len >= width - 1``: the latest inputs,
            oldest first.
        weight: ``(dim, width)``.
        bias: ``(dim,)``.
        activation: None, or ``"silu"`` (also called ``"swish"``).
        cache_seqlens: ``(batch,)``. Makes the state a ring, whose next column is
            ``cache_seqlens[i] % state_len``.
        conv_state_indices: ``(batch,)`` rows of a larger ``conv_state``. An index outside it is
            padding: the output is 0 and no state changes.

    Returns:
        A new tensor like ``x``.
    """
    caller = "causal_conv1d_update"
    silu = is_silu(caller, activation)
    inputs = (x, conv_state, weight, bias, silu, cache_seqlens, conv_state_indices)
    out = launch_eagerly("conv_update", caller, inputs)
    if out is not None:
        return out
    shape_of(caller, "x", x, "(batch, dim) or (batch, dim, seqlen)", 2, 3)
    out = empty_like(x)
    launch("conv_update", caller, *inputs, out)
    if wants_gradient(x, weight, bias):
        import anymamba._autograd.guards as guards

        return guards.refuse_backward(caller, out, x, weight, bias)
    return out


def causal_conv1d_varlen_states(x: Array, cu_seqlens: Array, state_len: int) -> Array:
    """The last ``state_len`` tokens of each packed sequence, zero-filled on the left. No gradient.

    Args:
        x: ``(tokens, dim)``.
        cu_seqlens: ``(sequences + 1,)`` offsets into the tokens.
        state_len: How many tokens to keep.

    Returns:
        ``(sequences, dim, state_len)``, channel-last.
    """
    caller = "causal_conv1d_varlen_states"
    _, dim = shape_of(caller, "x", x, "(tokens, dim)", 2)
    if state_len < 0:
        raise ValueError(f"{caller}: state_len must be at least 0, got {state_len}")
    states = _channel_last(x, _count_sequences(caller, cu_seqlens), dim, state_len)
    launch("conv_varlen_states", caller, x, cu_seqlens, states)
    return states
