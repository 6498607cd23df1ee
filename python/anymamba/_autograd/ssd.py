"""Gradients of the chunk scan. Only the inputs are saved: backward recomputes the states."""

from typing import Any

import torch
from torch import Tensor

from anymamba._autograd.guards import Function, first_order
from anymamba._native import launch
from anymamba._ops.ssd import NAME, Options, features_adjacent, ssd_forward


def gradient_of(tensor: Tensor | None) -> Tensor | None:
    """Row-major memory for the gradient of an optional input."""
    return None if tensor is None else tensor.new_empty(tensor.shape)


def readable(dout: Tensor) -> Tensor:
    """An arriving gradient with adjacent features. A compiler does not know its strides yet."""
    return dout.contiguous() if torch.compiler.is_compiling() else features_adjacent(dout)


class ChunkScan(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        dt_bias: Tensor | None,
        initial_states: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        start_states: Tensor | None,
        options: Options,
        final: bool,
        varlen_dtype: torch.dtype | None,
    ) -> tuple[Tensor, ...]:
        inputs = (x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, start_states)
        results = ssd_forward(inputs, options, final, varlen_dtype)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.final = options, final
        # torch 2.4's compiler takes no None among the results.
        return tuple([result for result in results if result is not None])

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None, dvarlen: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        if not ctx.final:
            dfinal, dvarlen = None, dfinal
        inputs = ctx.saved_tensors
        dout = torch.zeros_like(inputs[0]) if dout is None else dout
        gradients = [gradient_of(tensor) for tensor in inputs[:8]]
        dinitial, dstart = (
            gradient_of(inputs[i]) if ctx.needs_input_grad[i] else None for i in (8, 11)
        )
        arriving = (readable(dout), dfinal, dvarlen)
        launch("ssd_backward", NAME, *inputs, *arriving, *gradients, dinitial, dstart, *ctx.options)
        return (*gradients, dinitial, None, None, dstart, None, None, None)
