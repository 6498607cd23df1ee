"""The selective scan's inputs, and its answer: the recurrence, one token at a time."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from anymamba import selective_scan_fn
from tests.support.accuracy import assert_accurate, assert_matches_reference, differentiate
from tests.support.tensors import far_apart, laid_out, with_gradients

OPTIONAL = ("D", "z", "delta_bias", "initial_state")
TOKEN_TENSORS = ("u", "delta", "B", "C", "z")


def _at_each_step(values, A, seqlen):
    """``B`` or ``C`` as one tensor a step, which broadcasts to (batch, dim, dstate)."""
    if values.dim() == 2:
        return [values] * seqlen
    if A.is_complex():
        values = values[..., 0::2] + 1j * values[..., 1::2]
    if values.dim() == 3 or values.shape[1] == 1:
        return values.reshape(len(values), 1, *values.shape[-2:]).unbind(-1)
    return values.repeat_interleave(len(A) // values.shape[1], 1).unbind(-1)


def scan_recurrence(
    u,
    delta,
    A,
    B,
    C,
    D=None,
    z=None,
    delta_bias=None,
    delta_softplus=False,
    return_last_state=False,
    initial_state=None,
    seq_idx=None,
    cu_seqlens=None,
):
    """``selective_scan_fn`` for float64 and complex128 tensors."""
    batch, _, seqlen = u.shape
    offsets = torch.arange(batch + 1) * seqlen if cu_seqlens is None else cu_seqlens
    bounds = list(itertools.pairwise(offsets.clamp(0, batch * seqlen).tolist()))
    ids = torch.zeros(batch, seqlen) if seq_idx is None or cu_seqlens is not None else seq_idx
    positions = torch.arange(batch * seqlen).view(batch, seqlen)
    live = (ids >= 0) & (positions >= offsets[0]) & (positions < offsets[-1])
    carried = ids == torch.cat([ids[:, :1], ids[:, :-1]], 1)
    starts = A.new_zeros(len(bounds), *A.shape) if initial_state is None else initial_state
    opens = torch.full((batch * seqlen,), -1)
    for index, (begin, end) in enumerate(bounds):
        opens[begin : min(begin + 1, end)] = index

    steps = delta if delta_bias is None else delta + delta_bias[:, None]
    steps = F.softplus(steps) if delta_softplus else steps
    state, history, outputs = A.new_zeros(batch, *A.shape), [], []
    columns = (tensor.view(batch, seqlen, 1, 1).unbind(1) for tensor in (live, carried, opens))
    coefficients = (_at_each_step(values, A, seqlen) for values in (B, C))
    tokens = (tensor[..., None].unbind(2) for tensor in (u, steps))
    for on, keep, first, key, query, value, step in zip(
        *columns, *coefficients, *tokens, strict=True
    ):
        state = state * keep
        if (first >= 0).any():
            state = torch.where(first >= 0, starts[first.flatten()], state)
        state = ((step * A).exp() * state + step * value * key) * on
        history.append(state)
        outputs.append((state * query).sum(-1).real * (2 if A.is_complex() else 1))

    out = torch.stack(outputs, -1) if outputs else u
    if D is not None:
        out = out + D[:, None] * u
    if z is not None:
        out = out * F.silu(z)
    out = out * live[:, None]
    if not return_last_state:
        return out
    if cu_seqlens is None:
        return out, history[-1] if history else starts
    ends = [
        history[(end - 1) % seqlen][(end - 1) // seqlen] if begin < end else start
        for (begin, end), start in zip(bounds, starts, strict=True)
    ]
    return out, torch.stack(ends) if ends else starts


def scan_inputs(
    device,
    dtype=torch.float32,
    *,
    batch=2,
    dim=6,
    seqlen=70,
    dstate=16,
    groups=(None, None),
    is_complex=False,
    sequences=None,
    optional=OPTIONAL,
):
    """Keyword arguments as a trained model has them: some states forget in a few tokens, and some
    remember for hundreds. ``groups`` is that of B and of C: None for no such axis, 0 if constant.
    ``optional`` names the optional tensors to include."""
    number = torch.complex64 if is_complex else torch.float32

    def coefficients(count):
        if count == 0:
            return torch.randn(dim, dstate, dtype=number)
        leading = (batch,) if count is None else (batch, count)
        return torch.randn(*leading, dstate, seqlen * (1 + is_complex), dtype=dtype)

    A = -(10 ** (2.5 * torch.rand(dim, dstate) - 1.8))
    states = (batch if sequences is None else sequences, dim, dstate)
    tensors = {
        "u": torch.randn(batch, dim, seqlen, dtype=dtype),
        "delta": (torch.randn(batch, dim, seqlen) - 2).to(dtype),
        "A": torch.complex(A, 2 * torch.randn_like(A)) if is_complex else A,
        "B": coefficients(groups[0]),
        "C": coefficients(groups[1]),
        "D": torch.randn(dim),
        "z": torch.randn(batch, dim, seqlen, dtype=dtype),
        "delta_bias": torch.rand(dim) - 0.5,
        "initial_state": torch.randn(states, dtype=number),
    }
    kept = {n: t.to(device) for n, t in tensors.items() if n in optional or n not in OPTIONAL}
    return kept | {"delta_softplus": True, "return_last_state": True}


def channel_last(tensor, **padding):
    """Time outside every axis but the batch, as a linear layer's output has it."""
    axes = range(tensor.ndim)
    return laid_out(tensor, [0, axes[-1], *axes[1:-1]] if tensor.ndim > 2 else axes, **padding)


