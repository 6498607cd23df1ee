"""The causal convolution's gradients. Backward recomputes all it needs from the inputs."""

from typing import Any

from torch import Tensor

from anymamba._autograd.guards import Function, first_order
from anymamba._ops.conv import conv_backward, conv_forward, empty_states


class _Conv(Function):
    @staticmethod
    def forward(
        ctx: Any,
        caller: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        initial_states: Tensor | None,
        silu: bool,
        columns: int | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        final = None if columns is None else empty_states(caller, x, columns, cu_seqlens)
        out = conv_forward(
            caller,
            x,
            weight,
            bias,
            silu,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            initial_states=initial_states,
            final_states=final,
        )
        ctx.save_for_backward(x, weight, bias, seq_idx, cu_seqlens, initial_states)
        ctx.caller, ctx.silu = caller, silu
        return out if final is None else (out, final)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, dfinal: Tensor | None = None) -> tuple[Any, ...]:
        x, weight, bias, seq_idx, cu_seqlens, initial_states = ctx.saved_tensors
        dx, dweight, dbias, dinitial = conv_backward(
            ctx.caller,
            dout,
            x,
            weight,
            bias,
            ctx.silu,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            initial_states=initial_states,
            dfinal_states=dfinal,
        )
        return None, dx, dweight, dbias, None, None, dinitial, None, None


def convolve(
    caller: str, inputs: tuple[Any, ...], columns: int | None, final_states_out: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """The convolution under autograd, with final states of ``columns`` columns unless None."""
    result = _Conv.apply(caller, *inputs, columns)
    if final_states_out is None:
        return result
    out, final = result
    if final_states_out.shape != final.shape:
        raise ValueError(
            f"{caller}: final_states_out must have shape (sequences, dim, columns) = "
            f"{tuple(final.shape)}, got {tuple(final_states_out.shape)}"
        )
    return out, final_states_out.copy_(final)
