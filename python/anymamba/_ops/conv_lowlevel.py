"""The low-level entry points of ``causal_conv1d``, all outside autograd.

The ``*_function`` forms allocate their results, and the ``*_into`` forms fill their arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymamba._native import launch
from anymamba._ops.conv import causal_conv1d_fn, conv_backward, conv_forward


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Return the convolution's output, and fill ``final_states_out`` if given."""
    out = torch.empty_like(x)
    fwd_into(x, weight, bias, seq_idx, initial_states, out, final_states_out, silu_activation)
    return out


def fwd_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> None:
    """Fill ``out``, and ``final_states_out`` if given."""
    if initial_states is not None and final_states_out is not None:
        # A caller that streams passes one buffer as both.
        initial_states = initial_states.clone()
    conv_forward(
        "causal_conv1d_fwd",
        x,
        weight,
        bias,
        silu_activation,
        seq_idx=seq_idx,
        initial_states=initial_states,
        final_states=final_states_out,
        out=out,
    )


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return ``(dx, dweight, dbias, dinitial_states)``. A given ``dx`` is filled in place."""
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(x.shape[0], weight.shape[1] - 1, x.shape[1]).transpose(1, 2)
    dx, dweight, dbias, dinitial = conv_backward(
        "causal_conv1d_bwd",
        dout,
        x,
        weight,
        bias,
        silu_activation,
        seq_idx=seq_idx,
        initial_states=initial_states,
        dfinal_states=dfinal_states,
        dx=dx,
    )
    return dx, dweight, dbias, dinitial if return_dinitial_states else None


def bwd_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    silu_activation: bool,
) -> None:
    """Fill ``dx`` and ``dinitial_states``, and add to the float32 ``dweight`` and ``dbias``."""
    with torch.no_grad():
        # Gradients come in their inputs' dtypes, so these two are widened first.
        weight, bias = weight.float(), None if bias is None else bias.float()
        states = (initial_states, dfinal_states, dx, dinitial_states is not None)
        _, weight_sum, bias_sum, dinitial = causal_conv1d_bwd_function(
            x, weight, bias, dout, seq_idx, *states, silu_activation
        )
        dweight.add_(weight_sum)
        if dbias is not None and bias_sum is not None:
            dbias.add_(bias_sum)
        if dinitial_states is not None and dinitial is not None:
            dinitial_states.copy_(dinitial)


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """Return the output for the new tokens ``x``, and update ``conv_state`` in place."""
    out = torch.empty_like(x)
    update_into(
        x, conv_state, weight, bias, out, silu_activation, cache_seqlens, conv_state_indices
    )
    return out


def update_into(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> None:
    """Fill ``out`` for the new tokens ``x``, and update ``conv_state`` in place."""
    options = (silu_activation, cache_seqlens, conv_state_indices)
    launch("conv_update", "causal_conv1d_update", x, conv_state, weight, bias, *options, out)


def _call(caller: str, forms: dict[int, Callable[..., Any]], arguments: tuple[Any, ...]) -> Any:
    """Releases of the native module differ in their argument counts."""
    if len(arguments) not in forms:
        counts = " or ".join(map(str, forms))
        raise TypeError(f"{caller}: takes {counts} arguments, got {len(arguments)}")
    return forms[len(arguments)](*arguments)


def causal_conv1d_fwd(*arguments: Any) -> Any:
    """The native forward: 5 or 7 arguments return ``out``, and 8 fill it."""
    forms: dict[int, Callable[..., Any]] = {
        5: lambda *a: causal_conv1d_fwd_function(a[0], a[1], a[2], a[3], None, None, a[4]),
        7: causal_conv1d_fwd_function,
        8: fwd_into,
    }
    return _call("causal_conv1d_fwd", forms, arguments)


def causal_conv1d_bwd(*arguments: Any) -> Any:
    """The native backward: 10 arguments return a list of the gradients, and 12 fill them."""
    forms: dict[int, Callable[..., Any]] = {
        10: lambda *a: list(causal_conv1d_bwd_function(*a)),
        12: bwd_into,
    }
    return _call("causal_conv1d_bwd", forms, arguments)


def causal_conv1d_update(*arguments: Any) -> Any:
    """The native update: 6 or 7 arguments return ``out``, and 8 fill it."""
    forms: dict[int, Callable[..., Any]] = {
        6: lambda *a: causal_conv1d_update_function(a[0], a[1], a[2], a[3], a[4], a[5], None),
        7: causal_conv1d_update_function,
        8: update_into,
    }
    return _call("causal_conv1d_update", forms, arguments)


class CausalConv1dFn(torch.autograd.Function):
    """``CausalConv1dFn.apply`` takes the positional arguments of ``causal_conv1d_fn``."""

    apply = staticmethod(causal_conv1d_fn)  # type: ignore[assignment]
