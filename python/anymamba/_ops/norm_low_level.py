"""The private forward function of upstream's residual norm, which transformers 4 imports."""

from typing import Any

import torch
from torch import Tensor

from anymamba._ops.norm import layer_norm_fn


@torch.no_grad()
def _layer_norm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> tuple[Any, ...]:
    """``(y, y1, None, None, r, None, mask, mask1)`` of ``layer_norm_fn``, for ``(rows, dim)``.

    Upstream's mean, scale and dropout seeds stand where the Nones do; only its backward reads them.
    """
    y, *rest = layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, True,
        residual_dtype == torch.float32, is_rms_norm, return_dropout_mask,
    )  # fmt: skip
    y1 = None if weight1 is None else rest.pop(0).to(out_dtype or x.dtype)
    total, *masks = rest
    return y.to(out_dtype or x.dtype), y1, None, None, total, None, *(masks or (None, None))
