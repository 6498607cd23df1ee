"""The residual norms.

The kernels add a residual, normalise and scale. Dropout, ``rowscale`` and ``x1`` form their sum in
float32 with the framework's own operators first, and ``weight1`` is a second norm of that sum.
"""

from typing import Any

import numpy as np

from anymamba._arrays import (
    Array,
    as_rows,
    attribute,
    cast,
    empty_dense,
    expect_shape,
    wants_gradient,
)
from anymamba._native import launch


def norm_forward(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    eps: float,
    is_rms: bool,
    sum_dtype: Any,
) -> tuple[Array, Array | None]:
    """The norm, outside autograd; and ``x + residual`` if it is given a dtype."""
    out = empty_dense(caller, "x", x)
    total = None if sum_dtype is None else empty_dense(caller, "x", x, sum_dtype)
    launch(
        "norm_forward", caller, x, weight, bias, residual, None, out, total,
        eps, None, False, is_rms,
    )  # fmt: skip
    return out, total


def _add_norm(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    eps: float,
    is_rms: bool,
    prenorm: bool,
    in_fp32: bool,
) -> Any:
    """The norm of ``x + residual``, and that sum too if ``prenorm``."""
    if attribute(x, "ndim", 0) > 3:
        rows, residual = as_rows(caller, x, x=x, residual=residual)
        result = _add_norm(caller, rows, weight, bias, residual, eps, is_rms, prenorm, in_fp32)
        return tuple(r.reshape(x.shape) for r in result) if prenorm else result.reshape(x.shape)
    sum_dtype = None
    if prenorm and residual is not None:
        sum_dtype = attribute(residual, "dtype")
    elif prenorm and in_fp32:
        sum_dtype = "float32"
    if wants_gradient(x, weight, bias, residual):
        from anymamba._autograd.norm import residual_norm as forward
    else:
        forward = norm_forward
    out, total = forward(caller, x, weight, bias, residual, eps, is_rms, sum_dtype)
    return (out, x if total is None else total) if prenorm else out


def _dropped(term: Array, dropout_p: float) -> tuple[Array, Array | None]:
    """``term`` after dropout, and what was kept."""
    if dropout_p == 0.0:
        return term, None
    if isinstance(term, np.ndarray):
        keep: Any = np.random.random(term.shape) >= dropout_p
        return np.where(keep, term / np.float32(1 - dropout_p), np.float32(0)), keep
    import torch

    keep = torch.rand_like(term) >= dropout_p
    return torch.where(keep, term / (1 - dropout_p), 0), keep


def _residual_norm(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    x1: Array | None,
    weight1: Array | None,
    bias1: Array | None,
    eps: float,
    dropout_p: float,
    rowscale: Array | None,
    prenorm: bool,
    in_fp32: bool,
    is_rms: bool,
    return_masks: bool,
) -> Any:
    if x1 is None and weight1 is None and rowscale is None and not dropout_p and not return_masks:
        return _add_norm(caller, x, weight, bias, residual, eps, is_rms, prenorm, in_fp32)

    if not 0.0 <= dropout_p < 1.0:
        raise ValueError(f"{caller}: dropout_p must be in [0, 1), got {dropout_p}")
    if x1 is not None and rowscale is not None:
        raise ValueError(f"{caller}: rowscale must be None when x1 is given, got a tensor")
    term = cast(expect_shape(caller, "x", x, x, None), "float32")
    if rowscale is not None:
        rowscale = expect_shape(caller, "rowscale", rowscale, x, x.shape[:-1])
        term = term * cast(rowscale, "float32")[..., None]
    term, keep = _dropped(term, dropout_p)
    keep1 = None
    if x1 is not None:
        x1 = cast(expect_shape(caller, "x1", x1, x, x.shape), "float32")
        term1, keep1 = _dropped(x1, dropout_p)
        term = term + term1
    sum_dtype = "float32" if in_fp32 else x.dtype
    if residual is not None:
        sum_dtype = expect_shape(caller, "residual", residual, x, x.shape).dtype
        term = term + cast(residual, "float32")

    affines = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
    results: list[Array | None] = [
        cast(_add_norm(caller, term, scale, shift, None, eps, is_rms, False, False), x.dtype)
        for scale, shift in affines
    ]
    if prenorm:
        results.append(cast(term, sum_dtype))
    if return_masks:
        results += [keep, keep1]
    return results[0] if len(results) == 1 else tuple(results)


def layer_norm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    x1: Array | None = None,
    weight1: Array | None = None,
    bias1: Array | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Array | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """A layer norm over the last axis of a sum that is formed in float32.

    ::

        r = dropout(x * rowscale) + dropout(x1) + residual
        y = norm(r) * weight + bias

    Args:
        x, residual, x1: ``(..., dim)``, each in any float dtype.
        weight, bias, weight1, bias1: ``(dim,)``.
        rowscale: the shape of ``x`` less its last axis. Not together with ``x1``.
        residual_in_fp32: without a ``residual``, return ``r`` in float32.
        is_rms_norm: divide by the root mean square, and subtract no mean.

    Returns:
        ``y`` in the dtype of ``x``; then the same norm with ``weight1`` and ``bias1``, if given;
        then ``r`` in the residual's dtype, if ``prenorm``; then what dropout kept of ``x`` and of
        ``x1``, if ``return_dropout_mask``. A tuple when there are several.
    """
    return _residual_norm(
        "layer_norm_fn", x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale,
        prenorm, residual_in_fp32, is_rms_norm, return_dropout_mask,
    )  # fmt: skip


def rms_norm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    x1: Array | None = None,
    weight1: Array | None = None,
    bias1: Array | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Array | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """``layer_norm_fn`` with ``is_rms_norm``: ``x`` and ``residual`` are ``(..., dim)``."""
    return _residual_norm(
        "rms_norm_fn", x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale,
        prenorm, residual_in_fp32, True, return_dropout_mask,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Array,
    norm_weight: Array,
    norm_bias: Array | None,
    linear_weight: Array,
    linear_bias: Array | None,
    residual: Array | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """``layer_norm_fn`` of torch tensors, then a linear map by ``(out_features, dim)`` weights."""
    import torch

    result = _add_norm(
        "layer_norm_linear_fn", x, norm_weight, norm_bias, residual, eps, is_rms_norm,
        prenorm, residual_in_fp32,
    )  # fmt: skip
    y = result[0] if prenorm else result
    bias = None if linear_bias is None else linear_bias.to(y.dtype)
    out = torch.nn.functional.linear(y, linear_weight.to(y.dtype), bias)
    return (out, result[1]) if prenorm else out
