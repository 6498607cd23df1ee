"""The Mamba-2 chunk scan."""

import math
from typing import Any

from numpy import ndarray

from anymamba._arrays import Array, attribute, empty, shape_of, wants_gradient
from anymamba._native import launch, renaming

NAME = "mamba_chunk_scan_combined"
_NAMES = {"start_states": "varlen_initial_states"}
_FLOATS = ("float32", "float16", "bfloat16")

# dt_softplus, the two ends of dt_limit, and whether cu_seqlens restarts the state.
Options = tuple[bool, float, float, bool]


def _dtype_name(dtype: Any) -> str:
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")


def _cast(array: Array, dtype: Any) -> Array:
    return array.astype(dtype, copy=False) if isinstance(array, ndarray) else array.to(dtype)


def checked_limits(
    caller: str, chunk_size: int, dt_limit: tuple[float, float], state_dtype: Any
) -> tuple[float, float]:
    """Check the options that do not reach Rust as they are, and return the ends of ``dt_limit``."""
    if not isinstance(chunk_size, int) and not hasattr(chunk_size, "__index__"):
        raise TypeError(f"{caller}: chunk_size must be an integer, got {chunk_size!r}")
    if chunk_size < 1:
        raise ValueError(f"{caller}: chunk_size must be positive, got {chunk_size}")
    if state_dtype is not None and _dtype_name(state_dtype) not in _FLOATS:
        raise TypeError(f"{caller}: state_dtype must be {' or '.join(_FLOATS)}, got {state_dtype}")
    try:
        low, high = dt_limit
        low, high = float(low), float(high)
    except (TypeError, ValueError):
        raise TypeError(f"{caller}: dt_limit must be two numbers, got {dt_limit!r}") from None
    if not low <= high:
        raise ValueError(f"{caller}: dt_limit must be (low, high), got {dt_limit!r}")
    return low, high


def features_adjacent(array: Array) -> Array:
    """``array``, or on a GPU a copy if its last axis is strided, which the kernels read slowly."""
    if attribute(array, "is_cuda", False) and array.ndim and array.stride(-1) != 1:
        return array.contiguous()
    return array


def matrix_operands(*arrays: Array | None) -> list[Array]:
    """x, B, C and z as the kernels want them: of one dtype, so float32 if theirs differ."""
    given = [array for array in arrays if array is not None]
    dtypes = [attribute(array, "dtype") for array in given]
    mixed = any(dtype != dtypes[0] for dtype in dtypes)
    operands: list[Any] = list(arrays)
    if mixed and all(_dtype_name(dtype) in _FLOATS for dtype in dtypes):
        operands = [
            a if a is None else a.astype("float32") if isinstance(a, ndarray) else a.float()
            for a in operands
        ]
    return [None if array is None else features_adjacent(array) for array in operands]


def sequence_count(caller: str, name: str, offsets: Array) -> int:
    """How many ranges ``offsets`` bounds. Rust refuses it if it is empty."""
    return max(shape_of(caller, name, offsets, "(count + 1)", 1)[0] - 1, 0)


def ssd_forward(
    inputs: tuple[Any, ...], options: Options, final: bool, varlen_dtype: Any
) -> tuple[Array, Array | None, Array | None]:
    """The output, the final states if ``final``, and the varlen states if they have a dtype.

    ``inputs`` are x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens and
    varlen_initial_states.
    """
    x, B, cu_seqlens = inputs[0], inputs[3], inputs[10]
    batch, _, nheads, headdim = x.shape
    state = (nheads, headdim, B.shape[3])
    out = empty(x, x.shape)
    final_states = empty(x, (batch, *state), "float32") if final else None
    varlen_states = None
    if varlen_dtype is not None:
        count = sequence_count(NAME, "cu_seqlens", cu_seqlens)
        varlen_states = empty(x, (count, *state), varlen_dtype)
    outputs = (out, final_states, varlen_states)
    renaming(_NAMES, launch, "ssd_forward", NAME, *inputs, None, None, *outputs, *options)
    return out, final_states, varlen_states


def mamba_chunk_scan_combined(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: Any = None,
    *,
    varlen_initial_states: Array | None = None,
) -> Any:
    """Mamba-2's scan over whole sequences, with gradients. For each head::

        step = clamp(softplus(dt[t] + dt_bias), *dt_limit)        # softplus if dt_softplus
        h = exp(step * A) * h + step * outer(x[t], B[t])
        out[t] = (h @ C[t] + D * x[t]) * silu(z[t])

    Args:
        x, z: ``(batch, seqlen, nheads, headdim)``.
        dt: ``(batch, seqlen, nheads)``.
        A, dt_bias: ``(nheads,)``.
        B, C: ``(batch, seqlen, ngroups, dstate)``.
        chunk_size, state_dtype: Accepted, and without effect: the kernels choose their own chunks
            and carry the state in float32.
        D: ``(nheads,)`` or ``(nheads, headdim)``.
        initial_states: ``(batch, nheads, headdim, dstate)``. With ``seq_idx``, they reach only a
            first run whose id is 0.
        seq_idx: ``(batch, seqlen)``. The state restarts where the id changes; a negative id is
            padding, whose output is 0.
        cu_seqlens: ``(n + 1,)`` offsets of the packed sequences among all tokens, row after row.
            It locates their states; it is ``seq_idx`` that restarts them.
        varlen_initial_states: ``(n, nheads, headdim, dstate)``, a start for each packed sequence.
            Needs ``seq_idx`` and ``cu_seqlens``.

    Returns:
        ``out``, like ``x``; then, if asked for, each row's final state in float32; then each packed
        sequence's in the dtype of ``C``. A tuple if that is more than one.
    """
    shape_of(NAME, "x", x, "(batch, seqlen, nheads, headdim)", 4)
    shape_of(NAME, "B", B, "(batch, seqlen, ngroups, dstate)", 4)
    low, high = checked_limits(NAME, chunk_size, dt_limit, state_dtype)
    restart = varlen_initial_states is not None
    if restart and (seq_idx is None or cu_seqlens is None):
        missing = "seq_idx" if seq_idx is None else "cu_seqlens"
        raise ValueError(f"{NAME}: {missing} must be given with varlen_initial_states, got None")
    if restart and initial_states is not None:
        expected = "be None with varlen_initial_states"
        raise ValueError(f"{NAME}: initial_states must {expected}, got both")
    varlen_dtype = None
    if return_varlen_states:
        if cu_seqlens is None:
            raise ValueError(f"{NAME}: cu_seqlens must be given for varlen states, got None")
        shape_of(NAME, "C", C, "(batch, seqlen, ngroups, dstate)", 4)
        varlen_dtype = C.dtype

    dtype = x.dtype
    x, B, C, z = matrix_operands(x, B, C, z)
    inputs = (x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens)
    options = (bool(dt_softplus), low, high, restart)
    wanted = (options, bool(return_final_states), varlen_dtype)
    if wants_gradient(*inputs, varlen_initial_states):
        from anymamba._autograd.ssd import ChunkScan

        out, *states = ChunkScan.apply(*inputs, varlen_initial_states, *wanted)
    else:
        out, *states = ssd_forward((*inputs, varlen_initial_states), *wanted)
    if out.dtype != dtype:
        out = _cast(out, dtype)
    if return_final_states or return_varlen_states:
        return (out, *[state for state in states if state is not None])
    return out


def mamba_chunk_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
) -> Array:
    """``mamba_chunk_scan_combined`` without states, and without a clamp on the step."""
    unlimited = (-math.inf, math.inf)
    return mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=dt_softplus, dt_limit=unlimited
    )
