"""Mamba-1's selective scan."""

from typing import Any, NamedTuple

from numpy import ndarray

from anymamba._arrays import Array, empty, empty_like, shape_of, wants_gradient
from anymamba._native import launch


class ScanInputs(NamedTuple):
    """The arguments that forward and backward share, in the operators' order."""

    u: Array
    delta: Array
    A: Array
    B: Array
    C: Array
    D: Array | None = None
    z: Array | None = None
    delta_bias: Array | None = None
    initial_state: Array | None = None
    seq_idx: Array | None = None
    cu_seqlens: Array | None = None
    delta_softplus: bool = False


def _is_complex(array: Array) -> bool:
    return array.dtype.kind == "c" if isinstance(array, ndarray) else array.dtype.is_complex


def check_ranks(caller: str, inputs: ScanInputs) -> None:
    """Check what the functions below size outputs from. Rust checks the rest."""
    shape_of(caller, "u", inputs.u, "(batch, dim, seqlen)", 3)
    shape_of(caller, "A", inputs.A, "(dim, dstate)", 2)
    if inputs.cu_seqlens is not None:
        shape_of(caller, "cu_seqlens", inputs.cu_seqlens, "(sequences + 1)", 1)


def empty_output(inputs: ScanInputs) -> Array:
    """Room for the result. Callers view it, so time is its dense axis, whatever the inputs' is."""
    u = inputs.u
    if isinstance(u, ndarray) or u.stride(-1) != 1:
        return empty(u, u.shape)
    return empty_like(u)


def empty_state(inputs: ScanInputs) -> Array:
    """Room for each sequence's last state."""
    sequences, dim, _ = inputs.u.shape
    if inputs.cu_seqlens is not None:
        sequences = max(inputs.cu_seqlens.shape[0] - 1, 0)
    dtype = "complex64" if _is_complex(inputs.A) else "float32"
    return empty(inputs.u, (sequences, dim, inputs.A.shape[1]), dtype)


def scan_forward(
    caller: str,
    inputs: ScanInputs,
    out: Array,
    last_state: Array | None = None,
    checkpoints: Array | None = None,
    *,
    ungated: Array | None = None,
    step_sums: Array | None = None,
) -> None:
    """The forward pass, outside autograd. It fills every output that it is given."""
    launch("scan_forward", caller, *inputs, out, last_state, checkpoints, ungated, step_sums)


def scan_backward(
    caller: str,
    inputs: ScanInputs,
    checkpoints: Array | None,
    dout: Array,
    dlast_state: Array | None = None,
    *,
    du: Array | None = None,
    dB: Array | None = None,
    dC: Array | None = None,
    dz: Array | None = None,
    out: Array | None = None,
) -> list[Any]:
    """The gradients of the first nine ``inputs``, with None for an absent one.

    Those that are given are filled in place, and ``out`` gets the forward result again.
    """
    given = (du, None, None, dB, dC, None, dz, None, None)
    gradients = [
        empty_like(value) if room is None and value is not None else room
        for value, room in zip(inputs[:9], given, strict=True)
    ]
    launch("scan_backward", caller, *inputs, checkpoints, dout, dlast_state, *gradients, out)
    return gradients


def selective_scan_fn(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
) -> Array | tuple[Array, Array]:
    """``h = exp(dt * A) * h + dt * u * B`` at each step; ``out = (h . C + D * u) * silu(z)``.

    Args:
        u: ``(batch, dim, seqlen)``, with any strides.
        delta: Like ``u``. ``dt`` is ``delta + delta_bias``, through softplus if asked.
        A: ``(dim, dstate)``, real or complex64. If complex, ``h . C`` is twice its real part.
        B: ``(batch, dstate, seqlen)``, ``(batch, ngroups, dstate, seqlen)``, or a constant
            ``(dim, dstate)`` that is complex if ``A`` is. With a complex ``A``, the time axis has
            ``2 * seqlen`` entries, real and imaginary parts in turn.
        C: In any of ``B``'s forms.
        D: ``(dim,)``.
        z: Like ``u``.
        delta_bias: ``(dim,)``.
        delta_softplus: Whether to apply softplus.
        return_last_state: Also return ``h`` after the last step, in float32 or complex64.
        initial_state: ``(batch, dim, dstate)``: ``h`` before the first step.
        seq_idx: ``(batch, seqlen)``. ``h`` restarts from zero where the id changes; a negative id
            is padding, with output and state 0.
        cu_seqlens: ``(sequences + 1,)`` offsets into the ``batch * seqlen`` tokens, in place of
            ``seq_idx``. States then have ``sequences`` in place of ``batch``, and tokens outside
            the offsets are padding.

    Returns:
        ``out``, with the shape and dtype of ``u``; or ``(out, last_state)``.
    """
    caller = "selective_scan_fn"
    softplus = bool(delta_softplus)
    inputs = ScanInputs(
        u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, cu_seqlens, softplus
    )
    check_ranks(caller, inputs)
    if wants_gradient(u, delta, A, B, C, D, z, delta_bias, initial_state):
        import anymamba._autograd.scan as autograd

        return autograd.Scan.apply(caller, bool(return_last_state), *inputs)

    out = empty_output(inputs)
    last_state = empty_state(inputs) if return_last_state else None
    scan_forward(caller, inputs, out, last_state)
    return out if last_state is None else (out, last_state)
