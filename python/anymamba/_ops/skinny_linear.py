"""A linear layer on the few rows of a decode step. It has no gradient."""

import torch
from torch import Tensor

from anymamba._native import launch

MAX_ROWS = 4
_DTYPES = (torch.bfloat16, torch.float16)


def suits_skinny_linear(x: Tensor, weight: Tensor) -> bool:
    """Whether the kernel takes these real tensors. If not, torch computes, or names the fault."""
    depth = weight.shape[1]
    return (
        0 < x.numel() <= MAX_ROWS * depth
        and x.shape[-1:] == (depth,)
        and x.dtype is weight.dtype
        and x.dtype in _DTYPES
        and depth % 8 == 0
        and x.is_contiguous()
        and weight.is_contiguous()
        and (x.data_ptr() | weight.data_ptr()) % 16 == 0
    )


def skinny_linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool = False) -> Tensor:
    """``F.linear``. With ``swiglu``, the first half of that times the silu of the second."""
    rows = x.view(-1, x.shape[-1])
    out = x.new_empty(rows.shape[0], weight.shape[0] >> swiglu)
    launch("skinny_linear", "linear", rows, weight, bias, out, swiglu)
    return out.view(*x.shape[:-1], out.shape[1])
