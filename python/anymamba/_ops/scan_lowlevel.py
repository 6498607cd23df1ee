"""The low-level entry points of the selective scan: ``selective_scan_cuda`` and the classes."""

import torch
from torch import Tensor

from anymamba._ops.mamba_inner import mamba_inner_fn
from anymamba._ops.scan import (
    ScanInputs,
    check_ranks,
    empty_output,
    empty_state,
    scan_backward,
    scan_forward,
    selective_scan_fn,
)

# The steps between the states that `fwd` returns.
_CHUNK = 2048


def _steps(tensor: Tensor | None, start: int, seqlen: int) -> Tensor | None:
    """One chunk of whatever varies in time. Complex coefficients have two entries a step."""
    if seqlen <= _CHUNK or not isinstance(tensor, Tensor) or tensor.ndim < 3:
        return tensor
    entries, stray = divmod(tensor.shape[-1], seqlen)
    return tensor if stray else tensor[..., start * entries : (start + _CHUNK) * entries]


@torch.no_grad()
def fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Tensor]:
    """Return ``[out, x]``, and the gated output too if there is a ``z``. ``out`` is not gated.

    ``x`` is ``(batch, dim, ceil(seqlen / 2048), 2 * dstate)``. After each 2048 steps, and the last,
    its even entries have the product of all decays so far and its odd entries the state.
    """
    caller = "selective_scan_cuda.fwd"
    whole = ScanInputs(u, delta, A, B, C, D, z, delta_bias, delta_softplus=bool(delta_softplus))
    check_ranks(caller, whole)
    (batch, dim, seqlen), dstate = u.shape, A.shape[1]
    out = empty_output(whole)
    ungated = None if z is None else empty_output(whole)
    chunks = (seqlen + _CHUNK - 1) // _CHUNK
    x = u.new_empty((batch, dim, chunks, 2 * dstate), dtype=empty_state(whole).dtype)
    step_sums = u.new_empty((batch, dim, chunks), dtype=torch.float32)

    for chunk in range(chunks):
        start = chunk * _CHUNK
        state = x[:, :, chunk - 1, 1::2].clone() if chunk else None
        tensors = (_steps(tensor, start, seqlen) for tensor in whole[:8])
        inputs = ScanInputs._make((*tensors, state, *whole[9:]))
        scan_forward(
            caller,
            inputs,
            _steps(out, start, seqlen),
            x[:, :, chunk, 1::2],
            ungated=_steps(ungated, start, seqlen),
            step_sums=step_sums[:, :, chunk],
        )
    totals = step_sums.cumsum(-1) if chunks > 1 else step_sums
    torch.mul(totals.unsqueeze(-1), A.unsqueeze(1), out=x[..., ::2]).exp_()
    return [out, x] if ungated is None else [ungated, x, out]


@torch.no_grad()
def bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Tensor | None]:
    """Return ``[du, ddelta, dA, dB, dC, dD, ddelta_bias]``, then ``dz`` if there is a ``z``, then
    the gated output if asked. A given ``dz`` is filled in place. ``x`` and ``out`` are not needed.
    """
    caller = "selective_scan_cuda.bwd"
    inputs = ScanInputs(u, delta, A, B, C, D, z, delta_bias, delta_softplus=bool(delta_softplus))
    check_ranks(caller, inputs)
    gated = empty_output(inputs) if recompute_out_z else None
    *leading, dz, ddelta_bias, _ = scan_backward(
        caller, inputs, None, dout, dz=None if z is None else dz, out=gated
    )
    return [*leading, ddelta_bias, *(extra for extra in (dz, gated) if extra is not None)]


class SelectiveScanFn(torch.autograd.Function):
    """``SelectiveScanFn.apply`` takes the positional arguments of ``selective_scan_fn``."""

    apply = staticmethod(selective_scan_fn)  # type: ignore[assignment]


class MambaInnerFn(torch.autograd.Function):
    """``MambaInnerFn.apply`` takes the positional arguments of ``mamba_inner_fn``."""

    apply = staticmethod(mamba_inner_fn)  # type: ignore[assignment]
