"""The selective scan's gradients. Backward needs the inputs, and a state every 32 steps."""

from typing import Any

from torch import Tensor

from anymamba._autograd.guards import Function, first_order
from anymamba._autograd.scan_checkpoints import empty_checkpoints, for_saving, from_saved
from anymamba._ops.scan import ScanInputs, empty_output, empty_state, scan_backward, scan_forward


class Scan(Function):
    @staticmethod
    def forward(
        ctx: Any, caller: str, return_last_state: bool, *arguments: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        inputs = ScanInputs(*arguments)
        out, checkpoints = empty_output(inputs), empty_checkpoints(inputs)
        last_state = empty_state(inputs) if return_last_state else None
        scan_forward(caller, inputs, out, last_state, checkpoints)
        ctx.save_for_backward(for_saving(checkpoints), *arguments[:-1])
        ctx.caller, ctx.delta_softplus = caller, inputs.delta_softplus
        return out if last_state is None else (out, last_state)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, dlast_state: Tensor | None = None) -> tuple[Any, ...]:
        saved, *arguments = ctx.saved_tensors
        if dlast_state is not None:
            dlast_state = dlast_state.resolve_conj()
        inputs = ScanInputs(*[*arguments, ctx.delta_softplus])
        checkpoints, du = from_saved(saved, inputs.u)
        gradients = scan_backward(ctx.caller, inputs, checkpoints, dout, dlast_state, du=du)
        return None, None, *gradients, None, None, None
