"""One decode step in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`selective_state_update` in plain torch, in float32 or wider. Updates `state` in place."""
    wide = torch.promote_types(torch.promote_types(state.dtype, x.dtype), torch.float32)

    def beside_each_row(grouped: Tensor) -> Tensor:
        if state.dim() == 4:
            grouped = grouped.repeat_interleave(state.shape[1] // grouped.shape[1], dim=1)
        return grouped.to(wide).unsqueeze(-2)

    step = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    if dt_softplus:
        step = F.softplus(step)
    updated = (step.unsqueeze(-1) * A).exp() * state + (step * x).unsqueeze(-1) * beside_each_row(B)
    out = (updated * beside_each_row(C)).sum(-1)
    state.copy_(updated)
    if D is not None:
        out = out + x.to(wide) * D
    if z is not None:
        out = out * F.silu(z.to(wide))
    return out.to(x.dtype)
