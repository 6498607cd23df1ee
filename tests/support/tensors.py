"""Inputs in the layouts and dtypes that callers really pass."""

import contextlib
import math

import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@contextlib.contextmanager
def poison_new_tensors(on):
    """torch's deterministic mode fills new tensors with NaN; its public switch imports Inductor."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(on, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=True)


def laid_out(tensor, order=None, pad=0, offset=0):
    """The same values with axes stored in ``order`` (outermost first), inside a NaN-filled parent
    whose innermost axis has ``offset`` more elements before and ``pad`` more after."""
    order = list(range(tensor.ndim) if order is None else order)
    stored = tensor.permute(order)
    length = stored.shape[-1]
    parent = stored.new_full((*stored.shape[:-1], offset + length + pad), torch.nan)
    view = parent[..., offset : offset + length].copy_(stored)
    return view.permute([order.index(axis) for axis in range(tensor.ndim)])


def far_apart(tensor, axis, reach=2**32 + 2**16):
    """The same values, with ``axis`` so widely strided that it spans over ``reach`` elements.

    The parent is never touched outside the view, so on a CPU it costs no real memory.
    """
    stored = tensor.movedim(axis, 0).contiguous()
    stride = (reach // (len(stored) - 1) // 8 + 1) * 8
    with poison_new_tensors(False):
        parent = stored.new_empty(stride * (len(stored) - 1) + stored[0].numel())
    view = parent.as_strided(stored.shape, (stride, *stored.stride()[1:]))
    return view.copy_(stored).movedim(0, axis)


def exact(tensor):
    """A float64 (or complex128) copy on the CPU, as a new leaf. Anything else passes through."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    copy = tensor.detach().cpu()
    if not (copy.is_floating_point() or copy.is_complex()):
        return copy.clone()
    wide = copy.to(torch.complex128 if copy.is_complex() else torch.float64, copy=True)
    return wide.requires_grad_(tensor.requires_grad)


def packing(device, lengths, shape=None, dtype=torch.int32):
    """``seq_idx`` and ``cu_seqlens`` for these lengths. What remains of ``shape`` is padding."""
    lengths = torch.tensor(lengths)
    shape = shape or (1, int(lengths.sum()))
    ids = torch.repeat_interleave(lengths)
    ids = F.pad(ids, (0, math.prod(shape) - len(ids)), value=-1)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return {"seq_idx": ids.view(shape).to(device, dtype), "cu_seqlens": offsets.to(device, dtype)}


def with_gradients(arguments, on=True):
    """The same views as leaves, which require gradients if ``on``."""
    return {
        name: value.detach().requires_grad_(on)
        if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
        else value
        for name, value in arguments.items()
    }
