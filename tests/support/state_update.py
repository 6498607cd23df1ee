"""Inputs of a decode step."""

import torch


def step_inputs(
    device,
    batch,
    rows,
    dstate,
    ngroups=1,
    dtype=torch.float32,
    state_dtype=torch.float32,
    *,
    tied=False,
    slots=None,
):
    """Keyword arguments. ``rows`` is (dim,) or (nheads, headdim); ``tied`` expands per-head values,
    as Mamba-2's callers do."""

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape).to(device, dtype)

    own = (rows[0], 1) if tied else rows
    groups = (ngroups,) if len(rows) == 2 else ()
    return {
        "state": normal(batch if slots is None else slots, *rows, dstate, dtype=state_dtype),
        "x": normal(batch, *rows, dtype=dtype),
        "dt": normal(batch, *own, dtype=dtype).expand(batch, *rows),
        "A": (-normal(*own, 1 if tied else dstate).exp()).expand(*rows, dstate),
        "B": normal(batch, *groups, dstate, dtype=dtype),
        "C": normal(batch, *groups, dstate, dtype=dtype),
        "D": normal(*own).expand(rows),
        "z": normal(batch, *rows, dtype=dtype),
        "dt_bias": (normal(*own) - 1).expand(rows),
        "dt_softplus": True,
    }