LAYOUTS = {
    "slices at odd offsets": lambda tensor: laid_out(tensor, pad=2, offset=1),
    "slices at aligned offsets": lambda tensor: laid_out(tensor, pad=8, offset=8),
    "channel-last at odd offsets": lambda tensor: channel_last(tensor, pad=2, offset=1),
    "channel-last at aligned offsets": lambda tensor: channel_last(tensor, pad=8, offset=8),
    "channels outermost": lambda tensor: laid_out(
        tensor, [1, 0, *range(2, tensor.ndim)] if tensor.ndim > 1 else None
    ),
    "axes reversed": lambda tensor: laid_out(tensor, reversed(range(tensor.ndim))),
    "every other": lambda tensor: torch.stack([tensor, tensor * math.nan], -1)[..., 0],
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded in time": lambda tensor: tensor[..., :1].expand_as(tensor),
}


def tokens_as(layout, arguments, names=TOKEN_TENSORS):
    """``arguments``, with ``layout`` applied to those of ``names`` that vary in time."""
    varying = (name for name in names if name in arguments and arguments[name].dim() > 2)
    return arguments | {name: layout(arguments[name]) for name in varying}


def on_kernels(*families):
    """Marks that run a test with each `scan_kernels`. Unforced, small cases all go one way."""
    return [
        pytest.mark.usefixtures("scan_kernels"),
        pytest.mark.parametrize("scan_kernels", families, indirect=True),
    ]


def check_scan(arguments, *, backward=True, **more):
    """Compare every result, and every gradient if ``backward``, with the recurrence."""
    arguments = with_gradients(arguments | more, backward)
    return assert_matches_reference(selective_scan_fn, scan_recurrence, arguments)


def gradients_for(arguments, *arriving):
    arguments = with_gradients(arguments)
    leaves = [value for value in arguments.values() if torch.is_tensor(value)]
    results = selective_scan_fn(**arguments)
    return *results, *torch.autograd.grad(results, leaves, arriving)


def check_far_apart(arguments, name, axis):
    """Nothing changes if that axis of an argument, or of "dout", spans over 32 bits."""
    dlast = torch.randn_like(arguments["initial_state"])
    arguments["initial_state"] = arguments["initial_state"].bfloat16()
    arguments["dout"] = torch.randn_like(arguments["u"])

    def run(dout, **arguments):
        return gradients_for(arguments, dout, dlast)

    wide = arguments | {name: far_apart(arguments[name], axis)}
    for ours, wanted in zip(run(**wide), run(**arguments), strict=True):
        assert_accurate(ours, wanted)


results_and_gradients = functools.partial(differentiate, selective_scan_fn)
