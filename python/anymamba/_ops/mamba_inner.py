"""Mamba-1's inner block: the convolution, the projections and the scan."""

from typing import TYPE_CHECKING, Any

from anymamba._arrays import expect_beside, expect_shape, product_dtype, shape_of
from anymamba._native import renaming
from anymamba._ops.conv import causal_conv1d_fn
from anymamba._ops.scan import selective_scan_fn

if TYPE_CHECKING:
    from torch import Tensor

    from anymamba._ops.mamba_inner_steps import InnerArguments

_CALLER = "mamba_inner_fn"
_NAMES = {"x": "xz", "weight": "conv1d_weight", "bias": "conv1d_bias"}
_NAMES |= {"causal_conv1d_fn": _CALLER, "selective_scan_fn": _CALLER}


def _check(arguments: "InnerArguments", projected: int) -> None:
    """Check what torch's products would refuse in their own words. ``projected`` of B and C are."""
    import torch

    for name in ("xz", "x_proj_weight", "delta_proj_weight", "out_proj_weight", "A"):
        value = getattr(arguments, name)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{_CALLER}: {name} must be a torch tensor, got {type(value).__name__}")
        if name != "A" and not value.is_floating_point():
            raise TypeError(f"{_CALLER}: {name} must be a float tensor, got {value.dtype}")
        expect_beside(_CALLER, name, value, arguments.xz)

    def expect(name: str, axes: str, holds: bool) -> None:
        if not holds:
            got = tuple(getattr(arguments, name).shape)
            raise ValueError(f"{_CALLER}: {name} must have shape {axes}, got {got}")

    dim, dstate = shape_of(_CALLER, "A", arguments.A, "(dim, dstate)", 2)
    _, channels, _ = shape_of(_CALLER, "xz", arguments.xz, "(batch, 2 * dim, seqlen)", 3)
    expect("xz", "(batch, 2 * dim, seqlen), with A's dim", channels == 2 * dim)
    axes = "(dim, 1, width)"
    conv = shape_of(_CALLER, "conv1d_weight", arguments.conv1d_weight, axes, 3)
    expect("conv1d_weight", axes, conv[0] == dim and conv[1] == 1)
    axes = "(dim, dt_rank)"
    rows, rank = shape_of(_CALLER, "delta_proj_weight", arguments.delta_proj_weight, axes, 2)
    expect("delta_proj_weight", axes, rows == dim)
    axes = "(features, dim), with features for dt_rank and each projected B and C"
    features, columns = shape_of(_CALLER, "x_proj_weight", arguments.x_proj_weight, axes, 2)
    needed = rank + projected * dstate * (1 + arguments.A.is_complex())
    expect("x_proj_weight", axes, columns == dim and features >= needed)
    axes = "(d_out, dim)"
    rows, columns = shape_of(_CALLER, "out_proj_weight", arguments.out_proj_weight, axes, 2)
    expect("out_proj_weight", axes, columns == dim)
    if arguments.out_proj_bias is not None:
        expect_shape(_CALLER, "out_proj_bias", arguments.out_proj_bias, arguments.xz, (rows,))


def mamba_inner_fn(
    xz: "Tensor",
    conv1d_weight: "Tensor",
    conv1d_bias: "Tensor | None",
    x_proj_weight: "Tensor",
    delta_proj_weight: "Tensor",
    out_proj_weight: "Tensor",
    out_proj_bias: "Tensor | None",
    A: "Tensor",
    B: "Tensor | None" = None,
    C: "Tensor | None" = None,
    D: "Tensor | None" = None,
    delta_bias: "Tensor | None" = None,
    B_proj_bias: "Tensor | None" = None,
    C_proj_bias: "Tensor | None" = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: "Tensor | None" = None,
    c_rms_weight: "Tensor | None" = None,
    dt_rms_weight: "Tensor | None" = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> "Tensor":
    """Everything in a Mamba layer after its input projection.

    Args:
        xz: ``(batch, 2 * dim, seqlen)``: the scan's input before the convolution, then its gate.
        conv1d_weight: ``(dim, 1, width)``. The convolution is followed by silu.
        conv1d_bias: ``(dim,)``.
        x_proj_weight: ``(features, dim)``. The first ``dt_rank`` features give delta, the next
            ``dstate`` give ``B`` and the last ``dstate`` give ``C``; twice as many each for a
            complex ``A``.
        delta_proj_weight: ``(dim, dt_rank)``.
        out_proj_weight: ``(d_out, dim)``.
        out_proj_bias: ``(d_out,)``.
        A, D, delta_bias, delta_softplus: As in ``selective_scan_fn``.
        B, C: As in ``selective_scan_fn``, in place of the projected ones.
        B_proj_bias, C_proj_bias: Added to the projected ``B`` and ``C``.
        checkpoint_lvl: 1 recomputes the convolution and delta in backward, and 0 keeps them. They
            are also kept with a complex ``A``, a given ``B`` or ``C``, their biases, or a norm.
        b_rms_weight, c_rms_weight: ``(dstate,)``: apply an RMS norm to ``B`` or ``C``.
        dt_rms_weight: ``(dim,)``: apply one to delta.
        b_c_dt_rms_eps: The epsilon of those norms.

    Returns:
        ``(batch, seqlen, d_out)``.
    """
    import anymamba._autograd.mamba_inner as fused
    import anymamba._ops.mamba_inner_steps as steps

    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"{_CALLER}: checkpoint_lvl must be 0 or 1, got {checkpoint_lvl!r}")
    arguments = steps.InnerArguments(
        *(xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight),
        *(out_proj_bias, A, D, delta_bias, bool(delta_softplus)),
    )
    _check(arguments, projected=(B is None) + (C is None))
    dtype = product_dtype(xz, xz.dtype)
    projections = [None if value is None else value.to(dtype) for value in arguments[3:7]]
    values: tuple[Any, ...] = (*arguments[:3], *projections, *arguments[7:])
    arguments = steps.InnerArguments(*values)
    given, biases = (B, C), (B_proj_bias, C_proj_bias)
    norms = steps.Norms(b_rms_weight, c_rms_weight, dt_rms_weight, b_c_dt_rms_eps)
    is_plain = all(option is None for option in (*given, *biases, *norms[:3]))
    if is_plain and checkpoint_lvl == 1 and not A.is_complex():
        return renaming(_NAMES, fused.run, _CALLER, arguments)
    operators = (causal_conv1d_fn, selective_scan_fn)
    return renaming(_NAMES, steps.compose, *operators, arguments, given, biases, norms)
