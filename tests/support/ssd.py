"""The chunk scan's inputs, and its answer: the recurrence, one token at a time."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F

from anymamba import mamba_chunk_scan_combined
from tests.support.accuracy import assert_matches_reference, differentiate
from tests.support.tensors import with_gradients

# On matrix units, the gradients of these sum terms that were rounded to 16 bits. With few heads,
# the sum may be near zero by chance, so a case with many heads checks their relative error.
PER_HEAD = ("A", "dt_bias")
OPTIONAL = ("D", "z", "dt_bias", "initial_states")


def ssd_recurrence(
    x,
    dt,
    A,
    B,
    C,
    chunk_size=None,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
    return_varlen_states=False,
    varlen_initial_states=None,
):
    """``mamba_chunk_scan_combined`` for float64 tensors."""
    batch, seqlen, nheads, headdim = x.shape
    B, C = (grouped.repeat_interleave(nheads // B.shape[2], 2) for grouped in (B, C))
    steps = dt if dt_bias is None else dt + dt_bias
    steps = (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
    zero = x.new_zeros(nheads, headdim, B.shape[3])
    ids = [0] * (batch * seqlen) if seq_idx is None else seq_idx.flatten().tolist()
    bounds = [] if cu_seqlens is None else list(itertools.pairwise(cu_seqlens.tolist()))
    starts, live = {}, [id >= 0 for id in ids]
    if varlen_initial_states is not None:
        starts = {a: s for (a, b), s in zip(bounds, varlen_initial_states, strict=True) if a < b}
        live = [on and bounds[0][0] <= at < bounds[-1][1] for at, on in enumerate(live)]

    tokens = enumerate(zip(*(each.flatten(0, 1) for each in (x, steps, B, C)), strict=True))
    outputs, after, finals = [], [], []
    for row in range(batch):
        state, previous = (zero if initial_states is None else initial_states[row]), 0
        for at, (value, step, key, query) in itertools.islice(tokens, seqlen):
            state, previous = starts.get(at, state if ids[at] == previous else zero), ids[at]
            added = (step[:, None] * value)[..., None] * key[:, None]
            state = (step * A).exp()[:, None, None] * state + added if live[at] else zero
            outputs.append((state * query[:, None]).sum(-1))
            after.append(state)
        finals.append(state)

    out = torch.stack(outputs).view(x.shape) if outputs else x
    if D is not None:
        out = out + x * (D[:, None] if D.dim() == 1 else D)
    if z is not None:
        out = out * F.silu(z)
    results = [out * torch.tensor(live).view(batch, seqlen, 1, 1)]
    if return_final_states:
        results.append(torch.stack([zero, *finals])[1:])
    if return_varlen_states:
        begun = [zero] * len(bounds) if varlen_initial_states is None else varlen_initial_states
        ends = [after[b - 1] if a < b else s for (a, b), s in zip(bounds, begun, strict=True)]
        results.append(torch.stack([zero, *ends])[1:])
    return results[0] if len(results) == 1 else tuple(results)


def ssd_inputs(
    device,
    dtype=torch.float32,
    *,
    batch=1,
    seqlen=70,
    nheads=2,
    headdim=16,
    ngroups=1,
    dstate=16,
    optional=OPTIONAL,
):
    """Keyword arguments as a trained model has them: some heads forget in a few tokens, and some
    remember across chunks. ``optional`` names the optional tensors to include."""
    tensors = {
        "x": torch.randn(batch, seqlen, nheads, headdim, dtype=dtype),
        "dt": (torch.randn(batch, seqlen, nheads) - 2).to(dtype),
        "A": -torch.logspace(-1.5, 0.7, nheads),
        "B": torch.randn(batch, seqlen, ngroups, dstate, dtype=dtype),
        "C": torch.randn(batch, seqlen, ngroups, dstate, dtype=dtype),
        "D": torch.randn(nheads),
        "z": torch.randn(batch, seqlen, nheads, headdim, dtype=dtype),
        "dt_bias": torch.rand(nheads) - 0.5,
        "initial_states": torch.randn(batch, nheads, headdim, dstate),
    }
    kept = {n: t.to(device) for n, t in tensors.items() if n in optional or n not in OPTIONAL}
    return kept | {"chunk_size": 64, "dt_softplus": True}


def check_ssd(arguments, *, backward=True, constant=(), **more):
    """Compare every result with the recurrence, and if ``backward``, the gradient of every argument
    that is not named in ``constant``."""
    arguments = with_gradients(arguments | more, backward)
    arguments |= {name: arguments[name].detach() for name in constant}
    return assert_matches_reference(
        mamba_chunk_scan_combined, ssd_recurrence, arguments, precision=arguments["x"].dtype
    )


results_and_gradients = functools.partial(differentiate, mamba_chunk_scan_combined)
