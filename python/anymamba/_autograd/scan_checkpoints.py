"""The states that the selective scan keeps for its backward pass, one in every 32 steps.

The usual 16 states take just the room of 32 steps of 16 bits. They are then kept in a tensor like
``u``, which backward overwrites with ``du``.
"""

import torch
from torch import Tensor

from anymamba._ops.scan import ScanInputs
from anymamba._torch import is_observed

# `CHECKPOINT_STEPS` in src/ops/scan/inputs.rs.
_STEPS = 32
# Beyond this, checkpoints would outweigh a 16-bit activation, so backward scans once more for them.
_MOST_FLOATS = 16
# A row's first steps have no checkpoint, and their room is wasted until backward.
_LEAST_SHARED_STEPS = 8 * _STEPS

_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def empty_checkpoints(inputs: ScanInputs) -> Tensor | None:
    """Room for them, or None if backward is to compute them."""
    # An exported program has no backward pass, and must take any length.
    if hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting():
        return None
    u = inputs.u
    batch, dim, seqlen = u.shape
    floats = (inputs.A.shape[1] + 3) // 4 * 4 * (2 if inputs.A.is_complex() else 1)
    if floats > _MOST_FLOATS or seqlen <= _STEPS:
        return None
    if not torch.compiler.is_compiling() and _fill_tokens(inputs, floats):
        room = torch.empty_like(u)
        if room.stride(2) == 1:
            return room
    return u.new_empty(size=(batch, (seqlen - 1) // _STEPS, dim, floats), dtype=torch.float32)


def _fill_tokens(inputs: ScanInputs, floats: int) -> bool:
    u, seqlen = inputs.u, inputs.u.shape[2]
    is_packed = inputs.seq_idx is not None or inputs.cu_seqlens is not None
    is_whole = seqlen % _STEPS == 0 and seqlen >= _LEAST_SHARED_STEPS and u.numel() > 0
    return is_whole and not is_packed and _STEPS * u.element_size() == 4 * floats


def for_saving(checkpoints: Tensor | None) -> Tensor | None:
    """As integers, if they look like an activation, which a hook might round to save memory."""
    if checkpoints is None or checkpoints.dim() == 4:
        return checkpoints
    return checkpoints.view(torch.int16)


def from_saved(saved: Tensor | None, u: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The checkpoints, and the same as room for ``du`` if no later pass will need them."""
    if saved is None or saved.dim() == 4:
        return saved, None
    checkpoints = saved.view(u.dtype)
    is_spent = not is_observed() and type(saved) is Tensor and not _keeps_graph()
    return checkpoints, checkpoints if is_spent and saved.stride() == u.stride() else None
